"""Refuse a term that subtracts a vector of rows from a column of rows, or the like.

``(n, 1) - (n,)`` is ``(n, n)``, and has an innocent shape once it is averaged. The term is traced
only if a column is among the arrays that it is given.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxtrain.core.batch.rows import Batch, row_count
from jaxtrain.core.jaxprs import equations
from jaxtrain.core.model import Model, with_constant_outputs
from jaxtrain.core.state import TrainState
from jaxtrain.core.step.loss import Loss
from jaxtrain.core.terms.context import Context
from jaxtrain.core.terms.shared import Teacher


def refuse_broadcast_columns(
    loss: Loss, model: Model, state: TrainState, batch: Batch, train: bool
) -> None:
    def offenders(batch: Batch) -> set[str]:
        contexts = loss.forward(with_constant_outputs(model), state, batch, state.key, train=train)
        calls = {name: (each.value, contexts.of(name)) for name, each in loss.scorers.all.items()}
        for name, let in loss.objective.lets.items():
            if not isinstance(let.fn, Teacher):
                calls[f"let {name}"] = let.fn, contexts.passes[let.source]
        return {name for name, call in calls.items() if _broadcasts_a_column(*call)}

    # A vector whose length just happens to be the number of rows does not grow with the batch.
    if names := offenders(batch):
        longer = jax.tree.map(lambda array: jnp.concatenate([array, array[:1]]), batch)
        for name in sorted(names & offenders(longer)):
            raise ValueError(
                f"{name!r} combines shapes (rows, 1) and (rows,), which broadcast to (rows, rows). "
                f"Give both one shape, as in ctx.output[:, 0] or y.reshape(-1). If you want all "
                f"pairs, write y[None, :]."
            )


def _broadcasts_a_column(fn: Callable[[Context], Any], ctx: Context) -> bool:
    rows, given = row_count(ctx.batch), jax.tree.leaves((ctx.output, ctx.features, ctx.batch))
    if rows == 1 or all(array.shape != (rows, 1) for array in given):
        return False
    try:
        with jax.numpy_rank_promotion("allow"), jax.disable_jit(False):
            program = jax.make_jaxpr(lambda: fn(ctx))()
    except Exception:  # it recurs where the function is used, with its own message
        return False
    return _meets_a_column(list(equations(program.jaxpr)), rows)


def _meets_a_column(program: list[Any], rows: int) -> bool:
    """Whether one call made a vector into a row, and combined it with a column that was given.

    The equations of one call of ``jax.numpy`` share a traceback, which a user's own ``y[None, :]``
    does not. A column that the term has made itself, with ``y[:, None]``, is meant for pairs.
    """
    origins = {}
    for equation in program:
        origin = equation.source_info.traceback
        if equation.primitive is jax.lax.broadcast_in_dim_p and equation.invars[0].aval.ndim:
            origins[id(equation.outvars[0])] = origin
        made_by = {v.aval.shape: origins.get(id(v), "given") for v in equation.invars}
        if made_by.get((1, rows), "given") is origin and made_by.get((rows, 1)) == "given":
            return True
    return False
