"""All rows that a step draws for itself: those of the sources, and of a sampler."""

import dataclasses
import functools
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.jaxprs import digest_scope
from jaxtrain.core.keys import derive
from jaxtrain.core.model import Model
from jaxtrain.core.pytrees import as_arrays, same_layout
from jaxtrain.core.state import Drawn, TrainState, live_model
from jaxtrain.data.draw import Draw
from jaxtrain.data.sources import SourceFeed

_OWN = "train"  # with ``source/<name>``, it names a stream of keys and an entry of a checkpoint


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Draws:
    """``own`` draws the training rows, if a sampler gives them."""

    own: Draw | None
    sources: dict[str, SourceFeed]

    @property
    def samplers(self) -> dict[str, Draw]:
        draws = {_OWN: self.own} | {f"source/{n}": s.sampler for n, s in self.sources.items()}
        return {stream: draw for stream, draw in draws.items() if draw}

    def __call__(
        self, model: Model, state: TrainState, due: Collection[str] | None = None
    ) -> tuple[TrainState, Batch]:
        """The rows of the step that starts from ``state``, and ``state`` with those that it keeps.

        ``due`` names the kept batches that are drawn anew, if that is known. It spares a ``cond``.
        """
        model, rows, kept = live_model(model, state), {}, {}
        for stream, draw in self.samplers.items():
            with digest_scope("sampler" if stream == _OWN else "source"):
                if draw.every == 1:
                    rows[stream] = draw(derive(state.key, stream, state.step), model)
                else:
                    kept[stream] = _kept(draw, stream, model, state, due)
                    rows[stream] = kept[stream].rows
        batch = dict(rows.get(_OWN, {}))
        with digest_scope("source"):
            for name, source in self.sources.items():
                stream = f"source/{name}"
                key = derive(state.key, stream)
                batch[name] = rows[stream] if source.sampler else source.batch(key, state.step)
        return state.replace(drawn=kept or None), batch

    def waits(self, state: TrainState, step: int) -> dict[str, int]:
        """For each kept batch, how many more steps it serves."""
        return {
            stream: draw.every - step % draw.every
            if np.asarray(kept.label).tolist() == [step // draw.every, draw.every, draw.contents]
            else 0
            for stream, kept in (state.drawn or {}).items()
            for draw in [self.samplers[stream]]
        }

    def first_kept(self, example: Batch, previous: TrainState | None) -> dict[str, Drawn] | None:
        """Return placeholders for the draws that serve several steps, or those of ``previous``.

        A placeholder's label matches no step, so the first step replaces it.
        """
        examples = {_OWN: example} | {f"source/{n}": s.rows for n, s in self.sources.items()}
        before = (previous and previous.drawn) or {}
        kept = {}
        for stream, draw in self.samplers.items():
            if draw.every > 1:
                rows = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), examples[stream])
                blank, old = Drawn(rows, np.zeros(3, np.int32)), before.get(stream)
                kept[stream] = old if old and _is_alike(old, blank) else blank
        return kept or None


def _kept(
    draw: Draw, stream: str, model: Model, state: TrainState, due: Collection[str] | None
) -> Drawn:
    assert state.drawn is not None
    old, number = state.drawn[stream], state.step // draw.every
    label = jnp.stack([number, jnp.int32(draw.every), jnp.int32(draw.contents)])
    anew = functools.partial(_anew, draw, derive(state.key, stream, number), model, label)
    if due is None:
        return jax.lax.cond((old.label == label).all(), lambda: old, anew)
    return anew() if stream in due else old


def _anew(draw: Draw, key: jax.Array, model: Model, label: jax.Array) -> Drawn:
    return Drawn(as_arrays(draw(key, model)), label)


def _is_alike(a: Drawn, b: Drawn) -> bool:
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return same_layout(a, b) and all(x.dtype == y.dtype for x, y in pairs)
