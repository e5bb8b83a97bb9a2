"""Ctrl-C and SIGTERM save the run, and then have their usual effect."""

import signal
import subprocess
import sys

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
