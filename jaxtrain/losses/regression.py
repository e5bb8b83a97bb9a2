"""Losses for real-valued targets."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import ArrayLike

from jaxtrain.core.arguments import check_number
from jaxtrain.core.batch.checks import require_rows
from jaxtrain.core.batch.convert import as_array_tree
from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.factories import factory
from jaxtrain.core.pytrees import PyTree, Scalar, is_traced
from jaxtrain.core.terms.context import Context
from jaxtrain.core.terms.squares import MeanSquare
from jaxtrain.core.terms.term import Term
from jaxtrain.losses import labels


@factory
def squared_error() -> Term:
    """The squared error, with no factor of one half.

        (output - y)^2

    Reference: McCullagh and Nelder (1989), "Generalized Linear Models", as the normal deviance.

    >>> objective = jt.Objective(jt.losses.squared_error())
    """

    def errors(ctx: Context) -> jax.Array:
        output, y = labels.paired(ctx)
        return output - y

    return Term(MeanSquare(errors), check=labels.check_paired, expected=labels.prediction)


@factory
def huber(delta: Scalar = 1.0) -> Term:
    """The Huber loss, which is quadratic for small errors and linear for large ones.

        r^2 / 2  if r <= delta,  else  delta * (r - delta / 2)
        r = |output - y|

    Reference: Huber (1964), "Robust Estimation of a Location Parameter", Annals of Mathematical
    Statistics 35(1).

    >>> objective = jt.Objective(jt.losses.huber(delta=2.0))
    """
    check_number("delta", delta, least=1e-30)

    def value(ctx: Context) -> jax.Array:
        output, y = labels.paired(ctx)
        return labels.row_mean(ctx, optax.losses.huber_loss(output, y, delta=delta))

    return Term(value, check=labels.check_paired, expected=labels.prediction)


@factory
def reconstruction(scale: ArrayLike = 1.0) -> Term:
    """The scaled squared error of an autoencoder, which skips missing targets.

        mean of ((output - y) / scale)^2 over the entries of y that are not NaN

    A row whose targets are all NaN gives 0. ``scale`` is a number, or an array with each column's
    standard deviation on the training rows. After training, ``jt.row_losses`` gives each row's
    loss, which serves as its anomaly score.

    Reference: Hawkins et al. (2002), "Outlier Detection Using Replicator Neural Networks", DaWaK.

    >>> objective = jt.Objective(jt.losses.reconstruction(np.nanstd(data["x"], axis=0)))
    """
    scales = as_array_tree(scale, "scale")
    if not is_traced(scales) and not (np.isfinite(scales) & (scales > 0)).all():
        raise ValueError(f"scale must be positive, got {scales}. Use 1 for a constant feature.")

    def value(ctx: Context) -> jax.Array:
        output, y = labels.paired(ctx)
        known = ~jnp.isnan(y)
        errors = jnp.where(known, output - jnp.where(known, y, 0), 0)
        errors = errors / jnp.broadcast_to(ctx.frozen, ctx.output.shape).reshape(y.shape)
        axes = tuple(range(labels.rank(ctx), y.ndim))
        return (errors**2).sum(axes) / known.sum(axes).clip(1)

    def check(batch: Batch, output: PyTree, train: bool) -> None:
        y = batch["y"]
        require_rows(~np.isinf(y), "y", y, "is infinite. Mark a missing target with NaN.")
        if scales.ndim and scales.shape != labels.single(output).shape[1:][-scales.ndim :]:
            raise ValueError(
                f"scale has shape {scales.shape}, but a row's output {output.shape[1:]}. Give one "
                f"number, or one for each feature."
            )

    return Term(value, frozen=scales, check=check, expected=labels.prediction, missing_targets=True)
