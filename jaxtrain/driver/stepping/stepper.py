"""Run many steps to a dispatch.

The arrays of the carry that a step returns untouched, such as frozen parameters, are constant: they
go into the program and never come out, so they are not copied. The others are changing. They travel
as a flat list, with None in the places of the constant ones, and may be donated.

A step is either always a program of its own, or always the body of a loop whose ends are traced.
The compiler treats that body alike wherever the loop stands, so a step gives the same bits however
the steps are grouped.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.jaxprs import slow_in_loops
from jaxtrain.core.pytrees import PyTree, is_none
from jaxtrain.core.step.stages import Stages
from jaxtrain.data.block import Block, gather
from jaxtrain.devices.placement import Placement
from jaxtrain.driver.stepping.logs import Layout, as_row
from jaxtrain.setup.programs import Function, Programs

MAX_RUN = 1024  # steps to a dispatch, and rows in its log
_SPAN_BYTES = 2**20

Changing: TypeAlias = list[Any]


class StepFn(NamedTuple):
    """``fn(stages, carry, fixed, batch, *options) -> (carry, log)``, as a static argument."""

    fn: Function
    options: tuple[Hashable, ...] = ()


class Stepper:
    """The programs that take steps of one kind.

    Attributes:
        loops: Whether its steps run in a compiled loop. If not, a ``cond`` would be slow too.
        body: What ``looped`` needs to take them within another program.
    """

    def __init__(
        self,
        programs: Programs,
        step: StepFn,
        carry: PyTree,
        fixed: PyTree,
        batch: Batch,
        for_donation: Callable[[Changing], Changing] | None = None,
        is_large: bool = False,
    ) -> None:
        """``batch`` serves only to trace the step. ``for_donation`` gives arrays to overwrite."""
        traced = programs.compiled(_changes, step=step).trace(carry, fixed, batch)
        changes, log = traced.out_info
        self.program, self.layout = traced.jaxpr, Layout(log, programs.stages.loss.reduce)
        self._moves, self._for_donation = [leaf is not None for leaf in changes], for_donation
        self.loops = not slow_in_loops(traced.jaxpr.jaxpr)
        self._waits = is_large and programs.placement.platform == "cpu"
        self.body = Body(step, self.layout.row, programs.placement.specs(self.split(carry)[0]))
        runner = looped if self.loops else _single
        self._run = programs.stepping(runner, for_donation is not None, body=self.body)

    def split(self, carry: PyTree) -> tuple[Changing, PyTree]:
        """Return the changing arrays, and the carry without them."""
        slots, structure = jax.tree.flatten(carry, is_leaf=is_none)
        pairs = list(zip(slots, self._moves, strict=True))
        constant = jax.tree.unflatten(structure, [None if moves else a for a, moves in pairs])
        return [a if moves else None for a, moves in pairs], constant

    def trace(self, carry: PyTree, fixed: PyTree, block: Block) -> Any:
        """Return the program that ``run`` uses on this block, to be lowered and looked at."""
        changing, constant = self.split(carry)
        return self._run.trace(changing, (constant, fixed), block.rows, block.index, 0, 1)

    def run(
        self, carry: PyTree, fixed: PyTree, block: Block, start: int, count: int
    ) -> tuple[PyTree, np.ndarray]:
        """Take ``count`` steps, at most ``MAX_RUN``. Return the carry, and a log row for each."""
        (changing, constant), logs = self.split(carry), []
        changing = self._for_donation(changing) if self._for_donation else changing
        for part, first, stop in block.runs(start, start + count):
            length = stop - first if self.loops else 1
            for number in range(first, stop, length):
                changing, rows = self._run(
                    changing, (constant, fixed), part.rows, part.index, number, number + length
                )
                if self._waits:  # each call in the queue would hold its temporaries
                    jax.block_until_ready(changing)
                logs.append((rows, length))
        rows = np.concatenate([np.asarray(rows)[:length] for rows, length in logs])
        return filled(constant, changing), rows


class Body(NamedTuple):
    step: StepFn
    row: jax.ShapeDtypeStruct  # of its log
    specs: tuple[jax.sharding.PartitionSpec, ...]  # the layouts that the changing arrays keep


def filled(carry: PyTree, changing: Changing) -> PyTree:
    """Return the carry with these changing arrays in their places."""
    slots, structure = jax.tree.flatten(carry, is_leaf=is_none)
    pairs = zip(slots, changing, strict=True)
    return jax.tree.unflatten(structure, [old if new is None else new for old, new in pairs])


def looped(
    programs: Programs,
    changing: Changing,
    rest: PyTree,
    rows: Batch,
    index: jax.Array | None,
    start: jax.Array | int,
    stop: jax.Array,
    body: Body,
) -> tuple[Changing, jax.Array]:
    """Take steps in a loop. ``rest`` holds the constant arrays, and the step's ``fixed``."""

    def steps(
        first: ArrayLike, last: ArrayLike, batch_fn: Callable[[int], Batch], both: PyTree
    ) -> PyTree:
        def one(number: int, both: tuple[Changing, jax.Array]) -> tuple[Changing, jax.Array]:
            changing, row = _step(programs, body, both[0], rest, batch_fn(number))
            return changing, jax.lax.dynamic_update_index_in_dim(
                both[1], row, number - start, axis=0, allow_negative_indices=False
            )

        return jax.lax.fori_loop(first, last, one, both)

    def steps_of_span(carry: PyTree) -> PyTree:
        assert index is not None
        first, both = carry
        at, last = jax.lax.min(first, len(index) - span), jax.lax.min(first + span, stop)
        numbers = jax.lax.dynamic_slice_in_dim(index, at, span, allow_negative_indices=False)
        near = gather(rows, numbers[None], 0)
        return last, steps(first, last, lambda n: gather(near, jnp.arange(span), n - at), both)

    capacity = 1 if index is None else min(MAX_RUN, len(index))
    both = changing, jnp.zeros((capacity, body.row.size), body.row.dtype)
    if span := _span(programs.placement, rows, index):
        both = jax.lax.while_loop(lambda carry: carry[0] < stop, steps_of_span, (start, both))[1]
    else:
        both = steps(start, stop, functools.partial(gather, rows, index), both)
    return _placed(programs.placement, body, both[0]), programs.placement.replicated(both[1])


