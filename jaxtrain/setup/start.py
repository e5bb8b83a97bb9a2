"""The second phase of a run: check the rows against the terms, and build the first state."""

import functools
from collections.abc import Collection, Iterator
from typing import NamedTuple

import jax

from jaxtrain.core.batch.checks import mean_weight_of
from jaxtrain.core.batch.frames import Columns, require_columns
from jaxtrain.core.batch.rows import Batch, row_count, split_sources, take
from jaxtrain.core.batch.whole import holds_whole
from jaxtrain.core.model import Model
from jaxtrain.core.pytrees import is_traced, named_leaves
from jaxtrain.core.state import TrainState
from jaxtrain.core.step.batch import device_rows, transformed
from jaxtrain.core.step.model_rules import refuse_probabilities
from jaxtrain.core.step.solver import Solver
from jaxtrain.core.step.stages import Stages
from jaxtrain.core.terms.controller import is_held
from jaxtrain.core.terms.objective import Objective, active_terms, teachers_of
from jaxtrain.core.terms.scorers import Scorers
from jaxtrain.data.draws import Draws
from jaxtrain.data.feed import Batches, Feed
from jaxtrain.data.sources import SourceFeed, drawn_sources, source_title
from jaxtrain.setup.broadcasting import refuse_broadcast_columns
from jaxtrain.setup.datasets import Datasets, SetupOptions, continued_model
from jaxtrain.setup.first_state import state_inputs
from jaxtrain.setup.lone_groups import keeps_groups, refuse_lone_groups
from jaxtrain.setup.masks import (
    Monitor,
    mask_means,
    monitored,
    refuse_empty_monitors,
    refuse_empty_terms,
)
from jaxtrain.setup.new_stage import continued_state
from jaxtrain.setup.programs import Programs
from jaxtrain.setup.statistics import Survey
from jaxtrain.setup.term_checks import TermChecks
from jaxtrain.setup.unread import Readers


class Start(NamedTuple):
    """What a run starts from.

    Attributes:
        state: The first state, or the one to restore a checkpoint into.
        checks: The checks for training rows that have not been read yet.
        sources: The sources, in which each sampler has been drawn once.
        is_partial: Whether the statistics stand only for a resumed stream's next batches.
    """

    state: TrainState
    checks: TermChecks
    sources: dict[str, SourceFeed]
    is_partial: bool


def build_state(programs: Programs, data: Datasets, options: SetupOptions) -> Start:
    """Build the first state. Refuse data that the model, the terms or the solver cannot take."""
    feed, previous, preprocess = data.train, options.state, programs.trainer.preprocess
    model = continued_model(programs, previous)
    _require_teachers_columns(programs.trainer.objective, feed.columns)
    survey = Survey(feed, programs.checks(model, train=True).prepare)
    with feed.preview() as (rows, batch_size):
        if preprocess and not model.statistics:
            model = model.replace(statistics=survey.statistics(preprocess))
        is_partial, checks = survey.is_partial, programs.checks(model, train=True)
        checks.rows(rows, feed.title)
    checks = checks.with_training_shapes(rows)
    sources = drawn_sources(data.sources, programs.drawer(model))
    if (weight := options.mean_weight) is None:
        weight = survey.mean_weight(model, previous)
    is_sample = feed.previews_start and feed.reads_whole and not holds_whole(rows)
    if is_sample and _keeps_a_measurement(programs.trainer.objective):
        rows = survey.sample_of_all(rows)
    source_rows = {name: source.checked_rows() for name, source in sources.items()}
    measured = data.example if holds_whole(rows) else rows
    inputs = state_inputs(checks, options.key, measured, source_rows)
    earlier = previous.mask_means if previous else {}
    means = mask_means(checks, _all_rows(feed), None, earlier, survey.is_weighted)
    for name, own in source_rows.items():
        means |= mask_means(checks, [own], name, earlier, "weight" in own)
    inputs = inputs._replace(
        mean_weight=weight, mask_means=means, step=previous.step if previous else 0
    )
    state = continued_state(programs, inputs, batch_size, previous)
    drawn = Draws(feed.draw, sources).first_kept(data.example, previous)
    drawn = programs.placement.replicated(drawn)
    state = state.replace(columns=feed.columns, row_keys=_row_keys(rows), drawn=drawn)
    batch = data.example | {name: inputs.sample[name] for name in sources}
    Readers(programs, checks, state, batch, options.reweight).refuse_unread(feed.title, sources)
    _require_row_keys_of_sources(programs.scorers, state.row_keys, batch)
    _refuse_solver_faults(programs, state, batch)
    for valid in data.valid.values():
        _check_validation(programs, state, valid, batch)
    return Start(state, checks, sources, is_partial)


