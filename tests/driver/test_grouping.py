"""However steps are grouped into programs, a run has the same bits."""

import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt
from jaxtrain.devices.placement import Placement
from jaxtrain.driver import short_epochs
from jaxtrain.driver.stepping import epochs, training
from tests import support as s

DATA, VALID = s.classes(40), s.classes(23, seed=1) | {"weight": s.weights(23)}
WATCH = jt.Callback(on_epoch_end=lambda event: None)  # so that each epoch ends on the host
SAMPLER = jt.Sampler(
    lambda key: {"x": jax.random.normal(key, (8, 4)), "y": jnp.arange(8) % 3}, steps=3
)


def trainer(mu=0.01, **options):
    return s.classifier(s.noisy(), optax.sgd(0.3, 0.9), mu, **options)


def on_source():
    objective = trainer().objective.add("far", lambda ctx: (ctx.output**2).mean(1), 0.01, on="far")
    return trainer().replace(objective=objective)


def skipping():
    def bad(ctx):
        return jnp.where(ctx.step % 7 == 3, jnp.nan, 0.0) * ctx.output[:, 0]

    return trainer(on_nonfinite="skip").replace(objective=trainer().objective.add("bad", bad))


STOP = jt.EarlyStopping(patience=25)
RUNS = {
    "full batch": (trainer, DATA, {"stop": STOP}),
    "a short batch": (trainer, DATA, {"batch_size": 16, "stop": jt.EarlyStopping(patience=None)}),
    "a sampler and an average": (
        lambda: trainer(average=jt.averages.exponential(0.9)),
        SAMPLER,
        {"stop": STOP},
    ),
    "a warm-up": (lambda: trainer(jt.mu.warmup(0.1, 40)), DATA, {"stop": STOP}),
    "a limit": (lambda: trainer(jt.mu.target(20.0)), DATA, {"stop": STOP}),
    "skipped steps": (skipping, DATA, {}),
    "extra epochs": (
        lambda: trainer(augment=lambda key, b: b | {"x": s.dropped(key, b["x"], 0.9)}),
        DATA,
        {"stop": jt.EarlyStopping(patience=5, extra_epochs=4, smoothing=3, min_delta=1e-3)},
    ),
    "sources, two sets and a computed monitor": (
        on_source,
        DATA,
        {
            "sources": {"far": jt.Source({"x": 3 * DATA["x"]}, 8)},
            "valid": jt.Validation({"a": VALID, "b": DATA}, every_epochs=3, batch_size=5),
            "stop": jt.EarlyStopping(lambda logs: logs["a/task"] + logs["train/far"], "min", 9),
        },
    ),
    "a metric of sums, validated by steps": (
        lambda: trainer(metrics={"f1": jt.metrics.f1()}),
        DATA,
        {"valid": jt.Validation(VALID, every_epochs=None, every_steps=20), "stop": STOP},
    ),
}


@pytest.fixture
def counts(monkeypatch):
    """How many epochs each program of whole epochs was given."""
    start, seen = epochs.Epochs.start, []
    monkeypatch.setattr(short_epochs, "_USUAL_EPOCHS", 2)
    monkeypatch.setattr(training, "_RUN_SECONDS", 1e3)
    monkeypatch.setattr(epochs.Epochs, "start", lambda *a: seen.append(len(a[-1])) or start(*a))
    return seen


@pytest.mark.parametrize("name", RUNS)
def test_many_epochs_in_one_program_equal_epochs_taken_one_by_one(name, counts):
    build, data, options = RUNS[name]
    own, options = build(), {"epochs": 150, "valid": VALID} | options
    singly = s.fit(own, data, callbacks=[WATCH], **options)
    assert not counts
    together = s.fit(own, data, **options)
    assert max(counts) > 10
    s.assert_same_run(together, singly)
    assert together.best_step == singly.best_step


def test_short_epochs_are_saved_on_time_and_resumed(counts, tmp_path):
    own, options = trainer(), {"valid": VALID, "stop": jt.EarlyStopping(patience=None)}
    whole = s.fit(own, DATA, epochs=120, callbacks=[WATCH], **options)
    for last in (70, 120):
        resumed = s.fit(own, DATA, epochs=last, run_dir=tmp_path, checkpoint_every=50, **options)
    assert counts == [1, 49, 20, 1, 29, 20]
    s.assert_same_run(resumed, whole)
    s.assert_same(jt.load(tmp_path).params, whole.model.params)


