"""Hand-written physics-informed loops to measure against: Adam, and Levenberg-Marquardt.

    uv run scripts/examples/pinn.py helmholtz lm --steps 150
    uv run scripts/examples/pinn.py burgers adam --steps 20000

Prints the relative L2 error against CPU seconds, compilation included. Both run in float64.
"""

import argparse
import json
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

VISCOSITY = 0.01 / np.pi


def init(key, widths):
    keys = jax.random.split(key, len(widths))
    glorot = jax.nn.initializers.glorot_normal()
    return [(glorot(k, (a, b), float), jnp.zeros(b)) for k, a, b in zip(keys, widths, widths[1:])]


def net(params, x):
    for w, b in params[:-1]:
        x = jnp.tanh(x @ w + b)
    return (x @ params[-1][0] + params[-1][1])[..., 0]


def along(params, x, axis):
    """The network's value, slope and curvature along one axis, at one point."""
    direction = jnp.eye(2)[axis]
    first = lambda x: jax.jvp(lambda x: net(params, x), (x,), (direction,))
    (value, slope), (_, curvature) = jax.jvp(first, (x,), (direction,))
    return value, slope, curvature


class Helmholtz:
    """u_xx + u_yy + u = f on [-1, 1]^2, zero on the edge; u = sin(pi x) sin(4 pi y)."""

    widths, edge_mu = (2, 24, 24, 24, 1), 100.0

    @staticmethod
    def exact(x):
        return jnp.sin(jnp.pi * x[..., 0]) * jnp.sin(4 * jnp.pi * x[..., 1])

    def inside(self, params, x):
        (u, _, u_xx), (_, _, u_yy) = along(params, x, 0), along(params, x, 1)
        return u_xx + u_yy + u - (1 - 17 * jnp.pi**2) * self.exact(x)

    def edge(self, params, x):
        return net(params, x)

    def draw(self, key, inside, edge):
        a, b = jax.random.split(key)
        free, side = jax.random.uniform(b, (edge,), minval=-1), jnp.arange(edge) % 4
        wall = jnp.where(side % 2, 1.0, -1.0)
        on_edge = jnp.where((side < 2)[:, None], jnp.c_[free, wall], jnp.c_[wall, free])
        return jax.random.uniform(a, (inside, 2), minval=-1), on_edge

    def test(self):
        x = np.stack(np.meshgrid(*[np.linspace(-1, 1, 101)] * 2), -1).reshape(-1, 2)
        return x, self.exact(x)


class Burgers:
    """u_t + u u_x = (0.01 / pi) u_xx for x in [-1, 1], t in [0, 1]; u(x, 0) = -sin(pi x)."""

    widths, edge_mu = (2, 20, 20, 20, 1), 10.0

    def inside(self, params, x):
        u, u_x, u_xx = along(params, x, 0)
        return along(params, x, 1)[1] + u * u_x - VISCOSITY * u_xx

    def edge(self, params, x):
        return net(params, x) + jnp.sin(jnp.pi * x[0])

    def draw(self, key, inside, edge):
        a, b = jax.random.split(key)
        points, free = jax.random.uniform(a, (inside, 2)), jax.random.uniform(b, (edge,))
        reach = jnp.array([1.0, 1.0, 0.1, 0.02])[jnp.arange(inside) % 4]  # half lie near the shock
        side = jnp.arange(edge) % 4
        wall = jnp.c_[jnp.where(side % 2, 1.0, -1.0), free]
        on_edge = jnp.where((side < 2)[:, None], jnp.c_[2 * free - 1, jnp.zeros(edge)], wall)
        return jnp.c_[(2 * points[:, 0] - 1) * reach, points[:, 1]], on_edge

    def test(self):
        """The Cole-Hopf solution, by Gauss-Hermite quadrature."""
        grid = np.meshgrid(np.linspace(-1, 1, 256), np.linspace(0, 0.99, 100))
        x = np.stack(grid, -1).reshape(-1, 2)
        nodes, weights = np.polynomial.hermite.hermgauss(200)
        y = np.pi * (x[:, :1] - np.sqrt(4 * VISCOSITY * x[:, 1:]) * nodes)
        kernel = weights * np.exp(-np.cos(y) / (2 * np.pi * VISCOSITY))
        return x, -(np.sin(y) * kernel).sum(1) / kernel.sum(1)


