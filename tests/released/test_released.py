"""The run directories of earlier formats load, resume, and answer only for their own experiment."""

import functools
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxtrain as jt
from jaxtrain.core.step.loss import Loss
from tests import support as s
from tests.released import runs

HERE = Path(__file__).parent


def draw_as_before_format_3(monkeypatch):
    """Those samples drew a source's dropout anew in each microbatch."""
    monkeypatch.setattr(Loss, "_scored_sources", lambda loss: [])


@functools.cache
def uninterrupted(is_old):
    with pytest.MonkeyPatch.context() as monkeypatch:
        if is_old:
            draw_as_before_format_3(monkeypatch)
        return runs.images()


@pytest.mark.parametrize("sample", ["format1", "format2", "format3"])
def test_a_stored_run_resumes_from_the_middle_of_an_epoch(sample, tmp_path, monkeypatch):
    """It can equal a new run only while a key gives the same order of rows and the same draws."""
    whole = uninterrupted(is_old := sample != "format3")
    if is_old:
        draw_as_before_format_3(monkeypatch)
    run_dir = shutil.copytree(HERE / sample, tmp_path / "run")
    stored = jt.load(run_dir)
    assert (stored.step, stored.history["step"]) == (runs.MID_EPOCH, [5, runs.MID_EPOCH])
    # The call that wrote it goes on with the stored statistics.
    resumed = runs.images(jt.preprocess.normalize(axis=0) if is_old else None, run_dir=run_dir)
    assert resumed.history["seconds"][0] == stored.history["seconds"][0]
    assert list(resumed.history) == list(whole.history)
    assert (resumed.best_epoch, resumed.best_step) == (whole.best_epoch, whole.best_step)
    s.assert_close(resumed.model, whole.model, rtol=1e-4)
    for table in ("history", "validations"):
        found, wanted = (s.untimed(getattr(result, table)) for result in (resumed, whole))
        for name in wanted.keys() - {"learning_rate"}:  # the samples are older than that column
            np.testing.assert_allclose(found[name], wanted[name], 1e-4, 1e-6, err_msg=name)
    assert jt.load(run_dir).history["step"] == [5, 10, 12]


@pytest.mark.parametrize(
    ("sample", "call", "name"),
    [("format2-frozen", runs.frozen, "head"), ("format2-schedule-free", runs.schedule_free, "w")],
)
@pytest.mark.usefixtures("standard_dtypes")
def test_a_finished_run_is_returned_to_the_same_call_and_no_other(sample, call, name, tmp_path):
    run_dir = shutil.copytree(HERE / sample, tmp_path / "run")
    stored = jt.load(run_dir)
    with pytest.raises(jt.RunDirectoryError, match="cannot be shown to be the same"):
        call(rate=0.03, run_dir=run_dir)
    result = call(run_dir=run_dir)
    assert result.history["seconds"] == stored.history["seconds"]
    s.assert_same(result.model.params[name], stored.params[name])


@pytest.mark.parametrize("sample", ["format1", "format2"])
def test_a_finished_run_that_a_callback_steered_is_returned_if_it_repeats(
    sample, tmp_path, monkeypatch
):
    run_dir = shutil.copytree(HERE / sample, tmp_path / "run")
    stored, options = jt.load(run_dir), {"run_dir": run_dir, "max_steps": runs.MID_EPOCH}
    with pytest.raises(jt.RunDirectoryError, match=r"cannot be shown.*allow_changes=True"):
        runs.images(**options)  # the samples drew a source's dropout anew in each microbatch
    s.assert_same(runs.images(allow_changes=True, **options).model.params, stored.params)
    draw_as_before_format_3(monkeypatch)
    s.assert_same(runs.images(**options).model.params, stored.params)


def test_a_stored_run_with_a_frozen_base_loads_whole():
    stored = jt.load(
        HERE / "format2-frozen", runs.tuner().model.replace(frozen=None, params=runs.TUNED)
    )
    np.testing.assert_array_equal(stored.model.unwrap()["base"], runs.waves(4, 4096))
    np.testing.assert_allclose(stored.model.unwrap()["head"], 1.0)  # one step of 0.5 from 0 to 1


@pytest.mark.usefixtures("standard_dtypes")
def test_a_stored_schedule_free_run_loads_and_resumes_its_evaluation_point(tmp_path):
    x, z, points = 0.0, 0.0, []
    for t in range(1, 6):  # the paper's sequences, of which (x + z) / 2 is trained and x returned
        z -= 0.1 * ((x + z) / 2 - 10)
        x += (z - x) / t
        points.append(x)
    run_dir = shutil.copytree(HERE / "format2-schedule-free", tmp_path / "run")
    model = jt.from_function(lambda p, x: p["w"] + x, {"w": 0.0})
    s.assert_close(jt.load(run_dir).params, points[2])
    s.assert_close(jt.load(run_dir, model).model.params, points[2])
    s.assert_close(runs.schedule_free(run_dir=run_dir, epochs=5).model.params, points[4])
    s.assert_close(jt.load(run_dir).params, points[4])


def test_a_stored_run_of_players_and_teachers_loads_and_resumes(tmp_path):
    run_dir = shutil.copytree(HERE / "format3-players", tmp_path / "run")
    stored = jt.load(run_dir)
    s.assert_close(stored.params, {"a": 7.0, "b": 2.0})  # a went through 4, 6 and 7
    resumed = runs.players(run_dir=run_dir, epochs=4)
    assert resumed.history["seconds"][:3] == stored.history["seconds"]
    s.assert_close(resumed.model.params, {"a": 7.5, "b": (2 + 17 / 3) / 2})
