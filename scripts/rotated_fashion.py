"""Every group method on rotated Fashion-MNIST, with one angle held out.

    uv run scripts/rotated_fashion.py

All share one model and budget. Each seed's epoch, and one of two weights, are chosen by
accuracy on validation rows of the training angles. The held-out angle is used only to report.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax
from images import FASHION, Rows, read_images
from networks import mlp
from scipy import ndimage

import jaxtrain as jt
from jaxtrain import penalties

ANGLES, SIZES, EPOCHS, BATCH = (0, 15, 30, 45, 60, 75), [784, 128, 64, 10], 8, 160
GROUPS = len(ANGLES) - 1

# Each term, and the weights to try. They warm up over the first two epochs.
METHODS = {
    "erm": (None, [0.0]),
    "irm": (penalties.irm(GROUPS, split=True), [0.1, 1.0]),
    "vrex": (penalties.vrex(GROUPS), [1.0, 10.0]),
    "group_dro": (penalties.group_dro(GROUPS), [0.5, 1.0]),
    "coral": (penalties.coral(GROUPS, "hidden"), [0.1, 1.0]),
    "mmd": (penalties.mmd(GROUPS, "hidden"), [0.1, 1.0]),
    "fishr": (penalties.fishr(GROUPS, "hidden"), [0.1, 1.0]),
    "dann": (penalties.dann(GROUPS, "hidden", hidden=[64]), [0.1, 1.0]),
    "mldg": (penalties.mldg(GROUPS, inner_lr=0.01), [0.1, 1.0]),
    "group_mixup": (penalties.group_mixup(GROUPS), [1.0, 10.0]),
}


def rotated(folder: Path, held_out: int) -> list[Rows]:
    images, y = read_images(folder, "train")
    x, angles = images.astype(np.float32) / 255, np.resize(ANGLES, len(y))
    for angle in ANGLES:
        x[angles == angle] = ndimage.rotate(
            x[angles == angle], angle, (1, 2), reshape=False, order=1
        )
    data = {"x": x.reshape(len(x), -1), "y": y, "group": angles}
    seen, early = angles != held_out, np.arange(len(y)) < 0.8 * len(y)
    return [{k: v[rows] for k, v in data.items()} for rows in (seen & early, seen & ~early, ~seen)]


def build(key: jax.Array, method: str, mu: float) -> jt.Trainer:
    objective = jt.Objective(jt.losses.cross_entropy())
    if term := METHODS[method][0]:
        objective = objective.add("term", term, jt.mu.warmup(mu, 500))
    metrics = {"accuracy": jt.metrics.accuracy()}
    return jt.Trainer(mlp(key, SIZES), objective, optax.adam(1e-3), metrics=metrics)


def scores(method: str, sets: list[Rows], seeds: int) -> tuple[float, np.ndarray]:
    """The best weight, and at that the validation and the test accuracy of each seed."""
    train, valid, test = sets
    study = jt.sweep(
        build,
        train,
        static={"method": [method]},
        over={"mu": METHODS[method][1]},
        seeds=seeds,
        key=jax.random.key(0),
        valid=jt.Validation(valid, batch_size=200),
        epochs=EPOCHS,
        batch_size=BATCH,
        balanced=True,
        stop=jt.EarlyStopping("valid/accuracy", "max", patience=None),
        progress=False,
    )
    best = [member for member in study.members if member.point == study.best()]
    right = [jt.predict(m.result.model, test["x"]).argmax(1) == test["y"] for m in best]
    return best[0].point["mu"], np.array(
        [[member.values["valid/accuracy"] for member in best], np.mean(right, axis=1)]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=FASHION, help="a folder of MNIST-format files")
    parser.add_argument("--held-out", type=int, choices=ANGLES, default=75)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    arguments = parser.parse_args()
    sets = rotated(arguments.data, arguments.held_out)
    print(f"{'':12}{'validation':>16}{'held out':>16}   mu chosen")
    for method in arguments.methods:
        mu, columns = scores(method, sets, arguments.seeds)
        cells = "".join(f"{column.mean():8.3f} ± {column.std():.3f}" for column in columns)
        print(f"{method:12}{cells}   {mu}", flush=True)


if __name__ == "__main__":
    main()
