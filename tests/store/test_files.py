"""Every file that the library writes: nothing of the user's is lost, and no save is feigned."""

import errno
import fcntl
import os
from pathlib import Path

import pytest
from orbax.checkpoint import Checkpointer

import jaxtrain as jt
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
    "report": lambda path: fit().report(path),
    "export": lambda path: jt.export(TRAINER.model, DATA["x"], path),
    "sweep": lambda path: jt.sweep(lambda key: TRAINER, DATA, key=s.KEY, epochs=0, run_dir=path),
}


@pytest.mark.parametrize("name", [*WRITERS, "tensorboard"])
def test_a_tilde_is_the_home_folder_and_a_url_makes_no_local_folder(name, tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    monkeypatch.setenv("HOME", str(tmp_path))
    if name == "tensorboard":  # which takes URLs itself
        fit(callbacks=[jt.callbacks.tensorboard("~/out.html")])
    else:
        WRITERS[name]("~/out.html")
        for url in ("gs://bucket/out.html", Path("gs://bucket/out.html")):
            with pytest.raises(ValueError, match="is a URL"):
                WRITERS[name](url)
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


def test_without_locks_a_dead_owner_does_not_hold_the_directory(tmp_path, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    (tmp_path / "lock").write_text("4242\nanother-machine\n")
    with pytest.warns(jt.TrainingWarning, match="has no locks"):
        assert fit(tmp_path).stop_reason == "epochs"


def test_resuming_removes_no_folder_of_the_users_and_no_snapshot_of_another_run(tmp_path):
    fit(epochs=1, callbacks=[jt.callbacks.snapshots(tmp_path / "other")])
    fit(tmp_path / "run", epochs=1)
    with pytest.raises(ValueError, match="another run's snapshots"):
        fit(tmp_path / "run", callbacks=[jt.callbacks.snapshots(tmp_path / "other", keep=1)])
    (notes := tmp_path / "run/checkpoints/2026/notes").mkdir(parents=True)
    with pytest.raises(jt.RunDirectoryError, match="2026 is not from"):
        fit(tmp_path / "run")
    assert notes.exists()
