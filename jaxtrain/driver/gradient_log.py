"""Each term's gradient norm and its cosine with the task's, in the history."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import jax

from jaxtrain.core.forces import norms_and_cosines
from jaxtrain.core.state import TrainState
from jaxtrain.core.trainer import Trainer
from jaxtrain.driver.interludes import Interlude
from jaxtrain.driver.training import Taken
from jaxtrain.store.journal import Row

if TYPE_CHECKING:
    from jaxtrain.driver.loop import Loop

EVERY = 500


class GradientLog(Interlude):
    """Measures the steps whose number is a multiple of ``every``, and reports an epoch's mean."""

    name = "gradients"

    def __init__(self, trainer: Trainer, every: bool | int) -> None:
        self._every, terms = EVERY if every is True else every, list(trainer.objective.terms)
        self.columns = (
            *(f"grad_norm/{name}" for name in terms),
            *(f"grad_share/{name}" for name in terms),
            *(f"grad_cosine/{name}" for name in terms[1:]),
        )

    def steps_until_due(self, loop: Loop) -> int:
        return self._every - loop.position.steps % self._every

    def after_steps(self, loop: Loop, previous: TrainState, taken: Taken, epoch_ends: bool) -> None:
        if (loop.position.steps - taken.steps) % self._every:
            return
        found = loop.training.trainer.compiled(norms_and_cosines)(previous, taken.batch_fn())
        sums = loop.position.notes.setdefault(self.name, {})
        for kind, values in jax.device_get(found).items():
            for name, value in values.items():
                if math.isfinite(value):
                    total, count = sums.get(f"grad_{kind}/{name}", (0.0, 0))
                    sums[f"grad_{kind}/{name}"] = [total + float(value), count + 1]

    def row(self, loop: Loop) -> Row:
        sums = loop.position.notes.get(self.name, {})
        return {name: total / count for name, (total, count) in sums.items()}
