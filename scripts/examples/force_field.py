"""A force field for ethanol and methanol, with forces and energies as two terms.

    uv run scripts/examples/force_field.py FOLDER    # with train.xyz.gz and test.xyz.gz

The network passes messages between atoms twice. Each time, an atom sums its neighbours' features
along spherical harmonics, and keeps products of those sums that no rotation changes. With
--develop, a tenth of the training molecules stand in for the test set.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from molecules import ELEMENTS, Graphs, atomic_energies, read_molecules

import jaxtrain as jt

CHANNELS, HIDDEN, RADIAL, LAYERS = 32, 64, 16, 2
CUTOFF = 5.0  # Å


def init(key: jax.Array) -> dict[str, Any]:
    layer = {
        "radial": (RADIAL, CHANNELS),
        "filter": (CHANNELS, CHANNELS),
        "send": (CHANNELS, CHANNELS),
        "vectors": (CHANNELS, 2 * CHANNELS),
        "tensors": (CHANNELS, 2 * CHANNELS),
        "hidden": (5 * CHANNELS, HIDDEN),
        "update": (HIDDEN, CHANNELS),
    }
    shapes = {"layers": [layer] * LAYERS, "elements": (len(ELEMENTS), CHANNELS)}
    shapes |= {"hidden": (CHANNELS, HIDDEN), "energy": (HIDDEN,)}
    shapes, tree = jax.tree.flatten(shapes, lambda node: isinstance(node, tuple))
    keys = jax.random.split(key, len(shapes))
    draws = [jax.random.normal(k, s) / s[0] ** 0.5 for k, s in zip(keys, shapes, strict=True)]
    return tree.unflatten(draws)


def harmonics(x: jax.Array, y: jax.Array, z: jax.Array) -> list[jax.Array]:
    """The five products of a vector's components that transform as the harmonics of degree 2."""
    return [x * y, y * z, z * x, (x * x - y * y) / 2, (2 * z * z - x * x - y * y) / 12**0.5]


def energies(params: dict[str, Any], graph: dict[str, jax.Array]) -> jax.Array:
    """The energy of each molecule of the graph."""
    neighbours = graph["neighbours"]
    offsets = graph["positions"][neighbours] - graph["positions"][:, None]
    offsets = jnp.where(neighbours[..., None] < 0, CUTOFF, offsets)  # padding is out of reach
    distance = jnp.linalg.norm(offsets, axis=-1, keepdims=True)
    envelope = jnp.maximum(1 - (distance / CUTOFF) ** 2, 0) ** 2
    radial = jnp.exp(-((4 * (jnp.log(distance) - jnp.linspace(-0.4, 1.6, RADIAL))) ** 2))
    unit = jnp.unstack(offsets / distance, axis=-1)
    angular = envelope * jnp.stack([jnp.ones_like(unit[0]), *unit, *harmonics(*unit)], -1)
    angular *= jnp.array([0.5] + [1.0] * 3 + [2.0] * 5)

    features = params["elements"][graph["elements"]]
    for layer in params["layers"]:
        filters = jax.nn.silu(2 * radial @ layer["radial"]) @ layer["filter"]
        messages = filters * (1 + features @ layer["send"])[neighbours]
        sums = jnp.einsum("anh,anc->hac", angular, messages)
        u, v = jnp.split(sums[1:4] @ layer["vectors"], 2, -1)
        s, t = jnp.split(sums[4:] @ layer["tensors"], 2, -1)
        triple = (jnp.stack(harmonics(*u)) * s).sum(0)
        invariants = [features, sums[0], (u * v).sum(0), (s * t).sum(0), triple]
        hidden = jax.nn.silu(jnp.concatenate(invariants, -1) @ layer["hidden"])
        features += hidden @ layer["update"]
    return graph["members"] @ (jax.nn.silu(features @ params["hidden"]) @ params["energy"])


def predictions(ctx: jt.Context) -> dict[str, jax.Array]:
    """The energies, and from the same pass minus their gradient in the positions."""
    graph = ctx.batch["x"]
    energy, backward = jax.vjp(lambda at: ctx.apply(graph | {"positions": at}), graph["positions"])
    return {"energy": energy, "forces": backward(-jnp.ones_like(energy))[0]}


def mean_error(name: str, size: Callable[[jax.Array], jax.Array]) -> jt.Term:
    """The mean size of the errors in one kind of target, without the padding."""

    def errors(ctx: jt.Context) -> jax.Array:
        return size(ctx.features["predicted"][name] - ctx.batch["y"])

    return jt.head(jt.masked(errors, ignore=np.nan), target=lambda batch: batch["y"][name])


def optimizer(steps: int, rate: float) -> optax.GradientTransformation:
    schedule = optax.warmup_cosine_decay_schedule(0, rate, steps // 50, steps)
    return optax.contrib.muon(schedule, weight_decay=0.01)


def build(key: jax.Array, steps: int, rate: float, mu: float | jt.Controller) -> jt.Trainer:
    objective = (
        jt.Objective(mean_error("forces", jnp.square))
        .let("predicted", predictions)
        .add("energy", mean_error("energy", jnp.square), mu)
    )
    metrics = {f"{name}_mae": mean_error(name, jnp.abs) for name in ("forces", "energy")}
    model = jt.from_function(energies, init(key))
    return jt.Trainer(model, objective, optimizer(steps, rate), metrics=metrics)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--batch", type=int, default=10, help="molecules in a graph")
    parser.add_argument("--rate", type=float, default=5e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--develop", action="store_true")
    options = parser.parse_args()
    rng, key = np.random.default_rng(options.seed), jax.random.key(options.seed)
    train = read_molecules(options.folder / "train.xyz.gz")
    if options.develop:
        train, test = [each for n, each in enumerate(train) if n % 10], train[::10]
    else:
        test = read_molecules(options.folder / "test.xyz.gz")

    offsets = atomic_energies(train)
    graphs = Graphs(train, options.batch, offsets, rng)
    trainer = build(key, options.epochs * len(graphs), options.rate, mu=jt.mu.balance())
    result = jt.fit(trainer, graphs, key=key, epochs=options.epochs)
    print(f"{time.process_time() / 60:.1f} CPU minutes")
    for name in ("ethanol", "methanol"):
        own = Graphs([each for each in test if each.name == name], 50, offsets)
        scores = jt.evaluate(trainer, result.model, own)
        force, energy = 1000 * scores["forces_mae"], 1000 * scores["energy_mae"]
        print(f"{name}: mean absolute errors of {force:.1f} meV/Å and {energy:.1f} meV")


if __name__ == "__main__":
    main()
