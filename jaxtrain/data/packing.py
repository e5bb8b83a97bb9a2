"""Pack batches from the host into blocks, so that they too run many steps to a dispatch."""

import contextlib
import dataclasses
import mmap
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtrain.core.batch.rows import SAMPLE_ROWS, Batch, take
from jaxtrain.data.block import Block
from jaxtrain.data.position import Bookmark
from jaxtrain.devices.placement import Placement

# A block's capacity follows from the batch's shape alone, so a batch meets the same compiled
# program wherever the blocks happen to be cut.
_BLOCK_BYTES = 2**25
_BLOCK_BATCHES = 256
_BLOCK_SECONDS = 0.25  # a slow loader's blocks leave part full


class Numbered(NamedTuple):
    number: int
    batch: Batch
    loader_state: Any = None  # from before this batch was read


@dataclasses.dataclass
class Pack:
    """Copies of consecutive batches of one shape. Copies, because loaders reuse their buffers."""

    first: Numbered
    layout: tuple[Any, ...]
    batch_size: int
    buffers: list[np.ndarray]
    count: int = 0
    last: bool = False

    @classmethod
    def open(cls, first: Numbered, layout: tuple[Any, ...], leaves: list[Any]) -> "Pack":
        fits = _BLOCK_BYTES // max(1, sum(leaf.nbytes for leaf in leaves))
        rows = len(leaves[0]) * max(1, min(_BLOCK_BATCHES, fits))
        return cls(first, layout, len(leaves[0]), [_pages(rows, leaf) for leaf in leaves])

    @property
    def rows(self) -> Batch:
        filled = slice(self.count * self.batch_size)
        return take(jax.tree.unflatten(self.layout[0], self.buffers), filled)

    @property
    def index(self) -> np.ndarray:
        return np.arange(len(self.buffers[0]) // self.batch_size, dtype=np.int32)

    @property
    def batches(self) -> Batch:
        """All of the buffers, as ``[capacity, batch_size, ...]``."""
        shaped = [a.reshape(len(self.index), self.batch_size, *a.shape[1:]) for a in self.buffers]
        return jax.tree.unflatten(self.layout[0], shaped)

    @property
    def is_full(self) -> bool:
        return self.count * self.batch_size == len(self.buffers[0])

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers)

    def add(self, leaves: list[Any]) -> None:
        start = self.count * self.batch_size
        for buffer, leaf in zip(self.buffers, leaves, strict=True):
            buffer[start : start + self.batch_size] = leaf
        self.count += 1

    def to_device(self, placement: Placement, bookmark: Bookmark | None = None) -> Block:
        rows, index = placement.rows(self.batches, axis=1), placement.whole(self.index)
        return Block(rows, index, 0, self.count, self.last, bookmark)


def pack(batches: Iterator[Numbered], closed: threading.Event, timed: bool) -> Iterator[Pack]:
    """Group batches. The first pack is what ``init`` sees, so no clock decides its size."""
    current, is_first, opened = None, True, 0.0
    while not closed.is_set():
        try:
            item = next(batches, None)
        except Exception:
            if current:  # the batches before a failure still count
                yield current
            raise
        if item is None:
            if current:
                current.last = True
                yield current
            return
        leaves, structure = jax.tree.flatten(item.batch)
        layout = (structure, *[(leaf.shape, leaf.dtype) for leaf in leaves])
        if current:
            if is_first:
                enough = current.count * current.batch_size >= SAMPLE_ROWS
            else:
                enough = timed and time.perf_counter() - opened > _BLOCK_SECONDS
            if enough or current.is_full or layout != current.layout:
                yield current
                current, is_first = None, False
        if current is None:
            current, opened = Pack.open(item, layout, leaves), time.perf_counter()
        current.add(leaves)


def _pages(rows: int, like: Any) -> np.ndarray:
    """Zeros in pages of their own, which a CPU device takes over without copying.

    They go back to the system when freed, whereas malloc hoards what short-lived threads used.
    """
    size = rows * like.nbytes // len(like)
    pages = mmap.mmap(-1, max(1, size), access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # a hint for Linux: far fewer page faults
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)[:size].view(like.dtype).reshape(rows, *like.shape[1:])
