"""Flow matching on a mixture of Gaussians, whose best loss is known, and then on Fashion-MNIST.

    uv run scripts/examples/flow_matching.py --picture samples.png

A point moves on a straight line from noise, at time 0, to a row of the data, at time 1. The model
learns its velocity, and following that from fresh noise gives a sample.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from images import FASHION, read_images
from networks import Layers, dense, layers_of

import jaxtrain as jt

CENTRES, SPREAD = np.array([[-2, -1], [2, -1], [0, 2]], np.float32), 0.3
BATCH, WIDTH, OCTAVES = 256, 512, 4

Batch = dict[str, Any]
Times = Callable[[jax.Array, tuple[int, int]], jax.Array]


def on_the_way(key: jax.Array, batch: Batch, times: Times = jax.random.uniform) -> Batch:
    clean, keys = batch["clean"], jax.random.split(key)
    noise, time = jax.random.normal(keys[0], clean.shape), times(keys[1], (len(clean), 1))
    return {"x": {"point": (1 - time) * noise + time * clean, "time": time}, "y": clean - noise}


def build(model: jt.Model, rate: float, steps: int, times: Times) -> jt.Trainer:
    return jt.Trainer(
        model,
        jt.Objective(lambda ctx: ((ctx.output - ctx.batch["y"]) ** 2).mean(1)),
        optax.adam(optax.cosine_decay_schedule(rate, steps)),
        prepare=functools.partial(on_the_way, times=times),
    )


def waves(time: jax.Array) -> jax.Array:
    angles = np.pi * time * 2.0 ** np.arange(OCTAVES)[None] / 2
    return jnp.hstack([jnp.sin(angles), jnp.cos(angles)])


def plane_velocity(layers: Layers, x: Batch) -> jax.Array:
    return dense(layers, jnp.hstack([x["point"], waves(x["time"])]), jax.nn.silu)


def mixture(rng: np.random.Generator, rows: int) -> Batch:
    return {"clean": rng.choice(CENTRES, rows) + SPREAD * rng.standard_normal((rows, 2), "f")}


def least_loss(rows: int = 2_000_000) -> float:
    """The variance of the velocity given the point and the time, which no model can remove.

    Given its component, a point and its velocity are jointly Gaussian. So the variance has a
    closed form, and only its mean over points and times is estimated from draws.
    """
    rng = np.random.default_rng(0)
    time = (np.arange(rows)[:, None, None] + 0.5) / rows
    variance = (1 - time) ** 2 + (time * SPREAD) ** 2
    offset = time * (rng.choice(CENTRES, rows)[:, None] - CENTRES)
    offset += np.sqrt(variance) * rng.standard_normal((rows, 1, 2))
    posterior = np.exp(-(offset**2).sum(2, keepdims=True) / (2 * variance))
    posterior /= posterior.sum(1, keepdims=True)
    means = CENTRES + (time * SPREAD**2 - (1 - time)) / variance * offset
    between = (posterior * (means - (posterior * means).sum(1, keepdims=True)) ** 2).sum(1)
    return float(between.mean() + (SPREAD**2 / variance).mean())


def on_the_mixture(seed: int) -> None:
    rng, keys = np.random.default_rng(seed), jax.random.split(jax.random.key(seed))
    train, valid, epochs = mixture(rng, 200 * BATCH), mixture(rng, 400_000), 20
    model = jt.from_function(plane_velocity, layers_of(keys[0], [2 + 2 * OCTAVES, 64, 64, 2]))
    trainer = build(model, 1e-2, 200 * epochs, jax.random.uniform)
    result = jt.fit(trainer, train, key=keys[1], epochs=epochs, batch_size=BATCH, progress=False)
    least = least_loss()
    print(f"The least possible loss is {least:.4f}.")
    for size in (7, 256, 10_000, 400_000):
        loss = jt.evaluate(trainer, result.model, valid, batch_size=size)["task"]
        print(f"In batches of {size:6}: {loss:.4f}, or {loss / least - 1:+.1%}", flush=True)


def image_network(key: jax.Array) -> dict[str, Any]:
    keys = jax.random.split(key, 4)
    return {
        "first": layers_of(keys[0], [784 + 2 * OCTAVES, WIDTH]),
        "blocks": [layers_of(own, [WIDTH + 2 * OCTAVES, WIDTH // 2, WIDTH]) for own in keys[1:3]],
        "last": layers_of(keys[3], [WIDTH, 784]),
    }


def image_velocity(params: dict[str, Any], x: Batch) -> jax.Array:
    """The network guesses the clean image, since 784 values of noise would not fit through it."""
    clock = waves(x["time"])
    hidden = dense(params["first"], jnp.hstack([x["point"] * x["time"], clock]))
    for block in params["blocks"]:
        hidden += dense(block, jnp.hstack([jax.nn.standardize(hidden), clock]), jax.nn.silu)
    return (jnp.tanh(dense(params["last"], hidden)) - x["point"]) / (1 - x["time"])


def early_times(key: jax.Array, shape: tuple[int, int]) -> jax.Array:
    """Mostly times at which the item is still undecided."""
    return jax.nn.sigmoid(0.8 * jax.random.normal(key, shape) - 0.8)


def sample(model: jt.Model, noise: jax.Array, steps: int = 20) -> jax.Array:
    """Follow the velocity from time 0 to 1, by Euler's method."""
    point = noise
    for time in np.arange(steps) / steps:
        point += model({"point": point, "time": jnp.full((len(noise), 1), time)}) / steps
    return point


def on_images(seed: int, folder: Path, epochs: int, picture: Path) -> None:
    from matplotlib.image import imsave

    rows = read_images(folder, "train")[0].reshape(-1, 784) / np.float32(127.5) - 1
    train, valid = ({"clean": part} for part in np.split(rows, [225 * BATCH]))
    keys = jax.random.split(jax.random.key(seed), 3)
    model = jt.from_function(image_velocity, image_network(keys[0]))
    trainer = build(model, 2e-3, 225 * epochs, early_times)
    valid = jt.Validation(valid, before=True)
    result = jt.fit(trainer, train, valid=valid, key=keys[1], epochs=epochs, batch_size=BATCH)
    losses = result.validations["valid/task"]
    print(f"Validation loss on images: {losses[0]:.3f} before, and {losses[-1]:.3f} after.")
    samples = np.asarray(sample(result.model, jax.random.normal(keys[2], (4 * 12, 784))))
    grid = samples.reshape(4, 12, 28, 28).transpose(0, 2, 1, 3).reshape(4 * 28, 12 * 28)
    imsave(picture, grid.repeat(2, 0).repeat(2, 1), cmap="gray_r", vmin=-1, vmax=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=FASHION, help="a folder of MNIST-format files")
    parser.add_argument("--picture", type=Path, help="also train on images, and draw samples here")
    parser.add_argument("--epochs", type=int, default=8, help="on the images")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    on_the_mixture(arguments.seed)
    if arguments.picture:
        on_images(arguments.seed, arguments.data, arguments.epochs, arguments.picture)


if __name__ == "__main__":
    main()
