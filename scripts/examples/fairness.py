"""Hold the gap between the sexes' mean log claim rates to a limit, and see what that costs.

    uv run scripts/examples/fairness.py beMTPL97.csv.gz

The limit is on the signed gap, women less men, which is positive without it. A batch's absolute gap
would be biased upward. The gap settles about its target, so that is set a tenth below the limit,
and the learning rate falls to 0.
"""

import argparse
import functools
from pathlib import Path

import jax
import numpy as np
import optax
from policies import Splits, rate_network, read_policies

import jaxtrain as jt

EPOCHS, BATCH = 60, 4096


def gap(ctx: jt.Context) -> jax.Array:
    rate, male = ctx.output[:, 0], ctx.batch["_male"]
    return rate.mean(where=~male) - rate.mean(where=male)


def build(key: jax.Array, limited: bool, data: Splits, limit: float) -> jt.Trainer:
    model = rate_network(key, data.train["x"].shape[1], data.log_rate, [32, 16])
    objective = jt.Objective(jt.losses.poisson())
    objective = objective.add("gap", gap, jt.mu.target(0.9 * limit) if limited else 0.0)
    rate = optax.cosine_decay_schedule(5e-4, EPOCHS * -(-len(data.train["y"]) // BATCH))
    return jt.Trainer(model, objective, optax.adam(rate))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="beMTPL97, with a column named split")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--limit", type=float, default=0.01)
    arguments = parser.parse_args()
    _, data = read_policies(arguments.data)

    study = jt.sweep(
        functools.partial(build, data=data, limit=arguments.limit),
        data.train,
        static={"limited": [False, True]},
        seeds=arguments.seeds,
        key=jax.random.key(0),
        epochs=EPOCHS,
        batch_size=BATCH,
        progress=False,
    )
    print(f"{'':10}{'train gap':>20}{'test gap':>20}{'test deviance':>20}   train gap, by seed")
    for limited in (False, True):
        rows = []
        for member in (m for m in study.members if m.point["limited"] == limited):
            train, test = (jt.evaluate(member.trainer, member.result.model, d) for d in data[::2])
            rows.append([train["gap"], test["gap"], test["task"]])
        columns = np.transpose(rows)
        cells = "".join(f"{column.mean():10.5f} ± {column.std():.5f}" for column in columns)
        print(f"{'limited' if limited else 'free':10}{cells}   {columns[0].round(4)}")


if __name__ == "__main__":
    main()