def test_a_bad_step_among_short_epochs_is_found_unless_the_run_stops_before_it(counts):
    def bad(ctx):
        return jnp.sqrt(jnp.where(ctx.step == 90, 0.0, 1.0) * ctx.output[:, 0] ** 2)

    own = trainer().replace(objective=trainer().objective.add("bad", bad, 1e-3))
    with pytest.raises(jt.NonFiniteError) as caught:
        s.fit(own, DATA, epochs=200)
    assert (caught.value.step, caught.value.part, max(counts)) == (90, "gradient", 199)
    s.assert_same(caught.value.state, s.fit(own, DATA, epochs=90).state)
    stop = jt.EarlyStopping(patience=30, min_delta=9)
    assert s.fit(own, DATA, epochs=200, stop=stop).history["epoch"][-1] == 31


def test_a_log_gets_the_first_epochs_and_the_last_but_not_all(capsys):
    s.fit(s.regressor(), s.amounts(), epochs=3000, progress=True)
    epochs = [int(line.split()[1].split("/")[0]) for line in capsys.readouterr().err.splitlines()]
    assert (epochs[:100], epochs[-1]) == (list(range(1, 101)), 3000)
    assert len(epochs) < 200


def interrupted(own, data, folder, **options):
    ring = jt.Callback(
        on_step=lambda e: signal.raise_signal(signal.SIGINT) if e.step == 45 else None, every=45
    )
    with pytest.raises(KeyboardInterrupt):
        s.fit(own, data, run_dir=folder, callbacks=[ring], **options)
    return s.fit(own, data, run_dir=folder, callbacks=[ring], **options)


@pytest.mark.parametrize("is_large", [False, True])
def test_nothing_that_pauses_an_accelerator_changes_a_bit(is_large, request, monkeypatch, tmp_path):
    if is_large:
        request.getfixturevalue("donating")
    monkeypatch.setattr(Placement, "platform", "gpu")
    own, data, options = trainer(jt.mu.balance(0.1, every=7)), s.classes(141), {"batch_size": 2}
    runs = [
        s.fit(own, data, **options, **more)
        for more in (
            {},
            {"run_dir": tmp_path / "saved", "checkpoint_every": 50},
            {"callbacks": [jt.Callback(on_step=lambda event: None, every=9)]},
            {"valid": jt.Validation(VALID, every_steps=13)},
            {"gradients": 11},
        )
    ]
    runs.append(interrupted(own, data, tmp_path / "interrupted", **options))
    monkeypatch.setattr(training, "_RUN_SECONDS", 1e-9)  # as on a slow machine
    runs.append(s.fit(own, data, **options))
    for run in runs[1:]:
        s.assert_same(
            (run.state, run.history["train/loss"]), (runs[0].state, runs[0].history["train/loss"])
        )


def test_batches_of_several_shapes_train_in_their_order_and_resume(monkeypatch, tmp_path):
    monkeypatch.setattr(training, "_RUN_SECONDS", 1e3)
    sizes = np.random.default_rng(0).choice([3, 4, 7], 60)
    stream = [s.amounts(size, seed) for seed, size in enumerate(sizes)]
    own = s.regressor(optax.sgd(0.01), metrics={"mae": jt.metrics.mae()})
    w, b = (np.array(own.model.params[name], float) for name in "wb")
    for batch in stream:
        error = batch["x"] @ w + b - batch["y"][:, None]
        w, b = w - 0.02 * batch["x"].T @ error / len(error), b - 0.02 * error.mean()
    whole = s.fit(own, stream, valid=stream, epochs=1)
    x, y = (np.concatenate([batch[key] for batch in stream]) for key in "xy")
    losses = ((x @ w + b)[:, 0] - y) ** 2
    s.assert_close(
        (whole.model.params, whole.history["valid/task"][0]), ({"w": w, "b": b}, losses.mean())
    )
    s.assert_close(jt.row_losses(own, whole.model, stream), losses, atol=1e-5)
    s.fit(own, stream, valid=stream, epochs=1, max_steps=33, run_dir=tmp_path)
    s.assert_same_run(s.fit(own, stream, valid=stream, epochs=1, run_dir=tmp_path), whole)
    stream[41]["y"][2] = np.nan
    with pytest.raises(ValueError, match="batch 41"):
        s.fit(own, stream)


@pytest.mark.usefixtures("donating")
def test_rules_of_three_periods_need_one_program(compilations):
    objective = jt.Objective(jt.losses.cross_entropy())
    for every in (2, 3, 5):
        objective = objective.add(f"l2_{every}", jt.penalties.l2(), jt.mu.balance(every=every))
    result = s.fit(s.classifier().replace(objective=objective), DATA, batch_size=1, epochs=1)
    assert compilations.count("jit(looped)") == 1
    assert len({result.history[f"mu/l2_{every}"][0] for every in (2, 3, 5)}) == 3
