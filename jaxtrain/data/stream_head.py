"""Recognise a loader by its first batches, since reading all of it would cost an epoch."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Self

import jax
import numpy as np

from jaxtrain.core.batch.rows import Batch, row_count, take
from jaxtrain.core.pytrees import checksum
from jaxtrain.data.feed import Fingerprint, checksums_by_key, differing_keys

_BATCHES, _ROWS = 8, 64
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
    return (
        [key for key in then["first_batches"][0] if key.partition("/")[0] != "x"]
        if has_inputs
        else None
    )


def _row_checksums(batch: Batch) -> Iterator[tuple[int, int]]:
    """Yield the checksum of each row's input, and that of the whole row."""
    batch = jax.tree.map(np.asarray, batch)
    for number in range(row_count(batch)):
        row = take(batch, number)
        yield checksum(row.get("x", row)), checksum(row)
