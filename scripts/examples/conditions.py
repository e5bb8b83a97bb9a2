"""Levenberg-Marquardt with jt.mu.balance(), against the best constant weight, on four equations.

    uv run scripts/examples/conditions.py

Each equation lives on the unit square, has a known solution, and has three or four boundary or
initial conditions, each of which is a term. The table has the relative L2 error after 300 steps,
as the median over the seeds.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pinn

import jaxtrain as jt

Field = Callable[[jax.Array], jax.Array]  # from points [rows, 2] to values [rows]
CONSTANTS = [1.0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6]


def along(u: Field, axis: int, order: int = 1) -> Field:
    """The derivative of that order."""
    if order == 0:
        return u
    lower = along(u, axis, order - 1)
    return lambda x: jax.jvp(lower, (x,), (jnp.zeros_like(x).at[:, axis].set(1),))[1]


class Condition(NamedTuple):
    axis: int  # the coordinate that is fixed
    values: tuple[float, ...]  # that it takes
    order: int = 0  # of the given derivative along that axis


class Equation(NamedTuple):
    solution: Callable[[jax.Array, jax.Array], jax.Array]
    residual: Callable[[Field, jax.Array], jax.Array]
    conditions: dict[str, Condition]

    def exact(self, x: jax.Array) -> jax.Array:
        return self.solution(x[:, 0], x[:, 1])


WALLS, START, SPEED = Condition(0, (0, 1)), Condition(1, (0,)), Condition(1, (0,), order=1)
EQUATIONS = {
    "laplace": Equation(
        lambda x, y: jnp.sin(3 * jnp.pi * x) * jnp.exp(-3 * jnp.pi * y),
        lambda u, x: along(u, 0, 2)(x) + along(u, 1, 2)(x),
        {"walls": WALLS, "floor": START, "lid": Condition(1, (1,), order=1)},
    ),
    "wave": Equation(
        lambda x, t: jnp.sin(2 * jnp.pi * x) * jnp.cos(4 * jnp.pi * t),
        lambda u, x: along(u, 1, 2)(x) - 4 * along(u, 0, 2)(x),
        {"walls": WALLS, "start": START, "speed": SPEED},
    ),
    "fisher": Equation(
        lambda x, t: (1 + jnp.exp(20 * (x - 0.2 - 0.5 * t))) ** -2,
        lambda u, x: along(u, 1)(x) - along(u, 0, 2)(x) / 200 - 12 * u(x) * (1 - u(x)),
        {"left": Condition(0, (0,)), "right": Condition(0, (1,), order=1), "start": START},
    ),
    "beam": Equation(
        lambda x, t: jnp.sin(jnp.pi * x) * jnp.cos(jnp.pi**2 * t),
        lambda u, x: along(u, 1, 2)(x) + along(u, 0, 4)(x),
        {"walls": WALLS, "moments": Condition(0, (0, 1), order=2), "start": START, "speed": SPEED},
    ),
}


def mismatch(equation: Equation, condition: Condition, ctx: jt.Context) -> jax.Array:
    def error(x: jax.Array) -> jax.Array:
        return ctx.apply(x) - equation.exact(x)

    return along(error, condition.axis, condition.order)(ctx.batch["x"])


def points(condition: Condition) -> dict[str, np.ndarray]:
    edges = [
        np.insert(np.linspace(0, 1, 40)[:, None], condition.axis, value, axis=1)
        for value in condition.values
    ]
    return {"x": np.concatenate(edges)}


def build(equation: Equation, key: jax.Array, mu: Any = None) -> jt.Trainer:
    objective = jt.Objective(jt.squared(lambda ctx: equation.residual(ctx.apply, ctx.batch["x"])))
    for name, condition in equation.conditions.items():
        term = jt.squared(functools.partial(mismatch, equation, condition))
        objective = objective.add(name, term, jt.mu.balance() if mu is None else mu, on=name)
    model = jt.from_function(
        lambda params, x: pinn.net(params, 4 * x - 2), pinn.init(key, (2, 14, 14, 1))
    )
    return jt.Trainer(model, objective, jt.optimizers.levenberg_marquardt())


def median_errors(equation: Equation, seeds: int, over: dict[str, Any] | None) -> np.ndarray:
    """One for each point of ``over``."""
    inside = jt.Sampler(lambda key: {"x": jax.random.uniform(key, (600, 2))}, steps=300)
    sources = {name: points(condition) for name, condition in equation.conditions.items()}
    options = {"sources": sources, "key": jax.random.key(0), "epochs": 1, "progress": False}
    study = jt.sweep(functools.partial(build, equation), inside, over=over, seeds=seeds, **options)
    grid = jnp.stack(jnp.meshgrid(*[jnp.linspace(0, 1, 101)] * 2), -1).reshape(-1, 2)
    exact = equation.exact(grid)
    errors = [np.linalg.norm(member.result.model(grid) - exact) for member in study.members]
    return np.median(np.reshape(errors, (-1, seeds)), 1) / np.linalg.norm(exact)


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--equations", nargs="+", choices=EQUATIONS, default=list(EQUATIONS))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print(f"{'mu':8}", *(f"{mu:9.0e}" for mu in CONSTANTS), "balance()", "/ the best")
    for name in options.equations:
        constant = median_errors(EQUATIONS[name], options.seeds, {"mu": CONSTANTS})
        (balanced,) = median_errors(EQUATIONS[name], options.seeds, None)
        cells = (f"{error:9.1e}" for error in [*constant, balanced])
        print(f"{name:8}", *cells, f"{balanced / constant.min():10.1f}", flush=True)


if __name__ == "__main__":
    main()
