"""Turn ``folds=`` into row numbers."""

import dataclasses
import itertools
import numbers
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxtrain.core.batch.rows import Batch, row_count
from jaxtrain.core.keys import host_generator
from jaxtrain.core.pytrees import checksum

MAX_FOLDS = 1000
_KINDS = (
    "folds must be a count such as 5, a scikit-learn splitter, a list of pairs (training rows, "
    "validation rows), or 'group'"
)


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """One fold. It keeps few row numbers, so that many folds of many rows take little memory."""

    total: int  # the rows of the whole data set
    valid: np.ndarray
    listed: np.ndarray | None  # the training rows; None for all that are not held out, in order
    inner: np.ndarray | None = None

    @property
    def sizes(self) -> dict[str, int]:
        held = {name: len(rows) for name, rows in self._held_out().items()}
        rest = self.total - sum(held.values())
        return {"train": rest if self.listed is None else len(self.listed)} | held

    @property
    def train(self) -> np.ndarray:
        held = np.concatenate(list(self._held_out().values()))
        return _all_but(held, self.total) if self.listed is None else self.listed.copy()

    def rows(self) -> dict[str, np.ndarray]:
        return {"train": self.train} | self._held_out()

    def with_inner(self, train: np.ndarray, inner: np.ndarray) -> "Split":
        """Return this fold with its training rows divided, at these positions among them."""
        rows = self.train
        is_rest = self.listed is None and len(train) + len(inner) == len(rows)
        return Split(self.total, self.valid, None if is_rest else rows[train], rows[inner])

    def checksum(self) -> int:
        return checksum([self.rows(), np.array(list(self.sizes.values()), np.int64)])

    def _held_out(self) -> dict[str, np.ndarray]:
        held = {"valid": self.valid, "inner": self.inner}
        return {name: rows.copy() for name, rows in held.items() if rows is not None}


def as_splits(folds: Any, given: Mapping[str, Any], rows: Batch, key: jax.Array) -> list[Split]:
    """``given`` is the data as the caller passed it, and ``rows`` the same as arrays."""
    splits = []
    for listed, valid in _pairs(folds, given, rows, host_generator(key, "folds", 0)):
        splits.append(Split(row_count(rows), valid.astype(np.int32), listed))
        _check_count(len(splits))
    if not splits:
        raise ValueError("folds holds no fold. If it is a generator, it may have been used up.")
    return splits


def is_splitter(folds: Any) -> bool:
    return hasattr(folds, "split") and not isinstance(folds, type | str)


def cuts_a_group(split: Split, groups: np.ndarray) -> bool:
    """Whether some group has rows on both sides."""
    return bool(np.isin(groups[split.valid], groups[split.train]).any())


def label_codes(labels: Any) -> np.ndarray | None:
    """Number each row by the first that has its label, so that the labels' names do not matter."""
    if not hasattr(labels, "shape") or labels.size != len(labels):
        return None
    _, firsts, codes = np.unique(np.ravel(labels), return_index=True, return_inverse=True)
    return firsts[codes]


def _pairs(
    folds: Any, given: Mapping[str, Any], rows: Batch, generator: np.random.Generator
) -> Iterator[tuple[np.ndarray | None, np.ndarray]]:
    total = row_count(rows)
    if isinstance(folds, numbers.Integral) and not isinstance(folds, bool):
        if not 2 <= int(folds) <= total:
            raise ValueError(f"folds must be from 2 to the {total} rows of the data, not {folds}.")
        _check_count(int(folds))
        parts = np.array_split(generator.permutation(total), int(folds))
        return ((None, np.sort(part)) for part in parts)
    if isinstance(folds, str):
        if folds != "group":
            raise ValueError(f"{_KINDS}; got {folds!r}.")
        return ((None, part) for part in _by_group(given))
    if is_splitter(folds):
        folds = from_splitter(folds, given, rows)
    if not isinstance(folds, Iterable):
        raise TypeError(f"{_KINDS}; got {folds!r}.")
    return (_checked(number, pair, total) for number, pair in enumerate(folds))


