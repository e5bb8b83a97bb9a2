"""Terms that are sums of squares, and can say of what."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxtrain.core.promotion import as_float
from jaxtrain.core.terms.context import Context
from jaxtrain.core.terms.term import Scorer, Term, as_term


@dataclasses.dataclass(frozen=True)
class MeanSquare:
    """The ``value`` of a term: the mean of the squared residuals of each row or masked position."""

    function: Callable[[Context], jax.Array]

    def __call__(self, ctx: Context) -> jax.Array:
        errors = self.residuals(ctx)
        squares = errors.real**2 + errors.imag**2 if jnp.iscomplexobj(errors) else errors**2
        return squares.mean(tuple(range(1 if ctx.mask is None else ctx.mask.ndim, squares.ndim)))

    def residuals(self, ctx: Context) -> jax.Array:
        errors = self.function(ctx)
        if not hasattr(errors, "shape"):
            raise TypeError(
                f"The function in jt.squared returned {type(errors).__name__}. Return one array of "
                f"shape [rows, ...]; join several equations with jnp.stack(equations, axis=-1)."
            )
        return as_float(errors)


@dataclasses.dataclass(frozen=True)
class ParameterSquares:
    """The ``value`` of a term that adds up the squares of some of the parameters."""

    total: Callable[[Context], jax.Array]

    def __call__(self, ctx: Context) -> jax.Array:
        return self.total(ctx)


def squared(residuals: Callable[[Context], jax.Array]) -> Term:
    """Make a term whose value on each row is the mean of ``residuals(ctx) ** 2``.

    Any optimizer can train it, and ``jt.optimizers.levenberg_marquardt`` also uses the residuals
    themselves.

    Args:
        residuals: A function of a ``jt.Context`` that returns an array of shape ``[rows, ...]``, or
            a scalar. If it is complex, its absolute value is squared.

    >>> on_a_circle = jt.squared(lambda ctx: (ctx.output**2).sum(-1) - 1)
    """
    if isinstance(residuals, Scorer):
        raise TypeError(
            "jt.squared takes a function of ctx, not a term, whose options it would lose. Put "
            "jt.head and jt.masked outside, as in jt.masked(jt.squared(residuals), mask)."
        )
    return Term(MeanSquare(as_term("The argument of jt.squared", residuals).value))
