"""Measure on a GPU or TPU all that the docs promise of one. It needs no data files.

    uv run --with "jax[cuda13]" scripts/accelerator.py

`--trial` shrinks everything and skips the tests, to try the script itself on a CPU.
"""

import argparse
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other processes follow
sys.path.insert(0, str(Path(__file__).parent / "benchmarks"))  # for their workloads

import jax
import numpy as np
import optax
from benchmark import verdict
from synthetic import WORKLOADS, Workload

import jaxtrain as jt

KEY = jax.random.key(0)
REPEATABLE = "--xla_gpu_exclude_nondeterministic_ops --xla_gpu_autotune_level=0"


def by_hand(workload: Workload, scanned: bool) -> Callable[[], Any]:
    """A function that trains an epoch, with the data on the device."""
    optimizer, params = optax.adam(1e-3), workload.params(KEY)
    data, state = jax.device_put(workload.data(workload.batch * workload.steps)), None

    def loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        cast = jax.tree.map(lambda a: a.astype(workload.precision or "f4"), (params, x))
        logits = workload.forward(*cast).astype("f4")
        task = optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
        return task + 1e-3 * (logits**2).mean()

    def step(state: Any, data: Any, rows: jax.Array) -> tuple[Any, jax.Array]:
        value, grads = jax.value_and_grad(loss)(state[0], *(array[rows] for array in data))
        updates, opt_state = optimizer.update(grads, state[1])
        return (optax.apply_updates(state[0], updates), opt_state), value

    def scan(state: Any, data: Any, order: jax.Array) -> tuple[Any, jax.Array]:
        return jax.lax.scan(lambda state, rows: step(state, data, rows), state, order)

    run, state = (
        jax.jit(scan if scanned else step, donate_argnums=0),
        (params, optimizer.init(params)),
    )

    def epoch() -> None:
        nonlocal state
        order = np.random.permutation(len(data[0])).reshape(-1, workload.batch)
        for rows in [order] if scanned else order:
            state, values = run(state, data, rows)
        values.block_until_ready()

    return epoch


def against_hand_loops(name: str, workload: Workload, epochs: int) -> None:
    """After each of fit's epochs, each hand-written loop takes one."""
    peers, marks = [by_hand(workload, scanned) for scanned in (True, False)], []

    def others(event: jt.Event) -> None:
        marks.append(time.perf_counter())
        for peer in peers:
            peer()
            marks.append(time.perf_counter())

    data = workload.data(workload.batch * workload.steps)
    options = {"epochs": epochs, "batch_size": workload.batch, "progress": False}
    jt.fit(
        workload.trainer(KEY),
        data,
        key=KEY,
        callbacks=[jt.Callback(on_epoch_end=others)],
        **options,
    )
    ours, *theirs = np.median(np.diff(marks[2:]).reshape(-1, 3), axis=0)
    verdict(f"{name}: fit / the best hand-written loop", ours / min(theirs), 1.05)


def members(workload: Workload, count: int, epochs: int) -> None:
    """By the time of an epoch once it is compiled, and by the whole call."""
    data, found = workload.data(workload.batch * workload.steps), []
    options = {"epochs": epochs, "batch_size": workload.batch, "progress": False, "mode": "vmap"}
    for seeds in (1, count):
        began = time.perf_counter()
        first = jt.sweep(workload.trainer, data, seeds=seeds, key=KEY, **options).members[0]
        found.append([np.median(first.result.history["seconds"][1:]), time.perf_counter() - began])
    for label, ratio in zip(["an epoch", "the call"], np.divide(*found[::-1]), strict=True):
        verdict(f"{count} tabular members / one, {label}", ratio, 3)


def print_fingerprint(trial: bool) -> None:
    workload = WORKLOADS["cnn" if trial else "resnet"]
    options = {"epochs": 2, "batch_size": 32, "progress": False}
    result = jt.fit(workload.trainer(KEY), workload.data(128), key=KEY, **options)
    print([np.asarray(leaf, float).sum().hex() for leaf in jax.tree.leaves(result.state.params)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trial", action="store_true")
    parser.add_argument("--fingerprint", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.fingerprint:
        print_fingerprint(arguments.trial)
        return
    if jax.default_backend() == "cpu" and not arguments.trial:
        parser.error("JAX sees no accelerator. Install its CUDA or TPU build, or pass --trial.")
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
    small = {"batch": 4, "steps": 2} if arguments.trial else {}
    for name, workload in WORKLOADS.items():
        against_hand_loops(name, workload._replace(**small), epochs=3 if small else 12)
    members(WORKLOADS["tabular"]._replace(**small), count=64, epochs=10)

    if jax.default_backend() == "tpu":  # it serves one process at a time
        print("Now run: uv run pytest")
        return
    again = [sys.executable, __file__, "--fingerprint", *sys.argv[1:]]
    repeatable = os.environ | {"XLA_FLAGS": REPEATABLE}
    runs = {subprocess.check_output(again, env=env) for env in itertools.repeat(repeatable, 2)}
    print(f"  Under {REPEATABLE}, two runs {'agree' if len(runs) == 1 else 'DIFFER'}.", flush=True)
    if not arguments.trial:
        exact = repeatable | {"JAX_DEFAULT_MATMUL_PRECISION": "highest"}
        tests = [sys.executable, "-m", "pytest", "-n", "8"]
        sys.exit(subprocess.run(tests, cwd=Path(__file__).parents[1], env=exact).returncode)


if __name__ == "__main__":
    main()
