"""Metrics of a classifier's decisions and probabilities."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain import losses
from jaxtrain.core.arguments import check_count
from jaxtrain.core.factories import factory
from jaxtrain.core.terms.context import Context
from jaxtrain.core.terms.term import Metric
from jaxtrain.losses import labels


@factory
def accuracy() -> Metric:
    """The fraction of rows whose largest logit is that of the label. The lower class wins a tie.

    It takes the same inputs as ``jt.losses.cross_entropy``, or a single logit for each row, with
    the shape ``[rows]`` or ``[rows, 1]``.

    >>> metrics = {"accuracy": jt.metrics.accuracy()}
    """
    binary = binary_accuracy()

    def value(ctx: Context) -> jax.Array:
        logits = labels.prediction(ctx)
        if labels.is_yes_or_no(ctx):
            return binary.value(ctx)
        return labels.row_mean(ctx, logits.argmax(-1) == labels.class_numbers(ctx))

    return Metric(value, check=labels.check_classes_or_binary)


@factory
def binary_accuracy() -> Metric:
    """The fraction of correct binary decisions, for rows that have one label or several.

    A decision is correct if the logit is positive exactly when its ``y`` exceeds 0.5.

    >>> metrics = {"accuracy": jt.metrics.binary_accuracy()}
    """

    def value(ctx: Context) -> jax.Array:
        return labels.row_mean(ctx, jnp.equal(*labels.binary_decisions(ctx)))

    return Metric(value, check=labels.check_binary)


@factory
def top_k_accuracy(k: int = 5) -> Metric:
    """The fraction of rows whose label is among the ``k`` classes with the largest logits.

    >>> metrics = {"top5": jt.metrics.top_k_accuracy(5)}
    """
    check_count("k", k)

    def value(ctx: Context) -> jax.Array:
        logits = labels.prediction(ctx)
        top = jax.lax.top_k(logits, min(k, logits.shape[-1]))[1]
        y = labels.class_numbers(ctx)
        return labels.row_mean(ctx, (top == y[..., None]).any(-1))

    return Metric(value, check=labels.check_classes)


@factory
def perplexity() -> Metric:
    """The exponential of the mean cross-entropy over all rows.

    >>> metrics = {"perplexity": jt.masked(jt.metrics.perplexity(), ignore=-100)}
    """
    loss = losses.cross_entropy()
    return Metric(loss.value, finish=lambda mean: np.e**mean, check=loss.check)
