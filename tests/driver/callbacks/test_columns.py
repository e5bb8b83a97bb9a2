"""The history's columns for the optimizer, and those that callbacks add."""

import csv
import functools
import types
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt
from jaxtrain.core.step.optax_adapter.adapter import OptaxSolver
from tests import support as s

DATA = {"x": np.ones(4, np.float32)}


def halving(step):
    return 0.08 * 0.5 ** step.astype(float)


def slope(optimizer, name="w"):
    """The gradient is 1, so plain descent moves by the learning rate."""
    model = jt.from_function(lambda p, x: p[name] * x, {name: jnp.float32(0)})
    return jt.Trainer(model, jt.Objective(lambda ctx: ctx.output), optimizer)


TRAINER = slope(optax.sgd(halving))


def test_the_rate_is_that_by_which_the_last_step_moved_also_after_a_plateau(tmp_path):
    moves = []
    watch = jt.Callback(
        on_step=lambda e: moves.append(e.previous.params["w"] - e.state.params["w"]), every=2
    )
    plateau = jt.callbacks.reduce_on_plateau("train/task", "max", patience=1, factor=0.1)
    options = {"epochs": 3, "batch_size": 2, "callbacks": [watch, plateau], "run_dir": tmp_path}
    s.fit(TRAINER, DATA, max_steps=3, **options)
    rates = s.fit(TRAINER, DATA, **options).history["learning_rate"]
    s.assert_close(rates, [0.04, 0.01, 0.0025 * 0.1])
    s.assert_close(rates, moves, rtol=1e-3)
    assert jt.load(tmp_path).history["learning_rate"] == rates


def doubled(optimizer):
    @functools.wraps(optimizer.update)
    def update(*arguments, **extra):
        updates, state = optimizer.update(*arguments, **extra)
        return optax.tree.scale(2.0, updates), state

    return optax.GradientTransformation(optimizer.init, update)


class Damped(NamedTuple):
    damping: jax.Array


DAMPED = optax.GradientTransformation(
    lambda params: Damped(jnp.float32(8)), lambda g, state, p: (g, Damped(state.damping / 2))
)
SECOND = {"learning_rate": 0.04}
PARTS = {"fast": optax.sgd(halving), "slow": optax.sgd(0.01), "held": optax.set_to_zero()}
OPTIMIZERS = [
    (optax.adamw(halving), SECOND),
    (optax.adafactor(halving), SECOND),
    (jt.optimizers.sgd(halving, momentum=0.9, weight_decay=0.1), SECOND),
    (jt.optimizers.lookahead(jt.optimizers.adam(0.04)), SECOND),
    (optax.inject_hyperparams(optax.sgd)(halving), SECOND),
    (optax.chain(optax.clip(1.0), optax.sgd(0.5), optax.scale_by_schedule(halving)), 0.02),
    (optax.chain(optax.scale_by_rms(), optax.scale_by_schedule(halving), optax.scale(-1)), SECOND),
    (optax.MultiSteps(optax.sgd(halving), 2), 0.08),
    (optax.apply_if_finite(optax.sgd(halving), 2), SECOND),
    (optax.conditionally_mask(optax.sgd(halving), lambda step: step >= 1), 0.08),
    (optax.conditionally_mask(optax.sgd(halving), lambda step: step >= 2), 0.0),
    (optax.conditionally_mask(optax.rprop(0.1), lambda step: step >= 1), {}),
    (optax.sgd(1.0), 1.0),
    (
        optax.partition(PARTS, {"w": "fast", "damping": "slow"}),
        {"learning_rate/fast": 0.04, "learning_rate/slow": 0.01},
    ),
    (optax.rprop(0.1), {}),
    (optax.chain(optax.sgd(0.1), optax.clip(0.01)), {}),
    (doubled(optax.sgd(0.1)), {}),
    (optax.chain(optax.trace(0.9), DAMPED), {"damping": 2.0}),
]


@pytest.mark.parametrize(("optimizer", "expected"), OPTIMIZERS)
def test_what_is_read_of_an_optimizer_s_second_step(optimizer, expected, standard_dtypes):
    @jax.jit
    def second():
        params = {"w": jnp.ones(()), "damping": jnp.ones(())}  # a parameter, and not to be shown
        states = [optimizer.init(params)]
        for _ in range(2):
            states.append(optimizer.update(params, states[-1], params)[1])
        holder = functools.partial(types.SimpleNamespace, params=params, rate_scale=jnp.ones(()))
        return OptaxSolver(optimizer).columns(*(holder(opt_state=state) for state in states[1:]))

    expected = expected if isinstance(expected, dict) else {"learning_rate": expected}
    assert jax.tree.map(float, second()) == pytest.approx(expected)


