import json
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx

import jaxtrain as jt
from tests import support as s

TRAIN, VALID = s.classes(48), s.classes(32, seed=1)
OPTIONS = {"epochs": 6, "batch_size": 16, "valid": VALID, "progress": False}


def build(key, lr=0.05, limit=3.0, noise=0.1, width=4):
    """Its function holds a traced value and a constant drawn from the key, as does its teacher."""
    fixed_key, own_key = jax.random.split(key)
    fixed = jax.random.normal(fixed_key, (4, width))

    def apply(w, x, key=None):
        x = x if key is None else x + noise * jax.random.normal(key, x.shape)
        return jnp.tanh(x @ fixed) @ w

    model = jt.from_function(apply, jax.random.normal(own_key, (width, 3)))
    teacher = jt.from_function(lambda w, x: x @ fixed @ w, model.params)
    objective = (
        jt.Objective(jt.losses.cross_entropy())
        .add("l2", jt.penalties.l2(), jt.mu.target(limit, every=4))
        .add("teacher", jt.penalties.distillation(teacher), 0.01)
    )
    return jt.Trainer(model, objective, optax.sgd(lr), preprocess=jt.preprocess.normalize())


def simple(key, mu=0.0, lr=0.1):
    model = jt.from_nnx(nnx.Linear(4, 3, rngs=nnx.Rngs(key)))
    return s.classifier(model, optax.sgd(lr), mu)


@pytest.fixture(scope="module")
def solo():
    key = jax.random.fold_in(s.KEY, 1)
    trainer = build(key, lr=1.5, limit=30.0, noise=0.3)
    return jt.fit(trainer, TRAIN, key=key, stop=jt.EarlyStopping(patience=1), **OPTIONS)


@pytest.mark.parametrize("mode", ["threads", "vmap"])
def test_members_match_solo_runs_compile_once_and_survive_a_diverging_one(mode, solo, compilations):
    over = [
        {"lr": 0.05, "limit": 3, "noise": 0},
        {"lr": 1.5, "limit": 30.0, "noise": 0.3},
        {"lr": 1e30, "limit": 3, "noise": 0},
    ]
    stop = jt.EarlyStopping(patience=1)
    with pytest.warns(jt.TrainingWarning, match=r"2 of 6 members diverged.*lr=1e\+30"):
        study = jt.sweep(
            build, TRAIN, over=over, seeds=2, key=s.KEY, mode=mode, stop=stop, **OPTIONS
        )
    member = study.members[3]
    assert (member.point, member.seed) == (over[1], 1)
    s.assert_close(
        (member.result.model, s.untimed(member.result.history)),
        (solo.model, s.untimed(solo.history)),
        rtol=1e-3,
        atol=1e-5,
    )
    assert (member.result.best_epoch, member.result.stop_reason) == (
        solo.best_epoch,
        "early_stopping",
    )
    assert len(study.members[0].result.history["epoch"]) > len(solo.history["epoch"])
    assert [type(m.error) for m in study.members[3:]] == [type(None), *[jt.NonFiniteError] * 2]
    assert study.table()["failed"] == [0, 0, 2]
    # Training and validation; under vmap, also the step in which the controller measures.
    stepping = [name for name in compilations if name in ("jit(looped)", "jit(vectorised)")]
    assert len(stepping) == (2 if mode == "threads" else 3)
    assert compilations.count("jit(_first_state)") == 1


