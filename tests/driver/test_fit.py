import gc
import io
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxtrain as jt
from tests import support as s

DATA, VALID = s.classes() | {"weight": s.weights()}, s.classes(23, seed=1)
TRAINER = s.classifier(s.noisy(), mu=jt.mu.warmup(0.01, steps=6))


def convolutional():
    def apply(params, x):
        return jax.lax.conv(x[:, None], params, (1,), "VALID")[:, :, 0]

    return jt.from_function(apply, np.random.default_rng(0).normal(size=(3, 1, 4)))


@pytest.mark.parametrize(
    ("trainer", "options"),
    [
        (TRAINER, {"batch_size": 16}),
        (TRAINER, {"batch_size": 16, "keep_on_device": False}),
        (TRAINER, {"batch_size": 16, "shuffle": False}),
        (TRAINER, {"batch_size": None}),
        (s.classifier(convolutional(), accumulate=2), {"batch_size": 16}),
    ],
)
def test_fit_equals_a_plain_loop(trainer, options):
    result = s.fit(trainer, DATA, epochs=3, **options)

    state, step, tasks = trainer.init(s.KEY, DATA), jax.jit(trainer.train_step), []
    key = s.KEY if options.get("shuffle", True) else None
    for _ in range(3):
        total = 0.0
        for batch in jt.batches(DATA, options["batch_size"], key=key, step=state.step):
            state, info = step(state, batch)
            total += info.terms["task"] * len(batch["y"])
        tasks.append(total / 50)
    s.assert_close((result.state, result.history["train/task"]), (state, tasks))


def test_every_row_counts_once_at_its_true_shape_in_a_new_order():
    batches = []
    watch = jt.Callback(on_step=lambda event: batches.append(event.batch()["row"].tolist()))
    trainer = s.classifier(optimizer=optax.sgd(0.0))
    data = DATA | {"row": np.arange(50)}
    history = s.fit(trainer, data, batch_size=16, callbacks=[watch]).history
    assert [len(batch) for batch in batches] == [16, 16, 16, 2] * 2
    first, second = np.concatenate(batches[:4]), np.concatenate(batches[4:])
    assert sorted(first) == sorted(second) == list(range(50))
    assert s.differ(first, second)
    losses = s.cross_entropy(s.logits_of(trainer.model.params, DATA["x"]), DATA["y"])
    s.assert_close(history["train/task"], [np.average(losses, weights=DATA["weight"])] * 2)


def test_an_epoch_longer_than_a_dispatch_counts_every_row():
    data, trainer = s.amounts(2500), s.regressor(optax.sgd(0.0))
    history = s.fit(trainer, data, valid=data, batch_size=1).history
    expected = ((s.logits_of(trainer.model.params, data["x"])[:, 0] - data["y"]) ** 2).mean()
    s.assert_close((history["train/task"], history["valid/task"]), [expected] * 4)


def test_history_is_a_table():
    frame = pd.DataFrame(s.fit(TRAINER, DATA, valid=VALID, batch_size=16).history)
    both = [f"{part}/{name}" for part in ("train", "valid") for name in ("task", "l2", "accuracy")]
    assert list(frame) == ["epoch", "step", *s.TIMES, "train/loss", *both, "mu/l2", "learning_rate"]
    assert frame[["epoch", "step"]].to_numpy().tolist() == [[1, 4], [2, 8]]
    assert (frame.train_seconds > 0).all()
    assert (frame.train_seconds < frame.seconds).all()


def test_watching_changes_no_bit_and_another_key_does():
    quiet = s.fit(TRAINER, DATA, batch_size=16)
    valid = jt.Validation(VALID, every_steps=3, before=True)
    watch = jt.Callback(on_step=lambda event: None)
    watched = s.fit(TRAINER, DATA, batch_size=16, valid=valid, callbacks=[watch])
    s.assert_same(quiet.state, watched.state)
    assert quiet.history["train/loss"] == watched.history["train/loss"]
    other = s.fit(TRAINER, DATA, batch_size=16, key=jax.random.PRNGKey(1))
    assert s.differ(quiet.state.params, other.state.params)


def test_the_same_key_gives_the_same_bits_in_a_new_process():
    code = (
        "from tests import support as s; "
        "result = s.fit(s.classifier(s.noisy()), s.classes(), batch_size=25); "
        "print(result.state.params['in'].tolist())"
    )
    there = subprocess.check_output([sys.executable, "-c", code], cwd=s.ROOT, text=True)
    here = s.fit(s.classifier(s.noisy()), s.classes(), batch_size=25).state.params["in"]
    assert there.strip() == str(here.tolist())


def test_two_fits_leave_the_model_and_the_data_intact():
    data = jax.device_put(DATA)
    before = s.plain((TRAINER.model, data))
    s.assert_same_run(*(s.fit(TRAINER, data, batch_size=16) for _ in range(2)))
    s.assert_same((TRAINER.model, data), before)


