"""The parts of a run."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxtrain.data.feed import Feed
from jaxtrain.driver.callbacks.dispatch import Callbacks
from jaxtrain.driver.evaluation.stopper import Stopper
from jaxtrain.driver.evaluation.validation import Validator
from jaxtrain.driver.extensions.base import Extension
from jaxtrain.driver.history import History
from jaxtrain.driver.interrupts import Interrupt
from jaxtrain.driver.progress import Progress
from jaxtrain.driver.resuming.checkpoints import Checkpoints
from jaxtrain.store.journal import Row


@dataclasses.dataclass(frozen=True)
class Budget:
    epochs: int
    steps: int
    deadline: float  # on the clock of time.perf_counter
    interrupt: Interrupt


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    """Each part owns its own state. The train state travels in the boundary."""

    feed: Feed
    history: History
    validator: Validator
    stopper: Stopper
    callbacks: Callbacks
    extensions: Sequence[Extension]
    checkpoints: Checkpoints | None
    progress: Progress
    budget: Budget
    setup: dict[str, Any]

    def append(self, table: str, row: Row) -> None:
        """Add a row to one of the two tables, wherever they are kept or shown."""
        self.history.rows[table].append(row)
        if self.checkpoints:
            self.checkpoints.append(table, row)
        if table == "history":
            self.progress.epoch(row)
