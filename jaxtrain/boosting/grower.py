"""Grow trees between the network's steps, and keep the feeds' margins up to date."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxtrain.boosting.forest import Forest
from jaxtrain.boosting.slopes import slopes
from jaxtrain.boosting.table import Schema
from jaxtrain.boosting.trees import Trees
from jaxtrain.core.arguments import MAX_COUNT
from jaxtrain.core.checks import require_rows
from jaxtrain.core.model import Model
from jaxtrain.core.state import TrainState
from jaxtrain.data.arrays import ArrayFeed
from jaxtrain.driver.interludes import Interlude
from jaxtrain.driver.reweigher import Reweigher
from jaxtrain.driver.training import Taken
from jaxtrain.store.journal import Row

if TYPE_CHECKING:
    from jaxtrain.driver.loop import Loop

_LEAST_CURVATURE = 1e-8
_LEAST_GRADIENT = 1e-36  # a column's mean; below it, dividing would overflow a float32


class RoundReweigher(Reweigher):
    """The grower calls it, after each round."""

    def after_steps(self, loop: Loop, previous: TrainState, taken: Taken, epoch_ends: bool) -> None:
        pass


class Grower(Interlude):
    name, columns = "trees", ("rounds",)

    def __init__(
        self, trees: Trees, schema: Schema, forest: Forest, reweigher: Reweigher | None
    ) -> None:
        self._trees, self.forest, self._reweigher = trees, forest, reweigher
        settings = dataclasses.asdict(trees)
        settings["params"] = {
            k: v for k, v in trees.params.items() if k not in ("nthread", "n_jobs")
        }
        settings["opened by"] = "jt.boosting.load"
        self.facts = json.loads(json.dumps(settings | dataclasses.asdict(schema), default=str))
        self._best: tuple[Model | None, int] = None, 0
        self.has_pulled = False  # whether any round has had a gradient to follow

    def begin(self, loop: Loop, saved: dict[str, np.ndarray]) -> None:
        feeds = [loop.feed, *loop.validator.feeds.values()]
        self._feeds = [feed for feed in feeds if isinstance(feed, ArrayFeed)]
        if saved:
            self.forest.restore(saved["booster"])
            self._best, self.has_pulled = (loop.selection.best, int(saved["best_rounds"])), True
            self._refresh(range(len(self._feeds)))

    def steps_until_due(self, loop: Loop) -> int:
        every = self._trees.every
        return every - loop.position.batches % every if every else MAX_COUNT

    def after_steps(self, loop: Loop, previous: TrainState, taken: Taken, epoch_ends: bool) -> None:
        trees, done = self._trees, loop.position.batches
        if not (epoch_ends or (trees.every and done % trees.every == 0)):
            return
        self._note_best(loop)
        warming = loop.position.epoch <= trees.warmup_epochs
        rate = (
            trees.warmup_rate if warming and trees.warmup_rate is not None else trees.learning_rate
        )
        window = list(self._window(loop, (done - 1) // (trees.every or done) * (trees.every or 0)))
        for _ in range(1 if warming else trees.rounds):
            self.forest.grow(*self._slopes(loop, window), rate)
            self._refresh(range(1))
            if self._reweigher:
                self._reweigher.update(loop)
        self._refresh(range(1, len(self._feeds)))

    def row(self, loop: Loop) -> Row:
        return {"rounds": self.forest.rounds}

    def arrays(self, loop: Loop) -> dict[str, np.ndarray]:
        self._note_best(loop)
        return {"booster": self.forest.saved(), "best_rounds": np.array(self._best[1])}

    def rounds_of(self, network: Model) -> int:
        """The rounds that went with the best network; any other is the latest."""
        return self._best[1] if network is self._best[0] else self.forest.rounds

    def _note_best(self, loop: Loop) -> None:
        """Before the trees change, and before a save."""
        if loop.selection.best is not self._best[0]:
            self._best = loop.selection.best, self.forest.rounds

    def _refresh(self, tables: range) -> None:
        for table in tables:
            self._feeds[table].revise(x=self.forest.margins(table))

    def _window(self, loop: Loop, first: int) -> Iterator[np.ndarray | None]:
        """The row numbers of the batches since ``first``, by shape; None for all in one batch."""
        feed, size = self._feeds[0], self._feeds[0].batch_size
        if feed.steps == 1:
            yield None
            return
        rows = feed.order(loop.position.order_step)[first * size : loop.position.batches * size]
        full = len(rows) // size * size
        if full:
            yield rows[:full].reshape(-1, size)
        if full < len(rows):
            yield rows[None, full:]

    def _slopes(self, loop: Loop, window: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        trees, feed = self._trees, self._feeds[0]
        compute = loop.training.trainer.compiled(slopes, curvature=trees.curvature)
        parts = [compute(loop.state, feed.resident, index, self.forest.rounds) for index in window]
        gradient, curvature = (
            np.concatenate(part) for part in zip(*jax.device_get(parts), strict=True)
        )
        rows = slice(None) if window[0] is None else np.concatenate(window, axis=None)

        size = np.array([np.abs(column).mean() for column in gradient.T], np.float32)
        if not np.isfinite([*size, curvature.max()]).all():
            _refuse(self._spread(gradient + curvature, rows), self.forest.rounds)
        pulls = size > _LEAST_GRADIENT
        self.has_pulled |= bool(pulls.any())
        if pulls.any() and not curvature.any():
            raise ValueError(
                "The loss has no curvature in the margins, so a Newton step has no length. Pass "
                "Trees(curvature=False)."
            )
        factor = 1 / np.where(pulls & trees.rescale, size, np.float32(1))
        curvature = (curvature + np.float32(_LEAST_CURVATURE)) * factor
        return self._spread(gradient * (pulls * factor), rows), self._spread(curvature, rows)

    def _spread(self, values: np.ndarray, rows: slice | np.ndarray) -> np.ndarray:
        """Over all training rows, with zeros outside the window."""
        if isinstance(rows, slice):
            return values
        spread = np.zeros((self._feeds[0].rows, values.shape[1]), np.float32)
        for column in range(values.shape[1]):  # several times quicker than by rows
            spread[:, column][rows] = values[:, column]
        return spread


def _refuse(slopes: np.ndarray, rounds: int) -> None:
    problem = (
        f"is not finite, in round {rounds + 1}. Lower the learning rates, or limit a leaf's size "
        f"with Trees(params={{'max_delta_step': 1}})."
    )
    require_rows(np.isfinite(slopes), "the slope by the margins", slopes, problem)