def check_training_run(
    programs: Programs, data: Datasets, start: Start, monitors: Collection[Monitor]
) -> None:
    """Refuse minibatches for a full-batch solver, groups that never meet, and empty masks.

    ``monitors`` are the columns, or functions of them, that early stopping and callbacks watch.
    """
    feed, state, stages = data.train, start.state, programs.stages
    needs, objective = stages.solver.needs(state.opt_state), stages.loss.objective
    batched = [n for n, source in start.sources.items() if source.batch_size]
    titles = [source_title(name) for name in batched if active_terms(objective, name)]
    if needs.all_rows and (split := [feed.title] if feed.splits_rows() else titles):
        raise ValueError(
            f"{needs.name} fits each batch as closely as it can, so on minibatches of {split[0]} "
            f"the result would be the fit of the last batches, not of all the rows. Pass arrays "
            f"without batch_size or balanced, and use accumulate= to save memory."
        )
    refuse_lone = functools.partial(refuse_lone_groups, programs.scorers, start.checks.model)
    if not stages.prepare or keeps_groups(start.checks, data.example):
        names = active_terms(objective, None) if feed.reads_whole else {}
        refuse_lone(feed.sample_batches(), feed.shuffles, feed.title, names)
        for name, valid in data.valid.items():
            watched = monitored(programs.scorers, name, monitors)
            refuse_lone(valid.sample_batches(), valid.shuffles, valid.title, watched)
    for name, source in start.sources.items():
        rows, size = source.checked_rows(), source.batch_size
        parts = iter([Batches(rows, size or row_count(rows))])
        refuse_lone(parts, bool(size), source_title(name), active_terms(objective, name))
        if not source.sampler:
            refuse_empty_terms(start.checks, [rows], source_title(name), name)
    if not stages.prepare:  # or the masks may be drawn anew in each step
        _refuse_empty_masks(programs, data, start, monitors)


def _require_teachers_columns(objective: Objective, columns: Columns) -> None:
    """A teacher reads ``x`` by position too, unless a function chooses its input."""
    models = [each.model for each in teachers_of(objective).values() if each.fn is None]
    for model in [*models, *(term.frozen for term in objective.terms.values())]:
        for key, names in model.columns if isinstance(model, Model) else ():
            own = dict(columns).get(key, ())
            if key.partition("/")[0] == "x" and len(own) == len(names):  # or it reads another input
                require_columns(key, own, names, "a teacher's training data")


def _keeps_a_measurement(objective: Objective) -> bool:
    """Whether a rule for mu never corrects what it measures at the start."""
    rules = (rule for rule in objective.controllers.values() if rule.constant is None)
    return any(rule.team or is_held(rule) for rule in rules)


def _refuse_empty_masks(
    programs: Programs, data: Datasets, start: Start, monitors: Collection[Monitor]
) -> None:
    def training_rows() -> Iterator[Batch]:
        yield from _all_rows(data.train)
        if programs.stages.augment:  # which may be what fills in the targets
            model = start.checks.model
            rows = device_rows(model, data.example)
            yield transformed("augment", programs.stages.augment, start.state.key, model, rows)

    if data.train.reads_whole and not data.train.draw:
        refuse_empty_terms(start.checks, training_rows(), data.train.title)
        refuse_empty_monitors(start.checks, training_rows(), data.train.title, "train", monitors)
    for name, feed in data.valid.items():
        refuse_empty_monitors(start.checks, _all_rows(feed), feed.title, name, monitors)


