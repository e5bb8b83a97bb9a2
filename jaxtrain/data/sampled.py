"""Feed training steps that draw their own rows."""

import contextlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from jaxtrain.core.batch.checks import check_data
from jaxtrain.core.batch.rows import row_count
from jaxtrain.core.keys import derive
from jaxtrain.core.model import UnfittedError
from jaxtrain.core.sampler import Sampler
from jaxtrain.data.arrays import ArrayFeed
from jaxtrain.data.block import Block, CheckFn
from jaxtrain.data.draw import Draw
from jaxtrain.data.feed import Batches, Feed, FeedRequest, Fingerprint
from jaxtrain.data.position import START, Position

_BLOCK_STEPS = 1024  # whatever an epoch's length, so that one compiled loop serves all
_SAMPLE_DRAWS = 32
_REPAIRS = {
    "batch_size": ", and draw that many rows. For validation, use Validation(batch_size=)",
    "max_rows": ". For a quick trial, use max_steps",
    "shuffle": ". To keep the same points for n steps, use jt.Sampler(draw, every=n)",
    "balanced": ", and draw equally many rows of each group",
    "reweight": ", and return a 'weight' for each row from draw(key, model)",
}


class SamplerFeed(Feed):
    """Its blocks hold no rows and only count steps, each of which calls ``draw``."""

    unsupported: ClassVar[Mapping[str, str]] = {
        name: f"{name}= does not apply to a jt.Sampler, which draws each batch itself. Leave it "
        f"out{repair}."
        for name, repair in _REPAIRS.items()
    }
    draw: Draw
    steps: int

    def __init__(self, data: Sampler, request: FeedRequest) -> None:
        super().__init__(data, request)
        assert request.drawer
        self._drawer, self.steps = request.drawer, int(data.steps)
        self.draw = self._drawer.prepared(data, self.title)
        self._key = derive(jax.random.key(0), "first")  # not the draw that validation gets
        try:
            rows = self._drawer(self.draw, self._key)
        except UnfittedError:
            raise ValueError(
                "preprocess= is fitted on the sampler's first draw, but this sampler calls the "
                "model, which needs the preprocessing first. Scale the inputs within the model, or "
                "give preprocess= a plain function of the batch."
            ) from None
        check_data(rows, self.title, request.nan_keys)
        self._example, self.batch_size = Batches(rows, row_count(rows)), row_count(rows)
        self._index = self.runtime.placement.replicated(np.arange(_BLOCK_STEPS, dtype=np.int32))

    @staticmethod
    def accepts(data: Any) -> bool:
        return isinstance(data, Sampler)

    can_be_shared = staticmethod(ArrayFeed.can_be_shared)

    @classmethod
    def open(cls, data: Sampler, request: FeedRequest) -> Feed:
        """Where a model is measured and not trained, a sampler stands for one fixed draw."""
        if request.drawer:
            return cls(data, request)
        if (draw := Draw(data.draw, request.title)).takes_model:
            raise ValueError(
                f"The sampler given as {request.title} depends on the model, so each model would "
                f"be evaluated on different points. Pass fixed points, or a jt.Sampler whose draw "
                f"takes only a key."
            )
        with request.runtime.placement.inactive():
            key = jax.random.key(0)
            rows = draw(derive(key, f"set/{request.name}") if request.name else key, None)
        return ArrayFeed(rows, request)

    def preview(self) -> contextlib.AbstractContextManager[Batches]:
        """Show one draw, the same in every run, which stands for them all."""
        return contextlib.nullcontext(self._example)

    def blocks(
        self, at: Position = START, check: CheckFn | None = None
    ) -> Generator[Block, None, None]:
        for first in range(at.batches - at.batches % _BLOCK_STEPS, self.steps, _BLOCK_STEPS):
            stop = min(_BLOCK_STEPS, self.steps - first)
            yield Block(
                {}, self._index, max(0, at.batches - first), stop, first + stop == self.steps
            )

    def passes(self, steps: Sequence[int]) -> list[Block] | None:
        index: Any = np.arange(self.steps, dtype=np.int32)[None]
        return [Block({}, index, 0, self.steps, last=True)]

    def sample_batches(self) -> Iterator[Batches]:
        for number in range(_SAMPLE_DRAWS):
            yield self._example._replace(
                rows=self._drawer(self.draw, jax.random.fold_in(self._key, number))
            )

    def splits_rows(self) -> bool:
        return False

    def settings(self) -> dict[str, Any]:
        return {"steps": self.steps, "every": self.draw.every}

    def fingerprint(self) -> Fingerprint:
        """Return no checksums, because the sampler's function is compared with the traced step."""
        return {"checksums": {}}
