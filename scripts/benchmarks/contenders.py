"""One contender of the benchmark, in a process of its own. `benchmark.py` starts these.

After each epoch it prints a JSON line and waits for a line on its input, so that contenders take
turns and a machine whose speed drifts affects them all alike.
"""

import argparse
import functools
import itertools
import json
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))  # for their data and models

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import optax
from peers import large, loops, workloads
from peers.penalties import GROUPS, PENALTIES, groups_of, scan_with

Layers = tuple[int, ...] | None

MEMBERS, STUDY_EPOCHS = 16, 10


class Turns:
    def __init__(self) -> None:
        self.began = time.perf_counter()

    def end(self, loss: float) -> None:
        seconds = time.perf_counter() - self.began
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(json.dumps({"seconds": seconds, "peak": peak, "loss": loss}), flush=True)
        if not sys.stdin.readline():
            sys.exit()
        self.began = time.perf_counter()


def pool(x: jax.Array) -> jax.Array:
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def function_model(layers: Layers, key: jax.Array, pools_first: bool = False) -> Any:
    """A maximum commutes with a bias and a ReLU, so pooling first gives the same model."""
    import jaxtrain as jt

    shapes = itertools.pairwise(layers) if layers else [(3, 3, 1, 16), (3, 3, 16, 32), (1568, 10)]
    shapes, draw = list(shapes), jax.nn.initializers.lecun_normal()
    keys = jax.random.split(key, len(shapes))
    params = [(draw(k, s), jnp.zeros(s[-1])) for k, s in zip(keys, shapes, strict=True)]

    def apply(params: Any, x: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
        *hidden, (kernel, bias) = params
        for w, b in hidden:
            if layers:
                x = jax.nn.relu(x @ w + b)
            else:
                axes = ("NHWC", "HWIO", "NHWC")
                x = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=axes)
                x = jax.nn.relu(jt.max_pool(x) + b) if pools_first else pool(jax.nn.relu(x + b))
        return x.reshape(len(x), -1) @ kernel + bias, {"hidden": x}

    return jt.from_function(apply, params, features=True)


def nnx_model(layers: Layers) -> Any:
    from flax import nnx

    import jaxtrain as jt

    rngs, parts = nnx.Rngs(0), []
    if layers:
        for sizes in itertools.pairwise(layers[:-1]):
            parts += [nnx.Linear(*sizes, rngs=rngs), jax.nn.relu]
    else:
        for sizes in [(1, 16), (16, 32)]:
            parts += [nnx.Conv(*sizes, (3, 3), rngs=rngs), jax.nn.relu, pool]
    head = nnx.Linear(layers[-2] if layers else 1568, 10, rngs=rngs)
    return jt.from_nnx(nnx.Sequential(*parts, lambda x: x.reshape(len(x), -1), head))


class Loader:
    """Shuffled NumPy batches, sliced on the host as `hand_loop` slices them."""

    def __init__(self, x: np.ndarray, y: np.ndarray, batch: int) -> None:
        self.x, self.y, self.batch = x, y, batch

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for rows in np.random.permutation(len(self.x)).reshape(-1, self.batch):
            yield self.x[rows], self.y[rows]


