"""The unit in which rows reach the device: enough of them for a chunk of steps."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax

from jaxtrain.core.batch.rows import Batch
from jaxtrain.data.position import Bookmark

CheckFn: TypeAlias = Callable[[Batch, str], Any]  # of rows, and their data set's name


@dataclasses.dataclass(frozen=True)
class Block:
    """Batches ``start`` to ``stop`` of a pass, on the device.

    Attributes:
        rows: Arrays on the device.
        index: ``[capacity, batch_size]`` row numbers, or ``[capacity]`` batch numbers if ``rows``
            is ``[capacity, batch_size, ...]``. None if ``rows`` is just one batch.
        last: Whether the pass ends with this block.
        bookmark: How a stream finds its way back here.
        mixed: For batches of several shapes, the block that holds each and its number there. This
            block then has no rows of its own.
    """

    rows: Batch
    index: jax.Array | None
    start: int
    stop: int
    last: bool
    bookmark: Bookmark | None = None
    mixed: Sequence[tuple["Block", int]] = ()

    def batch(self, number: int) -> Batch:
        block, number = self.mixed[number] if self.mixed else (self, number)
        return _gather(block.rows, block.index, number)

    def runs(self, start: int, stop: int) -> Iterator[tuple["Block", int, int]]:
        """Yield these batches in order, as ranges of blocks that have one shape."""
        if not self.mixed:
            yield self, start, stop
        for _, same in itertools.groupby(self.mixed[start:stop], lambda pair: id(pair[0])):
            (block, first), *others = same
            yield block, first, first + 1 + len(others)


def gather(rows: Batch, index: jax.Array | None, number: jax.typing.ArrayLike) -> Batch:
    if index is None:
        return rows
    chosen = jax.lax.dynamic_index_in_dim(index, number, 0, False, allow_negative_indices=False)
    options: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    return jax.tree.map(lambda array: array.at[chosen].get(**options), rows)


_gather = jax.jit(gather)
