"""Losses for counts, amounts and events that grow with an exposure."""

import jax
import jax.numpy as jnp
import optax

from jaxtrain.core.arguments import check_number
from jaxtrain.core.batch.checks import require_rows
from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.factories import factory
from jaxtrain.core.pytrees import PyTree, Scalar
from jaxtrain.core.terms.context import Context
from jaxtrain.core.terms.term import Term
from jaxtrain.losses import labels


@factory
def poisson() -> Term:
    """The Poisson deviance, for counts. The output is the log of the rate per unit of exposure.

        2 * (y * log(y / m) - y + m),  where m = e * exp(output)

    Reference: McCullagh and Nelder (1989), "Generalized Linear Models".

    >>> objective = jt.Objective(jt.losses.poisson())
    """

    def value(ctx: Context) -> jax.Array:
        log_mean, y = labels.exposed(ctx), labels.paired(ctx)[1]
        log_ratio, mean = (_log(y) - log_mean, jnp.exp(log_mean))
        return 2 * labels.row_mean(ctx, y * log_ratio - y + mean)

    return Term(value, check=labels.check_counts, expected=_exposed_mean, uses_exposure=True)


@factory
def gamma() -> Term:
    """The Gamma deviance, for positive amounts. It is the limit of ``tweedie`` at a power of 2.

        2 * e * (y / m - 1 - log(y / m)),  where m = e * exp(output)

    To model claim severity, let ``y`` be the total of a row's claims and ``exposure`` their number.

    Reference: McCullagh and Nelder (1989), "Generalized Linear Models".

    >>> objective = jt.Objective(jt.losses.gamma())
    """

    def value(ctx: Context) -> jax.Array:
        log_ratio = jnp.log(labels.paired(ctx)[1]) - labels.exposed(ctx)
        return 2 * labels.row_mean(ctx, labels.exposure(ctx) * (jnp.expm1(log_ratio) - log_ratio))

    def check(batch: Batch, output: PyTree, train: bool) -> None:
        labels.check_paired(batch, output, train)
        problem = "is not a positive amount. Drop the row, or use tweedie(), which takes zeros."
        require_rows(batch["y"] > 0, "y", batch["y"], problem)
        labels.check_exposure(batch, output, train)

    return Term(value, check=check, expected=_exposed_mean, uses_exposure=True)


@factory
def tweedie(power: Scalar = 1.5) -> Term:
    """The Tweedie deviance, for amounts that may be 0. ``power``, written p, is between 1 and 2.

        2 * e * (r^(2-p) / ((1-p) * (2-p)) - r * m^(1-p) / (1-p) + m^(2-p) / (2-p))
        r = y / e,  m = exp(output)

    ``y`` is a row's total over its exposure, and the output is the log of its rate. The loss equals
    that of fitting the rates r with the exposures as weights.

    Reference: Jørgensen (1997), "The Theory of Dispersion Models".

    >>> objective = jt.Objective(jt.losses.tweedie(power=1.6))
    """
    check_number("power (for 1 use poisson, for 2 gamma)", power, 1.001, 1.999)

    def value(ctx: Context) -> jax.Array:
        labels.require_logits(ctx)
        log_rate, y = labels.paired(ctx)
        exposure = labels.exposure(ctx)
        rate, q = y / exposure, 2 - power
        log_ratio = _log(rate) - log_rate
        # Its three powers nearly cancel close to the optimum, which expm1 can bear.
        excess = (jnp.expm1(log_ratio) - jnp.expm1(q * log_ratio) / q) / (power - 1)
        deviance = 2 * jnp.exp(q * log_rate) * jnp.where(rate > 0, excess, 1 / q)
        return labels.row_mean(ctx, exposure * deviance)

    return Term(value, check=labels.check_counts, expected=_exposed_mean, uses_exposure=True)


@factory
def bernoulli() -> Term:
    """The cross-entropy of whether an event happened, where exposure multiplies its odds.

        -y * log(p) - (1 - y) * log(1 - p),  where p = sigmoid(output + log(e))

    ``y`` is between 0 and 1. Without an exposure, this is ``binary_cross_entropy``.

    Reference: McCullagh and Nelder (1989), "Generalized Linear Models", as logistic regression with
    an offset.

    >>> objective = jt.Objective(jt.losses.bernoulli())
    """

    def value(ctx: Context) -> jax.Array:
        logits, y = labels.exposed(ctx), labels.paired(ctx)[1]
        return labels.row_mean(ctx, optax.losses.sigmoid_binary_cross_entropy(logits, y))

    def check(batch: Batch, output: PyTree, train: bool) -> None:
        labels.check_binary(batch, output, train)
        labels.check_exposure(batch, output, train)

    def expected(ctx: Context) -> jax.Array:
        return jax.nn.sigmoid(labels.exposed(ctx)).reshape(ctx.output.shape)

    return Term(value, check=check, expected=expected, uses_exposure=True)


def _exposed_mean(ctx: Context) -> jax.Array:
    return jnp.exp(labels.exposed(ctx)).reshape(ctx.output.shape)


def _log(amounts: jax.Array) -> jax.Array:
    """The logarithm, with 0 in the place of log(0)."""
    return jnp.log(jnp.where(amounts > 0, amounts, 1))
