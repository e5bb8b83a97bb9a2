"""Early stopping as the driver uses it: which column it watches, and the best model so far."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import jax

from jaxtrain.core.arguments import check_choice
from jaxtrain.core.model import Model
from jaxtrain.core.stopping import EarlyStopping, StoppingState

_update = jax.jit(EarlyStopping.update, static_argnums=0)


@dataclasses.dataclass(frozen=True)
class Selection:
    stop: EarlyStopping | None = None
    monitor: str | None = None
    state: StoppingState | None = None  # of NumPy values
    best: Model | None = None
    best_step: int | None = None

    @classmethod
    def of(cls, stop: EarlyStopping | None, columns: Sequence[str], sets: Sequence[str]) -> Self:
        if stop is None:
            return cls()
        if not isinstance(stop, EarlyStopping):
            raise TypeError(f"stop must be a jt.EarlyStopping(patience=...), got {stop!r}.")
        if stop.monitor is None and stop.mode == "max":
            raise ValueError("mode='max' would maximise the task's loss. Name a monitor with it.")
        default = "valid" if "valid" in sets else sets[0] if sets else "train"
        monitor = f"{default}/task" if stop.monitor is None else stop.monitor
        check_choice("monitor", monitor, [name for name in columns if "/" in name])
        return cls(stop, monitor, jax.device_get(stop.init()))

    def judge(
        self, values: Mapping[str, float], epoch: int, step: int, violation: float, model: Model
    ) -> Self:
        """Take the monitored value, if it is among ``values``."""
        if self.monitor is None or self.monitor not in values or self.stopped:
            return self
        state = jax.device_get(
            _update(self.stop, self.state, values[self.monitor], epoch, violation)
        )
        best, at = (model, step) if state.improved else (self.best, self.best_step)
        return dataclasses.replace(self, state=state, best=best, best_step=at)

    @property
    def stopped(self) -> bool:
        return self.state is not None and bool(self.state.stopped)

    @property
    def best_epoch(self) -> int:
        return 0 if self.state is None else int(self.state.best_epoch)

    @property
    def in_extra_epochs(self) -> bool:
        return self.state is not None and bool(self.state.trigger_epoch)
