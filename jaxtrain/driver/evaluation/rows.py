"""Compute something for every row of a pass, and bring it to the host in order."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.batch.rows import Batch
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
    programs: Programs, fn: RowsFn, model: Model, state: TrainState, blocks: Iterable[Block]
) -> PyTree:
    """``fn`` of each batch's contexts in evaluation mode, joined as NumPy arrays."""
    run = programs.compiled(_batches, fn=fn, placement=programs.placement)

    def of_block(block: Block) -> PyTree:
        found = jax.device_get(run(model, state, block.rows, block.index, block.stop))
        return jax.tree.map(lambda a: np.concatenate(a[block.start : block.stop]), found)

    return joined([of_block(block) for block in blocks])


def joined(parts: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def _batches(
    stages: Stages,
    model: Model,
    state: TrainState,
    rows: Batch,
    index: jax.Array | None,
    count: int,
    fn: RowsFn,
    placement: Placement,
) -> PyTree:
    """``[capacity, batch_size, ...]``, filled up to ``count``."""

    def values(number: int) -> PyTree:
        batch = stages.prepared(gather(rows, index, number), jax.random.key(0), sources=())
        return fn(
            stages,
            state,
            stages.loss.forward(model, state, batch, jax.random.key(0), train=False, sources=()),
        )

    def fill(number: int, found: PyTree) -> PyTree:
        return jax.tree.map(lambda every, one: every.at[number].set(one), found, values(number))

    capacity = 1 if index is None else len(index)
    empty = jax.tree.map(
        lambda a: jnp.zeros((capacity, *a.shape), a.dtype), jax.eval_shape(values, 0)
    )
    return placement.whole(jax.lax.fori_loop(0, count, fill, empty))
