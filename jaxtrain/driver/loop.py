"""Drain the generator of boundaries. This is the order of all that happens between steps.

A checkpoint comes only after everything else that is due at a boundary, so a resumed run neither
repeats nor misses any of it. The exception is a signal during a validation, which cannot wait. That
checkpoint notes that the validation, and all that follows it, is still to be done.
"""

import contextlib
import copy
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxtrain.core.arguments import MAX_COUNT
from jaxtrain.driver import limits
from jaxtrain.driver.evaluation.stopper import Stopper
from jaxtrain.driver.result import Result, StopReason
from jaxtrain.driver.run import Run
from jaxtrain.driver.short_epochs import ShortEpochs
from jaxtrain.driver.stepping.boundaries import Boundaries, Boundary, Request
from jaxtrain.driver.stepping.nonfinite import NonFiniteError
from jaxtrain.store.errors import RunDirectoryError, SaveError
from jaxtrain.store.journal import Row


class _Abandoned(BaseException):
    """A signal has ended a validation. It is no error, so nothing must handle it as one."""


def train(run: Run, boundaries: Boundaries) -> Result:
    now, short_epochs = next(boundaries), ShortEpochs(run)
    has_moved, reason = False, None
    try:
        with (
            contextlib.closing(boundaries),
            contextlib.suppress(_Abandoned),
            contextlib.ExitStack() as stack,
        ):
            now = run.callbacks.begin(now)
            _begin(run, now)
            stack.enter_context(_noting_errors(run))
            if run.history.awaits_validation:
                now = _from_validation_on(run, now)
            while (reason := _stop_reason(run, now)) is None:
                if has_moved and run.checkpoints and run.checkpoints.is_due(now.step):
                    _save(run, now)
                now = now._replace(chunk=None)  # it holds the state before
                if later := short_epochs.take(now, functools.partial(_saving_on_error, run, now)):
                    now, has_moved = later, True
                    continue
                with _saving_on_error(run, now):
                    now = boundaries.send(_request(run, now))
                chunk, has_moved = now.chunk, now.chunk is not None
                if chunk is None:
                    now = run.callbacks.call("on_epoch_begin", now)
                    continue
                run.history.add(chunk)
                run.progress.steps(now.position, chunk.batches.stop, run.feed.steps)
                now = run.callbacks.after_steps(now, chunk, run.history.means)
                for extension in run.extensions:
                    run.feed.runtime.hosts.exchange()
                    extension.after_steps(now, chunk)
                now = _from_validation_on(run, now)
        return _end(run, now, reason or StopReason.INTERRUPTED)
    except (NonFiniteError, SaveError) as error:
        now = now._replace(state=getattr(error, "state", now.state))
        result = _result(run, now, StopReason.ERROR, run.stopper, {})
        error.result = dataclasses.replace(result, stop_message=str(error))
        raise


def _begin(run: Run, now: Boundary) -> None:
    if run.checkpoints and run.callbacks.resumed:
        path = run.checkpoints.directory.path
        run.progress.note(f"Resuming the run in {path} at step {now.step}.")
        if now.position.epoch or not run.history.awaits_validation:
            return
    with _awaiting_validation(run):
        values = _measure(run, now) if run.validator.plan.before else {}
    _append(run, "validations", now, values)
    _save(run, now)


