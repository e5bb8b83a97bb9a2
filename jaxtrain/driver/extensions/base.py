"""Work between chunks of steps that, unlike a callback, is part of the run.

It may revise the feeds, add columns to the history, and keep arrays in the checkpoint.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.core.arguments import MAX_COUNT
from jaxtrain.data.position import Position
from jaxtrain.driver.stepping.boundaries import Boundary
from jaxtrain.driver.stepping.training import Chunk
from jaxtrain.setup.datasets import Datasets
from jaxtrain.store.journal import Row


class Saved(NamedTuple):
    """What an extension left in the checkpoint; empty in a new run."""

    arrays: dict[str, np.ndarray]
    notes: Any
    best_step: int | None


class Extension:
    """One object serves one run. As it stands, it does nothing.

    Attributes:
        name: Where its arrays and notes are in a checkpoint, so part of the format.
        facts: What a resumed run must match; None if it does not change the training.
        contents: Checksums of data that it holds apart from the feeds, by name.
        notes: JSON values to keep in the checkpoint.
        needs_each_epoch: If not, several epochs may pass with only one call of ``after_epochs``.
    """

    name: str
    facts: Any = None
    contents: Any = None
    notes: Any = None
    columns: tuple[str, ...] = ()
    needs_each_epoch = True

    def begin(self, data: Datasets, saved: Saved) -> None:
        pass

    def steps_until_due(self, position: Position) -> int:
        return MAX_COUNT

    def needs_previous_state(self, position: Position) -> bool:
        """Whether it will read the state from before the next chunk of steps."""
        return False

    def after_steps(self, now: Boundary, chunk: Chunk) -> None:
        """Called after every chunk of steps, due or not."""

    def on_best(self, step: int) -> None:
        """Early stopping has taken the model as it is now for the best."""

    def after_epochs(self, now: Boundary, rows: Sequence[Row]) -> None:
        """Called with the rows of the epochs that have just ended, before they are kept."""

    def end(self, now: Boundary) -> None:
        """Called when the run has ended without an error or a signal."""

    def row(self, now: Boundary) -> Row:
        return {}

    def arrays(self) -> dict[str, np.ndarray]:
        return {}
