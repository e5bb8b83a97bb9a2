"""Measure a model on a data set: as a whole, or row by row."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.batch.convert import as_mapping
from jaxtrain.core.batch.frames import check_pandas_alignment
from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.immutable import cached
from jaxtrain.core.jaxprs import needed_leaves
from jaxtrain.core.model import Model
from jaxtrain.core.pytrees import PyTree
from jaxtrain.core.state import TermState, TrainState, live_model
from jaxtrain.core.step.contexts import Contexts
from jaxtrain.core.step.stages import Stages, with_objective
from jaxtrain.core.terms.context import Context
from jaxtrain.core.terms.objective import Objective, with_parts
from jaxtrain.core.terms.scorers import Scorers
from jaxtrain.core.terms.term import Term, call_scorer, row_arrays
from jaxtrain.core.terms.view import View
from jaxtrain.data.feed import FeedRequest
from jaxtrain.data.feeds import is_arrays, open_feed
from jaxtrain.data.sources import drawn_sources, evaluation_rows, open_sources
from jaxtrain.data.stream import as_pair, is_stream
from jaxtrain.devices.placement import Devices
from jaxtrain.driver.evaluation.evaluator import Evaluator
from jaxtrain.driver.evaluation.predict import Pipeline, placed
from jaxtrain.driver.evaluation.rows import RowsFn, row_values
from jaxtrain.losses import labels
from jaxtrain.setup.datasets import evaluation_order_key
from jaxtrain.setup.first_state import state_inputs
from jaxtrain.setup.programs import Programs
from jaxtrain.setup.start import checked_example, require_row_keys
from jaxtrain.setup.unread import Readers, telling_word
from jaxtrain.trainer import Trainer, as_trainer

Trained: TypeAlias = Model | Pipeline | TrainState


def evaluate(
    trainer: Trainer,
    model: Trained,
    data: Any,
    batch_size: int | None = None,
    *,
    sources: Mapping[str, Any] | None = None,
    devices: Devices = None,
) -> dict[str, float]:
    """Return a dict of the task, the other terms and the metrics of a model on a data set.

    The terms are not multiplied by their weights, and the result is the same on every call.

    Args:
        trainer: The trainer whose terms and metrics are computed.
        model: The model to evaluate, such as ``result.model``, or a ``jt.TrainState``. Only a
            state holds a term's memory and parameters and an averaged teacher, so with a trained
            model the result leaves out whatever depends on those.
        data: A dict of arrays, a tuple ``(x, y)``, an iterable of such batches, or a
            ``jt.Sampler``, which is drawn once with a fixed key.
        batch_size: The number of rows to evaluate at once, or None for all of them. A term that
            returns a value for each row gives its weighted mean over all rows, whatever the batch
            size. A scalar term is averaged over the batches, so it can depend on their size.
        sources: The extra data sets that terms and metrics need, as in ``jt.fit``. A sampler among
            them is also drawn once with a fixed key.
        devices: The devices among which each batch is divided, as in ``jt.fit``.

    >>> sorted(jt.evaluate(trainer, model, data, batch_size=32))
    ['accuracy', 'l2', 'task']
    """
    with _opened(trainer, model, data, batch_size, sources, devices) as (evaluator, fixed):
        trained = model
        model, state = fixed
        feed, batch = evaluator.feed, evaluator.example | evaluator.sources
        require_row_keys(model.row_keys, batch, feed.title)
        readers = Readers(evaluator.programs, evaluator.checks, state, batch)
        readers.refuse_unread(feed.title, evaluator.source_feeds)
        unknown = tuple(f"{name}/" for name in _needing_a_state(trainer, trained, evaluator, state))
        values = evaluator.measure(model, state)
        return {name: each for name, each in values.items() if not f"{name}/".startswith(unknown)}


def expected(
    trainer: Trainer,
    model: Trained,
    data: Any,
    batch_size: int | None = 1024,
    *,
    devices: Devices = None,
) -> np.ndarray:
    """Return the predicted mean of ``y`` for each row, such as a count or class probabilities.

    The result is a NumPy array. Its shape is ``[rows]`` for a model with one output, and otherwise
    that of the model's output.

    Args:
        trainer: The trainer whose task defines how an output is converted to a mean.
        model: A trained model, such as ``result.model``, or a ``jt.TrainState``.
        data: A dict that holds ``x``, and ``offset`` if the training data had one, or an iterable
            of such batches. It needs no ``y``. Without ``exposure``, each row has one unit.
        batch_size: The number of rows to compute at once, or None for all of them.
        devices: The devices among which each batch is divided, as in ``jt.fit``.

    >>> jt.expected(trainer, model, {"x": data["x"]}).sum(1)[:2].round(3).tolist()
    [1.0, 1.0]
    """
    if is_arrays(data) and not isinstance(data, Mapping | tuple):
        raise TypeError(
            "expected takes a data set instead of a bare array, such as {'x': x, 'exposure': "
            "years}."
        )
    means = _by_row(trainer, model, data, batch_size, devices, _expected)
    return means[:, 0] if means.shape[1:] == (1,) else means


def row_losses(
    trainer: Trainer,
    model: Trained,
    data: Any,
    batch_size: int | None = 1024,
    *,
    devices: Devices = None,
) -> np.ndarray:
    """Return the task's loss on each row, as a NumPy array of shape ``[rows]``.

    The losses are not multiplied by the row weights. Use them to find anomalies or wrong labels.

    Args:
        trainer: The trainer whose task is computed.
        model: A trained model, such as ``result.model``, or a ``jt.TrainState``.
        data: A dict of arrays, a tuple ``(x, y)``, or an iterable of such batches.
        batch_size: The number of rows to compute at once, or None for all of them.
        devices: The devices among which each batch is divided, as in ``jt.fit``.

    >>> jt.row_losses(trainer, model, data).shape
    (64,)
    """
    return _by_row(trainer, model, data, batch_size, devices, _losses)


def _expected(stages: Stages, state: TrainState, contexts: Contexts) -> PyTree:
    return row_arrays("task", Context.expected, contexts.own)


def _reads_what_the_mean_does(ctx: Context) -> jax.Array:
    ctx.features.get(ctx.model_call.model.rules.mask or "")  # padding gets a mean too
    return jnp.sum(ctx.expected())


def _losses(stages: Stages, state: TrainState, contexts: Contexts) -> PyTree:
    return row_arrays("task", Context.task, contexts.own)


def _by_row(
    trainer: Trainer, model: Trained, data: Any, size: int | None, devices: Devices, fn: RowsFn
) -> np.ndarray:
    def with_task_alone(trainer: Trainer) -> Trainer:
        task = trainer.objective.terms["task"]
        if fn is _expected:
            task = Term(
                _reads_what_the_mean_does,
                check=labels.check_exposure,
                frozen=task.frozen,
                expected=task.expected,
                missing_targets=True,
                view=View(task.view.heads),
            )
        lets = {
            name: let._replace(is_optional=True)  # one that the task does not use may read more
            for name, let in trainer.objective.lets.items()
            if let.source is None
        }
        return with_objective(trainer, with_parts(Objective(task), lets=lets))

    alone = cached(as_trainer(trainer), fn, with_task_alone)
    with _opened(alone, model, data, size, None, devices) as (evaluator, fixed):
        feed, programs = evaluator.feed, evaluator.programs
        heads = programs.scorers["task"].view.heads
        own = {f"offset/{key}" for head in heads for key in head.offset_keys}
        rows, needed = evaluator.example, {"exposure", "offset", *own} & {*fixed[0].row_keys}
        if fn is _expected and "exposure" not in map(telling_word, rows):
            needed.discard("exposure")  # it is one unit, unless the key is misspelt
        require_row_keys(sorted(needed), rows, feed.title)
        if _needing_a_state(trainer, model, evaluator, fixed[1]):
            raise ValueError(
                "The task depends on a memory, parameters or an averaged teacher that a model does "
                "not hold. Pass result.state in place of the model."
            )
        blocks = feed.in_order().blocks(check=evaluator.checks.rows)
        return row_values(programs, fn, *fixed, blocks)[feed.own_rows]


@contextlib.contextmanager
def _opened(
    trainer: Trainer,
    trained: Trained,
    data: Any,
    batch_size: int | None,
    sources: Mapping[str, Any] | None,
    devices: Devices,
) -> Iterator[tuple[Evaluator, tuple[Model, TrainState]]]:
    trainer = as_trainer(trainer)
    if isinstance(trained, Pipeline):
        data, trained = _encoded(trained, data), trained.network
    state = trained if isinstance(trained, TrainState) else None
    beside = state or Scorers(trainer.objective, trainer.metrics).frozen
    with placed(trainer.model_at(state) if state else trained, devices, beside) as (model, runtime):
        if trainer.preprocess and model.preprocess_fn is None:
            raise ValueError(
                "The trainer has preprocess=, but this model does not carry it yet. Pass "
                "result.model, or trainer.model_at(trainer.init(key, train))."
            )
        programs, key = Programs.of(trainer, runtime.placement), jax.random.key(0)
        checks, scorers = programs.checks(model, train=False), programs.scorers
        opened = open_sources(sources, scorers.sources, runtime, model.columns)
        drawn, nan_keys = drawn_sources(opened, programs.drawer(model)), scorers.keys_allowing_nan()
        request = FeedRequest(
            "the data", runtime, model.columns, nan_keys, batch_size, evaluation_order_key(scorers)
        )
        with open_feed(data, request) as feed:
            example = checked_example(checks, feed)
            inputs = state_inputs(checks, key, example, evaluation_rows(drawn, scorers))
            state = runtime.placement.state(state) or programs.first_state(inputs, train=False)
            frozen = {
                name: TermState(frozen=a)
                for name, a in inputs.frozen.items()
                if name not in state.terms
            }
            state = state.replace(terms=state.terms | programs.placed(frozen))
            yield Evaluator(programs, checks, feed, drawn), (model, state)


def _needing_a_state(
    trainer: Trainer, trained: Trained, evaluator: Evaluator, state: TrainState
) -> Collection[str]:
    """Name the terms and metrics that would read a new state of the terms, and not the trained."""
    learnt = [(own.memory, own.params) for own in state.terms.values()]
    if isinstance(trained, TrainState) or trained is trainer.model or not jax.tree.leaves(learnt):
        return ()
    batch = evaluator.example | evaluator.sources
    return evaluator.programs.compiled(_readers_of_term_states).eval_shape(state, batch)


def _readers_of_term_states(stages: Stages, state: TrainState, data: Batch) -> dict[str, None]:
    loss, batch = stages.loss, stages.prepared(data, state.key)

    def value(name: str, terms: dict[str, TermState]) -> PyTree:
        terms = {n: own._replace(frozen=state.terms[n].frozen) for n, own in terms.items()}
        model, changed = live_model(loss.model, state), state.replace(terms=terms)
        ctx = loss.forward(model, changed, batch, state.key, train=False).of(name)
        return call_scorer(name, loss.scorers[name].value, ctx)

    names = loss.scorers.all
    return {n: None for n in names if needed_leaves(functools.partial(value, n), state.terms)}


def _encoded(pipeline: Pipeline, data: Any) -> Any:
    if is_stream(data):
        return (_encoded(pipeline, as_pair(batch)) for batch in data)
    data = as_mapping(data)
    check_pandas_alignment(data)
    return data | {"x": pipeline.encode(data["x"])}
