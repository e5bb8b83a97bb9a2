"""Losses for classes and for regions of an image."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxtrain.core.arguments import check_number
from jaxtrain.core.factories import factory
from jaxtrain.core.pytrees import Scalar
from jaxtrain.core.terms.context import Context
from jaxtrain.core.terms.term import OfSums, Term
from jaxtrain.core.terms.view import expand_like, joint_mask
from jaxtrain.losses import labels

_MANY_CLASSES = 256  # from here, looking up a label's logit beats comparing it with every class


@factory
def cross_entropy(smoothing: Scalar = 0.0) -> Term:
    """The softmax cross-entropy, for logits of shape ``[rows, ..., classes]``.

        -sum over classes of t * log softmax(output)
        t = (1 - smoothing) * one_hot(y) + smoothing / classes

    ``y`` holds class numbers of shape ``[rows, ...]``, or one-hot or soft labels with the shape of
    the logits. A class number that is out of range is refused before training. If one gets past
    that check, as in a jitted loop of your own, its loss is NaN.

    Reference, for label smoothing: Szegedy et al. (2016), arXiv:1512.00567.

    >>> objective = jt.Objective(jt.losses.cross_entropy(smoothing=0.1))
    """
    check_number("smoothing", smoothing, 0, 1)

    def value(ctx: Context) -> jax.Array:
        labels.require_logits(ctx)
        logits, y = labels.prediction(ctx), ctx.batch["y"]
        log_p = jax.nn.log_softmax(logits)
        if labels.holds_labels(y.shape, logits.shape) and logits.shape[-1] >= _MANY_CLASSES:
            loss = labels.negative_log_p(y, logits)
        elif labels.holds_labels(y.shape, logits.shape):
            mask = labels.label_mask(y, logits)
            loss = jnp.where(mask.any(-1), -jnp.where(mask, log_p, 0).sum(-1), jnp.nan)
        else:
            loss = -(y * jnp.where(y.astype(bool), log_p, 0)).sum(-1)
        if isinstance(smoothing, jax.Array) or smoothing:
            loss = (1 - smoothing) * loss - smoothing * log_p.mean(-1)
        return labels.row_mean(ctx, loss)

    return Term(
        value,
        check=labels.check_classes,
        expected=lambda ctx: jax.nn.softmax(labels.prediction(ctx)),
    )


@factory
def binary_cross_entropy(smoothing: Scalar = 0.0) -> Term:
    """The sigmoid cross-entropy, for binary or multi-label targets between 0 and 1.

        -t * log(p) - (1 - t) * log(1 - p)
        p = sigmoid(output),  t = (1 - smoothing) * y + smoothing / 2

    The output and ``y`` have the shape ``[rows]``, ``[rows, 1]`` or ``[rows, labels]``.

    Reference: McCullagh and Nelder (1989), "Generalized Linear Models", as logistic regression.

    >>> objective = jt.Objective(jt.losses.binary_cross_entropy())
    """
    check_number("smoothing", smoothing, 0, 1)

    def value(ctx: Context) -> jax.Array:
        labels.require_logits(ctx)
        logits, y = labels.paired(ctx)
        y = (1 - smoothing) * y + smoothing / 2
        return labels.row_mean(ctx, optax.losses.sigmoid_binary_cross_entropy(logits, y))

    return Term(
        value,
        check=labels.check_binary,
        expected=lambda ctx: jax.nn.sigmoid(labels.prediction(ctx)),
    )


@factory
def dice(smooth: Scalar = 1e-5, *, per_row: bool = False) -> Term:
    """The soft Dice loss, which measures the overlap of predicted and true regions.

        1 - mean over classes of (2 * sum(p * t) + smooth) / (sum(p + t) + smooth)

    Here p is the softmax of logits of shape ``[rows, ..., classes]``, or the sigmoid of a single
    logit, and t is the one-hot target. The mean is over the classes that occur as a label or as a
    prediction, other than one given to ``jt.masked`` as ``ignore=``. If there is none, as when an
    empty image is predicted to be empty, the loss is 0.

    By default the sums are over the whole batch, so the loss is a scalar that depends on the batch
    size, and ``accumulate`` refuses it. In evaluation, and as a metric, they are over the whole
    data set. With ``per_row=True``, the sums are over each row's positions, and every row that has
    an unmasked position counts once. ``smooth`` counts positions of weight 1, so scale it with any
    weights that are far from 1.

    Reference: Milletari, Navab and Ahmadi (2016), arXiv:1606.04797.

    >>> overlap = jt.masked(jt.losses.dice(), ignore=255)
    """
    check_number("smooth", smooth, least=1e-30)

    def sums(ctx: Context) -> tuple[jax.Array, ...]:
        """Each is ``[classes]``, or with ``per_row`` it is ``[classes, rows]``."""
        labels.require_logits(ctx)
        if labels.is_yes_or_no(ctx):
            logits, t = (each[..., None] for each in labels.paired(ctx))
            p, predicted = jax.nn.sigmoid(logits), logits > 0
        else:
            p, y = jax.nn.softmax(labels.prediction(ctx)), ctx.batch["y"]
            t = labels.label_mask(y, p) if labels.holds_labels(y.shape, p.shape) else y
            p = jnp.where(t.sum(-1, keepdims=True) > 0, p, jnp.nan)
            predicted = labels.predicted_class(ctx)
        weight = joint_mask(ctx.mask, None if per_row else ctx.batch.get("weight"))

        def total(values: jax.Array) -> jax.Array:
            if weight is not None:
                wide = expand_like(weight, values)
                values = wide * jnp.where(wide > 0, values, 0)
            return values.sum(tuple(range(int(per_row), values.ndim - 1))).T

        return total(p * t), total(p + t), total((predicted | (t > 0)).astype(p.dtype))

    def finish(sums: tuple[Any, ...]) -> Any:
        overlap, size, occurrences = sums
        each, present = 1 - (2 * overlap + smooth) / (size + smooth), occurrences > 0
        return (each * present).sum(0) / present.sum(0).clip(1)

    value = (lambda ctx: finish(sums(ctx))) if per_row else OfSums(sums, finish)
    check = labels.check_classes_or_binary
    return Term(value, check=check, couples_rows=not per_row, whole_rows=per_row)
