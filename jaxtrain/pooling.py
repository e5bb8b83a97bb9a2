"""Max pooling whose gradient is fast on a CPU."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp

from jaxtrain.core.arguments import check_count

_MOST_ENTRIES = 125  # of a window, which is unrolled


def max_pool(
    x: jax.Array, size: int | tuple[int, ...] = 2, *, channels_first: bool = False
) -> jax.Array:
    """Max pooling of ``[rows, height, width, channels]``, with a gradient that is fast on a CPU.

    The values and gradients equal those of Flax's ``max_pool(x, size, strides=size)``: windows do
    not overlap, an incomplete window is dropped, and the first of several equal entries gets the
    gradient. A tuple as ``size`` gives a window with that many axes, which are those just before
    the channels. With ``channels_first``, the window is on the last axes instead, as for Equinox's
    ``[channels, height, width]``.

    >>> jt.max_pool(jnp.zeros((5, 28, 28, 3))).shape
    (5, 14, 14, 3)
    """
    x = jnp.asarray(x)
    window = size if isinstance(size, tuple) else (size, size)
    if channels_first and x.ndim >= len(window):
        return max_pool(x[None, ..., None], window)[0, ..., 0]
    if x.ndim < len(window) + 2:
        raise ValueError(
            f"A window of {window} needs [rows, ..., channels] with {len(window)} axes between, "
            f"but x has the shape {x.shape}. Add a batch axis and move the channels last, or pass "
            f"channels_first=True."
        )
    for width in window:
        check_count("size", width)
    check_count("The entries of a window", math.prod(window), most=_MOST_ENTRIES)
    first_axis = x.ndim - len(window) - 1
    pairs = [(n // width, width) for n, width in zip(x.shape[first_axis:-1], window, strict=True)]
    x = x[..., *(slice(count * width) for count, width in pairs), :]
    x = x.reshape(*x.shape[:first_axis], *itertools.chain(*pairs), x.shape[-1])
    entries = []
    for corner in itertools.product(*map(range, window)):
        index = (s for n in corner for s in (slice(None), slice(n, n + 1)))
        entries.append(jax.lax.stop_gradient(x)[..., *index, :])
    largest, first = functools.reduce(jnp.maximum, entries), jnp.int8(0)
    for number, entry in reversed(list(enumerate(entries))):
        first = jnp.where((entry == largest) | (entry != entry), jnp.int8(number), first)
    axes = range(first_axis + 1, x.ndim - 1, 2)
    shape = [length if axis in axes else 1 for axis, length in enumerate(x.shape)]
    numbers = jnp.arange(len(entries), dtype=jnp.int8).reshape(shape)
    return jnp.where(first == numbers, x, jnp.zeros((), x.dtype)).sum(axes, dtype=x.dtype)
