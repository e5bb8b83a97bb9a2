"""What steps report, as one row of numbers each, and its sums on the host.

The device only writes rows. The host adds them in float64, one after another, so a sum is the
same to the bit however the steps were grouped into dispatches.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.promotion import standard_promotion, users_call
from jaxtrain.core.pytrees import PyTree, named_leaves
from jaxtrain.core.step.reduce import Reduction, is_empty
from jaxtrain.driver.result import Table
from jaxtrain.store.migrations import upgraded_sums

T = TypeVar("T")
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
        self._width, self._reduction = int(ends[-1]), reduction
        with standard_promotion():
            self.row = jax.ShapeDtypeStruct(
                (self._width,), jnp.result_type(*{a.dtype for a in leaves})
            )

    def read(self, rows: np.ndarray, part: str) -> Any:
        return jax.tree.map(lambda numbers: rows[..., numbers], self._columns[part])

    def names(self, part: str) -> list[str]:
        return list(self._columns[part])

    def numbers(self, row: np.ndarray, part: str) -> dict[str, float]:
        return {name: float(row[at]) for name, at in self._columns[part].items()}

    def weight(self, total: Total) -> float:
        return 0.0 if total is None else float(self.read(total, "weight"))

    def tables(self, totals: np.ndarray) -> dict[str, Table]:
        """Return the columns of the loss and of each term and metric, for several sums of rows.

        A value is NaN where a sum holds nothing of it.
        """
        known = self.read(totals, "weight") > 0
        entries = np.where(known, totals.T, 1)
        sums, weight = jax.tree.map(
            entries.__getitem__, (self._columns["sums"], self._columns["weight"])
        )
        tables = {}
        with np.errstate(all="ignore"):
            for name, mean in self._reduction.means(sums, weight).items():
                table, is_missing = {name: mean}, ~known | is_empty(sums[name])
                if finish := self._reduction.finish_of(name):
                    each = [
                        jax.tree.map(lambda a, n=n: a[..., n][()], mean) for n in range(len(known))
                    ]
                    rows = [as_columns(name, users_call(finish, one)) for one in each]
                    table = {column: [row[column] for row in rows] for column in rows[0]}
                tables[name] = {
                    c: np.where(is_missing, np.nan, v).tolist() for c, v in table.items()
                }
        return tables

    def summary(self, total: Total) -> dict[str, dict[str, float]]:
        """Return ``tables`` for one sum."""
        tables = self.tables(np.zeros((1, self._width)) if total is None else total[None])
        return {
            name: {c: values[0] for c, values in table.items()} for name, table in tables.items()
        }

    def means(self, total: Total) -> dict[str, float]:
        """Return all the columns of ``summary``."""
        return {c: value for row in self.summary(total).values() for c, value in row.items()}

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
    """Add the entries of the first axis to a total, one after another."""
    start = np.zeros(rows.shape[1:]) if total is None else total
    with np.errstate(invalid="ignore"):
        return np.add.accumulate(np.concatenate([start[None], rows], dtype=np.float64))[-1].copy()


def as_columns(name: str, value: PyTree) -> dict[str, float]:
    """A number under its name, and the entries of an array or a dict under ``name/...``."""
    if isinstance(value, Mapping):
        entries: Any = value.items()
    elif isinstance(value, list | tuple) or np.ndim(value):
        entries = enumerate(value)
    else:
        return {name: float(value)}
    columns = {
        k: v for key, entry in entries for k, v in as_columns(f"{name}/{key}", entry).items()
    }
    if len(columns) > MAX_COLUMNS:
        raise ValueError(
            f"The metric {name!r} gives {len(columns)} numbers, and the history takes at most "
            f"{MAX_COLUMNS} for each. Reduce them, or compute it afterwards from jt.predict."
        )
    return columns


def prefixed(prefix: str, values: Mapping[str, T]) -> dict[str, T]:
    return {f"{prefix}/{name}": value for name, value in values.items()}
