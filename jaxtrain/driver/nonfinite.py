"""Say which term made a step non-finite."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxtrain.core import step
from jaxtrain.core.batch import Batch
from jaxtrain.core.state import TrainState
from jaxtrain.core.trainer import Trainer
from jaxtrain.core.trees import all_finite


class NonFiniteError(ValueError, FloatingPointError):
    """A step's loss or gradient was NaN or infinite. The step was not applied.

    Attributes:
        step: The step, counted from 0.
        term: The first term whose value or gradient was at fault, or None if none was alone.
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
    state: TrainState
    result: Any = None


def explain(trainer: Trainer, state: TrainState, batch: Batch, in_a_row: int) -> NonFiniteError:
    """Take the failed step apart. It is the last of ``in_a_row`` that a skipping run counted."""
    finite, found = jax.device_get(trainer.compiled(_find_faults)(state, batch))
    terms = trainer.objective.terms
    faults = [(name, part) for part in ("value", "gradient") for name in terms if found[part][name]]
    term, cause = None, "the total loss, its gradient or the model's state was not finite"
    repair = "Lower the learning rate, or guard the term's logs, roots and divisions"
    if faults:
        term, part = faults[0]
        cause = f"the {part} of the term {term!r} was not finite"
        if groups := terms[term].groups:
            repair = f"If the run has met more than groups={groups} labels, raise that. {repair}"
        elif trainer.augment and term == "task":
            repair = f"Check that augment leaves valid labels (mixup needs classes=). {repair}"
    if finite:
        term, cause = None, "the optimizer made the parameters non-finite from a finite gradient"
    elif trainer.on_nonfinite == "raise":
        repair += "; Trainer(on_nonfinite='skip') skips such steps"
    else:
        cause += f", which makes {in_a_row} non-finite steps in a row"
    error = NonFiniteError(
        f"At step {int(state.step)}, {cause}. {repair}. This error's .state is the last good state."
    )
    error.step, error.term, error.state = int(state.step), term, state
    return error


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
