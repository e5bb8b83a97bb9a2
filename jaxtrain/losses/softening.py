"""Training on targets that are blended with the model's own predictions."""

import dataclasses

import jax

from jaxtrain.core.arguments import check_number
from jaxtrain.core.factories import factory
from jaxtrain.core.promotion import users_call
from jaxtrain.core.pytrees import Scalar, is_float
from jaxtrain.core.terms.context import Context
from jaxtrain.core.terms.term import Term
from jaxtrain.losses import labels


@factory
def softened(loss: Term, keep: Scalar = 0.9) -> Term:
    """Train ``loss`` on a blend of the targets and the model's own predictions, for noisy labels.

        loss(output, keep * y + (1 - keep) * the mean of y that the output predicts)

    The gradient is that of this formula, with the blended target held constant. The value that is
    reported is still the loss against ``y``.

    Reference: Reed et al. (2015), arXiv:1412.6596, where it is called soft bootstrapping.

    >>> objective = jt.Objective(jt.losses.softened(jt.losses.bernoulli(), keep=0.8))
    """
    check_number("keep", keep, 0, 1)
    if not isinstance(loss, Term) or (expected := loss.expected) is None:
        raise TypeError("softened needs a loss from jt.losses, or a jt.Term with expected=.")

    def value(ctx: Context) -> jax.Array:
        if not ctx.train:
            return users_call(loss.value, ctx)
        own, y = jax.lax.stop_gradient(users_call(expected, ctx)), ctx.batch["y"]
        y = y.reshape(own.shape) if y.size == own.size else labels.label_mask(y, own)
        y = y if is_float(y) else y.astype(own.dtype)
        blended = ctx.replace(batch=ctx.batch | {"y": keep * y + (1 - keep) * own})
        soft, hard = users_call(loss.value, blended), users_call(loss.value, ctx)
        return jax.lax.stop_gradient(hard) + (soft - jax.lax.stop_gradient(soft))

    return dataclasses.replace(loss, value=value, exact_gradient=False)
