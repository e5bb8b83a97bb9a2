import jax
import numpy as np
import optax
import pytest

import jaxtrain as jt
from tests import support as s

DATA = s.amounts(30) | {"weight": s.weights(30), "exposure": s.weights(30, seed=1)}
DATA["y"] = 1.0 * (DATA["y"] > 0)
TRAINER = jt.Trainer(s.linear(1), jt.Objective(jt.losses.bernoulli()), optax.sgd(0.5))
RULES = {
    "probability": (jt.reweighting.by_probability(2, 0.5), lambda p, old: 2 * p**0.5),
    "label": (jt.reweighting.by_label(0.5), lambda p, old: old + 0.5 * DATA["y"]),
    "function": (
        jt.reweighting.by_function(lambda ctx, old: old * (1 + ctx.weight / 9), after_epoch=1),
        lambda p, old: old * (1 + DATA["weight"] / 9),
    ),
}


@pytest.mark.parametrize("name", RULES)
def test_factors_multiply_the_users_weights(name):
    (rule, by_hand), before = RULES[name], {key: rows.copy() for key, rows in DATA.items()}
    result = s.fit(TRAINER, DATA, valid=DATA, epochs=4, reweight=rule)

    x, factors = np.column_stack([DATA["x"], np.ones(30)]), np.ones(30)
    w = np.append(TRAINER.model.params["w"], TRAINER.model.params["b"])

    def chance():
        return 1 / (1 + np.exp(-x @ w) / DATA["exposure"])

    for epoch in range(1, 5):
        w = (
            w
            - 0.5 * x.T @ (DATA["weight"] * factors * (chance() - DATA["y"])) / DATA["weight"].sum()
        )
        factors = by_hand(chance(), factors) if epoch > rule.after_epoch else factors
    s.assert_close(np.append(result.model.params["w"], result.model.params["b"]), w, 1e-4)
    losses = -np.log(np.where(DATA["y"], chance(), 1 - chance()))
    s.assert_close(
        result.history["valid/task"][-1], np.average(losses, weights=DATA["weight"]), 1e-4
    )
    s.assert_same(DATA, before)


@pytest.mark.parametrize("on_device", [True, False])
def test_it_resumes_exactly_and_refuses_another_rule(on_device, tmp_path):
    data = {key: DATA[key] for key in ("x", "y")}
    options = {"epochs": 4, "batch_size": 10, "keep_on_device": on_device}
    rule = RULES["label"][0]
    s.fit(TRAINER, data, run_dir=tmp_path, max_steps=7, reweight=rule, **options)
    for other in (None, jt.reweighting.by_label(0.1)):
        with pytest.raises(jt.RunDirectoryError, match="increment"):
            s.fit(TRAINER, data, run_dir=tmp_path, reweight=other, **options)
    resumed = s.fit(TRAINER, data, run_dir=tmp_path, reweight=rule, **options)
    s.assert_same_run(resumed, s.fit(TRAINER, data, reweight=rule, **options))
    assert s.differ(resumed.model, s.fit(TRAINER, data, **options).model)


def test_refusals():
    with pytest.raises(jt.DataError, match="factor after epoch 1"):
        s.fit(TRAINER, DATA, reweight=jt.reweighting.by_label(-2))
    with pytest.raises(ValueError, match="needs arrays"):
        s.fit(TRAINER, [DATA], reweight=jt.reweighting.by_label())
    with pytest.raises(TypeError, match="by_function"):
        s.fit(TRAINER, DATA, reweight=lambda ctx, old: old)


def test_a_rule_draws_anew_for_each_batch_and_epoch():
    rule, seen = jt.reweighting.by_function(lambda c, old: jax.random.uniform(c.key, old.shape)), []
    watch = jt.Callback(on_step=lambda event: seen.extend(event.batch()["weight"].tolist()))
    options = {"epochs": 3, "batch_size": 10, "callbacks": [watch]}
    s.fit(TRAINER, (DATA["x"], DATA["y"]), reweight=rule, **options)
    assert len(set(seen[30:])) == 60


@pytest.mark.parametrize(
    ("rule", "expected"),
    [(jt.reweighting.by_probability(), [0.75, 1]), (jt.reweighting.by_label(0.5), [1.5, 1])],
)
def test_a_rule_follows_the_tasks_head_and_mask(rule, expected):
    model = jt.from_function(lambda w, x: {"kind": w * x}, 1.0)
    task = jt.head(jt.masked(jt.losses.cross_entropy(), ignore=255), "kind")
    data, seen = {"x": np.log([[1.0, 3]] * 2), "y": {"kind": np.array([1, 255])}}, []
    watch = jt.Callback(on_step=lambda event: seen.append(event.batch()["weight"]))
    trainer = jt.Trainer(model, jt.Objective(task), optax.sgd(0.0))
    s.fit(trainer, data, epochs=2, shuffle=False, reweight=rule, callbacks=[watch])
    s.assert_close(seen[-1], np.array(expected))
