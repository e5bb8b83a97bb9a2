"""Weights that depend on the step alone. They are schedules, so they suit ``task_weight`` too."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp

from jaxtrain.core.arguments import check_choice, check_number
from jaxtrain.core.factories import factory
from jaxtrain.core.pytrees import Scalar
from jaxtrain.core.terms.controller import Controller, Ramp, Schedule, as_controller


@factory
def warmup(
    mu: Scalar, steps: Scalar, shape: Literal["linear", "exponential"] = "linear"
) -> Schedule:
    """Raise the weight from near 0 to ``mu`` over the first ``steps`` steps.

    With ``u = (step + 1) / steps``, the ``"linear"`` shape is ``mu * min(1, u)``. The
    ``"exponential"`` shape is ``mu * (2 / (1 + exp(-10 * u)) - 1)``, which rises fast and then
    flattens. It is the schedule of domain-adversarial training (Ganin et al., 2016,
    arXiv:1505.07818).

    >>> float(jt.mu.warmup(8.0, steps=4)(0))
    2.0
    """
    check_number("mu", mu)
    check_number("steps", steps, least=1)
    check_choice("shape", shape, ("linear", "exponential"))

    def schedule(step: jax.Array) -> jax.Array:
        progress = (jnp.asarray(step, jnp.result_type(float)) + 1) / steps
        return mu * (jnp.minimum(1, progress) if shape == "linear" else jnp.tanh(5 * progress))

    return Ramp(schedule, steps)


@factory
def anneal(mu: Scalar, at_step: Scalar, before: Scalar = 1.0) -> Schedule:
    """Switch the weight from ``before`` to ``mu`` at a given step.

    The weight is ``before if step < at_step else mu``, with steps counted from 0. Arjovsky et al.
    (2019, arXiv:1907.02893) turn up the IRM penalty in this way. ``after_plateau`` finds such a
    step from the training loss.

    >>> [float(jt.mu.anneal(100.0, at_step=2)(step)) for step in range(3)]
    [1.0, 1.0, 100.0]
    """
    check_number("mu", mu)
    check_number("at_step", at_step, least=0)
    check_number("before", before)
    return Ramp(lambda step: jnp.where(step < at_step, before, mu), at_step + 1)


@factory
def resetting(mu: Schedule | Controller, factor: Scalar = 2.0) -> Controller:
    """Follow the schedule or rule ``mu``, and reset the optimizer's state whenever it jumps.

    A jump is a step with ``max(abs(old), abs(new)) > factor * min(abs(old), abs(new))``, so any
    change from or to 0 is one. Without the reset, Adam would scale the new gradients by the size
    of the old ones, and take far too large or too small steps. DomainBed resets Adam in the same
    way when it turns up a penalty. An optax learning-rate schedule keeps its count in the
    optimizer's state, so it starts again too.

    >>> mu = jt.mu.resetting(jt.mu.anneal(100.0, at_step=500))
    """
    check_number("factor", factor, least=1)

    def jumps(before: jax.Array, after: jax.Array) -> jax.Array:
        sizes = jnp.abs(jnp.stack([before, after]))
        return sizes.max() > factor * sizes.min()

    return dataclasses.replace(as_controller("resetting", mu), resets_optimizer=jumps)