def add_square(event):
    if event.epoch > 1:
        event.logs["=square"] = jnp.float32(event.epoch**2)


def test_an_added_column_is_kept_everywhere_and_resumed(tmp_path):
    log = tmp_path / "log.csv"
    callbacks = [jt.Callback(on_epoch_end=add_square), jt.callbacks.csv_log(log)]
    options = {"batch_size": 2, "callbacks": callbacks, "run_dir": tmp_path / "run"}
    s.fit(TRAINER, DATA, **options)
    result = s.fit(TRAINER, DATA, epochs=3, **options)
    written = [float(row["'=square"]) for row in csv.DictReader(log.read_text().splitlines())]
    for column in (
        result.history["=square"],
        jt.load(tmp_path / "run").history["=square"],
        written,
    ):
        np.testing.assert_equal(column, [np.nan, 4, 9])


def test_a_csv_file_without_the_rate_is_continued(tmp_path):
    log = tmp_path / "log.csv"
    log.write_text("epoch,step,seconds,train_seconds,train/loss,train/task\n1,2,0,0,5,5\n")
    s.fit(TRAINER, DATA, batch_size=2, epochs=1, callbacks=[jt.callbacks.csv_log(log)])
    rows = list(csv.DictReader(log.read_text().splitlines()))
    np.testing.assert_allclose([float(row["learning_rate"]) for row in rows], [np.nan, 0.04])


@pytest.mark.parametrize(
    ("hook", "entry", "message"),
    [
        ("on_step", {"mine": 1.0}, "Only on_epoch_end"),
        ("on_epoch_end", {"mine": "text"}, "one number for each epoch"),
        ("on_epoch_end", {"train/task": 1.0}, "one of fit's own"),
    ],
)
def test_what_cannot_be_kept_is_not_dropped_silently(hook, entry, message):
    callback = jt.Callback(**{hook: lambda event: event.logs.update(entry)})
    with pytest.warns(jt.TrainingWarning, match=message) as caught:
        history = s.fit(TRAINER, DATA, batch_size=2, callbacks=[callback]).history
    assert len(caught) == 1
    assert "mine" not in history
    assert 1.0 not in history["train/task"]


@pytest.mark.parametrize("place", [0, 1, 2])
def test_an_added_column_reaches_the_logs_once_wherever_they_stand_in_the_list(place, tmp_path):
    log, board = tmp_path / "log.csv", tmp_path / "board"
    callbacks = [jt.callbacks.csv_log(log), jt.callbacks.tensorboard(board)]
    callbacks.insert(place, jt.Callback(on_epoch_end=add_square))
    s.fit(TRAINER, DATA, batch_size=2, epochs=3, callbacks=callbacks)
    rows, points = list(csv.DictReader(log.read_text().splitlines())), s.board_points(board)
    np.testing.assert_equal([float(row["'=square"]) for row in rows], [np.nan, 4, 9])
    assert points["=square"] == [(4, 4), (6, 9)]
    assert [step for step, _ in points["train/task"]] == [2, 4, 6]


def test_an_error_in_a_callback_is_recorded_and_the_run_resumes_as_if_unbroken(tmp_path):
    def callbacks(fails_at):
        def slow_down(event):
            return event.state.replace(rate_scale=event.state.rate_scale / 2)

        def fail(event):
            if event.epoch == fails_at:
                raise OSError("the tracker is down")

        return [jt.Callback(on_epoch_end=hook) for hook in (slow_down, fail, add_square)]

    options = {"batch_size": 2, "epochs": 3, "run_dir": tmp_path, "checkpoint_every": 3}
    with pytest.raises(OSError, match="tracker"):
        s.fit(TRAINER, DATA, callbacks=callbacks(2), **options)
    saved = jt.load(tmp_path)
    assert (saved.stop_reason, saved.stop_message, saved.step) == (
        "error",
        "the tracker is down",
        3,
    )
    whole = s.fit(TRAINER, DATA, batch_size=2, epochs=3, callbacks=callbacks(None))
    s.assert_same_run(s.fit(TRAINER, DATA, callbacks=callbacks(None), **options), whole)
    assert jt.load(tmp_path).stop_reason == "epochs"


def test_an_error_before_or_after_training_leaves_the_saved_reason(tmp_path):
    def fail(event):
        raise OSError("the tracker is down")

    for hook, epochs in [("on_train_end", 1), ("on_train_begin", 2)]:
        callbacks = [jt.Callback(**{hook: fail})]
        with pytest.raises(OSError, match="tracker"):
            s.fit(TRAINER, DATA, epochs=epochs, run_dir=tmp_path, callbacks=callbacks)
        saved = jt.load(tmp_path)
        assert (saved.stop_reason, saved.step) == ("epochs", 1)
