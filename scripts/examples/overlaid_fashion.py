"""Name two overlaid Fashion-MNIST items, with the second head's loss scaled by 1 and by 1,000.

    uv run scripts/examples/overlaid_fashion.py

One network has a head for each item. Every method has its default settings and the same optimizer,
and each run reports its last step. The grid's mu is the one with the best mean accuracy on
validation pictures, over seeds other than those reported. The cost is the processor time of a fit,
without compilation, as a multiple of the plain sum's. For the grid it is the number of fits.
"""

import argparse
import time
from pathlib import Path

import jax
import numpy as np
import optax
from images import FASHION, overlaid, read_images
from networks import mlp

import jaxtrain as jt

SCALES, GRID, GRID_SEEDS = (1.0, 1000.0), [10.0**n for n in range(-4, 2)], 2
TRAINING_ROWS, BATCH, EPOCHS = 51_200, 256, 15
RULES = {"balance": jt.mu.balance(), "uncertainty": jt.mu.uncertainty()}
COMBINERS = {name: getattr(jt.combiners, name)() for name in ("upgrad", "config", "pcgrad")}
HEADS = {"left": slice(0, 10), "right": slice(10, 20)}


def on(head: str, term: jt.Term | jt.Metric) -> jt.Term:
    return jt.head(term, head, output=lambda out: out[:, HEADS[head]])


def build(key: jax.Array, method: str = "sum", scale: float = 1.0, mu: float = 1.0) -> jt.Trainer:
    loss = jt.losses.cross_entropy()
    objective = jt.Objective(on("left", loss))
    scaled = on("right", lambda ctx: scale * loss.value(ctx))
    objective = objective.add("right", scaled, RULES.get(method, mu))
    steps = EPOCHS * TRAINING_ROWS // BATCH
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, steps))
    model = mlp(key, [324, 64, 32, 20])
    return jt.Trainer(model, objective, optimizer, combine=COMBINERS.get(method))


def accuracies(
    method: str, points: list[dict], train: dict, scored: dict, seeds: int, key: jax.Array
) -> np.ndarray:
    """[points, seeds, heads]"""
    options = {"key": key, "epochs": EPOCHS, "batch_size": BATCH, "progress": False}
    study = jt.sweep(build, train, over=points, static=[{"method": method}], seeds=seeds, **options)
    found = np.full((len(points), seeds, len(HEADS)), np.nan)
    for member in study.members:
        logits = np.asarray(member.result.model(scored["x"]))
        point = points.index({name: member.point[name] for name in points[0]})
        found[point, member.seed] = [
            (logits[:, part].argmax(1) == scored["y"][head]).mean() for head, part in HEADS.items()
        ]
    return found


def costs(methods: list[str], train: dict) -> dict[str, float]:
    """The median of three fits, taken in turns, after a short one that compiles."""
    key, seconds = jax.random.key(0), {method: [] for method in methods}
    trainers = {method: build(key, method) for method in methods}
    for epochs in (1, EPOCHS, EPOCHS, EPOCHS):
        for method, trainer in trainers.items():
            began = time.process_time()
            jt.fit(trainer, train, key=key, epochs=epochs, batch_size=BATCH, progress=False)
            seconds[method].append(time.process_time() - began)
    return {m: np.median(seconds[m][1:]) / np.median(seconds["sum"][1:]) for m in methods}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=FASHION, help="a folder of MNIST-format files")
    parser.add_argument("--seeds", type=int, default=5)
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    images, labels = read_images(arguments.data, "train")
    parts = np.split(np.arange(len(images)), [TRAINING_ROWS])
    train, valid = (overlaid(images[rows], labels[rows], rng) for rows in parts)
    test = overlaid(*read_images(arguments.data, "t10k"), rng)
    cost = costs(["sum", *RULES, *COMBINERS], train)

    grid = [{"scale": scale, "mu": mu} for scale in SCALES for mu in GRID]
    tried = accuracies("sum", grid, train, valid, GRID_SEEDS, jax.random.key(1))
    tried = tried.mean((1, 2)).reshape(len(SCALES), len(GRID))
    chosen = [{"scale": s, "mu": GRID[row.argmax()]} for s, row in zip(SCALES, tried, strict=True)]
    print(f"Validation accuracy for mu in {GRID}:\n{tried.round(4)}\nChosen: {chosen}")
    cost["grid"] = len(GRID) * GRID_SEEDS + 1

    titles = "".join(f"{f'{head}, x{scale:g}':>18}" for scale in SCALES for head in HEADS)
    print(f"{'':12}{titles}{'cost':>8}")
    for method in ["sum", "grid", *RULES, *COMBINERS]:
        points = chosen if method == "grid" else [{"scale": scale} for scale in SCALES]
        found = accuracies(method, points, train, test, arguments.seeds, jax.random.key(0))
        columns = found.transpose(0, 2, 1).reshape(-1, arguments.seeds)
        cells = "".join(f"{c.mean():9.4f} ± {c.std():.4f}" for c in columns)
        print(f"{method:12}{cells}{cost[method]:8.2f}", flush=True)


if __name__ == "__main__":
    main()
