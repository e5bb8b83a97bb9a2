import errno
import json
import os
import shutil
import signal
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from orbax.checkpoint import Checkpointer

import jaxtrain as jt
from tests import support as s

DATA, VALID = s.classes(), s.classes(20, seed=1)
SEEN = jt.Term(
    lambda ctx: ((ctx.output - ctx.memory[None]) ** 2).mean(-1),
    init=lambda ctx: ctx.output.mean(0),
    update=lambda ctx: 0.9 * ctx.memory + 0.1 * ctx.output.mean(0),
)
TRAINER = s.classifier(
    s.noisy(),
    jt.optimizers.adam(0.2),
    mu=jt.mu.warmup(0.01, steps=9),
    average=jt.averages.exponential(0.5),
    augment=jt.augment.mixup(classes=3),
    preprocess=jt.preprocess.normalize(),
)
TRAINER = TRAINER.replace(objective=TRAINER.objective.add("seen", SEEN, jt.mu.relative(0.1)))
OPTIONS = {"batch_size": 16, "epochs": 30, "valid": VALID, "stop": jt.EarlyStopping(patience=2)}


def fit(run_dir=None, trainer=TRAINER, data=DATA, **options):
    return s.fit(trainer, data, run_dir=run_dir, **OPTIONS | options)


def contents(directory):
    files = (p for p in directory.rglob("*") if p.is_file() and p.name != "lock")
    return {path: path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved")
    fit(path, max_steps=10)
    return path


@pytest.fixture
def run_dir(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run")


@pytest.mark.parametrize("valid", [VALID, jt.Validation(VALID, every_steps=3, before=True)])
def test_a_run_taken_in_random_pieces_equals_an_unbroken_one(valid, tmp_path):
    def count(event):
        event.memory["total"] += event.period["train/task"]
        return event.state.replace(rate_scale=1 / (1 + event.memory["total"] / 50))

    options = {
        "valid": valid,
        "callbacks": [jt.Callback(on_step=count, every=3, memory={"total": 0})],
    }
    whole = fit(**options)
    assert whole.stop_reason == "early_stopping"
    for steps in np.cumsum(np.random.default_rng(0).integers(1, 6, 5)):
        fit(tmp_path, max_steps=steps, **options)
    s.assert_same_run(fit(tmp_path, **options), whole)
    loaded = jt.load(tmp_path, TRAINER)
    s.assert_same(loaded.model, whole.model)
    np.testing.assert_equal(s.untimed(loaded.history), s.untimed(whole.history))
    assert (loaded.best_epoch, loaded.stop_reason) == (whole.best_epoch, "early_stopping")
    assert len(list((tmp_path / "checkpoints").iterdir())) == 2


@pytest.mark.parametrize("options", [{}, {"epochs": 3}, {"max_steps": 10}])
def test_a_finished_run_stays_finished(run_dir, options, capsys):
    first, before = fit(run_dir, **options), contents(run_dir / "checkpoints")
    s.assert_same_run(fit(run_dir, progress=True, **options), first)
    assert contents(run_dir / "checkpoints") == before
    assert f"at step {first.state.step}" in capsys.readouterr().err


def test_load_gives_what_a_run_cut_short_returned(run_dir):
    result = fit(max_steps=10)
    loaded = jt.load(run_dir, TRAINER)
    s.assert_same((loaded.model, loaded.params), (result.model, result.model.params))
    assert s.untimed(loaded.history) == s.untimed(result.history)
    lines = (run_dir / "history.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [4, 8, 10]
    with pytest.raises(jt.RunDirectoryError, match="holds no run"):
        jt.load(run_dir / "elsewhere")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_users_handler_after_the_save_and_the_run_resumes(number, tmp_path):
    def handler(number, frame):
        saved.append(jt.load(tmp_path).step)

    saved = []
    send = jt.Callback(on_step=lambda event: signal.raise_signal(number), every=6, writes=True)
    with s.handling(number, handler):
        result = fit(tmp_path, callbacks=[send])
        assert signal.getsignal(number) is handler
    assert (result.stop_reason, saved) == ("interrupted", [6])
    s.assert_same_run(fit(tmp_path), fit())


@pytest.mark.parametrize(
    ("options", "step"), [({"checkpoint_every": 3}, 6), ({"checkpoint_seconds": 0}, 7), ({}, 0)]
)
def test_saves_come_by_steps_and_by_time(options, step, tmp_path):
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, callbacks=[jt.Callback(on_step=lambda event: 1 / 0, every=8)], **options)
    assert jt.load(tmp_path).step == step


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": jax.random.key(1)}, "key"),
        ({"batch_size": 8}, r"batch_size \(from 16 to 8\)"),
        ({"data": s.classes(49)}, r"row count \(from 50 to 49\)"),
        ({"trainer": TRAINER.replace(objective=s.classifier().objective)}, "terms|mu"),
        ({"trainer": TRAINER.replace(optimizer=optax.sgd(0.1))}, "opt_state"),
        ({"trainer": TRAINER.replace(model=s.linear())}, "state/params"),
        ({"stop": None}, "stop"),
    ],
)
def test_a_changed_setup_is_refused_and_nothing_is_touched(run_dir, change, message):
    before = contents(run_dir)
    with pytest.raises(jt.RunDirectoryError, match=f"set-up has changed.*({message})"):
        fit(run_dir, **change)
    assert contents(run_dir) == before


