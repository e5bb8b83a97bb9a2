"""Every file that the library writes: nothing of the user's is lost, and no save is feigned."""

import errno
import json
import shutil
import time

import numpy as np
import optax
import pytest
from orbax.checkpoint import Checkpointer

import jaxtrain as jt
from jaxtrain.store.local import Local
from tests import support as s

DATA, TRAINER = s.classes(), s.classifier()


def fit(run_dir=None, **options):
    return s.fit(TRAINER, DATA, run_dir=run_dir, **{"epochs": 3} | options)


def test_a_path_may_hold_any_characters(tmp_path):
    folder = tmp_path / "mlp_[64, 64] ** a?b#c%20{é}"
    fit(folder / "run", epochs=1, callbacks=[jt.callbacks.snapshots(folder / "snapshots")])
    s.assert_same_run(fit(folder / "run"), fit())
    snapshot = jt.callbacks.load_snapshots(folder / "snapshots", TRAINER)[1]
    s.assert_same(snapshot, fit(epochs=1).model)


WRITERS = {
    "run_dir": fit,
    "csv_log": lambda path: fit(callbacks=[jt.callbacks.csv_log(path)]),
    "snapshots": lambda path: fit(epochs=1, callbacks=[jt.callbacks.snapshots(path)]),
    "tensorboard": lambda path: fit(callbacks=[jt.callbacks.tensorboard(path)]),
    "report": lambda path: fit().report(path),
    "export": lambda path: jt.export(TRAINER.model, DATA["x"], path),
    "sweep": lambda path: jt.sweep(lambda key: TRAINER, DATA, key=s.KEY, epochs=0, run_dir=path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_tilde_is_the_home_folder(name, tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    monkeypatch.setenv("HOME", str(tmp_path))
    WRITERS[name]("~/out.html")
    assert (tmp_path / "out.html").exists()
    assert not list(work.iterdir())


def test_runs_share_a_log_and_a_repeated_script_leaves_it_whole(tmp_path):
    log = jt.callbacks.csv_log(tmp_path / "log.csv")
    for _ in range(2):
        for size in (10, 25, 50):
            fit(tmp_path / str(size), batch_size=size, callbacks=[log])
        lines = (tmp_path / "log.csv").read_text().splitlines()
        assert [int(line.split(",")[1]) for line in lines[1:]] == [5, 10, 15, 2, 4, 6, 1, 2, 3]


def test_a_killed_run_repeats_no_row_of_its_log_and_keeps_those_of_others(tmp_path):
    log = jt.callbacks.csv_log(tmp_path / "log.csv")
    crash = jt.Callback(on_epoch_end=lambda event: 1 / (2 - event.epoch) and None, writes=True)
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path / "run", callbacks=[log, crash])
    fit(batch_size=25, epochs=1, callbacks=[log])
    fit(tmp_path / "run", callbacks=[log])
    lines = (tmp_path / "log.csv").read_text().splitlines()
    assert [line[:3] for line in lines[1:]] == ["1,1", "2,2", "1,2", "3,3"]


@pytest.mark.parametrize(
    "name", ["history.jsonl", "validations.jsonl", "run.json", "checkpoints/0/weights"]
)
def test_a_file_of_the_users_in_our_place_is_refused_and_kept(name, tmp_path):
    text = '{"epoch": 1, "step": 5, "train/loss": 0.5}\n'
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text(text)
    with pytest.raises(jt.RunDirectoryError, match="not from"):
        fit(tmp_path)
    assert (tmp_path / name).read_text() == text


def test_other_files_of_the_users_are_left_alone(tmp_path):
    files = [tmp_path / name for name in ("run.tmp", "run.json.tmp", "lock", "checkpoints/notes")]
    (tmp_path / "checkpoints").mkdir()
    for file in files:
        file.write_text("mine")
    fit(tmp_path)
    assert [file.read_text() for file in files] == ["mine"] * 4


def test_a_callback_that_writes_into_the_history_is_stopped(tmp_path):
    def log(event):
        with (tmp_path / "history.jsonl").open("a") as file:
            file.write("mine\n")

    with pytest.raises(jt.RunDirectoryError, match="Something else has written"):
        fit(tmp_path, callbacks=[jt.Callback(on_epoch_end=log)])


def test_a_checkpoint_without_its_commit_marker_is_passed_over(tmp_path):
    fit(tmp_path, epochs=2)
    (tmp_path / "checkpoints" / "1" / "commit_success.txt").unlink()
    assert jt.load(tmp_path).step == 0
    s.assert_same_run(fit(tmp_path), fit())


def test_a_failed_read_is_not_called_damage(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise PermissionError(errno.EACCES, "Permission denied")

    fit(tmp_path)
    monkeypatch.setattr(Checkpointer, "restore", refuse)
    with pytest.raises(jt.RunDirectoryError, match=r"Permission denied.*keep it") as caught:
        jt.load(tmp_path)
    assert "Delete" not in str(caught.value)


def test_resuming_removes_no_folder_of_the_users_and_no_snapshot_of_another_run(tmp_path):
    fit(epochs=1, callbacks=[jt.callbacks.snapshots(tmp_path / "other")])
    fit(tmp_path / "run", epochs=1)
    with pytest.raises(ValueError, match="another run's snapshots"):
        fit(tmp_path / "run", callbacks=[jt.callbacks.snapshots(tmp_path / "other", keep=1)])
    (notes := tmp_path / "run/checkpoints/2026/notes").mkdir(parents=True)
    with pytest.raises(jt.RunDirectoryError, match="2026 is not from"):
        fit(tmp_path / "run")
    assert notes.exists()


def test_names_and_values_that_json_makes_awkward_survive_in_the_tables(tmp_path):
    def add(event):
        event.logs['a}, {"b'] = [np.nan, np.inf, -np.inf][event.epoch - 1]

    result = fit(tmp_path, callbacks=[jt.Callback(on_epoch_end=add)])
    np.testing.assert_equal(jt.load(tmp_path).history, result.history)
    rows = map(json.loads, (tmp_path / "history.jsonl").read_text().splitlines())
    assert [row['a}, {"b'] for row in rows] == [None, "inf", "-inf"]


def test_many_short_epochs_take_few_writes(tmp_path, monkeypatch):
    def append(file, content, size, append=Local.append):
        rows.append(content.count(b"\n"))
        return append(file, content, size)

    rows, began = [], time.perf_counter()
    monkeypatch.setattr(Local, "append", append)
    s.fit(s.towards_ten(optax.sgd(0.1)), s.ONE_ROW, epochs=2000, run_dir=tmp_path)
    assert sum(rows) == 2000
    assert len(rows) <= 2 + time.perf_counter() - began


BASE = np.arange(2**15, dtype=np.float32)
TUNER = s.towards_ten(optax.sgd(0.25)).replace(
    model=jt.from_function(lambda p, x: p["w"] + p["base"][0] + x, {"base": BASE, "w": 0.0}).freeze(
        lambda path, array: path == "base"
    )
)


def tune(run_dir, epochs=1):
    return s.fit(TUNER, s.ONE_ROW, run_dir=run_dir, epochs=epochs)


@pytest.mark.parametrize("harm", ["gone", "index", "values"])
def test_the_advice_for_damaged_frozen_arrays_repairs_a_finished_run(harm, tmp_path):
    tune(tmp_path)
    (folder,) = (tmp_path / "frozen").iterdir()
    if harm == "gone":
        shutil.rmtree(tmp_path / "frozen")
    elif harm == "index":
        (folder / "state/_METADATA").write_text("{")
    else:
        file = max(folder.rglob("d/*"), key=lambda path: path.stat().st_size)
        file.write_bytes(file.read_bytes().replace(BASE[100:200].tobytes(), bytes(400)))
    advice = f"frozen arrays .* is {'gone' if harm == 'gone' else 'damaged'}.*repeat the call"
    with pytest.raises(jt.RunDirectoryError, match=advice):
        jt.load(tmp_path)
    shutil.rmtree(folder, ignore_errors=True)
    tune(tmp_path)
    np.testing.assert_array_equal(jt.load(tmp_path).params["base"], BASE)


def test_frozen_arrays_may_lie_behind_a_link_and_a_broken_one_is_named(tmp_path):
    run, disk = tmp_path / "run", tmp_path / "disk"
    run.mkdir()
    (run / "frozen").symlink_to(disk)
    broken = "frozen is a link to .*disk, which does not exist"
    with pytest.raises(jt.RunDirectoryError, match=broken):
        tune(run)
    disk.mkdir()
    tune(run)
    disk.rename(tmp_path / "away")
    for use in (jt.load, lambda path: tune(path, 2)):
        with pytest.raises(jt.RunDirectoryError, match=broken):
            use(run)
    (tmp_path / "away").rename(disk)
    assert tune(run, 2).model.params["w"] == 7.5
    np.testing.assert_array_equal(jt.load(run).params["base"], BASE)


def test_a_link_to_a_member_finds_the_frozen_arrays_of_its_study(tmp_path):
    jt.sweep(lambda key: TUNER, s.ONE_ROW, key=s.KEY, epochs=1, run_dir=tmp_path / "study")
    (tmp_path / "best").symlink_to(next((tmp_path / "study/members").iterdir()))
    np.testing.assert_array_equal(jt.load(tmp_path / "best").params["base"], BASE)
