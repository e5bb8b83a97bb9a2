"""Claim frequency on Belgian motor policies: a GLM, a network, XGBoost, and both together.

    uv run scripts/examples/insurance.py beMTPL97.csv.gz

All methods are cross-validated on the same folds. In each fold, the epoch and one of a method's
settings are chosen by the mean deviance on an inner tenth of the training rows. The rows that the
fold leaves out are used only to report.
"""

import argparse
import functools
from collections.abc import Callable, Iterable
from pathlib import Path

import jax
import numpy as np
import optax
import xgboost
from policies import Rows, Splits, all_policies, divided, network_over_trees, rate_network
from sklearn.linear_model import PoissonRegressor
from sklearn.metrics import mean_poisson_deviance

import jaxtrain as jt

KEY, POISSON = jax.random.key(0), jt.Objective(jt.losses.poisson())
TRAINING = {"epochs": 200, "batch_size": 1024, "stop": jt.EarlyStopping(patience=10)}
GUESS = float(np.log(0.1))  # the network's first log rate; the data's own would include every fold
Counts = list[np.ndarray]  # a fold's expected claims, on its inner rows and on those it leaves out


def build(key: jax.Array, lr: float, inputs: int, start: float = GUESS) -> jt.Trainer:
    return jt.Trainer(
        rate_network(key, inputs, start, [32, 16]),
        POISSON,
        optax.adam(lr),
        preprocess=jt.preprocess.normalize(),
        average=jt.averages.exponential(0.99),
    )


def networks(study: jt.Study, coded: list[Splits], policies: Rows) -> list[list[Counts]]:
    """By learning rate and then by fold."""
    found = []
    for members in study.groups.values():
        counts = study.out_of_fold(members[0].point, transform=np.exp)[:, 0] * policies["exposure"]
        inner = [jt.expected(m.trainer, m.result.model, coded[m.fold].valid) for m in members]
        found.append([[inner[m.fold], counts[m.rows["valid"]]] for m in members])
    return found


def glm(coded: Splits) -> Counts:
    train = coded.train
    model = PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-8)
    model.fit(train["x"], train["y"] / train["exposure"], train["exposure"])
    return [model.predict(rows["x"]) * rows["exposure"] for rows in coded[1:]]


def booster(raw: Splits, depth: int) -> Callable[[Rows], np.ndarray]:
    def matrix(rows: Rows) -> xgboost.DMatrix:
        start = np.log(rows["exposure"]) + raw.log_rate
        return xgboost.DMatrix(rows["x"], rows["y"], base_margin=start, enable_categorical=True)

    params = {"max_depth": depth, "eta": 0.1, "subsample": 0.7, "min_child_weight": 20}
    trees = xgboost.train(
        params | {"objective": "count:poisson"},
        matrix(raw.train),
        2000,
        evals=[(matrix(raw.valid), "valid")],
        callbacks=[xgboost.callback.EarlyStopping(rounds=50, save_best=True)],
        verbose_eval=False,
    )
    return lambda rows: trees.predict(matrix(rows))


def trees_alone(raw: Splits, depth: int) -> Counts:
    return list(map(booster(raw, depth), raw[1:]))


def trees_under_a_network(raw: Splits, columns: int, depth: int) -> Counts:
    params = {"max_depth": depth, "subsample": 0.7, "min_child_weight": 200}
    # Each column's Newton step would do the whole job, so they share the learning rate.
    trees = jt.boosting.Trees(columns, 0.06 / columns, params)
    trainer = jt.Trainer(network_over_trees(KEY, columns, raw.log_rate), POISSON, optax.adam(3e-4))
    options = {"epochs": 2000, "valid": raw.valid, "stop": jt.EarlyStopping(patience=50)}
    result = jt.boosting.fit(trainer, raw.train, trees=trees, key=KEY, progress=False, **options)
    return [jt.expected(trainer, result.model, rows) for rows in raw[1:]]


def network_over_an_offset(raw: Splits, coded: Splits) -> Counts:
    """The offset is fitted within the fold, so these folds do not share one table of rows."""
    train, inner, left_out = (
        rows | {"offset": np.log(counts / rows["exposure"])}
        for rows, counts in zip(coded, map(booster(raw, 3), raw), strict=True)
    )
    trainer = build(KEY, 1e-3, train["x"].shape[1], start=0.0)
    model = jt.fit(trainer, train, valid=inner, key=KEY, progress=False, **TRAINING).model
    return [jt.expected(trainer, model, rows) for rows in (inner, left_out)]


def chosen(settings: Iterable[Iterable[Counts]], folds: list[Splits]) -> np.ndarray:
    """The claims expected on each fold's own rows, under the setting that its inner rows prefer."""
    best = [
        min(tried, key=lambda counts: mean_poisson_deviance(fold.valid["y"], counts[0]))
        for fold, *tried in zip(folds, *settings, strict=True)
    ]
    return np.concatenate([left_out for _, left_out in best])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="beMTPL97, as a CSV file")
    parser.add_argument("--folds", type=int, default=5)
    arguments = parser.parse_args()
    frames, policies = all_policies(arguments.data)
    study = jt.sweep(
        functools.partial(build, inputs=policies["x"].shape[1]),
        policies,
        folds=arguments.folds,
        inner=0.1,
        over={"lr": [1e-3, 3e-3]},
        key=KEY,
        progress=False,
        **TRAINING,
    )
    rows = [member.rows for member in study.members[: arguments.folds]]
    raw, coded = (
        [divided(data, each["train"], each["inner"], each["valid"]) for each in rows]
        for data in (frames, policies)
    )
    methods = {
        "XGBoost": [[trees_alone(fold, depth) for fold in raw] for depth in (2, 3, 4)],
        "GLM": [map(glm, coded)],
        "MLP": networks(study, coded, policies),
        "trees under a net": [
            [trees_under_a_network(fold, columns, depth) for fold in raw]
            for columns, depth in [(1, 2), (1, 3), (2, 3)]
        ],
        "net over an offset": [map(network_over_an_offset, raw, coded)],
    }
    counts = {name: chosen(settings, raw) for name, settings in methods.items()}
    y, exposure = (np.concatenate([fold.test[key] for fold in raw]) for key in ("y", "exposure"))
    print("Mean Poisson deviance out of fold; the same less XGBoost's, with its standard error")
    print(f"over policies; and the Gini index\n{'':20}{'deviance':>10}{'gap':>20}{'Gini':>8}")
    for name, own in counts.items():
        gaps = 2 * (own - counts["XGBoost"] - y * np.log(own / counts["XGBoost"]))
        shares, reached = jt.metrics.lift_curve(own / exposure, y, exposure)
        print(
            f"{name:20}{mean_poisson_deviance(y, own):10.5f}"
            f"{gaps.mean():+10.5f} ± {gaps.std() / len(gaps) ** 0.5:.5f}"
            f"{2 * np.trapezoid(reached, shares) - 1:8.3f}"
        )


if __name__ == "__main__":
    main()
