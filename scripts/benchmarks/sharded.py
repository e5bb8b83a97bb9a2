"""Compare `fit` with a hand-written sharded loop, and time a save and a restore.

    uv run scripts/benchmarks/sharded.py [--large] [--steps 20] [--repeats 5]

It trains the student of `scripts/examples/sharded_teacher.py`, on two processes of four simulated
devices each. With `--large`, the student and the teacher have ten times the parameters.
"""

import argparse
import collections
import contextlib
import functools
import gc
import math
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import jax
import jax.numpy as jnp
import numpy as np
import optax
import sharded_teacher as example
from collectives import COLLECTIVE
from jax.sharding import PartitionSpec as P

import jaxtrain as jt
from jaxtrain.driver.stepping.training import Training
from jaxtrain.setup.datasets import SetupOptions, open_data
from jaxtrain.setup.programs import Programs, runtime_of
from jaxtrain.setup.start import build_state

LARGE_STUDENT, LARGE_TEACHER = (304, 4), (448, 6)
OPTIMIZER = optax.adam(3e-3)


@functools.partial(jax.jit, donate_argnums=(0, 1))
def hand_step(params: Any, moments: Any, teacher: Any, batch: Any) -> Any:
    def loss(params: Any) -> Any:
        logits = example.transformer(params, batch["x"])
        taught = jax.nn.log_softmax(example.transformer(teacher, batch["x"]) / 2)
        task = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()
        distil = 4 * (jnp.exp(taught) * (taught - jax.nn.log_softmax(logits / 2))).sum(-1).mean()
        return task + distil, (task, distil)

    grads, terms = jax.grad(loss, has_aux=True)(params)
    updates, moments = OPTIMIZER.update(grads, moments)
    return optax.apply_updates(params, updates), moments, terms


def joined(batch: Any) -> Any:
    rows = jax.NamedSharding(jax.sharding.get_mesh(), P("data"))
    return jax.make_array_from_process_local_data(rows, batch)


def by_hand(params: Any, teacher: Any, batches: Any, watch: Callable[[], None]) -> float:
    """It takes over ``params``, and reads the losses only at the end."""
    moments, terms = OPTIMIZER.init(params), []
    for batch in batches:
        params, moments, own = hand_step(params, moments, teacher, joined(batch))
        terms.append(own)
        watch()
    jax.block_until_ready(params)
    return float(np.sum(jax.device_get(terms)) / len(terms))


def fits_step(trainer: jt.Trainer, batches: Any) -> Any:
    """Compile the program in which `fit` takes its steps."""
    runtime, options = runtime_of(trainer), SetupOptions(key=jax.random.key(0))
    programs = Programs.of(trainer, runtime.placement)
    with runtime.placement.active(), contextlib.ExitStack() as stack:
        data = open_data(programs, batches, options, runtime, stack)
        start = build_state(programs, data, options)
        block = next(stack.enter_context(contextlib.closing(data.train.blocks())))
        return (
            Training.of(programs, data, start, options).trace(start.state, block).lower().compile()
        )


def live_bytes() -> int:
    """Of all arrays on this process's first device. Those that share memory count once."""
    gc.collect()
    arrays = (a for a in jax.live_arrays() if not jnp.issubdtype(a.dtype, jax.dtypes.prng_key))
    shards = (s for a in arrays for s in a.addressable_shards if s.device == jax.local_devices()[0])
    return sum({s.data.unsafe_buffer_pointer(): s.data.nbytes for s in shards}.values())


def working_bytes(program: Any) -> int:
    sizes = program.memory_analysis()
    return sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes


def collectives(program: Any) -> dict[str, tuple[int, int]]:
    """By kind, how many there are, and how many numbers they deliver to a device."""
    found = collections.defaultdict(list)
    for result, kind in re.findall(COLLECTIVE, program.as_text()):
        shapes = re.findall(r"\[([\d,]*)\]", result)
        found[kind].append(sum(math.prod(map(int, filter(None, s.split(",")))) for s in shapes))
    return {kind: (len(sizes), sum(sizes)) for kind, sizes in sorted(found.items())}


