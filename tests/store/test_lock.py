"""The lease that keeps a second run out where the file system has no locks."""

import errno
import fcntl
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import optax
import pytest

import jaxtrain as jt
from jaxtrain.store import lock
from jaxtrain.store.files import locate
from tests import support as s

TRAINER = s.towards_ten(optax.sgd(0.25))


@pytest.fixture(autouse=True)
def no_locks(request, monkeypatch):
    def unsupported(*arguments):
        number = getattr(request, "param", errno.ENOLCK)
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.05)


@pytest.mark.parametrize(
    "no_locks", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524], indirect=True
)
def test_a_second_run_is_refused_until_the_first_has_ended(tmp_path):
    with lock.locked(locate(tmp_path)), pytest.raises(jt.RunDirectoryError, match="is locked"):
        s.fit(TRAINER, s.ONE_ROW, run_dir=tmp_path)
    assert not list((tmp_path / ".jaxtrain-lock").iterdir())


def test_a_dead_owner_holds_the_directory_only_until_its_lease_expires(tmp_path):
    (tmp_path / "lock").write_text("4242\nanother-machine\n")
    (claim := tmp_path / ".jaxtrain-lock/dead-4242-0.17").parent.mkdir()
    claim.touch()
    began = time.time()
    os.utime(claim, (began, began - lock.EXPIRY_SECONDS + 0.5))
    with lock.locked(locate(tmp_path)):
        assert time.time() - began > 0.45
    assert s.fit(TRAINER, s.ONE_ROW, run_dir=tmp_path).model.params == 7.5


def test_of_runs_that_start_together_one_gets_in(tmp_path):
    start, decided = threading.Barrier(4), threading.Barrier(4, timeout=60)

    def enters(number):
        start.wait()
        try:
            with lock.locked(locate(tmp_path)):
                decided.wait()
                return True
        except jt.RunDirectoryError:
            decided.wait()
            return False

    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(enters, range(4))) == 1


def test_a_run_that_was_taken_over_during_a_pause_writes_nothing_more(tmp_path, monkeypatch):
    def take_over(event):
        while not (tmp_path / "run.json").exists():
            time.sleep(0.01)
        shutil.rmtree(tmp_path / ".jaxtrain-lock")
        monkeypatch.setattr(lock, "EXPIRY_SECONDS", 0)

    monkeypatch.setattr(lock, "RENEW_SECONDS", 1e3)
    callbacks = [jt.Callback(on_step=take_over, every=2)]
    with pytest.raises(jt.RunDirectoryError, match="has lost its lock"):
        s.fit(TRAINER, s.ONE_ROW, run_dir=tmp_path, callbacks=callbacks)
    saved = jt.load(tmp_path)
    assert (saved.step, saved.stop_reason, saved.history["epoch"]) == (0, None, [1])
