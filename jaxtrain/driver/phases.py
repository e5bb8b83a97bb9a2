"""A call of ``fit`` in four phases: open the data, build the state, resume, and run."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

from jaxtrain.core.arguments import MAX_COUNT
from jaxtrain.core.batch.checks import DataError, relocated
from jaxtrain.core.pytrees import checksum
from jaxtrain.core.state import TrainState
from jaxtrain.core.step.stages import TrainerFields
from jaxtrain.data.position import START, Position
from jaxtrain.devices.runtime import Runtime
from jaxtrain.driver import loop
from jaxtrain.driver.callbacks.dispatch import Callbacks
from jaxtrain.driver.callbacks.events import by_name, may_steer
from jaxtrain.driver.evaluation.stopper import Stopper
from jaxtrain.driver.extensions.base import Extension, Saved
from jaxtrain.driver.extensions.gradient_log import GradientLog
from jaxtrain.driver.extensions.pass_metrics import PassMetrics
from jaxtrain.driver.extensions.reweighting import Reweigher
from jaxtrain.driver.extensions.watches import RuleWatch, StaleDraws
from jaxtrain.driver.history import History
from jaxtrain.driver.interrupts import Interrupt
from jaxtrain.driver.options import Options
from jaxtrain.driver.plan import Plan, plan_run
from jaxtrain.driver.progress import Progress
from jaxtrain.driver.result import Result
from jaxtrain.driver.resuming.checkpoints import EXTENSIONS, Checkpoints
from jaxtrain.driver.resuming.experiment import call_setup, data_setup, experiment_of, to_be_saved
from jaxtrain.driver.resuming.resume import Resumed, resumed
from jaxtrain.driver.run import Budget, Run
from jaxtrain.driver.stepping.boundaries import boundaries
from jaxtrain.driver.stepping.training import Training
from jaxtrain.setup.datasets import open_data
from jaxtrain.setup.programs import Programs
from jaxtrain.store.checkpoint import Checkpoint
from jaxtrain.store.directory import RunDirectory

_CALL_ALIKE = (
    "Call fit with the same arguments in every process. Only the first process writes to run_dir "
    "and calls a jt.Callback(writes=True)."
)


def run_phases(
    programs: Programs,
    train: Any,
    options: Options,
    runtime: Runtime,
    interrupt: Interrupt,
    extensions: Sequence[Extension] = (),
) -> Result:
    seconds = math.inf if options.max_seconds is None else options.max_seconds
    deadline = time.perf_counter() + seconds
    trainer, can_replay = programs.trainer, not extensions
    replay = functools.partial(_replay, programs, train, options, runtime, interrupt)
    extensions = extensions_of(trainer, options, extensions)
    with runtime.hosts.failing_together(), contextlib.ExitStack() as stack:
        options = _on_devices(programs, options, runtime, stack)
        stopper = Stopper(options, trainer.objective)
        checkpoints = _checkpoints(options, runtime, stack)
        saved = checkpoints.latest() if checkpoints else None
        position = Position.of(saved.record["position"]) if saved else START

        # 1. Open the data.
        data = open_data(programs, train, options, runtime, stack, position)
        position = dataclasses.replace(position, first_batch_size=data.first_batch_size)
        setup = call_setup(trainer, options, data.train, stopper, extensions)
        runtime.hosts.require_same(setup, _CALL_ALIKE)

        # 2. Build the state, and trace the steps that will run.
        plan = plan_run(programs, data, options, stopper, extensions)
        start, training, validator = plan.start, plan.training, plan.validator
        setup |= data_setup(data, start)

        # 3. Resume, if the run directory holds this experiment.
        begin, tables = Resumed(start.state, {}, []), {}
        if checkpoints:
            stored = saved.record["experiment"] if saved else {}
            experiment = experiment_of(plan, setup, stored)
            if saved:
                directory = checkpoints.directory
                begin = resumed(plan, experiment, saved, directory, replay if can_replay else None)
            record = to_be_saved(plan, experiment, stored, begin.applies_changes)
            tables = checkpoints.begin(saved, record, begin)
        if begin.state.schedule_starts.keys() != start.state.schedule_starts.keys():
            training = Training.of(programs, data, start._replace(state=begin.state), options)
        _begin_extensions(plan, saved)
        if stopper.best and (begin.applies_changes or begin.must_revalidate_best):
            stopper.rescore(validator.measure(stopper.best, begin.state), begin.keeps_scores)

        # 4. Run.
        history = History(plan.columns, training.layout, tables, begin.record)
        named = by_name(options.callbacks)
        shows_progress = options.progress and runtime.hosts.leads
        progress = Progress(shows_progress, options.epochs, options.max_steps)
        most_steps = _most_steps(options, begin.state, position)
        run = Run(
            feed=data.train,
            history=history,
            validator=validator,
            stopper=stopper,
            callbacks=Callbacks(named, runtime, training.layout, history, begin.record),
            extensions=extensions,
            checkpoints=checkpoints,
            progress=stack.enter_context(contextlib.closing(progress)),
            budget=Budget(options.epochs, most_steps, deadline, interrupt),
            setup=setup | ({"changes": begin.changes} if begin.changes else {}),
        )
        steps = boundaries(training, start.checks, begin.state, position)
        del plan, start, begin  # or the first state would stay in memory
        return loop.train(run, steps)


def _on_devices(
    programs: Programs, options: Options, runtime: Runtime, stack: contextlib.ExitStack
) -> Options:
    """See that all processes make the same call, and enter the run's mesh."""
    if runtime.hosts.size > 1:
        runtime.hosts.require_same(options.schedule(), _CALL_ALIKE)
        params = (options.state or programs.trainer.model).params
        repair = "Build the model from the same key in every process."
        runtime.hosts.require_same({"the parameters' checksum": checksum(params)}, repair)
    options = dataclasses.replace(options, state=runtime.placement.state(options.state))
    stack.enter_context(runtime.placement.active())
    if options.max_rows is not None:
        stack.enter_context(_rows_of_a_sample())
    return options


