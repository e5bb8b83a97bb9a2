"""Time five folds in one sweep against five separate calls of fit, compilation included.

    uv run scripts/benchmarks/folds_speed.py

The separate fits are the loop that cross-validation usually is: a new model and trainer for each
fold. Both sides train the same models on the same rows, and the script checks that their scores
agree. The row count does not divide by five, so the folds differ in size.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))  # for their data and models

import jax
import numpy as np
import optax
from networks import mlp
from sklearn.model_selection import KFold

import jaxtrain as jt

KEY = jax.random.key(0)


def build(key: jax.Array) -> jt.Trainer:
    objective = jt.Objective(jt.losses.cross_entropy()).add("l2", jt.penalties.l2(), 1e-4)
    model, scaled = mlp(key, [20, 64, 32, 2]), jt.preprocess.normalize()
    return jt.Trainer(model, objective, optax.adam(1e-3), preprocess=scaled)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_003)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    x = rng.normal(size=(arguments.rows, 20)).astype(np.float32)
    y = (x[:, 0] * x[:, 1] + rng.normal(size=len(x)) > 0).astype(np.int32)
    folds = list(KFold(5, shuffle=True, random_state=0).split(x))
    options = {"epochs": arguments.epochs, "batch_size": 128, "progress": False}

    def separately(folds: list[tuple[np.ndarray, np.ndarray]] = folds) -> list[float]:
        key = jax.random.fold_in(KEY, 0)
        results = [
            jt.fit(build(key), (x[a], y[a]), valid=(x[b], y[b]), key=key, **options)
            for a, b in folds
        ]
        return [result.history["valid/task"][-1] for result in results]

    def together() -> list[float]:
        study = jt.sweep(build, (x, y), folds=folds, key=KEY, **options)
        return [member.values["valid/task"] for member in study.members]

    separately(folds[:1])  # so that neither side pays for JAX's own start
    ratios = []
    for _ in range(arguments.repeats):
        seconds, scores = [], []
        for side in (separately, together):
            began = time.perf_counter()
            scores.append(side())
            seconds.append(time.perf_counter() - began)
        np.testing.assert_allclose(*scores, rtol=1e-3)
        ratios.append(seconds[1] / seconds[0])
        print(f"five fits {seconds[0]:.2f} s, one sweep {seconds[1]:.2f} s", flush=True)
    print(f"The sweep takes {statistics.median(ratios):.2f} times as long (median).")


if __name__ == "__main__":
    main()
