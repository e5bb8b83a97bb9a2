"""The loop of epochs, and the order of all that happens between steps.

After a run of steps: ``on_step``, interludes, validation by steps, the end of the epoch
(validation, early stopping, the history row, ``on_epoch_end``), and last a checkpoint. So a
checkpoint never falls between two of these, and a resumed run neither repeats nor misses one.
"""

import contextlib
import copy
import dataclasses
import math
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from jaxtrain.core.inspection import check_some_weight
from jaxtrain.core.model import Model
from jaxtrain.core.state import TrainState
from jaxtrain.data.block import Block
from jaxtrain.data.feeds import Feed
from jaxtrain.driver import events, goals
from jaxtrain.driver.checkpoints import Checkpoints
from jaxtrain.driver.events import Callback, Event
from jaxtrain.driver.interludes import Interlude
from jaxtrain.driver.logs import prefixed
from jaxtrain.driver.nonfinite import NonFiniteError
from jaxtrain.driver.position import Position
from jaxtrain.driver.progress import Progress
from jaxtrain.driver.result import Result, StopReason, as_table
from jaxtrain.driver.selection import Selection
from jaxtrain.driver.training import Taken, Training
from jaxtrain.driver.validation import Validator
from jaxtrain.store.errors import SaveError
from jaxtrain.store.journal import Row


@dataclasses.dataclass(frozen=True)
class Limits:
    epochs: int
    steps: int
    deadline: float  # on the clock of time.perf_counter
    interrupt: threading.Event


