"""Group penalties written by hand into a scanned epoch, as peers for the benchmark.

They see the same shuffled batches as `fit`, so they find a row's group with a one-hot mask.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

GROUPS = 3
Array = jax.Array


def groups_of(x: np.ndarray) -> np.ndarray:
    return np.arange(len(x), dtype=np.int32) % GROUPS


def irm(mask: Array, hidden: Array, logits: Array, y: Array, losses: Array) -> Array:
    slope = ((jax.nn.softmax(logits) - jax.nn.one_hot(y, logits.shape[1])) * logits).sum(1)
    return ((mask @ slope / mask.sum(1)) ** 2).mean()


def vrex(mask: Array, hidden: Array, logits: Array, y: Array, losses: Array) -> Array:
    return (mask @ losses / mask.sum(1)).var()


def coral(mask: Array, hidden: Array, logits: Array, y: Array, losses: Array) -> Array:
    moments = []
    for member in mask:
        mean = member @ hidden / member.sum()
        centred = member[:, None] * (hidden - mean)
        moments.append((mean, centred.T @ centred / (member.sum() - 1)))
    pairs = list(itertools.combinations(moments, 2))
    return sum(((a - b) ** 2).mean() for pair in pairs for a, b in zip(*pair, strict=True)) / len(
        pairs
    )


PENALTIES = {"irm": irm, "vrex": vrex, "coral": coral}


def scan_with(
    penalty: Callable[..., Array], x: np.ndarray, y: np.ndarray, batch: int, layers: tuple[int, ...]
) -> Iterator[float]:
    shapes, draw = list(itertools.pairwise(layers)), jax.nn.initializers.lecun_normal()
    keys, optimizer = jax.random.split(jax.random.key(0), len(shapes)), optax.adam(1e-3)
    params = [(draw(k, s), jnp.zeros(s[1])) for k, s in zip(keys, shapes, strict=True)]

    def loss_fn(params: Any, hidden: Array, y: Array, group: Array) -> Array:
        for w, b in params[:-1]:
            hidden = jax.nn.relu(hidden @ w + b)
        logits = hidden @ params[-1][0] + params[-1][1]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, y)
        mask = jax.nn.one_hot(group, GROUPS).T
        return losses.mean() + 1e-3 * (logits**2).mean() + penalty(mask, hidden, logits, y, losses)

    def epoch(state: Any, data: tuple[Array, ...], order: Array) -> tuple[Any, Array]:
        def step(state: Any, rows: Array) -> tuple[Any, Array]:
            loss, grads = jax.value_and_grad(loss_fn)(state[0], *(array[rows] for array in data))
            updates, opt_state = optimizer.update(grads, state[1])
            return (optax.apply_updates(state[0], updates), opt_state), loss

        state, losses = jax.lax.scan(step, state, order)
        return state, losses.mean()

    state, data = (params, optimizer.init(params)), jax.device_put((x, y, groups_of(x)))
    run = jax.jit(epoch, donate_argnums=0)
    while True:
        state, loss = run(state, data, np.random.permutation(len(x)).reshape(-1, batch))
        yield float(loss)
