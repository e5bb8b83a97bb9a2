"""Train a Flax NNX network on Fashion-MNIST (Zalando Research), stopping on a validation split.

    uv run scripts/examples/fashion_mnist.py

The test images are used once, at the end.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from images import FASHION, read_images

import jaxtrain as jt


def network(rngs: nnx.Rngs) -> nnx.Module:
    layers = []
    for before, after in [(1, 16), (16, 32)]:
        conv = nnx.Conv(before, after, (3, 3), use_bias=False, rngs=rngs)
        layers += [conv, jt.max_pool, nnx.BatchNorm(after, momentum=0.9, rngs=rngs), nnx.relu]
    return nnx.Sequential(
        *layers,
        lambda x: x.reshape(len(x), -1),
        nnx.Linear(7 * 7 * 32, 128, rngs=rngs),
        nnx.relu,
        nnx.Dropout(0.3, rngs=rngs),
        nnx.Linear(128, 10, rngs=rngs),
    )


def make_trainer() -> jt.Trainer:
    kernels = jt.penalties.l2(lambda path, array: array.ndim >= 2)
    return jt.Trainer(
        jt.from_nnx(network(nnx.Rngs(0))),
        jt.Objective(jt.losses.cross_entropy()).add("l2", kernels, mu=1e-4),
        optax.adam(1e-3),
        metrics={"accuracy": jt.metrics.accuracy()},
        preprocess=jt.preprocess.normalize(),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=FASHION, help="the folder of the four files")
    parser.add_argument("--run-dir", type=Path, help="save here, and resume from here")
    arguments = parser.parse_args()
    x, y = read_images(arguments.data, "train")
    train, valid = np.split(np.random.default_rng(0).permutation(len(x)), [55_000])

    trainer = make_trainer()
    result = jt.fit(
        trainer,
        (x[train, ..., None], y[train]),
        valid=(x[valid, ..., None], y[valid]),
        key=jax.random.key(0),
        epochs=30,
        batch_size=128,
        stop=jt.EarlyStopping(patience=3),
        run_dir=arguments.run_dir,
    )
    x, y = read_images(arguments.data, "t10k")
    accuracy = jt.evaluate(trainer, result.model, (x[..., None], y), batch_size=500)["accuracy"]
    print(f"{result}\ntest accuracy {accuracy:.4f}, {sum(result.history['seconds']):.0f} s")


if __name__ == "__main__":
    main()
