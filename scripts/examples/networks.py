"""A small network for the example scripts, as a plain function."""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

import jaxtrain as jt

Layers = list[tuple[jax.Array, jax.Array]]


def layers_of(key: jax.Array, sizes: Sequence[int]) -> Layers:
    """Xavier-uniform weights and zero biases."""
    draw, shapes = jax.nn.initializers.xavier_uniform(), list(itertools.pairwise(sizes))
    keys = jax.random.split(key, len(shapes))
    return [(draw(k, shape), jnp.zeros(shape[1])) for k, shape in zip(keys, shapes, strict=True)]


def dense(
    layers: Layers, x: jax.Array, activation: Callable[[jax.Array], jax.Array] = jax.nn.relu
) -> jax.Array:
    """Apply the layers, with the activation between them."""
    for w, b in layers[:-1]:
        x = activation(x @ w + b)
    return x @ layers[-1][0] + layers[-1][1]


def mlp(
    key: jax.Array,
    sizes: Sequence[int],
    activation: Callable[[jax.Array], jax.Array] = jax.nn.relu,
) -> jt.Model:
    """A model of dense layers. The last hidden layer is the feature "hidden"."""

    def apply(layers: Layers, x: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
        for w, b in layers[:-1]:
            x = activation(x @ w + b)
        return x @ layers[-1][0] + layers[-1][1], {"hidden": x}

    return jt.from_function(apply, layers_of(key, sizes), features=True)
