"""The protocol of a data set: arrays, a stream and a sampler differ only behind it."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import jax
import numpy as np

from jaxtrain.core.batch.checks import check_data
from jaxtrain.core.batch.frames import Columns
from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.batch.whole import unpacked
from jaxtrain.core.pytrees import checksum, named_leaves
from jaxtrain.data.block import Block, CheckFn
from jaxtrain.data.draw import Draw, Drawer
from jaxtrain.data.position import START, Position
from jaxtrain.devices.runtime import Runtime

Fingerprint: TypeAlias = dict[str, Any]  # JSON values, which a checkpoint stores
MAX_UNSIZED_BATCHES = 1_000_000
_OWN_BATCHES = (
    "This data is read as a stream, which makes its own batches. Leave out batch_size and max_rows "
    "(for a quick trial, use max_steps), or pass arrays as (x, y)."
)


class Batches(NamedTuple):
    """Rows on the host that make up consecutive batches."""

    rows: Batch
    batch_size: int


class EndlessError(ValueError):
    """A stream cannot be read to its end before training. The caller adds what to do instead."""


@dataclasses.dataclass(frozen=True)
class FeedRequest:
    """How a data set is to be read.

    Attributes:
        title: What messages call the data set, such as ``"the training data"``.
        is_training: Whether it is the training data.
        columns: The column names that its data frames must have.
        nan_keys: The keys that may hold NaN.
        key: The key that shuffles the rows, or None to keep their order.
        position: Where the first pass begins, which is not the start if a run is resumed.
        first_epoch: How many epochs earlier calls took, from which ``set_epoch`` counts on.
        most_batches: After how many batches a stream without a length is taken to have no end.
        drawer: What calls a sampler that is trained on. Without it, a sampler is drawn once.
        name: The name from which the key of that one draw derives, if it is not the default.
    """

    title: str
    runtime: Runtime
    columns: Columns = ()
    nan_keys: tuple[str, ...] = ()
    batch_size: int | None = None
    key: jax.Array | None = None
    balanced: bool = False
    max_rows: int | None = None
    on_device: bool | None = None
    position: Position = START
    first_epoch: int = 0
    most_batches: int = MAX_UNSIZED_BATCHES
    drawer: Drawer | None = None
    name: str | None = None
    is_training: bool = False


class Feed(abc.ABC):
    """An open data set. Only ``accepts``, ``preview`` and ``blocks`` have no default.

    Attributes:
        unsupported: The options of ``fit`` that do not apply, each with the error's message.
            By default they are those that select rows, so that none is silently ignored.
        checks_itself: Whether it checks the values that ``preview`` shows, as it reads them.
        rows: The number of rows, if they are held in arrays.
        batch_size: The number of rows in a batch, if it is fixed.
        steps: The number of batches in a pass, once that is known.
        draw: The function with which each step draws its own rows, if it does.
        shuffles: Whether any rows can meet in a batch.
        previews_start: Whether ``preview`` shows only the first batches, which may not be typical.
        reads_whole: Whether ``read_once`` covers all rows. It need not when a run is resumed.
        own_rows: Which of the rows this process brought.
        pause: What all processes call now and then while they wait for a loader. It may raise.
    """

    unsupported: ClassVar[Mapping[str, str]] = {
        "batch_size": _OWN_BATCHES,
        "max_rows": _OWN_BATCHES,
        "balanced": "balanced=True samples rows, so it needs arrays and shuffle=True.",
        "reweight": "reweight keeps a factor for each row, so it needs arrays. For a stream, "
        "weight the rows inside a term instead, with weights computed from "
        "jax.lax.stop_gradient(ctx.expected()).",
    }
    checks_itself: ClassVar[bool] = False
    rows: int | None = None
    batch_size: int | None = None
    steps: int | None = None
    draw: Draw | None = None
    shuffles = False
    previews_start = False
    reads_whole = True
    own_rows = slice(None)
    pause: Callable[[], Any] | None = None

    def __init__(self, data: Any, request: FeedRequest) -> None:
        self.data, self.request = data, request
        self.title, self.columns, self.runtime = request.title, request.columns, request.runtime

    @staticmethod
    @abc.abstractmethod
    def accepts(data: Any) -> bool:
        """Whether this kind of feed reads what a user has passed."""

    @staticmethod
    def can_be_shared(data: Any) -> bool:
        """Whether several runs can read the data at once. A loader has only one position."""
        return False

    @classmethod
    def open(cls, data: Any, request: FeedRequest) -> "Feed":
        feed = cls(data, request)
        if not cls.checks_itself:
            with feed.preview() as (rows, _):
                check_data(rows, request.title, request.nan_keys)
        return feed

    @abc.abstractmethod
    def preview(self) -> contextlib.AbstractContextManager[Batches]:
        """Show the rows that are checked before training. It may reword a ``DataError``."""

    @abc.abstractmethod
    def blocks(
        self, at: Position = START, check: CheckFn | None = None
    ) -> Generator[Block, None, None]:
        """Yield the rest of a pass, and mark its ``last`` block. ``block_of`` makes one."""

    def block_of(self, rows: Batch, check: CheckFn | None, last: bool) -> Block:
        """Check a batch's values, and put it on the device. ``check`` is that of ``blocks``."""
        check_data(rows, self.title, self.request.nan_keys)
        if check:
            check(rows, self.title)
        return Block(self.runtime.placement.rows(rows), None, 0, 1, last)

    def end_epoch(self, at: Position) -> None:  # noqa: B027
        """Take note that training has used the last batch of an epoch."""

    def read_once(self) -> Iterator[Batches]:
        """Yield all rows, for statistics such as a mean. Raise ``EndlessError`` if it cannot."""
        with self.preview() as shown:
            yield shown

    def sample_batches(self) -> Iterator[Batches]:
        """Yield batches like those of training, for as long as the caller looks for something."""
        return self.read_once()

    def splits_rows(self) -> bool:
        """Whether a step sees only a part of a fixed set of rows."""
        return self.steps != 1

    def settings(self) -> dict[str, Any]:
        """Return what decides its batches, beside the data and the options of ``fit``."""
        return {}

    def fingerprint(self) -> Fingerprint:
        """Return what a resumed run compares to tell whether this is the same data."""
        return {"checksums": checksums_by_key([part.rows for part in self.read_once()])}

    def changes_since(self, stored: Fingerprint) -> list[str] | None:
        """Return the keys that differ from a stored fingerprint's, or None if it cannot tell.

        It is called only if one of the two fingerprints has no ``checksums`` to compare.
        """
        return None

    def pass_sum(self) -> Sequence[Any] | None:
        """Return JSON values that sum up what has been read, if the fingerprint covers less."""
        return None

    def matches_pass_sum(self, stored: Sequence[Any]) -> bool:
        """Read one pass, and return whether it has the stored ``pass_sum``."""
        return True

    def in_order(self) -> Self:
        """Return a feed that gives each row once, unshuffled."""
        return self

    def passes(self, steps: Sequence[int]) -> list[Block] | None:
        """Return the blocks of the passes that begin at these steps, if they are on the device.

        Each index has a further first axis, with one entry for each pass or a single one for all.
        """
        return None

    def inputs(self) -> Iterator[Batch]:
        """Yield batches that hold at least ``x``, on the device and in order."""
        for block in self.in_order().blocks():
            for number in range(block.start, block.stop):
                yield unpacked(block.batch(number))

    def row_numbers(self, at: Position) -> np.ndarray | None:
        """Return the numbers of the rows in the rest of a pass, if rows have numbers."""
        return None

    def revised(self, block: Block) -> Block:
        """Return a block with any changes that were made to the rows since it was yielded."""
        return block

    def close(self) -> None:  # noqa: B027
        """Release threads and device memory."""


def checksums_by_key(batches: list[Batch]) -> dict[str, int]:
    columns = [named_leaves(batch) for batch in batches]
    return {key: checksum([batch.get(key) for batch in columns]) for key in columns[0]}


def differing_keys(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [key for key in {**then, **now} if then.get(key) != now.get(key)]
