"""The batch stage: put the rows on the device, augment them and prepare them."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxtrain.core.batch.convert import as_batch
from jaxtrain.core.batch.rows import Batch, split_sources
from jaxtrain.core.batch.whole import repacked, unpacked
from jaxtrain.core.digests import digest_of
from jaxtrain.core.jaxprs import digest_scope
from jaxtrain.core.keys import derive
from jaxtrain.core.model import Model, as_inputs
from jaxtrain.core.promotion import as_float

Augment: TypeAlias = Callable[[jax.Array, Batch], Batch]


@dataclasses.dataclass(frozen=True)
class BlendingAugment:
    """An augmentation that declares that it blends rows, which masked labels cannot bear."""

    augment: Augment

    def __call__(self, key: jax.Array, batch: Batch) -> Batch:
        return self.augment(key, batch)


def transformed(
    what: str,
    function: Augment | None,
    key: jax.Array,
    model: Model,
    batch: Batch,
    sources: Collection[str] = (),
) -> Batch:
    """Apply a user's ``augment`` or ``prepare`` to a batch's own rows, with a key of its own."""
    if function is None:
        return batch
    own, others = split_sources(batch, sources)
    return device_rows(model, changed_by(what, function, key, own)) | others


def changed_by(what: str, function: Augment, key: jax.Array, rows: Batch) -> Batch:
    """Return what the function makes of the rows, unless it loses some of their keys."""
    given = unpacked(rows)
    with digest_scope(what):
        changed = function(derive(key, what), given.copy())
    needed = {"x"} if what == "prepare" else given.keys()
    if not isinstance(changed, Mapping) or not changed.keys() >= needed:
        raise TypeError(
            f"{what} must return a batch with all of the keys {sorted(needed)}, such as "
            f"{{**batch, 'x': new_x}}."
        )
    if "weight" in given and "weight" not in changed:
        raise ValueError(
            f"{what} drops the row weights. Return them too, as {{**batch, 'x': x}} does."
        )
    return repacked(changed, rows)


def require_steady(prepare: Callable[..., Batch], *arguments: Any) -> None:
    if len({digest_of(prepare, *arguments) for _ in range(2)}) > 1:
        raise ValueError(
            "prepare gives other shapes or values each time that it is called with the same key, "
            "as it would with numpy.random. It is compiled once, so every step would repeat that "
            "call. Draw with jax.random and the key, and return arrays of a fixed shape."
        )


def device_batch(model: Model, names: Collection[str], data: Any) -> Batch:
    own, sources = split_sources(as_batch(data, names), names)
    return device_rows(model, own) | {n: device_rows(model, rows) for n, rows in sources.items()}


def device_rows(model: Model, rows: Batch) -> Batch:
    """``rows`` as terms see them: JAX arrays, with images and weights as floats."""
    rows = jax.tree.map(jnp.asarray, rows)
    if "x" in rows:
        rows["x"] = as_inputs(model, rows["x"])
    if "weight" in rows:
        rows["weight"] = as_float(rows["weight"])
    return rows
