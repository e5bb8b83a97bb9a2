"""Time a round of `jt.boosting.fit` beside XGBoost's own Poisson boosting, on an idle machine.

    uv run scripts/benchmarks/boosting_speed.py beMTPL97.csv.gz

They take turns, ten rounds each, and a ratio is the median over pairs of turns. A round is the
slopes, the trees and the new margins; an epoch adds the network's step and the history.
"""

import argparse
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))  # for their data and models

import jax
import numpy as np
import optax
import pandas as pd
import xgboost
from policies import Rows, network_over_trees, read_policies

import jaxtrain as jt

KEY, TURN = jax.random.key(0), 10


def race(rows: Rows, start: float, columns: int, depth: int, turns: int) -> str:
    params = {"max_depth": depth}
    margin = np.log(rows["exposure"]) + start
    matrix = xgboost.DMatrix(rows["x"], rows["y"], base_margin=margin, enable_categorical=True)
    poisson = {"objective": "count:poisson", "eta": 0.02, "max_delta_step": 0}
    booster = xgboost.Booster(params | poisson, [matrix])
    params |= {"lambda": 2, "min_child_weight": 2}  # with one column, the very same trees
    theirs = []

    def their_turn(event: jt.Event) -> None:
        if event.epoch % (TURN + 1) == 0:
            began = time.perf_counter()
            for _ in range(TURN * columns):
                booster.update(matrix, booster.num_boosted_rounds())
            theirs.append((time.perf_counter() - began) / TURN)

    identity = jt.from_function(lambda params, margins: margins + start, {})
    model = identity if columns == 1 else network_over_trees(KEY, columns, start)
    history = jt.boosting.fit(
        jt.Trainer(model, jt.Objective(jt.losses.poisson()), optax.adam(3e-4)),
        rows,
        trees=jt.boosting.Trees(columns, 0.02 / columns, params, rescale=False),
        key=KEY,
        epochs=turns * (TURN + 1),
        callbacks=[jt.Callback(on_epoch_end=their_turn)],
        progress=False,
    ).history
    # A turn's first epoch holds the other's turn, or the compilation.
    epochs, steps = (
        np.reshape(history[name], (turns, -1))[:, 1:].mean(1)
        for name in ("seconds", "train_seconds")
    )
    rounds, fifth = (epochs - steps) / theirs, max(1, turns // 5)
    late = np.median((epochs - steps)[-fifth:]) / np.median((epochs - steps)[:fifth])
    figures = [1e3 * np.median(theirs), np.median(rounds), np.median(epochs / theirs), late]
    return f"{len(margin):8}{columns:9}{depth:7}" + "".join(f"{value:12.2f}" for value in figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="beMTPL97, with a column named split")
    raw, _ = read_policies(parser.parse_args().data)
    tenfold = {key: np.tile(rows, 10) for key, rows in raw.train.items() if key != "x"}
    tenfold["x"] = pd.concat([raw.train["x"]] * 10)
    heads = ["XGBoost ms", "round", "epoch", "late/early"]
    print(f"{'rows':>8}{'columns':>9}{'depth':>7}" + "".join(f"{head:>12}" for head in heads))
    for rows, columns, depth, turns in [
        (raw.train, 1, 6, 100),
        (raw.train, 1, 3, 20),
        (raw.train, 4, 6, 15),
        (tenfold, 1, 6, 5),
    ]:
        print(race(rows, raw.log_rate, columns, depth, turns), flush=True)


if __name__ == "__main__":
    main()
