"""Measure a model on one data set, as often as needed."""

import contextlib
import functools
import operator
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.batch.checks import check_some_weight
from jaxtrain.core.batch.rows import Batch, is_whole, take
from jaxtrain.core.model import Model
from jaxtrain.core.pytrees import PyTree
from jaxtrain.core.state import TrainState
from jaxtrain.core.step.contexts import Contexts
from jaxtrain.core.step.reduce import is_empty
from jaxtrain.core.step.stages import Stages
from jaxtrain.core.terms.context import over_entries
from jaxtrain.core.terms.term import Metric, row_arrays
from jaxtrain.core.terms.view import joint_mask
from jaxtrain.data.feed import Feed
from jaxtrain.data.sources import SourceFeed, evaluation_rows, redrawn_rows
from jaxtrain.driver.evaluation.rows import joined, row_values
from jaxtrain.driver.stepping.logs import Layout, add_rows, as_columns
from jaxtrain.driver.stepping.stepper import MAX_RUN, Stepper
from jaxtrain.setup.programs import Programs
from jaxtrain.setup.term_checks import TermChecks


class Evaluator:
    def __init__(
        self, programs: Programs, checks: TermChecks, feed: Feed, sources: dict[str, SourceFeed]
    ) -> None:
        self.programs, self.feed, self.checks = programs, feed, checks
        self.sources = programs.placement.whole(evaluation_rows(sources, programs.scorers))
        self._source_feeds = sources
        self._stepper: Stepper | None = None
        with feed.preview() as (rows, batch_size):
            self.example = take(rows, slice(batch_size))

    def prepare(self, model: Model, state: TrainState) -> Stepper:
        """Trace the step, which is when a term of the wrong shape is found."""
        if self._stepper is None:
            fixed = (model, state, self.sources)
            self._stepper = Stepper(self.programs, _own_terms, None, fixed, self.example)
        return self._stepper

    def measure(self, model: Model, state: TrainState) -> dict[str, float]:
        programs, total, kept = self.programs, None, []
        drawn = redrawn_rows(self._source_feeds, programs.drawer(model))
        fixed = model, state, self.sources | programs.placement.whole(drawn)
        stepper, scorers = self.prepare(model, state), programs.scorers
        with contextlib.closing(self.feed.blocks(check=self.checks.rows)) as blocks:
            for block in blocks:
                self.feed.runtime.hosts.exchange()
                for first in range(block.start, block.stop, MAX_RUN):
                    count = min(MAX_RUN, block.stop - first)
                    total = add_rows(total, stepper.run(None, fixed, block, first, count).rows)
                if scorers.pass_metrics:
                    kept.append(row_values(programs, pass_values, model, state, [block]))
        check_some_weight(stepper.layout.weight(total), self.feed.place)
        values = stepper.layout.summary(total)
        if kept:
            values |= over_pass(scorers.pass_metrics, joined(kept))
        if self.sources:
            example = programs.placement.arguments(self.example)
            values |= jax.device_get(programs.compiled(_on_sources)(fixed, example))
        return {k: v for name in scorers.all for k, v in as_columns(name, values[name]).items()}


def measured_columns(
    programs: Programs, layout: Layout, state: TrainState, feeds: Sequence[Feed]
) -> list[str]:
    """The columns of the terms and metrics. Only a trial shows what ``over_pass`` gives."""
    scorers, found = programs.scorers, layout.summary(None)
    arrays = [feed.in_order() for feed in feeds if feed.rows]
    if scorers.pass_metrics and arrays:
        model = programs.stages.model_at(state)
        values = row_values(programs, pass_values, model, state, arrays[0].blocks())
        for name, metric in scorers.pass_metrics.items():
            with contextlib.suppress(Exception):  # it need not suit an untrained model
                found |= over_pass({name: metric}, values)
    return [column for name in scorers.all for column in as_columns(name, found.get(name, 0))]


def pass_values(stages: Stages, state: TrainState, contexts: Contexts) -> PyTree:
    """What the metrics with ``over_pass`` need of a batch: values and their weights."""
    found = {}
    for name, metric in stages.loss.scorers.pass_metrics.items():
        ctx = contexts.of(name)
        values = row_arrays(name, metric.value, ctx)
        mask = over_entries(ctx, values).mask
        found[name] = values, mask if is_whole(ctx.batch) else joint_mask(contexts.own.weight, mask)
    return found


def over_pass(metrics: Mapping[str, Metric], found: PyTree) -> dict[str, PyTree]:
    """Under a mask, each position that is kept comes as a row."""
    results = {}
    for name, metric in metrics.items():
        values, weight = jax.tree.map(lambda array: array.astype(np.float64), found[name])
        if metric.view.is_masked:
            values, weight = jax.tree.map(operator.itemgetter(weight > 0), (values, weight))
        results[name] = (
            metric.over_pass(values, weight) if metric.over_pass and weight.size else np.nan
        )
    return results


def _own_terms(stages: Stages, carry: None, fixed: PyTree, batch: Batch) -> tuple[None, PyTree]:
    """Those on sources are left out, and so compiled away: they are measured once a pass."""
    (model, state, sources), own = fixed, stages.loss.scorers.on(None)
    info = stages.evaluate(model, state, batch | sources)
    sums = {n: s if n in own else jax.tree.map(jnp.ones_like, s) for n, s in info.sums.items()}
    return None, {"sums": sums, "weight": info.weight}


def _on_sources(stages: Stages, fixed: PyTree, batch: Batch) -> dict[str, PyTree]:
    (model, state, sources), scorers = fixed, stages.loss.scorers
    info = stages.evaluate(model, state, batch | sources)
    found = info.terms | info.metrics
    return {
        name: jax.tree.map(
            functools.partial(jnp.where, is_empty(info.sums[name]), jnp.nan), found[name]
        )
        for name in found
        if scorers[name].view.source
    }
