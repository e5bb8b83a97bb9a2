"""Claim frequency on Belgian motor policies: a GLM, a network, XGBoost, and both together.

    uv run scripts/insurance.py beMTPL97.csv.gz

Epochs, and one of each method's settings, are chosen by the mean deviance on the validation split.
The test split is used only to report.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import optax
import xgboost
from policies import Rows, Splits, network_over_trees, rate_network, read_policies
from sklearn.linear_model import PoissonRegressor
from sklearn.metrics import mean_poisson_deviance

import jaxtrain as jt

KEY, POISSON = jax.random.key(0), jt.Objective(jt.losses.poisson())
Counts = list[list[np.ndarray]]  # expected claims, by seed and then on the validation and test rows


def glm(coded: Splits, seeds: int) -> Counts:
    train = coded.train
    model = PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-8)
    model.fit(train["x"].astype(float), train["y"] / train["exposure"], train["exposure"])
    return [[model.predict(rows["x"]) * rows["exposure"] for rows in coded[1:]]]


def network(coded: Splits, seeds: int, lr: float, start: float | None = None) -> Counts:
    def build(key: jax.Array) -> jt.Trainer:
        bias = coded.log_rate if start is None else start
        model = rate_network(key, coded.train["x"].shape[1], bias, [32, 16])
        return jt.Trainer(model, POISSON, optax.adam(lr), average=jt.averages.exponential(0.99))

    options = {"epochs": 200, "batch_size": 1024, "stop": jt.EarlyStopping(patience=10)}
    study = jt.sweep(
        build, coded.train, valid=coded.valid, seeds=seeds, key=KEY, progress=False, **options
    )
    return [
        [jt.expected(member.trainer, member.result.model, rows) for rows in coded[1:]]
        for member in study.members
    ]


def booster(raw: Splits, depth: int, seed: int) -> Callable[[Rows], np.ndarray]:
    def matrix(rows: Rows) -> xgboost.DMatrix:
        start = np.log(rows["exposure"]) + raw.log_rate
        return xgboost.DMatrix(rows["x"], rows["y"], base_margin=start, enable_categorical=True)

    params = {"max_depth": depth, "eta": 0.1, "subsample": 0.7, "min_child_weight": 20}
    trees = xgboost.train(
        params | {"objective": "count:poisson", "seed": seed},
        matrix(raw.train),
        2000,
        evals=[(matrix(raw.valid), "valid")],
        callbacks=[xgboost.callback.EarlyStopping(rounds=50, save_best=True)],
        verbose_eval=False,
    )
    return lambda rows: trees.predict(matrix(rows))


def trees_alone(raw: Splits, seeds: int, depth: int) -> Counts:
    return [list(map(booster(raw, depth, seed), raw[1:])) for seed in range(seeds)]


def trees_under_a_network(raw: Splits, seeds: int, columns: int, depth: int) -> Counts:
    params = {"max_depth": depth, "subsample": 0.7, "min_child_weight": 200}
    # Each column's Newton step would do the whole job, so they share the learning rate.
    trees, found = jt.boosting.Trees(columns, 0.06 / columns, params), []
    for seed in range(seeds):
        key = jax.random.fold_in(KEY, seed)
        model = network_over_trees(key, columns, raw.log_rate)
        trainer = jt.Trainer(model, POISSON, optax.adam(3e-4))
        options = {"epochs": 2000, "valid": raw.valid, "stop": jt.EarlyStopping(patience=50)}
        result = jt.boosting.fit(
            trainer, raw.train, trees=trees, key=key, progress=False, **options
        )
        found.append([jt.expected(trainer, result.model, rows) for rows in raw[1:]])
    return found


def network_over_an_offset(raw: Splits, coded: Splits, seeds: int, lr: float) -> Counts:
    found = []
    for seed in range(seeds):
        counts = map(booster(raw, 3, seed), raw)
        offsets = [
            rows | {"offset": np.log(expected / rows["exposure"])}
            for rows, expected in zip(coded, counts, strict=True)
        ]
        found += network(Splits(*offsets), 1, lr, start=0.0)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="beMTPL97, with a column named split")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    (raw, coded), bind = read_policies(arguments.data), functools.partial
    methods = {
        "GLM": (bind(glm, coded), [{}]),
        "MLP": (bind(network, coded), [{"lr": 1e-3}, {"lr": 3e-3}]),
        "XGBoost": (bind(trees_alone, raw), [{"depth": depth} for depth in (2, 3, 4)]),
        "trees under a net": (
            bind(trees_under_a_network, raw),
            [{"columns": c, "depth": depth} for c, depth in [(1, 2), (1, 3), (2, 3)]],
        ),
        "net over an offset": (bind(network_over_an_offset, raw, coded), [{"lr": 1e-3}]),
    }

    def deviances(counts: Counts) -> np.ndarray:
        pairs = [zip(raw[1:], own, strict=True) for own in counts]
        return np.array([[mean_poisson_deviance(r["y"], m) for r, m in pair] for pair in pairs])

    def by_policy(counts: Counts) -> np.ndarray:
        """The test deviance, less what all models share."""
        return np.mean([2 * (test - raw.test["y"] * np.log(test)) for _, test in counts], axis=0)

    print(f"{'':20}{'validation':>10}{'test':>20}{'Gini':>8}   chosen")
    chosen = {}
    for name, (method, settings) in methods.items():
        tried = [(method(arguments.seeds, **setting), setting) for setting in settings]
        chosen[name], setting = min(tried, key=lambda pair: deviances(pair[0])[:, 0].mean())
        valid, test = deviances(chosen[name]).T
        rates = [counts / raw.test["exposure"] for _, counts in chosen[name]]
        curves = [jt.metrics.lift_curve(r, raw.test["y"], raw.test["exposure"]) for r in rates]
        gini = np.mean([2 * np.trapezoid(reached, shares) - 1 for shares, reached in curves])
        spread = f"{test.mean():10.5f} ± {test.std():.5f}"
        print(f"{name:20}{valid.mean():10.5f}{spread}{gini:8.3f}   {setting}", flush=True)
    print("\nTest deviance less XGBoost's, with its standard error over policies")
    for name in (name for name in chosen if name != "XGBoost"):
        gaps = by_policy(chosen[name]) - by_policy(chosen["XGBoost"])
        print(f"{name:20}{gaps.mean():+10.5f} ± {gaps.std() / len(gaps) ** 0.5:.5f}")


if __name__ == "__main__":
    main()
