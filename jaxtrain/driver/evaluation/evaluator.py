"""Measure a model on one data set, as often as needed."""

import contextlib
import dataclasses
import functools
import operator
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.batch.checks import check_some_weight
from jaxtrain.core.batch.rows import Batch, is_whole, joined, take
from jaxtrain.core.keys import evaluation_key
from jaxtrain.core.model import Model
from jaxtrain.core.pytrees import PyTree
from jaxtrain.core.state import TrainState
from jaxtrain.core.step.contexts import Contexts
from jaxtrain.core.step.reduce import WeightedSum, is_empty
from jaxtrain.core.step.stages import Stages
from jaxtrain.core.terms.context import with_default_mask
from jaxtrain.core.terms.term import Metric, row_arrays
from jaxtrain.core.terms.view import joint_mask
from jaxtrain.data.block import Block
from jaxtrain.data.feed import Feed
from jaxtrain.data.sources import SourceFeed, evaluation_rows, redrawn_rows
from jaxtrain.driver.evaluation.rows import row_values
from jaxtrain.driver.result import Table
from jaxtrain.driver.stepping.epochs import Evaluation
from jaxtrain.driver.stepping.logs import Layout, add_rows, as_columns
from jaxtrain.driver.stepping.stepper import StepFn, Stepper
from jaxtrain.driver.stepping.training import next_pace
from jaxtrain.setup.programs import Programs
from jaxtrain.setup.term_checks import TermChecks


class Evaluator:
    """Terms on the data set's rows are summed over its batches, and those on sources taken once."""

    def __init__(
        self, programs: Programs, checks: TermChecks, feed: Feed, sources: dict[str, SourceFeed]
    ) -> None:
        self.programs, self.feed, self.checks = programs, feed, checks
        self.sources = programs.placement.replicated(evaluation_rows(sources, programs.scorers))
        self.source_feeds, self._steppers = sources, list[Stepper]()
        self.pace = 0  # the batches to a dispatch, once some have been timed
        with feed.preview() as (rows, batch_size):
            self.example = take(rows, slice(batch_size))

    def prepare(self, model: Model, state: TrainState) -> list[Stepper]:
        """Trace the steps, which is when a term of the wrong shape is found."""
        if not self._steppers:
            arguments = self._first_number, (model, state, self.sources), self.example
            steps = [StepFn(_step, (flag,)) for flag in [False, True][: 1 + bool(self.sources)]]
            self._steppers = [Stepper(self.programs, step, *arguments) for step in steps]
        return self._steppers

    def measure(
        self, model: Model, state: TrainState, pause: Callable[[], Any] | None = None
    ) -> dict[str, float]:
        """Return each term and metric. ``pause`` is called often, and must exchange or raise."""
        runtime, self.feed.pause = self.feed.runtime, pause
        programs, total, kept = self.programs, None, []
        drawn = redrawn_rows(self.source_feeds, programs.drawer(model))
        fixed = model, state, self.sources | programs.placement.replicated(drawn)
        stepper, *on_sources = self.prepare(model, state)
        number = self._first_number
        with contextlib.closing(self.feed.blocks(check=self.checks.rows)) as blocks:
            for block in blocks:
                first = block.start
                while first < block.stop:
                    (pause or runtime.hosts.exchange)()
                    pace = runtime.agree(self.pace or 1) if block.stop - first > 1 else 1
                    count, began = min(pace, block.stop - first), time.perf_counter()
                    if programs.scorers.pass_metrics:
                        part = dataclasses.replace(block, start=first, stop=first + count)
                        own = row_values(programs, pass_values, model, state, [part], int(number))
                        kept.append(own)
                    number, rows = stepper.run(number, fixed, block, first, count)
                    total, first = add_rows(total, rows), first + count
                    self.pace = next_pace(self.pace, count, time.perf_counter() - began)
        check_some_weight(stepper.layout.weight(total), self.feed.title)
        once = [
            each.run(self._first_number, fixed, self._first_block, 0, 1)[1] for each in on_sources
        ]
        assert total is not None
        passed = over_pass(programs.scorers.pass_metrics, joined(kept)) if kept else {}
        return {
            name: values[0] for name, values in self.table([total[None], *once], passed).items()
        }

    def on_device(self) -> list[Evaluation] | None:
        """Return what ``measure`` does as parts of a program, unless it needs the host."""
        blocks = self.feed.passes([0])
        redraws = any(s.sampler and s.sampler.takes_model for s in self.source_feeds.values())
        if not blocks or redraws or not all(stepper.loops for stepper in self._steppers):
            return None
        each = zip(self._steppers, [blocks, [self._first_block]], strict=False)
        return [Evaluation(stepper.body, own, self.sources) for stepper, own in each]

    def table(self, totals: Sequence[np.ndarray], passed: Mapping[str, PyTree] = {}) -> Table:
        """Return the columns for several evaluations, from each stepper's sums of rows.

        ``passed`` has the metrics with ``over_pass``, for a single evaluation.
        """
        tables = [
            s.layout.tables(t.astype(np.float64))
            for s, t in zip(self._steppers, totals, strict=True)
        ]
        table: Table = {}
        for name, scorer in self.programs.scorers.all.items():
            if name in passed:
                table |= {
                    column: [value] for column, value in as_columns(name, passed[name]).items()
                }
            else:
                table |= tables[bool(scorer.view.source)][name]
        return table

    @functools.cached_property
    def _first_number(self) -> jax.Array:
        return self.programs.placement.replicated(np.int32(0))

    @functools.cached_property
    def _first_block(self) -> Block:
        return Block(self.programs.placement.replicated(self.example), None, 0, 1, last=True)


