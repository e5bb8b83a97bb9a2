"""Workloads that are limited by memory, and an expert's loop for each. A loop yields each epoch.

The loops for `wide` and `lora` donate their state, validate, keep a copy of the best parameters,
and save. `wide` has 50 million parameters, and `wide_tenth` 5 million.
"""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import optax

WIDTHS = {"wide": 4800, "wide_tenth": 1400}
BATCH = {"tokens": 32, "lora": 4, **dict.fromkeys(WIDTHS, 128)}
STEPS = {"tokens": 4, "lora": 3, "wide": 4, "wide_tenth": 16}  # in an epoch
VOCABULARY, TOKENS, SAVE_EPOCHS, KL_MU = 8000, 64, 4, 0.1

Rows = dict[str, np.ndarray]


def data_of(name: str) -> list[Rows]:
    """The training rows, and one batch to validate on."""
    rng, batch = np.random.default_rng(0), BATCH[name]
    rows = batch * (STEPS[name] + 1)
    if name == "lora":
        return gpt2.paragraphs(gpt2.folder_of(gpt2.DEFAULT), TOKENS, rows - batch, batch)
    if name == "tokens":
        x = rng.integers(VOCABULARY, size=(rows, TOKENS), dtype=np.int32)
        y = np.where(np.arange(TOKENS) < rng.integers(16, TOKENS, size=(rows, 1)), x[:, ::-1], -100)
    else:
        x = rng.normal(size=(rows, 784)).astype(np.float32)
        y = x[:, :10].argmax(1).astype(np.int32)
    return [{"x": x[batch:], "y": y[batch:]}, {"x": x[:batch], "y": y[:batch]}]


def network_of(name: str) -> tuple[Callable[..., jax.Array], Any]:
    sizes = [VOCABULARY, 64, VOCABULARY] if name == "tokens" else [784, *[WIDTHS[name]] * 3, 10]
    rng = np.random.default_rng(0)
    params = [
        jnp.asarray(rng.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5))
        for shape in itertools.pairwise(sizes)
    ]

    def apply(params: Any, x: jax.Array) -> jax.Array:
        x = params[0][x] if name == "tokens" else x @ params[0]
        for weights in params[1:]:
            x = jnp.tanh(x) @ weights
        return x

    return apply, params


def kept_mean(values: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.where(y >= 0, values, 0).sum() / (y >= 0).sum()


def cross_entropy(logits: jax.Array, y: jax.Array) -> jax.Array:
    return kept_mean(optax.softmax_cross_entropy_with_integer_labels(logits, y.clip(0)), y)


def stepping(loss_fn: Callable[..., jax.Array], params: Any) -> tuple[Any, Callable[..., Any]]:
    optimizer = optax.adamw(1e-4)

    def step(state: Any, *arguments: Any) -> tuple[Any, jax.Array]:
        loss, grads = jax.value_and_grad(loss_fn)(state[0], *arguments)
        updates, opt_state = optimizer.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), opt_state), loss

    return (params, optimizer.init(params)), step


def hand_scan(name: str) -> Iterator[float]:
    (apply, params), data = network_of(name), jax.device_put(data_of(name)[0])
    state, step = stepping(lambda p, x, y: cross_entropy(apply(p, x), y), params)

    def epoch(state: Any, data: Rows, order: jax.Array) -> tuple[Any, jax.Array]:
        return jax.lax.scan(lambda s, rows: step(s, data["x"][rows], data["y"][rows]), state, order)

    run = jax.jit(epoch, donate_argnums=0)
    while True:
        state, losses = run(
            state, data, np.random.permutation(len(data["x"])).reshape(STEPS[name], -1)
        )
        yield float(np.mean(jax.device_get(losses)))


def _problem(name: str) -> tuple[Callable[..., jax.Array], Any, Any]:
    """The loss, the parameters and the frozen base."""
    if name != "lora":
        apply, params = network_of(name)
        return lambda params, _, x, y: cross_entropy(apply(params, x), y), params, None
    base, config = gpt2.load(gpt2.folder_of(gpt2.DEFAULT))

    def loss_fn(lora: Any, base: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        ours, theirs = (
            gpt2.logits({"base": base, "lora": each}, x, config["n_head"])
            for each in (lora, optax.tree.zeros_like(lora))
        )
        log_p, log_q = jax.nn.log_softmax(theirs), jax.nn.log_softmax(ours)
        divergence = (jnp.exp(log_p) * (log_p - log_q)).sum(-1)
        return cross_entropy(ours, y) + KL_MU * kept_mean(divergence, y)

    return loss_fn, gpt2.adapters(jax.random.key(0), config), base


def hand_loop(name: str) -> Iterator[float]:
    (loss_fn, params, base), (train, valid) = _problem(name), data_of(name)
    state, step = stepping(loss_fn, params)
    step, validate, least = jax.jit(step, donate_argnums=0), jax.jit(loss_fn), np.inf
    with tempfile.TemporaryDirectory() as folder:
        for epoch in itertools.count(1):
            losses = []
            for rows in np.random.permutation(len(train["x"])).reshape(STEPS[name], -1):
                state, loss = step(state, base, train["x"][rows], train["y"][rows])
                losses.append(loss)
            if (value := float(validate(state[0], base, valid["x"], valid["y"]))) < least:
                least, best = value, None
                best = jax.block_until_ready(jax.tree.map(jnp.copy, state[0]))
            yield float(np.mean(jax.device_get(losses)))
            if epoch % SAVE_EPOCHS == 0:
                np.savez(Path(folder, "state"), *jax.tree.leaves((state, best)))