def data_files(run_dir):
    return list((run_dir / "checkpoints" / "1").rglob("d/*"))


def scramble(run_dir):
    for path in data_files(run_dir):
        path.write_bytes(path.read_bytes()[::-1])


def newer(run_dir):
    manifest = json.loads((run_dir / "run.json").read_text())
    (run_dir / "run.json").write_text(json.dumps(manifest | {"format": 99}))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (scramble, "checkpoints/1 is damaged.*resume from the one before"),
        (lambda path: [os.truncate(file, 9) for file in data_files(path)], "1 is damaged"),
        (lambda path: [file.unlink() for file in data_files(path)], "1 is damaged"),
        (lambda path: (path / "checkpoints/1/state/_METADATA").write_text("{"), "1 is damaged"),
        (lambda path: shutil.rmtree(path / "checkpoints"), "checkpoints are gone"),
        (lambda path: (path / "run.json").unlink(), "no run.json"),
        (lambda path: (path / "run.json").write_text("{"), "run.json is damaged"),
        (lambda path: os.truncate(path / "history.jsonl", 30), "history.jsonl is damaged"),
        (newer, "format version 99.*Upgrade"),
    ],
)
def test_damage_is_refused_and_never_a_fresh_start(run_dir, harm, message):
    harm(run_dir)
    before = contents(run_dir)
    for use in (fit, jt.load):
        with pytest.raises(jt.RunDirectoryError, match=message):
            use(run_dir)
    assert contents(run_dir) == before


def test_the_advised_repair_of_a_damaged_checkpoint_works(run_dir):
    shutil.rmtree(run_dir / "checkpoints" / "1")
    s.assert_same_run(fit(run_dir), fit())


def test_a_second_process_is_refused(run_dir):
    code = (
        "import sys; from tests import support as s; "
        "s.fit(s.classifier(), s.classes(), run_dir=sys.argv[1])"
    )
    errors = []

    def second(event):
        command = [sys.executable, "-c", code, run_dir]
        errors.append(subprocess.run(command, cwd=s.ROOT, capture_output=True, text=True).stderr)

    fit(run_dir, callbacks=[jt.Callback(on_train_begin=second, writes=True)])
    assert "locked: another process" in errors[0]


def test_a_full_disk_loses_nothing(run_dir, monkeypatch):
    def full(checkpointer, path, tree):
        path.with_suffix(".orbax-checkpoint-tmp").mkdir()
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Checkpointer, "save", full)
        with pytest.raises(jt.SaveError, match=r"No space left.*intact") as caught:
            fit(run_dir, checkpoint_every=12)
    assert caught.value.result.state.step >= 12
    assert jt.load(run_dir).step == 10
    s.assert_same_run(fit(run_dir), fit())


@pytest.mark.usefixtures("standard_dtypes")  # the script uses optax.adam
def test_sigkill_at_random_moments(monkeypatch, tmp_path):
    monkeypatch.delenv("XLA_FLAGS")
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    command = [sys.executable, s.ROOT / "scripts/tools/kill_and_resume.py", "--kills", "2"]
    assert "identical" in subprocess.check_output(command, text=True)


def test_a_state_that_would_be_ignored_is_refused(run_dir):
    with pytest.raises(jt.RunDirectoryError, match="state="):
        fit(run_dir, state=fit(max_steps=3).state)


def test_a_run_that_failed_in_its_first_save_starts_again(tmp_path, monkeypatch):
    valid = jt.Validation(VALID, before=True)
    with monkeypatch.context() as patch:
        patch.setattr(Checkpointer, "save", lambda checkpointer, path, tree: path.mkdir())
        with pytest.raises(jt.SaveError, match="cannot be read back"):
            fit(tmp_path, valid=valid)
    assert (tmp_path / "validations.jsonl").stat().st_size
    s.assert_same_run(fit(tmp_path, valid=valid), fit(valid=valid))


@pytest.mark.parametrize(
    "saving",
    [
        "run_dir=path, checkpoint_every=4, callbacks=[pause]",
        "callbacks=[jt.callbacks.snapshots(path)]",
    ],
)
def test_the_first_save_of_a_process_compiles_no_step_again(tmp_path, saving):
    code = f"""
import sys, time, jax, jaxtrain as jt
from tests import support as s
compiled, path = [], sys.argv[1]
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, fun_name="", **more: "backend_compile" in event and compiled.append(fun_name)
)
pause = jt.Callback(on_epoch_end=lambda event: time.sleep(1))  # for a background save to begin
s.fit(s.classifier(), s.classes(32), batch_size=8, epochs=3, {saving})
print(sum("looped" in name for name in compiled))
"""
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], cwd=s.ROOT) == b"1\n"