def _labels(given: Mapping[str, Any]) -> np.ndarray | None:
    """Text stays text, so that groups come in the order that scikit-learn gives them."""
    return None if given.get("group") is None else np.asarray(given["group"]).ravel()


def _by_group(given: Mapping[str, Any]) -> list[np.ndarray]:
    if (labels := _labels(given)) is None:
        raise ValueError(
            f"folds='group' leaves out one group at a time, but the data has only the keys "
            f"{list(given)}. Put each row's group under 'group'."
        )
    if labels.dtype.kind == "O" and len({isinstance(label, str) for label in labels}) > 1:
        labels = labels.astype(str)  # text and numbers have no common order
    names, codes = np.unique(labels, return_inverse=True)
    if len(names) < 2:
        raise ValueError("folds='group' needs at least two groups, but all rows have the same one.")
    _check_count(len(names), " For many groups, use scikit-learn's GroupKFold.")
    return [np.flatnonzero(codes == code) for code in range(len(names))]


def from_splitter(splitter: Any, given: Mapping[str, Any], rows: Batch) -> Iterator[Any]:
    x = given["x"] if hasattr(given.get("x"), "shape") else jax.tree.leaves(rows.get("x", rows))[0]
    y = rows["y"] if hasattr(rows.get("y"), "shape") else None
    with warnings.catch_warnings():  # the groups may be there for a penalty
        warnings.filterwarnings("ignore", "The groups parameter is ignored")
        try:
            pairs = iter(splitter.split(x, y, _labels(given)))
            first = list(itertools.islice(pairs, 1))
        except (TypeError, ValueError) as error:
            error.add_note(
                f"This is from {splitter!r}, which is given the data's 'x', 'y' and 'group'. "
                f"To split by something else, pass folds=splitter.split(x, labels, groups)."
            )
            raise
    return itertools.chain(first, pairs)


def _checked(number: int, pair: Any, total: int) -> tuple[np.ndarray | None, np.ndarray]:
    try:
        train, valid = pair
    except (TypeError, ValueError):
        raise TypeError(f"{_KINDS}; but its entry {number} is not a pair.") from None
    train = _numbers(train, total, f"The training rows of fold {number}")
    valid = _numbers(valid, total, f"The validation rows of fold {number}")
    if (shared := valid[np.isin(valid, train)]).size:
        raise ValueError(
            f"Row {shared[0]} is among both the training and the validation rows of fold {number}, "
            f"which would flatter its score. Keep each row on one side."
        )
    is_rest = len(train) + len(valid) == total and np.array_equal(train, _all_but(valid, total))
    return None if is_rest else train, valid


def _numbers(rows: Any, total: int, what: str) -> np.ndarray:
    rows = np.asarray(rows)
    if rows.dtype == bool and rows.shape == (total,):
        rows = np.flatnonzero(rows)
    if rows.size == 0:
        raise ValueError(f"{what} are empty. Give it at least one, or leave that fold out.")
    if rows.ndim != 1 or rows.dtype.kind not in "iu":
        raise TypeError(
            f"{what} are {rows.dtype} values of shape {rows.shape}. Give a list of row numbers, "
            f"or one boolean for each of the {total} rows."
        )
    if (outside := rows[(rows < 0) | (rows >= total)]).size:
        raise ValueError(
            f"{what} include {outside[0]}, but the rows are numbered from 0 to {total - 1}. Give "
            f"positions, as for .iloc, and not the labels of a pandas index."
        )
    return rows.astype(np.int32)


def _all_but(rows: np.ndarray, total: int) -> np.ndarray:
    return np.delete(np.arange(total, dtype=np.int32), rows)


def _check_count(folds: int, advice: str = "") -> None:
    if folds > MAX_FOLDS:
        raise ValueError(
            f"This makes {folds} folds or more, and the most is {MAX_FOLDS}. Use fewer.{advice}"
        )
