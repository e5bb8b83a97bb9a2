"""Refuse a weight, a mask, an exposure or an offset that nothing would read.

The step is traced without the key, on dicts that note what is looked up. The key is needed if
anything asks for it, or fails without it. Where a lookup cannot be seen or is not enough, as inside
the model, what counts is whether any result depends on the array.
"""

import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.batch.rows import Batch, row_count, split_sources, take
from jaxtrain.core.batch.whole import unpacked
from jaxtrain.core.jaxprs import needed_leaves
from jaxtrain.core.model import preprocess_batch
from jaxtrain.core.pytrees import PyTree
from jaxtrain.core.state import TrainState, live_model
from jaxtrain.core.step.batch import device_batch
from jaxtrain.core.step.contexts import Contexts
from jaxtrain.core.step.lookups import Lookups
from jaxtrain.core.step.stages import Stages
from jaxtrain.core.terms.term import Scorer
from jaxtrain.data.sources import SourceFeed, source_title
from jaxtrain.reweighting import FactorsFn, Reweighting
from jaxtrain.setup.programs import Programs
from jaxtrain.setup.term_checks import TermChecks, preprocessed

_TELLING_NAME = re.compile(r"(weight|mask|exposure|offset)s?(?![a-z])")
_BY_ROW = {"weight", "exposure", "offset"}  # which terms read only if they are there
_REPAIRS = {
    "weight": "Rename it to 'weight' if it holds one weight for each row.",
    "mask": "To leave rows or positions out, wrap the term, as in jt.masked(term, {key!r}).",
    "exposure": "Under the name 'exposure', a loss such as jt.losses.poisson() reads it. To use "
    "it as a row weight instead, name it 'weight'.",
    "offset": "Under the name 'offset', the built-in losses add it to the output. In a loss of "
    "your own, add it yourself.",
}
_ENTRY_REPAIRS = {
    "x": "Pass it on to the layers that need it.",
    "offset": "Give it the name of the head to whose output it is added.",
}


