"""Say which term made a step non-finite."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.batch.rows import Batch, row_count, split_sources, take
from jaxtrain.core.pytrees import all_finite
from jaxtrain.core.state import TrainState
from jaxtrain.core.step.stages import Stages
from jaxtrain.core.terms.objective import term_weights
from jaxtrain.setup.programs import Programs

_MOST_REPLAYS = 100


class NonFiniteError(ValueError, FloatingPointError):
    """A step's loss or gradient was NaN or infinite, so its update was not applied.

    Attributes:
        step: The number of the step that failed, counted from 0.
        term: The name of the first term whose value or gradient was not finite, or None if no
            single term was at fault.
        part: ``"value"`` if the term's value was not finite, ``"gradient"`` if only its gradient
            was not, and None if ``term`` is None.
        rows: The numbers of the rows at fault. They refer to the training arrays or, for a stream,
            a sampler or a source, to the step's batch. The list is empty if no row is at fault, as
            with a term that depends only on the parameters.
        state: The last good state, from just before that step.
        is_state_good: False in the rare case that a large state was already overwritten.
        result: The ``jt.Result`` up to that step, with the history and the best model.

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
    is_state_good = True


def explain(
    programs: Programs, state: TrainState, batch: Batch, numbers: np.ndarray | None, in_a_row: int
) -> NonFiniteError:
    """Take the failed step apart. It is the last of ``in_a_row`` that a skipping run counted.

    ``numbers`` says where the batch's rows are in the training data.
    """
    trainer, placed = programs.trainer, programs.placement.rows(batch)
    finite, is_bad = jax.device_get(programs.compiled(_find_faults)(state, placed))
    terms = trainer.objective.terms
    faults = [
        (name, part) for part in ("value", "gradient") for name in terms if is_bad[part][name]
    ]
    term = part = None
    rows: list[int] = []
    cause = "the total loss, its gradient or the model's state was not finite"
    repair = "Guard the logs, roots and divisions in the term and the model"
    repair += ", or lower the learning rate" if state.step else ""
    if faults and not finite:
        term, part = faults[0]
        cause = f"the {part} of the term {term!r} was not finite"
        cause += " (although its value was)" if part == "gradient" else ""
        rows, where = _rows_at_fault(programs, state, batch, numbers, term, part)
        cause += where
        if groups := terms[term].groups:
            earlier = ", with those of earlier stages," * bool(terms[term].init)
            repair = (
                f"If the data{earlier} has more than groups={groups} group labels, increase "
                f"groups. {repair}"
            )
        elif trainer.augment and term == "task":
            repair = f"Check that augment leaves valid labels (mixup needs classes=). {repair}"
    if finite:
        cause = "the optimizer made the parameters non-finite from a finite gradient"
        repair = "Lower the learning rate"
    elif trainer.on_nonfinite == "raise":
        repair += ". Trainer(on_nonfinite='skip') skips such steps"
    else:
        cause += f", which makes {in_a_row} non-finite steps in a row"
    error = NonFiniteError(
        f"At step {int(state.step)}, {cause}. {repair}. This error's .state is the last good state."
    )
    error.step, error.term, error.state = int(state.step), term, state
    error.part, error.rows = part, rows
    return error


def overwritten(state: TrainState) -> NonFiniteError:
    """Return the error for a donated state, whose last good values were overwritten."""
    step = int(state.step)
    error = NonFiniteError(
        f"Before step {step}, the optimizer made the parameters non-finite from "
        f"a finite gradient. Lower the learning rate. A model of this size is updated in place, so "
        f"the last good state is in the run's last checkpoint, and not in this error's .state."
    )
    error.step, error.term, error.state, error.part, error.rows = step, None, state, None, []
    error.is_state_good = False
    return error


def _rows_at_fault(
    programs: Programs, state: TrainState, batch: Batch, numbers: Any, term: str, part: str
) -> tuple[list[int], str]:
    """Replay the step with only some of its rows. A mask would not do: batch norm spreads a NaN."""
    source = programs.scorers[term].view.source
    count = row_count(batch[source] if source else batch)

    def fails(rows: np.ndarray, others: np.ndarray) -> bool:
        picks = np.resize(others, count)
        picks[rows] = rows  # in their own places, so with their own dropout
        some = programs.compiled(_picked, source=source)(batch, picks)
        return bool(programs.compiled(_find_faults)(state, some)[1][part][term])

    rows, is_all = _search(fails, count)
    if not len(rows):
        return [], ", but no single row causes that"
    origin = f"the step's batch of the source {source!r}" if source else "the step's batch"
    if numbers is not None and not source:
        rows, origin = np.unique(numbers[rows]), "the training data"
    shown = ", ".join(map(str, rows[:10])) + " and perhaps more" * (len(rows) > 10 or not is_all)
    return rows.tolist(), f", at row{'s' * (len(rows) > 1)} {shown} of {origin}"


def _search(fails: Callable[[np.ndarray, np.ndarray], bool], count: int) -> tuple[np.ndarray, bool]:
    """Find the rows that fail by bisection, and say whether the search was complete.

    If every part of the batch fails, no row is to blame.
    """
    halves, at_fault, sound = np.array_split(np.arange(count), min(2, count))[::-1], [], None
    for _ in range(_MOST_REPLAYS):
        if not halves:
            break
        rows = halves.pop()
        if not fails(rows, rows if sound is None else sound):
            sound = rows if sound is None else sound
        elif len(rows) == 1:
            at_fault.append(rows[0])
        else:
            halves += np.array_split(rows, 2)[::-1]
    return np.array([] if sound is None and count > 1 else at_fault, int), not halves


def _picked(stages: Stages, batch: Batch, picks: jax.Array, source: str | None) -> Batch:
    own, sources = split_sources(batch, stages.loss.scorers.sources)
    picked = batch | {source: take(batch[source], picks)} if source else take(own, picks) | sources
    return stages.loss.forward.shard_rows(picked)


def _find_faults(stages: Stages, state: TrainState, data: Batch) -> tuple[jax.Array, Any]:
    batch, key = stages.batch(state, data)
    values = stages.loss.measure(state, batch, key).totals.values
    mus = term_weights(stages.loss.objective, state)
    grads = stages.loss.term_gradients(state, batch, key)
    return stages.train(state, data)[1].finite, {
        "value": {name: (mu != 0) & ~jnp.isfinite(mu * values[name]) for name, mu in mus.items()},
        "gradient": {name: (mu != 0) & ~all_finite(grads[name]) for name, mu in mus.items()},
    }