def _replay(
    programs: Programs,
    train: Any,
    options: Options,
    runtime: Runtime,
    interrupt: Interrupt,
    steps: int,
) -> Result:
    """Train anew, without saving or showing anything. Only callbacks that may steer are called."""
    quiet = dataclasses.replace(
        options,
        run_dir=None,
        checkpoint_every=None,
        callbacks=list(filter(may_steer, by_name(options.callbacks).values())),
        max_steps=steps if options.max_steps is None else min(steps, options.max_steps),
        progress=False,
    )
    with runtime.placement.inactive():
        return run_phases(programs, train, quiet, runtime, interrupt)


def _begin_extensions(plan: Plan, saved: Checkpoint | None) -> None:
    notes = saved.record["position"].get("notes", {}) if saved else {}
    for each in plan.extensions:
        arrays = saved.under(f"{EXTENSIONS}/{each.name}") if saved else {}
        each.begin(plan.data, Saved(arrays, notes.get(each.name), plan.stopper.best_step))


def extensions_of(
    trainer: TrainerFields, options: Options, given: Sequence[Extension]
) -> list[Extension]:
    """Return a run's extensions. The gradient log is first, before others change the rows."""
    log = [GradientLog(trainer.objective, options.gradients)] if options.gradients else []
    reweigher = [Reweigher(options.reweight)] if options.reweight else []
    stale = [StaleDraws()] if options.callbacks else []
    passes = [PassMetrics()] if any(m.over_pass for m in trainer.metrics.values()) else []
    return [*log, *given, *reweigher, *passes, RuleWatch(), *stale]


def _most_steps(options: Options, state: TrainState, position: Position) -> int:
    """``state.step`` is an int32, so a run ends before it would wrap around."""
    steps = MAX_COUNT - int(state.step) + position.steps
    return steps if options.max_steps is None else min(options.max_steps, steps)


def _checkpoints(
    options: Options, runtime: Runtime, stack: contextlib.ExitStack
) -> Checkpoints | None:
    if options.run_dir is None:
        return None
    directory = RunDirectory(options.run_dir, runtime.hosts, runtime.splits_among_hosts)
    if runtime.hosts.leads:
        stack.enter_context(directory.locked())
    seconds = math.inf if options.checkpoint_seconds is None else options.checkpoint_seconds
    return Checkpoints(directory, runtime, options.checkpoint_every, seconds)


@contextlib.contextmanager
def _rows_of_a_sample() -> Iterator[None]:
    try:
        yield
    except DataError as error:
        sample = f"the sample that max_rows took of {error.place}"
        raise relocated(error, error.row, sample) from None
