"""Which epochs compete to be the best, and by which monitor."""

import functools

import jax
import jax.numpy as jnp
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

    result = run(valid=valid, monitor=total, mode="min")
    w = (1 - 0.798**12) / 1.01
    assert result.best_epoch == 12
    s.assert_close(result.history["stop/monitor"][-1], 0.01 * w**2 + (w - 1) ** 2, rtol=1e-4)


def test_a_misspelt_column_in_the_function_is_refused():
    with pytest.raises(ValueError, match="Did you mean 'valid/edge'"):
        run(monitor=lambda logs: logs["valid/egde"], mode="min")


def test_the_default_monitor_is_the_task_beside_a_term_on_the_same_rows():
    objective = jt.Objective(lambda ctx: (ctx.output - ctx.batch["y"]) ** 2)
    objective = objective.add("edge", lambda ctx: (ctx.output - 1) ** 2, 1e-4)
    trainer, valid = homogeneous(1.0).replace(objective=objective), ROWS | {"y": np.full(4, 0.5)}
    result = s.fit(
        trainer, ROWS | {"y": np.ones(4)}, valid=valid, epochs=12, stop=jt.EarlyStopping()
    )
    assert result.best_epoch == 3  # w = 1 - 0.8 ** epoch is then nearest to 0.5


def test_an_equation_with_its_initial_value_on_a_source_needs_a_monitor():
    """u' = -u is solved by any u = w exp(-t), and u(0) = 1 only by w = 1."""

    def equation(ctx):
        t = ctx.batch["x"]
        return (jax.jvp(ctx.apply, (t,), (jnp.ones_like(t),))[1] + ctx.output) ** 2

    def solve(mu, **stop):
        model = jt.from_function(lambda w, t: w * jnp.exp(-t), 0.0)
        objective = jt.Objective(equation).add("start", lambda c: (c.output - 1) ** 2, mu, on="t0")
        options = {"sources": {"t0": {"x": np.zeros(1)}}, "stop": jt.EarlyStopping(**stop)}
        return s.fit(jt.Trainer(model, objective, optax.sgd(0.25)), {"x": t}, epochs=20, **options)

    t = np.linspace(0, 2, 8)
    with pytest.raises(ValueError, match=r"'start' has data of its own.*a monitor"):
        solve(1.0)
    result = solve(1.0, monitor=lambda logs: logs["train/task"] + logs["train/start"], mode="min")
    s.assert_close(result.model(t), np.exp(-t))
    assert solve(0.0).model.params == 0  # a term that is switched off asks for nothing


def receding(task_weight=1.0, mu=0.0, epochs=30):
    """Each epoch is one step, and worse than the last, so the first that competes is the best."""
    objective = jt.Objective(jt.losses.squared_error(), task_weight)
    objective = objective.add("flat", lambda ctx: 0 * ctx.output, mu)
    trainer = s.towards_ten(optax.sgd(0.25)).replace(objective=objective)
    valid, stop = s.ONE_ROW | {"y": [0.0]}, jt.EarlyStopping(patience=2)
    return s.fit(trainer, s.ONE_ROW, valid=valid, epochs=epochs, stop=stop)


# The task is 100 / 4 ** step. Its mean over steps 4 and 5 is 3.7 below that over steps 2 and 3,
# which is the first fall that is under a tenth of the whole. So the wait ends after six steps.
@pytest.mark.parametrize(
    ("mu", "best"),
    [
        (1.0, 1),
        (jt.mu.warmup(1.0, 5), 5),
        (jt.mu.resetting(jt.mu.warmup(1.0, 5)), 5),
        (optax.linear_schedule(0, 3.0, 5), 6),
        (lambda step: jnp.where(step < 4, 0.0, -2.0), 5),
        (jt.mu.after_plateau(optax.linear_schedule(0, 1.0, 2), every=2, tolerance=0.1), 9),
        (jt.mu.anneal(2.0, at_step=5), 6),
        (jt.mu.after_plateau(1.0, every=2, tolerance=0.1), 7),
        (jt.mu.after_plateau(jt.mu.warmup(1.0, 3), every=2, tolerance=0.1), 9),
    ],
)
def test_epochs_before_mu_is_final_do_not_compete_and_use_no_patience(mu, best):
    result = receding(mu=mu)
    mus = result.history["mu/flat"]
    assert mus.index(mus[-1]) + 1 == result.best_epoch == best
    assert (result.stop_reason, len(mus)) == ("early_stopping", best + 2)
    s.assert_close(result.model.params, 10 - 10 * 0.5**best)


def test_nor_do_those_before_the_weight_of_the_task_is_final():
    result = receding(task_weight=jt.mu.warmup(1.0, 4))
    assert (result.best_epoch, result.history["epoch"][-1]) == (4, 6)
    s.assert_close(result.model.params, 10 - 10 * np.prod(1 - np.arange(1, 5) / 8))


@pytest.mark.parametrize(
    ("schedule", "best"),
    [
        (lambda step: (step % 4 + 1) / 4, 4),
        (optax.warmup_cosine_decay_schedule(0.1, 1.0, 3, 1000), 4),
        (lambda step: 1 - 0.5 ** (step + 1), 7),  # the first that is over 0.99
        (optax.cosine_decay_schedule(1.0, 1000), 1),
        (lambda step: 0.1 + 0.01 * step, 1),
        (lambda step: (step + 1) / (step + 100), 1),
        (lambda step: 0.1 + 0.1 * step * (step % 2), 1),
        (optax.exponential_decay(0.1, 1, 1.1), 1),
    ],
)
@pytest.mark.usefixtures("standard_dtypes")
def test_the_warm_up_of_any_schedule_ends_at_its_peak_if_it_has_one(schedule, best):
    result = receding(task_weight=schedule)
    assert (result.best_epoch, result.history["epoch"][-1]) == (best, best + 2)


def test_a_run_that_ends_within_the_warm_up_has_no_best_epoch_and_returns_its_last_model():
    result = receding(mu=jt.mu.warmup(1.0, 9), epochs=6)
    assert (result.best_epoch, result.stop_reason) == (0, "epochs")
    s.assert_close(result.model.params, 10 - 10 * 0.5**6)
