"""Feed rows from any iterable of batches."""

import collections
import contextlib
import dataclasses
import itertools
import operator
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import jax
import numpy as np

from jaxtrain.core.arguments import MAX_COUNT
from jaxtrain.core.batch.checks import DataError, check_data, relocated
from jaxtrain.core.batch.convert import as_batch
from jaxtrain.core.batch.frames import (
    check_categories,
    matching_columns,
    naming_columns,
    without_rows,
)
from jaxtrain.core.batch.rows import Batch, row_count, take
from jaxtrain.core.batch.whole import holds_whole
from jaxtrain.core.errors import warn
from jaxtrain.core.pytrees import checksum
from jaxtrain.data.block import Block, CheckFn
from jaxtrain.data.feed import (
    Batches,
    EndlessError,
    Feed,
    FeedRequest,
    Fingerprint,
    checksums_by_key,
    differing_keys,
)
from jaxtrain.data.loader import Loader
from jaxtrain.data.packing import Numbered, Pack, Packs, pack
from jaxtrain.data.position import START, Bookmark, Position
from jaxtrain.data.prefetch import prefetch
from jaxtrain.data.stream_head import PassSum, StreamHead, changes_in_any_order, changes_in_head

Item = tuple[Packs, Block]
_HELD_BYTES, _HELD_BATCHES = 2**28, 10_000  # of a first pass that is read ahead
_MARK_EVERY = 16  # batches between the positions that a loader is asked for, which takes time
_MOST_AHEAD = 8192  # more batches than are ever read ahead of training
_END = object()


def is_stream(data: Any) -> bool:
    """Anything iterable that is not itself a batch, an array or a table."""
    is_rows = isinstance(data, Mapping | tuple | str) or hasattr(data, "shape")
    return isinstance(data, Iterable) and not is_rows


