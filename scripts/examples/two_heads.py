"""One network names a Fashion-MNIST item and measures its angle, with most labels missing.

    uv run scripts/examples/two_heads.py

Each row keeps its class with probability 0.1 and, independently, its angle. Every run takes the
same number of steps, and reports its last one.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax
from images import FASHION, read_images, turned
from networks import mlp

import jaxtrain as jt

KNOWN, STEPS, BATCH, WIDEST_ANGLE = 0.1, 2000, 256, 45


def on_kind(term: jt.Term | jt.Metric) -> jt.Term:
    return jt.head(jt.masked(term, ignore=-1), "kind", output=lambda out: out[:, :10])


def on_angle(term: jt.Term | jt.Metric) -> jt.Term:
    return jt.head(jt.masked(term, ignore=np.nan), "angle", output=lambda out: out[:, 10])


def build(key: jax.Array) -> jt.Trainer:
    objective = jt.Objective(on_kind(jt.losses.cross_entropy()))
    objective = objective.add("angle", on_angle(jt.losses.squared_error()), mu=1.0)
    metrics = {"accuracy": on_kind(jt.metrics.accuracy()), "rmse": on_angle(jt.metrics.rmse())}
    optimizer = optax.adam(optax.cosine_decay_schedule(2e-3, STEPS))
    return jt.Trainer(mlp(key, [784, 128, 64, 11]), objective, optimizer, metrics=metrics)


def labelled(folder: Path, split: str, rng: np.random.Generator) -> dict:
    images, kind = read_images(folder, split)
    angle = rng.uniform(-1, 1, len(kind))
    return {"x": turned(images, WIDEST_ANGLE * angle), "y": {"kind": kind, "angle": angle}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=FASHION, help="a folder of MNIST-format files")
    parser.add_argument("--seeds", type=int, default=3)
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    whole, test = (labelled(arguments.data, split, rng) for split in ("train", "t10k"))
    known = rng.random((2, len(whole["x"]))) < KNOWN
    kind = np.where(known[0], whole["y"]["kind"], -1)
    angle = np.where(known[1], whole["y"]["angle"], np.nan)
    sparse = {"x": whole["x"], "y": {"kind": kind, "angle": angle}}

    print(f"{'':28}{'rows':>8}{'accuracy':>16}{'RMSE, degrees':>16}")
    for name, train in {
        "rows with both labels": jax.tree.map(lambda a: a[known.all(0)], sparse),
        "rows with either, masked": jax.tree.map(lambda a: a[known.any(0)], sparse),
        "no label missing": whole,
    }.items():
        options = {"epochs": STEPS, "max_steps": STEPS, "batch_size": BATCH, "progress": False}
        study = jt.sweep(build, train, seeds=arguments.seeds, key=jax.random.key(0), **options)
        trainer = build(jax.random.key(0))
        scores = [jt.evaluate(trainer, member.result.model, test) for member in study.members]
        columns = np.array([[s["accuracy"], WIDEST_ANGLE * s["rmse"]] for s in scores]).T
        cells = "".join(f"{column.mean():8.3f} ± {column.std():.3f}" for column in columns)
        print(f"{name:28}{len(train['x']):8}{cells}", flush=True)


if __name__ == "__main__":
    main()
