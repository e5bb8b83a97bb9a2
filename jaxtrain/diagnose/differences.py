"""Compare each term's gradient with central differences, one parameter array at a time.

The direction is the gradient plus uniform noise of half its norm, and the first step is the one
that changes the term by 1e-5 of itself. A slope that is more than 1% off is tried again at other
steps. It is reported only if none agrees and two of them agree with each other, so that rounding
or a corner in the function raises no alarm.
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.batch.rows import random_subset, split_sources
from jaxtrain.core.pytrees import PyTree, is_float, named_leaves
from jaxtrain.core.step.stages import TrainerFields
from jaxtrain.core.terms.objective import with_parts
from jaxtrain.diagnose.findings import Finding
from jaxtrain.diagnose.paths import Reach
from jaxtrain.diagnose.trial import Trial, term_gradients, term_values
from jaxtrain.setup.programs import Programs

_TOLERANCE = 0.01
_FACTORS = (1.0, 0.1, 10.0, 0.01, 100.0, 1000.0)
_ROWS = 32
_MOST_ARRAYS = 32  # of each term, spread over the model


def disagreements(trial: Trial, reached: Reach, inexact: Collection[str]) -> list[Finding]:
    """``inexact`` holds names of terms, and paths of parameters or of their layers."""
    reached = {
        name: {path for path in paths if not f"{path}/".startswith(tuple(f"{p}/" for p in inexact))}
        for name, paths in reached.items()
        if name not in inexact
    }
    # By default an accelerator rounds the operands of a product by more than a step moves them.
    with jax.default_matmul_precision("highest"):
        try:
            with jax.enable_x64():
                return list(_compare(trial, reached, np.float64))
        except (TypeError, ValueError, jax.errors.JaxRuntimeError):  # some code insists on float32
            return list(_compare(trial, reached, np.float32))


def _compare(trial: Trial, reached: Reach, dtype: type) -> Iterator[Finding]:
    terms = trial.objective.terms
    programs = Programs(_plain(trial.programs.trainer), trial.programs.placement)
    own, sources = split_sources(trial.batch, trial.programs.scorers.sources)
    sources = {name: random_subset(rows, _ROWS) for name, rows in sources.items()}
    batch = random_subset(own, _ROWS) | sources
    state, batch = jax.tree.map(
        lambda a: jnp.asarray(np.asarray(a, dtype)) if is_float(a) else a, (trial.nudged, batch)
    )
    leaves, structure = jax.tree.flatten(state.params)
    gradients = jax.device_get(programs.compiled(term_gradients)(state, batch))
    values, trained = programs.compiled(term_values), set().union(*reached.values())
    arrays = [
        (number, path)
        for number, path in enumerate(named_leaves(state.params))
        if path in trained and is_float(leaves[number])
    ]
    for name in (name for name, paths in reached.items() if paths and terms[name].exact_gradient):
        slopes, rng = jax.tree.leaves(gradients[name]), np.random.default_rng(0)
        negligible = 1e-5 * np.linalg.norm([np.linalg.norm(slope) for slope in slopes])
        cost = float(values(state, batch, state.params)[name])
        for number, path in arrays[:: max(1, -(-len(arrays) // _MOST_ARRAYS))]:

            def value_at(move: np.ndarray, number: int = number, name: str = name) -> float:
                moved = [*leaves[:number], np.asarray(leaves[number]) + move, *leaves[number + 1 :]]
                params: PyTree = jax.tree.unflatten(structure, moved)
                return float(values(state, batch, params)[name])

            if pair := _mismatch(value_at, cost, slopes[number], negligible, rng):
                yield Finding(
                    "error",
                    "wrong_gradient",
                    name,
                    f"The gradient of the term {name!r} disagrees with finite differences: along "
                    f"one direction of the parameter {path!r} it is {pair[0]:.4g}, and they give "
                    f"{pair[1]:.4g}. Correct the custom rule, or remove the stop_gradient, in the "
                    f"term or in the model. If it is on purpose, declare it: jt.Term(fn, "
                    f"exact_gradient=False), or for a layer such as a spectral norm, "
                    f"check(inexact=[{path!r}]).",
                )
                break


def _mismatch(
    value_at: Callable[[np.ndarray], float],
    cost: float,
    gradient: np.ndarray,
    negligible: float,
    rng: np.random.Generator,
) -> tuple[float, float] | None:
    """The slope by the gradient and by differences, if they surely differ."""
    size, noise = np.linalg.norm(gradient), rng.uniform(-1, 1, gradient.shape)
    if not (gradient.size and np.isfinite([size, cost]).all()):
        return None
    direction = gradient + noise * (size / 2 or 1) / np.linalg.norm(noise)
    direction = (direction / np.linalg.norm(direction)).astype(gradient.dtype)
    slope = float(np.vdot(gradient, direction))
    first = float(np.clip(1e-5 * abs(cost) / (slope or 1e-30), 1e-7, 1e-4))
    slopes = {}
    for step in (first * factor for factor in _FACTORS):
        slopes[step] = (value_at(step * direction) - value_at(-step * direction)) / (2 * step)
        rounding = 8 * np.finfo(gradient.dtype).eps * abs(cost) / step
        if abs(slopes[step] - slope) <= _TOLERANCE * abs(slope) + negligible:
            return None
        if rounding > _TOLERANCE / 4 * max(abs(slope), abs(slopes[step])):
            del slopes[step]
    for a, b in itertools.pairwise(slopes[step] for step in sorted(slopes)):
        if abs(a - b) < _TOLERANCE / 2 * abs(a - slope) and a != 0:
            return slope, a
    return None


def _plain(trainer: TrainerFields) -> TrainerFields:
    """In full precision. A task that is declared inexact becomes NaN, as do terms built on it."""
    objective, task = trainer.objective, trainer.objective.terms["task"]
    if not task.exact_gradient:
        unknown = dataclasses.replace(task, value=lambda ctx: jnp.nan * task(ctx))
        objective = with_parts(objective, terms={**objective.terms, "task": unknown})
    return dataclasses.replace(
        trainer, objective=objective, precision=None, accumulate=1, metrics={}
    )
