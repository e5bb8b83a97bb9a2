"""How far a run has come through its training data."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self, TypeAlias

Bookmark: TypeAlias = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Position:
    """Plain JSON values. The field names are part of the run directory's format."""

    epoch: int = 0  # the latest epoch to have begun, from 1
    epoch_is_open: bool = False
    steps: int = 0  # taken in this run
    order_step: int = 0  # state.step when the epoch began, which seeds its order
    batches: int = 0  # taken in the open epoch
    bookmark: Bookmark | None = None  # how a stream finds its way back here
    nonfinite_in_a_row: int = 0
    first_batch_size: int | None = None  # which validation keeps when a stream is resumed

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> Self:
        return cls(**{f.name: record.get(f.name, f.default) for f in dataclasses.fields(cls)})

    @property
    def epochs_done(self) -> int:
        return self.epoch - self.epoch_is_open

    def opened(self, step: int) -> Self:
        return dataclasses.replace(self, epoch=self.epoch + 1, epoch_is_open=True, order_step=step)

    def after(self, steps: int, bookmark: Bookmark | None, nonfinite_in_a_row: int) -> Self:
        return dataclasses.replace(
            self,
            steps=self.steps + steps,
            batches=self.batches + steps,
            bookmark=bookmark,
            nonfinite_in_a_row=nonfinite_in_a_row,
        )

    def closed(self) -> Self:
        return dataclasses.replace(self, epoch_is_open=False, batches=0)


START = Position()
