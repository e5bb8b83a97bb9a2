"""Terms that run the model again on changed inputs. They change only the floats in ``x``."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import optax

from jaxtrain.augment import symmetric_beta
from jaxtrain.core.arguments import check_choice, check_count, check_number
from jaxtrain.core.batch.checks import require_rows
from jaxtrain.core.batch.rows import Batch, take
from jaxtrain.core.factories import factory
from jaxtrain.core.pytrees import PyTree, Scalar, is_float, is_traced
from jaxtrain.core.terms.context import Context
from jaxtrain.core.terms.term import Term
from jaxtrain.losses import labels
from jaxtrain.penalties.groups import group_term, has_rows, rerun, task_rows

MAX_ATTACK_STEPS = 100  # they are unrolled: see core/jaxprs.py


@factory
def group_mixup(groups: int, alpha: Scalar = 0.2) -> Term:
    """Mixup between groups: the task's loss on blends of rows from two different groups.

    Each step arranges the groups in a random ring, and pairs each row (x, y) with a row (x', y') of
    the next group. With one draw of w ~ Beta(alpha, alpha) for each group, the value is

        w * loss(output, y) + (1 - w) * loss(output, y')
        output = model(w x + (1 - w) x')

    DomainBed trains on this term alone. To do the same, set the objective's ``task_weight=0``.

    Reference: Yan et al. (2020), arXiv:2001.00677.

    >>> objective = objective.add("mixup", jt.penalties.group_mixup(groups=3))
    """
    check_number("alpha", alpha, least=1e-3)

    def value(ctx: Context, member: jax.Array) -> jax.Array:
        ring_key, share_key = jax.random.split(ctx.key)
        partner = _ring_partners(ring_key, member)
        share = symmetric_beta(share_key, alpha, groups)[member.argmax(0)]

        def blend(leaf: jax.Array) -> jax.Array:
            own = share.reshape(-1, *[1] * (leaf.ndim - 1)).astype(leaf.dtype)
            return own * leaf + (1 - own) * leaf[partner]

        floats, rebuild = _floats(ctx.batch["x"])
        blended = rerun(ctx, rebuild([blend(leaf) for leaf in floats]))
        theirs = task_rows(blended.replace(batch=take(ctx.batch, partner)))
        relative_weight = ctx.weight[partner] / jnp.where(ctx.weight > 0, ctx.weight, 1)
        own = share * task_rows(blended)
        return own + (1 - share) * relative_weight * theirs

    return group_term(groups, value, follows_task=True)


def _ring_partners(key: jax.Array, member: jax.Array) -> jax.Array:
    """Pair a group's k-th row with the next group's k-th, starting over if that one is shorter."""
    inside, present = member > 0, has_rows(member)
    ring = jnp.argsort(jnp.where(present, jax.random.uniform(key, present.shape), 2))
    following = ring[(jnp.argsort(ring) + 1) % jnp.maximum(present.sum(), 1)][inside.argmax(0)]
    rank = jnp.where(inside, jnp.cumsum(inside, axis=1) - 1, 0).sum(0)
    rows_by_group = jnp.argsort(~inside, axis=1, stable=True)
    return rows_by_group[following, rank % jnp.maximum(inside.sum(1), 1)[following]]


@factory
def adversarial(
    radius: Scalar,
    steps: int = 3,
    step_size: Scalar | None = None,
    *,
    bounds: tuple[Scalar, Scalar] | None = None,
    kl: bool = False,
) -> Term:
    """Adversarial training: the task's loss on inputs that an attack has perturbed to raise it.

    The attack is projected gradient descent (PGD). It starts from the input x plus Gaussian noise
    with a standard deviation of ``radius / 30``, and the value is the loss at its last point:

        repeat steps times:
            a = clip(a + step_size * sign(d loss / d a), x - radius, x + radius)

    The default ``step_size`` is ``1.25 * radius / steps``. If you give ``bounds``, the point is
    also clipped to them. All of these are in the units of your data, before ``preprocess``. With
    ``kl=True``, the attack also raises the KL divergence from the class probabilities of the clean
    input. DomainLab's DIAL corresponds to ``adversarial(0.031, 3, 0.003, bounds=(0, 1), kl=True)``.

    Reference: Madry et al. (2018), arXiv:1706.06083.

    >>> objective = objective.add("attack", jt.penalties.adversarial(0.1))
    """
    check_number("radius", radius, least=0)
    check_count("steps", steps, most=MAX_ATTACK_STEPS)
    size = 1.25 * radius / steps if step_size is None else step_size
    check_number("step_size", size, least=0)
    for bound in bounds or ():
        check_number("A bound", bound)

    def value(ctx: Context) -> jax.Array:
        clean, rebuild = _floats(ctx.batch["x"])
        params, before = jax.lax.stop_gradient((ctx.params, ctx.output))

        def harm(floats: list[jax.Array]) -> jax.Array:
            attacked = rerun(ctx, rebuild(floats), params)
            rows = task_rows(attacked)
            rows = rows + labels.divergence(ctx, before, attacked.output) if kl else rows
            return jnp.where(ctx.weight > 0, rows, 0).sum()

        def moved(start: jax.Array, now: jax.Array, slope: jax.Array) -> jax.Array:
            now = jnp.clip(now + size * jnp.sign(slope), start - radius, start + radius)
            return (now if bounds is None else jnp.clip(now, *bounds)).astype(start.dtype)

        floats = optax.tree.add_scale(clean, radius / 30, optax.tree.random_like(ctx.key, clean))
        for _ in range(steps):
            floats = jax.tree.map(moved, clean, floats, jax.grad(harm)(floats))
        return task_rows(rerun(ctx, rebuild(jax.lax.stop_gradient(floats))))

    def check(batch: Batch, output: PyTree, train: bool) -> None:
        if bounds is not None and not is_traced(bounds):
            problem = f"is outside the attack's bounds, {bounds}. Give them in the units of 'x'."
            for x in jax.tree.leaves(batch["x"]):
                if is_float(x) or x.dtype == "uint8":
                    require_rows((x >= bounds[0]) & (x <= bounds[1]), "x", x, problem)

    return Term(value, check=check, follows_task=True, exact_gradient=False)


@factory
def input_gradient(of: Literal["task", "output"] = "task") -> Term:
    """The squared norm of the gradient with respect to each row's input.

        sum((d loss / d x)^2),  or with of="output",  sum((d output / d x)^2)

    ``of="output"`` needs a model with one output for each row. The model is in evaluation mode for
    this term, so that batch norm does not mix the gradients of different rows.

    Reference: Drucker and LeCun (1992), "Improving generalization performance using double
    backpropagation", IEEE Transactions on Neural Networks 3(6).

    >>> objective = objective.add("smooth", jt.penalties.input_gradient(), mu=0.1)
    """
    check_choice("of", of, ("task", "output"))

    def value(ctx: Context) -> jax.Array:
        floats, rebuild = _floats(ctx.batch["x"])

        def total(floats: list[jax.Array]) -> jax.Array:
            again = rerun(ctx, rebuild(floats), train=False)
            output = again.output
            if of == "output" and output.size != len(output):
                raise ValueError(
                    f"of='output' needs one output for each row, but the model's output has the "
                    f"shape {output.shape}. Use of='task'."
                )
            return (task_rows(again) if of == "task" else output).sum()

        slopes = [slope.reshape(len(slope), -1) for slope in jax.grad(total)(floats)]
        return (jnp.concatenate(slopes, axis=1) ** 2).sum(1)

    return Term(value, follows_task=of == "task")


def _floats(x: PyTree) -> tuple[list[jax.Array], Callable[[list[jax.Array]], PyTree]]:
    """The float arrays of ``x``, and a function that puts others in their place."""
    leaves, structure = jax.tree.flatten(x)
    if not any(map(is_float, leaves)):
        raise TypeError("This term changes 'x', which holds no floats. Convert amounts to floats.")

    def rebuild(floats: list[jax.Array]) -> PyTree:
        new = iter(floats)
        return jax.tree.unflatten(structure, [next(new) if is_float(a) else a for a in leaves])

    return list(filter(is_float, leaves)), rebuild
