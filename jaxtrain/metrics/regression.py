"""Metrics of real-valued predictions."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain import losses
from jaxtrain.core.factories import factory
from jaxtrain.core.terms.context import Context
from jaxtrain.core.terms.term import Metric
from jaxtrain.losses import labels


@factory
def mae() -> Metric:
    """The mean absolute error of an output against a ``y`` of the same shape.

    Under a loss that takes logits or log rates, the output is not in the units of ``y``. This
    metric, ``rmse`` and ``r2`` then score the predicted mean.

    >>> metrics = {"mae": jt.metrics.mae()}
    """

    def value(ctx: Context) -> jax.Array:
        output, y = labels.paired(_in_units_of_y(ctx))
        return labels.row_mean(ctx, jnp.abs(output - y))

    return Metric(value, check=labels.check_paired)


@factory
def rmse() -> Metric:
    """The root mean squared error. The root is taken once, over all rows, and not for each batch.

    >>> metrics = {"rmse": jt.metrics.rmse()}
    """
    squared_error = losses.squared_error().value

    def value(ctx: Context) -> jax.Array:
        return squared_error(_in_units_of_y(ctx))

    return Metric(value, finish=lambda mean: mean**0.5, check=labels.check_paired)


@factory
def r2() -> Metric:
    """The coefficient of determination, ``1 - mean squared error / variance of y``.

    With several outputs, it is averaged over the output's last axis. Like ``auc``, it is computed
    on the host from all rows at once, because sums in float32 would lose the variance of a ``y``
    with a large mean.

    >>> metrics = {"r2": jt.metrics.r2()}
    """

    def value(ctx: Context) -> tuple[jax.Array, ...]:
        output, y = labels.paired(_in_units_of_y(ctx))
        shape = ctx.output.shape
        columns = jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1) * int(len(shape) > 1)
        return output, y, columns.reshape(y.shape)

    def over_pass(rows: tuple[np.ndarray, ...], weight: np.ndarray) -> float:
        output, y, columns = (each[weight > 0].ravel() for each in rows)
        weight = np.repeat(weight[weight > 0], rows[0][0].size)
        columns = np.unique(columns, return_inverse=True)[1]
        means = np.bincount(columns, weight * y) / np.bincount(columns, weight)
        error, spread = (
            np.bincount(columns, weight * (y - a) ** 2) for a in (output, means[columns])
        )
        is_constant = spread <= 1e-28 * np.bincount(columns, weight * y**2)
        return np.where(
            is_constant, error == 0, 1 - error / np.where(is_constant, 1, spread)
        ).mean()

    return Metric(value, over_pass=over_pass, check=labels.check_paired)


@factory
def actual_over_expected() -> Metric:
    """The total of ``y`` divided by the total of the predicted means. A calibrated model gives 1.

    >>> metrics = {"a/e": jt.metrics.actual_over_expected()}
    """

    def value(ctx: Context) -> tuple[jax.Array, jax.Array]:
        return labels.row_mean(ctx, labels.paired(ctx)[1]), labels.row_mean(ctx, ctx.expected())

    return Metric(value, finish=lambda means: means[0] / means[1], check=labels.check_paired)


def _in_units_of_y(ctx: Context) -> Context:
    loss = ctx.scope.loss if ctx.uses_exposure else labels.loss_on_output(ctx)
    if not (loss and loss.expected):
        return ctx
    batch = ctx.batch.copy()
    batch.pop("offset", None)  # the mean includes it
    return ctx.replace(output=ctx.expected(), batch=batch)
