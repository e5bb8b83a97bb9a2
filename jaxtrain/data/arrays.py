"""Feed rows that are held in arrays."""

import contextlib
import copy
import dataclasses
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxtrain.core.batch.checks import check_data, located
from jaxtrain.core.batch.convert import as_batch
from jaxtrain.core.batch.frames import (
    check_categories,
    matching_columns,
    naming_columns,
    without_rows,
)
from jaxtrain.core.batch.rows import Batch, random_subset, row_count, take
from jaxtrain.core.batch.whole import holds_whole
from jaxtrain.core.pytrees import total_bytes
from jaxtrain.data.block import Block, CheckFn
from jaxtrain.data.feed import Batches, Feed, FeedRequest
from jaxtrain.data.order import batches, clamp_batch_size, row_order
from jaxtrain.data.packing import Numbered, pack
from jaxtrain.data.position import START, Position
from jaxtrain.data.prefetch import prefetch

# Arrays stay on the device up to this share of its memory, or on a CPU, up to this size.
_DEVICE_SHARE = 0.25
_CPU_BYTES = 2**31


class ArrayFeed(Feed):
    """Keeps the arrays on the device if they fit, and otherwise sends a block at a time.

    Each of several devices keeps them all, so that it finds its part of any batch by itself.
    """

    unsupported: ClassVar[Mapping[str, str]] = {}
    checks_itself = True
    rows: int
    batch_size: int

    def __init__(self, data: Any, request: FeedRequest) -> None:
        super().__init__(data, request)
        title, runtime = request.title, request.runtime
        with located(title), runtime.placement.inactive():
            try:
                rows = runtime.on_host(as_batch(data), title)
                self.columns = matching_columns(data, request.columns)
            except (TypeError, ValueError) as error:
                error.add_note(f"This is in {title}.")
                raise
        runtime.hosts.require_same(
            {f"the columns of {title}": self.columns}, "Put them in one order."
        )
        rows, self.own_rows = runtime.hosts.pool(rows, title)
        self.data = rows if request.max_rows is None else random_subset(rows, request.max_rows)
        self._frames, self.rows = without_rows(data), row_count(self.data)
        if request.is_training:
            check_categories(data)
        with naming_columns(self._frames, title):
            check_data(self.data, title, request.nan_keys)
        self.batch_size = clamp_batch_size(request.batch_size, self.rows)
        self.steps = -(-self.rows // self.batch_size)
        self._key, self._balanced, on_device = request.key, request.balanced, request.on_device
        self.shuffles = self._key is not None and not self._is_one_batch
        self._on_device = self.steps == 1 or (_fits(self.data) if on_device is None else on_device)
        self._resident: Batch | None = None

    @staticmethod
    def accepts(data: Any) -> bool:
        return True  # so that as_batch says what is wrong with anything else

    @staticmethod
    def can_be_shared(data: Any) -> bool:
        return True

    @contextlib.contextmanager
    def preview(self) -> Iterator[Batches]:
        with naming_columns(self._frames, self.title):
            yield Batches(self.data, self.batch_size)

    def blocks(
        self, at: Position = START, check: CheckFn | None = None
    ) -> Generator[Block, None, None]:
        step, done = at.order_step, at.batches
        if not self._on_device:
            order = self.order(step)
            yield from prefetch(lambda closed: self._from_host(order, done, closed))
            return
        for block in self._resident_blocks(None if self._is_one_batch else self.order(step)):
            if done < block.stop:
                index = self.runtime.placement.replicated(block.index)
                yield dataclasses.replace(block, index=index, start=done)
            done = 0

    def passes(self, steps: Sequence[int]) -> list[Block] | None:
        if not self._on_device:
            return None
        orders = (self.order(step) for step in (steps if self.shuffles else steps[:1]))
        return self._resident_blocks(None if self._is_one_batch else np.stack(list(orders)))

    def order(self, step: int) -> np.ndarray:
        """The row numbers of the pass that began at ``step``."""
        return row_order(self.data, self.batch_size, self._key, step, self._balanced)

    def splits_rows(self) -> bool:
        return not self._is_one_batch

    def row_numbers(self, at: Position) -> np.ndarray:
        return self.order(at.order_step)[at.batches * self.batch_size :]

    def in_order(self) -> Self:
        feed = copy.copy(self)
        resident = self.resident if self._on_device else None
        vars(feed).update(_key=None, _balanced=False, _resident=resident)
        return feed

    def inputs(self) -> Iterator[Batch]:
        if holds_whole(self.data):
            return super().inputs()
        return map(self.runtime.placement.rows, batches({"x": self.data["x"]}, self.batch_size))

    def revise(self, **arrays: Any) -> None:
        """Put other arrays under some keys."""
        if self._on_device:
            self._resident = self.resident | self._put(arrays)
        self.data = self.data | arrays

    def revised(self, block: Block) -> Block:
        return dataclasses.replace(block, rows=self.resident) if self._on_device else block

    @property
    def resident(self) -> Batch:
        if self._resident is None:
            shared = {} if self.runtime.residents is None else self.runtime.residents
            rows = shared.get(self.title) or shared.setdefault(self.title, self._put(self.data))
            self._resident = rows
        return self._resident

    def close(self) -> None:
        self._resident = None

    @property
    def _is_one_batch(self) -> bool:
        return self.steps == 1 and not self._balanced

    def _resident_blocks(self, order: Any) -> list[Block]:
        """Cut the last axis of ``order`` into full batches and, apart from them, a short one."""
        if order is None:
            return [Block(self.resident, None, 0, 1, last=True)]
        full, short = divmod(self.rows, self.batch_size)
        index = order[..., : self.rows - short].reshape(*order.shape[:-1], full, -1)
        rest = [Block(self.resident, order[..., None, -short:], 0, 1, last=True)] if short else []
        return [Block(self.resident, index, 0, full, last=not short), *rest]

    def _put(self, rows: Batch) -> Batch:
        placement = self.runtime.placement
        return placement.rows(rows) if self._is_one_batch else placement.replicated(rows)

    def _from_host(self, order: np.ndarray, done: int, closed: threading.Event) -> Iterator[Block]:
        size, data = self.batch_size, jax.tree.map(np.asarray, self.data)
        starts = range(done * size, self.rows, size)
        numbered = (Numbered(at // size, take(data, order[at : at + size])) for at in starts)
        packs = pack(numbered, closed, is_alone=self.runtime.hosts.size == 1)
        return (packed.to_device(self.runtime.placement) for packed in packs)


def _fits(data: Batch) -> bool:
    on_host = [leaf for leaf in jax.tree.leaves(data) if not isinstance(leaf, jax.Array)]
    if any(map(_is_mapped, on_host)):
        return False
    stats = jax.local_devices()[0].memory_stats() or {}
    limit = _DEVICE_SHARE * stats["bytes_limit"] if "bytes_limit" in stats else _CPU_BYTES
    return total_bytes(on_host) <= limit


def _is_mapped(array: object) -> bool:
    return isinstance(array, np.memmap) or (
        isinstance(array, np.ndarray) and _is_mapped(array.base)
    )
