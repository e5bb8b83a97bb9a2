"""A physics-informed network for the Helmholtz equation, with a boundary weight that sets itself.

    uv run scripts/helmholtz.py

It solves u_xx + u_yy + u = q on [-1, 1]^2 with u = 0 on the boundary. The true solution,
sin(pi x) sin(4 pi y), is used only to make q and to report the relative L2 error.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from networks import mlp

import jaxtrain as jt

SIZES, STEPS, BATCH = [2, 50, 50, 50, 1], 20_000, 128
TRUTH_TO_SOURCE = 1 - 17 * np.pi**2


def truth(x: np.ndarray) -> np.ndarray:
    return np.sin(np.pi * x[:, 0]) * np.sin(4 * np.pi * x[:, 1])


def interior(rng: np.random.Generator, rows: int) -> tuple[np.ndarray, np.ndarray]:
    x = rng.uniform(-1, 1, (rows, 2))
    return x, TRUTH_TO_SOURCE * truth(x)


def boundary(key: jax.Array, rows: int = BATCH) -> dict[str, jax.Array]:
    along, side = jax.random.uniform(key, (rows,), minval=-1), jnp.arange(rows) % 4
    edge = 2.0 * (side % 2) - 1
    return {"x": jnp.where(side < 2, jnp.stack([along, edge]), jnp.stack([edge, along])).T}


def residual(ctx: jt.Context) -> jax.Array:
    x = ctx.batch["x"]

    def curvature(axis: int) -> jax.Array:
        along = (jnp.zeros_like(x).at[:, axis].set(1),)
        return jax.jvp(lambda x: jax.jvp(ctx.apply, (x,), along)[1], (x,), along)[1]

    return ((curvature(0) + curvature(1) + ctx.output)[:, 0] - ctx.batch["y"]) ** 2


def objective(mu: float | jt.Controller) -> jt.Objective:
    return jt.Objective(residual).add("edge", lambda ctx: ctx.output[:, 0] ** 2, mu, on="boundary")


def network(key: jax.Array) -> jt.Model:
    """Xavier's first layer is nearly linear on this square, so it starts wider and off-centre."""
    model = mlp(key, SIZES, jnp.tanh)
    (w, b), *rest = model.params
    return model.replace(
        params=[(5 * w, jax.random.normal(jax.random.fold_in(key, 1), b.shape)), *rest]
    )


def error(model: jt.Model) -> float:
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 101)] * 2), -1).reshape(-1, 2)
    return np.linalg.norm(model(grid)[:, 0] - truth(grid)) / np.linalg.norm(truth(grid))


def build(key: jax.Array, balanced: bool) -> jt.Trainer:
    optimizer = optax.adam(optax.warmup_cosine_decay_schedule(0, 1e-2, 500, STEPS))
    return jt.Trainer(network(key), objective(jt.mu.balance() if balanced else 1.0), optimizer)


def with_lbfgs(seed: int, start: jt.Result, steps: int) -> jt.Result:
    """L-BFGS needs one fixed loss: fixed points, and mu held where balancing left it."""
    key, held = jax.random.key(seed), objective(float(start.state.mu["edge"]))
    trainer = jt.Trainer(start.model, held, optax.lbfgs(memory_size=50))
    points, sources = interior(np.random.default_rng(seed), 4096), {"boundary": boundary(key, 1024)}
    return jt.fit(trainer, points, sources=sources, key=key, epochs=steps, progress=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--lbfgs-steps", type=int, default=100)
    arguments = parser.parse_args()
    print(f"{'seed':8}{'mu = 1':>10}{'balance':>10}{'+ L-BFGS':>10}{'last mu':>10}")
    study = jt.sweep(
        build,
        interior(np.random.default_rng(0), STEPS * BATCH // 20),
        static={"balanced": [False, True]},
        seeds=arguments.seeds,
        key=jax.random.key(0),
        sources={"boundary": boundary},
        epochs=20,
        batch_size=BATCH,
        progress=False,
    )
    rows = []
    for seed in range(arguments.seeds):
        plain, balanced = (member.result for member in study.members if member.seed == seed)
        results = plain, balanced, with_lbfgs(seed, balanced, arguments.lbfgs_steps)
        rows.append([error(result.model) for result in results])
        cells = "".join(f"{value:10.4f}" for value in rows[-1])
        print(f"{seed:<8}{cells}{balanced.state.mu['edge']:10.0f}", flush=True)
    print(f"{'median':8}" + "".join(f"{value:10.4f}" for value in np.median(rows, axis=0)))


if __name__ == "__main__":
    main()
