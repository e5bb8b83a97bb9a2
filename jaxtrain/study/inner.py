"""Keep early stopping off the rows that score a fold, by holding out inner rows for it.

They are held out as the folds are. Otherwise early stopping would solve an easier problem than the
one that is scored: rows of a group or a time that the model has seen reward it for memorising.
"""

import dataclasses
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxtrain.core.batch.rows import Batch, take
from jaxtrain.core.keys import host_generator
from jaxtrain.core.stopping import EarlyStopping
from jaxtrain.driver.callbacks.events import Callback
from jaxtrain.study.splits import Split, cuts_a_group, from_splitter, is_splitter, label_codes

_SHARE = 0.1


def with_inner_rows(
    splits: list[Split], inner: Any, folds: Any, rows: Batch, key: jax.Array, at_random: bool
) -> list[Split]:
    """``inner`` is a share, a splitter, or None for the default. ``folds`` made ``splits``."""
    if is_splitter(inner):
        return [_by_splitter(split, inner, rows) for split in splits]
    if inner is not None and not (isinstance(inner, numbers.Real) and 0 < float(inner) < 1):
        raise ValueError(
            f"inner is a scikit-learn splitter, or the share of each fold's training rows to hold "
            f"out, such as 0.1. A share must lie between 0 and 1, but this is {inner!r}."
        )
    share, seed = float(inner or _SHARE), int(host_generator(key, "inner split", 0).integers(2**62))
    units, are_blocks, is_guessed = None, False, False
    if not (at_random or isinstance(folds, numbers.Integral)):
        units, are_blocks = label_codes(rows.get("group")), _are_blocks(splits)
        if units is not None and any(cuts_a_group(split, units) for split in splits):
            units = None
        if units is None and inner is None and not (are_blocks or hasattr(folds, "random_state")):
            # The pairs may follow groups that the data lacks.
            units, is_guessed = _never_parted(splits), True
    is_whole = isinstance(y := rows.get("y"), np.ndarray) and np.array_equal(y, np.round(y + 0))
    classes = label_codes(y) if is_whole else None
    divided, is_series = [], all(split.train.max() < split.valid.min() for split in splits)
    for number, split in enumerate(splits):
        train, generator = split.train, np.random.default_rng(seed + number)
        count = max(1, round(share * len(train)))
        if count >= len(train):
            raise ValueError(f"inner={share} leaves fold {number} no rows to train on. Lower it.")
        # Holding out one of two groups would halve the rows, and leave no groups to compare.
        groups = 0 if units is None else len(np.unique(units[train]))
        in_blocks = are_blocks and (groups != 2 or is_series)
        rank = _distances(train, split.valid) if in_blocks else generator.permutation(len(train))
        if units is not None and (groups > 2 or (groups == 1 and not is_guessed)):
            held = _whole_units(units[train], rank, count, number)
        elif classes is not None and not in_blocks:
            held = _evenly(np.lexsort([rank, classes[train]]), count, generator)
        else:
            held = np.argsort(np.argsort(rank, kind="stable")) < count
        gap = rank.min() - 1 if in_blocks else 0  # as TimeSeriesSplit(gap=) leaves
        kept = ~held & (rank > rank[held].max() + gap) if gap else ~held
        if not kept.any():
            raise ValueError(
                f"Fold {number} has no rows to train on beyond its inner rows and the gap of {gap} "
                f"rows that the folds leave. Lower inner=, or give that fold more rows."
            )
        divided.append(split.with_inner(np.flatnonzero(kept), np.flatnonzero(held)))
    return divided


def _by_splitter(split: Split, splitter: Any, rows: Batch) -> Split:
    """Take its last split, which for a time series has the most rows to train on."""
    own = take(rows, split.train)
    *_, (train, inner) = from_splitter(splitter, own, own)
    return split.with_inner(train, inner)


def _are_blocks(splits: list[Split]) -> bool:
    """Whether no fold has a training row among its validation rows, as in a time series.

    Folds of single rows are no sign of that, unless they train on one side only.
    """
    if any(_distances(split.train, split.valid).min() < 1 for split in splits):
        return False
    return any(len(split.valid) > 1 for split in splits) or not any(
        split.train.min() < split.valid[0] < split.train.max() for split in splits
    )


def _distances(train: np.ndarray, valid: np.ndarray) -> np.ndarray:
    return np.maximum(valid.min() - train, train - valid.max())


def _never_parted(splits: list[Split]) -> np.ndarray:
    """Give the same number to rows on which the same folds validate."""
    units, generator = np.zeros(splits[0].total, np.int64), np.random.default_rng(0)
    for split in splits:
        units[split.valid] ^= generator.integers(2**62)
    return units


def _whole_units(units: np.ndarray, rank: np.ndarray, count: int, fold: int) -> np.ndarray:
    """Choose units by the rank of their first rows, until they come nearest to ``count`` rows."""
    names, firsts, sizes = np.unique(units, return_index=True, return_counts=True)
    if len(names) < 2:
        raise ValueError(
            f"Early stopping needs rows that are held out as the folds hold them out, but the "
            f"training rows of fold {fold} form a single group, which the folds never divide. Use "
            f"more folds, or say how to divide them, as with scikit-learn's "
            f"inner=ShuffleSplit(1, test_size=0.1, random_state=0)."
        )
    order = np.argsort(rank[firsts])
    taken = 1 + np.abs(np.cumsum(sizes[order][:-1]) - count).argmin()
    return np.isin(units, names[order[:taken]])


def _evenly(order: np.ndarray, count: int, generator: np.random.Generator) -> np.ndarray:
    """Choose rows at equal distances in an order by class, so that each class has its share."""
    points = (np.arange(count) + generator.random()) * len(order) / count
    return np.isin(np.arange(len(order)), order[points.astype(int)])


def on_inner_rows(stop: Any) -> Any:
    """The same rule, reading ``inner/...`` wherever it would read ``valid/...``."""
    if not isinstance(stop, EarlyStopping) or stop.monitor is None:
        return stop  # with an inner set, fit's default monitor reads that
    if callable(stop.monitor):
        return dataclasses.replace(stop, monitor=_OnInner(stop.monitor))
    return dataclasses.replace(stop, monitor=_inner(stop.monitor))


def reads_validation(stop: Any) -> bool:
    """Whether early stopping could choose by a fold's rows, and so needs rows of its own."""
    if not isinstance(stop, EarlyStopping):
        return False
    monitor = stop.monitor or "valid/task"
    return callable(monitor) or monitor.startswith(("valid/", "inner/"))


def refuse_steering_by_the_fold(callbacks: Mapping[str, Callback]) -> None:
    for name, callback in callbacks.items():
        if (callback.traits.monitor or "").startswith("valid/"):
            raise ValueError(
                f"The callback {name!r} steers training by the rows that score each fold, so the "
                f"table would look better than new data. Pass inner=0.1 to sweep, and give the "
                f"callback a monitor such as 'inner/task'."
            )


@dataclasses.dataclass(frozen=True)
class _OnInner:
    monitor: Callable[[dict[str, float]], float]

    def __call__(self, logs: dict[str, float]) -> float:
        return self.monitor({name: logs[_inner(name)] for name in logs})


def _inner(column: str) -> str:
    return column.replace("valid/", "inner/", 1) if column.startswith("valid/") else column
