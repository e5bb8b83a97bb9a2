"""Every group method on rotated Fashion-MNIST, with one angle held out.

    uv run scripts/rotated_fashion.py

All share one model and budget. For each seed, the epoch and one of two weights are chosen by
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
    "erm": (lambda ctx: 0.0, [0.0]),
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


def scores(term: jt.Term, mu: float, sets: list[Rows], seeds: int) -> list[tuple[float, float]]:
    """Validation and test accuracy for each seed. One trainer serves all, so it compiles once."""
    train, valid, test = sets
    objective = jt.Objective(jt.losses.cross_entropy()).add("term", term, jt.mu.warmup(mu, 500))
    metrics = {"accuracy": jt.metrics.accuracy()}
    trainer = jt.Trainer(
        mlp(jax.random.key(0), SIZES), objective, optax.adam(1e-3), metrics=metrics
    )
    found = []
    for seed in range(seeds):
        model_key, key = jax.random.split(jax.random.key(seed))
        result = jt.fit(
            trainer,
            train,
            valid=jt.Validation(valid, batch_size=200),
            state=trainer.init(key, train).replace(params=mlp(model_key, SIZES).params),
            key=key,
            epochs=EPOCHS,
            batch_size=BATCH,
            balanced=True,
            stop=jt.EarlyStopping("valid/accuracy", "max", patience=None),
            progress=False,
        )
        right = jt.predict(result.model, test["x"]).argmax(1) == test["y"]
        found.append((max(result.history["valid/accuracy"]), right.mean()))
    return found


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
        term, weights = METHODS[method]
        found = np.array([scores(term, mu, sets, arguments.seeds) for mu in weights])
        chosen = found[:, :, 0].argmax(0)
        columns = found[chosen, np.arange(arguments.seeds)].T
        cells = "".join(f"{column.mean():8.3f} ± {column.std():.3f}" for column in columns)
        print(f"{method:12}{cells}   {np.take(weights, chosen)}", flush=True)


if __name__ == "__main__":
    main()