class Readers(NamedTuple):
    """Tells which parts of ``batch``, which holds its sources, the model and the terms read."""

    programs: Programs
    checks: TermChecks
    state: TrainState
    batch: Batch
    reweight: Reweighting | None = None

    def refuse_unread(self, title: str, sources: Mapping[str, SourceFeed]) -> None:
        batch = self.batch
        keys = batch.keys() - sources
        if self.checks.prepare:
            made = self.programs.compiled(Stages.prepared).eval_shape(batch, self.state.key)
            keys |= made.keys() - sources
        if isinstance(batch.get("x"), dict):  # among inputs, a weight or an offset may be a feature
            keys |= {f"x/{key}" for key in batch["x"] if telling_word(key) == "mask"}
        if self.checks.train and isinstance(batch.get("offset"), dict):
            keys |= {f"offset/{key}" for key in batch["offset"] if not str(key).startswith("_")}
        self.refuse_unread_keys(title, keys)
        for name, source in sources.items():
            self.refuse_unread_keys(source_title(name), batch[name].keys() - source.read(), name)
        self.refuse_unread_weights(title)

    def refuse_unread_weights(self, title: str) -> None:
        """Refuse row weights that are lost on the way to the terms, or that a term passes over."""
        programs, checks, state, batch, reweight = self
        own, sources = split_sources(batch, programs.scorers.sources)
        judged = programs.scorers.all
        if reweight and "weight" not in own:  # these weights are meant for the loss alone
            batch = batch | {"weight": np.ones(row_count(own), np.float32)}
            judged = dict(programs.scorers.objective.terms)
        if not (
            checks.prepare
            or (checks.model.preprocess_fn and own.keys() & _BY_ROW)
            or any("weight" in rows for rows in (batch, *sources.values()))
            or "weight" in preprocessed(checks.model, checks.prepared(take(own, slice(2))))
        ):
            return
        try:
            faults = programs.compiled(_weight_faults, train=checks.train).eval_shape(state, batch)
        except Exception:  # a fault that the step will report
            return
        for key in faults.lost.keys() - {"weight"}:
            raise ValueError(
                f"In {title}, {key!r} would have no effect, because prepare or preprocess drops "
                f"it. Return it too, as {{**batch, 'x': x}} does."
            )
        if faults.lost:
            raise ValueError(
                f"The row weights of {title}{' and of reweight=' * bool(reweight)} would have no "
                f"effect, because preprocess, augment or prepare drops or replaces them. Return "
                f"them too, as {{**batch, 'x': x}} does, and multiply a new weight by "
                f"batch.get('weight', 1)."
            )
        for name in (name for name in judged if name in faults.ignored_by):
            source = judged[name].view.source
            hint = " If it is not meant to be weighted, declare it: jt.Term(fn, couples_rows=True)."
            raise ValueError(
                f"{name!r} returns one number for the whole batch and does not read the row "
                f"weights of {source_title(source) if source else title}, so they would have no "
                f"effect on it. Return one value for each row, so that jaxtrain takes the weighted "
                f"mean, or take it yourself with ctx.reduce(values).{hint * (name != 'task')}"
            )

    def refuse_unread_keys(
        self, title: str, keys: Iterable[str], source: str | None = None
    ) -> None:
        for key in sorted(keys, key=str):
            if key == "weight" or not (kind := telling_word(key)) or self.is_looked_up(key, source):
                continue
            repair = _REPAIRS[kind].format(key=key)
            holder, _, entry = key.partition("/")
            if entry and holder in _ENTRY_REPAIRS:
                if any(f"{path}/".startswith(f"{key}/") for path in self.read_paths()):
                    continue
                repair = _ENTRY_REPAIRS[holder]
            raise ValueError(
                f"In {title}, no model, term or metric reads {key!r}, so it would have no effect. "
                f"{repair} If it is meant for something else, leave it out or begin its name with "
                f"'_'."
            )

    def read_paths(self) -> list[str]:
        """The paths of the arrays of a batch on which some term or metric depends."""
        results = functools.partial(self.programs.compiled(_results), self.state)
        return needed_leaves(results, self.batch)

    def is_looked_up(self, key: str, source: str | None = None) -> bool:
        """Whether anything asks for ``key``, within the step or outside it."""
        programs, checks, state, batch, reweight = self
        rule = reweight.fn if reweight and not source else None
        seen, preprocess = set[str | None](), programs.trainer.preprocess
        batch = _without(batch, key, source)
        try:
            looks_up = programs.compiled(_looks_up, key=key, source=source, rule=rule)
            if looks_up.eval_shape(state, batch):
                return True
            rows = batch[source] if source else split_sources(batch, programs.scorers.sources)[0]
            noting = dataclasses.replace(checks, show=lambda rows: Lookups(rows, seen))
            noting.rows(rows, "", source)
            if preprocess and not source:
                preprocess.init(Lookups(checks.prepared(rows), seen))
        except Exception:  # it needs the key, or has a fault that the step will report
            return True
        return key in seen


