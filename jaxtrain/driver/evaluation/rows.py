"""Compute something for every row of a pass, and bring it to the host in order."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.batch.rows import Batch, joined, take
from jaxtrain.core.keys import evaluation_key
from jaxtrain.core.model import Model
from jaxtrain.core.pytrees import PyTree
from jaxtrain.core.state import TrainState
from jaxtrain.core.step.contexts import Contexts
from jaxtrain.core.step.stages import Stages
from jaxtrain.data.block import Block, gather
from jaxtrain.devices.placement import Placement
from jaxtrain.setup.programs import Programs

# It gives a pytree of [rows, ...] arrays, and is hashable, since it names a compiled program.
RowsFn: TypeAlias = Callable[[Stages, TrainState, Contexts], PyTree]


def row_values(
    programs: Programs,
    fn: RowsFn,
    model: Model,
    state: TrainState,
    blocks: Iterable[Block],
    number: int = 0,
) -> PyTree:
    """Return ``fn`` of each batch's contexts in evaluation mode, joined as NumPy arrays.

    ``number`` is that of the first batch.
    """
    run, parts = programs.compiled(_batches, fn=fn, placement=programs.placement), []
    for block in blocks:
        for part, start, stop in block.runs(block.start, block.stop):
            values = jax.device_get(run(model, state, part.rows, part.index, start, stop, number))
            parts.append(jax.tree.map(np.concatenate, take(values, slice(start, stop))))
            number += stop - start
    return joined(parts)


def _batches(
    stages: Stages,
    model: Model,
    state: TrainState,
    rows: Batch,
    index: jax.Array | None,
    start: int,
    stop: int,
    first: int,
    fn: RowsFn,
    placement: Placement,
) -> PyTree:
    """``[capacity, batch_size, ...]``, filled from ``start`` to ``stop``."""

    def values(number: int) -> PyTree:
        key = evaluation_key(first + number - start)
        given = gather(rows, index, number)
        ours = {name: given[name] for name in given if str(name).startswith("reweight/")}
        batch = ours | stages.prepared(given, key, sources=())  # which need not pass them on
        return fn(
            stages, state, stages.loss.forward(model, state, batch, key, train=False, sources=())
        )

    def fill(number: int, filled: PyTree) -> PyTree:
        return jax.tree.map(lambda every, one: every.at[number].set(one), filled, values(number))

    capacity = 1 if index is None else len(index)
    empty = jax.tree.map(
        lambda a: jnp.zeros((capacity, *a.shape), a.dtype), jax.eval_shape(values, 0)
    )
    return placement.readable(jax.lax.fori_loop(start, stop, fill, empty))
