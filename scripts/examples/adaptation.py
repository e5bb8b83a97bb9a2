"""Adapt a Fashion-MNIST classifier to rotated images that have no labels.

    uv run scripts/examples/adaptation.py

Half of the training images are upright and labelled. The other half are turned, and their labels
are never used. With no labels to choose by, each weight is 1 and each run reports its last epoch.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax
from images import FASHION, read_images, turned
from networks import mlp

import jaxtrain as jt

EPOCHS, BATCH, HALF = 10, 200, 30_000
STEPS = EPOCHS * HALF // BATCH

METHODS = {
    "none": None,
    "coral": jt.penalties.coral(2, "hidden"),
    "dann": jt.penalties.dann(2, "hidden", hidden=[64]),
}


def build(key: jax.Array, method: str) -> jt.Trainer:
    objective = jt.Objective(jt.losses.cross_entropy())
    if term := METHODS[method]:
        objective = objective.add(method, jt.across(term, "turned"), jt.mu.warmup(1.0, STEPS // 5))
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-3, STEPS))
    metrics = {"accuracy": jt.metrics.accuracy()}
    return jt.Trainer(mlp(key, [784, 128, 64, 10]), objective, optimizer, metrics=metrics)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=FASHION, help="a folder of MNIST-format files")
    parser.add_argument("--angle", type=float, default=30)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    (images, y), (tests, test_y) = (read_images(arguments.data, s) for s in ("train", "t10k"))
    unlabelled = jt.Source({"x": turned(images[HALF:], arguments.angle)}, BATCH)
    sets = {
        "upright": (turned(tests, 0), test_y),
        "rotated": (turned(tests, arguments.angle), test_y),
    }

    print(f"{'':8}{'upright':>16}{'rotated':>16}")
    for method, term in METHODS.items():
        study = jt.sweep(
            build,
            (turned(images[:HALF], 0), y[:HALF]),
            static={"method": [method]},
            seeds=arguments.seeds,
            key=jax.random.key(0),
            sources={"turned": unlabelled} if term else None,
            valid=jt.Validation(sets, every_epochs=EPOCHS),
            epochs=EPOCHS,
            batch_size=BATCH,
            progress=False,
        )
        columns = np.array([[m.values[f"{name}/accuracy"] for m in study.members] for name in sets])
        cells = "".join(f"{column.mean():8.3f} ± {column.std():.3f}" for column in columns)
        print(f"{method:8}{cells}", flush=True)


if __name__ == "__main__":
    main()
