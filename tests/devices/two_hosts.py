"""One of two processes on loopback, given RANK FOLDER SCENE. It prints JSON lines."""

import collections
import contextlib
import errno
import json
import os
import re
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pandas as pd
from jax.experimental import multihost_utils
from orbax.checkpoint import PyTreeCheckpointHandler

import jaxtrain as jt
from tests import support as s

DATA = s.classes(45) | {"weight": s.weights(45), "group": np.arange(45) % 2}
VALID = s.classes(16, seed=1)


def make_trainer():
    objective = jt.Objective(jt.losses.cross_entropy()).add("vrex", jt.penalties.vrex(2))
    return jt.Trainer(
        s.noisy(), objective, jt.optimizers.adam(0.05), preprocess=jt.preprocess.normalize()
    )


def joint_batches():
    """The last has one row for each process, which its two devices cannot divide."""
    return list(jt.batches({key: rows[:42] for key, rows in DATA.items()}, 8))


def gathered(array):
    return array if array.is_fully_addressable else multihost_utils.process_allgather(array, True)


def outcome(result):
    return {
        "params": [gathered(leaf).tolist() for leaf in jax.tree.leaves(result.state.params)],
        "history": s.untimed(result.history),
        "end": [result.stop_reason, int(result.state.step)],
    }


def have_a_stale_view(folder):
    """Be a host whose cache lists no checkpoint, denies new markers and shows removed folders."""
    stat, listdir, asked = os.stat, os.listdir, {}

    def stale_stat(path, **options):
        if (text := str(path)).startswith(str(folder)):
            is_new = time.time() - asked.setdefault(text, time.time()) < 0.3
            if is_new and text.endswith(("commit_success.txt", "run.json", ".jsonl")):
                raise FileNotFoundError(errno.ENOENT, "stale", text)
            if re.search(r"checkpoints/\d+$", text):
                return stat(folder)
        return stat(path, **options)

    os.stat = stale_stat
    os.listdir = lambda path: [] if str(path).endswith("checkpoints") else listdir(path)


def main(rank, folder, scene):
    trainer = make_trainer()
    own = {key: np.split(rows, [31])[rank] for key, rows in DATA.items()}
    stream = [{key: np.split(a, 2)[rank] for key, a in b.items()} for b in joint_batches()]

    def report(name, train, model=trainer.model, **options):
        chosen = trainer if model is trainer.model else trainer.replace(model=model)
        try:
            found = outcome(s.fit(chosen, train, **{"devices": jax.devices()} | options))
        except Exception as error:
            found = f"{type(error).__name__}: {error}"
        print(json.dumps({name: found}), flush=True)

    def at_step(step, act):
        return [jt.Callback(on_step=lambda e: act() if (rank, e.step) == (1, step) else None)]

    def die():
        time.sleep(1)  # the save of step 8 is under way in the other process
        os.kill(os.getpid(), signal.SIGKILL)

    terminate = at_step(2, lambda: os.kill(os.getpid(), signal.SIGTERM))
    saved = {"epochs": 3, "run_dir": folder / "run", "checkpoint_every": 4}
    if scene == "resume":
        if rank:
            have_a_stale_view(folder)
        report("resumed", stream, **saved)
        split = {"batch_size": 16, "run_dir": folder / "split", "shard_params": True}
        split["callbacks"] = [jt.callbacks.snapshots(folder / "snapshots")]
        report("part", own, max_steps=4, **split)
        report("split", own, **split)
        like = s.fit(trainer, own, devices=jax.devices(), **split).model
        loaded = jax.tree.leaves(jt.load(folder / "split", like).model.params)
        print(json.dumps({"loaded": [gathered(leaf).tolist() for leaf in loaded]}), flush=True)
        full = mock.patch.object(PyTreeCheckpointHandler, "async_save", side_effect=OSError("full"))
        with full if rank else contextlib.nullcontext():
            report("full", own, **split | {"run_dir": folder / "full", "callbacks": []})
        with mock.patch("jaxtrain.store.checkpoint._STALE_SECONDS", 0):
            report("apart", stream, **saved | {"run_dir": folder / ["run", "elsewhere"][rank]})

        report("alone", own, epochs=0, devices=None, run_dir=folder / f"alone-{rank}")

        def watch(event):
            print(json.dumps({"left to JAX": signal.getsignal(signal.SIGTERM) == 0}), flush=True)
            time.sleep(0.1)

        callbacks = [*terminate, jt.Callback(on_step=watch)]
        report("terminated", stream, epochs=200, callbacks=callbacks, run_dir=folder / "terminated")
        return

    log = jt.callbacks.csv_log(folder / "log.csv")
    stop = jt.EarlyStopping(patience=1, min_delta=9)
    report("arrays", own, batch_size=16, valid=VALID, epochs=5, stop=stop, callbacks=[log])
    report("stream", stream, epochs=3)
    for name in ("loader", "finished"):
        report(name, collections.deque(stream), epochs=3, run_dir=folder / "loader")
    for name, late in {"long": 0, "changed": rank}.items():
        loader = collections.deque([*stream * 2, stream[0] | {"x": stream[0]["x"] + late}])
        report(name, loader, epochs=1, run_dir=folder / "long")
    with s.handling(signal.SIGTERM, lambda number, frame: print('{"handled": true}', flush=True)):
        report("sigterm", stream, callbacks=terminate)
    report("stop", stream, callbacks=at_step(3, lambda: jt.Stop("enough")))
    report("time", stream, epochs=10**6, max_seconds=[10**6, 0.5][rank])
    report("failure", stream, callbacks=at_step(3, lambda: 1 / 0))
    report("short", stream[: 4 - rank])
    report("bad row", [*stream[:3], stream[3] | {"y": stream[3]["y"] - 5 * rank}])
    report("callbacks", stream, callbacks=[jt.callbacks.log_periods(3)] * rank)
    frame = pd.DataFrame(own["x"], columns=list("abcd")[:: 1 - 2 * rank])
    report("columns", (frame, own["y"]))
    report("models", stream, s.linear(seed=rank))
    outputs = jt.predict(trainer.model, own["x"], 16, devices=jax.devices())
    print(json.dumps({"predicted": outputs.tolist()}), flush=True)
    report("killed", stream, callbacks=at_step(9, die), **saved)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
    os._exit(0)  # JAX would wait at exit for a process that was killed
