"""``fit``: check everything, put the pieces together, and run the loop."""

import contextlib
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxtrain.core.arguments import MAX_COUNT, check_count, check_number
from jaxtrain.core.checks import DataError
from jaxtrain.core.keys import as_key
from jaxtrain.core.state import TrainState
from jaxtrain.core.stopping import EarlyStopping
from jaxtrain.core.trainer import Trainer
from jaxtrain.data.feeds import Feed, open_feed
from jaxtrain.data.sources import as_supplies
from jaxtrain.data.stream import is_stream
from jaxtrain.driver import events, interrupts, setup
from jaxtrain.driver.checkpoints import Checkpoints
from jaxtrain.driver.events import Callback
from jaxtrain.driver.loop import Limits, Loop
from jaxtrain.driver.position import Position
from jaxtrain.driver.progress import Progress
from jaxtrain.driver.result import Result
from jaxtrain.driver.selection import Selection
from jaxtrain.driver.training import Training
from jaxtrain.driver.validation import Validation, Validator, place_of
from jaxtrain.store.directory import RunDirectory
from jaxtrain.store.journal import Row


def fit(
    trainer: Trainer,
    train: Any,
    *,
    key: jax.Array,
    epochs: int,
    batch_size: int | None = None,
    valid: Any = None,
    sources: Mapping[str, Any] | None = None,
    shuffle: bool = True,
    balanced: bool = False,
    stop: EarlyStopping | None = None,
    max_steps: int | None = None,
    max_seconds: float | None = None,
    max_rows: int | None = None,
    callbacks: Sequence[Callback] = (),
    state: TrainState | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    checkpoint_seconds: float = 60.0,
    mean_weight: float | None = None,
    keep_on_device: bool | None = None,
    progress: bool = True,
) -> Result:
    """Train, and return the model with its history.

    Args:
        train: A mapping of arrays with equal row counts, ``(x, y)``, or an iterable of such.
        key: The one key from which every draw of the run derives.
        epochs: The most passes over ``train``.
        batch_size: None is the full batch, or a stream's own. The last batch may be short.
        valid: A data set, a dict of named ones, or a ``jt.Validation``.
        sources: For each name used in ``on=``: arrays, a ``jt.Source``, or ``key -> batch``.
        shuffle: Whether arrays are shuffled anew for each epoch.
        balanced: Fill each batch equally from each ``group``. An epoch keeps its length, so rows
            of small groups repeat and those of large ones are sampled.
        stop: Ends the run early, and chooses ``result.model``.
        max_steps: The most steps of the run, counting those before a resume.
        max_seconds: The most time for this call.
        max_rows: Use only so many rows of each set of arrays, for a quick trial.
        callbacks: ``jt.Callback``s, called in this order.
        state: Continue from this state, with its step and key. Whatever the trainer has changed
            (the optimizer's layout, a term, a mu) starts afresh. ``epochs``, ``max_steps`` and the
            history count from here.
        run_dir: Save here, and continue from the last checkpoint here if there is one.
        checkpoint_every, checkpoint_seconds: Save after so many steps, and after so much time.
        mean_weight: The typical row weight. By default that of the arrays; 1 for a stream.
        keep_on_device: Whether arrays stay on the device. By default they do if they fit.
        progress: Show a bar on a terminal or in a notebook, and a line an epoch elsewhere.

    >>> result = jt.fit(trainer, data, valid=data, key=key, epochs=3, batch_size=16, progress=False)
    >>> result.history["epoch"], result.stop_reason == "epochs"
    ([1, 2, 3], True)
    """
    deadline = time.perf_counter() + _check_seconds("max_seconds", max_seconds)
    key, named_callbacks = as_key(key), events.by_name(callbacks)
    _check_arguments(trainer, train, state, batch_size, max_rows, run_dir, checkpoint_every)
    if balanced and (is_stream(train) or not shuffle):
        raise ValueError("balanced=True samples rows, so it needs arrays and shuffle=True.")
    check_count("epochs", epochs, least=0, most=2**63)
    if max_steps is not None:
        check_count("max_steps", max_steps, least=0)
    if mean_weight is not None:
        check_number("mean_weight", mean_weight, least=1e-30)
    checkpoint_seconds = _check_seconds("checkpoint_seconds", checkpoint_seconds)
    plan = valid if isinstance(valid, Validation) else Validation(valid)
    sets = list(plan.sets)
    columns = setup.columns_of(trainer, sets)
    selection = Selection.of(stop, columns["history"], sets)
    supplies = as_supplies(sources, trainer.objective.sources)
    source_rows = {name: supply.whole() for name, supply in supplies.items()}

    with contextlib.ExitStack() as stack:

        def opened(*arguments: Any, **order: Any) -> Feed:
            feed = open_feed(*arguments, max_rows=max_rows, on_device=keep_on_device, **order)
            return stack.enter_context(contextlib.closing(feed))

        if max_rows is not None:
            stack.enter_context(_rows_of_a_sample())
        interrupt = stack.enter_context(interrupts.deferred(run_dir is not None))
        feed = opened(
            train,
            setup.TRAINING,
            batch_size,
            (state or trainer.model).columns,
            key=key if shuffle else None,
            balanced=balanced,
        )
        checkpoints, position = None, Position()
        if run_dir is not None:
            directory = stack.enter_context(RunDirectory(run_dir).locked())
            facts = setup.facts_of(trainer, key, feed, shuffle, sets, selection)
            facts["balanced"] = bool(balanced)
            checkpoints = Checkpoints(directory, facts, checkpoint_every, checkpoint_seconds)
            position = checkpoints.position
            if state is not None or not checkpoints.resumed:  # else state= would be ignored
                checkpoints.require({"the step of state=": state and int(state.step)})

        state, example = setup.first_state(
            trainer, key, feed, source_rows, position, state, mean_weight
        )
        state = state.replace(columns=feed.columns)
        size = plan.batch_size or (
            len(jax.tree.leaves(example)[0]) if is_stream(train) else batch_size
        )
        feeds = {
            name: opened(data, place_of(name), size, feed.columns)
            for name, data in plan.sets.items()
        }
        fixed_rows = {name: supply.for_evaluation() for name, supply in supplies.items()}
        validator = Validator(plan, feeds, trainer, state, fixed_rows)
        supplies = {name: supply.ready(key, name) for name, supply in supplies.items()}
        training = Training(trainer, state, supplies, example)

        tables: dict[str, list[Row]] = {name: [] for name in columns}
        if checkpoints is not None:
            checkpoints.require(setup.facts_of_data(feed, example))
            state, selection, tables = checkpoints.restore(
                state, selection, trainer.model_at(state)
            )
        # state.step is an int32, so a run ends before it would wrap around.
        most_steps = MAX_COUNT - int(state.step) + position.steps
        return Loop(
            state=state,
            position=position,
            selection=selection,
            tables=tables,
            columns=columns,
            training=training,
            feed=feed,
            validator=validator,
            callbacks=named_callbacks,
            checkpoints=checkpoints,
            progress=stack.enter_context(contextlib.closing(Progress(progress, epochs, max_steps))),
            limits=Limits(
                epochs,
                most_steps if max_steps is None else min(max_steps, most_steps),
                deadline,
                interrupt,
            ),
        ).run()