class StreamFeed(Feed):
    """Reads, checks and packs batches in the background, once for each pass."""

    checks_itself = previews_start = True

    def __init__(self, data: Iterable[Any], request: FeedRequest) -> None:
        super().__init__(data, request)
        self._is_list = isinstance(data, list)
        self._is_single_use = isinstance(data, Iterator) and not isinstance(data, Sized)
        self._is_resumed = bool(request.position.steps)
        self.reads_whole = not self._is_resumed or (self._is_list and self.runtime.hosts.size == 1)
        self._frames: Any = {}  # of the first batch, without their rows
        self._keys: list[str] | None = None
        self._head, self._length = StreamHead(), 0
        self._widest = PassSum()
        self._sums = collections.deque[PassSum](maxlen=_MOST_AHEAD)  # after each latest batch
        self._takes_sums, self._is_recorded = not self._is_list, False
        self._reordered: str | None = None  # the batch that has changed since an interruption
        self._ahead: list[Item] = []  # the start of the next pass, which has been read already
        self._rest: Generator[Item, None, None] | None = None  # the rest of that pass
        self._loader = Loader(
            data, self.request.is_training and not self._is_resumed, request.first_epoch
        )
        self._repeats = True  # whether its first epoch is the same in each pass
        if self._is_resumed and not (self._is_list or self._is_single_use):  # before it is moved on
            self._head, again = (StreamHead.of(self._first_epoch()) for _ in range(2))
            self._repeats = again.batches == self._head.batches and not self._loader.has_hooks

    accepts = staticmethod(is_stream)

    @staticmethod
    def can_be_shared(data: Any) -> bool:
        return isinstance(data, list)

    @contextlib.contextmanager
    def preview(self) -> Iterator[Batches]:
        """Open a pass and show its first batches. The next call of ``blocks`` continues it."""
        packed = self._read_ahead(self.request.position)[0][0].first
        with self._locating(packed):
            yield Batches(packed.rows, packed.batch_size)

    def blocks(
        self, at: Position = START, check: CheckFn | None = None
    ) -> Generator[Block, None, None]:
        self._takes_sums &= self._is_recorded
        ahead, rest = collections.deque(self._read_ahead(at)), self._rest
        self._ahead, self._rest = [], None
        assert rest is not None
        with contextlib.closing(rest):
            while item := ahead.popleft() if ahead else next(rest, None):
                packs, block = item
                self._warn_if_reordered()
                for packed in packs if check else ():
                    with self._locating(packed):
                        check(packed.rows, self.title)  # type: ignore[misc]
                if packs.last:
                    self.steps = packs.end
                yield block

    def end_epoch(self, at: Position) -> None:
        self._loader.end(at.epoch - 1)

    def read_once(self) -> Iterator[Batches]:
        """Yield a whole pass. If it is small, it is kept for the first epoch and not read again."""
        if self._is_resumed:
            yield from self._listed() if self.reads_whole else super().read_once()
            return
        for packs, _ in list(self._read_ahead(START)):
            yield from self._all_shares(packs)
        held = sum(item[0].nbytes for item in self._ahead)
        while not packs.last:
            self._require_end(packs.end, held > _HELD_BYTES)
            assert self._rest is not None
            packs, _ = item = next(self._rest)
            if held > _HELD_BYTES:
                self._ahead.clear()
            else:
                self._ahead.append(item)
            held += packs.nbytes
            yield from self._all_shares(packs)

    def splits_rows(self) -> bool:
        packs, _ = self._read_ahead(self.request.position)[0]
        return not packs.last or packs.end > 1

    def fingerprint(self) -> Fingerprint:
        self._is_recorded = True
        return self._own_fingerprint() | {"length": self._length if self._repeats else 0}

    def pass_sum(self) -> PassSum | None:
        return self._widest if self._widest.batches else None

    def matches_pass_sum(self, stored: Sequence[Any]) -> bool:
        then = PassSum(*stored)
        if self._is_single_use and not self.request.is_training:
            return True  # its one pass may be needed yet
        now = self._summed_like(then)
        if now._replace(batches=then.batches) == then:  # buckets may hold the rows in other batches
            return True
        # One that drops other rows in each pass can be known only by its length and its first rows.
        return now[:3] == then[:3] and not self._is_single_use and self._summed_like(then) != now

    def _own_fingerprint(self) -> Fingerprint:
        """A list is known by all of its batches, and any other stream by its first."""
        if self._is_list:
            batches = [part.rows for part in self._listed()]
            shapes = [size for leaf in jax.tree.leaves(batches) for size in leaf.shape]
            return {"checksums": checksums_by_key(batches), "shapes": checksum(np.array(shapes))}
        if self._is_single_use or not self._is_resumed:
            self._read_ahead(self.request.position)
        return self._head.as_json()

    def changes_since(self, stored: Fingerprint) -> list[str] | None:
        if self._is_list:
            then = stored.get("checksums")
            return then and differing_keys(then, self._own_fingerprint()["checksums"])
        changed = changes_in_head(stored, head := self._own_fingerprint())
        if changed and not (self._is_resumed or self._is_single_use):  # as for validation data
            self._repeats = not changes_in_head(head, StreamHead.of(self._first_epoch()).as_json())
        if not changed or self._is_single_use or self._repeats:
            return changed
        # It shuffles anew in each pass, so the stored rows may be anywhere.
        return changes_in_any_order(
            stored, itertools.islice(self._first_epoch(), self.request.most_batches)
        )

    def close(self) -> None:
        if self._rest is not None:
            self._rest.close()
        self._ahead, self._rest = [], None

    def _summed_like(self, then: PassSum) -> PassSum:
        """Read the same pass as far as ``then`` did, or twice as far to its end. Return its sum."""
        if not self._is_single_use:
            self.close()
            self._sums.clear()
        self._widest, at = PassSum(), Position(epoch=then.epoch)
        with contextlib.closing(self._rest or self._read(at, threading.Event())) as reading:
            for _ in reading:
                if self._widest.batches > then.batches * (1 + then.has_ended):
                    break
        latest = [each._replace(epoch=then.epoch) for each in list(self._sums)]
        return then if then in latest else latest[-1]

    def _listed(self) -> Iterator[Batches]:
        """Yield a list's batches, up to one that cannot be read. A pass reports that one."""
        with contextlib.suppress(TypeError, ValueError):
            for item in self.data:
                rows = self._converted(item)
                yield Batches(rows, row_count(rows))

    def _first_epoch(self) -> Iterator[Batch]:
        self.close()  # a loader has one position
        return (item.batch for item in self._read(START, threading.Event()))

    def _all_shares(self, packs: Packs) -> list[Batches]:
        """Return the rows in the stream's order, so that no sum depends on how they were packed."""
        if len(packs.by_layout) == 1:
            return [Batches(packs.first.rows, packs.first.batch_size)]
        return [Batches(take(own.batches, at), own.batch_size) for own, at in packs.in_order()]

    def _require_end(self, batches: int, is_large: bool) -> None:
        length = operator.length_hint(self.data) if isinstance(self.data, Sized) else 0
        if self._is_single_use and (is_large or batches > _HELD_BATCHES):
            cause = "can be read only once, and is too long to be held in memory"
        elif length > MAX_COUNT or batches > max(length, self.request.most_batches):
            cause = f"has not ended after {batches} batches, and has no __len__ that says it will"
        else:
            return
        raise EndlessError(f"{self.title.capitalize()} {cause}.")

    def _warn_if_reordered(self) -> None:
        if batch := self._reordered:
            self._reordered = None
            warn(
                f"The run resumes, but {batch} is not what it was before the interruption. "
                f"Training continues, but does not repeat an uninterrupted run bit for bit. For "
                f"that, seed the loader's shuffling with the number that set_epoch is given."
            )

    def _read_ahead(self, at: Position) -> list[Item]:
        """Open the next pass, unless it is open, and return what has been read of it."""
        if self._ahead:
            return self._ahead
        self.close()
        shares = len(at.bookmark.get("processes", [0])) if at.bookmark else 0
        is_shared_alike = shares == self.runtime.hosts.size
        # Between epochs, a bookmark serves only to bring a resumed run's loader up to date.
        if not at.batches and not (is_shared_alike and at.steps == self.request.position.steps):
            at = dataclasses.replace(at, bookmark=None)
        if at.bookmark and not is_shared_alike:
            raise ValueError(
                f"The run stopped within an epoch of a stream that {shares} processes read. Finish "
                f"that epoch with the same number of processes. After that, the number may change."
            )
        self._rest = self._items(at)
        self._ahead = [next(self._rest)]
        return self._ahead

    @contextlib.contextmanager
    def _locating(self, packed: Pack) -> Iterator[None]:
        """Restate a bad row of a pack as a row of the batch that it came in."""
        try:
            with naming_columns(self._frames, self.title):
                yield
        except DataError as error:
            number, row = divmod(error.row, packed.batch_size)
            if holds_whole(packed.rows):
                number, row = error.among, error.row
            if error.place != self.title:
                raise
            raise relocated(error, row, self._batch_title(packed.numbers[number])) from None

    def _items(self, at: Position) -> Generator[Item, None, None]:
        return prefetch(
            lambda closed: (
                (packs, packs.to_device(self.runtime.placement, mark))
                for packs, mark in self._packs(at, closed)
            ),
            self._all_have_read,
        )

    def _all_have_read(self, has_read: bool) -> bool:
        if not (all_have := all(self.runtime.hosts.exchange(has_read))) and self.pause:
            self.pause()
        return all_have

    def _packs(self, at: Position, closed: threading.Event) -> Iterator[tuple[Packs, Bookmark]]:
        for packs in pack(self._read(at, closed), closed, self.runtime.hosts.size == 1):
            for packed in packs:
                with self._locating(packed):
                    check_data(packed.rows, self.title, self.request.nan_keys)
            yield packs, packs.first.first.bookmark

    def _read(self, at: Position, closed: threading.Event) -> Generator[Numbered, None, None]:
        """Number the non-empty batches of a pass, and yield those not yet taken."""
        epoch = at.epochs_done
        done = at.batches
        bookmark = at.bookmark if at.batches else None
        if at.bookmark and not done:
            self._finish_epoch(epoch - 1, at.bookmark)
        mark: Bookmark = self._way_back(epoch, bookmark) if bookmark else {"loader": None}
        number = 0 if mark["loader"] is None else mark["batch"]
        summed = None if number or self._widest.has_ended else PassSum(epoch=epoch)
        with self._loader.opened(epoch, mark["loader"]) as iterator:
            if epoch == 0 and isinstance(self.data, Sized):
                self._length = operator.length_hint(self.data)
            while not closed.is_set():
                is_marked = number % _MARK_EVERY == 0
                is_kept = is_marked and self.request.is_training
                position = self._loader.position() if is_kept else None
                batch = self._next(iterator, number)
                if summed and self._takes_sums:
                    summed = summed.after(batch) if batch else summed._replace(has_ended=True)
                    self._widest = max(self._widest, summed)
                    self._sums.append(summed)
                if batch is None:
                    break
                if epoch == 0 or self._is_single_use:
                    self._head.note(number, batch)
                if bookmark and number == bookmark["batch"] and not _is_at(bookmark, batch):
                    self._reordered = self._batch_title(number)
                if is_marked:
                    own = {"batch": number, "checksum": _checksum(batch), "loader": position}
                    mark = own | {"first": mark.get("first") if number else own}
                if number >= done:
                    yield Numbered(number, batch, mark)
                number += 1
        if number <= done and not closed.is_set():
            raise ValueError(self._ran_dry(epoch + 1, number, done))

    def _next(self, iterator: Iterator[Any], number: int) -> Batch | None:
        while (item := next(iterator, _END)) is not _END:  # a for loop might start it again
            if row_count(batch := self._accept(item, number)):
                return batch
        return None

    def _way_back(self, epoch: int, bookmark: Bookmark) -> Bookmark:
        """Return the latest mark from which the loader gives the same batch as before.

        A position need not hold everything: that of a Hugging Face data set leaves out the rows in
        its shuffle buffer, which only a pass from the start of the epoch brings back.
        """
        if bookmark["loader"] is not None and (first := bookmark.get("first")):
            for mark in (bookmark, first, first | {"loader": None}):
                with self._loader.opened(epoch, mark["loader"]) as iterator:
                    if (batch := self._next(iterator, mark["batch"])) and _is_at(mark, batch):
                        return mark
        return bookmark

    def _finish_epoch(self, epoch: int, bookmark: Bookmark) -> None:
        """Read the end of an epoch again, since the next order may follow from the state there."""
        if self._loader.has_state_dict and bookmark["loader"] is not None:
            with self._loader.opened(epoch, bookmark["loader"]) as iterator:
                collections.deque(iterator, maxlen=0)

    def _accept(self, item: Any, number: int) -> Batch:
        try:
            item = as_pair(item)
            batch = self._converted(item)
            self.columns = matching_columns(item, self.columns)
        except DataError as error:
            raise relocated(error, error.row, self._batch_title(number)) from None
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(
                f"In {self._batch_title(number)}: {error} (A list or other iterable is read as a "
                f"stream of batches. To give whole arrays, put them in a tuple or a dict.)"
            ) from None
        if self._keys is None:
            self._keys = sorted(batch)
            self._frames = without_rows(item)
            if self.request.is_training:
                check_categories(item)
        if sorted(batch) != self._keys:
            raise ValueError(
                f"In {self._batch_title(number)}, the keys are {sorted(batch)}, but earlier "
                f"batches had {self._keys}. Give every batch the same keys."
            )
        return batch

    def _converted(self, item: Any) -> Batch:
        return self.runtime.on_host(as_batch(as_pair(item)), self.title)

    def _ran_dry(self, epoch: int, number: int, done: int) -> str:
        if done:
            return (
                f"The run stopped after {done} batches of epoch {epoch}, but {self.title} now has "
                f"only {number}. Resume with the same stream."
            )
        when = f"epoch {epoch}" if epoch > 1 else "this epoch or evaluation"
        return (
            f"In {when}, {self.title} is empty: it has no rows. A generator is exhausted after it "
            f"has been read once. Use a list, a data loader, or an object whose __iter__ starts "
            f"again from the first batch."
        )

    def _batch_title(self, number: int) -> str:
        return f"batch {number} of {self.title}"


def as_pair(item: Any) -> Any:
    """PyTorch's loaders give ``(x, y)`` as a list."""
    is_pair = isinstance(item, list) and len(item) == 2 and not np.isscalar(item[1])
    return tuple(item) if is_pair else item


def _checksum(batch: Batch) -> int:
    """Return the checksum of the first row, which is enough to notice another order."""
    return checksum(take(batch, slice(1)))


def _is_at(mark: Bookmark, batch: Batch) -> bool:
    return _checksum(batch) == mark["checksum"]
