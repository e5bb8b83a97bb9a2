"""One data set, checked once and then measured as often as needed."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core import inspection, start, step
from jaxtrain.core.batch import Batch, take
from jaxtrain.core.context import Context
from jaxtrain.core.measure import context_of, row_arrays
from jaxtrain.core.model import Model
from jaxtrain.core.state import TrainState
from jaxtrain.core.trainer import Trainer
from jaxtrain.core.trees import PyTree
from jaxtrain.data.arrays import ArrayFeed
from jaxtrain.data.feeds import Feed
from jaxtrain.driver import rows
from jaxtrain.driver.logs import add_rows
from jaxtrain.driver.predict import outputs
from jaxtrain.driver.stepper import MAX_RUN, Stepper


class Evaluator:
    def __init__(
        self, trainer: Trainer, model: Model, feed: Feed, sources: dict[str, Batch]
    ) -> None:
        self.trainer, self.feed, place = trainer, feed, feed.place
        self._sources = trainer.placement.whole(sources)
        self._stepper: Stepper | None = None

        def check(rows: Batch) -> Batch:
            return inspection.check_for_terms(trainer, model, rows, place, train=False)

        if isinstance(feed, ArrayFeed):
            inspection.check_data(feed.data, place, trainer.objective.missing_targets)
            inspection.mean_weight(check(feed.data), place)
            if any(t.groups for t in trainer.objective.terms.values()) or any(
                m.groups for m in trainer.metrics.values()
            ):
                feed.key = jax.random.key(0)  # rows stored by group would never meet in a batch
            self.example = take(feed.data, slice(feed.batch_size))
        else:
            feed.check, packed = check, feed.peek()
            with feed.locating(packed):
                check(packed.rows)
            self.example = take(packed.rows, slice(packed.batch_size))

    def fresh_state(self, model: Model, source_weights: dict[str, PyTree]) -> TrainState:
        """For a model that comes without a state."""
        sample = {name: start.sample(rows) for name, rows in self._sources.items()}
        sample |= start.sample(self.example)
        key = jax.random.key(0)
        return start.first_state(self.trainer, model, key, 0, sample, 1.0, source_weights, False)

    def prepare(self, model: Model, state: TrainState) -> Stepper:
        """Trace the step, which is when a term of the wrong shape is found."""
        if self._stepper is None:
            fixed = (model, state, self._sources)
            self._stepper = Stepper(self.trainer, _own_terms, None, fixed, self.example)
        return self._stepper

    def measure(self, model: Model, state: TrainState) -> dict[str, float]:
        trainer, fixed, total, kept = self.trainer, (model, state, self._sources), None, []
        stepper = self.prepare(model, state)
        with contextlib.closing(self.feed.blocks()) as blocks:
            for block in blocks:
                self.feed.site.hosts.exchange()
                for first in range(block.start, block.stop, MAX_RUN):
                    count = min(MAX_RUN, block.stop - first)
                    total = add_rows(total, stepper.run(None, fixed, block, first, count).rows)
                if len(trainer.metrics) > len(trainer.step_metrics):
                    kept.append(rows.of_block(trainer, pass_values, (model, state), block))
        weight = stepper.layout.read(np.array(total), "weight")
        inspection.check_some_weight(weight, self.feed.place)
        values = stepper.layout.summarize(trainer, total)
        if kept:
            values |= over_pass(trainer, rows.joined(kept))
        if self._sources:
            example = trainer.placement.arguments(self.example)
            on_sources = trainer.compiled(_source_terms)(fixed, example)
            values |= {name: float(value) for name, value in on_sources.items()}
        return {name: values[name] for name in [*trainer.objective.terms, *trainer.metrics]}

    def outputs(self, model: Model) -> PyTree:
        return outputs(model, self.feed)


def pass_values(trainer: Trainer, state: TrainState, ctx: Context) -> PyTree:
    """What the metrics with ``over_pass`` need of a batch."""
    return ctx.weight, {
        name: row_arrays(name, metric, context_of(name, ctx, state))
        for name, metric in trainer.metrics.items()
        if metric.over_pass
    }


def over_pass(trainer: Trainer, found: PyTree) -> dict[str, float]:
    weight, values = jax.tree.map(lambda array: array.astype(np.float64), found)
    return {
        name: float(metric.over_pass(values[name], weight))
        for name, metric in trainer.metrics.items()
        if metric.over_pass
    }


def _own_terms(trainer: Trainer, carry: None, fixed: PyTree, batch: Batch) -> tuple[None, PyTree]:
    """Terms on sources are left out, and so compiled away: they are measured once a pass."""
    model, state, sources = fixed
    info = step.eval_step(trainer, model, state, batch | sources)
    unused = dict.fromkeys(["loss", *trainer.objective.on], jnp.zeros(()))
    return None, {"sums": info.sums | unused, "weight": info.weight}


def _source_terms(trainer: Trainer, fixed: PyTree, batch: Batch) -> dict[str, jax.Array]:
    model, state, sources = fixed
    terms = step.eval_step(trainer, model, state, batch | sources).terms
    return {name: terms[name] for name in trainer.objective.on}
