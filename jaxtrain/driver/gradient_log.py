"""Each term's gradient norm and its cosine with the task's, in the history."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.batch import Batch
from jaxtrain.core.forces import norms_and_cosines
from jaxtrain.core.state import TrainState
from jaxtrain.core.trainer import Trainer
from jaxtrain.driver.interludes import Interlude
from jaxtrain.driver.training import Taken
from jaxtrain.store.journal import Row

if TYPE_CHECKING:
    from jaxtrain.driver.loop import Loop

_EVERY = 500
_EARLY = (8, 16, 32, 64, 128, 256)  # so that a short run has a curve too


class GradientLog(Interlude):
    """Measures the steps whose number is a multiple of ``every``, and reports an epoch's mean."""

    name = "gradients"

    def __init__(self, trainer: Trainer, every: bool | int) -> None:
        self._every = _EVERY if every is True else every
        self._early: tuple[int, ...] = _EARLY if every is True else ()
        terms = list(trainer.objective.terms)
        self.columns = (
            *(f"grad_norm/{name}" for name in terms),
            *(f"grad_share/{name}" for name in terms),
            *(f"grad_cosine/{name}" for name in terms[1:]),
        )

    def steps_until_due(self, loop: Loop) -> int:
        return self._wait(loop.position.steps + 1) + 1

    def after_steps(self, loop: Loop, previous: TrainState, taken: Taken, epoch_ends: bool) -> None:
        if self._wait(loop.position.steps - taken.steps):
            return
        measure = loop.training.trainer.compiled(_measure, columns=self.columns)
        values = np.asarray(measure(previous, taken.batch_fn())).tolist()
        sums = loop.position.notes.setdefault(self.name, {})
        for name, value in zip(self.columns, values, strict=True):
            if math.isfinite(value):
                total, count = sums.get(name, (0.0, 0))
                sums[name] = [total + value, count + 1]

    def row(self, loop: Loop) -> Row:
        sums = loop.position.notes.get(self.name, {})
        return {name: total / count for name, (total, count) in sums.items()}

    def _wait(self, step: int) -> int:
        """The steps from this one to the next that is measured."""
        return min([-step % self._every, *(at - step for at in self._early if at >= step)])


def _measure(
    trainer: Trainer, state: TrainState, batch: Batch, columns: tuple[str, ...]
) -> jax.Array:
    found = norms_and_cosines(trainer, state, batch)
    places = [name.removeprefix("grad_").split("/", 1) for name in columns]
    return trainer.placement.whole(jnp.stack([found[kind][term] for kind, term in places]))
