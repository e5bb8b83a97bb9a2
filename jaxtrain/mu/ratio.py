"""Weights stated relative to the task: to its size, or to its gradient's."""

import jax
import jax.numpy as jnp

from jaxtrain.core.arguments import check_number
from jaxtrain.core.factories import factory
from jaxtrain.core.pytrees import Scalar
from jaxtrain.core.terms.controller import Controller, Signals, hold

BOUNDS = (1e-15, 1e15)  # for a mu that sets itself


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
def balance(ratio: Scalar = 1.0, *, every: int = 20, smoothing: Scalar = 0.9) -> Controller:
    """Keep the weighted term's gradient norm at ``ratio`` times the unweighted task's.

    Neither then drowns out the other, whatever their units. Wang et al. (2023, arXiv:2308.08468)
    weight the losses of physics-informed networks by gradient norms in a similar way. mu starts at
    ``wanted``, and is then updated by::

        wanted = ratio * norm(gradient of the task) / norm(gradient of the term)
        log mu = smoothing * log mu + (1 - smoothing) * log wanted

    mu stays within 1e-15 and 1e15. While either gradient is 0, mu stays as it is, which at the
    start is ``ratio``.

    Args:
        every: Steps between updates. Each costs two extra gradient computations.
        smoothing: The share of its old value that log mu keeps in an update.

    >>> objective = objective.add("sd", jt.penalties.spectral_decoupling(), jt.mu.balance())
    """
    check_number("ratio", ratio, *BOUNDS)
    check_number("smoothing", smoothing, 0, 1)

    def measure(mu: jax.Array, memory: None, signals: Signals) -> tuple[jax.Array, None]:
        wanted = ratio * gradient_ratio(signals, mu / ratio)
        return jnp.clip(mu**smoothing * wanted ** (1 - smoothing), *BOUNDS), None

    return Controller(
        lambda signals: (jnp.clip(ratio * gradient_ratio(signals, 1.0), *BOUNDS), None),
        hold,
        periodic=measure,
        every=every,
        settings={"balance": ratio, "every": every, "smoothing": smoothing},
    )


def gradient_ratio(signals: Signals, otherwise: Scalar) -> jax.Array:
    """The mu that makes both gradients equally long, or ``otherwise`` if no mu does."""
    ratio = signals.grad_norm("task") / signals.grad_norm(signals.name)
    measured = jnp.isfinite(ratio) & (ratio > 0)
    return jnp.where(measured, jnp.clip(ratio, *BOUNDS), otherwise)
