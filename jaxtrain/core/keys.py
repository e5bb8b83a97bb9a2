"""Every draw derives from the run's key, a step and a stable name."""

import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.pytrees import PyTree, is_key


def as_key(key: Any) -> jax.Array:
    """Accept one typed key, or the raw pair that ``jax.random.PRNGKey`` makes."""
    if isinstance(key, jax.Array | np.ndarray):
        if isinstance(key, jax.Array) and is_key(key):
            if key.shape != ():
                raise ValueError(f"key holds {key.size} keys. Pass one, such as key[0].")
            return key
        if key.dtype == np.uint32 and key.shape == (2,):
            return jax.random.wrap_key_data(jnp.asarray(key))
    seed = key if isinstance(key, int | np.integer) else "seed"
    raise TypeError(
        f"key must be a JAX random key, not a seed; got {key!r}. Pass jax.random.key({seed})."
    )


def _number(name: str) -> np.uint32:
    digest = hashlib.blake2s(name.encode(), digest_size=4).digest()
    return np.uint32(int.from_bytes(digest, "little"))


def derive(key: jax.Array, name: str, step: jax.Array | int | None = None) -> jax.Array:
    """The key of the stream ``name``, at ``step`` if given. No other stream affects it."""
    key = jax.random.fold_in(key, _number(name))
    return key if step is None else jax.random.fold_in(key, step)


def evaluation_key(number: jax.Array | int) -> jax.Array:
    """Return the key of the batch with this number, which is the same in every evaluation."""
    first = jax.random.key(0)
    return jnp.where(number == 0, first, derive(first, "evaluation", number))


def key_of_values(tree: PyTree) -> jax.Array:
    """Return a key that depends on the arrays' values and on their order."""
    total = jnp.uint32(0)
    for leaf in jax.tree.leaves(tree):
        bits = jax.lax.bitcast_convert_type(jnp.real(leaf).astype(np.float32).ravel(), np.uint32)
        total += (
            (bits ^ bits >> 16) * jax.random.bits(jax.random.key(0), bits.shape, np.uint32)
        ).sum(dtype=np.uint32)
    return derive(jax.random.key(0), "values", total)


def host_generator(key: jax.Array, name: str, step: int) -> np.random.Generator:
    """``derive`` for draws on the host, where shuffling is far cheaper than on a CPU device."""
    words = np.asarray(jax.random.key_data(key)).tolist()
    return np.random.default_rng([*words, int(_number(name)), step])
