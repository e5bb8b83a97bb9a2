"""Two real processes with two devices each. `two_hosts.py` is what they run."""

import json
import os
import re
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

import jaxtrain as jt
from tests import support as s
from tests.devices import two_hosts

START = """
import runpy, sys, jax
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    "{address}", 2, int(sys.argv[1]),
    cluster_detection_method="deactivate", coordinator_bind_address="{address}",
)
runpy.run_module("tests.devices.two_hosts", run_name="__main__")
"""


def launch(folder, scene):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # Only the first process would write to the cache, and it would then wait for the second.
    settings = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    options = {"cwd": s.ROOT, "env": os.environ | settings, "text": True}
    logs = [folder / f"{scene}-{rank}.txt" for rank in (0, 1)]
    command = [sys.executable, "-c", START.format(address=f"127.0.0.1:{port}")]
    processes = []
    for rank, log in enumerate(logs):
        with log.open("w") as file:
            arguments = [*command, str(rank), folder, scene]
            processes.append(subprocess.Popen(arguments, stdout=file, **options))
    try:
        for process in processes:
            process.wait(timeout=120)
    finally:
        for process in processes:
            process.kill()
    lines = [[line for line in log.read_text().splitlines() if line[:2] == '{"'] for log in logs]
    return [
        {k: v for line in own for k, v in json.loads(line).items()} | {"status": process.returncode}
        for own, process in zip(lines, processes, strict=True)
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("hosts")


@pytest.fixture(scope="module")
def reports(folder):
    return launch(folder, "first")


@pytest.fixture(scope="module")
def resumed(reports, folder):
    assert "killed" not in reports[1]
    assert jt.load(folder / "run").step in (8, 9)
    return launch(folder, "resume")


def assert_like_one_process(found, train, **options):
    wanted = two_hosts.outcome(s.fit(two_hosts.make_trainer(), train, **options))
    assert found["end"] == wanted["end"]
    s.assert_close(*((run["params"], run["history"]) for run in (found, wanted)), 1e-3, 1e-5)


def test_unequal_arrays_train_as_all_rows_in_one_process(reports, folder):
    assert reports[0]["arrays"] == reports[1]["arrays"]
    assert reports[0]["arrays"]["end"] == ["early_stopping", 6]
    options = {"valid": two_hosts.VALID, "stop": jt.EarlyStopping(patience=1, min_delta=9)}
    assert_like_one_process(
        reports[0]["arrays"], two_hosts.DATA, batch_size=16, epochs=5, **options
    )
    assert len((folder / "log.csv").read_text().splitlines()) == 1 + 2


def test_streams_join_side_by_side(reports):
    assert reports[0]["stream"] == reports[1]["stream"]
    assert_like_one_process(reports[0]["stream"], two_hosts.joint_batches(), epochs=3)
    for each in reports:
        assert each["loader"] == each["finished"] == each["stream"]
        assert "the later batches of the training data" in each["changed"]


def test_what_stops_one_stops_both_at_the_same_step(reports):
    first, second = (
        {name: r[name]["end"] for name in ("sigterm", "stop", "time")} for r in reports
    )
    assert first == second
    assert (first["sigterm"], first["stop"]) == (["interrupted", 2], ["callback", 3])
    assert first["time"][0] == "max_seconds"
    assert all("handled" in report for report in reports)


def test_what_fails_in_one_fails_in_both(reports):
    first, second = reports
    assert second["failure"] == "ZeroDivisionError: division by zero"
    assert first["failure"] == f"PeerError: Process 1 failed with {second['failure']}"
    for report in reports:
        assert "process 0 has 4 batches and process 1 has 3 batches" in report["short"]
        assert "batch 3 of the training data, 'y' at row 4" in report["bad row"]
        assert "from the same key" in report["models"]
        assert "differ in callbacks" in report["callbacks"]
        assert "differ in the columns" in report["columns"]


def test_each_gets_the_predictions_of_its_own_rows(reports):
    assert [len(report["predicted"]) for report in reports] == [31, 14]
    joined = np.concatenate([report["predicted"] for report in reports])
    s.assert_close(joined, s.noisy()(two_hosts.DATA["x"]), atol=1e-5)


def test_a_killed_run_resumes_exactly_and_sharded_parameters_are_saved(reports, resumed, folder):
    """The second process has a stale view of the folder throughout."""
    first, second = resumed
    assert first["resumed"] == second["resumed"] == reports[0]["stream"]
    assert_like_one_process(first["split"], two_hosts.DATA, batch_size=16)
    assert first["loaded"] == second["loaded"] == first["split"]["params"]
    last = jt.callbacks.load_snapshots(folder / "snapshots", two_hosts.make_trainer())[2]
    s.assert_close(last.params, [np.array(leaf) for leaf in first["split"]["params"]])


def test_a_save_or_a_read_that_fails_in_one_fails_in_both_with_true_advice(resumed):
    for report in resumed:
        assert re.match("SaveError.*Process 1 failed with.*full", report["full"])
        assert re.search("process 1 .* keep it: put run_dir on storage that all", report["apart"])
    assert resumed[0]["alone"]["end"] == ["epochs", 0]
    assert "Process 1 trains on its own" in resumed[1]["alone"]


def test_sigterm_to_one_saves_the_run_and_ends_both(resumed, folder):
    """Without a handler in Python, only JAX's lets it save. So the earlier runs left that one."""
    for report in resumed:
        assert (report["status"], "terminated" in report) == (-signal.SIGTERM, False)
        assert report["left to JAX"]
    saved = jt.load(folder / "terminated")
    assert (saved.stop_reason, 2 <= saved.step < 50) == ("interrupted", True)
    options = {"epochs": 200, "max_steps": saved.step}
    alone = s.fit(two_hosts.make_trainer(), two_hosts.joint_batches(), **options)
    s.assert_close(saved.params, alone.model.params, 1e-3, 1e-5)
