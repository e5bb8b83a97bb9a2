"""Metrics that sort all rows by the model's score. None depends on the order of tied rows."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxtrain.core.arguments import check_count, check_number
from jaxtrain.core.batch.checks import check_data
from jaxtrain.core.batch.convert import as_batch
from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.factories import factory
from jaxtrain.core.pytrees import PyTree, Scalar
from jaxtrain.core.terms.context import Context
from jaxtrain.core.terms.term import Metric
from jaxtrain.core.terms.view import MASK, expand_like
from jaxtrain.losses import labels

Rows = tuple[np.ndarray, ...]


@factory
def auc() -> Metric:
    """The area under the ROC curve.

    It is the weighted probability that a row with an event, meaning any ``y`` above 0, scores
    higher than a row without one. A tie counts as one half. A row's score is its single output, or
    the difference of its two logits, plus log(exposure) if the task adds that. The result is NaN
    unless the data has rows of both kinds.

    >>> metrics = {"auc": jt.metrics.auc()}
    """

    def value(ctx: Context) -> tuple[jax.Array, ...]:
        score, y, exposure, label = _rows(ctx)
        score = score + jnp.log(exposure) if ctx.uses_exposure else score
        return score, y > 0, label

    def area(rows: Rows, weight: np.ndarray) -> float:
        score, y = rows
        return _Curve.of(score, weight * (1 - y), weight * y).area()

    return _over_labels(value, area)


@factory
def gini() -> Metric:
    """The Gini coefficient, which is twice the area between the lift curve and the diagonal.

    It is 0 for a constant prediction, and always below 1. The curve is that of ``lift_curve``, with
    straight lines from one row to the next. The result is not normalised by the Gini coefficient of
    a perfect model.

    >>> metrics = {"gini": jt.metrics.gini()}
    """
    return _over_labels(_rows, lambda rows, weight: 2 * _lorenz(rows, weight).area() - 1)


@factory
def lift(share: Scalar = 0.1) -> Metric:
    """The share of the total ``y`` that falls in the rows with the highest predicted rates.

    Rows are sorted by output plus offset, and taken from the top until they exceed ``share`` of the
    total exposure. The last row taken counts whole, whatever its weight, unless others tie with it.
    A model that ranks at random gets about ``share``.

    >>> metrics = {"lift": jt.metrics.lift(0.2)}
    """
    check_number("share", share, 0, 1)

    return _over_labels(_rows, lambda rows, weight: _lorenz(rows, weight).at(np.asarray(share)))


def lift_curve(
    score: ArrayLike,
    y: ArrayLike,
    exposure: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    points: int = 101,
) -> tuple[np.ndarray, np.ndarray]:
    """Evenly spaced shares of the exposure from 0 to 1, and the ``lift`` at each of them.

    This is a plain function of arrays with the shape ``[rows]``, and it returns two arrays with the
    shape ``[points]``. ``score`` should be a rate or a raw output, not an expected count.

    >>> jt.metrics.lift_curve([3, 2, 1, 0], [2, 1, 1, 0], points=3)[1].tolist()
    [0.5, 1.0, 1.0]
    """
    check_count("points", points, least=2, most=10**6)
    batch = as_batch({"x": score, "y": y, "exposure": exposure, "weight": weight})
    check_data(batch, "lift_curve's arguments ('x' is the score)")
    _check_one_score(batch["x"].shape, most=1)
    labels.check_counts(batch, batch["x"], False)
    *rows, weights = (
        np.ravel(batch.get(key, np.ones(len(batch["x"])))).astype(float)
        for key in ("x", "y", "exposure", "weight")
    )
    shares = np.arange(points) / (points - 1)
    return shares, _lorenz(tuple(rows), weights).at(shares)


def _over_labels(value: Callable[[Context], PyTree], of_label: Callable[..., Any]) -> Metric:
    """Average ``of_label(rows, weight)`` over the labels for which it is defined.

    The first array of ``value`` holds the scores, and its last the number of each one's label.
    """

    def over_pass(rows: Rows, weight: np.ndarray) -> float:
        *rows_of_all, label = rows
        if np.isnan(rows[0][weight > 0]).any():
            return math.nan
        order = np.argsort(label, kind="stable")
        parts = np.split(order, np.flatnonzero(np.diff(label[order])) + 1)
        each = np.array([of_label([a[part] for a in rows_of_all], weight[part]) for part in parts])
        return math.nan if np.isnan(each).all() else float(np.nanmean(each))

    return Metric(value, over_pass=over_pass, check=_check)


class _Curve(NamedTuple):
    """Running shares of two totals from 0 to 1, with a point for each distinct score, falling."""

    along: np.ndarray
    reached: np.ndarray
    tied: np.ndarray

    @classmethod
    def of(cls, score: np.ndarray, along: np.ndarray, reached: np.ndarray) -> "_Curve":
        counts = (along > 0) | (reached > 0)
        if not (along.any() and reached.any()):
            return cls(np.array([0, 1]), np.full(2, math.nan), np.array([True]))
        _, ranks, sizes = np.unique(-score[counts], return_inverse=True, return_counts=True)
        totals = [np.cumsum(np.bincount(ranks, part[counts])) for part in (along, reached)]
        along, reached = (np.append(0, total / total[-1]) for total in totals)
        return cls(along, reached, sizes > 1)

    def area(self) -> float:
        return float(np.trapezoid(self.reached, self.along))

    def at(self, shares: np.ndarray) -> np.ndarray:
        """The row that crosses a share counts whole. Tied rows have no order, so count in part."""
        crossing = np.searchsorted(self.along, shares, side="right").clip(max=len(self.tied))
        in_part = np.interp(shares, self.along, self.reached)
        return np.where(self.tied[crossing - 1], in_part, self.reached[crossing])


def _lorenz(rows: Rows, weight: np.ndarray) -> _Curve:
    score, y, exposure = rows
    return _Curve.of(score, weight * exposure, weight * y)


def _rows(ctx: Context) -> tuple[jax.Array, ...]:
    """The score, ``y``, exposure and label number of each row, or of each entry of the mask."""
    output, y = labels.prediction(ctx), ctx.batch["y"]
    shape = output.shape[: labels.rank(ctx)]
    output, y = output.reshape(*shape, -1), y.reshape(*shape, -1)
    score = output[..., 0] if output.shape[-1] == 1 else output[..., 1] - output[..., 0]
    exposure = expand_like(labels.exposure(ctx).ravel(), score)
    label = jnp.arange(shape[1]) if labels.is_multi_label(ctx) else 0
    return score, y[..., -1], jnp.broadcast_to(exposure, shape), jnp.broadcast_to(label, shape)


def _check(batch: Batch, output: PyTree, train: bool) -> None:
    shape = labels.single(output).shape[batch[MASK].ndim - 1 if MASK in batch else 0 :]
    _check_one_score(shape, most=2)
    if shape[1:] != (2,):
        labels.check_counts(batch, output, train)
        return
    labels.check_classes(batch, output, train)
    labels.check_exposure(batch, output, train)


def _check_one_score(shape: tuple[int, ...], most: int) -> None:
    if math.prod(shape[1:]) > most:
        raise ValueError(
            f"This metric needs one score for each row, but the output has shape {shape}. Choose "
            f"one, as in jt.head(metric, output=lambda out: out[:, 0]). For several labels or "
            f"positions, wrap the metric as in jt.masked(metric, ignore=np.nan)."
        )
