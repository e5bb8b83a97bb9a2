"""Each term's gradient norm and its cosine with the task's, in the history."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.state import TrainState
from jaxtrain.core.step.stages import Stages
from jaxtrain.core.terms.objective import Objective
from jaxtrain.data.position import Position
from jaxtrain.devices.placement import Placement
from jaxtrain.driver.extensions.base import Extension, Saved
from jaxtrain.driver.stepping.boundaries import Boundary
from jaxtrain.driver.stepping.training import Chunk
from jaxtrain.setup.datasets import Datasets
from jaxtrain.store.journal import Row

_EVERY = 500
_EARLY = (8, 16, 32, 64, 128, 256)  # so that a short run has a curve too


class GradientLog(Extension):
    """Measures the steps whose number is a multiple of ``every``, and reports an epoch's mean."""

    name = "gradients"

    def __init__(self, objective: Objective, every: bool | int) -> None:
        self._every = _EVERY if every is True else every
        self._early: tuple[int, ...] = _EARLY if every is True else ()
        terms = list(objective.terms)
        self.columns = (
            *(f"grad_norm/{name}" for name in terms),
            *(f"grad_share/{name}" for name in terms),
            *(f"grad_cosine/{name}" for name in terms[1:]),
        )

    def begin(self, data: Datasets, saved: Saved) -> None:
        self.notes = saved.notes or {}  # each column's sum and count over the epoch

    def steps_until_due(self, position: Position) -> int:
        return self._wait(position.steps + 1) + 1

    def needs_previous_state(self, position: Position) -> bool:
        return not self._wait(position.steps)

    def after_steps(self, now: Boundary, chunk: Chunk) -> None:
        if chunk.batches.start == 0:
            self.notes = {}
        if self._wait(now.position.steps - len(chunk.batches)):
            return
        programs = now.programs
        measure = programs.compiled(_measure, columns=self.columns, placement=programs.placement)
        values = np.asarray(measure(chunk.previous, chunk.batch_fn())).tolist()
        for name, value in zip(self.columns, values, strict=True):
            if math.isfinite(value):
                total, count = self.notes.get(name, (0.0, 0))
                self.notes[name] = [total + value, count + 1]

    def row(self, now: Boundary) -> Row:
        return {name: total / count for name, (total, count) in self.notes.items()}

    def _wait(self, step: int) -> int:
        """The steps from this one to the next that is measured."""
        return min([-step % self._every, *(at - step for at in self._early if at >= step)])


def _measure(
    stages: Stages, state: TrainState, batch: Batch, columns: tuple[str, ...], placement: Placement
) -> jax.Array:
    table = stages.loss.compare_gradients(state, *stages.batch(state, batch))
    cells = [name.removeprefix("grad_").split("/", 1) for name in columns]
    return placement.replicated(jnp.stack([table[kind][term] for kind, term in cells]))
