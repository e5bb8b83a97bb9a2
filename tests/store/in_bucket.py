"""Tests of ``gs://`` and of other URLs, which `test_bucket.py` runs beside the emulator."""

import os

from jaxtrain.store.files import locate
from tests.store import emulator

emulator.require_confined()

import subprocess
from pathlib import Path

import fsspec
import numpy as np
import optax
import pytest
from etils import epath
from orbax.checkpoint import Checkpointer

import jaxtrain as jt
from jaxtrain.diagnose.command import main
from jaxtrain.store import lock
from jaxtrain.store.directory import RunDirectory
from tests import support as s
from tests.released import runs
from tests.store import killed
from tests.store.test_files import WRITERS
from tests.study import stored

CLIENT = fsspec.filesystem("gcs", skip_instance_cache=True, use_listings_cache=False)
LINE = s.towards_ten(optax.sgd(1e-4))


def copied(folder, url):
    for file in (path for path in folder.rglob("*") if path.is_file()):
        CLIENT.pipe_file(f"{url}/{file.relative_to(folder)}", file.read_bytes())
    return url


def test_a_second_run_is_refused_and_a_killed_one_resumes_with_the_same_bits(monkeypatch):
    url, devices = "gs://bucket/a killed run", {"JAX_NUM_CPU_DEVICES": "4"}
    command = emulator.python(f"from tests.store import killed; killed.main({url!r})")
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | devices) as first:
        try:
            whole = killed.fit()
            assert first.stdout.readline() == b"waiting\n"
            monkeypatch.setattr(lock, "RENEW_SECONDS", 0.5)
            with pytest.raises(jt.RunDirectoryError, match="locked: another process"):
                killed.fit(run_dir=url)
        finally:
            first.kill()
    assert jt.load(url).step == 5
    CLIENT.pipe_file(f"{url}/checkpoints/2/state/_METADATA", b"{")  # a save that was cut short
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.4)
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", 1.0)
    s.assert_same_run(killed.fit(run_dir=url), whole)
    s.assert_same(dict(sorted(jt.load(url).params.items())), whole.model.unwrap())
    left = {name.split("/")[-1] for name in CLIENT.ls(url) + CLIENT.ls(f"{url}/checkpoints")}
    assert left == {
        "run.json",
        "history.jsonl",
        "validations.jsonl",
        "frozen",
        "checkpoints",
        *"12",
    }


def test_the_requests_of_a_save_depend_on_neither_the_rows_nor_the_history(monkeypatch, tmp_path):
    def taken():
        requests, emulator.REQUESTS[:] = emulator.REQUESTS[:], []
        return requests

    def counted(directory, *arguments, save=RunDirectory.save):
        # gcsfs races a listing of one name against each lookup, and does not wait for the loser.
        between.append([request for request in taken() if "maxResults=1" not in request])
        save(directory, *arguments)
        directory.wait()
        saves.append(taken())

    url, between, saves = "gs://bucket/long", [], []
    monkeypatch.setattr(RunDirectory, "save", counted)
    monkeypatch.setattr(lock, "RENEW_SECONDS", 1e3)
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", 4e3)
    options = {"valid": s.ONE_ROW, "run_dir": url, "checkpoint_every": 1000}
    result = s.fit(LINE, s.ONE_ROW, epochs=3000, **options)
    print("Requests for each save:", [len(requests) for requests in saves])
    assert between[1:] == [[]] * 3
    assert max(map(len, saves)) <= 200
    # TensorStore groups a checkpoint's writes as they happen to arrive, so their number varies.
    # Beside them are a look at the bucket, and a read and a write for each of the two journals.
    assert [sum("checkpoints" not in r for r in requests) for requests in saves[1:]] == [5] * 3
    parts = sorted(CLIENT.glob(f"{url}/history*"))
    assert [CLIENT.cat_file(part).count(b"\n") for part in parts] == [1000] * 3

    # Falling back on the checkpoint before drops a part, and a copy goes on in a local folder.
    CLIENT.rm(f"{url}/checkpoints/3", recursive=True)
    s.fit(LINE, s.ONE_ROW, epochs=2001, **options)
    assert [CLIENT.cat_file(part).count(b"\n") for part in parts] == [1000, 1000, 1]
    CLIENT.get(url, str(tmp_path / "run"), recursive=True)
    s.assert_same_run(
        s.fit(LINE, s.ONE_ROW, epochs=3000, **options | {"run_dir": tmp_path / "run"}), result
    )
    wanted = 100 * (1 - 2e-4) ** (2 * np.arange(3000))
    s.assert_close(np.array(jt.load(tmp_path / "run").history["train/task"]), wanted, 1e-3)


