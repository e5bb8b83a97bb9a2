"""Feed rows that are held in arrays."""

import threading
from collections.abc import Generator, Iterator

import jax
import numpy as np

from jaxtrain.core.batch import Batch, row_count, take
from jaxtrain.core.columns import Columns
from jaxtrain.data.block import Block, Bookmark
from jaxtrain.data.order import clamp_batch_size, row_order
from jaxtrain.data.packing import Numbered, pack
from jaxtrain.data.prefetch import prefetch

# Arrays stay on the device up to this share of its memory, or on a CPU, up to this size.
_DEVICE_SHARE = 0.25
_CPU_BYTES = 2**31


class ArrayFeed:
    """Keeps the arrays on the device if they fit, and otherwise sends a block at a time."""

    def __init__(
        self,
        data: Batch,
        columns: Columns,
        batch_size: int | None,
        key: jax.Array | None,
        on_device: bool | None,
        balanced: bool,
    ) -> None:
        self.data, self.columns, self.key, self.rows = data, columns, key, row_count(data)
        self.batch_size = clamp_batch_size(batch_size, self.rows)
        self.steps: int | None = -(-self.rows // self.batch_size)
        self._on_device = self.steps == 1 or (_fits(data) if on_device is None else on_device)
        self._balanced = balanced
        self._resident: Batch | None = None

    def blocks(
        self, epoch: int = 1, step: int = 0, done: int = 0, bookmark: Bookmark | None = None
    ) -> Generator[Block, None, None]:
        """The pass that began at ``step``, less its first ``done`` batches."""
        if self._on_device and self._resident is None:
            self._resident = jax.device_put(self.data)
        if self._resident is not None and self.steps == 1 and not self._balanced:
            yield Block(self._resident, None, 0, 1, last=True)
            return
        order = row_order(self.data, self.batch_size, self.key, step, self._balanced)
        if self._resident is None:
            yield from prefetch(lambda closed: self._from_host(order, done, closed))
            return
        full, short = divmod(self.rows, self.batch_size)
        if done < full:
            index = order[: self.rows - short].reshape(full, -1)
            yield Block(self._resident, jax.device_put(index), done, full, last=not short)
        if short:
            yield Block(self._resident, jax.device_put(order[None, -short:]), 0, 1, last=True)

    def close(self) -> None:
        self._resident = None

    def _from_host(self, order: np.ndarray, done: int, closed: threading.Event) -> Iterator[Block]:
        size, data = self.batch_size, jax.tree.map(np.asarray, self.data)
        starts = range(done * size, self.rows, size)
        batches = (Numbered(at // size, take(data, order[at : at + size])) for at in starts)
        return (packed.to_device() for packed in pack(batches, closed))


def _fits(data: Batch) -> bool:
    on_host = [leaf for leaf in jax.tree.leaves(data) if not isinstance(leaf, jax.Array)]
    if any(map(_is_mapped, on_host)):
        return False
    stats = jax.local_devices()[0].memory_stats() or {}
    limit = _DEVICE_SHARE * stats["bytes_limit"] if "bytes_limit" in stats else _CPU_BYTES
    return sum(leaf.nbytes for leaf in on_host) <= limit


def _is_mapped(array: object) -> bool:
    return isinstance(array, np.memmap) or (
        isinstance(array, np.ndarray) and _is_mapped(array.base)
    )