def run_jaxtrain(
    name: str, x: np.ndarray, y: np.ndarray, steps: int, batch: int, layers: Layers
) -> None:
    turns = Turns()
    import jaxtrain as jt

    mu = {"fit_target": jt.mu.target(4.0), "fit_balance": jt.mu.balance(0.01)}.get(name, 1e-3)
    objective = jt.Objective(jt.losses.cross_entropy())
    objective = objective.add("logits", jt.penalties.spectral_decoupling(), mu)
    train: Any = {"x": x, "y": y}
    if (penalty := name.removeprefix("fit_")) in PENALTIES:
        features = ["hidden"] if penalty == "coral" else []
        objective = objective.add(penalty, getattr(jt.penalties, penalty)(GROUPS, *features))
        train["group"] = groups_of(x)
    pools_first = name == "fit_max_pool"
    key = jax.random.key(0)
    model = nnx_model(layers) if name == "fit_nnx" else function_model(layers, key, pools_first)
    trainer = jt.Trainer(model, objective, optax.adam(1e-3))
    options: dict[str, Any] = {"batch_size": batch, "key": key, "epochs": 10**6}
    options["gradients"] = name == "fit_gradients"
    if name == "fit_stream":
        train, options["batch_size"] = Loader(x, y, batch), None

    def pause(event: jt.Event) -> None:
        turns.end(event.logs["train/loss"])

    if name == "fit_10x_rows":  # a turn is a tenth of an epoch
        callback = jt.Callback(on_step=pause, every=len(x) // batch // 10)
    elif steps:  # a whole call, from its checks to its last save, in 50 turns and one more
        callback = jt.Callback(on_step=pause, every=steps // 50)
        options["max_steps"] = steps // 50 * 50
    else:
        callback = jt.Callback(on_epoch_end=pause)
    with tempfile.TemporaryDirectory() as scratch:
        run_dir = scratch if name == "fit_saved" else None
        result = jt.fit(trainer, train, callbacks=[callback], run_dir=run_dir, **options)
        turns.end(result.history["train/loss"][-1])


def run_sweep(x: np.ndarray, y: np.ndarray, batch: int, layers: Layers) -> float:
    import jaxtrain as jt

    def build(key: jax.Array, mu: float) -> jt.Trainer:
        objective = jt.Objective(jt.losses.cross_entropy())
        objective = objective.add("logits", jt.penalties.spectral_decoupling(), mu)
        return jt.Trainer(function_model(layers, key), objective, optax.adam(1e-3))

    over, options = {"mu": [1e-3, 2e-3, 3e-3, 4e-3]}, {"epochs": STUDY_EPOCHS, "batch_size": batch}
    study = jt.sweep(build, (x, y), over=over, seeds=MEMBERS // 4, key=jax.random.key(0), **options)
    return study.table()["train/loss mean"][0]


def run_large(name: str, workload: str) -> None:
    turns = Turns()
    if name != "fit":
        for loss in getattr(large, name)(workload):
            turns.end(loss)
    import finetune

    import jaxtrain as jt

    (train, valid), optimizer = large.data_of(workload), optax.adamw(1e-4)
    if workload == "lora":
        trainer = finetune.build(gpt2.folder_of(gpt2.DEFAULT), large.KL_MU, optimizer)
    else:
        loss = jt.losses.cross_entropy()
        objective = jt.Objective(jt.masked(loss, ignore=-100) if workload == "tokens" else loss)
        trainer = jt.Trainer(jt.from_function(*large.network_of(workload)), objective, optimizer)
    pause = jt.Callback(on_epoch_end=lambda event: turns.end(event.logs["train/loss"]))
    options = {"key": jax.random.key(0), "epochs": 10**6, "batch_size": large.BATCH[workload]}
    with tempfile.TemporaryDirectory() as scratch:
        if workload != "tokens":
            options |= {"valid": valid, "stop": jt.EarlyStopping(patience=None), "run_dir": scratch}
            options["checkpoint_every"] = large.SAVE_EPOCHS * large.STEPS[workload]
            options["checkpoint_seconds"] = np.inf
        jt.fit(trainer, train, callbacks=[pause], **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("contender", "workload"):
        parser.add_argument(argument)
    parser.add_argument("--rows", type=int, help="use only the first rows")
    parser.add_argument("--steps", type=int, default=0, help="time one call of so many steps")
    arguments = parser.parse_args()

    if arguments.workload in large.BATCH:
        run_large(arguments.contender, arguments.workload)
    name, settings = arguments.contender, workloads.WORKLOADS[arguments.workload]
    x, y = (array[: arguments.rows] for array in workloads.load(arguments.workload))
    if name == "fit_10x_rows":
        x, y = np.concatenate([x] * 10), np.concatenate([y] * 10)
    if name.startswith("fit"):
        run_jaxtrain(name, x, y, arguments.steps, **settings)
        return
    by_hand = {f"hand_{name}": functools.partial(scan_with, fn) for name, fn in PENALTIES.items()}
    turns = Turns()
    if name == "sweep":
        turns.end(run_sweep(x, y, **settings))
    if name == "hand_scans":  # in one process, so that they share its start-up and small programs
        runs = (loops.hand_scan(x, y, **settings) for _ in range(MEMBERS))
        turns.end(np.mean([list(itertools.islice(run, STUDY_EPOCHS))[-1] for run in runs]))
    for loss in (loops.PEERS | by_hand)[name](x, y, **settings):
        turns.end(loss)


if __name__ == "__main__":
    main()
