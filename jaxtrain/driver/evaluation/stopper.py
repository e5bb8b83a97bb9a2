"""Early stopping as the driver uses it: which column it watches, and the best model so far."""

import contextlib
import math
import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from jaxtrain.core.arguments import check_choice
from jaxtrain.core.model import Model
from jaxtrain.core.stopping import (
    EarlyStopping,
    OnHost,
    StoppingState,
    first_stopping_state,
    next_stopping_state,
)
from jaxtrain.core.terms.objective import Objective, term_on_a_source, weights_are_final
from jaxtrain.driver.options import Options
from jaxtrain.driver.stepping.boundaries import Boundary
from jaxtrain.setup.validation import validation_sets

COMPUTED = "stop/monitor"


class Stopper:
    monitor: str | None = None
    state: StoppingState | None = None  # of NumPy values
    best: Model | None = None
    best_step: int | None = None
    columns: tuple[str, ...] = ()  # that it adds to the tables

    def __init__(self, options: Options, objective: Objective) -> None:
        """By default it watches the validation set ``options.stop_on``, or else the first."""
        stop = self.stop = options.stop
        self._fn = None
        if stop is None:
            return
        if not isinstance(stop, EarlyStopping):
            raise TypeError(f"stop must be a jt.EarlyStopping(patience=...), got {stop!r}.")
        if stop.monitor is None and stop.mode == "max":
            raise ValueError(
                "mode='max' would maximise the task's loss. Name a monitor for which higher is "
                "better, such as monitor='valid/accuracy'."
            )
        if stop.monitor is None and (apart := term_on_a_source(objective)):
            raise ValueError(
                f"The term {apart!r} has data of its own, so the task alone does not say which "
                f"model is best: one that ignores that term may have the lowest task. Give "
                f"EarlyStopping a monitor, such as 'valid/task' if that is what counts, or lambda "
                f"logs: logs['train/task'] + logs['train/{apart}'], with mode='min'."
            )
        if callable(stop.monitor):
            self._fn, self.monitor, self.columns = stop.monitor, COMPUTED, (COMPUTED,)
        else:
            sets = [*validation_sets(options.valid), "train"]
            default = options.stop_on if options.stop_on in sets else sets[0]
            self.monitor = f"{default}/task" if stop.monitor is None else stop.monitor
        self.state = first_stopping_state(stop, np)

    def check(self, columns: Sequence[str]) -> None:
        self._known = columns
        if self.monitor is not None:
            check_choice("monitor", self.monitor, [name for name in columns if "/" in name])
            with contextlib.suppress(ArithmeticError):
                self.computed(dict.fromkeys(columns, 0.5))

    def computed(self, logs: Mapping[str, float]) -> dict[str, float]:
        """The value of a monitor that is a function, unless it needs a column not measured now."""
        try:
            return {COMPUTED: float(self._fn(dict(logs)))} if self._fn and logs else {}
        except KeyError as error:
            check_choice("A column that monitor reads", error.args[0], self._known)
            return {}

    def probe(self) -> float | None:
        """Return a function monitor's value on made-up logs, by which a resumed run knows it."""
        logs = {name: 0.5 + zlib.crc32(name.encode()) / 2**34 for name in self._known}
        with contextlib.suppress(ArithmeticError):
            value = self.computed(logs).get(COMPUTED, math.nan)
            return float(f"{value:.6g}") if math.isfinite(value) else None
        return None

    def judge(self, now: Boundary, values: Mapping[str, float], violation: float) -> bool:
        """Take the monitored value, if it is among ``values``. Return whether it is the best."""
        if not weights_are_final(now.programs.trainer.objective, now.state):
            return False  # the loss that counts is not yet the one being trained
        with np.errstate(all="ignore"):
            is_best = self.observe(values, now.position.epoch, violation)
        if is_best:
            self.keep(now)
        return is_best

    def observe(self, values: Mapping[str, float], epoch: int, violation: float) -> bool:
        """Do what ``judge`` does, but leave it to the caller to ``keep`` the best model."""
        value = values.get(self.monitor or "")
        if value is None or not (self.stop and self.state) or self.stopped:
            return False
        self.state = next_stopping_state(self.stop, OnHost, self.state, value, epoch, violation)
        return bool(self.state.improved)

    def keep(self, now: Boundary) -> None:
        self.best, self.best_step = now.protected(now.model), now.step

    def restore(self, state: StoppingState | None, best_step: int | None) -> None:
        """Take up a saved state under the rule as it is now, which may be more patient."""
        stop, self.state, self.best_step = self.stop, state, best_step
        if stop is None or state is None or not state.trigger_epoch:
            return
        sign = -1 if stop.mode == "max" else 1
        trigger = state.trigger_epoch
        is_out = stop.patience is not None and state.wait >= stop.patience
        is_there = stop.threshold is not None and sign * state.smoothed <= sign * stop.threshold
        if state.stopped and state.epoch == trigger and not (is_out or is_there):
            trigger = 0 * trigger
        stopped = (trigger > 0) & (state.epoch >= trigger + stop.extra_epochs)
        self.state = state._replace(trigger_epoch=trigger, stopped=stopped)

    def rescore(self, values: Mapping[str, float], keeps_scores: bool) -> None:
        """Take these for the best model's values, now that the data or the terms have changed.

        A training column cannot be measured again. So a search that needs one starts afresh, unless
        the change ``keeps_scores``, as one of the learning rate does.
        """
        if not (self.stop and self.state):
            return
        values = {**values, **self.computed(values)}
        if self.monitor in values:
            best = np.asarray(values[self.monitor], self.state.best.dtype)
            self.state = self.state._replace(best=best, smoothed=np.full_like(best, np.inf))  # type: ignore[arg-type]
        elif not keeps_scores:
            self.state, self.best, self.best_step = first_stopping_state(self.stop, np), None, None

    @property
    def stopped(self) -> bool:
        return self.state is not None and bool(self.state.stopped)

    @property
    def best_epoch(self) -> int:
        return 0 if self.state is None else int(self.state.best_epoch)

    @property
    def in_extra_epochs(self) -> bool:
        return self.state is not None and bool(self.state.trigger_epoch)
