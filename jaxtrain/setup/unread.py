"""Refuse a weight, a mask, an exposure or an offset that nothing would read.

The step is traced without the key, on dicts that note what is looked up. The key is needed if
anything asks for it, or fails without it.
"""

import dataclasses
import re
from collections.abc import Iterable

import jax.numpy as jnp

from jaxtrain.core.batch.rows import Batch, row_count, split_sources
from jaxtrain.core.batch.whole import unpacked
from jaxtrain.core.model import preprocess_batch
from jaxtrain.core.state import TrainState, live_model
from jaxtrain.core.step.batch import device_batch
from jaxtrain.core.step.contexts import Contexts
from jaxtrain.core.step.lookups import Lookups
from jaxtrain.core.step.stages import Stages
from jaxtrain.core.terms.shared import Teacher
from jaxtrain.data.sources import source_place
from jaxtrain.reweighting import FactorsFn, Reweighting
from jaxtrain.setup.programs import Programs
from jaxtrain.setup.term_checks import TermChecks

_TELLING_NAME = re.compile(r"(weight|mask|exposure|offset)s?(?![a-z])")
_REPAIRS = {
    "weight": "Rename it to 'weight' if it holds one weight for each row.",
    "mask": "To leave rows or positions out, wrap the term, as in jt.masked(term, {key!r}).",
    "exposure": "Under the name 'exposure', a loss such as jt.losses.poisson() reads it. To use "
    "it as a row weight instead, name it 'weight'.",
    "offset": "Under the name 'offset', the built-in losses add it to the output. In a loss of "
    "your own, add it yourself.",
}


def refuse_unread(
    programs: Programs,
    checks: TermChecks,
    state: TrainState,
    batch: Batch,
    place: str,
    reweight: Reweighting | None = None,
) -> None:
    """``batch`` holds the rows of the data set ``place``, and those of each source."""
    rule = reweight.fn if reweight else None
    refuse_unread_keys(
        programs, checks, state, batch, place, batch.keys() - programs.scorers.sources, rule=rule
    )
    for name in programs.scorers.sources:
        refuse_unread_keys(programs, checks, state, batch, source_place(name), batch[name], name)
    if "weight" not in batch and not reweight:
        return
    try:
        ignores = programs.compiled(_ignores_weights).eval_shape(
            state, _without(batch, "weight", None)
        )
    except Exception:  # it needs the weights, or has a fault that the step will report
        return
    if ignores:
        raise ValueError(
            "The task returns one number for the whole batch and does not read the row weights, "
            "so they would have no effect on it. Return one value for each row, so that the "
            "objective takes the weighted mean, or take it yourself with ctx.reduce(values)."
        )


def refuse_unread_keys(
    programs: Programs,
    checks: TermChecks,
    state: TrainState,
    batch: Batch,
    place: str,
    keys: Iterable[str],
    source: str | None = None,
    rule: FactorsFn | None = None,
) -> None:
    for key in sorted(keys, key=str):
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(key)).lower()
        if key == "weight" or words.startswith("_") or not (kind := _TELLING_NAME.search(words)):
            continue
        if not is_looked_up(programs, checks, state, batch, key, source, rule):
            raise ValueError(
                f"In {place}, no model, term or metric reads {key!r}, so it would have no effect. "
                f"{_REPAIRS[kind[1]].format(key=key)} If it is meant for something else, leave it "
                f"out or begin its name with '_'."
            )


def is_looked_up(
    programs: Programs,
    checks: TermChecks,
    state: TrainState,
    batch: Batch,
    key: str,
    source: str | None,
    rule: FactorsFn | None,
) -> bool:
    """Whether anything asks for ``key``, within the step or outside it."""
    seen, preprocess = set[str | None](), programs.trainer.preprocess
    batch = _without(batch, key, source)
    try:
        if programs.compiled(_looks_up, key=key, source=source, rule=rule).eval_shape(state, batch):
            return True
        rows = batch[source] if source else split_sources(batch, programs.scorers.sources)[0]
        dataclasses.replace(checks, show=lambda rows: Lookups(rows, seen)).rows(rows, "", source)
        if preprocess and not source:
            preprocess.init(Lookups(checks.prepared(rows), seen))
    except Exception:  # it needs the key, or has a fault that the step will report
        return True
    return key in seen


def _looks_up(
    stages: Stages,
    state: TrainState,
    data: Batch,
    key: str,
    source: str | None,
    rule: FactorsFn | None,
) -> list[None]:
    """Return a list that is empty unless the key is asked for, since only shapes come back."""
    loss, model, seen = stages.loss, live_model(stages.loss.model, state), set[str | None]()
    batch = device_batch(model, loss.scorers.sources, data)
    rows: Batch = batch[source] if source else split_sources(batch, loss.scorers.sources)[0]
    rows = Lookups(unpacked(rows), seen)
    for function in () if source else filter(None, (stages.augment, stages.prepare)):
        rows = Lookups(function(state.key, rows), seen)
    preprocess_batch(model, rows)
    for train in (True, False):
        shown = stages.batch(state, data)[0] if train else stages.prepared(data, state.key)
        contexts = _noting(loss.forward(model, state, shown, state.key, train=train), source, seen)
        for let in loss.objective.lets.values():
            if let.source == source and not isinstance(let.fn, Teacher):
                let.fn(contexts.passes[source].replace(scope=contexts.own.scope))
        for name, scorer in loss.scorers.all.items():
            for field in ("value", "update", "veto", "init", "init_params"):
                if reader := getattr(scorer, field, None):
                    reader(contexts.of(name))
    if rule:
        rule(contexts.own, jnp.ones(row_count(batch)))
    return [None] * bool(seen & {key, None})


def _ignores_weights(stages: Stages, state: TrainState, data: Batch) -> list[None]:
    """Beside other terms or metrics, a task that reads no data is not what the weights are for."""
    loss, (batch, key), seen = stages.loss, stages.batch(state, data), set[str | None]()
    ctx = loss.forward(live_model(loss.model, state), state, batch, key, train=True).of("task")
    value = loss.objective.terms["task"].value(ctx.replace(batch=Lookups(ctx.batch, seen)))
    is_scored = bool(seen & {"x", "y"}) or len(loss.scorers.all) == 1
    return [None] * (jnp.ndim(value) == 0 and is_scored and not seen & {"weight", None})


def _noting(contexts: Contexts, source: str | None, seen: set[str | None]) -> Contexts:
    ctx = contexts.passes[source]
    passes = {**contexts.passes, source: ctx.replace(batch=Lookups(ctx.batch, seen))}
    return dataclasses.replace(contexts, passes=passes)


def _without(batch: Batch, key: str, source: str | None) -> Batch:
    if source:
        return batch | {source: _without(batch[source], key, None)}
    return {name: rows for name, rows in batch.items() if name != key}
