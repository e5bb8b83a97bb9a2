"""Run many steps to a dispatch.

A step is ``step_fn(trainer, carry, fixed, batch) -> (carry, log)``. Its loop has a traced count,
so one compilation serves runs of any length and results do not depend on where runs end.

Nothing is donated. The loop copies its carry once for each dispatch and updates the copy in
place, so every state that was ever handed out stays readable: for a replay, a callback, the best
model, or a save in the background.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.batch import Batch
from jaxtrain.core.convolution import slow_in_loops
from jaxtrain.core.state import TrainState
from jaxtrain.core.trainer import Trainer
from jaxtrain.core.trees import PyTree, stayed_finite
from jaxtrain.data.block import Block, gather
from jaxtrain.driver.logs import Layout, as_row

StepFn: TypeAlias = Callable[[Trainer, PyTree, PyTree, Batch], tuple[PyTree, PyTree]]

MAX_RUN = 1024  # steps to a dispatch, and rows in its log


class Outcome(NamedTuple):
    carry: PyTree
    rows: np.ndarray  # [steps, columns]
    finite: bool  # whether the parameters stayed finite


class Stepper:
    def __init__(
        self, trainer: Trainer, step_fn: StepFn, carry: PyTree, fixed: PyTree, batch: Batch
    ) -> None:
        """``batch`` serves only to trace the step, and so to choose how it runs."""
        traced = trainer.compiled(step_fn).trace(carry, fixed, batch)
        self.layout = Layout.of(traced.out_info[1])
        self.fused = not slow_in_loops(traced.jaxpr.jaxpr)
        self._loop = trainer.compiled(_loop, step_fn=step_fn)
        self._single = trainer.compiled(_single, step_fn=step_fn)

    def run(self, carry: PyTree, fixed: PyTree, block: Block, start: int, count: int) -> Outcome:
        """Take ``count`` steps, at most ``MAX_RUN``, and wait for their logs."""
        if self.fused and block.index is not None and len(block.index) > 1:
            carry, rows, finite = self._loop(carry, fixed, block.rows, block.index, start, count)
            return Outcome(carry, np.asarray(rows)[:count], bool(finite))
        logs = []
        for number in range(start, start + count):
            carry, *log = self._single(carry, fixed, block.rows, block.index, number)
            logs.append(log)
        finite = all(bool(flag) for _, flag in logs)
        return Outcome(carry, np.stack([np.asarray(row) for row, _ in logs]), finite)


def _single(
    trainer: Trainer,
    carry: PyTree,
    fixed: PyTree,
    rows: Batch,
    index: jax.Array | None,
    number: int,
    step_fn: StepFn,
) -> tuple[PyTree, jax.Array, jax.Array]:
    new, log = trainer.compiled(step_fn)(carry, fixed, gather(rows, index, number))
    return _placed(trainer, new, as_row(log), carry)


def _loop(
    trainer: Trainer,
    carry: PyTree,
    fixed: PyTree,
    rows: Batch,
    index: jax.Array,
    start: int,
    count: int,
    step_fn: StepFn,
) -> tuple[PyTree, jax.Array, jax.Array]:
    def step(carry: PyTree, number: int) -> tuple[PyTree, jax.Array]:
        carry, log = trainer.compiled(step_fn)(carry, fixed, gather(rows, index, start + number))
        return trainer.placement.state(carry), as_row(log)

    def body(number: int, both: tuple[PyTree, jax.Array]) -> tuple[PyTree, jax.Array]:
        carry, row = step(both[0], number)
        logs = jax.lax.dynamic_update_index_in_dim(
            both[1], row, number, axis=0, allow_negative_indices=False
        )
        return carry, logs

    row = jax.eval_shape(step, carry, 0)[1]
    logs = jnp.zeros((min(MAX_RUN, len(index)), row.size), row.dtype)
    new, logs = jax.lax.fori_loop(0, count, body, (carry, logs))
    return _placed(trainer, new, logs, carry)


STEPPING = (_single, _loop)  # their arguments are the carry, fixed, rows, index, and then numbers


def _placed(
    trainer: Trainer, new: TrainState | None, logs: jax.Array, old: TrainState | None
) -> tuple[PyTree, jax.Array, jax.Array]:
    finite = stayed_finite(new and new.params, old and old.params)
    placement = trainer.placement
    return placement.state(new), placement.whole(logs), placement.whole(finite)
