"""Train on coloured digits, with and without the IRM penalty. Nothing is downloaded.

    uv run scripts/quickstart.py

In training, a digit's colour predicts its target better than its shape does. In the test set
the colours are reversed. Shape alone can reach an accuracy of 0.75.
"""

import argparse
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "examples"))  # for the images and the network

import jax
import numpy as np
import optax
from images import Rows, coloured
from networks import mlp
from sklearn.datasets import load_digits

import jaxtrain as jt


def digits(seed: int) -> tuple[Rows, Rows]:
    rng = np.random.default_rng(seed)
    images, labels = load_digits(return_X_y=True)
    seen, unseen = np.split(rng.permutation(len(images)), [1400])
    train, test = rng.choice(seen, 20_000), rng.choice(unseen, 10_000)
    return (
        coloured(images[train] / 16, labels[train], [0.2, 0.1], rng),
        coloured(images[test] / 16, labels[test], [0.9], rng),
    )


def trainers(key: jax.Array) -> dict[str, jt.Trainer]:
    model, task = mlp(key, [128, 64, 64, 1]), jt.losses.binary_cross_entropy()
    plain = jt.Objective(task).add("l2", jt.penalties.l2(), mu=1e-3)
    # From step 190 IRM weighs 1e4 and the loss is divided by 1e4: the other terms shrink instead.
    invariant = (
        jt.Objective(task, task_weight=jt.mu.anneal(1e-4, at_step=190))
        .add("l2", jt.penalties.l2(), mu=jt.mu.anneal(1e-7, at_step=190, before=1e-3))
        .add("irm", jt.penalties.irm(groups=2), mu=1.0)
    )
    metrics = {"accuracy": jt.metrics.accuracy()}
    return {
        name: jt.Trainer(model, objective, optax.adam(1e-3), metrics=metrics)
        for name, objective in {"without IRM": plain, "with IRM": invariant}.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    train, test = digits(seed)
    model_key, key = jax.random.split(jax.random.key(seed))
    for name, trainer in trainers(model_key).items():
        began = time.perf_counter()
        result = jt.fit(trainer, train, key=key, epochs=500, progress=False)
        print(
            f"{name:12} train accuracy {result.history['train/accuracy'][-1]:.3f}   "
            f"test accuracy {jt.evaluate(trainer, result.model, test)['accuracy']:.3f}   "
            f"{time.perf_counter() - began:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
