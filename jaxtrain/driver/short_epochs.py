"""Take many short epochs at once, when nothing on the host needs the end of each.

The tables, the stopping epoch, the best model and the checkpoints are those of the usual path.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.arguments import MAX_COUNT
from jaxtrain.core.state import TrainState
from jaxtrain.core.terms.objective import weights_are_final
from jaxtrain.driver import limits
from jaxtrain.driver.result import Table
from jaxtrain.driver.run import Run
from jaxtrain.driver.stepping.boundaries import Boundary
from jaxtrain.driver.stepping.epochs import Epochs, Record
from jaxtrain.driver.stepping.training import next_pace
from jaxtrain.store.journal import Row

# Epochs of several steps begin on the usual path, which can pause within a slow one. After so many
# of them, its cost has reached that of compiling a further program.
_USUAL_EPOCHS = 128
_MANY_EPOCHS = 64  # from so many in a program on, the next program is begun ahead

_Saving: TypeAlias = Callable[[], contextlib.AbstractContextManager[None]]


class _Begun(NamedTuple):
    """Epochs that the device has been given."""

    epochs: Epochs
    state: TrainState  # before them
    validates: list[bool]
    record: Record
    time: float


class ShortEpochs:
    def __init__(self, run: Run) -> None:
        self._run, self._pace = run, 1
        self._epochs: Epochs | None = None
        self._first_epoch = 0 if run.feed.steps == 1 else _USUAL_EPOCHS
        self._is_possible = True
        self._ahead: _Begun | None = None

    def take(self, now: Boundary, saving: _Saving, most: int = MAX_COUNT) -> Boundary | None:
        """Return the boundary after some whole epochs, or None to take the usual path.

        ``saving`` surrounds the work that changes nothing if it fails.
        """
        run, ahead, self._ahead = self._run, self._ahead, None
        with saving():
            begun = ahead if ahead and ahead.state is now.state else self._begin(now, most)
            if not begun:
                return None
            count = len(begun.validates)
            logs, *valid_logs = (np.asarray(each)[:count] for each in begun.record.logs)
            seconds = time.perf_counter() - begun.time
            if (later := _after(now, begun.record.state, logs)) is None:
                # The usual path takes these epochs again, and says what is wrong.
                self._first_epoch = now.position.epoch + count
                return None
            self._pace = next_pace(self._pace, count, seconds)
            if count >= _MANY_EPOCHS:  # the device goes on while the host writes their rows
                self._ahead = self._begin(later, most=MAX_COUNT)
        table = run.history.epochs_table(logs, seconds)
        rows, validations = self._rows(now, table, run.validator.table(valid_logs), begun.validates)
        before, (judged, best) = run.stopper.state, self._judge(now, begun, rows)
        if judged < count:  # go back, and end where the rule stopped
            run.stopper.state = before
            return self.take(now, saving, judged)
        if run.stopper.in_extra_epochs:
            self._ahead = None
        for extension in run.extensions:
            extension.after_epochs(later, rows)
        if best == count - 1:
            run.stopper.keep(later)
        elif best is not None:
            state = begun.epochs.judged_state(begun.record, best)
            state = jax.tree.map(jnp.asarray, state)
            run.stopper.keep(later._replace(state=state, step=int(rows[best]["step"])))
        run.history.set_last_step(logs[-1, -1])
        run.progress.steps(later.position, logs.shape[1], run.feed.steps)
        for row, validation in zip(rows, validations, strict=True):
            if validation:
                run.append("validations", validation)
            run.append("history", row)
        return later

    def _begin(self, now: Boundary, most: int) -> _Begun | None:
        if not (count := min(most, self._count(now))) or not self._epochs:
            return None
        numbers = range(now.position.epoch + 1, now.position.epoch + count + 1)
        validates = list(map(self._run.validator.is_due_at_epoch, numbers))
        began = time.perf_counter()
        record = self._epochs.start(now.state, now.step, validates)
        return _Begun(self._epochs, now.state, validates, record, began)

    def _count(self, now: Boundary) -> int:
        """Return how many epochs to take, short of any step at which something else is due."""
        run, position, steps = self._run, now.position, self._run.feed.steps
        if position.epoch_is_open or position.epoch < self._first_epoch or not steps:
            return 0
        if not run.validator.is_quick(now.training.pace):  # a signal would have to wait for it
            return 0
        if self._epochs is None and self._is_possible:
            self._epochs = _epochs_of(run, now)
            self._is_possible = self._epochs is not None
        if self._epochs is None or run.stopper.in_extra_epochs:
            return 0
        if steps > 1 and now.training.pace < 2 * steps:
            return 0
        saves = run.checkpoints and run.checkpoints.every_steps
        validates = run.validator.plan.every_steps
        most = min(
            run.budget.steps - position.steps,
            saves - now.step % saves if saves else MAX_COUNT,
            validates - now.step % validates - 1 if validates else MAX_COUNT,
        )
        return min(
            most // steps, run.budget.epochs - position.epoch, self._pace, self._epochs.capacity
        )

    def _rows(
        self, now: Boundary, table: Table, valid: Table, validates: list[bool]
    ) -> tuple[list[Row], list[Row]]:
        """Return each epoch's rows in the two tables. One without validation has an empty one."""
        run, count, steps = self._run, len(validates), self._run.feed.steps or 1
        clock = {
            "epoch": range(now.position.epoch + 1, now.position.epoch + count + 1),
            "step": range(now.step + steps, now.step + (count + 1) * steps, steps),
        }
        columns = {**clock, **table}
        names = [name for name in run.history.own_columns if name in columns]
        rows = [
            dict(zip(names, each, strict=True))
            for each in zip(*map(columns.__getitem__, names), strict=True)
        ]
        validations = [Row()] * count
        for number, values in enumerate(zip(*valid.values(), strict=True)):
            if validates[number]:
                row, measured = rows[number], dict(zip(valid, values, strict=True))
                measured |= run.stopper.computed(measured)
                validations[number] = {"epoch": row["epoch"], "step": row["step"]} | measured
                row |= measured
        for row in rows if run.stopper.columns else ():
            row |= run.stopper.computed(row)
        return rows, validations

    @np.errstate(all="ignore")
    def _judge(self, now: Boundary, begun: _Begun, rows: list[Row]) -> tuple[int, int | None]:
        """Return how many of the epochs count, and which of them is now the best, if any."""
        stopper, objective, best = self._run.stopper, now.programs.trainer.objective, None
        if stopper.monitor is None:
            return len(rows), None
        warms_up = not weights_are_final(objective, begun.state)
        has_limits = any(rule.limit is not None for rule in objective.controllers.values())
        for number, row in enumerate(rows):
            if warms_up:
                state, step = begun.epochs.judged_state(begun.record, number), np.int32(row["step"])
                if not weights_are_final(objective, dataclasses.replace(state, step=step)):  # type: ignore[arg-type]
                    continue
            targets = limits.reports(objective, begun.record.state, row) if has_limits else None
            if stopper.observe(row, int(row["epoch"]), limits.violation(targets) if targets else 0):
                best = number
            if stopper.in_extra_epochs:  # or stopped
                return number + 1, best
        return len(rows), best


