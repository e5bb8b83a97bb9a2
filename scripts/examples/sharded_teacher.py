"""Distil a sharded transformer on two processes, kill one of them, and resume to the same bits.

    uv run scripts/examples/sharded_teacher.py

Each process has four simulated CPU devices, and they talk over loopback. The mesh has Explicit
axes, and the models are written as in JAX's guide to explicit sharding. On a cluster, call
``jax.distributed.initialize()`` in place of ``join``, and start ``work`` on every host.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

import jaxtrain as jt

WORDS, LENGTH, HEADS, BATCH = 256, 32, 4, 32
STUDENT, TEACHER = (128, 2), (192, 3)  # the width, and the number of layers
KILLED_AT = 14

Arrays = dict[str, Any]


def init(key: jax.Array, width: int, layers: int) -> Arrays:
    """Every matrix is split over both axes, and is made in place, so no device holds all of it."""
    keys = iter(jax.random.split(key, 3 + 6 * layers))

    def matrix(rows: int, columns: int, *spec: str) -> jax.Array:
        return jax.random.normal(next(keys), (rows, columns), out_sharding=P(*spec)) / rows**0.5

    def layer() -> Arrays:
        arrays = {name: matrix(width, width, "data", "model") for name in ("q", "k", "v")}
        return arrays | {
            "mix": matrix(width, width, "model", "data"),
            "up": matrix(width, 4 * width, "data", "model"),
            "down": matrix(4 * width, width, "model", "data"),
        }

    return {
        "words": matrix(WORDS, width, "data", "model") * WORDS**0.5,
        "places": matrix(LENGTH, width, "data", "model"),
        "layers": [layer() for _ in range(layers)],
        "head": matrix(width, WORDS, "model", "data"),
    }


def transformer(params: Arrays, tokens: jax.Array) -> jax.Array:
    rows, columns = P("data", None, None), P("data", None, "model")

    def dense(x: jax.Array, matrix: jax.Array, layout: P) -> jax.Array:
        return jnp.einsum("rtd,de->rte", x, matrix, out_sharding=layout)

    x = params["words"].at[tokens].get(out_sharding=rows)
    x += jax.sharding.reshard(params["places"], P())[None]
    for layer in params["layers"]:
        normed = jax.nn.standardize(x)
        q, k, v = (
            dense(normed, layer[name], columns).reshape(*tokens.shape, HEADS, -1) for name in "qkv"
        )
        scores = jnp.einsum("rthd,rshd->rhts", q, k) / q.shape[-1] ** 0.5
        shares = jax.nn.softmax(jnp.where(np.tri(LENGTH, dtype=bool)[None, None], scores, -1e9))
        x += dense(jnp.einsum("rhts,rshd->rthd", shares, v).reshape(x.shape), layer["mix"], rows)
        hidden = jax.nn.gelu(dense(jax.nn.standardize(x), layer["up"], columns))
        x += dense(hidden, layer["down"], rows)
    return dense(jax.nn.standardize(x), params["head"], rows)


def model(seed: int, width: int, layers: int) -> jt.Model:
    params = jax.jit(init, static_argnums=(1, 2))(jax.random.key(seed), width, layers)
    return jt.from_function(transformer, params)


def text(batches: int, seed: int) -> list[Arrays]:
    """This process's share of each batch. A word has four successors, so the best loss is 1.386."""
    successors = np.random.default_rng(0).random((WORDS, WORDS)).argsort()[:, :4]
    rng = np.random.default_rng([seed, jax.process_index()])
    words = [rng.integers(WORDS, size=batches * BATCH // jax.process_count())]
    for _ in range(LENGTH):
        words.append(successors[words[-1], rng.integers(4, size=len(words[0]))])
    rows = np.stack(words, 1).astype(np.int32)
    return [{"x": part[:, :-1], "y": part[:, 1:]} for part in np.split(rows, batches)]


def distiller(student: jt.Model, teacher: jt.Model) -> jt.Trainer:
    objective = (
        jt.Objective(jt.losses.cross_entropy())
        .let("taught", jt.teacher(teacher))
        .add("distil", jt.penalties.distillation("taught"), mu=1.0)
    )
    return jt.Trainer(student, objective, optax.adam(3e-3))


def work(folder: Path, name: str, killed_at: int) -> None:
    """What each process runs. The teacher's run is finished after the first time, and is read."""

    def kill(event: jt.Event) -> None:
        if (jax.process_index(), event.step) == (1, killed_at):
            os.kill(os.getpid(), signal.SIGKILL)

    options: dict[str, Any] = {"key": jax.random.key(0), "valid": text(2, 0), "progress": False}
    trainer = jt.Trainer(
        model(0, *TEACHER), jt.Objective(jt.losses.cross_entropy()), optax.adam(3e-3)
    )
    teacher = jt.fit(trainer, text(30, 1), epochs=1, run_dir=folder / "teacher", **options).model
    jt.fit(
        distiller(model(1, *STUDENT), teacher),
        text(8, 2),
        epochs=3,
        run_dir=folder / name,
        checkpoint_every=5,
        callbacks=[jt.Callback(on_step=kill, every=KILLED_AT)],
        **options,
    )


def join(address: str, rank: int) -> jax.sharding.Mesh:
    """Become one of two processes, and return the mesh of their eight devices."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    return jax.make_mesh((2, 4), ("data", "model"))


def launch(script: str, *arguments: object) -> list[int | None]:
    """Run a script in two processes. As a scheduler would, end both once one has failed."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    processes = [
        subprocess.Popen([sys.executable, script, "work", address, str(rank), *map(str, arguments)])
        for rank in (0, 1)
    ]
    try:
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return codes


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        assert launch(__file__, folder, "whole", 0) == [0, 0]
        assert launch(__file__, folder, "killed", KILLED_AT)[1] == -signal.SIGKILL
        print(f"Killed at step {KILLED_AT}, with step {jt.load(f'{folder}/killed').step} saved.")
        assert launch(__file__, folder, "killed", 0) == [0, 0]
        teacher, whole, resumed = (jt.load(f"{folder}/{n}") for n in ("teacher", "whole", "killed"))
    for name, run in {"teacher": teacher, "student": resumed}.items():
        size, loss = sum(a.size for a in run.params.values()), run.history["valid/task"][-1]
        print(f"The {name} has {size:,} parameters, and a validation loss of {loss:.3f}.")
    np.testing.assert_equal(resumed.params, whole.params)
    for column in whole.history.keys() - {"seconds", "train_seconds"}:
        np.testing.assert_equal(resumed.history[column], whole.history[column])
    print("Its parameters and history have the same bits as those of a run that was not killed.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["work"]:
        with jax.set_mesh(join(sys.argv[2], int(sys.argv[3]))):
            work(Path(sys.argv[4]), sys.argv[5], int(sys.argv[6]))
    else:
        main()