def telling_word(key: Any) -> str | None:
    """Which of the words weight, mask, exposure and offset the name of a key has, if any."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(key)).lower()
    match = _TELLING_NAME.search(words)
    return match[1] if match and not words.startswith("_") else None


def _results(stages: Stages, state: TrainState, data: Batch) -> PyTree:
    loss, results = stages.loss, list[PyTree]()
    for train in (True, False):
        contexts = _contexts(stages, state, data, train)
        results.append(loss.reduce(contexts, dict.fromkeys(loss.objective.terms, 1.0)))
        for name, scorer in loss.scorers.all.items():
            functions = [getattr(scorer, field, None) for field in ("value", "init", "init_params")]
            results += [function(contexts.of(name)) for function in functions if function]
    return results


def _shown(stages: Stages, state: TrainState, data: Batch, train: bool) -> Batch:
    return stages.batch(state, data)[0] if train else stages.prepared(data, state.key)


def _contexts(stages: Stages, state: TrainState, data: Batch, train: bool) -> Contexts:
    model, batch = live_model(stages.loss.model, state), _shown(stages, state, data, train)
    return stages.loss.forward(model, state, batch, state.key, train=train)


def _looks_up(
    stages: Stages,
    state: TrainState,
    data: Batch,
    key: str,
    source: str | None,
    rule: FactorsFn | None,
) -> list[None]:
    """Return a list that is empty unless the key is asked for, since only shapes come back."""
    loss = stages.loss
    model = live_model(stages.loss.model, state)
    seen = set[str | None]()
    batch = device_batch(model, loss.scorers.sources, data)
    rows: Batch = batch[source] if source else split_sources(batch, loss.scorers.sources)[0]
    rows = Lookups(unpacked(rows), seen)
    for function in () if source else filter(None, (stages.augment, stages.prepare)):
        rows = Lookups(function(state.key, rows), seen)
    preprocess_batch(model, rows)
    for train in (True, False):
        contexts = _noting(_contexts(stages, state, data, train), source, seen)
        contexts.with_lets_anew(contexts.passes[source])
        for name, scorer in loss.scorers.all.items():
            for field in ("value", "update", "veto", "init", "init_params"):
                if reader := getattr(scorer, field, None):
                    reader(contexts.of(name))
    if rule:
        rule(contexts.own, jnp.ones(row_count(batch)))
    return [None] * bool(seen & {key, None})


class _WeightFaults(NamedTuple):
    """It holds no arrays, since only the structure of a traced result comes back."""

    lost: dict[str, None]
    ignored_by: dict[str, None]


def _weight_faults(stages: Stages, state: TrainState, data: Batch, train: bool) -> _WeightFaults:
    scorers, contexts = stages.loss.scorers, _contexts(stages, state, data, train)

    def transformed(data: Batch) -> Batch:
        rows = split_sources(_shown(stages, state, data, train), scorers.sources)[0]
        return preprocess_batch(live_model(stages.loss.model, state), rows)

    def ignores(name: str, scorer: Scorer) -> bool:
        ctx = contexts.of(name)
        if "weight" not in ctx.batch or (scorer.couples_rows and name != "task"):
            return False
        if getattr(jax.eval_shape(lambda: scorer.value(ctx)), "ndim", None) != 0:
            return False
        own = contexts.passes[scorer.view.source]

        def value(batches: PyTree) -> jax.Array:  # with the lets, which may read them for it
            shared = contexts.with_lets_anew(own.replace(batch=batches[0]))
            features = ctx.features if scorer.view.across else shared.features
            return scorer.value(ctx.replace(batch=batches[1], features=features))

        read = {path.split("/")[1] for path in needed_leaves(value, (own.batch, ctx.batch))}
        # A penalty of the parameters or the features is not what the weights are for, unless it
        # is all that there is.
        targets = read & {"y"} if name in scorers.metrics else read - {"x", "group"}
        is_scored = bool(targets) or (name == "task" and ("x" in read or len(scorers.all) == 1))
        return is_scored and "weight" not in read

    lost = data.keys() & _BY_ROW - {p.partition("/")[0] for p in needed_leaves(transformed, data)}
    ignored_by = [name for name, scorer in scorers.all.items() if ignores(name, scorer)]
    return _WeightFaults(dict.fromkeys(lost), dict.fromkeys(ignored_by))


def _noting(contexts: Contexts, source: str | None, seen: set[str | None]) -> Contexts:
    ctx = contexts.passes[source]
    passes = {**contexts.passes, source: ctx.replace(batch=Lookups(ctx.batch, seen))}
    return dataclasses.replace(contexts, passes=passes)


def _without(batch: Batch, key: str, source: str | None) -> Batch:
    if source:
        return batch | {source: _without(batch[source], key, None)}
    if key not in batch and key.startswith("x/"):
        return batch | {"x": _without(batch["x"], key.removeprefix("x/"), None)}
    return {name: rows for name, rows in batch.items() if name != key}
