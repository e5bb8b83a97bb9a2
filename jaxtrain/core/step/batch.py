"""The batch stage: put the rows on the device and augment them."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxtrain.core.batch.convert import as_batch
from jaxtrain.core.batch.rows import Batch, split_sources
from jaxtrain.core.jaxprs import named_part
from jaxtrain.core.keys import derive
from jaxtrain.core.model import Model, as_inputs
from jaxtrain.core.promotion import as_float
from jaxtrain.core.state import TrainState

Augment: TypeAlias = Callable[[jax.Array, Batch], Batch]


@dataclasses.dataclass(frozen=True)
class BlendingAugment:
    """An augmentation that declares that it blends rows, which masked labels cannot bear."""

    augment: Augment

    def __call__(self, key: jax.Array, batch: Batch) -> Batch:
        return self.augment(key, batch)


def training_batch(
    model: Model, names: Collection[str], augment: Augment | None, state: TrainState, data: Any
) -> tuple[Batch, jax.Array]:
    """The augmented batch with the sources of these names, and the key of this step's draws."""
    key, batch = derive(state.key, "step", state.step), device_batch(model, names, data)
    if augment is None:
        return batch, key
    own, sources = split_sources(batch, names)
    with named_part("augment"):
        augmented = augment(derive(key, "augment"), dict(own))
    if not isinstance(augmented, Mapping) or not augmented.keys() >= own.keys():
        raise TypeError(
            f"augment must return a batch with all of the keys {sorted(own)}, such as "
            f"{{**batch, 'x': new_x}}."
        )
    return as_batch(augmented) | sources, key


def device_batch(model: Model, names: Collection[str], data: Any) -> Batch:
    own, sources = split_sources(as_batch(data, names), names)
    return device_rows(model, own) | {n: device_rows(model, rows) for n, rows in sources.items()}


def device_rows(model: Model, rows: Batch) -> Batch:
    """``rows`` as terms see them: JAX arrays, with images and weights as floats."""
    rows = jax.tree.map(jnp.asarray, rows) | {"x": as_inputs(model, rows["x"])}
    if "weight" in rows:
        rows["weight"] = as_float(rows["weight"])
    return rows
