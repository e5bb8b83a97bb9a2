"""The unit in which rows reach the device: enough of them for a chunk of steps."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeAlias

import jax

from jaxtrain.core.batch.rows import Batch
from jaxtrain.data.position import Bookmark
from jaxtrain.devices.placement import Placement

CheckFn: TypeAlias = Callable[[Batch, str], Any]  # of rows, and their data set's name


@dataclasses.dataclass(frozen=True)
class Block:
    """Batches ``start`` to ``stop`` of ``index``, all of one shape.

    Attributes:
        rows: Arrays on the device.
        index: ``[capacity, batch_size]`` row numbers, or ``[capacity]`` batch numbers if ``rows``
            is ``[capacity, batch_size, ...]``. None if ``rows`` is just one batch.
        last: Whether the pass ends with this block.
        bookmark: How a stream finds its way back here.
    """

    rows: Batch
    index: jax.Array | None
    start: int
    stop: int
    last: bool
    bookmark: Bookmark | None = None

    @classmethod
    def of_batch(cls, batch: Batch, placement: Placement, last: bool) -> Self:
        """Put a single batch on the device."""
        return cls(placement.rows(batch), None, 0, 1, last)

    def batch(self, number: int) -> Batch:
        return _gather(self.rows, self.index, number)


def gather(rows: Batch, index: jax.Array | None, number: jax.typing.ArrayLike) -> Batch:
    if index is None:
        return rows
    chosen = jax.lax.dynamic_index_in_dim(index, number, 0, False, allow_negative_indices=False)
    options: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    return jax.tree.map(lambda array: array.at[chosen].get(**options), rows)


_gather = jax.jit(gather)