def measured_columns(
    programs: Programs, layout: Layout, state: TrainState, feeds: Sequence[Feed]
) -> list[str]:
    """The columns of the terms and metrics. Only a trial shows what ``over_pass`` gives."""
    scorers, columns = programs.scorers, layout.summary(None)
    arrays = [feed.in_order() for feed in feeds if feed.rows]
    if scorers.pass_metrics and arrays:
        model = programs.stages.model_at(state)
        values = row_values(programs, pass_values, model, state, arrays[0].blocks())
        for name, metric in scorers.pass_metrics.items():
            with contextlib.suppress(Exception):  # it need not suit an untrained model
                columns[name] = as_columns(name, over_pass({name: metric}, values)[name])
    return [column for name in scorers.all for column in columns.get(name, [name])]


def pass_values(stages: Stages, state: TrainState, contexts: Contexts) -> PyTree:
    """What the metrics with ``over_pass`` need of a batch: values and their weights."""
    by_metric = {}
    for name, metric in stages.loss.scorers.pass_metrics.items():
        ctx = contexts.of(name)
        values = row_arrays(name, metric.value, ctx)
        mask = with_default_mask(ctx, values).mask
        weight: Any = mask if is_whole(ctx.batch) else joint_mask(contexts.own.weight, mask)
        # Each position becomes a row, so that batches of sequences may differ in length.
        flat = functools.partial(jax.lax.collapse, start_dimension=0, stop_dimension=weight.ndim)
        by_metric[name] = jax.tree.map(flat, (values, weight))
    return by_metric


def over_pass(metrics: Mapping[str, Metric], rows: PyTree) -> dict[str, PyTree]:
    """Compute the metrics that need all rows. Under a mask, each kept position is a row."""
    results = {}
    for name, metric in metrics.items():
        values, weight = jax.tree.map(lambda array: array.astype(np.float64), rows[name])
        if metric.view.is_masked:
            values, weight = jax.tree.map(operator.itemgetter(weight > 0), (values, weight))
        assert metric.over_pass
        results[name] = metric.over_pass(values, weight) if weight.size else np.nan
    return results


def _step(
    stages: Stages, number: jax.Array, fixed: PyTree, batch: Batch, on_sources: bool
) -> tuple[jax.Array, PyTree]:
    """Measure the terms on sources, or the others. Those left out are compiled away."""
    model, state, sources = fixed
    scorers = stages.loss.scorers
    info = stages.evaluate(model, state, batch | sources, evaluation_key(number))
    sums = {}
    for name, total in info.sums.items():
        if name == "loss" or bool(scorers[name].view.source) != on_sources:
            total = jax.tree.map(jnp.ones_like, total)
        elif on_sources and name in info.terms:
            total = WeightedSum(info.terms[name], ~jnp.array(is_empty(total)))
        sums[name] = total
    return number + 1, {"sums": sums, "weight": jnp.ones(()) if on_sources else info.weight}