@pytest.mark.parametrize("mode", ["threads", "vmap"])
def test_every_member_and_the_table_of_a_study_on_a_parabola_follow_its_closed_form(mode):
    def parabola(key, mu, lr):
        model = jt.from_function(lambda p, x: p + x, jax.random.uniform(key))
        objective = jt.Objective(jt.losses.squared_error()).add("l2", jt.penalties.l2(), mu)
        return jt.Trainer(model, objective, optax.sgd(lr))

    over = [{"mu": 1.0, "lr": 0.1}, {"mu": 0.0, "lr": 0.25}, {"mu": 0.0, "lr": 0.8}]
    row = np.zeros(1), np.full(1, 3.0)
    options = {"key": s.KEY, "epochs": 3, "valid": row, "progress": False, "mode": mode}
    added = jt.Callback(on_epoch_end=lambda event: event.logs.update(twice=2.0 * event.epoch))
    study = jt.sweep(parabola, row, over=over, seeds=2, callbacks=[added], **options)
    assert study.table()["twice mean"] == [6, 6, 6]

    starts = np.array([jax.random.uniform(jax.random.fold_in(s.KEY, seed)) for seed in (0, 1)])
    mu, lr = (np.array([[point[name]] for point in over]) for name in ("mu", "lr"))
    ends = 3 / (1 + mu) + (starts - 3 / (1 + mu)) * (1 - 2 * lr * (1 + mu)) ** 3
    assert [(m.point, m.seed) for m in study.members] == [(p, n) for p in over for n in (0, 1)]
    s.assert_close([m.result.model.params for m in study.members], list(ends.ravel()))
    table, tasks = study.table(), (ends - 3) ** 2
    s.assert_close(table["valid/task mean"], list(tasks.mean(1)), rtol=1e-4)
    s.assert_close(table["valid/task std"], list(np.ptp(tasks, axis=1) / 2**0.5), atol=1e-5)
    assert (study.best(), study.front("l2")["lr"]) == (over[1], [0.1, 0.25])
    s.assert_close(study.predict(row[0]), ends[1].mean())
    s.assert_close(study.predict(row[0], over[2]), ends[2].mean())


@pytest.fixture(scope="module")
def study():
    over = {"mu": np.array([0.0, 0.1, 1.0]), "lr": [1e-4, 0.2]}
    return jt.sweep(simple, TRAIN, over=over, seeds=3, key=s.KEY, **OPTIONS)


def test_the_table_the_best_point_and_the_front(study):
    rows = pd.DataFrame(
        m.point | {name: column[-1] for name, column in m.result.history.items()}
        for m in study.members
    ).groupby(["mu", "lr"])
    table, means = pd.DataFrame(study.table()), rows.mean()
    np.testing.assert_allclose(table["valid/task mean"], means["valid/task"])
    np.testing.assert_allclose(table["train/l2 std"], rows.std()["train/l2"])
    assert tuple(study.best().values()) == means["valid/task"].idxmin()
    assert tuple(study.best("valid/l2", "max").values()) == means["valid/l2"].idxmax()

    pairs = means[["valid/l2", "valid/task"]]
    unbeaten = [at for at, row in pairs.iterrows() if not (pairs < row).all(axis=1).any()]
    front = study.front("l2")
    assert sorted(zip(front["mu"], front["lr"], strict=True)) == unbeaten
    assert 1 < len(unbeaten) < 6
    assert front["valid/l2 mean"] == sorted(front["valid/l2 mean"])


def test_the_ensemble_averages_the_seeds_of_one_point(study):
    chosen = [m.result.model.params for m in study.members if m.point == study.best()]
    logits = np.array([VALID["x"] @ p["kernel"] + p["bias"][None] for p in chosen])
    assert len(logits) == 3
    assert s.differ(logits[0], logits[1])
    s.assert_close(study.predict(VALID["x"]), logits.mean(0))
    probabilities = np.mean([np.exp(s.log_softmax(each)) for each in logits], axis=0)
    s.assert_close(study.predict(VALID["x"], transform=jax.nn.softmax), probabilities)
    with pytest.raises(ValueError, match="point must be one of"):
        study.predict(VALID["x"], {"mu": 7})


@pytest.mark.parametrize("mode", ["threads", "vmap"])
def test_a_stopped_study_resumes_and_grows(mode, study, tmp_path):
    def preempt(point, seed):
        def on_step(event):
            if (point["mu"], seed, event.step) == (0.1, 0, 4):
                handler, deadline = signal.getsignal(signal.SIGTERM), time.monotonic() + 20
                signal.raise_signal(signal.SIGTERM)  # to this thread, as the system may choose
                while signal.getsignal(signal.SIGTERM) is handler and time.monotonic() < deadline:
                    time.sleep(0.01)  # or this tiny run could end before the main thread wakes

        return [jt.Callback(on_step=on_step, writes=True)]

    options = OPTIONS | {"key": s.KEY, "run_dir": tmp_path, "mode": mode}
    over = {"mu": [0.1, 1], "lr": [0.2]}
    received = []
    with s.handling(signal.SIGTERM, lambda number, frame: received.append(number)):
        cut = jt.sweep(simple, TRAIN, over=over, callbacks=preempt, **options)
    assert received == [signal.SIGTERM]
    assert not cut.members[0].finished
    whole = jt.sweep(simple, TRAIN, over=over | {"mu": [1.0, 0.1]}, seeds=2, **options)
    assert len(list((tmp_path / "members").iterdir())) == 4
    assert json.loads((tmp_path / "study.json").read_text())["format"] == 1
    for member in whole.members:
        (twin,) = (m for m in study.members if (m.point, m.seed) == (member.point, member.seed))
        s.assert_close(member.result.state, twin.result.state, atol=1e-5 * (mode == "vmap"), rtol=0)
        assert member.result.history["epoch"] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("mode", ["threads", "vmap"])
