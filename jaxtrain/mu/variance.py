"""Weights from each loss's estimated noise variance: uncertainty weighting."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxtrain.core.arguments import check_number
from jaxtrain.core.factories import factory
from jaxtrain.core.pytrees import Scalar
from jaxtrain.core.terms.controller import Controller, Signals
from jaxtrain.mu.ratio import BOUNDS


class UncertaintyMemory(NamedTuple):
    """Each has the task's entry, then the term's. Both are 0 until a value other than 0 is seen."""

    variances: jax.Array
    peaks: jax.Array  # the largest that each variance has been


@factory
def uncertainty(*, smoothing: Scalar = 0.99, floor: Scalar = 1e-6) -> Controller:
    """Weight a second loss by the inverse of its noise variance, so that its unit does not matter.

    Kendall, Gal and Cipolla (2018, arXiv:1705.07115) give each loss L a variance v, and minimise
    the sum of ``(L / v + log v) / 2``. The best v is the mean of L, so here v is a moving average
    that starts at the untrained loss. The task has no mu, so the sum is scaled to keep the task's
    weight, and with it the meaning of the learning rate::

        v = smoothing * v + (1 - smoothing) * abs(L)    # after each step, for the task and the term
        mu = v_task / v_term

    The history holds the unweighted losses, and no ``log v``. A ``task_weight`` applies on top.

    It is meant for positive losses that level off above 0, such as those of several heads. A
    penalty that the model can bring to 0 gains weight as it falls: use ``target`` for that. A
    negative loss has no best variance, so ``fit`` refuses it: use ``balance`` for that.
    Levenberg-Marquardt, which can bring a loss to 0 within a few steps, refuses this rule.
    mu is 1 until both losses have been other than 0, and stays within 1e-15 and 1e15. A task loss
    of exactly 0 is not counted, since that is what a batch without labels gives.

    Args:
        smoothing: The share of its old value that a variance keeps in each step.
        floor: A variance stays above this share of the largest value that it has had. That bounds
            the log variance, and so the weight, of a loss that goes to 0.

    >>> second = jt.losses.cross_entropy()
    >>> objective = objective.add("second", second, jt.mu.uncertainty())
    """
    check_number("smoothing", smoothing, 0, 1)
    check_number("floor", floor, BOUNDS[0], 1)

    def init(signals: Signals) -> tuple[jax.Array, UncertaintyMemory]:
        sizes = _sizes(signals)
        sizes = jnp.where(jnp.isfinite(sizes), sizes, 0)
        return _ratio(sizes), UncertaintyMemory(sizes, sizes)

    def update(
        mu: jax.Array, memory: UncertaintyMemory, signals: Signals
    ) -> tuple[jax.Array, UncertaintyMemory]:
        sizes = _sizes(signals)
        old, peaks = memory
        sizes = sizes.at[0].set(jnp.where(sizes[0] == 0, old[0], sizes[0]))
        variances = jnp.where(peaks > 0, smoothing * old + (1 - smoothing) * sizes, sizes)
        peaks = jnp.maximum(peaks, variances)
        variances = jnp.maximum(variances, floor * peaks)
        return _ratio(variances), UncertaintyMemory(variances, peaks)

    return Controller(
        init,
        update,
        settings={"uncertainty": smoothing, "floor": floor},
        positive_losses=True,
        needs_noise=True,
    )


def _sizes(signals: Signals) -> jax.Array:
    values = jnp.stack([signals.terms["task"], signals.terms[signals.name]])
    return jnp.abs(values).astype(jnp.result_type(float))


def _ratio(variances: jax.Array) -> jax.Array:
    return jnp.where((variances > 0).all(), jnp.clip(variances[0] / variances[1], *BOUNDS), 1)
