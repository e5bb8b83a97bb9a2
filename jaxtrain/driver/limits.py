"""Whether the terms that have a limit on them meet it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from jaxtrain.core.state import TrainState
from jaxtrain.core.terms.objective import Objective


class TargetReport(NamedTuple):
    """Whether a term whose mu is set by ``jt.mu.target`` has met its limit.

    Attributes:
        limit: The limit that was set for the term.
        value: The term's mean over the training steps of one epoch.
        met: Whether ``value`` is at or below the limit, allowing for the target's tolerance.

    >>> objective = objective.add("l1", jt.penalties.l1(), jt.mu.target(99))
    >>> trainer = trainer.replace(objective=objective)
    >>> jt.fit(trainer, data, key=key, epochs=2, progress=False).targets["l1"].met
    True
    """

    limit: float
    value: float
    met: bool


def reports(
    objective: Objective, state: TrainState, row: Mapping[str, float]
) -> dict[str, TargetReport]:
    by_term = {}
    for name, rule in objective.controllers.items():
        if rule.limit is not None:
            limit, tolerance = map(float, rule.limit)
            value, unit = row.get(f"train/{name}", math.nan), abs(limit)
            if rule.limit_unit and not limit:
                unit = float(rule.limit_unit(state.controllers[name].memory))
            by_term[name] = TargetReport(limit, value, value <= limit + tolerance * unit)
    return by_term


def violation(targets: Mapping[str, TargetReport]) -> float:
    """The summed relative excess of the terms that miss their limits."""
    missed = [report for report in targets.values() if not report.met]
    total = sum(((r.value - r.limit) / (abs(r.limit) or 1) for r in missed), 0.0)
    return math.inf if math.isnan(total) else total


def describe(name: str, report: TargetReport) -> str:
    if report.met:
        return f"The term {name!r} met its limit of {report.limit:.4g}, at {report.value:.4g}."
    return (
        f"The term {name!r} did not meet its limit of {report.limit:.4g}: it is "
        f"{report.value:.4g}. If it is still falling, train longer. Otherwise, the limit is out of "
        f"reach for this model and learning rate."
    )
