"""Train a GAN on a ring of eight Gaussians, with a gradient penalty in every sixteenth step.

    uv run scripts/examples/gan.py

The script counts the modes that each seed finds, and then compares `fit` with a hand-written loop.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from networks import Layers, dense, layers_of

import jaxtrain as jt

ANGLES = np.arange(8) * np.pi / 4
CENTRES, SPREAD = 2 * np.stack([np.cos(ANGLES), np.sin(ANGLES)], 1, dtype=np.float32), 0.05
LATENT, WIDTH, BATCH, STEPS, LAZY = 8, 64, 128, 10_000, 16
ADAM = optax.adam(optax.cosine_decay_schedule(1e-3, STEPS), b1=0.5)
LAZY_ADAM = optax.adam(optax.cosine_decay_schedule(1e-3, STEPS // LAZY), b1=0.5)

Params = dict[str, Layers]
Batch = dict[str, jax.Array]


def draw(key: jax.Array, rows: int = BATCH) -> Batch:
    """The generator's inputs, and as many real points."""
    keys = jax.random.split(key, 3)
    real = jax.random.choice(keys[0], CENTRES, (rows,))
    real += SPREAD * jax.random.normal(keys[1], real.shape)
    return {"x": jax.random.normal(keys[2], (rows, LATENT)), "real": real}


def networks(key: jax.Array) -> Params:
    keys = jax.random.split(key)
    return {
        "generator": layers_of(keys[0], [LATENT, WIDTH, WIDTH, 2]),
        "critic": layers_of(keys[1], [2, WIDTH, WIDTH, 1]),
    }


def generate(params: Params, noise: jax.Array) -> jax.Array:
    return dense(params["generator"], noise)


def score(params: Params, points: jax.Array) -> jax.Array:
    """The critic's logit that each point is real."""
    return dense(params["critic"], points)[:, 0]


def generator_loss(params: Params, fake: jax.Array) -> jax.Array:
    return jax.nn.softplus(-score(params, fake))


def critic_loss(params: Params, fake: jax.Array, real: jax.Array) -> jax.Array:
    return jax.nn.softplus(score(params, fake)) + jax.nn.softplus(-score(params, real))


def penalty(params: Params, real: jax.Array) -> jax.Array:
    """The squared slope of the critic at the real points, known as R1."""
    return (jax.grad(lambda points: score(params, points).sum())(real) ** 2).sum(1)


def build(key: jax.Array) -> jt.Trainer:
    objective = (
        jt.Objective(lambda ctx: generator_loss(ctx.params, ctx.output))
        .add("critic", lambda ctx: critic_loss(ctx.params, ctx.output, ctx.batch["real"]))
        .add("penalty", lambda ctx: penalty(ctx.params, ctx.batch["real"]))
    )
    optimizer = jt.alternate(
        jt.Player(ADAM, ["critic"], lambda path, _: path.startswith("critic")),
        jt.Player(LAZY_ADAM, ["penalty"], lambda path, _: path.startswith("critic"), every=LAZY),
        jt.Player(ADAM, ["task"], lambda path, _: path.startswith("generator")),
    )
    return jt.Trainer(jt.from_function(generate, networks(key)), objective, optimizer)


def first_state(params: Params) -> Any:
    critic, generator = params["critic"], params["generator"]
    return params, ADAM.init(critic), LAZY_ADAM.init(critic), ADAM.init(generator)


def step_by_hand(state: Any, batch: Batch, penalises: bool) -> tuple[Any, jax.Array]:
    """The same step without jaxtrain. It also returns the critic's and the generator's loss."""

    def turn(params: Params, name: str, optimizer: Any, opt_state: Any, loss: Any) -> Any:
        value, grads = jax.value_and_grad(lambda own: loss(params | {name: own}).mean())(
            params[name]
        )
        updates, opt_state = optimizer.update(grads, opt_state)
        return params | {name: optax.apply_updates(params[name], updates)}, opt_state, value

    (params, critic, lazy, generator), noise, real = state, batch["x"], batch["real"]
    params, critic, first = turn(
        params, "critic", ADAM, critic, lambda p: critic_loss(p, generate(p, noise), real)
    )
    if penalises:
        params, lazy, _ = turn(params, "critic", LAZY_ADAM, lazy, lambda p: penalty(p, real))
    params, generator, second = turn(
        params, "generator", ADAM, generator, lambda p: generator_loss(p, generate(p, noise))
    )
    return (params, critic, lazy, generator), jnp.stack([first, second])


def gap_to_the_loop(key: jax.Array, steps: int) -> float:
    """The largest difference of a parameter, after both have taken the same batches."""
    data = draw(key, steps * BATCH)
    options = {"epochs": 1, "batch_size": BATCH, "shuffle": False, "progress": False}
    ours = jt.fit(build(key), data, key=key, **options).model.params
    state, step = first_state(networks(key)), jax.jit(step_by_hand, static_argnums=2)
    for number in range(steps):
        batch = {name: np.split(np.asarray(rows), steps)[number] for name, rows in data.items()}
        state, _ = step(state, batch, (number + 1) % LAZY == 0)
    return float(optax.tree.norm(optax.tree.sub(ours, state[0]), ord="inf"))


def shares(model: jt.Model) -> np.ndarray:
    """The share of 10,000 samples that lies within three standard deviations of each centre."""
    samples = np.asarray(model(draw(jax.random.key(0), 10_000)["x"]))
    return (np.linalg.norm(samples[:, None] - CENTRES, axis=2) < 3 * SPREAD).mean(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    for seed in parser.parse_args().seeds:
        first, second = jax.random.split(jax.random.key(seed))
        data = jt.Sampler(draw, steps=STEPS // 10)
        found = shares(jt.fit(build(first), data, key=second, epochs=10, progress=False).model)
        print(
            f"seed {seed}: {(found > 0.02).sum()} modes, each with {found.min():.3f} to "
            f"{found.max():.3f} of the samples, and {found.sum():.3f} in all",
            flush=True,
        )
    print(f"Largest gap to the loop after 64 steps: {gap_to_the_loop(jax.random.key(0), 64):.1e}")


if __name__ == "__main__":
    main()
