"""Say which term made a step non-finite."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core import step
from jaxtrain.core.batch import Batch, row_count
from jaxtrain.core.context import Context
from jaxtrain.core.measure import context_of, forward, rows_or_scalar
from jaxtrain.core.state import TrainState
from jaxtrain.core.trainer import Trainer
from jaxtrain.core.trees import PyTree, all_finite, is_float


class NonFiniteError(ValueError, FloatingPointError):
    """A step's loss or gradient was NaN or infinite. The step was not applied.

    Attributes:
        step: The step, counted from 0.
        term: The first term whose value or gradient was at fault, or None if none was alone.
        part: Whether the term's ``"value"`` failed or only its ``"gradient"``; None without a term.
        rows: The rows at fault, by their number in the training arrays, or for a stream or a source
            in the step's batch. Empty if the fault is in no row, as with a term of the parameters.
        state: The last good state, from just before that step.
        result: The run up to there, with its history and its best model.

    >>> broken = jt.Objective(lambda ctx: jnp.log(0 * ctx.output[:, 0]))
    >>> try:
    ...     jt.fit(trainer.replace(objective=broken), data, key=key, epochs=1, progress=False)
    ... except jt.NonFiniteError as error:
    ...     print(error.step, error.term)
    0 task
    """

    step: int
    term: str | None
    part: str | None
    rows: list[int]
    state: TrainState
    result: Any = None


def explain(
    trainer: Trainer, state: TrainState, batch: Batch, numbers: np.ndarray | None, in_a_row: int
) -> NonFiniteError:
    """Take the failed step apart. It is the last of ``in_a_row`` that a skipping run counted.

    ``numbers`` says where the batch's rows are in the training data.
    """
    finite, found = jax.device_get(trainer.compiled(_find_faults)(state, batch))
    terms = trainer.objective.terms
    faults = [(name, part) for part in ("value", "gradient") for name in terms if found[part][name]]
    term = part = None
    rows: list[int] = []
    cause = "the total loss, its gradient or the model's state was not finite"
    repair = "Lower the learning rate, or guard the term's logs, roots and divisions"
    if faults and not finite:
        term, part = faults[0]
        cause = f"the {part} of the term {term!r} was not finite"
        cause += " (its value was)" if part == "gradient" else ""
        rows, where = _rows_at_fault(trainer, state, batch, numbers, term, part)
        cause += where
        if groups := terms[term].groups:
            repair = f"If the run has met more than groups={groups} labels, raise that. {repair}"
        elif trainer.augment and term == "task":
            repair = f"Check that augment leaves valid labels (mixup needs classes=). {repair}"
    if finite:
        cause = "the optimizer made the parameters non-finite from a finite gradient"
    elif trainer.on_nonfinite == "raise":
        repair += "; Trainer(on_nonfinite='skip') skips such steps"
    else:
        cause += f", which makes {in_a_row} non-finite steps in a row"
    error = NonFiniteError(
        f"At step {int(state.step)}, {cause}. {repair}. This error's .state is the last good state."
    )
    error.step, error.term, error.state = int(state.step), term, state
    error.part, error.rows = part, rows
    return error


def _rows_at_fault(
    trainer: Trainer, state: TrainState, batch: Batch, numbers: Any, term: str, part: str
) -> tuple[list[int], str]:
    """Batch norm spreads a NaN over all rows, so the sign that marks the fewest is the best."""
    signs = jax.device_get(trainer.compiled(_signs, name=term)(state, batch))[part]
    marked = [np.flatnonzero(sign) for sign in signs if sign.any()]
    if not marked:
        return [], ", in no row by itself"
    rows, place = min(marked, key=len), "the step's batch"
    if term in trainer.objective.on:
        place = f"the step's batch of the source {trainer.objective.on[term]!r}"
    elif numbers is not None:
        rows, place = np.sort(numbers[rows]), "the training data"
    shown = ", ".join(map(str, rows[:10])) + (f" and {len(rows) - 10} more" * (len(rows) > 10))
    return rows.tolist(), f", at row{'s' * (len(rows) > 1)} {shown} of {place}"


def _signs(trainer: Trainer, state: TrainState, data: Batch, name: str) -> dict[str, Any]:
    """Masks ``[rows]``: of where the value fails, and of where a gradient by the row does."""
    batch, key = step.training_batch(trainer, state, data)
    term, source = trainer.objective.terms[name], trainer.objective.on.get(name)
    model, rows = step.live_model(trainer, state), batch[source] if source else batch
    count = row_count(rows)

    def context(x: PyTree) -> Context:
        moved = rows | {"x": x}
        whole = batch | {source: moved} if source else moved
        contexts, _ = forward(trainer, model, state, whole, key, train=True)
        return context_of(name, contexts[source], state)

    def values(ctx: Context) -> jax.Array:
        ctx = ctx.replace(memory=term.update(ctx)) if term.update else ctx
        return rows_or_scalar(name, term.value, ctx)

    def total(ctx: Context) -> jax.Array:
        raw = values(ctx)
        return ctx.reduce(raw) if raw.ndim else raw

    def bad(tree: PyTree) -> jax.Array:
        arrays = [a for a in jax.tree.leaves(tree) if is_float(a) and a.shape[:1] == (count,)]
        masks = [~jnp.isfinite(a).reshape(count, -1).all(1) for a in arrays]
        return jnp.array(masks, bool).reshape(-1, count).any(0) & (ctx.weight != 0)

    ctx = context(rows["x"])
    by_x = jax.grad(lambda x: total(context(x)), allow_int=True)(rows["x"])
    by_output = jax.grad(
        lambda pair: total(ctx.replace(output=pair[0], features=pair[1])), allow_int=True
    )((ctx.output, ctx.features))
    others = {key: rows[key] for key in rows.keys() - {"y", *trainer.objective.sources}}
    by_value = [bad(values(ctx)), bad(ctx.output)]
    spreads = ~jnp.array(by_value).any() | by_value[0].all()  # as a scalar term's fault does
    return trainer.placement.whole(
        {
            "value": [*by_value, spreads & bad(others), spreads & bad(by_output)],
            "gradient": [bad(by_output), bad(by_x)],
        }
    )


def _find_faults(trainer: Trainer, state: TrainState, data: Batch) -> tuple[jax.Array, Any]:
    batch, key = step.training_batch(trainer, state, data)
    values = step.totals_at(trainer, state, batch, key, state.params).values
    mus = trainer.objective.weights(state.step, state.mu)
    return trainer.train_step(state, data)[1].finite, {
        "value": {name: (mu != 0) & ~jnp.isfinite(mu * values[name]) for name, mu in mus.items()},
        "gradient": {
            name: (mu != 0) & ~all_finite(step.term_gradient(trainer, state, batch, key, name))
            for name, mu in mus.items()
        },
    }
