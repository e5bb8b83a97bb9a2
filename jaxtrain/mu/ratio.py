"""Weights stated relative to the task: to its size, or to its gradient's."""

import jax
import jax.numpy as jnp

from jaxtrain.core.arguments import check_number
from jaxtrain.core.factories import factory
from jaxtrain.core.pytrees import Scalar
from jaxtrain.core.terms.controller import Controller, Signals, hold

BOUNDS = (1e-15, 1e15)  # for a mu that sets itself

# With equal curvatures, a network can settle on a solution that ignores its boundary conditions.
_EMPHASIS = 10.0
_ROUNDING = 0.01  # of a gradient in bfloat16, relative to its size


@factory
def relative(mu: Scalar) -> Controller:
    """Choose a constant weight that makes the weighted term start at ``mu`` times the task loss.

    The weight is ``mu * abs(task / term)``, measured once before training on a sample of the data,
    as DomainLab scales its regularizers. If either value is 0, the weight is ``mu``. A term that
    starts near 0, as IRM does, gets a very large weight; inside ``after_plateau`` it is measured
    on the trained model instead.

    >>> objective = objective.add("sd", jt.penalties.spectral_decoupling(), jt.mu.relative(0.1))
    """
    check_number("mu", mu)

    def init(signals: Signals) -> tuple[jax.Array, None]:
        task, term = signals.terms["task"], signals.terms[signals.name]
        unmeasured = (task == 0) | (term == 0) | (mu == 0)
        return jnp.where(unmeasured, mu, mu * jnp.abs(task / term)), None

    return Controller(init, hold, settings={"relative": mu})


@factory
def balance(
    ratio: Scalar = 1.0, *, every: int | None = None, smoothing: Scalar | None = None
) -> Controller:
    """Keep the weighted term's gradient norm at ``ratio`` times the unweighted task's.

    Neither then drowns out the other, whatever their units. Wang et al. (2023, arXiv:2308.08468)
    weight the losses of physics-informed networks by gradient norms in a similar way. mu starts at
    ``wanted``, and is then updated by::

        wanted = ratio * norm(gradient of the task) / norm(gradient of the term)
        log mu = smoothing * log mu + (1 - smoothing) * log wanted

    mu stays within 1e-15 and 1e15. While either gradient is 0, mu stays as it is. It starts at
    ``ratio`` if either is 0, or if the term is 0 and its gradient under 1% of the task's.

    Levenberg-Marquardt steps to where the gradients cancel, whatever mu is. So under it, a term of
    residuals is weighed by the Jacobians J, which the solver has already computed::

        wanted = 10 * ratio * sum(J of the task ** 2) / sum(J of the term ** 2)

    The factor of 10 suits a condition that can be met exactly, such as a boundary's. The first step
    has ``mu = 10 * ratio``, and measures the ``wanted`` at which mu starts.

    Args:
        every: Steps between updates, by default 20. Each costs two extra gradient computations.
            From Jacobians they cost nothing, and the default is 1.
        smoothing: The share of its old value that log mu keeps in an update. The default is 0.9,
            or 0 with Jacobians.

    >>> objective = objective.add("sd", jt.penalties.spectral_decoupling(), jt.mu.balance())
    """
    period = 20 if every is None else every
    kept = 0.9 if smoothing is None else smoothing
    check_number("ratio", ratio, *BOUNDS)
    check_number("smoothing", kept, 0, 1)

    def init(signals: Signals) -> tuple[jax.Array, None]:
        if signals.name in signals.curvatures:  # the least weight lets the solver measure the term
            return _by_curvature(signals, _EMPHASIS * ratio, BOUNDS[0]), None
        # At its minimum, as a divergence from the starting model is, a gradient is only rounding.
        wanted = gradient_ratio(signals, 1.0)
        is_noise = (signals.terms[signals.name] == 0) & (wanted > 1 / _ROUNDING)
        return jnp.clip(ratio * jnp.where(is_noise, 1, wanted), *BOUNDS), None

    def from_gradients(mu: jax.Array, memory: None, signals: Signals) -> tuple[jax.Array, None]:
        if signals.name in signals.curvatures:
            return mu, None
        return _smoothed(mu, ratio * gradient_ratio(signals, mu / ratio), kept), None

    def from_jacobians(mu: jax.Array, memory: None, signals: Signals) -> tuple[jax.Array, None]:
        if signals.name not in signals.curvatures:
            return mu, None
        wanted = _by_curvature(signals, _EMPHASIS * ratio, mu)
        later = wanted if smoothing is None else _smoothed(mu, wanted, smoothing)
        later = jnp.where(signals.step % (every or 1) == 0, later, mu)
        return jnp.where(signals.step == 1, wanted, later), None

    return Controller(
        init,
        from_jacobians,
        periodic=from_gradients,
        every=period,
        settings={"balance": ratio, "every": period, "smoothing": kept},
    )


def gradient_ratio(signals: Signals, otherwise: Scalar) -> jax.Array:
    """The mu that makes both gradients equally long, or ``otherwise`` if no mu does."""
    ratio = signals.grad_norm("task") / signals.grad_norm(signals.name)
    measured = jnp.isfinite(ratio) & (ratio > 0)
    return jnp.where(measured, jnp.clip(ratio, *BOUNDS), otherwise)


def _by_curvature(signals: Signals, factor: Scalar, otherwise: Scalar) -> jax.Array:
    wanted = factor * signals.curvatures["task"] / signals.curvatures[signals.name]
    return jnp.where(jnp.isfinite(wanted) & (wanted > 0), jnp.clip(wanted, *BOUNDS), otherwise)


def _smoothed(mu: jax.Array, wanted: jax.Array, smoothing: Scalar) -> jax.Array:
    return jnp.clip(mu**smoothing * wanted ** (1 - smoothing), *BOUNDS)
