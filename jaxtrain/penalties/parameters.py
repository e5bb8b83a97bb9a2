"""Penalties on the model's parameters."""

import functools

import jax
import jax.numpy as jnp
import optax

from jaxtrain.core.factories import factory
from jaxtrain.core.model import Selector
from jaxtrain.core.promotion import users_call
from jaxtrain.core.pytrees import named_leaves, widen
from jaxtrain.core.terms.context import Context
from jaxtrain.core.terms.squares import ParameterSquares
from jaxtrain.core.terms.term import Term


@factory
def l2(select: Selector | None = None) -> Term:
    """The L2 (ridge) penalty, a scalar that keeps the parameters small.

        sum over the parameters of p^2

    It covers all trained parameters, including biases, unless you give a function
    ``select(path, array)`` that returns true for the ones to penalise. A path looks like
    ``"layers/0/kernel"``.

    Reference: Krogh and Hertz (1991), "A Simple Weight Decay Can Improve Generalization", NeurIPS.

    >>> kernels_only = jt.penalties.l2(lambda path, array: array.ndim >= 2)
    """
    _check_selector(select)

    def value(ctx: Context) -> jax.Array:
        squares = [optax.tree.norm(a, squared=True) for a in _selected(ctx, select)]
        return functools.reduce(jnp.add, squares)

    return Term(ParameterSquares(value))


@factory
def l1(select: Selector | None = None) -> Term:
    """The L1 (lasso) penalty, a scalar that encourages sparse parameters.

        sum over the parameters of |p|

    Its gradient at 0 is 0. ``select`` chooses the parameters, as it does for ``l2``.

    Reference: Tibshirani (1996), "Regression Shrinkage and Selection via the Lasso", Journal of the
    Royal Statistical Society B 58(1).

    >>> first_layer = jt.penalties.l1(lambda path, array: path.startswith("layers/0/"))
    """
    _check_selector(select)

    def value(ctx: Context) -> jax.Array:
        sizes = [jnp.where(a == 0, 0, jnp.abs(a)).sum() for a in _selected(ctx, select)]
        return functools.reduce(jnp.add, sizes)

    return Term(value)


def _check_selector(select: Selector | None) -> None:
    if select is not None and not callable(select):
        raise TypeError(
            f"select must be a function (path, array) -> bool, got {select!r}. The penalty's "
            f"strength goes in objective.add(name, term, mu=...)."
        )


def _selected(ctx: Context, select: Selector | None) -> list[jax.Array]:
    leaves = named_leaves(ctx.params)
    chosen = [
        array for path, array in leaves.items() if select is None or users_call(select, path, array)
    ]
    if not chosen:
        raise ValueError(f"The selector chose no parameter. Their paths are {list(leaves)}.")
    return widen(chosen)
