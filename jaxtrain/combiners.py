"""Ways to join the terms' gradients, for ``jt.Trainer(combine=)``, in place of adding them up.

A combiner is a function ``combine(gradients, key) -> gradient``. It is given a dict from each
term's name to that term's mu-weighted gradient, which is a pytree like the parameters.
"""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from jaxtrain.core.factories import factory
from jaxtrain.core.pytrees import PyTree, widen
from jaxtrain.core.step.combine import Combine, Combiner

__all__ = ["config", "pcgrad", "upgrad"]

# (cosines [m, m], norms [m], key) -> how much of each unit gradient the direction has, [m]
_Rule = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


@factory
def upgrad() -> Combine:
    """UPGrad (Quinton and Rey 2024, arXiv:2406.16232): no term gets worse, to first order.

    It projects each gradient onto the cone of directions that conflict with no term, and adds the
    projections. Where nothing conflicts, that is the plain sum.

    >>> combined = trainer.replace(combine=jt.combiners.upgrad())
    """

    def rule(cosines: jax.Array, norms: jax.Array, key: jax.Array) -> jax.Array:
        pushes = jax.vmap(_nonnegative_minimum, (None, 0))(cosines, -cosines)
        return norms + norms @ pushes

    return functools.partial(_combined, rule)


@factory
def config() -> Combine:
    """ConFIG (Liu, Chu and Thuerey 2025, arXiv:2408.11104): the same angle to every gradient.

    The direction's length is the sum of the gradients' projections on it. A positive mu changes
    only that length, so the terms need no weights, and a weight cannot favour one of them.

    >>> combined = trainer.replace(combine=jt.combiners.config())
    """

    def rule(cosines: jax.Array, norms: jax.Array, key: jax.Array) -> jax.Array:
        noise = _noise(cosines)
        sizes, axes = jnp.linalg.eigh(cosines)
        shares = axes @ jnp.where(sizes > noise, axes.sum(0) / sizes, 0)
        along = cosines @ shares
        square = shares @ along
        return jnp.where(square > noise, shares * (norms @ along) / square, 0)

    return Combiner(functools.partial(_combined, rule), ignores_mu=True)


@factory
def pcgrad() -> Combine:
    """PCGrad (Yu et al. 2020, arXiv:2001.06782): remove the conflicts one pair at a time.

    Each gradient meets the others in a random order, and loses its component along any that it
    opposes. With two terms this equals ``upgrad``. With more, some conflict can remain.

    >>> combined = trainer.replace(combine=jt.combiners.pcgrad())
    """

    def rule(cosines: jax.Array, norms: jax.Array, key: jax.Array) -> jax.Array:
        count = len(norms)

        def projected(own: jax.Array, order: jax.Array) -> jax.Array:
            def meet(shares: jax.Array, other: jax.Array) -> tuple[jax.Array, None]:
                conflict = jnp.where(other == own, 0, jnp.minimum(cosines[other] @ shares, 0))
                return shares.at[other].add(-conflict), None

            start = jax.nn.one_hot(own, count, dtype=norms.dtype)
            return jax.lax.scan(meet, start, order, unroll=4)[0]

        orders = jnp.argsort(jax.random.uniform(key, (count, count), jnp.float32))
        return norms @ jax.vmap(projected)(jnp.arange(count), orders)

    return functools.partial(_combined, rule)


def _combined(rule: _Rule, gradients: Mapping[str, PyTree], key: jax.Array) -> PyTree:
    """Rules see unit gradients, so that a small term is not lost in the rounding of a large one."""
    trees = widen(list(gradients.values()))
    with jax.default_matmul_precision("highest"):
        products = sum(jax.tree.leaves(jax.tree.map(_products, *trees)))
        norms = jnp.sqrt(jnp.diag(products))
        inverse = jnp.where(norms > 0, 1 / norms, 0)
        weights = rule(products * inverse[:, None] * inverse[None], norms, key) * inverse

    def joined(*arrays: jax.Array) -> jax.Array:
        return functools.reduce(jnp.add, map(jnp.multiply, weights, arrays))

    return jax.tree.map(joined, *trees)


def _products(*arrays: jax.Array) -> jax.Array:
    """The inner product of each pair, [m, m]."""
    stacked, axes = jnp.stack(arrays), range(1, arrays[0].ndim + 1)
    return jnp.tensordot(stacked.conj(), stacked, (tuple(axes), tuple(axes))).real


def _noise(cosines: jax.Array) -> float:
    """What rounding can add to an eigenvalue of the cosines."""
    return 4 * len(cosines) * float(jnp.finfo(cosines.dtype).eps)


def _nonnegative_minimum(matrix: jax.Array, pull: jax.Array) -> jax.Array:
    """The v >= 0 that minimises v'Av/2 - b'v, by Lawson and Hanson's active-set method.

    A round solves for the free entries. If one would turn negative, it goes only as far as that
    entry's 0 and fixes it there. Otherwise it frees the entry that would help most.
    """
    count, noise = len(pull), _noise(matrix)
    identity = jnp.eye(count, dtype=matrix.dtype)
    matrix = matrix + noise * identity

    def with_next(v: jax.Array, free: jax.Array) -> tuple[jax.Array, jax.Array]:
        gain = jnp.where(free, 0, pull - matrix @ v)
        helps = gain.max() > noise
        return free | (helps & (jnp.arange(count) == gain.argmax())), helps

    def go_on(carry: PyTree) -> PyTree:
        v, free, _, rounds = carry
        system = jnp.where(free[:, None] & free[None], matrix, identity)
        goal = jnp.linalg.solve(system, jnp.where(free, pull, 0))
        reach = jnp.where(goal < 0, v / (v - goal), 1)
        blocked = (goal < 0).any()
        v = v + reach.min() * (goal - v)
        more, helps = with_next(v, free)
        free = jnp.where(blocked, free & (jnp.arange(count) != reach.argmin()), more)
        return jnp.where(free, v, 0), free, blocked | helps, rounds + 1

    zeros = jnp.zeros_like(pull)
    start = zeros, *with_next(zeros, jnp.zeros(count, bool)), jnp.int32(0)
    return jax.lax.while_loop(lambda carry: carry[2] & (carry[3] < 8 * count), go_on, start)[0]
