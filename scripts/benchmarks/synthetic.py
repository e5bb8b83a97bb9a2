"""The benchmark's models and a ResNet-18, as plain functions on random data: no files needed."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxtrain as jt


class Workload(NamedTuple):
    shapes: list[tuple[int, ...]]
    forward: Callable[..., jax.Array]  # (layers, x)
    row: tuple[int, ...]
    batch: int
    steps: int
    precision: str | None = None

    def data(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(0)
        return rng.random((rows, *self.row), np.float32), rng.integers(10, size=rows, dtype="i4")

    def params(self, key: jax.Array) -> Any:
        draw, keys = jax.nn.initializers.lecun_normal(), jax.random.split(key, len(self.shapes))
        return [(draw(k, s), jnp.zeros(s[-1])) for k, s in zip(keys, self.shapes, strict=True)]

    def trainer(self, key: jax.Array, mu: float = 1e-3) -> jt.Trainer:
        objective = jt.Objective(jt.losses.cross_entropy())
        objective = objective.add("logits", jt.penalties.spectral_decoupling(), mu)
        model = jt.from_function(self.forward, self.params(key))
        return jt.Trainer(model, objective, optax.adam(1e-3), precision=self.precision)


def conv(x: jax.Array, w: jax.Array, stride: int = 1) -> jax.Array:
    axes = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, w, (stride, stride), "SAME", dimension_numbers=axes)


def stack(layers: Any, x: jax.Array) -> jax.Array:
    for w, b in layers[:-1]:
        x = jax.nn.relu(x @ w + b) if w.ndim == 2 else jt.max_pool(jax.nn.relu(conv(x, w) + b))
    return x.reshape(len(x), -1) @ layers[-1][0] + layers[-1][1]


def resnet(layers: Any, x: jax.Array) -> jax.Array:
    """For 32 x 32 images, normalised by each batch's statistics. It is only ever trained."""
    remaining = iter(layers)

    def normed(x: jax.Array, stride: int = 1) -> jax.Array:
        w, b = next(remaining)
        return jax.nn.standardize(conv(x, w, stride).astype("f4"), (0, 1, 2)).astype(x.dtype) + b

    x = jax.nn.relu(normed(x))
    for before, after in BLOCKS:
        y = normed(jax.nn.relu(normed(x, after // before)))
        x = jax.nn.relu(y + (x if before == after else normed(x, 2)))
    w, b = next(remaining)
    return x.mean((1, 2)) @ w + b


BLOCKS = list(itertools.pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512]))
_KERNELS = [
    shape for a, b in BLOCKS for shape in [(3, 3, a, b), (3, 3, b, b), *[(1, 1, a, b)] * (a != b)]
]
WORKLOADS = {
    "tabular": Workload([(32, 64), (64, 64), (64, 10)], stack, (32,), 64, 1000),
    "mlp": Workload([(784, 256), (256, 10)], stack, (784,), 128, 468),
    "cnn": Workload([(3, 3, 1, 16), (3, 3, 16, 32), (1568, 10)], stack, (28, 28, 1), 128, 100),
    "resnet": Workload(
        [(3, 3, 3, 64), *_KERNELS, (512, 10)], resnet, (32, 32, 3), 256, 50, "bfloat16"
    ),
}
