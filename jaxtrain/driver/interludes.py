"""Work between runs of steps that, unlike a callback, is part of the run.

It may revise the feeds, add columns to the history, and keep arrays in the checkpoint.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxtrain.core.arguments import MAX_COUNT
from jaxtrain.core.state import TrainState
from jaxtrain.data.arrays import ArrayFeed
from jaxtrain.driver.evaluator import over_pass, pass_values
from jaxtrain.driver.logs import prefixed
from jaxtrain.driver.rows import row_values
from jaxtrain.driver.training import Taken
from jaxtrain.store.journal import Row

if TYPE_CHECKING:
    from jaxtrain.driver.loop import Loop


class Interlude:
    """One object serves one run. As it stands, it does nothing.

    Attributes:
        name: Where its arrays are in a checkpoint, so part of the format.
        facts: What a resumed run must match; None if it does not change the training.
    """

    name: str
    facts: Any = None
    columns: tuple[str, ...] = ()

    def begin(self, loop: Loop, saved: dict[str, np.ndarray]) -> None:
        """``saved`` is what ``arrays`` gave for the checkpoint, or empty."""

    def steps_until_due(self, loop: Loop) -> int:
        return MAX_COUNT

    def after_steps(self, loop: Loop, previous: TrainState, taken: Taken, epoch_ends: bool) -> None:
        """Called after every run of steps, due or not."""

    def row(self, loop: Loop) -> Row:
        return {}

    def arrays(self, loop: Loop) -> dict[str, np.ndarray]:
        return {}


class PassMetrics(Interlude):
    """Metrics that need all rows at once, on the training arrays as each epoch leaves the model."""

    name = "pass metrics"

    def row(self, loop: Loop) -> Row:
        trainer, feed = loop.training.trainer, loop.feed
        if len(trainer.metrics) == len(trainer.step_metrics) or not isinstance(feed, ArrayFeed):
            return {}
        feed.site.hosts.exchange()
        fixed = trainer.model_at(loop.state), loop.state
        values = row_values(trainer, pass_values, fixed, feed.in_order().blocks())
        return prefixed("train", over_pass(trainer, values))
