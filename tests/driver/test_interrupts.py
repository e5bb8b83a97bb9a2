"""Ctrl-C and SIGTERM save the run, and then have their usual effect."""

import os
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import optax
import pytest

import jaxtrain as jt
from tests import support as s

SCRIPT = """
import os, signal, sys
import optax
import jaxtrain as jt
from tests import support as s

signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
send = jt.Callback(on_step=lambda event: os.kill(os.getpid(), int(sys.argv[2])), every=3)
s.fit(s.towards_ten(optax.sgd(0.25)), s.ONE_ROW, epochs=9, run_dir=sys.argv[1], callbacks=[send])
print("The script went on.")
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_script_saves_its_run_and_ends_as_the_signal_would_end_it(number, tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path, str(number.value)]
    ended = subprocess.run(command, cwd=s.ROOT, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout) == (-number, ""), ended.stderr
    saved = jt.load(tmp_path)
    assert (saved.stop_reason, saved.step) == ("interrupted", 3)
    s.assert_close(saved.params, 10 - 10 / 2**3)


def test_ctrl_c_ends_a_loop_of_fits_once_the_run_is_saved(tmp_path):
    trainer = s.towards_ten(optax.sgd(0.25))
    press = jt.Callback(on_epoch_end=lambda event: signal.raise_signal(signal.SIGINT))
    with s.handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        [s.fit(trainer, s.ONE_ROW, run_dir=tmp_path / name, callbacks=[press]) for name in "abc"]
    assert [path.name for path in tmp_path.iterdir()] == ["a"]
    assert jt.load(tmp_path / "a").stop_reason == "interrupted"
    assert s.fit(trainer, s.ONE_ROW, run_dir=tmp_path / "a").model.params == 7.5


class Slow:
    """Once it is set, each validation batch takes a while, and one of them sends SIGTERM."""

    signal_at, batches = None, 0

    @classmethod
    def note(cls, is_valid):
        if is_valid and cls.signal_at is not None:
            cls.batches += 1
            time.sleep(0.001)
            if cls.batches == cls.signal_at:
                os.kill(os.getpid(), signal.SIGTERM)

    @classmethod
    def metric(cls, ctx):
        jax.debug.callback(cls.note, ctx.batch["_is_valid"][0])
        return ctx.output[:, 0]


SLOW = s.classifier(s.noisy(), metrics={"slow": jt.Metric(Slow.metric)})
TRAIN, VALID = (s.classes(n, n) | {"_is_valid": np.full(n, n == 100)} for n in (12, 100))


def halve(event):
    return event.state.replace(rate_scale=event.state.rate_scale / 2)


@pytest.mark.parametrize(
    ("plan", "options", "earlier", "step"),
    [
        ({"before": True}, {}, 0, 0),
        ({"every_steps": 2}, {}, 0, 2),
        ({}, {}, 1, 6),  # the last epoch
        ({}, {"max_steps": 2}, 0, 2),  # an epoch that is cut short
        ({}, {"batch_size": None, "callbacks": []}, 1, 2),  # epochs that could run in one program
    ],
)
def test_a_signal_cuts_a_validation_short_and_the_resumed_run_repeats_it(
    plan, options, earlier, step, tmp_path, monkeypatch
):
    callbacks = [jt.Callback(on_step=halve, on_epoch_end=halve, every=2)]
    options = {"batch_size": 4, "stop": jt.EarlyStopping(), "callbacks": callbacks} | options
    options["valid"] = jt.Validation(VALID, batch_size=1, **plan)
    whole = s.fit(SLOW, TRAIN, **options)
    with monkeypatch.context() as patch, s.handling(signal.SIGTERM, lambda number, frame: None):
        patch.setattr("jaxtrain.driver.stepping.training._RUN_SECONDS", 0.01)
        patch.setattr(Slow, "signal_at", 100 * earlier + 10)
        patch.setattr(Slow, "batches", 0)
        cut = s.fit(SLOW, TRAIN, run_dir=tmp_path, **options)
        assert Slow.batches < Slow.signal_at + 50
    saved = jt.load(tmp_path)
    assert (cut.stop_reason, saved.stop_reason, saved.step) == ("interrupted", "interrupted", step)
    assert len(saved.validations["step"]) == earlier
    s.assert_same_run(s.fit(SLOW, TRAIN, run_dir=tmp_path, **options), whole)


def test_a_signal_does_not_wait_for_a_slow_loader_of_validation_data(tmp_path):
    class Loader:
        def __iter__(self):
            for number in range(40):
                if is_slow:
                    read.append(number)
                    time.sleep(0.1)
                    if number == 1:
                        os.kill(os.getpid(), signal.SIGTERM)
                yield s.classes(2, number)

    def slow_down(event):
        is_slow.append(True)

    trainer, is_slow, read = s.classifier(), [], []
    options = {"valid": jt.Validation(Loader(), keep_predictions=True)}
    whole = s.fit(trainer, s.classes(), **options)
    with s.handling(signal.SIGTERM, lambda number, frame: None):
        slow = jt.Callback(on_epoch_end=slow_down, writes=True)
        s.fit(trainer, s.classes(), run_dir=tmp_path, callbacks=[slow], **options)
    assert (jt.load(tmp_path).step, len(read) < 20) == (2, True)
    is_slow.clear()
    resumed = s.fit(trainer, s.classes(), run_dir=tmp_path, **options)
    s.assert_same_run(resumed, whole)
    s.assert_same(resumed.predictions, whole.predictions)
