"""Grow trees between the network's steps, and keep the feeds' margins up to date."""

import dataclasses
import json
from typing import cast

import jax
import numpy as np

from jaxtrain.boosting.derivatives import slopes, steepest
from jaxtrain.boosting.forest import Forest
from jaxtrain.boosting.table import Schema
from jaxtrain.boosting.trees import Trees
from jaxtrain.core.arguments import MAX_COUNT
from jaxtrain.core.batch.checks import require_rows
from jaxtrain.core.terms.objective import losses_of
from jaxtrain.data.arrays import ArrayFeed
from jaxtrain.data.position import Position
from jaxtrain.driver.extensions.base import Extension, Saved
from jaxtrain.driver.extensions.reweighting import Reweigher
from jaxtrain.driver.stepping.boundaries import Boundary
from jaxtrain.driver.stepping.training import Chunk
from jaxtrain.setup.datasets import Datasets
from jaxtrain.store.journal import Row


class RoundReweigher(Reweigher):
    """The grower calls it, after each round."""

    def after_steps(self, now: Boundary, chunk: Chunk) -> None:
        pass


class Grower(Extension):
    name, columns = "trees", ("rounds",)

    def __init__(
        self, trees: Trees, schema: Schema, forest: Forest, reweigher: Reweigher | None
    ) -> None:
        self._trees, self.forest, self._reweigher = trees, forest, reweigher
        settings = dataclasses.asdict(trees)
        settings["params"] = {
            k: v for k, v in trees.params.items() if k not in ("nthread", "n_jobs")
        }
        settings["opened_by"] = "jt.boosting.load"
        self.facts = json.loads(json.dumps(settings | dataclasses.asdict(schema), default=str))
        self._best: tuple[int | None, int] = None, 0  # the best network's step and rounds
        self._order = 0, np.zeros(0, np.int32)  # of the latest epoch
        self.has_pulled = False  # whether any round has had a gradient to follow

    def begin(self, data: Datasets, saved: Saved) -> None:
        self._feeds = cast(list[ArrayFeed], [*data.feeds.values()])  # boosting takes only arrays
        if saved.arrays:
            self.forest.restore(saved.arrays["booster"])
            self._best = saved.best_step, int(saved.arrays["best_rounds"])
            self.has_pulled = bool(self.forest.margins(0).any())
            self._refresh(range(len(self._feeds)))

    def steps_until_due(self, position: Position) -> int:
        every = self._trees.every
        return every - position.batches % every if every else MAX_COUNT

    def after_steps(self, now: Boundary, chunk: Chunk) -> None:
        trees, done = self._trees, chunk.batches.stop
        if not (chunk.ends_epoch or (trees.every and done % trees.every == 0)):
            return
        warming = now.position.epoch <= trees.warmup_epochs
        rate = trees.learning_rate
        if warming and trees.warmup_rate is not None:
            rate = trees.warmup_rate
        window = self._window(now.position, done)
        self._limit_moves(now, rate)
        for _ in range(1 if warming else trees.rounds):
            self.forest.grow(*self._slopes(now, window, float(rate)), rate)
            self._refresh(range(1))
            if self._reweigher:
                self._reweigher.update(now)
        self._refresh(range(1, len(self._feeds)))

    def on_best(self, step: int) -> None:
        self._best = step, self.forest.rounds

    def row(self, now: Boundary) -> Row:
        return {"rounds": self.forest.rounds}

    def arrays(self) -> dict[str, np.ndarray]:
        return {"booster": self.forest.saved(), "best_rounds": np.array(self._best[1])}

    def rounds_at(self, best_step: int | None) -> int:
        """The rounds that went with the best network. One not yet noted has the latest."""
        is_noted = best_step is not None and best_step == self._best[0]
        return self._best[1] if is_noted else self.forest.rounds

    def _limit_moves(self, now: Boundary, rate: float) -> None:
        """Under a log link, a leaf that holds one rare event has a Newton step of hundreds."""
        trees, losses = self._trees, losses_of(now.programs.trainer.objective).values()
        is_free = "max_delta_step" in trees.params or trees.params.get("min_child_weight") == 0
        if trees.rescale and not is_free and all(loss.uses_exposure for loss in losses):
            move = rate * float(now.programs.compiled(steepest, columns=trees.columns)(now.state))
            self.forest.limit_leaves(1 / move if 1e-30 < move < np.inf else 0)

    def _refresh(self, tables: range) -> None:
        for table in tables:
            self._feeds[table].revise(x=self.forest.margins(table))

    def _window(self, position: Position, done: int) -> list[jax.Array] | None:
        """The row numbers of the batches since trees were last grown, as ``slopes`` takes them."""
        feed, every = self._feeds[0], self._trees.every
        if feed.steps == 1:
            return None
        first = (done - 1) // every * every if every else 0
        size = feed.batch_size
        if self._order[0] != position.epoch:
            self._order = position.epoch, feed.order(position.order_step)
        rows = self._order[1][first * size : done * size]
        full, short = np.split(rows, [len(rows) // size * size])
        return jax.device_put([a for a in (full.reshape(-1, size), short[None]) if a.size])

    def _slopes(
        self, now: Boundary, window: list[jax.Array] | None, rate: float
    ) -> tuple[np.ndarray, np.ndarray]:
        trees, rounds = self._trees, self.forest.rounds
        compute = now.programs.compiled(slopes, curvature=trees.curvature, rescale=trees.rescale)
        arrays = compute(now.state, self._feeds[0].resident, window, rounds, rate)
        gradient, curvature, sizes = map(np.asarray, arrays)
        if not np.isfinite(sizes).all():
            problem = (
                f"is not finite, in round {rounds + 1}. Lower the learning rates, or limit a "
                f"leaf's size with Trees(params={{'max_delta_step': 1}})."
            )
            with np.errstate(all="ignore"):
                both = gradient + curvature
            require_rows(np.isfinite(both), "the gradient for the trees", both, problem)
            raise ValueError(f"The mean gradient for the trees {problem}")
        if sizes[0] and not sizes[1]:
            raise ValueError(
                "The second derivative of the loss with respect to the trees' output is 0, so they "
                "cannot take a Newton step. Use Trees(curvature=False)."
            )
        self.has_pulled |= bool(sizes[0])
        return gradient, curvature