@pytest.mark.parametrize("stream", [False, True])
def test_only_the_first_epoch_of_the_first_fit_compiles(compilations, stream):
    counts, trainer = [], TRAINER.replace()
    options = {"batch_size": None if stream else 16, "valid": VALID, "epochs": 4}
    options["callbacks"] = [jt.Callback(on_epoch_end=lambda _: counts.append(len(compilations)))]
    for seed in range(2):
        data = list(jt.batches(DATA, 16)) if stream else DATA
        s.fit(trainer, data, key=jax.random.key(seed), stop=jt.EarlyStopping(), **options)
    assert counts[0] > 0
    assert counts == [len(compilations)] * 8


def test_fits_and_epochs_leave_no_arrays_behind():
    def alive():
        gc.collect()
        return len(jax.live_arrays())

    counts = []
    watch = jt.Callback(on_epoch_end=lambda e: None if e.epoch % 20 else counts.append(alive()))
    for _ in range(2):
        s.fit(TRAINER, DATA, valid=VALID, batch_size=16, epochs=40, callbacks=[watch])
    assert counts == [counts[0]] * 4


def walker(**options):
    """Its one parameter, and its output, go 1, 2, 3... a step at a time."""
    model = jt.from_function(lambda p, x: p + 0 * x, 0.0)
    metrics = {"miss": lambda ctx: jnp.abs(ctx.output - ctx.batch["y"])}
    objective = jt.Objective(lambda ctx: -ctx.output)
    return jt.Trainer(model, objective, optax.sgd(1.0), metrics=metrics, **options)


WALKER, GOAL = walker(), (np.zeros(2), np.full(2, 3.0))


@pytest.mark.parametrize(
    ("limits", "reason", "last"),
    [
        ({"epochs": 50}, "early_stopping", 6),
        ({"epochs": 5}, "epochs", 5),
        ({"epochs": 50, "max_steps": 4}, "max_steps", 4),
    ],
)
def test_the_best_model_is_returned_however_the_run_ends(limits, reason, last):
    stop = jt.EarlyStopping("valid/miss", "min", patience=3)
    result = s.fit(WALKER, GOAL, valid=GOAL, stop=stop, **limits)
    assert (result.stop_reason, result.best_epoch) == (reason, 3)
    assert (result.model.params, result.state.params) == (3, last)


@pytest.mark.parametrize("valid", [None, GOAL])
def test_the_default_monitor_is_the_task_and_not_the_total(valid):
    trainer = WALKER.replace(objective=WALKER.objective.add("rising", lambda ctx: 9 * ctx.step))
    result = s.fit(trainer, GOAL, valid=valid, epochs=4, stop=jt.EarlyStopping(patience=1))
    assert (result.stop_reason, result.best_epoch) == ("epochs", 4)


def test_extra_epochs_run_without_augmentation_and_within_epochs():
    trainer = walker(augment=lambda key, batch: batch | {"y": batch["y"] + 100})
    stop = jt.EarlyStopping("valid/miss", "min", patience=1, extra_epochs=2)
    result = s.fit(trainer, GOAL, valid=GOAL, epochs=50, stop=stop)
    assert result.history["train/miss"] == [103, 102, 101, 100, 1, 2]
    assert len(s.fit(trainer, GOAL, valid=GOAL, epochs=5, stop=stop).history["epoch"]) == 5


def test_a_loss_threshold_stops_the_run():
    result = s.fit(WALKER, GOAL, epochs=50, stop=jt.EarlyStopping(threshold=-4))
    assert (result.stop_reason, result.history["train/task"][-1]) == ("early_stopping", -4)


def test_a_time_limit_stops_the_run():
    nap = jt.Callback(on_step=lambda event: time.sleep(0.01))
    result = s.fit(WALKER, GOAL, epochs=10**9, max_seconds=0.2, callbacks=[nap])
    assert result.stop_reason == "max_seconds"


def test_max_steps_reports_the_partial_epoch():
    result = s.fit(WALKER, GOAL, valid=GOAL, batch_size=1, epochs=9, max_steps=3)
    assert (result.history["step"], result.history["train/task"]) == ([2, 3], [-0.5, -2])
    assert result.history["valid/miss"] == [1, 0]


def test_validation_before_by_steps_and_by_epochs_on_named_sets():
    sets = {"near": GOAL, "far": [(np.zeros(1), np.full(1, 10.0))]}
    valid = jt.Validation(sets, before=True, every_epochs=2, every_steps=3, keep_predictions=True)
    stop = jt.EarlyStopping("near/miss", "min", patience=None)
    result = s.fit(WALKER, GOAL, valid=valid, batch_size=1, epochs=4, stop=stop)
    assert result.validations["step"] == [0, 3, 4, 6, 8]
    assert result.validations["far/miss"] == [10, 7, 6, 4, 2]
    np.testing.assert_equal(result.history["near/miss"], [np.nan, 1, 3, 5])
    assert {k: v.tolist() for k, v in result.predictions.items()} == {"near": [3, 3], "far": [3]}