def _single(
    programs: Programs,
    changing: Changing,
    rest: PyTree,
    rows: Batch,
    index: jax.Array | None,
    start: ArrayLike,
    stop: ArrayLike,
    body: Body,
) -> tuple[Changing, jax.Array]:
    changing, row = _step(programs, body, changing, rest, gather(rows, index, start))
    return changing, programs.placement.replicated(row[None])


def _step(
    programs: Programs, body: Body, changing: Changing, rest: PyTree, batch: Batch
) -> tuple[Changing, jax.Array]:
    step = programs.compiled(_changes, step=body.step)
    changes, log = step(filled(rest[0], changing), rest[1], batch)
    changes = [old if new is None else new for new, old in zip(changes, changing, strict=True)]
    if (row := as_row(log)).shape != body.row.shape:
        raise ValueError(
            "A metric gives more numbers for one batch than for another, so they cannot be added "
            "up. Make its shape independent of the batch's. Under a mask, an output [rows, n] is "
            "read as n labels; for a sequence, give it the shape [rows, positions, 1]."
        )
    return _placed(programs.placement, body, changes), row


def _changes(
    stages: Stages, carry: PyTree, fixed: PyTree, batch: Batch, step: StepFn
) -> tuple[Changing, PyTree]:
    new, log = step.fn(stages, carry, fixed, batch, *step.options)
    pairs = zip(_slots(new), _slots(carry), strict=True)
    return [None if after is before else after for after, before in pairs], log


def _slots(tree: PyTree) -> Changing:
    return jax.tree.leaves(tree, is_leaf=is_none)


def _placed(placement: Placement, body: Body, changing: Changing) -> Changing:
    """Tell the compiler on which devices the changing arrays are."""
    pairs = zip(changing, body.specs, strict=True)
    return [None if array is None else placement.put(array, spec) for array, spec in pairs]


def _span(placement: Placement, rows: Batch, index: jax.Array | None) -> int:
    """Return how many small batches to gather at once, if any. One at a time waits on memory."""
    if index is None or index.ndim < 2 or placement.mesh is not None:
        return 0
    size = sum(leaf.nbytes // len(leaf) for leaf in jax.tree.leaves(rows)) * index.shape[1]
    span = _SPAN_BYTES // max(size, _SPAN_BYTES // 128)
    return span if 16 <= span < len(index) else 0
