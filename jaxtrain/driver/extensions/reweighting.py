"""Carry out a rule from ``jt.reweighting``."""

import dataclasses
from typing import cast

import jax
import numpy as np

from jaxtrain.core.batch.checks import require_rows
from jaxtrain.core.keys import derive
from jaxtrain.core.state import TrainState
from jaxtrain.core.step.contexts import Contexts
from jaxtrain.core.step.stages import Stages
from jaxtrain.core.terms.term import rows_or_scalar
from jaxtrain.data.arrays import ArrayFeed
from jaxtrain.driver.evaluation.rows import row_values
from jaxtrain.driver.extensions.base import Extension, Saved
from jaxtrain.driver.stepping.boundaries import Boundary
from jaxtrain.driver.stepping.training import Chunk
from jaxtrain.reweighting import FactorsFn, Reweighting
from jaxtrain.setup.datasets import Datasets

_FACTORS, _NUMBERS = "reweight/factors", "reweight/numbers"


class Reweigher(Extension):
    name = "reweight"

    def __init__(self, rule: Reweighting) -> None:
        self.rule, self.facts = rule, {"after_epoch": rule.after_epoch, **rule.settings}

    def begin(self, data: Datasets, saved: Saved) -> None:
        train = cast(ArrayFeed, data.train)  # the other feeds refuse reweight=
        self._feed, ones = train, np.ones(train.rows, jax.dtypes.canonicalize_dtype(float))
        self._own = np.asarray(train.data.get("weight", ones), ones.dtype)
        factors = saved.arrays.get("factors", ones)
        self._set(factors if len(factors) == train.rows else ones)  # the rows may have changed

    def after_steps(self, now: Boundary, chunk: Chunk) -> None:
        if chunk.ends_epoch:
            self.update(now)

    def arrays(self) -> dict[str, np.ndarray]:
        return {"factors": self._factors}

    def update(self, now: Boundary) -> None:
        if now.position.epoch <= self.rule.after_epoch:
            return
        feed = self._feed.in_order()
        numbers = np.arange(feed.rows, dtype=np.int32)
        feed.revise(weight=self._own, **{_FACTORS: self._factors, _NUMBERS: numbers})
        rule = _Factors(self.rule.fn)
        factors = row_values(now.programs, rule, now.model, now.state, feed.blocks())
        problem = (
            f"is that row's weight factor after epoch {now.position.epoch}. The rule must give "
            f"finite factors of 0 or more, so clip them in the function given to "
            f"jt.reweighting.by_function."
        )
        require_rows(np.isfinite(factors) & (factors >= 0), "reweight", factors, problem)
        if not (self._own * factors).any():
            raise ValueError(
                "reweight has set every row's weight to 0. Make its rule return a positive factor "
                "for at least some rows."
            )
        self._set(factors.astype(self._own.dtype))

    def _set(self, factors: np.ndarray) -> None:
        self._factors = factors
        self._feed.revise(weight=self._own * factors)


@dataclasses.dataclass(frozen=True)
class _Factors:
    fn: FactorsFn

    def __call__(self, stages: Stages, state: TrainState, contexts: Contexts) -> jax.Array:
        ctx = contexts.own
        key = jax.random.fold_in(derive(state.key, "reweight", state.step), ctx.batch[_NUMBERS][0])
        old, ctx = ctx.batch[_FACTORS], ctx.replace(key=key)
        new = rows_or_scalar("reweight", lambda ctx: self.fn(ctx, old), ctx)
        return jax.numpy.broadcast_to(new, old.shape)