@dataclasses.dataclass(kw_only=True)
class Loop:
    state: TrainState
    position: Position
    selection: Selection
    tables: dict[str, list[Row]]
    columns: dict[str, tuple[str, ...]]
    training: Training
    feed: Feed
    validator: Validator
    callbacks: dict[str, Callback]
    interludes: Sequence[Interlude]
    checkpoints: Checkpoints | None
    progress: Progress
    limits: Limits
    setup: dict[str, Any]

    def __post_init__(self) -> None:
        self._step = int(self.state.step)
        self._resumed = self.checkpoints is not None and self.checkpoints.resumed
        self._lap, self._site = time.perf_counter(), self.feed.site

    def run(self) -> Result:
        try:
            self._begin()
            while (reason := self._reason()) is None:
                self._epoch()
            return self._end(reason)
        except (NonFiniteError, SaveError) as error:
            result = self._result(StopReason.ERROR, self.selection, {})
            error.result = dataclasses.replace(result, stop_message=str(error))
            raise

    def _reason(self) -> StopReason | None:
        """What any process has met, all have."""
        position, limits = self.position, self.limits
        own = (
            position.stop_message,
            limits.interrupt.is_set(),
            time.perf_counter() >= limits.deadline,
        )
        messages, interrupted, late = zip(*self._site.hosts.exchange(own), strict=True)
        position.stop_message = next((text for text in messages if text is not None), None)
        reasons = {
            StopReason.EARLY_STOPPING: self.selection.stopped,
            StopReason.CALLBACK: position.stop_message is not None,
            StopReason.EPOCHS: position.epochs_done >= limits.epochs,
            StopReason.MAX_STEPS: position.steps >= limits.steps,
            StopReason.INTERRUPTED: any(interrupted),
            StopReason.MAX_SECONDS: any(late),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def _begin(self) -> None:
        position = self.position
        fresh = events.first_memories(self.callbacks)
        position.memories = {name: position.memories.get(name, fresh[name]) for name in fresh}
        stepping = [name for name, callback in self.callbacks.items() if callback.on_step]
        position.periods = {name: position.periods.get(name) for name in stepping}
        if self.checkpoints and self._resumed:
            self.progress.note(
                f"Taking up the run in {self.checkpoints.directory.path} at step {self._step}."
            )
            # The checkpoint already holds what this hook did to the run, the first time.
            kept = self.state, self._step, copy.deepcopy(position.memories), position.stop_message
            self._call("on_train_begin")
            self.state, self._step, position.memories, position.stop_message = kept
            return
        self._call("on_train_begin")
        if self.validator.plan.before:
            self._validate()
        self._save()

    def _epoch(self) -> None:
        position = self.position
        if not position.epoch_is_open:
            position.open_epoch(self._step)
            self._call("on_epoch_begin")
            if self._reason() == StopReason.CALLBACK:
                return
        blocks = self.feed.blocks(
            position.epoch, position.order_step, position.batches, position.bookmark
        )
        with contextlib.closing(blocks):
            while True:
                with self._saving_on_error():
                    block = next(blocks)
                if not self._block(block):
                    return

    def _block(self, block: Block) -> bool:
        """Work through a block, and say whether the epoch goes on."""
        position, start = self.position, block.start
        while start < block.stop:
            if self.selection.in_extra_epochs:
                self.training = self.training.without_augmentation(self.state)
            previous, most = self.state, self._steps_until_due(block.stop - start)
            with self._saving_on_error():
                taken = self.training.take(previous, block, start, most, position)
            self.state, self._step, start = (
                taken.state,
                self._step + taken.steps,
                start + taken.steps,
            )
            self.progress.steps(position.steps, position.epoch, position.batches, self.feed.steps)

            self._on_step(previous, taken)
            epoch_ends = block.last and start == block.stop
            for interlude in self.interludes:
                self._site.hosts.exchange()
                interlude.after_steps(self, previous, taken, epoch_ends)
            values = self._validate() if self.validator.is_due_at_step(self._step) else None
            if epoch_ends:
                self._close_epoch(values)
            elif values:
                self.selection = self._judge(values)
            if self._reason() is not None:
                return False
            self._save_if_due()
        return not block.last

    def _steps_until_due(self, most: int) -> int:
        """Runs of steps end exactly where something is due."""
        most = min(most, self.limits.steps - self.position.steps)
        for every in (
            self.validator.plan.every_steps,
            self.checkpoints and self.checkpoints.every_steps,
        ):
            if every:
                most = min(most, every - self._step % every)
        most = min([most, *(part.steps_until_due(self) for part in self.interludes)])
        for name in self.position.periods:
            # The step before an on_step runs alone, so that the event knows the state before it.
            every = self.callbacks[name].every
            most = min(most, max(1, every - self._step % every - 1))
        return int(most)  # a NumPy integer would reach the position, which is JSON

    def _on_step(self, previous: TrainState, taken: Taken) -> None:
        position, means = self.position, self.training.means
        due = [name for name in position.periods if self._step % self.callbacks[name].every == 0]
        if not due:
            return
        logs = means(taken.last_row.tolist()) | prefixed("mu", position.mu)
        details = dict(previous=previous, running=means(position.sums), _batch_fn=taken.batch_fn)
        for name in due:
            period, position.periods[name] = means(position.periods[name]), None
            self._call_one(name, "on_step", logs, period=period, **details)

    def _close_epoch(self, values: Row | None) -> None:
        position = self.position
        if not position.skipped:
            check_some_weight(self.training.weight(position.sums), "the training data")
        if values is None and self.validator.is_due_at_epoch(position.epoch):
            values = self._validate()
        row = self._row(values or {})
        self.selection = self._judge(row)
        self._record("history", row)
        self.progress.epoch(row)
        position.close_epoch()
        predictions = self.validator.predictions(self._model()) if values else {}
        self._call("on_epoch_end", self._latest_row(), predictions=predictions)

    def _end(self, reason: StopReason) -> Result:
        """Save, and report an epoch that was cut short.

        That report is provisional: the checkpoint leaves it out, so a run that is taken further
        is the same as one that never stopped.
        """
        position, selection, row, values = self.position, self.selection, None, None
        if position.epoch_is_open and position.batches and reason != StopReason.INTERRUPTED:
            judged = self.validator.is_due_at_step(self._step)
            values = None if judged else self.validator.measure(self._model(), self.state)
            row = self._row(self.tables["validations"][-1] if judged else values or {})
            # A training mean over a few batches must not displace that of a whole epoch.
            fair = {} if selection.best else self._row({})
            selection = self._judge(fair | (values or {}))
        self._save(reason, selection)
        if values:
            self._record("validations", {"epoch": position.epoch, "step": self._step} | values)
        if row:
            self._record("history", row)
            self.progress.epoch(row)
        self._call("on_train_end", self._latest_row())
        if self.checkpoints:
            self.checkpoints.directory.wait()
        model = selection.best or self._model()
        result = self._result(reason, selection, self.validator.predictions(model))
        for name, report in result.targets.items():
            self.progress.note(goals.describe(name, report))
        return result

    def _validate(self) -> Row:
        values = self.validator.measure(self._model(), self.state)
        if values:
            self._record("validations", {"epoch": self.position.epoch, "step": self._step} | values)
        return values

    def _judge(self, values: Row) -> Selection:
        if self.selection.stop is None:
            return self.selection
        position, training = self.position, self.training
        violation = goals.violation(training.trainer.objective, training.means(position.sums))
        return self.selection.judge(values, position.epoch, self._step, violation, self._model())

    def _row(self, values: Row) -> Row:
        position = self.position
        self._tick()
        row = {
            name: getattr(position, name)
            for name in ("epoch", "seconds", "train_seconds", "skipped")
        }
        row |= self.training.means(position.sums) | prefixed("mu", position.mu) | values
        row["step"] = self._step
        for interlude in self.interludes:
            row |= interlude.row(self)
        return {name: row[name] for name in self.columns["history"] if name in row}

    def _latest_row(self) -> Row:
        rows = self.tables["history"]
        return (
            {name: rows[-1].get(name, math.nan) for name in self.columns["history"]} if rows else {}
        )

    def _record(self, table: str, row: Row) -> None:
        self.tables[table].append(row)
        if self.checkpoints:
            self.checkpoints.append(table, row)

    def _tick(self) -> None:
        now = time.perf_counter()
        self.position.seconds += now - self._lap
        self._lap = now

    def _model(self) -> Model:
        return self.training.trainer.model_at(self.state)

    def _call(self, hook: str, logs: Row | None = None, **details: Any) -> None:
        for name, callback in self.callbacks.items():
            if getattr(callback, hook):
                self._call_one(name, hook, logs or {}, **details)

    def _call_one(self, name: str, hook: str, logs: Row, **details: Any) -> None:
        site, callback, state = self._site, self.callbacks[name], self.state
        site.hosts.exchange()
        if alone := callback.writes and site.hosts.size > 1:
            state = site.gathered(state)
            if not site.hosts.leads:
                return
        event = Event(
            state=state,
            epoch=self.position.epoch,
            step=self._step,
            logs=dict(logs),
            memory=self.position.memories[name],
            trainer=self.training.trainer,
            columns=self.columns["history"],
            resumed=self._resumed,
            **details,
        )
        with site.placement.inactive():
            state, stop = events.call(getattr(callback, hook), event, f"{hook} of {name!r}")
        if state is not event.state:
            if alone:
                raise ValueError(f"{name!r} has writes=True, so it may not return a state.")
            self.state, self._step = site.placement.state(state), int(state.step)
        if stop is not None and self.position.stop_message is None and hook != "on_train_end":
            self.position.stop_message = str(stop.reason)

    def _save_if_due(self) -> None:
        if self.checkpoints and self.checkpoints.is_due(self._step):
            self._save()

    def _save(
        self,
        reason: StopReason | None = None,
        final: Selection | None = None,
        error: str | None = None,
    ) -> None:
        if self.checkpoints is None:
            return
        self._tick()
        final, self.position.best_step = final or self.selection, self.selection.best_step
        is_kept_best = final.best is not None and final.best is self.selection.best
        outcome = {
            "stop_reason": reason,
            "best_epoch": final.best_epoch,
            "best_step": final.best_step,
            "model": "best" if is_kept_best else "average" if self.state.average else "live",
            "columns": self.columns,
        } | ({"error": error} if error else {})
        kept = {interlude.name: interlude.arrays(self) for interlude in self.interludes}
        self.checkpoints.save(self.state, self.selection, kept, outcome)

    @contextlib.contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        """Around work that changes nothing if it fails: reading a loader, and taking steps."""
        try:
            yield
        except Exception as error:
            try:
                if not (self.checkpoints and self.checkpoints.needs_all_hosts):
                    self._save(StopReason.ERROR, error=str(error) or type(error).__name__)
            except SaveError as failure:
                error.add_note(str(failure))
            raise

    def _result(self, reason: StopReason, selection: Selection, predictions: Any) -> Result:
        rows = {row["epoch"]: row for row in self.tables["history"]}
        chosen = rows.get(selection.best_epoch) or self._latest_row()
        return Result(
            model=self._site.local(selection.best or self._model()),
            state=self._site.local(self.state),
            history=as_table(self.columns["history"], self.tables["history"]),
            validations=as_table(self.columns["validations"], self.tables["validations"]),
            best_epoch=selection.best_epoch,
            best_step=selection.best_step,
            stop_reason=reason,
            stop_message=self.position.stop_message or "",
            predictions=predictions,
            targets=goals.reports(self.training.trainer.objective, chosen),
            setup=self.setup,
        )
