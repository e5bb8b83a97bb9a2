"""Every group method on rotated Fashion-MNIST, with each angle left out in turn.

    uv run scripts/examples/rotated_fashion.py

All methods share one model and budget. In each fold, the epoch and one of two weights are chosen by
accuracy on a tenth of the rows of the training angles. The angle left out is used only to report.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax
from images import FASHION, Rows, read_images, turned
from networks import mlp
from sklearn.model_selection import ShuffleSplit

import jaxtrain as jt
from jaxtrain import penalties

ANGLES, SIZES, EPOCHS, BATCH = (0, 15, 30, 45, 60, 75), [784, 128, 64, 10], 8, 160
GROUPS, ROWS = len(ANGLES) - 1, 18_000

# Each term, and the weights to try. They warm up over 170 steps, which is two epochs.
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


def rotated(folder: Path, rows: int = ROWS) -> Rows:
    """The first training images, each turned by one of the angles, which is its group."""
    images, y = (each[:rows] for each in read_images(folder, "train"))
    angles = np.resize(ANGLES, len(y))
    return {"x": turned(images, angles), "y": y, "group": angles}


def build(key: jax.Array, method: str, mu: float) -> jt.Trainer:
    objective = jt.Objective(jt.losses.cross_entropy())
    if term := METHODS[method][0]:
        objective = objective.add("term", term, jt.mu.warmup(mu, 170))
    metrics = {"accuracy": jt.metrics.accuracy()}
    return jt.Trainer(mlp(key, SIZES), objective, optax.adam(1e-3), metrics=metrics)


def accuracies(method: str, data: Rows, seeds: int) -> np.ndarray:
    """``[angles, 2]``: on the training angles' held-out rows, and on the angle left out."""
    study = jt.sweep(
        build,
        data,
        folds="group",
        inner=ShuffleSplit(1, test_size=0.1, random_state=0),  # rows of every training angle
        static={"method": [method]},
        over={"mu": METHODS[method][1]},
        seeds=seeds,
        key=jax.random.key(0),
        epochs=EPOCHS,
        batch_size=BATCH,
        balanced=True,
        stop=jt.EarlyStopping("inner/accuracy", "max", patience=None),
        progress=False,
    )
    # study.best() would choose the weight by the angles left out, which are to stay unseen.
    found = [[m.values["inner/accuracy"], m.values["valid/accuracy"]] for m in study.members]
    by_weight = np.reshape(found, (-1, seeds, len(ANGLES), 2)).mean(1)
    return by_weight[by_weight[..., 0].argmax(0), range(len(ANGLES))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=FASHION, help="a folder of MNIST-format files")
    parser.add_argument("--rows", type=int, default=ROWS, help="how many of the images to use")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    arguments = parser.parse_args()
    data = rotated(arguments.data, arguments.rows)
    print("Accuracy on the angle left out, its mean, and the mean on the training angles")
    print(f"{'':12}{''.join(f'{angle:7}' for angle in ANGLES)}{'mean':>8}{'seen':>8}")
    for method in arguments.methods:
        seen, unseen = accuracies(method, data, arguments.seeds).T
        cells = "".join(f"{each:7.3f}" for each in unseen)
        print(f"{method:12}{cells}{unseen.mean():8.3f}{seen.mean():8.3f}", flush=True)


if __name__ == "__main__":
    main()