def _after(now: Boundary, state: TrainState, logs: np.ndarray) -> Boundary | None:
    """Return the boundary after these epochs, unless something went wrong in one of them."""
    training, position, rows = now.training, now.position, logs.reshape(-1, logs.shape[-1])
    good, in_a_row = training.good_steps(now.state, state, rows, position.nonfinite_in_a_row)
    if good < len(rows) or not training.layout.read(logs, "weight").sum(1).all():
        return None
    position = dataclasses.replace(
        position,
        epoch=position.epoch + len(logs),
        steps=position.steps + len(rows),
        order_step=now.step + len(rows) - logs.shape[1],
        nonfinite_in_a_row=int(in_a_row[-1]),
    )
    return Boundary(training, state, now.step + len(rows), position)


def _epochs_of(run: Run, now: Boundary) -> Epochs | None:
    training, runtime, state = now.training, run.feed.runtime, now.state
    point = now.programs.stages.solver.evaluation_params(state.params, state.opt_state)
    if (
        run.callbacks.need_each_epoch
        or any(extension.needs_each_epoch for extension in run.extensions)
        or training.donates
        or not training.stepper.loops
        or runtime.placement.mesh is not None
        or runtime.shortest_chunk
        or point is not state.params  # within the program, it would be rounded differently
        or (evaluations := run.validator.on_device()) is None
    ):
        return None
    epochs = Epochs(training, state, evaluations, copies=run.stopper.monitor is not None)
    return epochs if epochs.capacity > 1 else None
