"""Measure the training data as a whole: fit the preprocessing, and find the mean row weight."""

import collections
import contextlib
from collections.abc import Callable, Generator, Iterator, Sized

import numpy as np

from jaxtrain.core.batch.checks import check_some_weight, located
from jaxtrain.core.batch.convert import require_input
from jaxtrain.core.batch.rows import Batch, chunks, joined, row_count, sample, sample_size, take
from jaxtrain.core.batch.whole import holds_whole, separated, unpacked
from jaxtrain.core.model import Model, Preprocess, Statistics
from jaxtrain.core.promotion import as_float
from jaxtrain.core.pytrees import Scalar, is_traced, same_layout, shapes_of, total_bytes
from jaxtrain.core.state import TrainState
from jaxtrain.data.feed import EndlessError, Feed
from jaxtrain.setup.term_checks import preprocessed

MAX_JOINED_BYTES = 2**31
_UNSIZED_BATCHES, _UNSIZED_BYTES = 10_000, 2**28  # that are sampled of a stream without a length


class Survey:
    """Reads a feed no further, and no more often, than its statistics need."""

    def __init__(self, feed: Feed, prepare: Callable[[Batch], Batch] | None) -> None:
        self._feed, self._prepare = feed, prepare
        self._weights: tuple[float, int] | None = None  # their total, and the rows, after a pass
        self.is_partial = False  # whether a result stands only for the rows that were at hand
        self.is_weighted = False  # whether ``mean_weight`` has found row weights

    def statistics(self, preprocess: Preprocess) -> Statistics:
        repair = (
            "So the preprocessing cannot be fitted on it. Give the statistics yourself, as in "
            "jt.preprocess.normalize(mean=, std=)."
        )
        parts = self._rows()
        with located(self._feed.title), _repaired_by(repair), contextlib.closing(parts):
            if preprocess.init_batches:
                return dict(preprocess.init_batches(parts))
            return dict(preprocess.init(_all_at_once(parts)))

    def mean_weight(self, model: Model, previous: TrainState | None) -> Scalar:
        """Return the mean row weight. An endless stream keeps that of the run it continues."""
        with self._feed.preview() as (rows, _):
            rows = next(self._prepared(sample(rows) if self._prepare else rows))
            weight = preprocessed(model, rows).get("weight")
        self.is_weighted = weight is not None
        if weight is None or is_traced(weight):
            return 1.0 if weight is None else as_float(weight).mean()
        is_raw = model.preprocess_fn is None or np.array_equal(weight, rows.get("weight", ()))
        try:
            if self._weights is None or not is_raw:
                with _repaired_by("So its mean row weight is not known. Pass it as mean_weight=."):
                    collections.deque(self._rows(None if is_raw else model), maxlen=0)
        except EndlessError:
            if previous is None or float(previous.mean_weight) == 1:
                raise
            return previous.mean_weight
        assert self._weights is not None
        total, count = self._weights
        if self._feed.reads_whole:
            check_some_weight(total / count, self._feed.title)
        return total / count or 1.0

    def sample_of_all(self, first: Batch) -> Batch:
        """Draw rows evenly from all batches of a stream that are shaped like the rows ``first``.

        A stream without a length may have no end, so only its start is read.
        """
        kept = take(first, slice(0))
        ranks = np.zeros(0)
        generator = np.random.default_rng(0)
        batches = size = 0
        with contextlib.suppress(EndlessError):
            for rows, batch_size in self._feed.read_once():
                if same_layout(shapes_of(rows, 1), shapes_of(first, 1)):
                    kept = joined([kept, rows])
                    ranks = np.append(ranks, generator.random(row_count(rows)))
                    chosen = np.argsort(ranks)[: sample_size(first)]
                    kept, ranks = take(kept, chosen), ranks[chosen]
                batches += row_count(rows) // batch_size
                size += total_bytes(rows)
                is_enough = batches >= _UNSIZED_BATCHES or size >= _UNSIZED_BYTES
                if is_enough and not isinstance(self._feed.data, Sized):
                    break
        return kept

    def _rows(self, model: Model | None = None) -> Generator[Batch, None, None]:
        total, count = 0.0, 0
        for rows in (each for part, _ in self._feed.read_once() for each in self._prepared(part)):
            yield rows
            weight = (rows if model is None else preprocessed(model, rows)).get("weight", 0)
            if not is_traced(weight):
                total += float(np.sum(np.asarray(weight), dtype=np.float64))
                count += row_count(rows)
        self._weights, self.is_partial = (total, count), not self._feed.reads_whole

    def _prepared(self, rows: Batch) -> Iterator[Batch]:
        """Yield the rows as preprocessing gets them. Whole batches come one at a time."""
        if self._prepare is None and not holds_whole(rows):
            require_input(rows)
            yield rows
            return
        is_chunked = not (holds_whole(rows) or is_traced(rows))
        for part in (chunk for _, chunk in chunks(rows)) if is_chunked else separated(rows):
            yield unpacked(self._prepare(part) if self._prepare else part)


def _all_at_once(parts: Iterator[Batch]) -> Batch:
    kept, size = [], 0
    for rows in parts:
        kept.append(rows)
        size += total_bytes(rows)
        if kept[1:] and (
            size > MAX_JOINED_BYTES or not same_layout(shapes_of(rows, 1), shapes_of(kept[0], 1))
        ):
            raise ValueError(
                f"The preprocessing's init takes all rows at once, but this stream's batches "
                f"differ in shape or come to more than {MAX_JOINED_BYTES // 2**30} GiB. Give "
                f"jt.Preprocess an init_batches=, which takes them a part at a time."
            )
    return joined(kept) if kept[1:] else kept[0]


@contextlib.contextmanager
def _repaired_by(repair: str) -> Iterator[None]:
    try:
        yield
    except EndlessError as error:
        raise EndlessError(f"{error} {repair}") from None
