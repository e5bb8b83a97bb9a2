"""Call a sampler's function."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxtrain.core.arguments import call_with_optional, wants
from jaxtrain.core.batch.convert import as_batch
from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.digests import digest_of
from jaxtrain.core.model import STATIC, Model, with_constant_outputs
from jaxtrain.core.pytrees import as_arrays
from jaxtrain.core.sampler import Sampler


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Draw:
    """A sampler, as an argument of compiled programs.

    Attributes:
        contents: A digest of what it computes, with the arrays that it closes over. A program that
            was compiled before those changed is thus not used again.
    """

    fn: Callable[..., Any] = dataclasses.field(metadata=STATIC)
    title: str = dataclasses.field(metadata=STATIC)
    every: int = dataclasses.field(default=1, metadata=STATIC)
    contents: int = dataclasses.field(default=0, metadata=STATIC)

    @property
    def takes_model(self) -> bool:
        return wants(self.fn, 1, "model")

    def __call__(self, key: jax.Array, model: Model | None) -> Batch:
        try:
            rows = call_with_optional(self.fn, [key], model=model)
            if not isinstance(rows, dict | tuple) and hasattr(rows, "shape"):
                raise TypeError("draw returned a bare array. Return a batch: {'x': points}.")
            return as_batch(rows)
        except Exception as error:
            error.add_note(
                f"This is in the function that draws {self.title}, which is called as "
                f"draw({'key, model' if self.takes_model else 'key'}) and compiled. Draw with "
                f"jax.random, and return arrays of a fixed shape."
            )
            raise


class Drawer(NamedTuple):
    """Calls samplers outside the training step, with a model and a compiled program."""

    model: Model
    program: Callable[[Draw, jax.Array, Model | None], Batch]

    def prepared(self, sampler: Sampler, title: str) -> Draw:
        """Return a sampler as a ``Draw``. Refuse one that does not depend on its key alone."""
        draw = Draw(sampler.draw, title, int(sampler.every))
        if (contents := draw_digest(draw, self.model)) != draw_digest(draw, self.model):
            raise ValueError(
                f"The function that draws {title} gives another result each time that it is called "
                f"with the same key, as it would with numpy.random or an iterator. It is compiled "
                f"once, so every step would repeat that call. Draw with jax.random and the key. To "
                f"train on batches that are made outside JAX, pass an iterable of them."
            )
        return dataclasses.replace(draw, contents=contents)

    def __call__(self, draw: Draw, key: jax.Array) -> Batch:
        return jax.device_get(self.program(draw, key, self.model if draw.takes_model else None))


def draw_digest(draw: Draw, model: Model) -> int:
    """Return a digest of the function as it would be traced now, without the model's own code."""
    is_jitted = hasattr(draw.fn, "lower") and hasattr(draw.fn, "__wrapped__")
    uncached = dataclasses.replace(draw, fn=draw.fn.__wrapped__) if is_jitted else draw  # type: ignore[attr-defined]
    stand_in = jax.eval_shape(as_arrays, with_constant_outputs(model)) if draw.takes_model else None
    try:
        return int(digest_of(lambda own: uncached(jax.random.key(0), own), stand_in), 16) % 2**31
    except Exception:  # it recurs where the function is used
        return 0
