"""What steps report, as one row of numbers each, and its sums on the host.

The device only writes rows. The host adds them in float64, one after another, so a sum is the
same to the bit however the steps were grouped into dispatches.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.promotion import standard_promotion
from jaxtrain.core.pytrees import PyTree, named_leaves
from jaxtrain.core.step.reduce import Reduction, is_empty
from jaxtrain.store.migrations import upgraded_sums

Total: TypeAlias = np.ndarray | None  # a sum of rows; None before the first

MAX_COLUMNS = 2**16  # of one metric


def as_row(log: PyTree) -> jax.Array:
    """Flatten a log: a dict of the fields of ``StepInfo`` that the driver needs."""
    with standard_promotion():
        return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(log)])


class Layout:
    """Where each part of a log is in its row."""

    def __init__(self, shapes: PyTree, reduction: Reduction) -> None:
        leaves, structure = jax.tree.flatten(shapes)
        ends = np.cumsum([leaf.size for leaf in leaves])
        numbers = [
            np.arange(e - a.size, e).reshape(a.shape) for a, e in zip(leaves, ends, strict=True)
        ]
        self._columns = jax.tree.unflatten(structure, numbers)
        self._width, self._reduction = ends[-1], reduction

    def read(self, rows: np.ndarray, part: str) -> Any:
        return jax.tree.map(lambda numbers: rows[..., numbers], self._columns[part])

    def names(self, part: str) -> list[str]:
        return list(self._columns[part])

    def numbers(self, row: np.ndarray, part: str) -> dict[str, float]:
        return {name: float(row[at]) for name, at in self._columns[part].items()}

    def weight(self, total: Total) -> float:
        return 0.0 if total is None else float(self.read(total, "weight"))

    def summary(self, total: Total) -> dict[str, PyTree]:
        """The loss, terms and metrics of a sum of rows; NaN for those that it holds nothing of."""
        known = total is not None and self.weight(total) > 0
        row = total if total is not None and known else np.ones(self._width)
        sums = self.read(row, "sums")
        with np.errstate(all="ignore"):
            found = self._reduction.summarize(sums, self.read(row, "weight"))
        for name in [name for name in found if not known or is_empty(sums[name])]:
            found[name] = jax.tree.map(lambda a: np.full(np.shape(a), np.nan), found[name])
        return found

    def means(self, total: Total) -> dict[str, float]:
        """The summary as columns."""
        return {k: v for pair in self.summary(total).items() for k, v in as_columns(*pair).items()}

    def stored(self, total: Total) -> dict[str, Any] | None:
        """By name, so that a log may gain entries and still be resumed."""
        columns = named_leaves(self._columns)
        return None if total is None else {n: total[at].tolist() for n, at in columns.items()}

    def restored(self, stored: dict[str, Any] | list[float] | None) -> Total:
        if stored is None:
            return None
        total = np.zeros(self._width)
        by_name = upgraded_sums(stored, self._columns)
        for name, at in named_leaves(self._columns).items():
            total[at] = by_name.get(name, 0)
        return total


def add_rows(total: Total, rows: np.ndarray) -> np.ndarray:
    start = np.zeros(rows.shape[1]) if total is None else total
    with np.errstate(invalid="ignore"):
        return np.add.accumulate(np.vstack([start, rows], dtype=np.float64))[-1].copy()


def as_columns(name: str, value: PyTree) -> dict[str, float]:
    """A number under its name, and the entries of an array or a dict under ``name/...``."""
    if isinstance(value, Mapping):
        entries: Any = value.items()
    elif isinstance(value, list | tuple) or np.ndim(value):
        entries = enumerate(value)
    else:
        return {name: float(value)}
    found = {k: v for key, entry in entries for k, v in as_columns(f"{name}/{key}", entry).items()}
    if len(found) > MAX_COLUMNS:
        raise ValueError(
            f"The metric {name!r} gives {len(found)} numbers, and the history takes at most "
            f"{MAX_COLUMNS} for each. Reduce them, or compute it afterwards from jt.predict."
        )
    return found


def prefixed(prefix: str, values: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in values.items()}
