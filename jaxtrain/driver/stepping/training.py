"""Take chunks of training steps, each as long as fits in a moment."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.errors import warn
from jaxtrain.core.pytrees import PyTree, all_finite, select, stayed_finite
from jaxtrain.core.state import TrainState
from jaxtrain.core.step.guard import mark_bad_step, skip_bad_step
from jaxtrain.core.step.mu import RULES
from jaxtrain.core.step.stages import Stages, TrainerFields
from jaxtrain.data.block import Block
from jaxtrain.data.draws import Draws
from jaxtrain.data.feed import Feed
from jaxtrain.data.position import Position
from jaxtrain.data.sources import SourceFeed
from jaxtrain.devices.placement import Placement
from jaxtrain.driver.stepping import nonfinite
from jaxtrain.driver.stepping.ownership import Ownership
from jaxtrain.driver.stepping.stepper import MAX_RUN, StepFn, Stepper
from jaxtrain.setup.datasets import Datasets, SetupOptions
from jaxtrain.setup.programs import Programs
from jaxtrain.setup.start import Start

_RUN_SECONDS = 0.5  # how long the device runs before the host looks at the clock and for signals

_FEW_STEPS = 8
_DONATED_BYTES = 2**23  # a smaller state is cheaper to copy once a dispatch than to guard

_all_finite = jax.jit(all_finite)
_copied = jax.jit(functools.partial(jax.tree.map, jnp.copy))


class Due(NamedTuple):
    """The periodic work of a chunk of steps, and the samplers that draw anew in it.

    None leaves it to the step. Names are the keys of a dict without arrays, so that ``jit``
    compiles once for each set of them.
    """

    work: dict[str, None] | None = None
    draws: dict[str, None] | None = None


Carry: TypeAlias = tuple[TrainState, jax.Array | None]  # with the bad steps in a row, if they halt


class Chunk(NamedTuple):
    """A chunk of steps."""

    previous: TrainState  # the state before it; unless it was shared, perhaps overwritten
    batches: range  # by their numbers in the epoch
    ends_epoch: bool
    applied: np.ndarray  # the log rows of the steps that were applied
    last_row: np.ndarray
    seconds: float
    batch_fn: Callable[[], Batch]  # the batch of its first step


class Training:
    """Runs chunks of compiled steps. After a non-finite one, it has the state from just before.

    A small state is kept and its steps run unguarded, to be replayed singly if one was bad. A large
    one is donated, so each step is guarded, and a bad one halts those after it.
    """

    def __init__(
        self,
        programs: Programs,
        feed: Feed,
        sources: dict[str, SourceFeed],
        state: TrainState,
        example: Batch,
        ownership: Ownership,
    ) -> None:
        self.programs, self.feed, self.ownership = programs, feed, ownership
        self.draws = Draws(feed.draw, sources)
        self._example, trainer = example, programs.trainer
        self._limit = trainer.max_skips if trainer.on_nonfinite == "skip" else 1
        size = sum(leaf.nbytes for leaf in jax.tree.leaves((state.params, state.opt_state)))
        self.donates = size >= _DONATED_BYTES and feed.runtime.shortest_chunk is None
        self._on_cpu = programs.placement.platform == "cpu"
        self.stepper = self._stepper(state, example, self.donates)
        self.layout, self.pace, self._to_replay = self.stepper.layout, 1, 0

    @classmethod
    def of(cls, programs: Programs, data: Datasets, start: Start, options: SetupOptions) -> Self:
        state, ownership, runtime = start.state, Ownership(), data.train.runtime
        ownership.claim(state.params)
        if options.state is None:  # or these may be the caller's
            ownership.claim((state.opt_state, state.average and state.average.params))
        sources = {
            name: each.ready(options.key, name, runtime) for name, each in start.sources.items()
        }
        return cls(programs, data.train, sources, state, data.example, ownership)

    def program(self, state: TrainState, batch: Batch) -> Any:
        """The traced step, without what donation adds to it."""
        if batch is self._example and not self.donates:
            return self.stepper.program
        return self._stepper(state, batch, donates=False).program

    def trace(self, state: TrainState, block: Block) -> Any:
        return self.stepper.trace(self.carry(state, 0), (self.draws, Due()), block)

    def constant_arrays(self, state: TrainState) -> list[jax.Array]:
        """The arrays that no step changes."""
        return jax.tree.leaves(self.stepper.split(self.carry(state, 0))[1])

    def unaugmented(self, state: TrainState) -> "Training":
        if (programs := self.programs.unaugmented) is self.programs:
            return self
        return Training(
            programs, self.feed, self.draws.sources, state, self._example, self.ownership
        )

    def take(
        self, state: TrainState, position: Position, block: Block, start: int, most: int
    ) -> tuple[TrainState, Position, Chunk]:
        """Take up to ``most`` steps, from batch ``start`` of the block."""
        began, before = time.perf_counter(), position.nonfinite_in_a_row
        step, self.pace = int(state.step), self.feed.runtime.agree(self.pace)
        count, due = self._length(state, min(most, block.stop - start))
        carry, logs = self.stepper.run(
            self.carry(state, before), (self.draws, due), block, start, count
        )
        self.ownership.claim(self.stepper.split(carry)[0] if self.donates else None)
        new, (good, in_a_row) = carry[0], self.good_steps(state, carry[0], logs, before)
        if not good and (count == 1 or self.donates):
            self.require_finite(new)
            last, numbers = new if self.donates else state, self.feed.row_numbers(position)
            batch = _batch(self.programs, self.draws, last, block, start)
            raise nonfinite.explain(self.programs, last, batch, numbers, int(in_a_row[0]))
        if good < count and not self.donates:
            self._to_replay = count
            return self.take(state, position, block, start, most)
        self._count_replay(step)

        rows, seconds = logs[:good], time.perf_counter() - began
        self.pace = next_pace(self.pace, good, seconds, _FEW_STEPS)
        chunk = Chunk(
            previous=state,
            batches=range(position.batches, position.batches + good),
            ends_epoch=block.last and start + good == block.stop,
            applied=rows[self.layout.read(rows, "applied") != 0],
            last_row=rows[-1].astype(np.float64),
            seconds=seconds,
            batch_fn=functools.partial(_batch, self.programs, self.draws, state, block, start),
        )
        return new, position.after(good, block.bookmark, int(in_a_row[good - 1])), chunk

    def good_steps(
        self, old: TrainState, new: TrainState, logs: np.ndarray, before: int
    ) -> tuple[int, np.ndarray]:
        """Return how many of these steps count, and the bad steps in a row that end at each."""
        numbers, finite = np.arange(len(logs)), self.layout.read(logs, "finite") != 0
        in_a_row = numbers - np.maximum.accumulate(np.where(finite, numbers, -1 - before))
        if not (
            self.donates or self._is_finite(new.params) or stayed_finite(new.params, old.params)
        ):
            return 0, in_a_row
        return int(np.append(in_a_row >= self._limit, True).argmax()), in_a_row

    def require_finite(self, state: TrainState) -> None:
        """Check a donated state before it is saved. A check after each step would slow it."""
        if not self.donates or _all_finite(state.params):
            return
        if not stayed_finite(state.params, self.programs.trainer.model.params):  # it may hold -inf
            raise nonfinite.overwritten(state)

    def _is_finite(self, params: PyTree) -> bool:
        if self._on_cpu and self.programs.placement.mesh is None:  # NumPy needs no compilation
            return all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(params))
        return bool(_all_finite(params))

    def _stepper(self, state: TrainState, batch: Batch, donates: bool) -> Stepper:
        carry = self.carry(state, 0) if donates else (state, None)
        step = StepFn(_step, (can_skip(self.programs.trainer), self._limit))
        fixed, batch = (self.draws, Due()), {} if self.draws.own else batch
        # A stream's chunk may take a dispatch for each batch. One copy lets them all work in place.
        copied = None if self.feed.batch_size else _copied
        for_donation: Any = self.ownership.for_donation if donates else copied
        return Stepper(self.programs, step, carry, fixed, batch, for_donation, donates)

    def carry(self, state: TrainState, in_a_row: int) -> Carry:
        placement = self.programs.placement
        return state, placement.replicated(np.int32(in_a_row)) if self.donates else None

    def _length(self, state: TrainState, most: int) -> tuple[int, Due]:
        """Return how many steps to take now, and what periodic work is done in them."""
        count = 1 if self._to_replay else min(most, self.pace)
        if self.stepper.loops and self.feed.runtime.shortest_chunk is None:
            return count, Due()
        # A cond would be slow around a convolution, and under vmap run both branches. So a step
        # with periodic work is taken alone.
        step, rules = int(state.step), self.programs.trainer.objective.controllers.values()
        waits = {
            n: -(step + 1) % every for n, every in self.programs.stages.solver.periods().items()
        }
        if periods := [rule.every for rule in rules if rule.periodic]:
            waits[RULES] = min(-(step + 1) % every for every in periods)
        both = waits, self.draws.waits(state, step)
        due = ({n: None for n, wait in each.items() if not wait} if each else None for each in both)
        return max(1, int(min([count, *both[0].values(), *both[1].values()]))), Due(*due)

    def _count_replay(self, step: int) -> None:
        if self._to_replay == 1:
            warn(
                f"A step shortly before step {step + 1} was not finite, but was finite when it was "
                f"repeated, as can happen on a GPU. Training goes on from the repeated steps."
            )
        self._to_replay = max(0, self._to_replay - 1)


def _batch(programs: Programs, draws: Draws, state: TrainState, block: Block, number: int) -> Batch:
    """Return the batch of the step that starts from ``state``, with its sources and draws."""
    if not (draws.own or draws.sources):
        return block.batch(number)
    drawn = programs.compiled(_drawn, placement=programs.placement)(draws, state)
    return block.batch(number) | drawn


def _drawn(stages: Stages, draws: Draws, state: TrainState, placement: Placement) -> Batch:
    return placement.replicated(draws(stages.loss.model, state)[1])


def _step(
    stages: Stages,
    carry: Carry,
    fixed: tuple[Draws, Due],
    batch: Batch,
    guarded: bool,
    limit: int,
) -> tuple[Carry, PyTree]:
    (state, in_a_row), (draws, due) = carry, fixed
    guard = stages.guard if guarded else mark_bad_step
    if in_a_row is not None:
        guard = functools.partial(skip_bad_step, allowed=in_a_row < limit)

    state, drawn = draws(stages.loss.model, state, due.draws)
    new, info, columns = dataclasses.replace(stages, guard=guard).train(
        state, batch | drawn, due.work
    )
    if in_a_row is not None:  # what even a skipped step moves stays too, once the run has halted
        in_a_row = jnp.where(info.finite & (in_a_row < limit), 0, in_a_row + 1)
        clocks = [{n: getattr(s, n) for n in ("step", "mu", "controllers")} for s in (new, state)]
        new = dataclasses.replace(new, **select(in_a_row < limit, *clocks))
    log = {"optimizer": columns} | {
        name: getattr(info, name) for name in ("sums", "weight", "mu", "finite", "applied")
    }
    return (new, in_a_row), log


def can_skip(trainer: TrainerFields) -> bool:
    vetoes = any(term.veto for term in trainer.objective.terms.values())
    return vetoes or trainer.on_nonfinite == "skip"


def next_pace(pace: int, count: int, seconds: float, few: int = 1) -> int:
    """Return how many steps or epochs to take next, now that ``count`` took ``seconds``.

    Each dispatch allocates the step's temporaries anew, so ``few`` may take four times as long.
    """
    if 2 * count <= pace and seconds <= _RUN_SECONDS:  # a chunk that was cut short says little
        return pace
    fitting = count * _RUN_SECONDS / seconds
    return int(np.clip(max(fitting, min(few, 4 * fitting)), 1, MAX_RUN))
