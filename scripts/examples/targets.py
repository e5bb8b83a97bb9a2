"""What `jt.mu.target` finds: on a problem with a known multiplier, and beside a grid of weights.

uv run scripts/examples/targets.py
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax
from images import FASHION, read_images
from networks import mlp

import jaxtrain as jt

KEY = jax.random.key(0)


def quadratic(optimizer: str, scale: float, limit: float, floor: float = 0.0) -> str:
    """The least |p - (3, 4)|^2 with floor + |p|^2 <= limit. At a limit of 1 the multiplier is 4."""
    objective = jt.Objective(lambda ctx: ((ctx.params - np.array([3, 4])) ** 2).sum())
    objective = objective.add(
        "size", lambda ctx: scale * (floor + (ctx.params**2).sum()), jt.mu.target(scale * limit)
    )
    model = jt.from_function(lambda p, x: x, np.array([-4.0, 5.0]))
    name, rate = optimizer.split()
    trainer = jt.Trainer(model, objective, getattr(optax, name)(float(rate)))
    steps = {"x": np.zeros(1000)}
    result = jt.fit(trainer, steps, key=KEY, epochs=30, batch_size=1, progress=False)
    mu, report = result.state.mu["size"] * scale, result.targets["size"]
    return (
        f"{optimizer:12}{scale:8g}{limit:8g}{mu:12.4g}{report.value / scale:10.4f}   {report.met}"
    )


def fashion(folder: Path, limit: float) -> None:
    """Limit the mean squared logit. Values are of the final model, on the training images."""
    x, y = read_images(folder, "train")
    data = x.reshape(len(x), -1).astype(np.float32) / 255, y
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-3, 10 * 469))

    def build(key: jax.Array, mu: float | None = None) -> jt.Trainer:
        weight = jt.mu.target(limit) if mu is None else mu
        objective = jt.Objective(jt.losses.cross_entropy())
        objective = objective.add("logits", jt.penalties.spectral_decoupling(), weight)
        return jt.Trainer(mlp(key, [784, 128, 10]), objective, optimizer)

    def rows(label: str, over: dict[str, np.ndarray]) -> list[tuple[float, float, float]]:
        found, options = [], {"epochs": 10, "batch_size": 128, "progress": False}
        for member in jt.sweep(build, data, over=over, key=KEY, **options).members:
            values = jt.evaluate(member.trainer, member.result.model, data, batch_size=1000)
            found.append((member.values["mu/logits"], values["task"], values["logits"]))
            print(f"{label:8}" + "".join(f"{value:10.4f}" for value in found[-1]))
        return found

    print(f"\nFashion-MNIST, limit {limit}\n{'':8}{'mu':>10}{'task':>10}{'term':>10}")
    grid = rows("grid", {"mu": np.geomspace(1e-3, 1, 9)})
    best = min((task for _, task, term in grid if term <= limit), default=np.nan)
    ratio = rows("target", {})[0][1] / best
    print(f"target's task loss / that of the best feasible grid run: {ratio:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=FASHION, help="a folder of MNIST-format files")
    parser.add_argument("--limit", type=float, default=4.0)
    arguments = parser.parse_args()
    print(f"{'optimizer':12}{'scale':>8}{'limit':>8}{'mu * scale':>12}{'term':>10}   met")
    for optimizer in ("sgd 0.05", "adam 0.001"):
        for scale in (1e-3, 1.0, 1e3):
            print(quadratic(optimizer, scale, limit=1))
        print(quadratic(optimizer, 1.0, limit=100), "(slack)")
        print(quadratic(optimizer, 1.0, limit=1, floor=2), "(impossible)", flush=True)
    fashion(arguments.data, arguments.limit)


if __name__ == "__main__":
    main()
