"""Catch ``(n, 1) - (n,)`` in a user's term: once averaged, it has an innocent shape."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

import jax

from jaxtrain.core.batch import Batch, row_count
from jaxtrain.core.context import Context
from jaxtrain.core.measure import context_of, forward
from jaxtrain.core.model import Model
from jaxtrain.core.state import TrainState
from jaxtrain.core.term import TermFn

if TYPE_CHECKING:
    from jaxtrain.core.trainer import Trainer


def refuse_outer_broadcasts(
    trainer: Trainer, model: Model, state: TrainState, batch: Batch, train: bool
) -> None:
    def unwatched(*arguments: Any) -> Any:
        with jax.numpy_rank_promotion("allow"), jax.disable_jit(False):
            return model.apply(*arguments)

    contexts, _ = forward(
        trainer, model.replace(apply=unwatched), state, batch, state.key, train=train
    )
    functions: dict[str, TermFn] = {**trainer.objective.terms, **trainer.metrics}
    for name, function in functions.items():
        ctx = context_of(name, contexts[trainer.objective.on.get(name)], state)
        rows = row_count(ctx.batch)
        shapes = f"({rows}, 1)", f"({rows},)"
        if rows > 1 and any(all(s in text for s in shapes) for text in _promotions(function, ctx)):
            raise ValueError(
                f"{name!r} combines shapes {shapes[0]} and {shapes[1]}, which broadcast to "
                f"({rows}, {rows}). Give both one shape, as in ctx.output[:, 0] or "
                f"y.reshape(-1). If you want all pairs, write y[None, :]."
            )


def _promotions(function: TermFn, ctx: Context) -> list[str]:
    """JAX's messages about arrays of different rank. Other failures recur with their own."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # Raising shows only the first. Warnings show all, unless jit has cached the function.
        for mode in ("raise", "warn"):
            try:
                with jax.numpy_rank_promotion(mode), jax.disable_jit(mode == "warn"):
                    function(ctx)
            except Exception as error:
                found.append(str(error))
            if not any("rank_promotion" in text for text in found):
                break
    return [
        text for text in [*found, *(str(w.message) for w in caught)] if "rank_promotion" in text
    ]
