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
from jaxtrain.core.pytrees import total_bytes
from jaxtrain.data.block import Block
from jaxtrain.data.position import Bookmark
from jaxtrain.devices.placement import Placement

# A block's capacity follows from the batch's shape alone, so a batch meets the same compiled
# program wherever the blocks happen to be cut.
_BLOCK_BYTES = 2**25
_BLOCK_BATCHES, _JOINT_BATCHES = 256, 64  # several processes take slower steps, so fewer will do
_MIXED_BYTES, _MIXED_BATCHES = 2**27, 1024  # of a block whose batches have several shapes
_BLOCK_SECONDS = 0.25  # a slow loader's blocks leave part full


class Numbered(NamedTuple):
    number: int
    batch: Batch
    bookmark: Any = None  # the way back to this batch, or to one shortly before it


@dataclasses.dataclass
class Pack:
    """Copies of batches of one shape. Copies, because loaders reuse their buffers."""

    first: Numbered
    layout: tuple[Any, ...]
    batch_size: int
    buffers: list[np.ndarray]
    numbers: list[int] = dataclasses.field(default_factory=list)

    @property
    def count(self) -> int:
        return len(self.numbers)

    @classmethod
    def open(cls, first: Numbered, layout: tuple[Any, ...], leaves: list[Any], most: int) -> "Pack":
        fits = _BLOCK_BYTES // max(1, total_bytes(leaves))
        rows = len(leaves[0]) * max(1, min(most, fits))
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

    def add(self, number: int, leaves: list[Any]) -> None:
        start = self.count * self.batch_size
        for buffer, leaf in zip(self.buffers, leaves, strict=True):
            buffer[start : start + self.batch_size] = leaf
        self.numbers.append(number)

    def to_device(self, placement: Placement) -> Block:
        rows, index = placement.rows(self.batches, axis=1), placement.replicated(self.index)
        return Block(rows, index, 0, self.count, last=False)


@dataclasses.dataclass
class Packs:
    """Consecutive batches, in one pack for each of their shapes."""

    by_layout: dict[tuple[Any, ...], Pack] = dataclasses.field(default_factory=dict)
    count: int = 0
    nbytes: int = 0
    last: bool = False  # whether the pass ends with them

    def __iter__(self) -> Iterator[Pack]:
        return iter(self.by_layout.values())

    @property
    def first(self) -> Pack:
        return next(iter(self))

    @property
    def end(self) -> int:
        """The number of the batch that follows them."""
        return self.first.numbers[0] + self.count

    def add(self, item: Numbered, layout: tuple[Any, ...], leaves: list[Any], most: int) -> None:
        if (own := self.by_layout.get(layout)) is None:
            own = self.by_layout[layout] = Pack.open(item, layout, leaves, most)
            self.nbytes += total_bytes(own.buffers)
        own.add(item.number, leaves)
        self.count += 1

    def has_room(self, layout: tuple[Any, ...], mixes: bool) -> bool:
        if own := self.by_layout.get(layout):
            return not own.is_full and self.count < _MIXED_BATCHES
        return mixes and self.nbytes < _MIXED_BYTES

    def in_order(self) -> list[tuple[Pack, int]]:
        """Return each batch's pack, and its number there."""
        located = {number: (own, at) for own in self for at, number in enumerate(own.numbers)}
        return [located[number] for number in sorted(located)]

    def to_device(self, placement: Placement, bookmark: Bookmark | None = None) -> Block:
        blocks = {id(own): own.to_device(placement) for own in self}
        if len(blocks) == 1:
            return dataclasses.replace(*blocks.values(), last=self.last, bookmark=bookmark)
        mixed = [(blocks[id(own)], at) for own, at in self.in_order()]
        return Block({}, None, 0, self.count, self.last, bookmark, mixed)


def pack(batches: Iterator[Numbered], closed: threading.Event, is_alone: bool) -> Iterator[Packs]:
    """Group batches.

    The first group is what the checks see, so it has one shape and no clock decides its size. The
    same holds for all groups unless this process ``is_alone``, so that all processes cut alike.
    """
    current, is_first, opened = Packs(), True, 0.0
    while not closed.is_set():
        try:
            item = next(batches, None)
        except Exception:
            if current.count:  # the batches before a failure still count
                yield current
            raise
        if item is None:
            if current.count:
                current.last = True
                yield current
            return
        leaves, structure = jax.tree.flatten(item.batch)
        layout = (structure, *[(leaf.shape, leaf.dtype) for leaf in leaves])
        if current.count:
            if is_first:
                enough = current.count * current.first.batch_size >= SAMPLE_ROWS
            else:
                enough = is_alone and time.perf_counter() - opened > _BLOCK_SECONDS
            if enough or not current.has_room(layout, mixes=is_alone and not is_first):
                yield current
                current = Packs()
                is_first = False
                opened = time.perf_counter()
        current.add(item, layout, leaves, _BLOCK_BATCHES if is_alone else _JOINT_BATCHES)


def _pages(rows: int, like: Any) -> np.ndarray:
    """Zeros in pages of their own, which a CPU device takes over without copying.

    They go back to the system when freed, whereas malloc hoards what short-lived threads used.
    """
    size = rows * like.nbytes // len(like)
    pages = mmap.mmap(-1, max(1, size), access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # a hint for Linux: far fewer page faults
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)[:size].view(like.dtype).reshape(rows, *like.shape[1:])
