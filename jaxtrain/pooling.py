"""Max pooling whose gradient is fast on a CPU."""

import functools
import itertools

import jax
import jax.numpy as jnp

from jaxtrain.core.arguments import check_count

_MOST_ENTRIES = 125  # of a window, which is unrolled


def max_pool(x: jax.Array, size: int = 2) -> jax.Array:
    """The largest entry of each window of ``[rows, ..., channels]``, ``size`` wide on middle axes.

    Values and gradients equal those of Flax's ``max_pool(x, (size, size), (size, size))``: windows
    do not overlap, a remainder is dropped, and of equal entries the first gets the gradient.

    >>> jt.max_pool(jnp.zeros((5, 28, 28, 3))).shape
    (5, 14, 14, 3)
    """
    axes = x.ndim - 2
    if axes < 1:
        raise ValueError(f"max_pool takes [rows, height, ..., channels], not {x.shape}. Add axes.")
    check_count("size", size, most=int(_MOST_ENTRIES ** (1 / axes) + 1e-9))
    counts = [length // size for length in x.shape[1:-1]]
    x = x[:, *(slice(count * size) for count in counts)]
    x = x.reshape(x.shape[0], *(n for count in counts for n in (count, size)), x.shape[-1])
    entries = [
        jax.lax.stop_gradient(x)[:, *(s for n in place for s in (slice(None), slice(n, n + 1)))]
        for place in itertools.product(range(size), repeat=axes)
    ]
    largest, first = functools.reduce(jnp.maximum, entries), jnp.int8(0)
    for number, entry in reversed(list(enumerate(entries))):
        first = jnp.where((entry == largest) | (entry != entry), jnp.int8(number), first)
    numbers = jnp.arange(size**axes, dtype=jnp.int8).reshape(1, *[1, size] * axes, 1)
    return jnp.where(first == numbers, x, 0).sum(range(2, x.ndim - 1, 2), dtype=x.dtype)