def test_a_cap_on_rows_samples_sorted_data_and_a_large_batch_is_clamped():
    data = np.zeros(1000), np.arange(1000.0)
    history = s.fit(WALKER, data, max_rows=100, batch_size=10**12, epochs=1).history
    assert history["step"] == [1]
    assert 400 < history["train/miss"][0] < 600
    assert s.fit(WALKER, data, max_rows=100, batch_size=10, epochs=1).history["step"] == [10]


def test_continuing_from_a_state_equals_one_run():
    whole = s.fit(TRAINER, DATA, batch_size=16, epochs=4)
    first = s.fit(TRAINER, DATA, batch_size=16)
    s.assert_same(s.fit(TRAINER, DATA, batch_size=16, state=first.state).state, whole.state)


def test_continuing_takes_up_another_objective_optimizer_and_batch_size():
    first = s.fit(s.classifier(mu=0.5), DATA, batch_size=16)
    changed = s.classifier(optimizer=optax.sgd(0.1), mu=0.25)
    changed = changed.replace(objective=changed.objective.add("l1", jt.penalties.l1(), mu=0.1))
    second = s.fit(changed, DATA, state=first.state)
    s.assert_close(
        second.state.params, s.fit(changed.replace(model=first.model), DATA).state.params
    )
    assert (second.history["step"], second.history["mu/l2"]) == ([9, 10], [0.25, 0.25])


def test_continuing_uses_a_rate_that_was_put_into_the_state():
    trainer = WALKER.replace(optimizer=optax.inject_hyperparams(optax.sgd)(1.0))
    state = s.fit(trainer, GOAL).state
    state = state.replace(opt_state=optax.tree.set(state.opt_state, learning_rate=0.25))
    assert s.fit(trainer, GOAL, state=state).state.params == 2.5


def test_continuing_unfreezes_and_takes_larger_images():
    model = jt.from_function(lambda p, x: s.affine(p, x.mean((1, 2))), s.linear().params)
    frozen = optax.selective_transform(jt.optimizers.adam(0.1), freeze_mask={"w": True, "b": False})
    small, large = ((np.tile(DATA["x"][:, None, None], (n, n, 1)), DATA["y"]) for n in (2, 4))
    first = s.fit(s.classifier(model, frozen), small)
    second = s.fit(s.classifier(model), large, state=first.state)
    s.assert_same(first.model.params["w"], model.params["w"])
    s.assert_close(second.state.params, s.fit(s.classifier(first.model), small).state.params)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": 0}, r"not a seed.*jax.random.key\(0\)"),
        ({"stop": jt.EarlyStopping("valid/acuracy", "max")}, "train/task.*mean 'valid/accuracy'"),
        ({"epochs": 2.5}, "epochs must be a whole number"),
        ({"batch_size": 0}, "batch_size must be between 1"),
        ({"checkpoint_every": 5}, "needs a run_dir"),
        ({"state": TRAINER.model}, r"replace\(model="),
        ({"callbacks": [print]}, "jt.Callback"),
        ({"sources": {"edge": DATA}}, r"names \['edge'\]"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        s.fit(TRAINER, DATA, valid=VALID, **options)


def test_progress_is_a_line_an_epoch_in_a_log(capsys):
    s.fit(WALKER, GOAL)
    assert capsys.readouterr().err == ""
    s.fit(WALKER, GOAL, progress=True)
    first, second = capsys.readouterr().err.splitlines()
    assert first.startswith("epoch 1/2 ")
    assert second.endswith("train/loss=-1  train/task=-1  train/miss=2")


def test_progress_is_a_bar_with_time_left_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    s.fit(WALKER, GOAL, batch_size=1, epochs=3, progress=True)
    assert "6/6 [" in terminal.getvalue()
    assert "<00:00" in terminal.getvalue()


def test_predict_keeps_every_row_in_order():
    model, x = s.linear(), s.classes(33)["x"]
    for batch_size in (None, 8):
        s.assert_close(jt.predict(model, x.tolist(), batch_size), s.logits_of(model.params, x))
    with pytest.raises(jt.DataError, match="row 1 holds nan"):
        jt.predict(model, [[0.0] * 4, [np.nan] * 4])


def test_evaluate_repeats_itself_and_agrees_with_the_history():
    trainer = TRAINER.replace(metrics={"draw": lambda ctx: jax.random.uniform(ctx.key)})
    result = s.fit(trainer, DATA, valid=VALID, batch_size=16)
    first, second = (jt.evaluate(trainer, result.model, VALID, 16) for _ in range(2))
    assert first == second == {name: result.history[f"valid/{name}"][-1] for name in first}


def test_a_few_training_batches_do_not_displace_the_best_epoch():
    result = s.fit(WALKER, GOAL, batch_size=1, epochs=9, max_steps=5, stop=jt.EarlyStopping())
    assert (result.best_epoch, result.model.params) == (2, 4)


def test_a_sound_run_passes_under_debug_nans():
    with jax.debug_nans(True):
        assert s.fit(WALKER.replace(), GOAL, valid=GOAL, stop=jt.EarlyStopping()).best_epoch == 2
