"""A monitor that is a function, and the warning about a best epoch that came too early."""

import functools
import warnings

import numpy as np
import optax
import pytest

import jaxtrain as jt
from tests import support as s

ROWS = {"x": np.ones(4)}


@functools.cache
def homogeneous(mu):
    """The task is least at the start, w = 0, but the problem is to reach w = 1."""
    objective = jt.Objective(lambda ctx: 0.01 * ctx.output**2)
    objective = objective.add("edge", lambda ctx: (ctx.output - 1) ** 2, mu)
    return jt.Trainer(jt.from_function(lambda w, x: w * x, 0.0), objective, optax.sgd(0.1))


def run(mu=1.0, valid=ROWS, **stop):
    return s.fit(homogeneous(mu), ROWS, valid=valid, epochs=12, stop=jt.EarlyStopping(**stop))


@pytest.mark.parametrize("valid", [ROWS, jt.Validation(ROWS, every_epochs=3, every_steps=2)])
def test_a_function_of_the_logs_chooses_the_epoch(valid):
    def total(logs):
        return logs["valid/task"] + logs["valid/edge"]

    with warnings.catch_warnings(action="error"):
        result = run(valid=valid, monitor=total, mode="min")
    w = (1 - 0.798**12) / 1.01
    assert result.best_epoch == 12
    s.assert_close(result.history["stop/monitor"][-1], 0.01 * w**2 + (w - 1) ** 2, rtol=1e-4)


def test_a_misspelt_column_in_the_function_is_refused():
    with pytest.raises(ValueError, match="Did you mean 'valid/edge'"):
        run(monitor=lambda logs: logs["valid/egde"], mode="min")


def test_a_best_epoch_before_another_term_had_fallen_is_pointed_out():
    with pytest.warns(jt.TrainingWarning, match=r"from epoch 1.*'edge' was then still 0\.64"):
        run()


def test_a_best_epoch_within_a_warm_up_is_pointed_out():
    with pytest.warns(jt.TrainingWarning, match="schedule of 'edge' had not ended.*was 0.125"):
        run(jt.mu.warmup(1.0, 8))


def test_a_term_that_falls_but_hardly_counts_is_not():
    objective = jt.Objective(lambda ctx: (ctx.output - ctx.batch["y"]) ** 2)
    objective = objective.add("edge", lambda ctx: (ctx.output - 1) ** 2, 1e-4)
    trainer, valid = homogeneous(1.0).replace(objective=objective), ROWS | {"y": np.full(4, 0.5)}
    with warnings.catch_warnings(action="error"):
        result = s.fit(
            trainer, ROWS | {"y": np.ones(4)}, valid=valid, epochs=12, stop=jt.EarlyStopping()
        )
    assert result.best_epoch == 3
