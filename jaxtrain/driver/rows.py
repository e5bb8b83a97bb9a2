"""Compute something for every row of a pass, and bring it to the host in order."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core import step
from jaxtrain.core.batch import Batch
from jaxtrain.core.context import Context
from jaxtrain.core.measure import own_context
from jaxtrain.core.model import Model
from jaxtrain.core.state import TrainState
from jaxtrain.core.trainer import Trainer
from jaxtrain.core.trees import PyTree
from jaxtrain.data.block import Block, gather

# It gives a pytree of [rows, ...] arrays, and is hashable, since it names a compiled program.
RowsFn: TypeAlias = Callable[[Trainer, TrainState, Context], PyTree]
Fixed: TypeAlias = tuple[Model, TrainState]


def row_values(trainer: Trainer, fn: RowsFn, fixed: Fixed, blocks: Iterable[Block]) -> PyTree:
    """``fn`` of each batch's context in evaluation mode, joined as NumPy arrays."""
    return joined([of_block(trainer, fn, fixed, block) for block in blocks])


def of_block(trainer: Trainer, fn: RowsFn, fixed: Fixed, block: Block) -> PyTree:
    found = trainer.compiled(_batches, fn=fn)(*fixed, block.rows, block.index, block.stop)
    return jax.tree.map(lambda a: np.concatenate(np.asarray(a)[block.start : block.stop]), found)


def joined(parts: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def _batches(
    trainer: Trainer,
    model: Model,
    state: TrainState,
    rows: Batch,
    index: jax.Array | None,
    count: int,
    fn: RowsFn,
) -> PyTree:
    """``[capacity, batch_size, ...]``, filled up to ``count``."""

    def values(number: int) -> PyTree:
        batch = step.device_rows(model, gather(rows, index, number))
        return fn(trainer, state, own_context(trainer, model, state, batch))

    def fill(number: int, found: PyTree) -> PyTree:
        return jax.tree.map(lambda every, one: every.at[number].set(one), found, values(number))

    capacity = 1 if index is None else len(index)
    empty = jax.tree.map(
        lambda a: jnp.zeros((capacity, *a.shape), a.dtype), jax.eval_shape(values, 0)
    )
    return trainer.placement.whole(jax.lax.fori_loop(0, count, fill, empty))
