"""Time `jt.fit` beside hand-written loops on unusual shapes of work. Run it on an idle machine.

    uv run scripts/benchmarks/edges.py

A warm figure is the median ratio of calls that take turns, after one call of each has compiled its
programs. A start-up is timed in fresh processes, from after the imports.
"""

import argparse
import functools
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxtrain as jt

Work = Callable[[], Any]

EPOCHS, OPTIMIZER = 5000, optax.adam(1e-3)
TASK = jt.Objective(jt.losses.squared_error())
fit = functools.partial(jt.fit, key=jax.random.key(0), progress=False)


def network(sizes: list[int]) -> list[tuple[jax.Array, jax.Array]]:
    rng = np.random.default_rng(0)
    return [
        jax.device_put((rng.standard_normal((a, b), "f") / a**0.5, np.zeros(b, "f")))
        for a, b in itertools.pairwise(sizes)
    ]


def apply(params: Any, x: jax.Array) -> jax.Array:
    x = x.mean(1) if x.ndim == 3 else x
    for w, b in params[:-1]:
        x = jnp.tanh(x @ w + b)
    return (x @ params[-1][0] + params[-1][1])[:, 0]


def data(*shape: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(shape).standard_normal((*shape, 8), "f")
    return x, np.sin(x.reshape(len(x), -1)[:, :8].sum(1))


def loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    return ((apply(params, x) - y) ** 2).mean()


def step(state: Any, x: jax.Array, y: jax.Array) -> tuple[Any, jax.Array]:
    value, grads = jax.value_and_grad(loss)(state[0], x, y)
    updates, opt_state = OPTIMIZER.update(grads, state[1])
    return (optax.apply_updates(state[0], updates), opt_state), value


def trainer_of(params: Any, objective: jt.Objective = TASK) -> jt.Trainer:
    return jt.Trainer(jt.from_function(apply, params), objective, OPTIMIZER)


def full_batch(validates: bool) -> tuple[Work, Work]:
    params, train, valid = network([8, 32, 32, 1]), data(128), data(129)
    valid, trainer = (valid[0][1:], valid[1][1:]), trainer_of(params)

    @jax.jit
    def scan(params: Any, train: Any, valid: Any) -> Any:
        def epoch(carry: Any, _: None) -> Any:
            (state, value), (least, best) = step(carry[0], *train), carry[1]
            if not validates:
                return (state, carry[1]), value
            score = loss(state[0], *valid)
            best = optax.tree.where(score < least, state[0], best)
            return (state, (jnp.minimum(score, least), best)), (value, score)

        first = (params, OPTIMIZER.init(params)), (jnp.inf, params)
        return jax.lax.scan(epoch, first, length=EPOCHS)

    options = {"valid": valid, "stop": jt.EarlyStopping(patience=EPOCHS)} if validates else {}
    return (
        lambda: fit(trainer, train, epochs=EPOCHS, **options),
        lambda: jax.block_until_ready(scan(params, train, valid)),
    )


def buckets() -> tuple[Work, Work]:
    """2,000 batches of 32 sequences, in eight lengths."""
    params, shapes = network([8, 32, 32, 1]), [data(32, length) for length in range(8, 72, 8)]
    order, trainer = np.random.default_rng(0).integers(8, size=2000), trainer_of(params)
    jitted = jax.jit(step)

    class Loader:
        def __iter__(self) -> Any:
            return (shapes[number] for number in order)

    def loop() -> Any:
        state, values = (params, OPTIMIZER.init(params)), []
        for batch in Loader():
            state, value = jitted(state, *batch)
            values.append(value)
        return np.mean(jax.device_get(values))

    return lambda: fit(trainer, Loader(), epochs=1), loop


def balanced(terms: int) -> Work:
    objective = TASK
    for number in range(terms):
        term = functools.partial(
            lambda n, ctx: (ctx.output - ctx.batch["x"][:, n % 8] / n) ** 2, number + 1
        )
        objective = objective.add(f"term{number}", term, jt.mu.balance())
    return lambda: fit(trainer_of(network([8, 32, 32, 1]), objective), data(128), epochs=1)


def many_arrays(scans: bool) -> tuple[Work, Work]:
    params, (x, y) = network([8] * 500 + [1]), data(256)

    def loop() -> Any:
        jitted, state = jax.jit(step), (params, OPTIMIZER.init(params))
        for rows in np.random.permutation(256).reshape(-1, 32):
            state, value = jitted(state, x[rows], y[rows])
        return float(value)

    @jax.jit
    def scan(params: Any, batches: Any) -> Any:
        return jax.lax.scan(
            lambda s, batch: step(s, *batch), (params, OPTIMIZER.init(params)), batches
        )

    def scanned() -> Any:
        rows = np.random.permutation(256).reshape(-1, 32)
        return jax.block_until_ready(scan(params, (x[rows], y[rows])))

    return lambda: fit(
        trainer_of(params), (x, y), epochs=1, batch_size=32
    ), scanned if scans else loop


WARM = {
    "full_batch": (functools.partial(full_batch, False), 1.5),
    "full_batch_stopping": (functools.partial(full_batch, True), 1.5),
    "buckets": (buckets, 1.5),
}
START_UP = {
    "25_terms_against_5": (lambda: (balanced(25), balanced(5)), 5),
    "50_terms_against_5": (lambda: (balanced(50), balanced(5)), 10),
    "1000_arrays_scan": (functools.partial(many_arrays, True), 1.2),
    "1000_arrays_step": (functools.partial(many_arrays, False), 1.2),
}


def seconds(work: Work) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def turns(name: str) -> list[list[float]]:
    if name in WARM:
        both = WARM[name][0]()
        return [list(map(seconds, both)) for _ in range(12)][1:]
    command = [sys.executable, __file__, name, "--side"]
    return [[float(subprocess.check_output([*command, side])) for side in "01"] for _ in range(3)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*WARM, *START_UP])
    parser.add_argument("--side", type=int, help="time one start-up: 0 for fit, 1 for its peer")
    arguments = parser.parse_args()
    if arguments.side is not None:
        print(seconds(START_UP[arguments.names[0]][0]()[arguments.side]))
        return
    for name in arguments.names:
        times, goal = turns(name), (WARM | START_UP)[name][1]
        ratio, peer = statistics.median(a / b for a, b in times), np.median(times, 0)[1]
        outcome = "met" if ratio <= goal else "MISSED"
        print(f"{name:22}{ratio:6.2f} times {peer:.2f} s   at most {goal:<4} {outcome}", flush=True)


if __name__ == "__main__":
    main()
