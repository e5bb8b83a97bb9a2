"""Directories that released versions wrote must keep opening. Never write `format1` again."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxtrain as jt
from tests import support as s

SAVED = Path(__file__).with_name("format1")


def count(event):
    event.memory["steps"] += 2


def run(run_dir, rate=0.1, **options):
    """Nothing here is random, so that any version of JAX continues it alike."""
    objective = (
        jt.Objective(jt.losses.squared_error())
        .add("l2", jt.penalties.l2(), jt.mu.target(9.0))
        .add("calm", jt.penalties.spectral_decoupling(), jt.mu.mhof(every=2))
        .add("dro", jt.penalties.group_dro(2))
    )
    trainer = jt.Trainer(
        jt.from_function(lambda params, x: x @ params["w"], {"w": np.array([0.5, -0.5])}),
        objective,
        jt.optimizers.adam(rate),
        preprocess=jt.preprocess.normalize(),
        average=jt.averages.exponential(0.5),
    )
    x = np.sin(np.arange(24.0) ** 2).reshape(12, 2)
    data = {"x": x, "y": x.sum(1), "group": ["a", "b"] * 6}
    options |= {"batch_size": 4, "epochs": 4, "shuffle": False, "stop": jt.EarlyStopping()}
    options["callbacks"] = [jt.Callback(on_step=count, every=2, memory={"steps": 0})]
    key = jax.random.key(0, impl="threefry2x32")
    return jt.fit(trainer, data, valid=data, key=key, run_dir=run_dir, progress=False, **options)


def test_format_1_loads(tmp_path):
    saved, fresh = jt.load(shutil.copytree(SAVED, tmp_path / "run")), run(None, max_steps=7)
    assert (saved.step, saved.stop_reason, saved.history["step"]) == (7, "max_steps", [3, 6, 7])
    del fresh.history["learning_rate"]  # format 1 had no such column
    s.assert_close(
        (saved.params, s.untimed(saved.history)),
        (fresh.model.params, s.untimed(fresh.history)),
        rtol=1e-4,
    )


def test_format_1_resumes(tmp_path):
    run_dir = shutil.copytree(SAVED, tmp_path / "run")
    first_seconds = jt.load(run_dir).history["seconds"][0]
    resumed, fresh = run(run_dir), run(None)
    assert resumed.history["seconds"][0] == first_seconds
    np.testing.assert_allclose(resumed.history["learning_rate"], [np.nan, np.nan, 0.1, 0.1])
    del resumed.history["learning_rate"], fresh.history["learning_rate"]
    s.assert_close(
        (resumed.state, s.untimed(resumed.history)),
        (fresh.state, s.untimed(fresh.history)),
        rtol=1e-4,
    )


def test_a_finished_run_of_format_1_is_returned_to_the_same_call_and_no_other(tmp_path):
    run_dir = shutil.copytree(SAVED, tmp_path / "run")
    saved = jt.load(run_dir)
    with pytest.raises(jt.RunDirectoryError, match="cannot be shown to be the same"):
        run(run_dir, rate=0.11, max_steps=7)
    result = run(run_dir, max_steps=7)
    assert result.history["seconds"][:2] == saved.history["seconds"][:2]  # of the whole epochs
    assert jt.load(run_dir).history == saved.history
    s.assert_same(result.model.params, saved.params)
