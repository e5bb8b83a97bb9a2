"""The IRM paper's experiment on coloured Fashion-MNIST: classes 0-4 against 5-9.

    uv run scripts/examples/coloured_fashion.py

Each seed draws the split, the label noise, the colours and the network, and each run reports its
last step. The widths, learning rates and l2 weights, and IRM's weight and step, are those of
Arjovsky et al. (2019), who chose them on MNIST's test environment. VREx borrows those of IRM. The
limit for `target` is about where the tuned IRM run ends. `plateau` has no step or limit, and its
weight only has to be large: 1e3 to 1e6 times the task gave the same training losses on seed 100.

The test's colours are reversed, so it rewards a model that leans against colour. The column "random
colour" does not: it scores each test image in both colours. Pass MNIST's folder to run on MNIST.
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
LATE = jt.mu.resetting(jt.mu.after_plateau(jt.mu.relative(1e4)))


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
    "plateau": (plain(L2).add("penalty", jt.penalties.irm(2), LATE), 390, 0.00048985, 501),
}


def environments(folder: Path, gray: bool, seed: int = 0) -> list[Rows]:
    images, labels = read_images(folder, "train")
    images, rng = images[:, ::2, ::2] / 255, np.random.default_rng(seed)
    parts = [(rng.permutation(50_000), [0.2, 0.1]), (np.arange(50_000, 60_000), [0.9])]
    sets = [coloured(images[rows], labels[rows], flips, rng) for rows, flips in parts]
    return [d | {"x": d["x"].reshape(-1, 2, 196).sum(1)} if gray else d for d in sets]


def build(key: jax.Array, method: str, most_hidden: int) -> jt.Trainer:
    objective, hidden, lr, _ = METHODS[method]
    model = mlp(key, [196 if method == "grayscale" else 392, *[min(hidden, most_hidden)] * 2, 1])
    return jt.Trainer(model, objective, optax.adam(lr), metrics={"accuracy": jt.metrics.accuracy()})


def scores(folder: Path, method: str, seed: int, most_hidden: int) -> list[float]:
    """The accuracies in training, in the test and with random colours; the penalty; its start."""
    gray, key = method == "grayscale", jax.random.key(seed)
    train, test = environments(folder, gray, seed)
    trainer = build(key, method, most_hidden)
    result = jt.fit(trainer, train, key=key, epochs=METHODS[method][-1], progress=False)
    recoloured = test if gray else test | {"x": np.roll(test["x"], 196, axis=1)}
    seen, unseen, other = (jt.evaluate(trainer, result.model, d) for d in (train, test, recoloured))
    either_colour = (unseen["accuracy"] + other["accuracy"]) / 2
    waited = result.history.get("mu/penalty", []).count(0)
    return [
        seen["accuracy"],
        unseen["accuracy"],
        either_colour,
        seen.get("penalty", np.nan),
        waited,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=FASHION, help="a folder of MNIST-format files")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    parser.add_argument("--most-hidden", type=int, default=390, help="narrower is quicker")
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    print(f"{'':10}{'train':>16}{'test':>16}{'random colour':>16}{'penalty':>10}   test, by seed")
    for method in arguments.methods:
        found = np.array([scores(arguments.data, method, n, arguments.most_hidden) for n in seeds])
        *accuracies, penalties, waits = found.T
        cells = "".join(f"{c.mean():8.3f} ± {c.std():.3f}" for c in accuracies)
        starts = f", from steps {waits.astype(int)}" if waits.any() else ""
        by_seed = f"{accuracies[1].round(3)}{starts}"
        print(f"{method:10}{cells}{np.median(penalties):10.1e}   {by_seed}", flush=True)


if __name__ == "__main__":
    main()
