"""Rules that change the row weights during training, for ``jt.fit(reweight=)``.

A rule keeps a factor for every training row, which multiplies that row's weight. The factors start
at 1, and are updated after each epoch, or in boosting after each round. They are not updated in the
first ``after_epoch`` epochs. Your arrays and the validation weights are never changed.
The built-in rules follow the task's head, and keep the factor of a row that its mask leaves out.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from jaxtrain.core.arguments import check_count, check_number
from jaxtrain.core.factories import factory
from jaxtrain.core.terms.context import Context
from jaxtrain.core.terms.view import View, row_totals
from jaxtrain.losses import labels

__all__ = ["by_function", "by_label", "by_probability"]

FactorsFn = Callable[[Context, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Reweighting:
    fn: FactorsFn
    after_epoch: int
    settings: Mapping[str, float]  # a run directory refuses a change to them

    def __post_init__(self) -> None:
        check_count("after_epoch", self.after_epoch, least=0)


def by_function(fn: FactorsFn, *, after_epoch: int = 0) -> Reweighting:
    """Update the factors with your own function, ``fn(ctx, factors) -> factors``.

    It is called on each batch with the model in evaluation mode, and the factors have the shape
    ``[rows]``. ``ctx.weight`` holds the data's original weights.

    >>> hard_rows = jt.reweighting.by_function(lambda ctx, factors: 1 + ctx.task())
    """
    if not callable(fn):
        raise TypeError(f"Pass a function (ctx, factors) -> factors, got {fn!r}.")
    return Reweighting(fn, after_epoch, {})


@factory
def by_probability(scale: float = 1.0, power: float = 1.0, *, after_epoch: int = 0) -> Reweighting:
    """Set each row's factor to ``scale * p**power``, where p is its predicted probability or mean.

    With several classes, p is the probability of the row's own label. If a row has several labels,
    it is the sum of their probabilities.

    >>> reweight = jt.reweighting.by_probability(power=0.5, after_epoch=2)
    """
    check_number("scale", scale, least=1e-30)
    check_number("power", power)
    settings = {"scale": float(scale), "power": float(power)}
    return Reweighting(_probability(**settings), after_epoch, settings)


@factory
def by_label(increment: float = 1e-5, *, after_epoch: int = 0) -> Reweighting:
    """Add ``increment * y`` to the factor at each update, so that rows with events gain weight.

    >>> reweight = jt.reweighting.by_label(0.1)
    """
    check_number("increment", increment)
    return Reweighting(_label(float(increment)), after_epoch, {"increment": float(increment)})


@functools.lru_cache  # the same function for the same settings, so that it compiles once
def _probability(scale: float, power: float) -> FactorsFn:
    def factors(ctx: Context, old: jax.Array) -> jax.Array:
        p, (y, is_kept) = ctx.expected(), _targets(ctx)
        if p.shape[1:] not in ((), (1,)):
            p = (p * (y if y.shape == p.shape else labels.label_mask(y, p))).sum(-1)
        return jnp.where(is_kept, scale * _one_a_row(p, "expected value") ** power, old)

    return factors


@functools.lru_cache
def _label(increment: float) -> FactorsFn:
    def factors(ctx: Context, old: jax.Array) -> jax.Array:
        y, is_kept = _targets(ctx)
        y = ctx.batch["y"] if hasattr(ctx.batch.get("y"), "shape") else y  # before any transform
        return jnp.where(is_kept, old + increment * _one_a_row(y, "'y'"), old)

    return factors


def _targets(ctx: Context) -> tuple[jax.Array, jax.Array | bool]:
    """Return the task's own targets, and whether its mask keeps each row."""
    view = ctx.scope.loss.view if ctx.scope.loss else View()
    mask = view.mask(ctx.batch)
    return view.of_batch(ctx.batch)["y"], mask is None or row_totals(mask) > 0


def _one_a_row(values: jax.Array, what: str) -> jax.Array:
    if values.size != len(values):
        raise ValueError(
            f"This rule needs one {what} for each row, but a row has the shape {values.shape[1:]}. "
            f"Use jt.reweighting.by_function to say how they combine into one factor."
        )
    return values.ravel()
