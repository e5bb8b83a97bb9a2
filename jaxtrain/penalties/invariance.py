"""Penalties that ask one predictor to suit every group."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxtrain.core.arguments import check_number
from jaxtrain.core.factories import factory
from jaxtrain.core.pytrees import Scalar
from jaxtrain.core.terms.context import Context
from jaxtrain.core.terms.term import Term
from jaxtrain.losses import labels
from jaxtrain.penalties.features import FeaturesFn, reader
from jaxtrain.penalties.groups import (
    GroupSlots,
    group_means,
    group_term,
    has_rows,
    mean_where,
    or_nan,
    shares,
    spread,
    task_rows,
)


@factory
def irm(groups: int, split: bool = False) -> Term:
    """The penalty of invariant risk minimisation (IRMv1), for any task with one loss for each row.

    It asks that rescaling the output would not lower the loss in any group. It is the scalar

        mean over groups g of (mean of s in g)^2
        s = d loss(c * output) / d c at c = 1

    This estimate is biased upward on small batches. With ``split=True``, as in DomainBed, the
    square is replaced by the product of the means over a group's even and odd rows. That is
    unbiased but can be negative, and it leaves out a group with a single row.

    Reference: Arjovsky et al. (2019), arXiv:1907.02893.

    >>> objective = objective.add("irm", jt.penalties.irm(groups=2), mu=100.0)
    """

    def value(ctx: Context, member: jax.Array) -> jax.Array:
        _, slope = jax.jvp(lambda output: task_rows(ctx, output), (ctx.output,), (ctx.output,))
        if not split:
            mean, present = group_means(member, slope)
            return mean_where(mean**2, present)
        first = jnp.cumsum(member > 0, axis=1) % 2 == 1
        even, _ = group_means(member * first, slope)
        odd, present = group_means(member * ~first, slope)
        return mean_where(even * odd, present)

    return group_term(groups, value, follows_task=True, compares_groups=None)


@factory
def vrex(groups: int) -> Term:
    """Variance risk extrapolation (VREx), which asks for equal losses in all groups.

    With ``R[g]`` the mean of the task's loss in group g, it is the scalar

        mean over groups g of (R[g] - mean(R))^2

    Reference: Krueger et al. (2020), arXiv:2003.00688.

    >>> objective = objective.add("vrex", jt.penalties.vrex(groups=3), mu=10.0)
    """

    def value(ctx: Context, member: jax.Array) -> jax.Array:
        return spread(*group_means(member, task_rows(ctx)))

    return group_term(groups, value, follows_task=True)


class FishrMemory(NamedTuple):
    roster: GroupSlots
    variances: jax.Array  # [groups, features + 1, outputs]: a decaying sum
    counts: jax.Array  # [groups]: the same sum of ones


@factory
def fishr(groups: int, features: str | FeaturesFn, ema: Scalar = 0.95) -> Term:
    """Fishr, which matches the variances of the rows' gradients across groups.

    The gradients are those of each row's loss with respect to the weights and the bias of a linear
    last layer from ``features`` to the output. With ``v[g]`` their variance over the rows of group
    g in this batch, it is the scalar

        mean over groups g and entries of (S[g] - mean over groups of S)^2
        S[g] = ema * (the previous step's S[g]) + v[g]

    As in DomainBed, S is a decaying sum rather than a mean, so the value grows by a factor of about
    ``1 / (1 - ema)^2`` over the first steps. A group with a single row is left out, and the sum of
    a group that missed some steps is scaled up to make up for them.

    Reference: Rame, Dancette and Cord (2022), arXiv:2109.02934.

    >>> objective = objective.add("fishr", jt.penalties.fishr(3, features="hidden"), mu=100.0)
    """
    read = reader(features)
    check_number("ema", ema, 0, 1 - 1e-6)

    def variances(ctx: Context, member: jax.Array) -> jax.Array:
        slope = jax.grad(lambda output: task_rows(ctx, output).sum())(labels.single(ctx.output))
        slope = slope.reshape(len(slope), -1)
        inputs = jnp.pad(read(ctx), [(0, 0), (0, 1)], constant_values=1)
        mean, square = (
            jnp.einsum("gn,nd,nk->gdk", shares(member), inputs**p, slope**p, precision="highest")
            for p in (1, 2)
        )
        return square - mean**2

    def init(ctx: Context) -> FishrMemory:
        slots = GroupSlots.empty(groups).joined(ctx)
        like = variances(ctx, slots.membership(ctx))
        return FishrMemory(slots, jnp.zeros_like(like), jnp.zeros(groups))

    def update(ctx: Context) -> FishrMemory:
        slots, sums, counts = ctx.memory
        slots = slots.joined(ctx)
        member = slots.membership(ctx)
        present = has_rows(member, 2)
        added = ema * sums + variances(ctx, member)
        sums = jnp.where(present[:, None, None], added, sums)
        return FishrMemory(slots, sums, jnp.where(present, ema * counts + 1, counts))

    def value(ctx: Context) -> jax.Array:
        slots, sums, counts = ctx.memory
        member = slots.membership(ctx)
        # A group that missed some steps has a shorter sum, which is no difference in variance.
        catch_up = counts.max() / jnp.maximum(counts, 1)
        return or_nan(member, spread(sums * catch_up[:, None, None], has_rows(member, 2)))

    options: dict[str, Any] = {"compares_groups": 2, "couples_rows": True, "follows_task": True}
    return Term(value, init=init, update=update, groups=groups, **options)
