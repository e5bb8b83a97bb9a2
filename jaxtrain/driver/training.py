"""Take runs of training steps, and keep their account."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxtrain.core import step
from jaxtrain.core.batch import Batch
from jaxtrain.core.state import TrainState
from jaxtrain.core.trainer import Trainer
from jaxtrain.core.trees import PyTree
from jaxtrain.data.arrays import ArrayFeed
from jaxtrain.data.block import Block
from jaxtrain.data.feeds import Feed
from jaxtrain.data.sources import Supply, draw_all
from jaxtrain.driver import nonfinite
from jaxtrain.driver.logs import add_rows, prefixed
from jaxtrain.driver.position import Position
from jaxtrain.driver.stepper import MAX_RUN, Stepper

_RUN_SECONDS = 0.25  # how long the device runs before the host looks at the clock and for signals

# Names as the keys of a dict without arrays, so that jit compiles once for each set of them.
Due: TypeAlias = dict[str, None] | None


class Taken(NamedTuple):
    """A run of steps that has been entered in the position."""

    state: TrainState
    steps: int
    last_row: np.ndarray
    batch_fn: Callable[[], Batch]  # the batch of its first step


class Training:
    def __init__(
        self,
        trainer: Trainer,
        state: TrainState,
        supplies: dict[str, Supply],
        example: Batch,
        feed: Feed,
    ) -> None:
        self.trainer, self._supplies, self._feed = trainer, supplies, feed
        self._stepper = Stepper(trainer, _step, state, (supplies, None), example)
        self._layout, self._example = self._stepper.layout, example
        self._pace, self._replaying = 1, False

    def without_augmentation(self, state: TrainState) -> "Training":
        if self.trainer.augment is None:
            return self
        return Training(self.trainer.unaugmented, state, self._supplies, self._example, self._feed)

    def take(
        self, state: TrainState, block: Block, start: int, most: int, position: Position
    ) -> Taken:
        """Take up to ``most`` steps: as many as fit in a moment."""
        began, site = time.perf_counter(), self._feed.site
        self._pace = site.agree(self._pace)
        count = 1 if self._replaying else min(most, self._pace)
        has_cond = self._stepper.fused and site.least is None  # under vmap, both branches would run
        count, due = (count, None) if has_cond else self._periodic(state, count)
        new, rows, finite = self._stepper.run(state, (self._supplies, due), block, start, count)
        in_a_row = _runs_of_zeros(self._layout.read(rows, "finite"), position.nonfinite_in_a_row)
        limit = self.trainer.max_skips if self.trainer.on_nonfinite == "skip" else 1
        as_it_is = dataclasses.replace(block, rows=dict(block.rows))  # the feed may be revised
        batch_fn = functools.partial(self._batch, state, as_it_is, start)
        if in_a_row.max() >= limit or not finite:
            if count == 1:
                numbers = self._row_numbers(position)
                raise nonfinite.explain(self.trainer, state, batch_fn(), numbers, int(in_a_row[0]))
            self._replaying = True  # steps repeat exactly, so going singly finds the bad one
            return self.take(state, block, start, most, position)

        applied = rows[self._layout.read(rows, "applied") != 0]
        position.sums = add_rows(position.sums, applied)
        position.periods = {name: add_rows(t, applied) for name, t in position.periods.items()}
        position.mu = {name: float(mu) for name, mu in self._layout.read(rows[-1], "mu").items()}
        position.skipped += count - len(applied)
        position.nonfinite_in_a_row = int(in_a_row[-1])
        position.steps += count
        position.batches += count
        position.bookmark = block.bookmark
        seconds = time.perf_counter() - began
        position.train_seconds += seconds
        if count == self._pace or seconds > _RUN_SECONDS:  # a run cut short says little
            self._pace = int(np.clip(count * _RUN_SECONDS / seconds, 1, MAX_RUN))
        return Taken(new, count, rows[-1], batch_fn)

    def means(self, total: list[float] | None) -> dict[str, float]:
        return prefixed("train", self._layout.summarize(self.trainer, total))

    def weight(self, total: list[float] | None) -> float:
        return float(self._layout.read(np.array(total), "weight"))

    def _periodic(self, state: TrainState, count: int) -> tuple[int, Due]:
        """Take the step of a controller's periodic work alone: see ``core/convolution.py``."""
        controllers, step = self.trainer.objective.controllers, int(state.step)
        waits = {name: -(step + 1) % c.every for name, c in controllers.items() if c.periodic}
        due = {name: None for name, wait in waits.items() if wait == 0}
        return (1, due) if due else (int(min([count, *waits.values()])), None if not waits else {})

    def _row_numbers(self, position: Position) -> np.ndarray | None:
        """Where the rows of the next batch are in the training data, if that is arrays."""
        if not isinstance(feed := self._feed, ArrayFeed):
            return None
        return feed.order(position.order_step)[position.batches * feed.batch_size :]

    def _batch(self, state: TrainState, block: Block, number: int) -> Batch:
        return block.batch(number) | draw_all(self._supplies, state.key, state.step)


def _step(
    trainer: Trainer, state: TrainState, fixed: tuple[dict[str, Supply], Due], batch: Batch
) -> tuple[TrainState, PyTree]:
    supplies, due = fixed
    # Unguarded if a bad step ends the run: the state from before the run of steps is still there.
    batch = batch | draw_all(supplies, state.key, state.step)
    state, info = step.train_step(trainer, state, batch, guard=can_skip(trainer), due=due)
    log = {name: getattr(info, name) for name in ("sums", "weight", "mu", "finite", "applied")}
    return state, log


def can_skip(trainer: Trainer) -> bool:
    vetoes = any(term.veto for term in trainer.objective.terms.values())
    return vetoes or trainer.on_nonfinite == "skip"


def _runs_of_zeros(flags: np.ndarray, before: int) -> np.ndarray:
    """At each place, how many zeros in a row end there, with ``before`` of them coming first."""
    places = np.arange(len(flags))
    return places - np.maximum.accumulate(np.where(flags != 0, places, -1 - before))
