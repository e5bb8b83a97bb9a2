"""How the terms weigh against each other at the start."""

import math
from collections.abc import Iterator

import jax

from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.pytrees import PyTree
from jaxtrain.core.state import TrainState
from jaxtrain.core.step.stages import Stages
from jaxtrain.core.terms.controller import is_held
from jaxtrain.core.terms.objective import term_weights
from jaxtrain.diagnose.findings import Finding
from jaxtrain.diagnose.paths import Reach
from jaxtrain.diagnose.trial import Trial

Table = dict[str, dict[str, float]]

_DROWNS = 1e3
_TASK_DROWNS = 1e6  # an untrained task is steep, and a usual weight decay a thousandth of it


def measured(trial: Trial) -> Table:
    sizes = jax.device_get(trial.programs.compiled(_measure)(trial.state, trial.batch))
    terms = trial.objective.terms
    return {name: {kind: float(sizes[kind][name]) for kind in sizes} for name in terms}


def _measure(stages: Stages, state: TrainState, batch: Batch) -> PyTree:
    values = stages.preview(state, batch).terms
    mus = term_weights(stages.loss.objective, state)
    compared = stages.loss.compare_gradients(state, *stages.batch(state, batch))
    return compared | {"value": values, "mu": mus}


def unsound(table: Table, reached: Reach) -> Iterator[Finding]:
    for name, paths in reached.items():
        row = table[name]
        if not math.isfinite(row["value"] + row["norm"]):
            part = "gradient" if math.isfinite(row["value"]) else "value"
            yield Finding(
                "error",
                "nonfinite",
                name,
                f"The {part} of the term {name!r} is not finite on the first batch. Guard its "
                f"logs, roots, norms and divisions where their argument is 0 or less.",
            )
        elif paths and row["norm"] == 0:
            yield Finding(
                "warning",
                "zero_gradient",
                name,
                f"The gradient of the term {name!r} is 0 on the first batch, though it may not "
                f"stay so. That is expected of a hinge penalty whose constraint is met. Otherwise, "
                f"look for a factor of 0 or a saturated function. fit(gradients=True) logs this "
                f"gradient during training.",
            )


def drowning(trial: Trial, table: Table) -> Iterator[Finding]:
    sizes = {name: abs(row["mu"]) * row["norm"] if row["mu"] else 0 for name, row in table.items()}
    steered = not all(map(is_held, trial.objective.controllers.values()))
    for name, size in sizes.items():
        rest = sum(other for n, other in sizes.items() if n != name)
        factor = _DROWNS if name != "task" else math.inf if steered else _TASK_DROWNS
        if rest > 0 and math.inf > size > factor * rest:
            repair = "Raise their mu" if name == "task" else "Lower its mu"
            yield Finding(
                "warning",
                "drowning",
                name,
                f"The weighted gradient of {name!r} is {size / rest:.2g} times that of all other "
                f"terms together, so they hardly count. {repair}, or let jt.mu.balance() or "
                f"jt.mu.target(limit) set it.",
            )