@contextlib.contextmanager
def _rows_of_a_sample() -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise error.moved(error.row, f"the sample that max_rows took of {error.place}") from None


def _check_seconds(name: str, seconds: float | None) -> float:
    if seconds is None or seconds == math.inf:
        return math.inf
    check_number(name, seconds, least=0)
    return seconds


def _check_arguments(
    trainer: Any,
    train: Any,
    state: Any,
    batch_size: int | None,
    max_rows: int | None,
    run_dir: Any,
    checkpoint_every: int | None,
) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(f"Pass a jt.Trainer first, not a {type(trainer).__name__}.")
    if not isinstance(state, TrainState | None):
        raise TypeError(
            f"state must be a train state such as result.state, not a {type(state).__name__}. To "
            f"continue from a model, use trainer.replace(model=result.model)."
        )
    for name, value in {"max_rows": max_rows, "checkpoint_every": checkpoint_every}.items():
        if value is not None:
            check_count(name, value)
    if is_stream(train) and (batch_size, max_rows) != (None, None):
        raise ValueError(
            f"A {type(train).__name__} is read as a stream, which makes its own batches. Leave out "
            f"batch_size and max_rows (max_steps shortens a trial), or pass arrays as (x, y)."
        )
    if checkpoint_every is not None and run_dir is None:
        raise ValueError("checkpoint_every needs a run_dir to save to.")