def test_static_values_and_devices(mode):
    def sized(key, width):
        layers = [nnx.Linear(4, width, rngs=nnx.Rngs(key)), nnx.Linear(width, 3, rngs=nnx.Rngs(0))]
        return s.classifier(jt.from_nnx(nnx.Sequential(*layers)))

    options = {"key": s.KEY, "epochs": 1, "progress": False, "mode": mode}
    found = jt.sweep(
        sized, TRAIN, static={"width": [2, 5]}, devices=jax.devices("cpu")[1:3], **options
    )
    kernels = [m.result.model.params["layers"][0]["kernel"] for m in found.members]
    assert [kernel.shape for kernel in kernels] == [(4, 2), (4, 5)]
    assert {device.id for kernel in kernels for device in kernel.devices()} == {1, 2}
    member = found.members[0]
    logits = VALID["x"]
    for layer in map(jax.device_get(member.result.model.params["layers"]).__getitem__, (0, 1)):
        logits = logits @ layer["kernel"] + layer["bias"]
    task = jt.evaluate(member.trainer, member.result.model, VALID)["task"]
    s.assert_close(task, s.cross_entropy(logits, VALID["y"]).mean())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"over": {"mu": 0.1}}, r"list of values: write \[0.1\]"),
        ({"over": {"mu": []}}, "no values"),
        ({"over": {"mu": ["high"]}}, "Move it to static="),
        ({"over": {"mu": [1, 1]}}, "twice"),
        ({"over": [{"mu": 1}, {"lr": 1}]}, "other names"),
        ({"over": {"mu": [1]}, "static": {"mu": [1]}}, "both over and static"),
        ({"over": {"mu": range(5000), "lr": range(5000)}}, "the most is 10000"),
        ({"over": {"rate": [1]}}, "unexpected keyword argument 'rate'"),
        ({"seeds": 2, "callbacks": [jt.callbacks.csv_log("a.csv")]}, "one place"),
        ({"static": {"mu": [np.sin]}, "run_dir": "unused"}, "only numbers, text and lists"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jt.sweep(simple, TRAIN, key=s.KEY, **OPTIONS, **options)


def test_a_value_that_cannot_be_traced_is_pointed_to_static():
    with pytest.raises(TypeError, match="move what must be a Python number to static="):
        jt.sweep(
            lambda key, mu: simple(key, float(mu)), TRAIN, over={"mu": [1]}, key=s.KEY, **OPTIONS
        )


def test_whole_numbers_are_traced_as_floats_and_the_table_is_of_the_chosen_model():
    options = OPTIONS | {"valid": jt.Validation(VALID, every_steps=1), "epochs": 2}
    study = jt.sweep(
        lambda key, e: simple(key, mu=10 ** (e - 2), lr=3.0),
        TRAIN,
        over={"e": [-1, 0]},
        key=s.KEY,
        stop=jt.EarlyStopping(patience=None),
        **options,
    )
    assert study.table()["mu/l2 mean"] == pytest.approx([1e-3, 1e-2])
    lowest = [min(member.result.validations["valid/task"]) for member in study.members]
    assert study.table()["valid/task mean"] == lowest
    assert lowest != [min(member.result.history["valid/task"]) for member in study.members]


def test_a_traced_value_inside_an_equinox_module_is_refused():
    import equinox as eqx

    def dropping(key, p):
        net = eqx.nn.Sequential([eqx.nn.Dropout(p), eqx.nn.Linear(4, 3, key=key)])
        return s.classifier(jt.from_equinox(net))

    with pytest.raises(ValueError, match="belongs in static="):
        jt.sweep(dropping, TRAIN, over={"p": [0.1]}, key=s.KEY, **OPTIONS)
