"""Measure a model on a data set, and predict."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core import inspection, start, step
from jaxtrain.core.batch import Batch, take, with_row_axis
from jaxtrain.core.model import Model
from jaxtrain.core.state import TrainState
from jaxtrain.core.trainer import Trainer
from jaxtrain.core.trees import PyTree
from jaxtrain.data.arrays import ArrayFeed
from jaxtrain.data.feeds import Feed, open_feed
from jaxtrain.data.order import batches
from jaxtrain.data.sources import as_supplies
from jaxtrain.driver.logs import add_rows
from jaxtrain.driver.stepper import MAX_RUN, Stepper


def evaluate(
    trainer: Trainer,
    model: Model | TrainState,
    data: Any,
    batch_size: int | None = None,
    *,
    sources: Mapping[str, Any] | None = None,
) -> dict[str, float]:
    """The task, each unweighted term and each metric on ``data``, the same on every call.

    Per-row values are weighted means over all rows, whatever ``batch_size`` is (None: one batch).
    A scalar term is the weighted mean of its values on the batches, so it does depend on it.
    Terms with memory or parameters start afresh, unless you pass a state in place of the model.

    >>> sorted(jt.evaluate(trainer, model, data, batch_size=32))
    ['accuracy', 'l2', 'task']
    """
    state = model if isinstance(model, TrainState) else None
    model = trainer.model_at(model) if isinstance(model, TrainState) else _as_model(model)
    if trainer.preprocess and model.preprocess_fn is None:
        raise ValueError(
            "The trainer has preprocess=, but this model does not carry it yet. Pass result.model, "
            "or trainer.model_at(trainer.init(key, train))."
        )
    supplies = as_supplies(sources, trainer.objective.sources)
    source_rows = {name: supply.for_evaluation() for name, supply in supplies.items()}
    weights = start.check_sources(trainer, model, source_rows, train=False)
    with contextlib.closing(open_feed(data, "the data", batch_size, model.columns)) as feed:
        evaluator = Evaluator(trainer, model, feed, "the data", source_rows)
        if state is None:
            rows = {name: start.sample(rows) for name, rows in source_rows.items()}
            rows |= start.sample(evaluator.example)
            key = jax.random.key(0)
            state = start.first_state(trainer, model, key, 0, rows, 1.0, weights, train=False)
        return evaluator.measure(model, state)


def predict(model: Model, x: Any, batch_size: int | None = 1024) -> PyTree:
    """The model's raw output for every row of ``x``, in order, as NumPy arrays ``[rows, ...]``.

    >>> jt.predict(model, data["x"], batch_size=32).shape
    (64, 3)
    """
    feed = open_feed({"x": x}, "the input", batch_size, _as_model(model).columns)
    assert isinstance(feed, ArrayFeed)
    inspection.check_data(feed.data, "the input")
    return outputs(model, feed)


def outputs(model: Model, feed: Feed) -> PyTree:
    if isinstance(feed, ArrayFeed):
        inputs = (batch["x"] for batch in batches({"x": feed.data["x"]}, feed.batch_size))
    else:
        inputs = (b.batch(n)["x"] for b in feed.blocks() for n in range(b.start, b.stop))
    parts = [jax.device_get(_predict(model, x)) for x in inputs]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


class Evaluator:
    """One data set, checked once and then measured as often as needed."""

    def __init__(
        self, trainer: Trainer, model: Model, feed: Feed, place: str, sources: dict[str, Batch]
    ) -> None:
        self.trainer, self.feed, self.place = trainer, feed, place
        self._sources = jax.device_put(sources)
        self._stepper: Stepper | None = None

        def check(rows: Batch) -> Batch:
            return inspection.check_for_terms(trainer, model, rows, place, train=False)

        if isinstance(feed, ArrayFeed):
            inspection.check_data(feed.data, place)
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

    def prepare(self, model: Model, state: TrainState) -> Stepper:
        """Trace the step, which is when a term of the wrong shape is found."""
        if self._stepper is None:
            fixed = (model, state, self._sources)
            self._stepper = Stepper(self.trainer, _own_terms, None, fixed, self.example)
        return self._stepper

    def measure(self, model: Model, state: TrainState) -> dict[str, float]:
        stepper, fixed, total = self.prepare(model, state), (model, state, self._sources), None
        with contextlib.closing(self.feed.blocks()) as blocks:
            for block in blocks:
                for first in range(block.start, block.stop, MAX_RUN):
                    count = min(MAX_RUN, block.stop - first)
                    total = add_rows(total, stepper.run(None, fixed, block, first, count).rows)
        inspection.check_some_weight(stepper.layout.read(np.array(total), "weight"), self.place)
        values = stepper.layout.summarize(self.trainer, total)
        if self._sources:
            on_sources = self.trainer.compiled(_source_terms)(fixed, self.example)
            values |= {name: float(value) for name, value in on_sources.items()}
        return {name: value for name, value in values.items() if name != "loss"}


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


@jax.jit
def _predict(model: Model, x: PyTree) -> PyTree:
    output, rows = model(x), len(jax.tree.leaves(x)[0])

    def with_rows(leaf: jax.Array) -> jax.Array:
        leaf = with_row_axis(leaf, rows)
        if leaf.shape[:1] != (rows,):
            raise ValueError(f"For {rows} rows the model returned {leaf.shape}, not [rows, ...].")
        return leaf

    return jax.tree.map(with_rows, output)


def _as_model(model: Any) -> Model:
    if not isinstance(model, Model):
        raise TypeError(
            f"Expected a jt.Model, such as result.model or trainer.model_at(state), got "
            f"{type(model).__name__}."
        )
    return model
