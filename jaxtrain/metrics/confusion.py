"""Metrics of a confusion matrix, whose conventions are described in ``jaxtrain.metrics``.

They need only the matrix's diagonal and its row and column totals, so the device sums just those.
"""

from collections.abc import Callable
from typing import Any

import jax

from jaxtrain.core.factories import factory
from jaxtrain.core.terms.context import Context
from jaxtrain.core.terms.term import Metric
from jaxtrain.core.terms.view import joint_mask
from jaxtrain.losses import labels

Fraction = Callable[[Any, Any, Any], tuple[Any, Any]]  # of the hits, the predicted and the true

_TINY = 1e-30


@factory
def precision(*, per_class: bool = False) -> Metric:
    """The fraction of the predictions of a class that are correct, averaged over classes.

    >>> metrics = {"precision": jt.metrics.precision()}
    """
    return _metric(lambda hits, predicted, true: (hits, predicted), per_class)


@factory
def recall(*, per_class: bool = False) -> Metric:
    """The fraction of the rows of a class that are predicted as it, averaged over classes.

    >>> metrics = {"recall": jt.metrics.recall(per_class=True)}
    """
    return _metric(lambda hits, predicted, true: (hits, true), per_class)


@factory
def f1(*, per_class: bool = False) -> Metric:
    """The harmonic mean of a class's precision and recall, averaged over classes.

    >>> metrics = {"f1": jt.metrics.f1()}
    """
    return _metric(lambda hits, predicted, true: (2 * hits, predicted + true), per_class)


@factory
def iou(*, per_class: bool = False) -> Metric:
    """Intersection over union (the Jaccard index), ``TP / (TP + FP + FN)``, averaged over classes.

    >>> metrics = {"iou": jt.masked(jt.metrics.iou(), ignore=255)}
    """
    return _metric(lambda hits, predicted, true: (hits, predicted + true - hits), per_class)


def _metric(fraction: Fraction, per_class: bool) -> Metric:
    def finish(means: tuple[Any, Any, Any]) -> Any:
        above, below = fraction(*means)
        each, present = above / below.clip(_TINY), (means[1] + means[2] > 0).astype(above.dtype)
        return each if per_class else each.sum() / present.sum().clip(1)

    return Metric(_counts, finish=finish, check=labels.check_classes_or_binary, whole_rows=True)


def _counts(ctx: Context) -> tuple[jax.Array, ...]:
    """``[rows, classes]`` or ``[rows, labels]``, summed over the positions that a mask keeps."""
    if labels.is_yes_or_no(ctx):
        predicted, true = labels.binary_decisions(ctx)
        if not labels.is_multi_label(ctx):
            predicted, true = predicted[..., None], true[..., None]
    else:
        predicted = labels.predicted_class(ctx)
        true = labels.label_mask(labels.class_numbers(ctx), predicted)

    def by_row(counted: jax.Array) -> jax.Array:
        counted = counted.mean(tuple(range(labels.rank(ctx), counted.ndim - 1)))
        return joint_mask(ctx.mask, counted).sum(tuple(range(1, counted.ndim - 1)))

    return by_row(predicted & true), by_row(predicted), by_row(true)
