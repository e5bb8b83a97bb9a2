"""Running averages of the parameters, for ``jt.Trainer(average=)``.

Each returns a function from the number of updates so far, counted from 1, to the weight that the
newest parameters get in the average. You can write such a function yourself. The trainer keeps the
average separately from the parameters that the optimizer updates.
"""

import jax
import jax.numpy as jnp

from jaxtrain.core.arguments import check_number
from jaxtrain.core.factories import factory
from jaxtrain.core.pytrees import Scalar
from jaxtrain.core.terms.controller import Schedule

__all__ = ["equal", "exponential"]


@factory
def exponential(decay: Scalar = 0.999) -> Schedule:
    """An exponential moving average, in which a step's weight is ``decay`` times the next one's.

    It is corrected for bias, so the untrained parameters get no weight.

    >>> trainer = trainer.replace(average=jt.averages.exponential(0.99))
    """
    check_number("decay", decay, 0, 1 - 1e-7)

    def share(updates: jax.Array) -> jax.Array:
        exponent = updates.astype(jnp.result_type(float)) * jnp.log1p(decay - 1)
        return jnp.where(updates == 1, 1, (decay - 1) / jnp.expm1(exponent))

    return share


@factory
def equal(after: Scalar = 0, every: Scalar = 1) -> Schedule:
    """A plain mean of the parameters, as in stochastic weight averaging (SWA).

    It averages the parameters after the updates ``after + every``, ``after + 2 * every``, and so
    on. Until the first of those, it equals the current parameters.

    >>> trainer = trainer.replace(average=jt.averages.equal(after=1000, every=100))
    """
    check_number("after", after, least=0)
    check_number("every", every, least=1)

    def share(updates: jax.Array) -> jax.Array:
        taken, since = jnp.divmod(updates - after, every)
        return jnp.where(taken < 1, 1, (since == 0) / taken.astype(jnp.result_type(float)))

    return share
