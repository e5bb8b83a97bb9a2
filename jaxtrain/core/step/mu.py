"""The mu stage: let the controllers set the next step's weights."""

import dataclasses
import functools
from collections.abc import Callable, Collection

import jax

from jaxtrain.core.pytrees import PyTree, conform, select, stayed_finite
from jaxtrain.core.state import TrainState, own_step
from jaxtrain.core.step.solver import Solver
from jaxtrain.core.terms.controller import Signals, UpdateFn, hold
from jaxtrain.core.terms.objective import Objective


def update_mu(
    objective: Objective,
    solver: Solver,
    state: TrainState,
    means: dict[str, jax.Array],
    parts: dict[str, jax.Array],
    grad_norm: Callable[[str], jax.Array],
    measured: dict[str, jax.Array],
    due: Collection[str] | None,
) -> TrainState:
    """``measured`` is false for a term that kept no row, and for all if the step was skipped.

    ``due`` names those whose ``periodic`` runs now, if known. That spares a ``cond``.
    """
    mus, controllers, opt_state = dict(state.mu), dict(state.controllers), state.opt_state
    params = state.params
    for name, controller in objective.controllers.items():
        if controller.update is hold and controller.periodic is None:
            continue
        signals = Signals(
            name, own_step(state, name), means, parts, grad_norm, objective.controllers
        )
        new = old = mus[name], controllers[name].memory
        if controller.periodic:
            periodic = functools.partial(_answer, controller.periodic, signals)
            if due is None:
                new = jax.lax.cond(state.step % controller.every == 0, periodic, lambda p: p, old)
            elif name in due:
                new = periodic(old)
        new = _answer(controller.update, signals, new)
        if controller.feedback:
            new = select(measured[name] & stayed_finite(new, old), new, old)
        if controller.resets_optimizer:
            point = solver.evaluation_params(params, opt_state)
            fresh = conform(solver.init(point), opt_state, "The optimizer's state")
            resets = controller.resets_optimizer(old[0], new[0])
            params, opt_state = select(resets, (point, fresh), (params, opt_state))
        mus[name], controllers[name] = new[0], controllers[name]._replace(memory=new[1])
    return dataclasses.replace(
        state, params=params, mu=mus, controllers=controllers, opt_state=opt_state
    )


def _answer(fn: UpdateFn, signals: Signals, old: tuple[jax.Array, PyTree]) -> PyTree:
    answer: PyTree = fn(*old, signals)
    return conform(answer, old, f"The (mu, memory) of {signals.name!r}")
