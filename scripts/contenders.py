"""One contender of the benchmark, in a process of its own. `benchmark.py` starts these.

After each epoch it prints a JSON line and waits for a line on its input, so that contenders take
turns and a machine whose speed drifts affects them all alike.
"""

import argparse
import importlib
import itertools
import json
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

Layers = tuple[int, ...] | None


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


def function_model(layers: Layers) -> Any:
    import jaxtrain as jt

    shapes = itertools.pairwise(layers) if layers else [(3, 3, 1, 16), (3, 3, 16, 32), (1568, 10)]
    shapes, draw = list(shapes), jax.nn.initializers.lecun_normal()
    keys = jax.random.split(jax.random.key(0), len(shapes))
    params = [(draw(k, s), jnp.zeros(s[-1])) for k, s in zip(keys, shapes, strict=True)]

    def apply(params: Any, x: jax.Array) -> jax.Array:
        *hidden, (kernel, bias) = params
        for w, b in hidden:
            if layers:
                x = jax.nn.relu(x @ w + b)
            else:
                axes = ("NHWC", "HWIO", "NHWC")
                x = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=axes)
                x = pool(jax.nn.relu(x + b))
        return x.reshape(len(x), -1) @ kernel + bias

    return jt.from_function(apply, params)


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


def run_jaxtrain(name: str, x: np.ndarray, y: np.ndarray, batch: int, layers: Layers) -> None:
    turns = Turns()
    import jaxtrain as jt

    objective = jt.Objective(jt.losses.cross_entropy())
    objective = objective.add("logits", jt.penalties.spectral_decoupling(), mu=1e-3)
    model = nnx_model(layers) if name == "fit_nnx" else function_model(layers)
    trainer = jt.Trainer(model, objective, optax.adam(1e-3))
    options: dict[str, Any] = {"train": (x, y), "batch_size": batch, "key": jax.random.key(0)}
    if name == "fit_stream":
        options |= {"train": Loader(x, y, batch), "batch_size": None}
    if name in ("whole_fit", "whole_fit_saved"):
        # The first turn compiles. Each later one is a whole call, from its checks to its last save.
        result = jt.fit(trainer, epochs=1, max_steps=2, **options)
        turns.end(0.0)
        for steps in iter(sys.stdin.readline, ""):
            with tempfile.TemporaryDirectory() as scratch:
                run_dir = scratch if name == "whole_fit_saved" else None
                turns.began = time.perf_counter()
                result = jt.fit(
                    trainer, epochs=10**6, max_steps=int(steps), run_dir=run_dir, **options
                )
                turns.end(result.history["train/loss"][-1])
        return
    pause = jt.Callback(on_epoch_end=lambda event: turns.end(event.logs["train/loss"]))
    jt.fit(trainer, epochs=10**6, callbacks=[pause], **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("peers", "contender", "workload"):
        parser.add_argument(argument)
    arguments = parser.parse_args()
    sys.path.insert(0, arguments.peers)
    sys.dont_write_bytecode = True
    peers, workloads = importlib.import_module("peers"), importlib.import_module("workloads")
    sys.dont_write_bytecode = False

    x, y = workloads.load(arguments.workload)
    settings = workloads.WORKLOADS[arguments.workload]
    if arguments.contender == "fit_10x_rows":
        x, y = np.concatenate([x] * 10), np.concatenate([y] * 10)
    if arguments.contender not in peers.PEERS:
        run_jaxtrain(arguments.contender, x, y, **settings)
        return
    turns = Turns()
    for loss in peers.PEERS[arguments.contender](x, y, **settings):
        turns.end(loss)


if __name__ == "__main__":
    main()
