"""Give inputs to a model that computes in half precision, without rounding them too early.

bfloat16 holds whole numbers only up to 256, and a float column may hold ids, years or a diffusion
step. So inputs keep their values, and become weakly typed, as Python's floats are. By JAX's rules
of promotion they then take the half-precision type where they first meet a parameter.
"""

import contextlib
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxtrain.core.pytrees import PyTree, cast_floats, is_float

T = TypeVar("T")
_IMAGE_AXES, _SEQUENCE_AXES = 4, 3


def with_inputs_in(
    dtype: jax.typing.DTypeLike | None, apply: Callable[[PyTree], T], x: PyTree
) -> T:
    """Call ``apply(x)`` for a pass in ``dtype``. Images are rounded at once.

    The functions of ``jax.lax``, such as its convolution, do not promote. A model that gives its
    input straight to one raises a ``TypeError``, and gets its sequences rounded, or else all of it.
    """
    if dtype is None:
        return apply(x)
    for axes in (_IMAGE_AXES, _SEQUENCE_AXES) if jnp.dtype(dtype).itemsize < 4 else ():
        given = jax.tree.map(lambda a, axes=axes: _input(a, dtype, a.ndim >= axes), x)
        with contextlib.suppress(TypeError):
            return apply(given)
    return apply(cast_floats(x, dtype))


def _input(values: jax.Array, dtype: jax.typing.DTypeLike, is_rounded: bool) -> jax.Array:
    if is_rounded or values.dtype == dtype or not is_float(values):
        return cast_floats(values, dtype)
    weak = jnp.broadcast_to(0.0, values.shape, out_sharding=jax.typeof(values).sharding)
    return weak.at[...].set(values.astype(weak.dtype))