def blocks(problem, points):
    """(residual at one point, its scale, the points): the loss is the sum of scaled squares."""
    inside, edge = points
    return [
        (problem.inside, len(inside) ** -0.5, inside),
        (problem.edge, (problem.edge_mu / len(edge)) ** 0.5, edge),
    ]


def residuals(problem, params, points):
    parts = blocks(problem, points)
    return jnp.concatenate([s * jax.vmap(f, (None, 0))(params, x) for f, s, x in parts])


def adam(problem, params, steps):
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, steps, 1e-3))

    def step(carry, points):
        params, state = carry
        grad = jax.grad(lambda p: (residuals(problem, p, points) ** 2).sum())(params)
        updates, state = optimizer.update(grad, state)
        return optax.apply_updates(params, updates), state

    return (params, optimizer.init(params)), step


def lm(problem, params, steps):
    """Solve in the space of residuals, with geodesic acceleration; keep only steps that help."""
    unravel = ravel_pytree(params)[1]

    def step(carry, points):
        params, damping = carry
        flat = ravel_pytree(params)[0]
        r = lambda flat: residuals(problem, unravel(flat), points)
        row = lambda f: lambda x: ravel_pytree(jax.grad(f)(params, x))[0]
        jacobian = jnp.concatenate([s * jax.vmap(row(f))(x) for f, s, x in blocks(problem, points)])
        kernel = jacobian @ jacobian.T
        factor = jax.scipy.linalg.cho_factor(kernel + damping * jnp.eye(len(kernel)), lower=True)
        solve = lambda v: -jax.scipy.linalg.cho_solve(factor, v) @ jacobian
        now = r(flat)
        velocity = solve(now)
        slope = lambda flat: jax.jvp(r, (flat,), (velocity,))[1]
        moved = flat + velocity + solve(jax.jvp(slope, (flat,), (velocity,))[1]) / 2
        better = (r(moved) ** 2).sum() < (now**2).sum()
        damping = jnp.clip(jnp.where(better, damping / 2, damping * 3), 1e-14, 1e8)
        return unravel(jnp.where(better, moved, flat)), damping

    return (params, jnp.asarray(1.0)), step


def main():
    jax.config.update("jax_enable_x64", True)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=["helmholtz", "burgers"])
    parser.add_argument("method", choices=["adam", "lm"])
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--points", type=int, default=1200, help="inside; a fifth more on the edge")
    parser.add_argument("--redraw", type=int, default=1, help="steps between fresh points")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    problem = {"helmholtz": Helmholtz, "burgers": Burgers}[args.problem]()
    x, exact = problem.test()
    start, (first, key) = time.process_time(), jax.random.split(jax.random.key(args.seed))
    method = {"adam": adam, "lm": lm}[args.method]
    carry, step = method(problem, init(first, problem.widths), args.steps)
    draw = lambda i: problem.draw(jax.random.fold_in(key, i), args.points, args.points // 5)
    advance = jax.jit(lambda carry, i: step(carry, draw(i // args.redraw)))
    for i in range(1, args.steps + 1):
        carry = advance(carry, i)
        if i % max(args.steps // 10, 1) == 0:
            error = float(jnp.linalg.norm(net(carry[0], x) - exact) / np.linalg.norm(exact))
            seconds = round(time.process_time() - start, 1)
            print(
                json.dumps({"step": i, "cpu_seconds": seconds, "error": float(f"{error:.3g}")}),
                flush=True,
            )


if __name__ == "__main__":
    main()
