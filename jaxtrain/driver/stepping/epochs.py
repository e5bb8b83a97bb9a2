"""Run many whole epochs, with their validation, in one program.

The device only records: each epoch's logs and, for early stopping, a copy of its model. The host
then judges the epochs as it would have one by one, so the rule may read any column.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.model import STATIC
from jaxtrain.core.pytrees import PyTree, is_key, shapes_of
from jaxtrain.core.state import TrainState
from jaxtrain.data.block import Block
from jaxtrain.driver.stepping.stepper import MAX_RUN, Body, Changing, filled, looped
from jaxtrain.driver.stepping.training import Due, Training
from jaxtrain.setup.programs import Programs

_RECORD_BYTES = 2**22  # of the logs, the orders of rows and the copies of one program


class Evaluation(NamedTuple):
    """A pass over validation rows, whose step counts its batches."""

    body: Body
    blocks: list[Block]
    sources: dict[str, Batch]


class Record(NamedTuple):
    """What some epochs leave.

    Attributes:
        logs: For training and then each evaluation, ``[epochs, batches, columns]``.
        copies: For each dtype, ``[epochs, size]``. A CPU writes one array far faster than many.
    """

    state: TrainState
    logs: list[Any]
    copies: dict[str, Any]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Pass:
    body: Body = dataclasses.field(metadata=STATIC)
    blocks: list[tuple[Batch, Any]]  # rows and indexes
    fixed: PyTree


class Epochs:
    """``capacity`` is the most epochs that one program takes. It may be 0."""

    def __init__(
        self, training: Training, state: TrainState, evaluations: Sequence[Evaluation], copies: bool
    ) -> None:
        self._training, self._copies, feed = training, copies, training.feed
        self._evaluations = [
            _Pass(each.body, jax.device_put([(b.rows, b.index) for b in each.blocks]), each.sources)
            for each in evaluations
        ]
        passes = [(training.stepper.body, feed.passes([0]) or []), *(e[:2] for e in evaluations)]
        judged = _judged(state, training.stepper.split((state, None))[0], copies)
        self._judged = shapes_of(judged)
        size = 4 * (feed.rows or 0) * feed.shuffles
        size += sum(leaf.nbytes for leaf in jax.tree.leaves(judged))
        size += sum(4 * body.row.size * block.stop for body, own in passes for block in own)
        fits = all(own and max(block.stop for block in own) <= MAX_RUN for _, own in passes)
        fits &= not any(map(is_key, judged))
        self.capacity = min(MAX_RUN, _RECORD_BYTES // size) if fits else 0

    def start(self, state: TrainState, step: int, validates: Sequence[bool]) -> Record:
        """Begin as many epochs as ``validates`` has entries, and return without waiting."""
        training, count, feed = self._training, len(validates), self._training.feed
        rows = [
            (block.rows, self._padded(block.index) if feed.shuffles else block.index)
            for block in feed.passes([step + n * (feed.steps or 1) for n in range(count)]) or ()
        ]
        changing, constant = training.stepper.split((state, None))
        changing, record = training.programs.stepping(_epochs, copies=self._copies)(
            changing,
            constant,
            _Pass(training.stepper.body, rows, (training.draws, Due())),
            self._evaluations,
            self._padded(np.asarray(validates)),
            count,
        )
        return Record(filled(constant, changing)[0], *record)

    def judged_state(self, record: Record, number: int) -> TrainState:
        """Return the last state, but with the model of one epoch, as NumPy arrays."""
        rest = {dtype: np.asarray(every)[number] for dtype, every in record.copies.items()}

        def copy(like: jax.Array) -> np.ndarray:
            own, rest[like.dtype.name] = np.split(rest[like.dtype.name], [like.size])
            return own.reshape(like.shape).copy()

        return filled((record.state, None), jax.tree.map(copy, self._judged))[0]

    def _padded(self, array: Any) -> np.ndarray:
        return np.pad(array, [(0, self.capacity - len(array))] + [(0, 0)] * (array.ndim - 1))


def _judged(state: TrainState, changing: Changing, copies: bool) -> Changing:
    """Keep only what early stopping needs: the model, and the memories of the rules for mu."""
    needed = state.average or (state.params, state.model_state), state.controllers
    kept = set(map(id, jax.tree.leaves(needed) if copies else ()))
    return [array if id(array) in kept else None for array in changing]


def _epochs(
    programs: Programs,
    changing: Changing,
    constant: PyTree,
    training: _Pass,
    evaluations: list[_Pass],
    validates: jax.Array,
    count: int,
    copies: bool,
) -> tuple[Changing, PyTree]:
    def run(own: _Pass, changing: Changing, rest: PyTree, number: int, is_due: Any) -> PyTree:
        """The loops' ends depend on ``is_due``, so the compiler cannot dissolve a loop of one."""
        logs = []
        for rows, indexes in own.blocks:
            # An array with a single entry has it for every number.
            index = (
                None if indexes is None else jax.lax.dynamic_index_in_dim(indexes, number, 0, False)
            )
            stop = jnp.where(is_due, 1 if index is None else len(index), 0)
            changing, log = looped(programs, changing, rest, rows, index, 0, stop, own.body)
            logs.append(log)
        return changing, jnp.concatenate(logs)

    def epoch(number: int, both: PyTree) -> PyTree:
        changing, log = run(training, both[0], (constant, training.fixed), number, number < count)
        state = filled(constant, changing)[0]
        model, first = programs.stages.model_at(state), [jnp.int32(0)]
        logs = [
            run(own, first, (None, (model, state, own.fixed)), number, validates[number])[1]
            for own in evaluations
        ]
        entry = [log, *logs], copy(changing)
        return changing, jax.tree.map(
            lambda every, one: jax.lax.dynamic_update_index_in_dim(every, one, number, 0),
            both[1],
            entry,
        )

    def copy(changing: Changing) -> dict[str, jax.Array]:
        by_dtype = collections.defaultdict(list)
        for array in jax.tree.leaves(_judged(filled(constant, changing)[0], changing, copies)):
            by_dtype[array.dtype.name].append(array.ravel())
        return {dtype: jnp.concatenate(arrays) for dtype, arrays in by_dtype.items()}

    def blank(own: _Pass) -> jax.Array:
        batches = sum(1 if index is None else index.shape[1] for _, index in own.blocks)
        return jnp.zeros((batches, own.body.row.size), own.body.row.dtype)

    entry = [blank(own) for own in (training, *evaluations)], copy(changing)
    record = jax.tree.map(lambda a: jnp.broadcast_to(a, (len(validates), *a.shape)), entry)
    return jax.lax.fori_loop(0, count, epoch, (changing, record))
