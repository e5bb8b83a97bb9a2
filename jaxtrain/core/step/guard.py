"""The guard stage: decide whether an update counts.

A guard is given the update as a function. It returns the state to go on with, whether the step was
finite, and whether it was applied.
"""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxtrain.core.jaxprs import BY_DEVICE, digest_scope, slow_in_loops
from jaxtrain.core.pytrees import PyTree, all_finite, is_large, select, stayed_finite, widen
from jaxtrain.core.state import TrainState
from jaxtrain.core.step.reduce import Measurement

Guarded: TypeAlias = tuple[TrainState, jax.Array, jax.Array]
UpdateFn: TypeAlias = Callable[[], TrainState]


def skip_bad_step(
    old: TrainState,
    update: UpdateFn,
    grads: PyTree,
    measured: Measurement,
    *,
    allowed: ArrayLike = True,
) -> Guarded:
    """Keep the old state if the step was not finite, or a term vetoed it.

    On a CPU the update runs in a ``cond``, and so in place. Choosing between old and new arrays
    would make it hold both. An accelerator does that within each array's update.
    """
    on_cpu = jax.default_backend() == "cpu"
    with digest_scope(BY_DEVICE):
        if jax.sharding.get_abstract_mesh().size > 1:
            # Sums can join the step's all-reduce, and the barrier keeps them from splitting it.
            grads = jax.tree.map(jnp.sum, widen(jax.lax.optimization_barrier(grads)))
        elif on_cpu:
            grads = jax.tree.map(_condensed, grads)
        finite = all_finite(grads)
    finite = _forward_was_finite(old, measured) & finite  # the other order can take more memory
    applied = finite & (measured.totals.vetoes == 0) & allowed
    if on_cpu and not slow_in_loops(jax.make_jaxpr(update)().jaxpr):
        return jax.lax.cond(applied, update, lambda: old), finite, applied
    return select(applied, update(), old), finite, applied


def mark_bad_step(
    old: TrainState, update: UpdateFn, grads: PyTree, measured: Measurement
) -> Guarded:
    """Always update, for a caller that ends the run at a bad step and still has the old state.

    A non-finite gradient shows only as a NaN parameter. That costs no pass over the gradient, and
    the caller looks at the parameters once for a whole chunk of steps.
    """
    new, finite = update(), _forward_was_finite(old, measured)
    return new.replace(params=with_nan_for_bad_gradients(new.params, grads)), finite, finite


def with_nan_for_bad_gradients(params: PyTree, grads: PyTree) -> PyTree:
    """Return the parameters with NaN wherever their gradient is not finite."""
    return jax.tree.map(
        lambda p, g: p if p is g else jnp.where(jnp.isfinite(g), p, jnp.nan), params, grads
    )


def _condensed(array: jax.Array) -> jax.Array:
    """Return a smaller array that is finite exactly if this one is.

    A CPU multiplies a matrix by a vector several times as fast as it tests each entry. The vector
    is so small that no sum of finite entries can overflow.
    """
    if array.ndim < 2 or not is_large(array):
        return array
    matrix = array.reshape(-1, array.shape[-1])
    return matrix @ jnp.full(matrix.shape[1], 2.0**-64, matrix.dtype)


def _forward_was_finite(old: TrainState, measured: Measurement) -> jax.Array:
    return jnp.isfinite(measured.totals.loss) & stayed_finite(measured.model_state, old.model_state)
