import numpy as np
import optax
import pytest
from sklearn.metrics import roc_auc_score

import jaxtrain as jt
from tests import support as s

METRICS = {"auc": jt.metrics.auc(), "gini": jt.metrics.gini(), "lift": jt.metrics.lift(0.3)}
TRAINER = jt.Trainer(
    jt.from_function(lambda w, x: w * x, 1.0),
    jt.Objective(jt.losses.poisson()),
    optax.sgd(0.01),
    metrics=METRICS,
)


def rows(seed, decimals):
    rng = np.random.default_rng(seed)
    x, exposure = rng.normal(size=80).round(decimals), rng.choice([0.25, 0.5, 1], 80)
    weight = rng.choice([0, 0.5, 3], 80)
    return {"x": x, "y": rng.poisson(exposure * np.exp(x)), "exposure": exposure, "weight": weight}


def plain_lift(data, share):
    order = np.argsort(-data["x"])
    exposure, y = (np.cumsum((data["weight"] * data[key])[order]) for key in ("exposure", "y"))
    return y[np.argmax(exposure / exposure[-1] > share)] / y[-1] if share < 1 else 1.0


@pytest.mark.parametrize("seed", range(6))
def test_values_whatever_the_batches_the_order_and_the_ties(seed):
    data = rows(seed, decimals=[5, 0][seed % 2])
    found = jt.evaluate(TRAINER, TRAINER.model, data, 32)
    stream = jt.batches(data, 32, key=s.KEY)  # a generator: it can be read only once
    assert jt.evaluate(TRAINER, TRAINER.model, stream) == pytest.approx(found)

    x, y, exposure, weight = data.values()
    auc = roc_auc_score(y > 0, x + np.log(exposure), sample_weight=weight)
    pairs = np.sign(x[:, None] - x[None, :])  # a claim's row against a unit of exposure's
    gini = (weight * y) @ pairs @ (weight * exposure) / (weight @ y) / (weight @ exposure)
    assert (found["auc"], found["gini"]) == pytest.approx((auc, gini))
    shares, curve = jt.metrics.lift_curve(x[:, None], list(y), exposure, weight)
    assert found["lift"] == pytest.approx(curve[30])
    if seed % 2 == 0:
        assert curve == pytest.approx([plain_lift(data, share) for share in shares])


def test_a_constant_has_no_skill_and_one_class_has_no_auc():
    data = rows(0, 5) | {"x": np.zeros(80)}
    found = jt.evaluate(TRAINER, TRAINER.model, data)
    assert (found["gini"], found["lift"]) == pytest.approx((0, 0.3))
    assert np.isnan(jt.evaluate(TRAINER, TRAINER.model, data | {"y": np.ones(80)})["auc"])


def test_the_history_has_them_for_the_model_that_each_epoch_leaves():
    train, valid = rows(0, 5) | {"offset": np.linspace(-1, 1, 80)}, rows(2, 5)
    valid["offset"], stop = train["offset"], jt.EarlyStopping("valid/gini", "max")
    result = s.fit(TRAINER, train, valid=valid, batch_size=32, stop=stop)
    for name, data in {"train": train, "valid": valid}.items():
        score = float(result.state.params) * data["x"] + data["offset"] + np.log(data["exposure"])
        wanted = roc_auc_score(data["y"] > 0, score, sample_weight=data["weight"])
        assert result.history[f"{name}/auc"][-1] == pytest.approx(wanted)
    assert result.best_epoch == 1 + np.argmax(result.history["valid/gini"])
    assert np.isnan(s.fit(TRAINER, [train]).history["train/auc"]).all()


def test_two_logits_rank_by_their_difference_and_three_are_refused():
    data = s.classes() | {"y": s.classes()["y"] % 2}
    trainer = s.classifier(s.linear(2), metrics={"auc": jt.metrics.auc()})
    wanted = roc_auc_score(data["y"], s.logits_of(trainer.model.params, data["x"]) @ [-1, 1])
    assert jt.evaluate(trainer, trainer.model, data)["auc"] == pytest.approx(wanted)
    with pytest.raises(ValueError, match="one score for each row"):
        jt.evaluate(trainer, s.linear(3), data)
