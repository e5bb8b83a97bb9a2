"""Unusual but sound set-ups train without a word. A `TrainingWarning` fails any test."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxtrain as jt
from tests import support as s
from tests.setup.test_refusals import (
    CORAL,
    FRAME,
    GROUP,
    LINE,
    NORMALISED,
    PLAIN,
    ROWS,
    SQUARES,
    Loader,
    X,
    Y,
    in_batches,
)

pytestmark = pytest.mark.usefixtures("standard_ranks", "standard_dtypes")
COLUMN = jt.from_function(lambda w, x: x @ w, np.zeros((2, 1)))
KEPT = ROWS | {"mask": GROUP}


def errors(ctx):
    return (ctx.output - ctx.batch["y"]) ** 2


def with_task(task, model=LINE, **options):
    return jt.Trainer(model, jt.Objective(task), optax.sgd(0.05), **options)


def with_term(term, model=LINE, **options):
    return jt.Trainer(model, SQUARES.add("term", term, **options), optax.sgd(0.05))


def by_row(ctx):
    return jax.vmap(lambda row, output: row["mask"] * (output - row["y"]) ** 2)(
        ctx.batch, ctx.output
    )


def draw(key):
    x = jax.random.normal(key, (16, 2))
    return {"x": x, "y": x.sum(1)}


SOUND = {
    "an id column": (PLAIN, ROWS | {"id": np.arange(96), "unmasked": X, "_weight": Y}, {}),
    "a grid as long as the batch": (
        with_term(lambda ctx: ((ctx.output - jnp.linspace(-1, 1, 32)) ** 2).min(1), COLUMN),
        ROWS,
        {"batch_size": 32},
    ),
    "pairs of rows": (
        with_term(
            lambda ctx: abs(ctx.output[:, 0][:, None] - ctx.batch["y"]).mean(), COLUMN, mu=0.01
        ),
        ROWS,
        {},
    ),
    "weights by another name": (
        with_task(lambda ctx: ctx.batch["weights"] * errors(ctx)),
        ROWS | {"weights": GROUP},
        {},
    ),
    "an optional mask": (with_task(lambda ctx: ctx.batch.get("mask", 1) * errors(ctx)), KEPT, {}),
    "a mask under vmap": (with_task(by_row), KEPT, {}),
    "a mask in a loop": (
        with_task(lambda ctx: sum(v for k, v in ctx.batch.items() if "mask" in k) * errors(ctx)),
        KEPT,
        {},
    ),
    "a mask of a metric": (
        PLAIN.replace(metrics={"mae": jt.masked(jt.metrics.mae(), "mask")}),
        KEPT,
        {},
    ),
    "a mask of an augmentation": (
        PLAIN.replace(augment=lambda key, b: {**b, "x": b["x"] * b["mask"][:, None]}),
        KEPT,
        {},
    ),
    "a mask of the model": (
        with_task(errors, jt.from_function(lambda w, x: x["x"] @ w * x["mask"], np.zeros(2))),
        ({"x": X, "mask": 1 + 0 * Y}, Y),
        {},
    ),
    "a weighted mean by hand": (
        with_task(lambda ctx: jnp.average(errors(ctx), weights=ctx.weight)),
        ROWS | {"weight": GROUP},
        {},
    ),
    "a plain mean in parts": (with_task(lambda ctx: errors(ctx).mean(), accumulate=4), ROWS, {}),
    "a loss within a function": (with_task(lambda ctx: 2 * jt.losses.huber()(ctx)), ROWS, {}),
    "one shuffled index": (
        PLAIN,
        (FRAME.set_axis(np.arange(96)[::-1]), pd.Series(Y, np.arange(96)[::-1])),
        {},
    ),
    "a yes or no category": (PLAIN, (FRAME.assign(area=pd.Categorical(GROUP)), Y), {}),
    "a rare group": (CORAL, ROWS | {"group": np.arange(96) < 3}, {"batch_size": 8}),
    "groups that meet late": (
        CORAL,
        Loader(in_batches(ROWS | {"group": 0 * GROUP}, 96) * 30 + [ROWS | {"group": GROUP}]),
        {},
    ),
    "irm on one group": (with_term(jt.penalties.irm(2), mu=0.01), ROWS | {"group": 0 * GROUP}, {}),
    "a term that is switched off": (
        with_term(jt.penalties.vrex(2), mu=0),
        ROWS | {"group": 0 * GROUP},
        {},
    ),
    "least squares on a sampler": (
        PLAIN.replace(optimizer=jt.optimizers.levenberg_marquardt(1e3)),
        jt.Sampler(draw, steps=1),
        {},
    ),
    "L-BFGS on a list of one batch": (PLAIN.replace(optimizer=optax.lbfgs()), [ROWS], {}),
    "an endless stream": (PLAIN, Loader([ROWS], True), {"max_steps": 4}),
    "given statistics": (
        PLAIN.replace(preprocess=jt.preprocess.normalize(mean=0, std=1)),
        Loader([ROWS | {"weight": GROUP}], True),
        {"max_steps": 4, "mean_weight": 0.5},
    ),
    "a loader without a length": (NORMALISED, Loader([ROWS] * 50), {"max_steps": 4}),
}


@pytest.mark.parametrize("name", SOUND)
def test_it_trains(name):
    trainer, data, options = SOUND[name]
    model = s.fit(trainer, data, **options).model
    x = data[0] if name == "a mask of the model" else X
    assert np.mean((np.ravel(model(x)) - Y) ** 2) < np.mean(Y**2)