def timed(function: Callable[[], Any]) -> np.ndarray:
    """The seconds on the clock, and those of this process's processor time."""
    began = time.perf_counter(), time.process_time()
    function()
    return np.subtract((time.perf_counter(), time.process_time()), began)


def work(folder: Path, is_large: bool, steps: int, repeats: int) -> None:
    def say(text: str) -> None:
        if jax.process_index() == 0:
            print(text, flush=True)

    def fit(data: Any = None, **options: Any) -> jt.Result:
        return jt.fit(trainer, data or batches, key=key, epochs=1, progress=False, **options)

    def hand(data: Any = None, watch: Callable[[], None] = lambda: None) -> float:
        params = jax.tree.map(jnp.copy, trainer.model.params)
        return by_hand(params, teacher.params, data or batches, watch)

    sizes = (LARGE_STUDENT, LARGE_TEACHER) if is_large else (example.STUDENT, example.TEACHER)
    batches, teacher, key = example.text(steps, 2), example.model(0, *sizes[1]), jax.random.key(0)
    trainer = example.distiller(example.model(1, *sizes[0]), teacher)
    counts = [sum(a.size for a in jax.tree.leaves(m)) for m in (trainer.model, teacher)]
    say(f"A student of {counts[0]:,} parameters, and a teacher of {counts[1]:,}.")

    # A hand-written loop does not keep the initial parameters, as a trainer does.
    initial = sum(a.addressable_data(0).nbytes for a in jax.tree.leaves(trainer.model.params))
    live: dict[str, int] = {}
    loss = hand(batches[:3], lambda: live.update(hand=live_bytes() - initial))
    watch = jt.Callback(on_epoch_end=lambda event: live.update(fit=live_bytes()))
    np.testing.assert_allclose(
        fit(batches[:3], callbacks=[watch]).history["train/loss"], loss, 1e-4
    )
    params = trainer.model.params
    arguments = params, OPTIMIZER.init(params), teacher.params, joined(batches[0])
    programs = {"hand": hand_step.lower(*arguments).compile(), "fit": fits_step(trainer, batches)}
    del arguments
    memory = {name: live[name] + working_bytes(program) for name, program in programs.items()}
    for name, program in programs.items():
        say(
            f"{name:5}{memory[name] / 2**20:.2f} MiB on a device, of which arrays "
            f"{live[name] / 2**20:.2f}. Collectives and their numbers: {collectives(program)}"
        )
    say(f"Memory on a device, fit / hand: {memory['fit'] / memory['hand']:.3f}")
    if not repeats:
        return

    pairs = np.array([(timed(hand), timed(fit)) for _ in range(repeats)])
    for column, clock in enumerate(("Time", "Processor time")):
        ratios, each = (lambda t: (t[:, 1] / t[:, 0], np.median(t, 0) / steps))(pairs[..., column])
        say(
            f"{clock}, fit / hand: {np.median(ratios):.3f} ({min(ratios):.3f} to "
            f"{max(ratios):.3f}), with {1e3 * each[1]:.0f} and {1e3 * each[0]:.0f} ms a step"
        )

    saves, restores = [], []
    for number in range(repeats):
        clock: list[float] = []
        note = jt.Callback(
            on_epoch_end=lambda event, clock=clock: clock.append(time.perf_counter())
        )
        options = {"data": batches[:1], "run_dir": folder / str(number), "callbacks": [note]}
        fit(**options)
        saves.append(time.perf_counter() - clock[0])
        restores.append(timed(functools.partial(fit, **options))[0])
    say(
        f"A save: {statistics.median(saves):.2f} s. A restore: {statistics.median(restores):.2f} s."
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["work"]:
        with jax.set_mesh(example.join(sys.argv[2], int(sys.argv[3]))):
            work(Path(sys.argv[4]), sys.argv[5] == "True", int(sys.argv[6]), int(sys.argv[7]))
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("--large", action="store_true")
        parser.add_argument("--steps", type=int, default=40, help="in each timed call")
        parser.add_argument("--repeats", type=int, default=5, help="0 leaves out the timings")
        with tempfile.TemporaryDirectory() as folder:
            sys.exit(any(example.launch(__file__, folder, *vars(parser.parse_args()).values())))
