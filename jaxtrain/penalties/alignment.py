"""Penalties that make features look alike in every group."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax

from jaxtrain.core.arguments import check_count, check_number
from jaxtrain.core.factories import factory
from jaxtrain.core.pytrees import PyTree, Scalar
from jaxtrain.core.terms.context import Context
from jaxtrain.core.terms.term import Term
from jaxtrain.optimizers.first_order import plain_adam
from jaxtrain.penalties.features import FeaturesFn, reader
from jaxtrain.penalties.groups import (
    GroupSlots,
    group_term,
    has_rows,
    mean_where,
    or_nan,
    shares,
    spread,
)

MAX_COVARIANCE_ENTRIES = 2**30
MAX_MMD_ROWS = 16_384


@factory
def coral(groups: int, features: str | FeaturesFn) -> Term:
    """Correlation alignment (CORAL), which matches the features' mean and covariance across groups.

    With ``m[g]`` and ``C[g]`` the mean and the unbiased covariance of the features in group g, and
    the inner means taken over their entries, it is the scalar

        mean over pairs of groups g, h of  mean((m[g] - m[h])^2) + mean((C[g] - C[h])^2)

    A group with a single row is left out. This is DomainBed's form; the paper has no term for the
    means, and scales the covariances differently.

    Reference: Sun and Saenko (2016), arXiv:1607.01719.

    >>> objective = objective.add("coral", jt.penalties.coral(3, lambda ctx: ctx.output))
    """
    read = reader(features)

    def value(ctx: Context, member: jax.Array) -> jax.Array:
        f = read(ctx)
        share = shares(member)
        present = has_rows(member, 2)
        rows, width = f.shape
        if min(rows**2, groups * rows * width) > MAX_COVARIANCE_ENTRIES:
            raise ValueError(
                f"coral on {rows} rows of {width} features would hold more than "
                f"{MAX_COVARIANCE_ENTRIES} numbers. Pool the features, or use smaller batches."
            )
        means = jnp.matmul(share, f, precision="highest")
        centred = f - jnp.matmul((member > 0).T.astype(means.dtype), means, precision="highest")
        freedom = 1 - (share**2).sum(1, keepdims=True)  # (n - 1) / n for equal weights
        share = share / jnp.where(freedom > 0, freedom, 1)
        # With these weights, a sum of outer products is a covariance less the groups' mean one.
        gaps = (present[:, None] * (share - mean_where(share, present)[None])).astype(means.dtype)
        if rows <= groups * width:  # the same sum of squares, from the smaller array
            products = jnp.matmul(centred, centred.T, precision="highest")
            squares = (jnp.matmul(gaps, products**2, precision="highest") * gaps).sum()
        else:
            weighted = gaps[:, :, None] * centred[None]
            squares = (jnp.einsum("gnd,ne->gde", weighted, centred, precision="highest") ** 2).sum()
        count = present.sum(dtype=means.dtype)
        return 2 * (count * spread(means, present) + squares / width**2) / jnp.maximum(count - 1, 1)

    return group_term(groups, value, compares_groups=2)


@factory
def mmd(
    groups: int,
    features: str | FeaturesFn,
    gammas: Sequence[Scalar] = (0.001, 0.01, 0.1, 1.0, 10.0, 100.0, 1000.0),
) -> Term:
    """The squared maximum mean discrepancy (MMD) between the features of different groups.

    With ``K[g, h]`` the mean of the kernel k over all pairs of a row of group g and a row of group
    h, including a row paired with itself, it is the scalar

        mean over pairs of groups g, h of  K[g, g] + K[h, h] - 2 K[g, h]
        k(a, b) = sum over gammas of exp(-gamma * |a - b|^2)

    Time and memory grow with the square of the batch size. The default ``gammas`` are DomainBed's.

    Reference: Gretton et al. (2012), "A Kernel Two-Sample Test", JMLR 13.

    >>> objective = objective.add("mmd", jt.penalties.mmd(3, lambda ctx: ctx.output))
    """
    read = reader(features)
    check_count("The number of gammas", len(gammas))
    for gamma in gammas:
        check_number("gamma", gamma, least=0)

    def value(ctx: Context, member: jax.Array) -> jax.Array:
        if member.shape[1] > MAX_MMD_ROWS:
            raise ValueError(
                f"mmd compares all pairs of rows, and takes at most {MAX_MMD_ROWS} to a batch, not "
                f"{member.shape[1]}. Pass a batch_size."
            )
        distances = _distances(read(ctx))
        share = shares(member)
        present = has_rows(member)
        kernel = sum(jnp.exp(-gamma * distances) for gamma in gammas)
        means = jnp.einsum("gn,nm,hm->gh", share, kernel, share, precision="highest")
        count = present.sum(dtype=means.dtype)
        return 2 * (count * jnp.trace(means) - means.sum()) / jnp.maximum(count * (count - 1), 1)

    return group_term(groups, value)


def _distances(f: jax.Array) -> jax.Array:
    """Squared distances of all pairs of rows.

    Values come from differences, since dot products lose what a large gamma needs. Gradients come
    from dot products, since differences would hold ``[rows, rows, d]``.
    """
    fixed = jax.lax.stop_gradient(f)
    exact = jax.lax.map(lambda row: ((fixed - row[None]) ** 2).sum(1), fixed, batch_size=128)
    f = f - fixed.mean(0, keepdims=True)
    squares = (f**2).sum(1)
    expanded = squares[:, None] + squares[None, :] - 2 * jnp.matmul(f, f.T, precision="highest")
    return exact + jnp.where(exact > 0, expanded - jax.lax.stop_gradient(expanded), 0)


@factory
def dann(
    groups: int,
    features: str | FeaturesFn,
    hidden: Sequence[int] = (256, 256),
    optimizer: optax.GradientTransformation | None = None,
) -> Term:
    """Domain-adversarial training (DANN), which hides a row's group from a discriminator.

    The value is the cross-entropy of a discriminator D that predicts the group from the features:

        -log softmax(D(f))[group]

    D is a ReLU network whose layers have the widths ``hidden``. It is trained to lower this value
    by its own ``optimizer``, by default Adam with a learning rate of 1e-3 and betas of 0.5 and 0.9.
    The model receives the reversed gradient, so use a positive mu. A value near log(groups) means
    that D cannot tell the groups apart. In evaluation, a row from a group that training did not
    have is scored against the uniform distribution.

    Reference: Ganin et al. (2015), arXiv:1505.07818.

    >>> objective = objective.add("dann", jt.penalties.dann(3, "hidden"), jt.mu.warmup(1.0, 500))
    """
    read = reader(features)
    for width in hidden:
        check_count("A width in hidden", width)

    def init_params(ctx: Context) -> PyTree:
        shapes = list(itertools.pairwise([read(ctx).shape[1], *hidden, groups]))
        keys, draw = jax.random.split(ctx.key, len(shapes)), jax.nn.initializers.lecun_normal()
        return [(draw(k, s), jnp.zeros((1, s[1]))) for k, s in zip(keys, shapes, strict=True)]

    def value(ctx: Context) -> jax.Array:
        x = read(ctx)
        *layers, (kernel, bias) = ctx.term_params
        x = 2 * jax.lax.stop_gradient(x) - x  # reversed in forward mode too, which boosting needs
        x = x.astype(kernel.dtype)
        for w, b in layers:
            x = jax.nn.relu(x @ w + b)
        slots = ctx.memory.slots(ctx).T
        labels = jnp.where(slots.any(1, keepdims=True), slots.astype(x.dtype), 1 / groups)
        losses = optax.losses.softmax_cross_entropy(x @ kernel + bias, labels)
        return or_nan(ctx.memory.membership(ctx), losses)

    return Term(
        value,
        init=lambda ctx: GroupSlots.empty(groups).joined(ctx),
        update=lambda ctx: ctx.memory.joined(ctx),
        init_params=init_params,
        optimizer=optimizer or plain_adam(1e-3, b1=0.5, b2=0.9),
        groups=groups,
        exact_gradient=False,
        reverses_gradient=True,
        compares_groups=0,
    )
