"""What steps report, as one row of numbers each, and its sums on the host.

The device only writes rows. The host adds them in float64, one after another, so a sum is the
same to the bit however the steps were grouped into dispatches.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.trainer import Trainer
from jaxtrain.core.trees import PyTree


def as_row(log: PyTree) -> jax.Array:
    """Flatten a log: a dict of the fields of ``StepInfo`` that the driver needs."""
    return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(log)])


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each part of a log is in its row."""

    columns: dict[str, Any]  # the log, with each leaf replaced by its column numbers

    @classmethod
    def of(cls, shapes: PyTree) -> "Layout":
        leaves, structure = jax.tree.flatten(shapes)
        ends = np.cumsum([leaf.size for leaf in leaves])
        numbers = [
            np.arange(e - a.size, e).reshape(a.shape) for a, e in zip(leaves, ends, strict=True)
        ]
        return cls(jax.tree.unflatten(structure, numbers))

    def read(self, rows: np.ndarray, part: str) -> Any:
        return jax.tree.map(lambda numbers: rows[..., numbers], self.columns[part])

    def summarize(self, trainer: Trainer, total: Sequence[float] | None) -> dict[str, float]:
        """The loss, terms and metrics of a sum of rows; NaN if it holds no weight."""
        row = np.array(total or [])
        if total is None or not self.read(row, "weight") > 0:
            return dict.fromkeys(
                ["loss", *trainer.objective.terms, *trainer.step_metrics], math.nan
            )
        with np.errstate(all="ignore"):
            summary = trainer.summarize(self.read(row, "sums"), self.read(row, "weight"))
        return {name: float(value) for name, value in summary.items()}


def add_rows(total: Sequence[float] | None, rows: np.ndarray) -> list[float]:
    start = np.zeros(rows.shape[1]) if total is None else total
    with np.errstate(invalid="ignore"):
        return np.add.accumulate(np.vstack([start, rows], dtype=np.float64))[-1].tolist()


def prefixed(prefix: str, values: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in values.items()}