def test_a_sweep_its_report_and_its_snapshots(tmp_path):
    def snapshots(point, seed):
        return [jt.callbacks.snapshots("gs://bucket/snapshots", every_epochs=2)]

    url = "gs://bucket/studies/format1"
    study = stored.sweep("format1", epath.Path("gs://bucket/studies"), 2, callbacks=snapshots)
    (member,) = CLIENT.ls(f"{url}/members")
    s.assert_close(jt.load(f"gs://{member}").params, 4 * (1 - 0.8**2))
    (model,) = jt.callbacks.load_snapshots("gs://bucket/snapshots", stored.build(0, 1)).values()
    s.assert_same(model.params, study.members[0].result.model.params)
    main(["report", "gs://bucket/studies", "-o", "gs://bucket/study.html"])
    assert b"A study of 1 runs" in CLIENT.cat_file("bucket/study.html")
    with pytest.raises(jt.RunDirectoryError, match="holds a study"):
        jt.load(url)


def test_earlier_formats_open_in_a_bucket():
    url = copied(s.ROOT / "tests/released/format2-frozen", "gs://bucket/format2")
    np.testing.assert_array_equal(jt.load(url).params["base"], runs.waves(4, 4096))
    copied(stored.HERE / "format1", "gs://bucket/old/format1")
    (member,) = (stored.HERE / "format1/members").iterdir()
    result = stored.sweep("format1", epath.Path("gs://bucket/old"), 3).members[0].result
    assert result.history["seconds"][0] == jt.load(member).history["seconds"][0]
    s.assert_close(result.model.params, 4 * (1 - 0.8**3))

    url = copied(s.ROOT / "tests/store/format1", "gs://bucket/format1")
    s.assert_same(jt.load(url).params, jt.load(s.ROOT / "tests/store/format1").params)


def test_a_listing_that_gcsfs_has_cached_hides_no_checkpoint():
    CLIENT.pipe_file("bucket/cached/checkpoints/notes", b"mine")
    assert len(list(epath.Path("gs://bucket/cached/checkpoints").iterdir())) == 1
    url = copied(s.ROOT / "tests/store/format1", "gs://bucket/cached")  # by another client
    assert jt.load(url).step == 7


def test_removing_a_folder_spares_those_whose_names_begin_alike():
    for name in ("1/a", "10/a"):
        CLIENT.pipe_file(f"bucket/alike/{name}", b"a")
    (locate("gs://bucket/alike") / "1").remove()
    assert CLIENT.find("bucket/alike") == ["bucket/alike/10/a"]


@pytest.mark.parametrize("name", ["run_dir", "snapshots", "sweep"])
def test_a_misspelt_bucket_is_not_created(name):
    with pytest.raises(jt.RunDirectoryError, match="gs://bukcet does not exist"):
        WRITERS[name]("gs://bukcet/run")
    assert not CLIENT.exists("bukcet")


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s3://bucket/out.html", "Orbax cannot commit"),
        (Path("s3://bucket/out.html"), "Orbax cannot commit"),
        ("az://bucket/out.html", "only to gs://"),
        (Path("gs://bucket/out.html"), "Pass a string, as in 'gs://bucket/out.html'"),
        ("gs://bucket/mlp_[64]/out.html", "read as patterns"),
    ],
)
def test_other_urls_are_refused_before_a_client_is_made(url, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for owner, name in [(fsspec, "filesystem"), (Checkpointer, "save"), (Checkpointer, "restore")]:
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("The URL was let through."))
    for use in [jt.load, *(use for name, use in WRITERS.items() if name != "tensorboard")]:
        with pytest.raises(ValueError, match=message):
            use(url)
    assert not list(tmp_path.iterdir())


def test_a_log_that_appends_each_row_is_refused():
    with pytest.raises(ValueError, match="which a bucket cannot"):
        jt.callbacks.csv_log("gs://bucket/log.csv")
