"""Task losses. Each gives one value a row, and adds the batch's ``offset`` to the output."""

import jax
import jax.numpy as jnp
import optax

from jaxtrain import targets
from jaxtrain.core.arguments import check_number
from jaxtrain.core.context import Context
from jaxtrain.core.term import Term
from jaxtrain.core.trees import Scalar

__all__ = ["binary_cross_entropy", "cross_entropy", "huber", "poisson", "squared_error"]


def cross_entropy(smoothing: Scalar = 0.0) -> Term:
    """Softmax cross-entropy of logits ``[rows, ..., classes]``, averaged over any middle axes.

    ``y`` holds class numbers ``[rows, ...]``, or one-hot or soft rows of the logits' shape.
    ``smoothing`` moves that share of each label to the uniform distribution. A label out of
    range that escapes the host's check gives NaN, never another class's loss.

    >>> objective = jt.Objective(jt.losses.cross_entropy(smoothing=0.1))
    """
    check_number("smoothing", smoothing, 0, 1)

    def value(ctx: Context) -> jax.Array:
        logits, y = targets.prediction(ctx), ctx.batch["y"]
        log_p = jax.nn.log_softmax(logits)
        if targets.holds_labels(y.shape, logits.shape):
            mask = targets.label_mask(y, logits)
            loss = jnp.where(mask.any(-1), -jnp.where(mask, log_p, 0).sum(-1), jnp.nan)
        else:
            loss = -(y * jnp.where(y != 0, log_p, 0)).sum(-1)
        if isinstance(smoothing, jax.Array) or smoothing:
            loss = (1 - smoothing) * loss - smoothing * log_p.mean(-1)
        return targets.row_mean(loss)

    return Term(value, check=targets.check_classes)


def binary_cross_entropy(smoothing: Scalar = 0.0) -> Term:
    """Sigmoid cross-entropy of logits against ``y`` in [0, 1], averaged over a row's outputs.

    Both are ``[rows]``, ``[rows, 1]`` or ``[rows, labels]``. ``smoothing`` moves ``y`` to 0.5.

    >>> objective = jt.Objective(jt.losses.binary_cross_entropy())
    """
    check_number("smoothing", smoothing, 0, 1)

    def value(ctx: Context) -> jax.Array:
        logits, y = targets.paired(ctx)
        y = (1 - smoothing) * y + smoothing / 2
        return targets.row_mean(optax.losses.sigmoid_binary_cross_entropy(logits, y))

    return Term(value, check=targets.check_binary)


def squared_error() -> Term:
    """(output - y)^2, with no factor of a half, averaged over a row's outputs.

    >>> objective = jt.Objective(jt.losses.squared_error())
    """

    def value(ctx: Context) -> jax.Array:
        return targets.row_mean(optax.losses.squared_error(*targets.paired(ctx)))

    return Term(value, check=targets.check_paired)


def huber(delta: Scalar = 1.0) -> Term:
    """e^2 / 2 for errors up to ``delta``, then delta * (|e| - delta / 2); averaged over outputs.

    >>> objective = jt.Objective(jt.losses.huber(delta=2.0))
    """
    check_number("delta", delta, least=1e-30)

    def value(ctx: Context) -> jax.Array:
        return targets.row_mean(optax.losses.huber_loss(*targets.paired(ctx), delta=delta))

    return Term(value, check=targets.check_paired)


def poisson() -> Term:
    """The unit deviance 2 * (y * log(y / m) - y + m) of counts, for m = exposure * exp(output).

    >>> objective = jt.Objective(jt.losses.poisson())
    """

    def value(ctx: Context) -> jax.Array:
        log_mean, y = targets.paired(ctx)
        if "exposure" in ctx.batch:
            log_mean += jnp.log(ctx.batch["exposure"]).reshape(-1, *[1] * (y.ndim - 1))
        return 2 * targets.row_mean(
            y * (jnp.log(jnp.where(y > 0, y, 1)) - log_mean) - y + jnp.exp(log_mean)
        )

    return Term(value, check=targets.check_counts)
