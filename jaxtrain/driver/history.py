"""A run's two tables, and the sums of the epoch in progress."""

import math
import time
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from jaxtrain.core.batch.checks import TRAINING, check_some_weight
from jaxtrain.driver.result import Table, as_table
from jaxtrain.driver.stepping.boundaries import Boundary
from jaxtrain.driver.stepping.logs import Layout, add_rows, prefixed
from jaxtrain.driver.stepping.training import Chunk
from jaxtrain.store.journal import Row

TableColumns: TypeAlias = dict[str, tuple[str, ...]]


class History:
    def __init__(
        self,
        columns: TableColumns,
        layout: Layout,
        rows: Mapping[str, list[Row]],
        record: Mapping[str, Any],
    ) -> None:
        """``rows`` and ``record`` are from a checkpoint, or empty."""
        # Whether a signal has cut this step's validation short, with all that comes after it.
        self.awaits_validation: bool = record.get("awaits_validation", False)
        self.columns, self._layout = dict(columns), layout
        self.rows = {name: rows.get(name, []) for name in columns}
        self.own_columns = columns["history"]
        self._widen(name for row in self.rows["history"] for name in row)
        last = record.get("optimizer", {})
        self._optimizer = {name: last[name] for name in self.own_columns if name in last}
        self._sums, self._mu = layout.restored(record.get("sums")), record.get("mu", {})
        zeros = {"seconds": 0.0, "train_seconds": 0.0, "skipped": 0}
        self._counts = {name: record.get(name, zero) for name, zero in zeros.items()}
        self._lap = time.perf_counter()

    def add(self, chunk: Chunk) -> None:
        self._sums = add_rows(self._sums, chunk.applied)
        self.set_last_step(chunk.last_row)
        self._counts["skipped"] += len(chunk.batches) - len(chunk.applied)
        self._counts["train_seconds"] += chunk.seconds

    def means(self) -> Row:
        """Return the means of the training columns over the epoch so far."""
        return prefixed("train", self._layout.means(self._sums))

    def row(self, now: Boundary, values: Row) -> Row:
        """The epoch so far, with these further values."""
        row = {"epoch": now.position.epoch, "step": now.step} | self._timed_counts()
        row |= self.means() | prefixed("mu", self._mu) | self._optimizer | values
        for name in row.keys() - {*self.columns["history"], "skipped"}:
            if not math.isnan(row[name]):
                raise ValueError(
                    f"A metric gave the entry {name!r}, which it did not give before training. "
                    f"Return the same entries each time. A metric with over_pass that returns "
                    f"several entries also needs data given as arrays, not as a stream."
                )
        return {name: row[name] for name in self.columns["history"] if name in row}

    def epochs_table(self, logs: np.ndarray, seconds: float) -> Table:
        """Return the training columns of whole epochs, from logs ``[epochs, steps, columns]``."""
        layout = self._layout
        count, steps, _ = logs.shape
        applied = layout.read(logs, "applied") != 0
        totals = add_rows(None, np.where(applied[..., None], logs, 0).swapaxes(0, 1))
        last = prefixed("mu", layout.read(logs[:, -1], "mu"))
        last |= layout.read(logs[:, -1], "optimizer")
        table = {name: values.tolist() for name, values in last.items()}
        for own in layout.tables(totals).values():
            table |= prefixed("train", own)
        times = {"seconds": self._timed_counts()["seconds"], "train_seconds": seconds}
        self.close_epoch()
        table |= {name: [total / count] * count for name, total in times.items()}
        return table | {"skipped": (steps - applied.sum(1)).tolist()}

    def set_last_step(self, row: np.ndarray) -> None:
        self._mu = self._layout.numbers(row, "mu")
        self._optimizer = self._layout.numbers(row, "optimizer")

    def amend(self, values: Row) -> Row:
        """Put what callbacks added into the last epoch's row, and give that row."""
        self._widen(values)
        self.rows["history"][-1] |= values
        return self.rows["history"][-1]

    def require_weight(self) -> None:
        if not self._counts["skipped"]:
            check_some_weight(self._layout.weight(self._sums), TRAINING)

    def close_epoch(self) -> None:
        self._sums, self._counts = None, {name: 0 * n for name, n in self._counts.items()}

    def latest(self) -> Row:
        """The last epoch's row, with every column."""
        rows, columns = self.rows["history"], self.columns["history"]
        return {name: rows[-1].get(name, math.nan) for name in columns} if rows else {}

    def table(self, name: str) -> Table:
        return as_table(self.columns[name], self.rows[name])

    def record(self) -> dict[str, Any]:
        last: dict[str, Any] = {"mu": self._mu, "optimizer": self._optimizer}
        last |= {"awaits_validation": True} if self.awaits_validation else {}
        return {"sums": self._layout.stored(self._sums)} | last | self._timed_counts()

    def _widen(self, names: Iterable[str]) -> None:
        self.columns["history"] = tuple(dict.fromkeys([*self.columns["history"], *names]))

    def _timed_counts(self) -> Row:
        before, self._lap = self._lap, time.perf_counter()
        self._counts["seconds"] += self._lap - before
        return self._counts
