import jax
import numpy as np
import optax
import pytest
from sklearn import metrics as sklearn

import jaxtrain as jt
from tests import support as s


@pytest.mark.parametrize("batch_size", [None, 1, 7])
def test_class_metrics_match_scikit_learn_at_any_batch_size(batch_size):
    data = s.classes() | {"weight": s.weights()}
    metrics = {"accuracy": jt.metrics.accuracy(), "top2": jt.metrics.top_k_accuracy(2)}
    trainer = s.classifier(metrics=metrics)
    y, logits = data["y"], s.logits_of(trainer.model.params, data["x"])
    weighted = {"sample_weight": data["weight"]}
    expected = {
        "task": sklearn.log_loss(y, np.exp(s.log_softmax(logits)), **weighted),
        "l2": sum((a**2).sum() for a in s.plain(trainer.model.params)),
        "accuracy": sklearn.accuracy_score(y, logits.argmax(1), **weighted),
        "top2": sklearn.top_k_accuracy_score(y, logits, k=2, **weighted),
    }
    assert jt.evaluate(trainer, trainer.model, data, batch_size) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("batch_size", [None, 7])
def test_errors_and_own_metrics_are_of_the_whole_pass(batch_size):
    data = s.amounts() | {"weight": s.weights() * (np.arange(50) >= 7)}
    ratio = jt.Metric(lambda ctx: (ctx.output[:, 0], ctx.batch["y"]), finish=lambda m: m[0] / m[1])
    metrics = {"mae": jt.metrics.mae(), "rmse": jt.metrics.rmse(), "ratio": ratio}
    trainer = s.regressor(metrics=metrics)
    y, w, output = data["y"], data["weight"], s.logits_of(trainer.model.params, data["x"])[:, 0]
    expected = {
        "task": sklearn.mean_squared_error(y, output, sample_weight=w),
        "mae": sklearn.mean_absolute_error(y, output, sample_weight=w),
        "rmse": sklearn.root_mean_squared_error(y, output, sample_weight=w),
        "ratio": (w @ output) / (w @ y),
    }
    assert jt.evaluate(trainer, trainer.model, data, batch_size) == pytest.approx(expected, 1e-4)


def test_accuracy_of_a_single_logit_is_by_its_sign():
    x, y = s.amounts().values()
    trainer = s.regressor(metrics={"accuracy": jt.metrics.accuracy()})
    expected = ((s.logits_of(trainer.model.params, x)[:, 0] > 0) == (y > 0)).mean()
    assert jt.evaluate(trainer, trainer.model, (x, y > 0))["accuracy"] == pytest.approx(expected)


def distance(ctx):
    return ((ctx.output - ctx.frozen["centre"][None]) ** 2).sum(1)


@pytest.mark.parametrize("kind", [jt.Metric, jt.Term])
def test_a_metric_reads_its_frozen_arrays_also_after_a_resume(kind, tmp_path):
    centre, data = np.float32([1, -2, 3]), s.classes()
    trainer = s.classifier(metrics={"far": kind(distance, frozen={"centre": centre})})
    for epochs in (1, 2):
        result = s.fit(trainer, data, valid=data, epochs=epochs, run_dir=tmp_path)
    first, last = (
        ((s.logits_of(model.params, data["x"]) - centre) ** 2).sum(1).mean()
        for model in (trainer.model, result.model)
    )
    s.assert_close([result.history["train/far"][0], result.history["valid/far"][1]], [first, last])
    s.assert_close(jt.evaluate(trainer, result.model, data)["far"], last)
    s.assert_close(jt.evaluate(trainer, trainer.model, data)["far"], first)


def test_a_metric_that_reads_frozen_arrays_without_having_any_is_refused():
    with pytest.raises(ValueError, match=r"'far'.*frozen="):
        s.fit(s.classifier(metrics={"far": distance}), s.classes())


def test_errors_of_a_classifier_are_those_of_its_probabilities():
    logits, y = np.array([-2.0, 0.5, 3.0]), np.array([0.0, 0.0, 1.0])
    model = jt.from_function(lambda w, x: w * x, np.ones(()))
    metrics = {"brier": jt.metrics.rmse(), "clean": jt.head(jt.metrics.rmse(), target="clean")}
    objective = jt.Objective(jt.losses.binary_cross_entropy())
    trainer = jt.Trainer(model, objective, optax.sgd(0.1), metrics=metrics)
    scores = jt.evaluate(trainer, model, {"x": logits, "y": y, "clean": y})
    brier = np.mean((1 / (1 + np.exp(-logits)) - y) ** 2)
    s.assert_close([scores["brier"], scores["clean"]], [brier**0.5] * 2)
    on_logits = objective.add("logit", jt.head(jt.losses.squared_error(), target="clean"))
    data = {"x": logits, "y": y, "clean": logits + 2}
    s.assert_close(jt.evaluate(trainer.replace(objective=on_logits), model, data)["clean"], 2)


def test_a_metric_needs_no_gradient():
    def on_host(ctx):
        both = ctx.output + ctx.apply(ctx.batch["x"])
        return jax.pure_callback(np.abs, jax.ShapeDtypeStruct(both.shape, both.dtype), both)

    trainer = s.towards_ten(optax.sgd(0.25)).replace(metrics={"m": on_host})
    assert s.fit(trainer, s.ONE_ROW).history["train/m"] == [0, 10]
