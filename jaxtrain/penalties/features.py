"""How a penalty is told which of the model's features to read."""

from collections.abc import Callable
from typing import TypeAlias

import jax

from jaxtrain.core.batch.rows import is_whole, row_count
from jaxtrain.core.promotion import users_call
from jaxtrain.core.terms.context import Context

FeaturesFn: TypeAlias = Callable[[Context], jax.Array]


def reader(features: str | FeaturesFn) -> FeaturesFn:
    """A function ``ctx -> [rows, d]``, from a feature's name or any function of ``ctx``.

    Under a mask of positions, its axes take the place of the rows.
    """
    if not (isinstance(features, str) or callable(features)):
        raise TypeError(
            f"features must be the name of one of the model's features, or a function such as "
            f"lambda ctx: ctx.features['hidden']; got {features!r}."
        )

    def read(ctx: Context) -> jax.Array:
        array = ctx.features[features] if isinstance(features, str) else users_call(features, ctx)
        if array is None:
            raise ValueError(
                "features gives None. Under jt.across, that is an array whose rows differ in shape "
                "between the batch and the source. Pool it to one size within the model."
            )
        count = len(array) if is_whole(ctx.batch) else row_count(ctx.batch)
        rows = (count,) if ctx.mask is None else ctx.mask.shape
        if getattr(array, "shape", ())[: len(rows)] != rows:
            shapes = jax.tree.map(jax.numpy.shape, array)
            raise ValueError(
                f"features has shape {shapes}. Give one array whose first axes are {rows}."
            )
        return array.reshape(*rows, -1)

    return read
