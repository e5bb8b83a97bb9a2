import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jaxtrain as jt
from tests import support as s

FOUR = jax.devices("cpu")[:4]


def rows(count, seed=0):
    return s.classes(count, seed) | {"weight": s.weights(count), "group": np.arange(count) % 3}


@pytest.fixture(scope="module")
def trainer():
    """Dropout, batch statistics, a group penalty, an average and a metric of the whole pass."""
    objective = jt.Objective(jt.losses.cross_entropy()).add("vrex", jt.penalties.vrex(3))
    seen = jt.Metric(lambda ctx: ctx.batch["x"][:, 0], over_pass=lambda x, w: np.sum(x * w))
    average = jt.averages.exponential(0.5)
    return jt.Trainer(
        s.noisy(), objective, jt.optimizers.adam(0.02), metrics={"seen": seen}, average=average
    )


def assert_alike(a, b):
    pairs = [(run.state, run.model, s.untimed(run.history)) for run in (a, b)]
    s.assert_close(*pairs, rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize(
    ("count", "options"),
    [(39, {"batch_size": 16}), (24, {}), (30, {"batch_size": 12, "keep_on_device": False})],
)
def test_four_devices_match_one(trainer, count, options):
    data = rows(count)
    one, four = (s.fit(trainer, data, valid=data, devices=d, **options) for d in (None, FOUR))
    assert_alike(one, four)
    assert four.state.params["in"].sharding.device_set == set(FOUR)
    assert four.history["valid/seen"][0] == pytest.approx(data["x"][:, 0] @ data["weight"], 1e-5)


def test_four_devices_descend_as_numpy_does_with_weights_and_a_short_last_batch():
    data, trainer = rows(23), s.classifier(optimizer=optax.sgd(0.5), mu=0.1)
    result = s.fit(trainer, data, epochs=1, batch_size=16, shuffle=False, devices=FOUR)

    x, share = np.c_[data["x"], np.ones(23)], data["weight"] / data["weight"].mean()
    w, total = np.vstack([trainer.model.params["w"], trainer.model.params["b"]]), 0.0
    for part in np.s_[:16, 16:]:
        logits, y = x[part] @ w, data["y"][part]
        total += share[part] @ s.cross_entropy(logits, y)
        error = share[part, None] * (np.exp(s.log_softmax(logits)) - np.eye(3)[y])
        w = w - 0.5 * (x[part].T @ error / len(y) + 0.2 * w)
    s.assert_close(result.model.params, {"w": w[:4], "b": w[4]})
    s.assert_close(result.history["train/task"], [total / 23])


def test_evaluate_and_predict_on_a_mesh_with_explicit_axes():
    mesh, data, trainer = (
        jax.make_mesh((4,), ("rows",), devices=FOUR),
        s.classes(21),
        s.classifier(),
    )
    logits = s.logits_of(trainer.model.params, data["x"])
    s.assert_close(jt.predict(trainer.model, data["x"], 8, devices=mesh), logits)
    losses = s.cross_entropy(logits, data["y"])
    s.assert_close(jt.row_losses(trainer, trainer.model, data, 8, devices=mesh), losses)
    stream = list(jt.batches(data, 8))
    s.assert_close(jt.evaluate(trainer, trainer.model, stream, devices=mesh)["task"], losses.mean())


def test_a_checkpoint_moves_between_one_device_and_sharded_parameters(trainer, tmp_path):
    options = {"epochs": 3, "batch_size": 16, "valid": rows(39), "stop": jt.EarlyStopping()}
    s.fit(trainer, rows(39), run_dir=tmp_path, max_steps=2, **options)
    split = {"devices": FOUR, "shard_params": True}
    state = s.fit(trainer, rows(39), run_dir=tmp_path, max_steps=7, **split, **options).state
    for tree in (state.params, state.opt_state[0].nu, state.average.params):
        assert tree["in"].addressable_shards[0].data.shape == (4, 2)
        assert tree["out"].addressable_shards[0].data.shape == (2, 3)
    resumed = s.fit(trainer, rows(39), run_dir=tmp_path, **options)
    assert len(resumed.state.params["in"].devices()) == 1
    assert_alike(resumed, s.fit(trainer, rows(39), **options))


def test_the_users_own_sharding_is_kept_with_a_source_and_a_callback():
    mesh, model = jax.make_mesh((2, 2), ("model", "data"), devices=FOUR), s.linear(4)
    objective = jt.Objective(jt.losses.cross_entropy())
    objective = objective.add("far", jt.penalties.spectral_decoupling(), 0.1, on="noise")
    options = {
        "batch_size": 10,
        "sources": {"noise": lambda key: {"x": jax.random.normal(key, (6, 4))}},
        "callbacks": [jt.Callback(on_epoch_end=lambda e: e.state.replace(mu={"far": 0.5}))],
    }
    w = jax.device_put(model.params["w"], jax.NamedSharding(mesh, P(None, "model")))
    plain, split = (
        s.fit(
            jt.Trainer(m, objective, jt.optimizers.adam(0.1), accumulate=2),
            s.classes(20),
            **options,
        )
        for m in (model, model.replace(params=model.params | {"w": w}))
    )
    assert_alike(plain, split)
    assert split.history["mu/far"] == pytest.approx([0.1, 0.5])
    for array in (split.model.params["w"], split.state.opt_state[0].mu["w"]):
        assert array.sharding.spec == P(None, "model")


@pytest.mark.parametrize("parts", [1, 2])
def test_a_step_sends_only_its_gradient_and_its_sums(parts):
    with s.traced_steps(s.classifier(accumulate=parts), rows(64), 32, FOUR) as traced:
        text = traced.lower().compile().as_text()
    found = re.findall(r"= (.*?) (all-\w+|collective-\w+|reduce-scatter)(?:-start)?\(", text)
    assert {kind for _, kind in found} == {"all-reduce"}
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(shape for shape, _ in found))
    sent = sum(np.prod([int(n) for n in shape.split(",") if n]) for shape in shapes)
    assert 15 < sent <= 15 + 4  # the parameters; the sums of the task, the metric and the weights


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": 4}, r"list such as jax.devices\(\)"),
        ({"devices": []}, "list such as"),
        ({"devices": FOUR[:1] * 2}, "twice"),
        ({"shard_params": True}, "needs devices"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        s.fit(s.classifier(), s.classes(), **options)


def test_a_non_finite_row_is_found_on_its_device():
    data = s.amounts(16)
    objective = jt.Objective(lambda ctx: jnp.log(ctx.batch["z"]) * ctx.output[:, 0])
    data["z"] = np.where(np.arange(16) == 13, -1.0, 1.0)
    with pytest.raises(jt.NonFiniteError, match="at row 13 of the training data"):
        s.fit(s.regressor().replace(objective=objective), data, batch_size=8, devices=FOUR)


@pytest.mark.parametrize("asked", [False, True])
def test_under_the_callers_explicit_mesh(asked):
    data, mesh = s.classes(16), jax.make_mesh((4,), ("data",), devices=FOUR)
    wanted = s.fit(s.classifier(), data, batch_size=8).model(data["x"])
    with jax.set_mesh(mesh):
        rows = jax.tree.map(lambda array: 1 * jnp.asarray(array), data)
        result = s.fit(s.classifier(), rows, batch_size=8, devices=mesh if asked else None)
        s.assert_close(result.model(rows["x"]), wanted, atol=1e-5)


def test_data_and_a_callbacks_arrays_may_be_on_any_device():
    data, seen = jax.device_put(s.classes(16), FOUR[1]), []
    watch = jt.Callback(on_epoch_end=lambda event: seen.append(float(jnp.sum(data["y"]))))
    options = {"batch_size": 8, "callbacks": [watch]}
    assert_alike(*(s.fit(s.classifier(), data, devices=d, **options) for d in (FOUR[1:2], FOUR)))
    assert seen == [s.classes(16)["y"].sum()] * 4


def test_rows_on_a_mesh_train_a_model_that_is_on_none():
    rows = jax.NamedSharding(jax.make_mesh((4,), ("data",)), jax.P("data"))
    data = jax.device_put((np.zeros(4), np.full(4, 10.0)), rows)
    assert s.fit(s.towards_ten(optax.sgd(0.25)), data).model.params == 7.5
