"""Physics-informed networks for the Helmholtz and Burgers equations: error against time.

    uv run scripts/examples/equations.py helmholtz
    uv run scripts/examples/equations.py burgers --methods lm --seconds 240 --out runs/longer

The equations, their points and their true solutions are those of pinn.py. Everything runs in
float64. Time is CPU seconds over all cores, with compilation and without measuring the error. The
true solution is used only to report that error. Curves are kept in --out, and a run that is already
there is not repeated.
"""

import argparse
import functools
import json
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pinn

import jaxtrain as jt

PROBLEMS: dict[str, Any] = {"helmholtz": pinn.Helmholtz(), "burgers": pinn.Burgers()}
LABELS = {
    "lm": "Levenberg-Marquardt",
    "hand": "Hand-written Levenberg-Marquardt",
    "balance": "Adam with balance()",
    "config": "Adam with ConFIG",
}


def derivatives(ctx: jt.Context, axis: int) -> tuple[jax.Array, jax.Array]:
    """The output's first and second derivative along one axis."""
    x = ctx.batch["x"]
    along = (jnp.zeros_like(x).at[:, axis].set(1),)
    return jax.jvp(lambda x: jax.jvp(ctx.apply, (x,), along)[1], (x,), along)


def helmholtz(ctx: jt.Context) -> jax.Array:
    forcing = (1 - 17 * jnp.pi**2) * pinn.Helmholtz.exact(ctx.batch["x"])
    return derivatives(ctx, 0)[1] + derivatives(ctx, 1)[1] + ctx.output - forcing


def burgers(ctx: jt.Context) -> jax.Array:
    (u_x, u_xx), u_t = derivatives(ctx, 0), derivatives(ctx, 1)[0]
    return u_t + ctx.output * u_x - pinn.VISCOSITY * u_xx


def objective(name: str, mu: float | jt.Controller) -> jt.Objective:
    """On all of Burgers' edges, u is -sin(pi x)."""
    inside, height = {"helmholtz": (helmholtz, 0), "burgers": (burgers, 1)}[name]
    edge = jt.squared(lambda ctx: ctx.output + height * jnp.sin(jnp.pi * ctx.batch["x"][:, 0]))
    return jt.Objective(jt.squared(inside)).add("edge", edge, mu, on="edge")


class Settings(NamedTuple):
    width: int  # of the three hidden layers
    stretch: float  # the factor on the first layer's weights, without which it is nearly linear
    points: int  # inside, in a step; a fifth as many lie on the boundary
    every: int = 1  # steps for which the points are kept
    nodes: int = 0  # along each axis of a fixed grid, in place of Helmholtz's random points
    rate: float = 0.0  # Adam's largest learning rate
    steps: int = 1  # over which that falls to 0, and which about fill 60 seconds


SETTINGS = {  # chosen on seeds 100 and 101
    ("helmholtz", "lm"): Settings(18, 5, 2000),
    ("helmholtz", "balance"): Settings(32, 10, 128, rate=1e-2, steps=85_000),
    ("helmholtz", "config"): Settings(32, 10, 128, rate=1e-2, steps=85_000),
    ("burgers", "lm"): Settings(16, 5, 2000),
    ("burgers", "balance"): Settings(16, 5, 512, rate=1e-2, steps=70_000),
    ("burgers", "config"): Settings(32, 5, 128, rate=3e-3, steps=110_000),
}


def build(name: str, method: str, key: jax.Array, settings: Settings) -> jt.Trainer:
    (w, b), *rest = pinn.init(key, (2, *[settings.width] * 3, 1))
    first = settings.stretch * w, jax.random.normal(jax.random.fold_in(key, 1), b.shape)
    model = jt.from_function(pinn.net, [first, *rest])
    if method == "lm":
        solver = jt.optimizers.levenberg_marquardt()
        return jt.Trainer(model, objective(name, jt.mu.balance()), solver)
    adam = optax.adam(optax.warmup_cosine_decay_schedule(0, settings.rate, 500, settings.steps))
    if method == "config":
        return jt.Trainer(model, objective(name, 1.0), adam, combine=jt.combiners.config())
    return jt.Trainer(model, objective(name, jt.mu.balance()), adam)


