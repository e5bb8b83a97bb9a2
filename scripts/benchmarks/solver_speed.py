"""Steps that use the terms one by one, beside the same written by hand, in one run.

    uv run scripts/benchmarks/solver_speed.py

Each contender is one jitted step. They take turns, and a ratio is the median over the turns. A
start-up is the time to the end of the first step, in a fresh process and from after the imports.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))  # for their data and models

import equations
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pinn
from networks import mlp
from peers import combiners

import jaxtrain as jt

KEY = jax.random.key(0)
Contender = tuple[Callable[[Any], Any], Any]  # a step, and what it starts from


def race(contenders: dict[str, Contender], steps: int, turns: int) -> dict[str, np.ndarray]:
    """Seconds for a step, in each turn. Training goes on from one turn to the next."""
    carries, found = {name: step(first) for name, (step, first) in contenders.items()}, {}
    jax.block_until_ready(carries)
    for _ in range(turns):
        for name, (step, _) in contenders.items():
            began = time.perf_counter()
            for _ in range(steps):
                carries[name] = step(carries[name])
            jax.block_until_ready(carries[name])
            found.setdefault(name, []).append((time.perf_counter() - began) / steps)
    return {name: np.array(seconds) for name, seconds in found.items()}


def show(name: str, seconds: dict[str, np.ndarray]) -> None:
    ours, hand = (1000 * np.median(seconds[who]) for who in ("ours", "hand"))
    ratio = np.median(seconds["ours"] / seconds["hand"])
    print(f"{name:44}{ours:9.2f} ms, by hand {hand:9.2f} ms, ratio {ratio:.2f}", flush=True)


def levenberg_marquardt(points: int, turns: int, by_hand: bool = True) -> None:
    problem = pinn.Helmholtz()
    params, drawn = pinn.init(KEY, problem.widths), problem.draw(KEY, points, points // 5)
    objective = equations.objective("helmholtz", problem.edge_mu)
    trainer = jt.Trainer(
        jt.from_function(pinn.net, params), objective, jt.optimizers.levenberg_marquardt()
    )
    batch, (carry, step) = {"x": drawn[0], "edge": {"x": drawn[1]}}, pinn.lm(problem, params, 0)
    state, square = trainer.init(KEY, batch), jnp.ones((1500, 1500))
    ours = jax.jit(lambda state, batch: trainer.train_step(state, batch)[0])
    ours, hand, product = ours.lower(state, batch).compile(), jax.jit(step), jax.jit(jnp.matmul)
    contenders: dict[str, Contender] = {
        "ours": (lambda state: ours(state, batch), state),
        "product": (lambda _: product(square, square), None),
    } | ({"hand": (lambda carry: hand(carry, drawn), carry)} if by_hand else {})
    seconds = race(contenders, 5 if by_hand else 2, turns)
    rows, size = sum(map(len, drawn)), sum(leaf.size for leaf in jax.tree.leaves(params))
    name = f"Levenberg-Marquardt, {rows} x {size}"
    if by_hand:
        show(name, seconds)
    rate, step_time = 2 * 1500**3 / np.median(seconds["product"]), np.median(seconds["ours"])
    needed = rows * size**2 + size**3 / 3  # a symmetric product, and a Cholesky factorisation
    share, memory = needed / step_time / rate, ours.memory_analysis().temp_size_in_bytes / 2**20
    print(
        f"{name:44}{1000 * step_time:9.2f} ms, {memory:.0f} MiB, {share:.0%} of the float64 "
        f"matrix-product rate of {rate / 1e9:.0f} GFLOP/s"
    )


def first_step(who: str) -> None:
    """Print the seconds, and the CPU seconds, of one side's start-up."""
    jax.config.update("jax_enable_x64", True)
    problem = pinn.Helmholtz()
    params = jax.block_until_ready(pinn.init(KEY, problem.widths))
    began = time.perf_counter(), time.process_time()
    if who == "ours":
        model, solver = jt.from_function(pinn.net, params), jt.optimizers.levenberg_marquardt()
        trainer = jt.Trainer(model, equations.objective("helmholtz", jt.mu.balance()), solver)
        data = equations.samplers("helmholtz", 1200, steps=20)
        jt.fit(trainer, **data, key=KEY, epochs=1, max_steps=1, progress=False)
    else:
        carry, step = pinn.lm(problem, params, 0)
        advance = jax.jit(
            lambda carry, n: step(carry, problem.draw(jax.random.fold_in(KEY, n), 1200, 240))
        )
        jax.block_until_ready(advance(carry, 0))
    print(time.perf_counter() - began[0], time.process_time() - began[1])


def start_up(turns: int) -> None:
    def seconds(who: str) -> np.ndarray:
        output = subprocess.check_output([sys.executable, __file__, "--first-step", who], text=True)
        return np.array(output.split(), float)

    found = np.array([[seconds("ours"), seconds("hand")] for _ in range(turns)])
    for number, clock in enumerate(["by the clock", "in CPU time"]):
        show(f"Start-up, {clock}", {"ours": found[:, 0, number], "hand": found[:, 1, number]})


def combiner(name: str, turns: int) -> None:
    """Three heads on an MLP of 784, 256, 256 and 30 units, with batches of 256 rows."""
    rng, model, adam = np.random.default_rng(0), mlp(KEY, [784, 256, 256, 30]), optax.adam(1e-3)
    x, y = jnp.asarray(rng.normal(size=(256, 784))), jnp.asarray(rng.integers(10, size=(256, 3)))

    def head(n: int) -> jt.Term:
        shown = {"output": lambda out: out[:, 10 * n : 10 * n + 10]}
        return jt.head(jt.losses.cross_entropy(), **shown, target=lambda batch: batch["y"][:, n])

    objective = jt.Objective(head(0)).add("second", head(1)).add("third", head(2))
    trainer = jt.Trainer(model, objective, adam, combine=getattr(jt.combiners, name)())
    ours = jax.jit(lambda state, x, y: trainer.train_step(state, {"x": x, "y": y})[0])
    hand = jax.jit(combiners.step(getattr(combiners, name), adam))
    contenders: dict[str, Contender] = {
        "ours": (lambda state: ours(state, x, y), trainer.init(KEY, {"x": x, "y": y})),
        "hand": (lambda carry: hand(carry, x, y), (model.params, adam.init(model.params), KEY)),
    }
    show(f"{name} with three terms", race(contenders, 30, turns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=12)
    parser.add_argument("--only", choices=["solver", "start", "combiners"])
    parser.add_argument("--first-step", choices=["ours", "hand"], help="time one start-up")
    options = parser.parse_args()
    if options.first_step:
        first_step(options.first_step)
        return
    if options.only in (None, "start"):
        start_up(max(1, options.turns // 2))
    if options.only in (None, "solver"):
        with jax.enable_x64(True):
            levenberg_marquardt(1200, options.turns)
            levenberg_marquardt(12_000, max(1, options.turns // 3), by_hand=False)
    if options.only in (None, "combiners"):
        for name in jt.combiners.__all__:
            combiner(name, options.turns)


if __name__ == "__main__":
    main()
