"""Exposure and offsets through losses, fit and prediction, against scikit-learn and statsmodels."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from sklearn.linear_model import TweedieRegressor
from sklearn.metrics import mean_tweedie_deviance

import jaxtrain as jt
from tests import support as s

LOSSES = {1: jt.losses.poisson(), 1.4: jt.losses.tweedie(1.4), 2: jt.losses.gamma()}


def policies(power, rows=300):
    rng = np.random.default_rng(0)
    x, exposure = rng.normal(size=(rows, 4)), rng.uniform(0.1, 2, rows)
    counts = rng.poisson(exposure * np.exp(x @ [0.5, -0.3, 0, 0.1]))
    y = {1: counts, 1.4: rng.gamma(2.0 * counts), 2: rng.gamma(2.0 * counts + 1)}[power]
    return {"x": x, "y": y, "exposure": exposure, "weight": s.weights(rows)}


def solved(loss, data, model=None):
    trainer = jt.Trainer(model or s.linear(1), jt.Objective(loss), optax.lbfgs())
    return trainer, s.fit(trainer, data, epochs=40).model


@pytest.mark.usefixtures("standard_dtypes")  # for optax.lbfgs in 64 bits
@pytest.mark.parametrize("power", LOSSES)
def test_a_linear_model_is_the_glm_of_rates_weighted_by_exposure(power, x64):
    data = policies(power)
    rate, weight = data["y"] / data["exposure"], data["weight"] * data["exposure"]
    glm = TweedieRegressor(power=power, alpha=0, link="log", solver="newton-cholesky", tol=1e-12)
    glm.fit(data["x"], rate, weight)
    trainer, model = solved(LOSSES[power], data)
    of_rates = s.fit(trainer, {"x": data["x"], "y": rate, "weight": weight}, epochs=40).model
    for found in (model, of_rates):
        s.assert_close((found.params["w"][:, 0], found.params["b"]), (glm.coef_, glm.intercept_))

    fitted = glm.predict(data["x"])
    deviance = mean_tweedie_deviance(rate, fitted, sample_weight=weight, power=power)
    wanted = deviance * weight.sum() / data["weight"].sum(dtype=float)
    assert jt.evaluate(trainer, model, data, 64)["task"] == pytest.approx(wanted, rel=1e-6)
    new = {"x": pd.DataFrame(data["x"]), "exposure": data["exposure"][:, None]}
    s.assert_close(jt.expected(trainer, model, new, 64), fitted * data["exposure"])
    doubled = jt.expected(trainer, model, new | {"exposure": list(2 * data["exposure"])})
    shifted = jt.expected(trainer, model, new | {"offset": np.full(300, np.log(2))})
    s.assert_close((doubled, shifted), [2 * fitted * data["exposure"]] * 2)


@pytest.mark.parametrize("power", LOSSES)
def test_an_intercept_is_the_total_over_the_exposure(power):
    data = {key: rows for key, rows in policies(power).items() if key != "weight"}
    constant = jt.from_function(lambda b, x: b + 0 * x[:, 0], 0.0)
    trainer, model = solved(LOSSES[power], data, constant)
    assert np.exp(model.params) == pytest.approx(data["y"].sum() / data["exposure"].sum(), 1e-3)
    trainer = trainer.replace(metrics={"a/e": jt.metrics.actual_over_expected()})
    halved = data | {"offset": np.full(300, np.log(0.5))}
    assert jt.evaluate(trainer, model, halved, 77)["a/e"] == pytest.approx(2, 1e-3)


@pytest.mark.usefixtures("standard_dtypes")  # for optax.lbfgs in 64 bits
def test_bernoulli_is_a_logistic_glm_with_log_exposure_in_its_offset(x64):
    import statsmodels.api as sm

    data = policies(1)
    data |= {"y": data["y"] > 0, "offset": np.linspace(-1, 1, 300)}
    offset = data["offset"] + np.log(data["exposure"])
    design, family = sm.add_constant(data["x"]), sm.families.Binomial()
    glm = sm.GLM(1.0 * data["y"], design, family, offset, var_weights=data["weight"]).fit()
    trainer, model = solved(jt.losses.bernoulli(), data)
    s.assert_close(np.append(model.params["b"], model.params["w"]), glm.params)
    s.assert_close(jt.expected(trainer, model, data), glm.fittedvalues)


@pytest.mark.parametrize(
    ("loss", "key", "value"),
    [(loss, "exposure", v) for loss in [*LOSSES.values(), jt.losses.bernoulli()] for v in (0, -1)]
    + [(LOSSES[1], "y", -1), (LOSSES[1.4], "y", -1), (LOSSES[2], "y", 0), (LOSSES[1], "y", np.nan)],
)
def test_bad_rows_are_refused(loss, key, value):
    data = {"x": np.ones((9, 4)), "y": np.ones(9), "exposure": np.ones(9)}
    data[key][7] = value
    trainer = jt.Trainer(s.linear(1), jt.Objective(loss), optax.sgd(0.1))
    for use in [s.fit, *[lambda t, d: jt.expected(t, t.model, d)] * (key == "exposure")]:
        with pytest.raises(jt.DataError, match=f"'{key}' at row 7"):
            use(trainer, data)


def test_an_exposure_in_just_one_of_training_and_validation_is_refused():
    trainer, data = jt.Trainer(s.linear(1), jt.Objective(LOSSES[1]), optax.sgd(0.0)), policies(1)
    without = {key: rows for key, rows in data.items() if key != "exposure"}
    for train, valid in [(data, without), (without, data)]:
        with pytest.raises(ValueError, match="'exposure'"):
            s.fit(trainer, train, valid=valid, epochs=0)


def test_reconstruction_skips_missing_targets_and_scores_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 1)) * [1, 10, -3, 100]
    x[17, 0] += 4  # off the line that the others are on, though small beside the last column
    y = np.where(rng.random(x.shape) < 0.2, np.nan, x)
    y[3], y[17] = np.nan, x[17]
    scale = np.nanstd(y, axis=0)
    line = jt.from_function(lambda w, x: x[:, 3:] * w[None] * scale[None], np.zeros(4))
    trainer = jt.Trainer(line, jt.Objective(jt.losses.reconstruction(scale)), optax.lbfgs())
    result = s.fit(trainer, (x, y), valid=list(jt.batches((x, y), 32)), epochs=20)
    squares = ((x[:, 3:] * np.asarray(result.model.params) * scale - y) / scale) ** 2
    wanted = np.nansum(squares, 1) / np.maximum(1, np.isfinite(y).sum(1))
    scores = jt.row_losses(trainer, result.model, (x, y), 16)
    s.assert_close((scores, result.history["valid/task"][-1]), (wanted, wanted.mean()), 1e-3)
    assert (scores.argmax(), scores[3]) == (17, 0)
    with pytest.raises(jt.DataError, match=r"jt\.masked"):
        s.fit(trainer.replace(metrics={"mae": jt.metrics.mae()}), (x, y))
    with pytest.raises(ValueError, match="Use 1 for a constant"):
        jt.losses.reconstruction([1, 0])


def test_softening_changes_the_gradient_but_not_the_value():
    logits, y = np.random.default_rng(0).normal(size=(5, 3)), np.array([0, 2, 1, 1, 0])
    loss, gradient = s.on_output(jt.losses.softened(jt.losses.cross_entropy(), 0.7), logits, y=y)
    p = np.exp(s.log_softmax(logits))
    soft = 0.7 * np.eye(3)[y] + 0.3 * p
    s.assert_close((loss, gradient), (s.cross_entropy(logits, y).mean(), (p - soft) / 5))

    output, exposure = logits[:, :1], np.arange(1.0, 6)
    softened = jt.losses.softened(jt.losses.poisson(), 0.7)
    _, gradient = s.on_output(softened, output, y=y, exposure=exposure)
    mean = exposure * np.exp(output[:, 0])
    s.assert_close(gradient[:, 0], 2 * (mean - 0.7 * y - 0.3 * mean) / 5)


def test_a_task_of_ones_own_must_say_what_it_expects():
    trainer = s.regressor().replace(objective=jt.Objective(lambda ctx: ctx.output[:, 0] ** 2))
    with pytest.raises(ValueError, match=r"jt.Term\(loss, expected="):
        jt.expected(trainer, trainer.model, s.amounts())
    assert jax.numpy.shape(jt.row_losses(trainer, trainer.model, s.amounts())) == (50,)


def test_metrics_add_the_exposure_just_when_the_task_does():
    data = {"x": np.ones(4), "y": [0, 0, 1, 1], "exposure": [0.1, 0.2, 1, 2]}
    metrics = {"accuracy": jt.metrics.accuracy(), "auc": jt.metrics.auc()}
    model = jt.from_function(lambda w, x: w * x, 1.0)
    for loss, wanted in [(jt.losses.bernoulli(), 1), (jt.losses.binary_cross_entropy(), 0.5)]:
        trainer = jt.Trainer(model, jt.Objective(loss), optax.sgd(0.1), metrics=metrics)
        found = jt.evaluate(trainer, model, data)
        assert (found["accuracy"], found["auc"]) == (wanted, wanted)
    s.assert_close(jt.expected(trainer, model, data | {"y": [np.nan] * 4}), np.full(4, 0.7310586))


def test_the_errors_of_a_log_rate_are_those_of_its_predicted_mean():
    x, y, exposure = np.array([[0.0, 1, -1], [1, 4, 0], [0.5, 2, 1]])
    metrics = {name: getattr(jt.metrics, name)() for name in ("mae", "rmse", "r2")}
    model, objective = jt.from_function(lambda w, x: w * x, 1.0), jt.Objective(jt.losses.poisson())
    trainer = jt.Trainer(model, objective, optax.sgd(0.1), metrics=metrics)
    found = jt.evaluate(trainer, model, {"x": x, "y": y, "exposure": exposure, "offset": -y})
    error = exposure * np.exp(x - y) - y
    expected = [abs(error).mean(), (error**2).mean() ** 0.5, 1 - (error**2).mean() / y.var()]
    s.assert_close([found[name] for name in metrics], expected)


def test_a_head_that_is_written_twice_keeps_its_link():
    model = jt.from_function(lambda w, x: w * x, 1.0)
    loss = jt.head(jt.losses.poisson(), output=lambda out: out[:, 0])
    metrics = {
        "same": jt.head(jt.metrics.mae(), output=lambda o: o[:, 0]),
        "other": jt.head(jt.metrics.mae(), output=lambda o: o[:, 1]),
    }
    trainer = jt.Trainer(model, jt.Objective(loss), optax.sgd(0.1), metrics=metrics)
    found = jt.evaluate(trainer, model, {"x": np.ones((1, 2)), "y": [0.0], "exposure": [2.0]})
    s.assert_close([found["same"], found["other"]], [2 * np.e, 1.0])
