"""Run many steps to a dispatch.

A step is ``step_fn(stages, carry, fixed, batch) -> (carry, log)``. The arrays of the carry that it
returns untouched, such as frozen parameters, are constant: they go into the program and never come
out, so they are not copied. The others are changing. They travel as a flat list, with None in the
places of the constant ones, and may be donated.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.jaxprs import slow_in_loops
from jaxtrain.core.pytrees import PyTree, all_finite, is_none
from jaxtrain.core.step.stages import Stages
from jaxtrain.data.block import Block, gather
from jaxtrain.devices.placement import Placement
from jaxtrain.driver.stepping.logs import Layout, as_row
from jaxtrain.setup.programs import Function, Programs

MAX_RUN = 1024  # steps to a dispatch, and rows in its log
SCAN_LENGTH = 32  # of the one loop that an accelerator compiles
_SPAN_BYTES = 2**20

Changing: TypeAlias = list[Any]
Ended: TypeAlias = tuple[
    Changing, jax.Array, jax.Array | None
]  # with the logs, and if all is finite


class Outcome(NamedTuple):
    carry: PyTree
    rows: np.ndarray  # [steps, columns]
    finite: bool  # whether all of the parameters are; looked at only after unguarded steps


class Stepper:
    def __init__(
        self,
        programs: Programs,
        step_fn: Function,
        carry: PyTree,
        fixed: PyTree,
        batch: Batch,
        for_donation: Callable[[Changing], Changing] | None = None,
        **static: Any,
    ) -> None:
        """``batch`` serves only to trace the step. ``for_donation`` turns donation on."""
        static["step_fn"] = step_fn
        traced = programs.compiled(_changes, **static).trace(carry, fixed, batch)
        changes, log = traced.out_info
        self.program, self.layout = traced.jaxpr, Layout(log, programs.stages.loss.reduce)
        self._moves, self._for_donation = [leaf is not None for leaf in changes], for_donation
        self._on_cpu = programs.placement.platform == "cpu"
        # On a CPU, a step large enough for donation gains nothing from a loop.
        self.fused = not (slow_in_loops(traced.jaxpr.jaxpr) or (self._on_cpu and for_donation))
        build = functools.partial(programs.stepping, donate=for_donation is not None, **static)
        self._single, self._loop = (
            build(r, _changes) for r in (_single, _loop if self._on_cpu else _scan)
        )

    def split(self, carry: PyTree) -> tuple[Changing, PyTree]:
        """The changing arrays, and the carry without them."""
        slots, structure = jax.tree.flatten(carry, is_leaf=is_none)
        pairs = list(zip(slots, self._moves, strict=True))
        constant = jax.tree.unflatten(structure, [None if moves else a for a, moves in pairs])
        return [a if moves else None for a, moves in pairs], constant

    def trace(self, carry: PyTree, fixed: PyTree, block: Block) -> Any:
        """The program that ``run`` uses most on this block, to be lowered and looked at."""
        changing, constant = self.split(carry)
        arguments = changing, (constant, fixed), block.rows, block.index, 0
        if not self._loops(block):
            return self._single.trace(*arguments)
        return self._loop.trace(*arguments, *[1] * self._on_cpu)

    def run(self, carry: PyTree, fixed: PyTree, block: Block, start: int, count: int) -> Outcome:
        """Take ``count`` steps, at most ``MAX_RUN``, and only then wait for their logs."""
        changing, constant = self.split(carry)
        changing, stop, logs = (
            self._for_donation(changing) if self._for_donation else changing,
            start + count,
            [],
        )
        loops = self._loops(block)
        while start < stop:
            if loops and self._on_cpu:
                program, more, taken = self._loop, [stop], count
            elif loops and start % SCAN_LENGTH == 0 and start + SCAN_LENGTH <= stop:
                program, more, taken = self._loop, [], SCAN_LENGTH
            else:
                program, more, taken = self._single, [], 1
            changing, rows, finite = program(
                changing, (constant, fixed), block.rows, block.index, start, *more
            )
            if self._for_donation and self._on_cpu:  # each step in the queue would hold temporaries
                jax.block_until_ready(changing)
            logs.append((rows, taken))
            start += taken
        rows = np.concatenate([np.atleast_2d(np.asarray(rows))[:taken] for rows, taken in logs])
        carry = _filled(constant, changing)
        return Outcome(carry, rows, _finite_on_host(carry) if finite is None else bool(finite))

    def _loops(self, block: Block) -> bool:
        least = 2 if self._on_cpu else SCAN_LENGTH
        return self.fused and block.index is not None and len(block.index) >= least


def _changes(
    stages: Stages, carry: PyTree, fixed: PyTree, batch: Batch, step_fn: Function, **static: Any
) -> tuple[Changing, PyTree]:
    new, log = step_fn(stages, carry, fixed, batch, **static)
    pairs = zip(_slots(new), _slots(carry), strict=True)
    return [None if after is before else after for after, before in pairs], log


def _slots(tree: PyTree) -> Changing:
    return jax.tree.leaves(tree, is_leaf=is_none)


def _filled(carry: PyTree, changing: Changing) -> PyTree:
    slots, structure = jax.tree.flatten(carry, is_leaf=is_none)
    pairs = zip(slots, changing, strict=True)
    return jax.tree.unflatten(structure, [old if new is None else new for old, new in pairs])


def _changing_of(carry: PyTree, like: Changing) -> Changing:
    return [None if old is None else new for new, old in zip(_slots(carry), like, strict=True)]


def _step(
    step: Function, placement: Placement, changing: Changing, rest: PyTree, batch: Batch
) -> tuple[Changing, jax.Array]:
    carry = _filled(rest[0], changing)
    changes, log = step(carry, rest[1], batch)
    return _changing_of(placement.state(_filled(carry, changes)), changing), as_row(log)


def _single(
    step: Function,
    placement: Placement,
    changing: Changing,
    rest: PyTree,
    rows: Batch,
    index: jax.Array | None,
    number: int,
) -> Ended:
    return _ended(
        placement, rest, *_step(step, placement, changing, rest, gather(rows, index, number))
    )


def _scan(
    step: Function,
    placement: Placement,
    changing: Changing,
    rest: PyTree,
    rows: Batch,
    index: jax.Array,
    start: int,
) -> Ended:
    """A GPU waits for the host at each turn of a loop whose length it does not know in advance."""

    def body(changing: Changing, number: jax.Array) -> tuple[Changing, jax.Array]:
        return _step(step, placement, changing, rest, gather(rows, index, number))

    return _ended(placement, rest, *jax.lax.scan(body, changing, start + jnp.arange(SCAN_LENGTH)))


def _loop(
    step: Function,
    placement: Placement,
    changing: Changing,
    rest: PyTree,
    rows: Batch,
    index: jax.Array,
    start: int,
    stop: int,
) -> Ended:
    """On a CPU the ends are traced, so one compilation serves chunks of any length."""

    def steps(
        first: ArrayLike, last: ArrayLike, batch_fn: Callable[[int], Batch], both: PyTree
    ) -> PyTree:
        def body(number: int, both: tuple[Changing, jax.Array]) -> tuple[Changing, jax.Array]:
            changing, row = _step(step, placement, both[0], rest, batch_fn(number))
            return changing, jax.lax.dynamic_update_index_in_dim(
                both[1], row, number - start, axis=0, allow_negative_indices=False
            )

        return jax.lax.fori_loop(first, last, body, both)

    def steps_of_span(carry: PyTree) -> PyTree:
        first, both = carry
        at, last = jax.lax.min(first, len(index) - span), jax.lax.min(first + span, stop)
        numbers = jax.lax.dynamic_slice_in_dim(index, at, span, allow_negative_indices=False)
        near = gather(rows, numbers[None], 0)
        return last, steps(first, last, lambda n: gather(near, jnp.arange(span), n - at), both)

    batch = jax.eval_shape(gather, rows, index, 0)
    row = jax.eval_shape(lambda b: _step(step, placement, changing, rest, b)[1], batch)
    both = changing, jnp.zeros((min(MAX_RUN, len(index)), row.size), row.dtype)
    if span := _span(placement, index, batch):
        both = jax.lax.while_loop(lambda carry: carry[0] < stop, steps_of_span, (start, both))[1]
    else:
        both = steps(start, stop, functools.partial(gather, rows, index), both)
    return _ended(placement, rest, *both)


def _span(placement: Placement, index: jax.Array, batch: Batch) -> int:
    """How many small batches to gather at once, if any. One at a time waits on memory."""
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(batch))
    span = _SPAN_BYTES // max(size, _SPAN_BYTES // 128)
    return span if index.ndim == 2 and placement.mesh is None and 16 <= span < len(index) else 0


def _ended(placement: Placement, rest: PyTree, changing: Changing, logs: jax.Array) -> Ended:
    carry = placement.state(_filled(rest[0], changing))
    changing = _changing_of(carry, changing)
    if placement.mesh is None and placement.platform == "cpu":
        return changing, logs, None  # NumPy reads these arrays in place, and needs no compilation
    return changing, placement.whole(logs), placement.whole(all_finite(_watched(carry)))


def _watched(carry: PyTree) -> PyTree:
    """The parameters, in unguarded training."""
    return carry[0].params if carry and carry[1] is None else None


def _finite_on_host(carry: PyTree) -> bool:
    return all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(_watched(carry)))
