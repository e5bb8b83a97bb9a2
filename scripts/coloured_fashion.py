"""The IRM paper's experiment on coloured Fashion-MNIST: classes 0-4 against 5-9.

    uv run scripts/coloured_fashion.py

Selection rule: none. Each run reports its last step, with the settings of Arjovsky et al. (2019),
who chose them on MNIST's test environment. VREx borrows those of IRM. The limit for `target` is
about where the tuned IRM run ends. Pass MNIST's folder to run on MNIST.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax
from images import FASHION, Rows, coloured, read_images
from networks import mlp

import jaxtrain as jt

TASK, L2, WEIGHT, LIMIT = jt.losses.binary_cross_entropy(), 0.00110794568, 91257.18613115903, 1e-6


def plain(l2: float) -> jt.Objective:
    return jt.Objective(TASK).add("l2", jt.penalties.l2(), mu=l2)


def annealed(penalty: jt.Term) -> jt.Objective:
    """The penalty weighs 1, then WEIGHT from step 190, when the whole loss is divided by that."""
    objective = jt.Objective(TASK, task_weight=jt.mu.anneal(1 / WEIGHT, at_step=190))
    objective = objective.add("l2", jt.penalties.l2(), jt.mu.anneal(L2 / WEIGHT, 190, before=L2))
    return objective.add("penalty", penalty)


# The objective, the hidden width, the learning rate and the steps.
METHODS = {
    "erm": (plain(0.001), 256, 0.001, 501),
    "irm": (annealed(jt.penalties.irm(2)), 390, 0.00048985, 501),
    "vrex": (annealed(jt.penalties.vrex(2)), 390, 0.00048985, 501),
    "grayscale": (plain(0.00086029), 83, 0.00281715, 101),
    "target": (
        plain(L2).add("penalty", jt.penalties.irm(2), jt.mu.target(LIMIT)),
        390,
        0.00048985,
        501,
    ),
}


def environments(folder: Path, gray: bool) -> list[Rows]:
    images, labels = read_images(folder, "train")
    images, rng = images[:, ::2, ::2] / 255, np.random.default_rng(0)
    parts = [(rng.permutation(50_000), [0.2, 0.1]), (np.arange(50_000, 60_000), [0.9])]
    sets = [coloured(images[rows], labels[rows], flips, rng) for rows, flips in parts]
    return [d | {"x": d["x"].reshape(-1, 2, 196).sum(1)} if gray else d for d in sets]


def build(key: jax.Array, method: str, most_hidden: int) -> jt.Trainer:
    objective, hidden, lr, _ = METHODS[method]
    model = mlp(key, [196 if method == "grayscale" else 392, *[min(hidden, most_hidden)] * 2, 1])
    return jt.Trainer(model, objective, optax.adam(lr), metrics={"accuracy": jt.metrics.accuracy()})


def scores(folder: Path, method: str, seeds: int, most_hidden: int) -> np.ndarray:
    """For each seed: the training accuracy, the test accuracy and the penalty."""
    train, test = environments(folder, gray=method == "grayscale")
    static = [{"method": method, "most_hidden": most_hidden}]
    options = {"key": jax.random.key(0), "epochs": METHODS[method][-1], "progress": False}
    rows = []
    for member in jt.sweep(build, train, static=static, seeds=seeds, **options).members:
        seen, unseen = (jt.evaluate(member.trainer, member.result.model, d) for d in (train, test))
        rows.append([seen["accuracy"], unseen["accuracy"], seen.get("penalty", np.nan)])
    return np.array(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=FASHION, help="a folder of MNIST-format files")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    parser.add_argument("--most-hidden", type=int, default=390, help="narrower is quicker")
    arguments = parser.parse_args()
    print(f"{'':10}{'train':>16}{'test':>16}{'penalty':>10}   test, by seed")
    for method in arguments.methods:
        found = scores(arguments.data, method, arguments.seeds, arguments.most_hidden)
        cells = "".join(f"{c.mean():8.3f} ± {c.std():.3f}" for c in found.T[:2])
        print(
            f"{method:10}{cells}{np.median(found[:, 2]):10.1e}   {found[:, 1].round(3)}", flush=True
        )


if __name__ == "__main__":
    main()