def samplers(
    name: str, points: int, steps: int, every: int = 1, evenly: bool = False
) -> dict[str, Any]:
    """The arguments of ``fit``. Half of Burgers' points lie near the shock, unless ``evenly``."""
    draw = functools.partial(PROBLEMS[name].draw, inside=points, edge=points // 5)
    lowest = jnp.array([-1.0, 0.0 if name == "burgers" else -1.0])

    def interior(key: jax.Array) -> dict[str, jax.Array]:
        return {
            "x": jax.random.uniform(key, (points, 2), minval=lowest) if evenly else draw(key)[0]
        }

    inside = jt.Sampler(interior, steps=steps, every=every)
    edge = jt.Sampler(lambda key: {"x": draw(key)[1]}, every=every)
    return {"train": inside, "sources": {"edge": edge}}


def gauss_grid(nodes: int, steps: int) -> dict[str, Any]:
    """The arguments of ``fit`` for Gauss-Legendre quadrature on the square and on its edge."""
    x, w = np.polynomial.legendre.leggauss(nodes)
    inside = {"x": np.stack(np.meshgrid(x, x), -1).reshape(-1, 2), "weight": np.outer(w, w).ravel()}
    sides = np.concatenate([np.c_[x, np.full(nodes, wall)] for wall in (-1, 1)])
    edge = {"x": np.concatenate([sides, sides[:, ::-1]]), "weight": np.tile(w, 4)}
    return {"train": jt.Sampler(lambda key: inside, steps=steps), "sources": {"edge": edge}}


class Curve:
    """Pairs of CPU seconds and the relative L2 error."""

    def __init__(self, name: str) -> None:
        self.points: list[tuple[float, float]] = []
        self._x, self._exact = PROBLEMS[name].test()
        self._start, self._net = time.process_time(), jax.jit(pinn.net)

    def add(self, params: Any) -> float:
        jax.block_until_ready(params)
        before = time.process_time()
        error = np.linalg.norm(self._net(params, self._x) - self._exact) / np.linalg.norm(
            self._exact
        )
        self.points.append((before - self._start, float(error)))
        self._start += time.process_time() - before
        return self.points[-1][0]


def by_fit(name: str, method: str, seed: int, options: argparse.Namespace) -> Curve:
    key, curve, is_lm = jax.random.key(seed), Curve(name), method == "lm"

    def watch(event: jt.Event) -> jt.Stop | None:
        late = curve.add(event.model.params) > options.seconds
        if options.verbose:
            print(curve.points[-1], {k: f"{v:.2g}" for k, v in event.logs.items()}, flush=True)
        return jt.Stop("The time is up.") if late else None

    changed = {field: value for field in Settings._fields if (value := getattr(options, field))}
    settings = SETTINGS[name, method]._replace(**changed)
    trainer = build(name, method, key, settings)
    epoch = 20 if is_lm else 1000
    data = (
        gauss_grid(settings.nodes, epoch)
        if settings.nodes
        else samplers(name, settings.points, epoch, settings.every, evenly=not is_lm)
    )
    callbacks, steps = [jt.Callback(on_epoch_end=watch)], None if is_lm else settings.steps
    jt.fit(
        trainer, **data, key=key, epochs=10**6, max_steps=steps, callbacks=callbacks, progress=False
    )
    return curve


def by_hand(name: str, seed: int, seconds: float) -> Curve:
    """The loop of pinn.py with its own settings, which include a weight for the edge."""
    problem = PROBLEMS[name]
    curve = Curve(name)
    (first, key) = jax.random.split(jax.random.key(seed))
    carry, step = pinn.lm(problem, pinn.init(first, problem.widths), 0)
    advance = jax.jit(
        lambda carry, n: step(carry, problem.draw(jax.random.fold_in(key, n), 1200, 240))
    )
    for number in range(1, 10**6):
        carry = advance(carry, number)
        if number % 10 == 0 and curve.add(carry[0]) > seconds:
            break
    return curve


def error_at(curve: list[list[float]], seconds: float) -> float:
    """The last error measured by then, never the best one."""
    return next((error for at, error in reversed(curve) if at <= seconds), np.nan)


def plot(name: str, curves: dict[str, list[Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6.4, 4), layout="constrained")
    axes = figure.subplots()
    for method, runs in curves.items():
        times = np.linspace(max(run[0][0] for run in runs), min(run[-1][0] for run in runs), 80)
        errors = np.array([[error_at(run, at) for at in times] for run in runs])
        (line,) = axes.semilogy(times, np.median(errors, 0), label=LABELS[method])
        axes.fill_between(
            times, errors.min(0), errors.max(0), color=line.get_color(), alpha=0.15, lw=0
        )
    axes.set(xlabel="CPU seconds, with compilation", ylabel="Relative L2 error", xlim=(0, None))
    axes.set_title(f"{name.title()}: median and range over {len(runs)} seeds")
    axes.grid(alpha=0.3)
    figure.legend(fontsize="small", loc="outside lower center", ncols=2)
    figure.savefig(path, dpi=110)


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=PROBLEMS)
    parser.add_argument("--methods", nargs="+", choices=LABELS, default=list(LABELS))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--seconds", type=float, default=60)
    for field, kind in Settings.__annotations__.items():
        parser.add_argument(f"--{field}", type=kind, help="in place of the chosen setting")
    parser.add_argument("--verbose", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("runs/equations"))
    options = parser.parse_args()
    name, curves = options.problem, {}
    if options.nodes and name != "helmholtz":
        parser.error("--nodes is for the Helmholtz equation.")
    options.out.mkdir(parents=True, exist_ok=True)
    for method in options.methods:
        for seed in options.seeds:
            path = options.out / f"{name}-{method}-{seed}.json"
            if not path.exists():
                jax.clear_caches()
                curve = (
                    by_hand(name, seed, options.seconds)
                    if method == "hand"
                    else by_fit(name, method, seed, options)
                )
                path.write_text(json.dumps(curve.points))
            curves.setdefault(method, []).append(json.loads(path.read_text()))
        errors = [error_at(run, options.seconds) for run in curves[method]]
        each = " ".join(f"{error:.1e}" for error in errors)
        print(f"{LABELS[method]:34} median {np.median(errors):.1e}   by seed {each}", flush=True)
    plot(name, curves, options.out / f"{name}.png")


if __name__ == "__main__":
    main()
