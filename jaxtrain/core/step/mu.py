"""The mu stage: let the controllers set the next step's weights."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax

from jaxtrain.core.pytrees import PyTree, conform, select, stayed_finite
from jaxtrain.core.state import TrainState, own_step
from jaxtrain.core.step.solver import Solver
from jaxtrain.core.terms.controller import NormFn, Signals, UpdateFn, hold, is_held, with_norms
from jaxtrain.core.terms.objective import Objective

# Among the work that is due, it says that some rule's ``periodic`` is. One name serves all
# rules, so that the number of compiled programs does not grow with theirs.
RULES = "rules"

_Answers = dict[str, tuple[jax.Array, PyTree]]  # each rule's mu and memory


class Readings(NamedTuple):
    """What a step measured of each term, for the rules to read."""

    means: dict[str, jax.Array]
    parts: dict[str, jax.Array]  # the values times their weights
    norms_of: Callable[[list[str]], dict[str, jax.Array]]  # of these terms' gradients
    measured: dict[str, jax.Array]  # False if the term kept no row, or the step was skipped
    curvatures: dict[str, jax.Array]


def update_mu(
    objective: Objective,
    solver: Solver,
    state: TrainState,
    readings: Readings,
    due: Collection[str] | None,
) -> TrainState:
    """Return the state with the weights for the next step.

    ``due`` names the periodic work of this step, if that is known, which spares a ``cond``.
    """
    means, parts, norms_of, measured, curvatures = readings
    rules = objective.controllers

    def answers(fns: dict[str, UpdateFn], olds: _Answers) -> _Answers:
        def ask(norm: NormFn) -> _Answers:
            shared = means, parts, norm, rules, curvatures
            return {
                name: _answer(fn, Signals(name, own_step(state, name), *shared), olds[name])
                for name, fn in fns.items()
            }

        return olds | with_norms(ask, norms_of)

    new = old = {name: (state.mu[name], state.controllers[name].memory) for name in rules}
    for every in sorted({rule.every for rule in rules.values() if rule.periodic}):
        fns = {n: r.periodic for n, r in rules.items() if r.periodic and r.every == every}
        own, is_due = {name: old[name] for name in fns}, state.step % every == 0
        if due is None and every > 1:
            new = new | jax.lax.cond(is_due, functools.partial(answers, fns), dict, own)
        elif due is None or RULES in due:
            new = new | select(is_due, answers(fns, own), own)
    new = answers({name: r.update for name, r in rules.items() if r.update is not hold}, new)

    mus, controllers = dict(state.mu), dict(state.controllers)
    params, opt_state = state.params, state.opt_state
    for name, rule in rules.items():
        if is_held(rule):
            continue
        if rule.feedback:
            new[name] = select(
                measured[name] & stayed_finite(new[name], old[name]), new[name], old[name]
            )
        mus[name], controllers[name] = new[name][0], controllers[name]._replace(memory=new[name][1])
        if rule.resets_optimizer:
            point = solver.evaluation_params(params, opt_state)
            fresh = conform(solver.init(point), opt_state, "The optimizer's state")
            resets = rule.resets_optimizer(state.mu[name], mus[name])
            params, opt_state = select(resets, (point, fresh), (params, opt_state))
    return dataclasses.replace(
        state, params=params, mu=mus, controllers=controllers, opt_state=opt_state
    )


def _answer(fn: UpdateFn, signals: Signals, old: tuple[jax.Array, PyTree]) -> PyTree:
    answer: PyTree = fn(*old, signals)
    return conform(answer, old, f"The (mu, memory) of {signals.name!r}")
