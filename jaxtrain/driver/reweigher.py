"""Carry out a rule from ``jt.reweighting``."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxtrain.core.checks import require_rows
from jaxtrain.core.context import Context
from jaxtrain.core.keys import derive
from jaxtrain.core.measure import rows_or_scalar
from jaxtrain.core.state import TrainState
from jaxtrain.core.trainer import Trainer
from jaxtrain.data.arrays import ArrayFeed
from jaxtrain.driver.interludes import Interlude
from jaxtrain.driver.rows import row_values
from jaxtrain.driver.training import Taken
from jaxtrain.reweighting import FactorsFn, Reweighting

if TYPE_CHECKING:
    from jaxtrain.driver.loop import Loop

_FACTORS, _NUMBERS = "reweight/factors", "reweight/numbers"


class Reweigher(Interlude):
    name = "reweight"

    def __init__(self, rule: Reweighting) -> None:
        self._rule, self.facts = rule, {"after_epoch": rule.after_epoch, **rule.settings}

    def begin(self, loop: Loop, saved: dict[str, np.ndarray]) -> None:
        assert isinstance(loop.feed, ArrayFeed)
        self._feed, ones = loop.feed, np.ones(loop.feed.rows, jax.dtypes.canonicalize_dtype(float))
        self._own = np.asarray(loop.feed.data.get("weight", ones), ones.dtype)
        self._set(saved.get("factors", ones))

    def after_steps(self, loop: Loop, previous: TrainState, taken: Taken, epoch_ends: bool) -> None:
        if epoch_ends:
            self.update(loop)

    def arrays(self, loop: Loop) -> dict[str, np.ndarray]:
        return {"factors": self._factors}

    def update(self, loop: Loop) -> None:
        if loop.position.epoch <= self._rule.after_epoch:
            return
        trainer, feed = loop.training.trainer, self._feed.in_order()
        numbers = np.arange(feed.rows, dtype=np.int32)
        feed.revise(weight=self._own, **{_FACTORS: self._factors, _NUMBERS: numbers})
        fixed = trainer.model_at(loop.state), loop.state
        factors = row_values(trainer, _Factors(self._rule.fn), fixed, feed.blocks())
        problem = (
            f"is its factor after epoch {loop.position.epoch}. The rule must give finite factors "
            f"of 0 or more: clip them, in jt.reweighting.by_function."
        )
        require_rows(np.isfinite(factors) & (factors >= 0), "reweight", factors, problem)
        if not (self._own * factors).any():
            raise ValueError("reweight has set every row's weight to 0. Add a floor to its rule.")
        self._set(factors.astype(self._own.dtype))

    def _set(self, factors: np.ndarray) -> None:
        self._factors = factors
        self._feed.revise(weight=self._own * factors)


@dataclasses.dataclass(frozen=True)
class _Factors:
    fn: FactorsFn

    def __call__(self, trainer: Trainer, state: TrainState, ctx: Context) -> jax.Array:
        key = jax.random.fold_in(derive(state.key, "reweight", state.step), ctx.batch[_NUMBERS][0])
        old, ctx = ctx.batch[_FACTORS], ctx.replace(key=key)
        new = rows_or_scalar("reweight", lambda ctx: self.fn(ctx, old), ctx)
        return jax.numpy.broadcast_to(new, old.shape)
