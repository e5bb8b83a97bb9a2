import csv
import itertools

import jax
import numpy as np
import optax
import pandas as pd
import pytest

import jaxtrain as jt
from tests import support as s

DATA, TRAINER = s.classes(), s.classifier()


def fit(*callbacks, trainer=TRAINER, **options):
    return s.fit(trainer, DATA, callbacks=callbacks, **{"batch_size": 10, **options})


def test_hooks_come_in_order_at_exact_steps_with_events_that_stay_readable():
    seen = []
    hooks = ("on_train_begin", "on_epoch_begin", "on_step", "on_epoch_end", "on_train_end")
    fit(jt.Callback(every=4, **{h: lambda e, h=h: seen.append((h[3:], e)) for h in hooks}))
    assert [(name, event.epoch, event.step) for name, event in seen] == [
        ("train_begin", 0, 0),
        ("epoch_begin", 1, 0),
        ("step", 1, 4),
        ("epoch_end", 1, 5),
        ("epoch_begin", 2, 5),
        ("step", 2, 8),
        ("epoch_end", 2, 10),
        ("train_end", 2, 10),
    ]
    for _, event in seen:
        s.assert_same(event.state, fit(max_steps=event.step).state)


def test_all_callbacks_are_called_even_after_one_stops():
    steps = []
    stop = jt.Callback(on_step=lambda event: jt.Stop("enough"), every=7)
    result = fit(stop, jt.Callback(on_step=lambda event: steps.append(event.step)))
    assert (result.stop_reason, result.stop_message, steps[-1]) == ("callback", "enough", 7)
    assert result.state.step == 7


def test_a_replaced_state_reaches_later_callbacks_and_the_next_step(compilations):
    logged = []
    change = jt.Callback(on_step=lambda event: event.state.replace(mu={"l2": event.step}), every=3)
    watch = jt.Callback(on_step=lambda e: logged.append((e.logs["mu/l2"], e.state.mu["l2"])))
    fit(change, watch, epochs=1)
    s.assert_close(logged, [(0.01, 0.01), (0.01, 0.01), (0.01, 3), (3, 3), (3, 3)])
    compilations.clear()
    fit(change, epochs=3)
    assert not compilations


