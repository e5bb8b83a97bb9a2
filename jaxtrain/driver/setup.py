"""Describe a call of ``fit``: its first state, its columns, and the facts a resume must match."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxtrain.core import inspection, start
from jaxtrain.core.batch import Batch, take
from jaxtrain.core.state import TrainState
from jaxtrain.core.trainer import Trainer
from jaxtrain.core.trees import Scalar, named_leaves
from jaxtrain.data.arrays import ArrayFeed
from jaxtrain.data.feeds import Feed
from jaxtrain.driver.interludes import Interlude
from jaxtrain.driver.options import Options
from jaxtrain.driver.position import Position
from jaxtrain.driver.selection import Selection
from jaxtrain.driver.training import can_skip

TRAINING = "the training data"


def first_state(
    trainer: Trainer,
    key: jax.Array,
    feed: Feed,
    sources: dict[str, Batch],
    position: Position,
    previous: TrainState | None,
    mean_weight: Scalar | None,
) -> tuple[TrainState, Batch]:
    """The state to start from, or to restore into, and an example batch. This checks the data."""
    if isinstance(feed, ArrayFeed):
        state = start.start(
            trainer, key, feed.data | sources, mean_weight, previous, TRAINING, feed.batch_size
        )
        return state, take(feed.data, slice(feed.batch_size))

    if mean_weight is None:
        mean_weight = 1.0 if previous is None else previous.mean_weight
    packed = feed.peek(position.next_epoch, position.batches, position.bookmark)
    with feed.locating(packed):
        state = start.start(
            trainer, key, packed.rows | sources, mean_weight, previous, TRAINING, packed.batch_size
        )
    model = trainer.model_at(state)
    feed.check = lambda rows: inspection.check_for_terms(trainer, model, rows, TRAINING, True)
    return state, take(packed.rows, slice(packed.batch_size))


def columns_of(trainer: Trainer, sets: list[str], more: list[str]) -> dict[str, tuple[str, ...]]:
    names = [*trainer.objective.terms, *trainer.metrics]
    valid = [f"{prefix}/{name}" for prefix in sets for name in names]
    history = (
        *("epoch", "step", "seconds", "train_seconds"),
        *(["skipped"] if can_skip(trainer) else []),
        *(f"train/{name}" for name in ["loss", *names]),
        *valid,
        *(f"mu/{name}" for name in trainer.objective.controllers),
        *more,
    )
    if len(set(history)) < len(history):
        raise ValueError(f"Two of the columns {history} coincide. Take '/' out of the sets' names.")
    return {"history": history, "validations": ("epoch", "step", *valid)}


def facts_of(
    trainer: Trainer, options: Options, feed: Feed, stop: Selection, parts: Sequence[Interlude]
) -> dict[str, Any]:
    """What is known before the data is read. The names are part of the run directory's format."""
    objective = trainer.objective
    return {
        "key": np.asarray(jax.random.key_data(options.key)).tolist(),
        "row count": feed.rows,
        "batch_size": feed.batch_size,
        "shuffle": bool(options.shuffle),
        "balanced": bool(options.balanced),
        "interludes": {part.name: part.facts for part in parts if part.facts is not None},
        "terms": list(objective.terms),
        "sources": dict(objective.on),
        "mu": {
            name: {setting: float(value) for setting, value in controller.settings.items()}
            for name, controller in objective.controllers.items()
        },
        "task_weight": "a schedule"
        if callable(objective.task_weight)
        else float(objective.task_weight),
        "reduction": objective.reduction,
        "metrics": list(trainer.metrics),
        "preprocess": trainer.preprocess_fn is not None,
        "augment": trainer.augment is not None,
        "average": trainer.average is not None,
        "accumulate": trainer.accumulate,
        "precision": trainer.precision,
        "validation sets": list(options.valid.sets),
        "stop (monitor, mode, smoothing)": stop.stop
        and [stop.monitor, stop.stop.mode or "min", float(stop.stop.smoothing)],
    }


def facts_of_data(feed: Feed, example: Batch) -> dict[str, Any]:
    """A stream's shapes may vary from batch to batch, so only its keys count."""
    leaves = named_leaves(example)
    facts: dict[str, Any] = {"columns": feed.columns} if feed.columns else {}
    if isinstance(feed, ArrayFeed):
        return facts | {"data shapes": {name: leaf.shape[1:] for name, leaf in leaves.items()}}
    return facts | {"data keys": list(leaves)}
