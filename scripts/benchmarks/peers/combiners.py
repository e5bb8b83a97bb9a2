"""An MLP with three heads under a gradient combiner, written by hand."""

import itertools

import jax
import jax.numpy as jnp
import optax


def losses(layers, x, y):
    for w, b in layers[:-1]:
        x = jax.nn.relu(x @ w + b)
    logits = (x @ layers[-1][0] + layers[-1][1]).reshape(len(x), 3, 10)
    return optax.losses.softmax_cross_entropy_with_integer_labels(logits, y).mean(0)


def upgrad(cosines, norms, key):
    """Try all eight sets of active constraints."""
    masks = jnp.array(list(itertools.product([0.0, 1.0], repeat=3)))
    matrix = cosines + 1e-6 * jnp.eye(3)

    def solve(mask, pull):
        v = jnp.linalg.solve(matrix * jnp.outer(mask, mask) + jnp.diag(1 - mask), mask * pull)
        return v, jnp.where(mask > 0, -v, pull - matrix @ v).max()

    found, violations = jax.vmap(jax.vmap(solve, (0, None)), (None, 0))(masks, -cosines)
    return 1 + norms @ found[jnp.arange(3), violations.argmin(1)] / norms


def config(cosines, norms, key):
    a = jnp.linalg.pinv(cosines, hermitian=True).sum(1)
    return a / norms * (norms @ cosines @ a) / (a @ cosines @ a)


def pcgrad(cosines, norms, key):
    weights, swap = jnp.zeros(3), jax.random.bernoulli(key, shape=(3,))
    for i in range(3):
        p, others = jnp.eye(3)[i], jnp.array([j for j in range(3) if j != i])
        for j in jnp.where(swap[i], others[::-1], others):
            p = p.at[j].add(-jnp.minimum(0, cosines[j] @ p))
        weights += norms[i] * p
    return weights / norms


def step(rule, optimizer):
    def take(carry, x, y):
        layers, state, key = carry
        key, own = jax.random.split(key)
        rows = jax.jacrev(losses)(layers, x, y)
        gram = sum(a.reshape(3, -1) @ a.reshape(3, -1).T for a in jax.tree.leaves(rows))
        norms = jnp.sqrt(jnp.diag(gram))
        w = rule(gram / jnp.outer(norms, norms), norms, own)
        grads = jax.tree.map(lambda a: w[0] * a[0] + w[1] * a[1] + w[2] * a[2], rows)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(layers, updates), state, key

    return take