def test_a_callback_can_veto_a_batch():
    veto = jt.Callback(on_step=lambda event: event.undo(), every=3)
    s.assert_same(fit(veto, max_steps=3).state, fit(max_steps=2).state.replace(step=3))


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda event: True, "jt.Stop"),
        (lambda event: event.state.replace(params={"w": 1.0}), "changed structure"),
        (lambda event: event.memory.update(best=np.zeros(2)), "cannot be checkpointed"),
    ],
)
def test_a_bad_answer_is_explained(hook, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(jt.Callback(on_epoch_end=hook), run_dir=tmp_path)


def test_period_logs_give_running_and_current_means():
    lines, losses = [], []
    watch = jt.Callback(on_step=lambda event: losses.append(event.logs["train/loss"]))
    fit(jt.callbacks.log_periods(4, lines.append), watch)
    running, current = lines[1].split("current:")
    assert running.startswith(f"epoch 2  step 8  running: train/loss={np.mean(losses[5:8]):.4g}")
    assert current.startswith(f" train/loss={np.mean(losses[4:8]):.4g}")
    assert len(lines) == 2


def test_statistics_are_of_values_after_and_gradients_before_the_update():
    reports, trainer = {}, s.classifier(s.noisy(), optax.sgd(1.0))
    after = fit(jt.callbacks.parameter_statistics(10, reports.__setitem__), trainer=trainer)
    value = np.asarray(after.state.params["in"])
    gradient = np.abs(fit(trainer=trainer, max_steps=9).state.params["in"] - value)
    expected = {"value_mean": np.abs(value).mean(), "value_max": np.abs(value).max()}
    expected |= {"gradient_mean": gradient.mean(), "gradient_max": gradient.max()}
    s.assert_close(reports[10]["in"], expected, rtol=1e-4)


def test_a_plateau_reduces_the_rate_also_across_a_resume(tmp_path):
    model = jt.from_function(lambda p, x: p + x[:, 0], 0.0)
    objective = jt.Objective(lambda ctx: -ctx.params)
    trainer = jt.Trainer(model, objective, optax.sgd(1.0), metrics={"flat": lambda ctx: 1.0})
    plateau = jt.callbacks.reduce_on_plateau(
        "train/flat", "min", factor=0.5, patience=2, min_scale=0.2
    )
    for epochs in (2, 9):
        result = fit(plateau, trainer=trainer, batch_size=None, epochs=epochs, run_dir=tmp_path)
    s.assert_close(
        list(-np.diff(result.history["train/task"])), [1, 1, 1, 0.5, 0.5, 0.25, 0.25, 0.2]
    )
    with pytest.raises(ValueError, match="monitor must be one of"):
        fit(jt.callbacks.reduce_on_plateau())


def test_snapshots_keep_the_newest(tmp_path):
    fit(jt.callbacks.snapshots(tmp_path, every_epochs=2, keep=2), epochs=7)
    models = jt.callbacks.load_snapshots(tmp_path, TRAINER)
    assert list(models) == [4, 6]
    s.assert_same(models[4], fit(epochs=4).model)
    with pytest.raises(ValueError, match="another run's snapshots"):
        fit(jt.callbacks.snapshots(tmp_path))


def test_a_csv_log_repeats_no_row_after_a_crash(tmp_path):
    def crash(event):
        if event.epoch == 3:
            raise OSError("power cut")

    log, options = jt.callbacks.csv_log(tmp_path / "log.csv"), {"run_dir": tmp_path / "run"}
    with pytest.raises(OSError, match="power cut"):
        fit(
            log,
            jt.Callback(on_epoch_end=crash, writes=True),
            epochs=4,
            checkpoint_every=7,
            **options,
        )
    history = fit(log, epochs=4, **options).history
    logged = pd.read_csv(tmp_path / "log.csv").to_dict("list")  # with the first attempt's times
    assert list(logged) == list(history)
    s.assert_close(s.untimed(logged), s.untimed(history), rtol=1e-12, atol=0)


def test_names_stay_text_in_a_csv_log(tmp_path):
    fit(jt.callbacks.csv_log(tmp_path / "log.csv"), valid={'=1+1,"': DATA}, epochs=1)
    header, row = csv.reader((tmp_path / "log.csv").read_text().splitlines())
    assert "'=1+1,\"/task" in header
    assert len(header) == len(row)


def test_tensorboard_gets_the_history(tmp_path):
    history = fit(jt.callbacks.tensorboard(tmp_path, every=4)).history
    points = s.board_points(tmp_path)
    s.assert_close(points["train/task"], list(zip([5, 10], history["train/task"], strict=True)))
    assert [step for step, _ in points["period/train/task"]] == [4, 8]


def test_six_quick_fits_lose_nothing_in_one_tensorboard_folder(tmp_path):
    metrics = {"acc@1": lambda ctx: ctx.batch["y"], "acc 1": lambda ctx: -ctx.batch["y"]}
    trainer = s.towards_ten(optax.sgd(0.1)).replace(metrics=metrics)
    for y in range(1, 7):
        s.fit(trainer, s.ONE_ROW | {"y": [1.0 * y]}, callbacks=[jt.callbacks.tensorboard(tmp_path)])
    points = s.board_points(tmp_path)
    assert len(list(tmp_path.iterdir())) == 6
    for tag, sign in [("train/acc@1", 1), ("train/acc 1", -1)]:
        assert sorted(points[tag]) == sorted((n, sign * y) for n in (1, 2) for y in range(1, 7))


def test_an_event_gives_the_gradient_of_its_step():
    events = []
    fit(jt.Callback(on_step=events.append, every=7), trainer=s.classifier(optimizer=optax.sgd(1.0)))
    (event,) = events
    s.assert_close(
        event.gradients(), jax.tree.map(np.subtract, event.previous.params, event.state.params)
    )


def test_reduce_on_plateau_needs_a_monitor_if_a_term_has_data_of_its_own():
    trainer = s.towards_ten(optax.sgd(0.1))
    trainer = trainer.replace(objective=trainer.objective.add("t", lambda c: c.output**2, on="s"))
    options = {"valid": s.ONE_ROW, "sources": {"s": {"x": [0.0]}}}
    with pytest.raises(ValueError, match="'t' has data of its own"):
        s.fit(trainer, s.ONE_ROW, callbacks=[jt.callbacks.reduce_on_plateau()], **options)
    named = jt.callbacks.reduce_on_plateau("valid/task")
    s.assert_close(s.fit(trainer, s.ONE_ROW, callbacks=[named], **options).model.params, 3.2)


def test_an_endless_stream_gives_tensorboard_its_validations_and_says_what_never_acted(tmp_path):
    def run(callback):
        valid, trainer = jt.Validation(s.ONE_ROW, every_steps=1), s.towards_ten(optax.sgd(0.25))
        s.fit(trainer, itertools.repeat(s.ONE_ROW), valid=valid, max_steps=2, callbacks=[callback])

    run(jt.callbacks.tensorboard(tmp_path))
    assert s.board_points(tmp_path)["valid/task"] == [(1, 25), (2, 6.25)]
    with pytest.warns(jt.TrainingWarning, match="reduce_on_plateau.*did nothing"):
        run(jt.callbacks.reduce_on_plateau())
