"""A weight stated relative to the size of the task."""

import jax
import jax.numpy as jnp

from jaxtrain.core.arguments import check_number
from jaxtrain.core.controller import Controller, Signals, hold
from jaxtrain.core.trees import Scalar


def relative(mu: Scalar) -> Controller:
    """mu * abs(task / term), measured once by ``init`` on a sample; mu if either is 0.

    The weighted term then starts at ``mu`` times the task. A term that starts near 0, as IRM
    does, gets a very large weight.

    >>> objective = objective.add("sd", jt.penalties.spectral_decoupling(), jt.mu.relative(0.1))
    """
    check_number("mu", mu)

    def init(signals: Signals) -> tuple[jax.Array, None]:
        task, term = signals.terms["task"], signals.terms[signals.name]
        unmeasured = (task == 0) | (term == 0) | (mu == 0)
        return jnp.where(unmeasured, mu, mu * jnp.abs(task / term)), None

    return Controller(init, hold, settings={"relative": mu})
