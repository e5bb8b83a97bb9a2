"""Show that memory stays flat over 50 fits and over 1,000 epochs. Linux only.

uv run scripts/benchmarks/memory.py
"""

import mmap
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))  # for their data and models

import jax
import numpy as np
import optax
from networks import mlp

import jaxtrain as jt

KEY = jax.random.key(0)
DATA = np.random.default_rng(0).normal(size=(1024, 256)), np.arange(1024) % 10


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20


def build() -> jt.Trainer:
    objective = jt.Objective(jt.losses.cross_entropy()).add("l2", jt.penalties.l2(), mu=1e-4)
    return jt.Trainer(mlp(KEY, [256, 128, 10]), objective, optax.adam(1e-3))


def report(label: str, sizes: list[float]) -> None:
    fifths = (f"{sizes[len(sizes) * part // 5 - 1]:7.0f}" for part in range(1, 6))
    print(f"{label:40}{''.join(fifths)}", flush=True)


def fits(label: str, trainer: jt.Trainer | None) -> None:
    sizes = []
    for _ in range(50):
        jt.fit(
            trainer or build(), DATA, valid=DATA, key=KEY, epochs=2, batch_size=128, progress=False
        )
        sizes.append(resident_megabytes())
    report(label, sizes)


def epochs(label: str, train: object, batch_size: int | None) -> None:
    sizes = []
    with tempfile.TemporaryDirectory() as run_dir:
        jt.fit(
            build(),
            train,
            valid=DATA,
            key=KEY,
            epochs=1000,
            batch_size=batch_size,
            stop=jt.EarlyStopping(patience=None),
            callbacks=[jt.Callback(on_epoch_end=lambda event: sizes.append(resident_megabytes()))],
            run_dir=run_dir,
            checkpoint_every=160,
            progress=False,
        )
    report(label, sizes)


if __name__ == "__main__":
    print("Resident MB after each fifth of")
    fits("50 fits of one trainer", build())
    epochs("1,000 epochs of arrays, with 50 saves", DATA, 128)
    epochs("1,000 epochs of a stream, with 50 saves", list(jt.batches(DATA, 128)), None)
    fits("50 fits, each of a new trainer", None)
