"""Recognise a loader by its first batches, and where that is not enough, by a sum over a pass."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import jax
import numpy as np

from jaxtrain.core.batch.rows import Batch, row_count, take
from jaxtrain.core.pytrees import checksum
from jaxtrain.data.feed import Fingerprint, checksums_by_key, differing_keys

_BATCHES, _ROWS = 8, 64
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_ROWS_TO_FIND = 8  # of the stored ones, in a loader that shuffles


class StreamHead:
    """The checksums of the first few batches by key, and those of the first few rows."""

    def __init__(self) -> None:
        self.batches: list[dict[str, int]] = []
        self.rows: list[tuple[int, int]] = []

    @classmethod
    def of(cls, batches: Iterable[Batch]) -> Self:
        head = cls()
        for number, batch in enumerate(itertools.islice(batches, _BATCHES)):
            head.note(number, batch)
        return head

    def note(self, number: int, batch: Batch) -> None:
        if number == len(self.batches) < _BATCHES:
            self.rows += itertools.islice(_row_checksums(batch), _ROWS - len(self.rows))
            self.batches.append(checksums_by_key([batch]))

    def as_json(self) -> Fingerprint:
        return {"first_batches": list(self.batches), "first_rows": list(self.rows)}


class PassSum(NamedTuple):
    """A checksum of the rows that a pass has given so far, which does not depend on their order.

    Of two, the greater is the one that covers more.
    """

    has_ended: bool = False
    batches: int = 0
    epoch: int = 0
    total: int = 0

    def after(self, batch: Batch) -> "PassSum":
        rows = np.zeros(row_count(batch), np.uint64)
        for leaf in jax.tree.leaves(batch):
            data = np.ascontiguousarray(leaf).reshape(len(rows), -1).view(np.uint8)
            words = data if data.shape[1] % 4 else data.view(np.uint32)
            rows = (rows + words.sum(1, np.uint64)) * _MIXER
            rows ^= rows >> 29  # or values could move between rows unnoticed
        total = (self.total + int(rows.sum())) % 2**64
        return PassSum(False, self.batches + 1, self.epoch, total)


def changes_in_head(then: Fingerprint, now: Fingerprint) -> list[str] | None:
    """Return the keys that differ in the batches that both have, or None if there are none."""
    pairs = list(zip(then.get("first_batches", ()), now["first_batches"], strict=False))
    return sorted({key for pair in pairs for key in differing_keys(*pair)}) if pairs else None


def changes_in_any_order(then: Fingerprint, batches: Iterable[Batch]) -> list[str] | None:
    """Look for the stored rows in a pass. Their inputs with other values beside them are a change.

    If not even their inputs occur, as under random augmentation, nothing is known.
    """
    inputs, rows = (set(each) for each in zip(*then["first_rows"], strict=True))
    has_inputs, matched = False, set()
    for batch in batches:
        for x, row in _row_checksums(batch):
            has_inputs |= x in inputs
            matched |= {row} & rows
        if len(matched) >= min(_ROWS_TO_FIND, len(rows)):
            return []
    others = [key for key in then["first_batches"][0] if key.partition("/")[0] != "x"]
    return others if has_inputs else None


def _row_checksums(batch: Batch) -> Iterator[tuple[int, int]]:
    """Yield the checksum of each row's input, and that of the whole row."""
    batch = jax.tree.map(np.asarray, batch)
    for number in range(row_count(batch)):
        row = take(batch, number)
        yield checksum(row.get("x", row)), checksum(row)
