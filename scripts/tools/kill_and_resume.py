"""Kill a training process at random moments, resume it each time, and compare every bit.

    uv run scripts/tools/kill_and_resume.py

The run has dropout, batch norm, augmentation, accumulation, averaging, a mu schedule and early
stopping. Every second kill is aimed at a save in progress.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import jaxtrain as jt

BATCH, ROWS = 32, 300


def build() -> jt.Trainer:
    rngs = nnx.Rngs(0)
    net = nnx.Sequential(
        lambda x: x.reshape(len(x), -1),
        nnx.Linear(36, 32, rngs=rngs),
        nnx.BatchNorm(32, momentum=0.9, rngs=rngs),
        nnx.relu,
        nnx.Dropout(0.2, rngs=rngs),
        nnx.Linear(32, 3, rngs=rngs),
    )
    objective = jt.Objective(jt.losses.cross_entropy())
    return jt.Trainer(
        jt.from_nnx(net),
        objective.add("l2", jt.penalties.l2(), mu=jt.mu.warmup(1e-3, steps=100)),
        optax.adam(1e-2),
        augment=jt.augment.flip(),
        accumulate=2,
        average=jt.averages.exponential(0.9),
    )


def train(run_dir: Path, patience: int, pause: float = 0.0) -> jt.Result:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2 * ROWS, 6, 6))
    y = (x[:, :3].sum(2) + rng.normal(size=(2 * ROWS, 3))).argmax(1)

    def announce(event: jt.Event) -> None:
        if pause:  # slow enough for a kill to land between any two steps
            print(event.step, flush=True)
            time.sleep(pause)

    return jt.fit(
        build(),
        (x[:ROWS], y[:ROWS]),
        valid=(x[ROWS:], y[ROWS:]),
        key=jax.random.key(0),
        epochs=1000,
        batch_size=BATCH,
        stop=jt.EarlyStopping(patience=patience),
        callbacks=[jt.Callback(on_step=announce, every=3)],
        run_dir=run_dir,
        checkpoint_every=7 if pause else None,
        progress=False,
    )


def kill_once(run_dir: Path, kills: int, step: int, aim_at_save: bool) -> bool:
    """Kill a run soon after it passes ``step``, and say whether that cut a save short."""

    def is_saving() -> bool:
        return any(run_dir.glob("checkpoints/*tmp*"))

    command = [sys.executable, __file__, "--kills", str(kills), "--worker", run_dir]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
        if not any(int(line) >= step for line in worker.stdout):
            sys.exit("The run ended before it could be killed.")
        while aim_at_save and not is_saving() and worker.poll() is None:
            time.sleep(0.001)
        time.sleep(random.uniform(0, 0.01 if aim_at_save else 0.3))
        worker.kill()
    if worker.returncode >= 0:
        sys.exit("The run ended before it could be killed.")
    return is_saving()


def bits(result: jt.Result) -> list[object]:
    state = result.state.replace(key=jax.random.key_data(result.state.key))
    arrays = [np.asarray(a).tobytes() for a in jax.tree.leaves((state, result.model))]
    history = {name: column for name, column in result.history.items() if "seconds" not in name}
    return [arrays, history, result.best_epoch, result.stop_reason]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="for the moments of the kills")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    kills, patience = arguments.kills, 5 + 2 * arguments.kills
    if arguments.worker:
        train(arguments.worker, patience, pause=0.1)
        return

    random.seed(arguments.seed)
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, run_dir = train(Path(scratch, "unbroken"), patience), Path(scratch, "killed")
        steps = sorted(random.sample(range(int(unbroken.state.step) - 50), kills))
        mid_save = 0
        for number, step in enumerate(steps):
            mid_save += kill_once(run_dir, kills, step, aim_at_save=number % 2 == 1)
            print(f"killed after step {step}", flush=True)
        same = bits(train(run_dir, patience)) == bits(unbroken)
    print(f"{unbroken}\n{kills} kills, {mid_save} of them during a save")
    print(f"state, best model and history: {'identical' if same else 'DIFFERENT'}")
    sys.exit(0 if same else 1)


if __name__ == "__main__":
    main()
