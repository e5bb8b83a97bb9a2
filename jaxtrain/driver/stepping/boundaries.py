"""Training as a generator that pauses between chunks of steps."""

import contextlib
from collections.abc import Generator
from typing import NamedTuple, TypeAlias, TypeVar

from jaxtrain.core.model import Model
from jaxtrain.core.state import TrainState
from jaxtrain.data.position import Position
from jaxtrain.driver.stepping.training import Chunk, Training
from jaxtrain.setup.programs import Programs
from jaxtrain.setup.term_checks import TermChecks

T = TypeVar("T")


class Boundary(NamedTuple):
    """A pause: at the start of the run or of an epoch, or after the steps in ``chunk``."""

    training: Training
    state: TrainState
    step: int  # state.step
    position: Position
    chunk: Chunk | None = None

    @property
    def programs(self) -> Programs:
        return self.training.programs

    def protected(self, tree: T) -> T:
        """Return ``tree``, and keep later steps from donating its arrays."""
        return self.training.ownership.share(tree)

    @property
    def model(self) -> Model:
        return self.programs.stages.model_at(self.state)


class Request(NamedTuple):
    """How to go on from a boundary."""

    state: TrainState
    position: Position
    most_steps: int
    augment: bool


Boundaries: TypeAlias = Generator[Boundary, Request, None]


def boundaries(
    training: Training, checks: TermChecks, state: TrainState, position: Position
) -> Boundaries:
    """It never ends: the caller decides when to stop, and closes it."""
    state, position, most, augment = yield Boundary(training, state, int(state.step), position)
    while True:
        if not position.epoch_is_open:
            step = int(state.step)
            position = position.opened(step)
            state, position, most, augment = yield Boundary(training, state, step, position)
        with contextlib.closing(training.feed.blocks(position, checks.rows)) as blocks:
            for block in blocks:
                start = block.start
                while start < block.stop:
                    training = training if augment else training.unaugmented(state)
                    block = training.feed.revised(block)
                    state, position, chunk = training.take(state, position, block, start, most)
                    start += len(chunk.batches)
                    if chunk.ends_epoch:
                        position = position.closed()
                        training.feed.end_epoch(position)
                    step = int(state.step)
                    state, position, most, augment = yield Boundary(
                        training, state, step, position, chunk
                    )
                    del chunk  # it holds the state before
        if position.epoch_is_open:  # or this loop would ask for the same batches for ever
            raise ValueError(
                f"{type(training.feed).__name__} ended after {position.batches} batches without a "
                f"last block. Mark that block, and resume a run with as many batches as it had."
            )