def _stop_reason(run: Run, now: Boundary) -> StopReason | None:
    """Return why the run ends here, if it does. A reason in one process stops them all."""
    budget, callbacks, interrupt = run.budget, run.callbacks, run.budget.interrupt
    own = callbacks.stop_message, interrupt.poll(), time.perf_counter() >= budget.deadline
    messages, signals, late = zip(*run.feed.runtime.hosts.exchange(own), strict=True)
    callbacks.stop_message = next((text for text in messages if text is not None), None)
    reasons = {
        StopReason.EARLY_STOPPING: run.stopper.stopped,
        StopReason.CALLBACK: callbacks.stop_message is not None,
        StopReason.EPOCHS: now.position.epochs_done >= budget.epochs,
        StopReason.MAX_STEPS: now.position.steps >= budget.steps,
        StopReason.INTERRUPTED: interrupt.is_agreed(signals),
        StopReason.MAX_SECONDS: any(late),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _request(run: Run, now: Boundary) -> Request:
    """Chunks of steps end exactly where something is due."""
    periods = run.validator.plan.every_steps, run.checkpoints and run.checkpoints.every_steps
    most = min(
        run.budget.steps - now.position.steps,
        run.callbacks.steps_until_due(now.step),
        *(every - now.step % every for every in periods if every),
        *(extension.steps_until_due(now.position) for extension in run.extensions),
    )
    needs_previous_state = any(each.needs_previous_state(now.position) for each in run.extensions)
    if needs_previous_state or run.callbacks.needs_previous_state(now.step):
        now.protected(now.state)
    return Request(now.state, now.position, int(most), augment=not run.stopper.in_extra_epochs)


def _from_validation_on(run: Run, now: Boundary) -> Boundary:
    """Validate if due, and close an epoch that has ended. Validating first lets it be abandoned."""
    validator, ends_epoch = run.validator, not now.position.epoch_is_open
    is_due = validator.is_due_at_step(now.step)
    if ends_epoch:
        run.history.require_weight()
        is_due |= validator.is_due_at_epoch(now.position.epoch)
    with _awaiting_validation(run):
        values = _measure(run, now) if is_due else {}
        pause = _pause_of(run)
        predictions = validator.predictions(now.model, pause) if values and ends_epoch else {}
    _append(run, "validations", now, values)
    if not ends_epoch:
        run.callbacks.write_validation(values, now.step)
        _judge(run, run.stopper, now, values)
        return now
    row = _row(run, now, values)
    for extension in run.extensions:
        extension.after_epochs(now, [row])
    _judge(run, run.stopper, now, row)
    _append(run, "history", now, row)
    run.history.close_epoch()
    if run.checkpoints and run.callbacks.need_each_epoch:  # one of them may read the run
        run.checkpoints.show_rows()
    return run.callbacks.end_epoch(now, functools.partial(_amend, run), predictions=predictions)


def _amend(run: Run, values: Row) -> None:
    row = run.history.amend(values)
    if run.checkpoints:
        run.checkpoints.replace_last("history", row)


def _end(run: Run, now: Boundary, reason: StopReason) -> Result:
    """Save, and report an epoch that was cut short.

    That report is provisional: the checkpoint leaves it out, so a run that is taken further is the
    same as one that never stopped.
    """
    final, values, row = copy.copy(run.stopper), Row(), Row()
    judged = run.validator.is_due_at_step(now.step)
    if now.position.batches and reason != StopReason.INTERRUPTED and not judged:
        try:
            values = _measure(run, now)
        except _Abandoned:
            reason = StopReason.INTERRUPTED
    if now.position.batches and reason != StopReason.INTERRUPTED:
        row = _row(run, now, run.history.rows["validations"][-1] if judged else values)
        # A training mean over a few batches must not displace that of a whole epoch.
        _judge(run, final, now, values if final.best else _row(run, now, values))
    _save(run, now, reason, final)
    _append(run, "validations", now, values)
    _append(run, "history", now, row)
    if run.checkpoints:
        run.checkpoints.directory.flush()
    now = run.callbacks.call("on_train_end", now, run.history.latest())
    if run.checkpoints:
        run.checkpoints.directory.wait()
    is_cut = reason == StopReason.INTERRUPTED  # then the signal must not wait for a further pass
    predictions = {} if is_cut else run.validator.predictions(final.best or now.model)
    result = _result(run, now, reason, final, predictions)
    for name, report in result.targets.items():
        run.progress.note(limits.describe(name, report))
    for extension in () if is_cut else run.extensions:
        extension.end(now)
    is_endless = not (is_cut or now.position.epochs_done or run.feed.steps)
    if is_endless and now.position.steps >= (run.validator.plan.every_steps or MAX_COUNT):
        run.callbacks.warn_if_never_due()
    return result


@contextlib.contextmanager
def _awaiting_validation(run: Run) -> Iterator[None]:
    """If the validation is abandoned, the note stays, and goes into the checkpoint."""
    run.history.awaits_validation = True
    yield
    run.history.awaits_validation = False


def _pause_of(run: Run) -> Callable[[], None]:
    """Return what ends a validation on a signal. Feeds keep it, so it must not hold the run."""
    interrupt, hosts = run.budget.interrupt, run.feed.runtime.hosts

    def pause() -> None:
        if interrupt.is_agreed(hosts.exchange(interrupt.poll())):
            raise _Abandoned

    return pause


def _measure(run: Run, now: Boundary) -> Row:
    values = run.validator.measure(now.model, now.state, _pause_of(run))
    return values | run.stopper.computed(values)


def _judge(run: Run, stopper: Stopper, now: Boundary, values: Row) -> None:
    if stopper.monitor in values:
        targets = limits.reports(now.programs.trainer.objective, now.state, run.history.means())
        if stopper.judge(now, values, limits.violation(targets)) and stopper is run.stopper:
            for extension in run.extensions:
                extension.on_best(now.step)


def _row(run: Run, now: Boundary, values: Row) -> Row:
    more = {name: value for each in run.extensions for name, value in each.row(now).items()}
    row = run.history.row(now, values | more)
    return row | run.stopper.computed(row)


def _append(run: Run, table: str, now: Boundary, values: Row) -> None:
    if values:
        run.append(table, {"epoch": now.position.epoch, "step": now.step} | values)


def _save(
    run: Run,
    now: Boundary,
    reason: StopReason | None = None,
    final: Stopper | None = None,
    error: str | None = None,
) -> None:
    """The outcome tells ``jt.load`` how the run ended and which model is its result."""
    now.training.require_finite(now.state)
    if run.checkpoints is None:
        return
    final = final or run.stopper
    is_kept_best = final.best is not None and final.best is run.stopper.best
    outcome = {
        "stop_reason": reason,
        "best_epoch": final.best_epoch,
        "best_step": final.best_step,
        "model": "best" if is_kept_best else _last_model(now),
        "columns": run.history.columns,
    } | ({"error": error} if error else {})
    record = run.history.record() | run.callbacks.record()
    run.checkpoints.save(now, run.stopper, run.extensions, record, outcome)


def _last_model(now: Boundary) -> str:
    if now.state.average:
        return "average"
    return "live" if now.model.params is now.state.params else "evaluated"


@contextlib.contextmanager
def _saving_on_error(run: Run, now: Boundary) -> Iterator[None]:
    """Save a checkpoint if reading a loader or taking steps fails, which leaves the run intact."""
    try:
        yield
    except Exception as error:
        is_good = not any(leaf.is_deleted() for leaf in jax.tree.leaves(now.state))  # by a step
        if isinstance(error, NonFiniteError):  # the steps may have overwritten the boundary's
            now, is_good = now._replace(state=error.state), error.is_state_good
        try:
            if is_good and not run.feed.runtime.splits_among_hosts:  # else all must take part
                _save(run, now, StopReason.ERROR, error=str(error) or type(error).__name__)
        except SaveError as failure:
            error.add_note(str(failure))
        raise


@contextlib.contextmanager
def _noting_errors(run: Run) -> Iterator[None]:
    """An error in a callback or a validation leaves the work at a step half done.

    Saving then would make a resumed run miss the rest of it. So only the reason is stored.
    """
    try:
        yield
    except Exception as error:
        if run.checkpoints and not isinstance(error, SaveError):
            try:
                run.checkpoints.note_error(str(error) or type(error).__name__)
            except (SaveError, RunDirectoryError) as failure:
                error.add_note(str(failure))
        raise


def _result(
    run: Run, now: Boundary, reason: StopReason, stopper: Stopper, predictions: Any
) -> Result:
    rows = {row["epoch"]: row for row in run.history.rows["history"]}
    chosen = rows.get(stopper.best_epoch) or run.history.latest()
    state, feed = run.feed.runtime.local(now.state), run.feed
    epochs = type(feed.data).__qualname__, feed.request.first_epoch + now.position.epoch
    definitions = state.definitions and dataclasses.replace(state.definitions, epochs=epochs)
    return Result(
        model=run.feed.runtime.local(stopper.best or now.model),
        state=state.replace(definitions=definitions),
        history=run.history.table("history"),
        validations=run.history.table("validations"),
        best_epoch=stopper.best_epoch,
        best_step=stopper.best_step,
        stop_reason=reason,
        stop_message=run.callbacks.stop_message or "",
        predictions=predictions,
        targets=limits.reports(now.programs.trainer.objective, now.state, chosen),
        setup=run.setup,
    )
