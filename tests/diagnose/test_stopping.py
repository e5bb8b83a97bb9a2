"""What `check` says about early stopping."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt

ROWS = {"x": np.linspace(1, 2, 4)}
LABELLED = ROWS | {"y": np.zeros(4)}


def findings(term, data, stop, **options):
    objective = jt.Objective(lambda ctx: ctx.output**2).add(
        "edge", term, on=options.pop("on", None)
    )
    trainer = jt.Trainer(jt.from_function(lambda w, x: w * x + 1, 0.3), objective, optax.sgd(0.1))
    return jt.check(trainer, data, stop=stop, **options).findings


def at_a_point(ctx):
    return (ctx.apply(jnp.ones(1))[0] - 1) ** 2


def beside_each_row(ctx):
    return (ctx.apply(0.5 * ctx.batch["x"]) - 1) ** 2


@pytest.mark.parametrize(
    ("term", "data", "monitor", "is_reported"),
    [
        (at_a_point, LABELLED, None, True),
        (at_a_point, LABELLED, "train/task", False),
        (beside_each_row, ROWS, None, True),
        (beside_each_row, LABELLED, None, False),
        (jt.penalties.l2(), ROWS, None, False),
    ],
)
def test_a_condition_that_the_default_monitor_ignores_is_reported(term, data, monitor, is_reported):
    found = findings(term, data, jt.EarlyStopping(monitor, monitor and "min"))
    assert [each.term for each in found if each.kind == "monitor"] == ["edge"] * is_reported


@pytest.mark.parametrize(
    ("monitor", "message"), [(None, "'edge' has data of its own"), ("train/egde", "'train/edge'")]
)
def test_a_rule_that_fit_would_refuse_is_reported(monitor, message):
    stop = jt.EarlyStopping(monitor, monitor and "min")
    (found,) = findings(lambda ctx: ctx.output**2, ROWS, stop, on="s", sources={"s": ROWS})
    assert (found.kind, message in found.message) == ("refused", True)
