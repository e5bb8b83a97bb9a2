"""How far a run has come: all that a checkpoint holds besides the train state."""

import dataclasses
from typing import Any

from jaxtrain.data.block import Bookmark


@dataclasses.dataclass
class Position:
    """Plain JSON values. The field names are part of the run directory's format."""

    epoch: int = 0  # the latest epoch to have begun, from 1
    epoch_is_open: bool = False
    steps: int = 0  # taken in this run
    order_step: int = 0  # state.step when the epoch began, which seeds its order
    batches: int = 0  # taken in this epoch
    bookmark: Bookmark | None = None
    sums: list[float] | None = None  # of this epoch's log rows
    mu: dict[str, float] = dataclasses.field(default_factory=dict)  # of the latest step
    skipped: int = 0  # in this epoch
    nonfinite_in_a_row: int = 0
    seconds: float = 0.0  # of this epoch
    train_seconds: float = 0.0
    periods: dict[str, list[float] | None] = dataclasses.field(default_factory=dict)
    memories: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)  # by interlude, of this epoch
    best_step: int | None = None  # of the best model, as of the last save
    stop_message: str | None = None  # set once a callback has stopped the run

    @property
    def epochs_done(self) -> int:
        return self.epoch - self.epoch_is_open

    @property
    def next_epoch(self) -> int:
        """The epoch that the next step belongs to."""
        return self.epochs_done + 1

    def open_epoch(self, step: int) -> None:
        self.epoch, self.epoch_is_open, self.order_step = self.epoch + 1, True, step

    def close_epoch(self) -> None:
        self.epoch_is_open, self.batches, self.bookmark, self.sums = False, 0, None, None
        self.skipped, self.seconds, self.train_seconds = 0, 0.0, 0.0
        self.notes = {}