def _refuse_solver_faults(programs: Programs, state: TrainState, batch: Batch) -> None:
    """Let the solver test the problem on a batch. Most have no test, and so compile nothing."""
    test = programs.compiled(_solver_faults)
    if type(programs.stages.solver).faults is not Solver.faults and test.eval_shape(state, batch):
        faults = test(state, programs.placement.arguments(batch))
        for message, applies in faults.items():
            if not is_traced(applies) and applies:
                raise ValueError(message)


def _solver_faults(stages: Stages, state: TrainState, batch: Batch) -> dict[str, jax.Array]:
    return stages.solver.faults(stages.step(state, batch))


def _row_keys(rows: Batch) -> tuple[str, ...]:
    """Return the paths of the exposure and of the offset, or of each head's offset."""
    return tuple(named_leaves({key: rows[key] for key in ("exposure", "offset") if key in rows}))


def _root(path: str) -> str:
    return path.partition("/")[0]


def require_row_keys(trained_with: Collection[str], rows: Batch, title: str) -> None:
    """Refuse to score a model without the exposure or the offset that it was trained with."""
    for key in trained_with:
        if key not in rows and not {key, _root(key)} & {*_row_keys(rows)}:
            raise ValueError(
                f"The model is trained with {key!r}, but {title} has none, so the results could "
                f"not be compared with those of training. Give it {key!r} too."
            )


def _require_row_keys_of_sources(
    scorers: Scorers, trained_with: Collection[str], batch: Batch
) -> None:
    """A source on which a built-in metric is computed is like a validation set."""
    for name, metric in scorers.metrics.items():
        if metric.check and (source := metric.view.source):
            task = scorers.task_of(name)
            is_exposed = bool(task and scorers.objective.terms[task].uses_exposure)
            needed = {"offset", *["exposure"] * is_exposed} & {*trained_with}
            require_row_keys(needed, batch[source], source_title(source))


def _check_validation(programs: Programs, state: TrainState, valid: Feed, batch: Batch) -> None:
    checks = programs.checks(programs.stages.model_at(state), train=False)
    checks = checks.with_training_shapes(batch)
    example = checked_example(checks, valid)
    require_row_keys(state.row_keys, example, valid.title)
    for key in _row_keys(example):
        if not any(key in (own, _root(own)) or own == _root(key) for own in state.row_keys):
            raise ValueError(
                f"Only {valid.title} has {key!r}, and not the training data, so their losses could "
                f"not be compared. Give it to both."
            )
    others = {key: rows for key, rows in example.items() if key not in batch}
    sources = {name: batch[name] for name in programs.scorers.sources}
    readers = Readers(programs, checks, state, example | sources)
    readers.refuse_unread_keys(valid.title, others)
    if "weight" in others:
        readers.refuse_unread_weights(valid.title)
    if _columns(example) != _columns(split_sources(batch, sources)[0]):
        programs.compiled(_refuse_evaluated_broadcasts).eval_shape(state, example | sources)
    if checks.model.rules.may_give_probabilities:
        programs.compiled(_refuse_evaluated_probabilities).eval_shape(state, batch)


def _columns(rows: Batch) -> set[str]:
    return {path for path, array in named_leaves(rows).items() if array.shape[1:] == (1,)}


def _refuse_evaluated_broadcasts(stages: Stages, state: TrainState, batch: Batch) -> None:
    batch = stages.prepared(batch, state.key)
    refuse_broadcast_columns(stages.loss, stages.model_at(state), state, batch, train=False)


def _refuse_evaluated_probabilities(stages: Stages, state: TrainState, batch: Batch) -> None:
    """A model may add its last activation only outside training."""
    model, batch = stages.model_at(state), stages.prepared(batch, state.key)
    refuse_probabilities(stages.loss.forward(model, state, batch, state.key, train=False))


def checked_example(checks: TermChecks, feed: Feed) -> Batch:
    """Check a data set on which a model will be measured, and return its first batch."""
    with feed.preview() as (rows, batch_size):
        seen = checks.rows(rows, feed.title)
    if feed.rows:  # a stream's first batches may well have no weight
        mean_weight_of(seen, feed.title)
    return take(rows, slice(batch_size))


def _all_rows(feed: Feed) -> Iterator[Batch]:
    """Read the feed only as far as the caller iterates."""
    for rows, _ in feed.read_once():
        yield rows
