"""The update stage: move the parameters, the terms' own states and the average."""

import jax
import jax.numpy as jnp
import optax

from jaxtrain.core.model import Model, constrained
from jaxtrain.core.promotion import standard_promotion
from jaxtrain.core.pytrees import PyTree, conform, select, stayed_finite
from jaxtrain.core.state import AverageState, TermState, TrainState, live_model
from jaxtrain.core.step.optax_adapter.calls import optimizer_update
from jaxtrain.core.step.reduce import Measurement
from jaxtrain.core.step.solver import Proposal, Solver, Step
from jaxtrain.core.terms.controller import Schedule
from jaxtrain.core.terms.objective import Objective, teachers_of


def updated(solver: Solver, average: Schedule | None, step: Step, proposal: Proposal) -> TrainState:
    """Return the state after a step, but for its step count and its weights mu."""
    loss, old, measured = step.loss, step.state, proposal.measured
    params, opt_state = proposal.result()
    model_state = measured.model_state
    point = evaluated_params(solver, loss.model, old)
    if point is not old.params and jax.tree.leaves(model_state):
        # Batch statistics must be those of the parameters that will be evaluated with them.
        model_state = loss.measure(old.replace(params=point), step.batch, step.key).model_state
    new = old.replace(
        params=constrained(
            live_model(loss.model, old), conform(params, old.params, "The solver's parameters")
        ),
        model_state=model_state,
        opt_state=conform(opt_state, old.opt_state, "The optimizer's state"),
        terms=_updated_terms(loss.objective, old.terms, measured),
    )
    step, terms = step._replace(state=new), dict(new.terms)
    for name, teacher in teachers_of(loss.objective).items():
        if teacher.average:
            terms[name] = TermState(
                _moved_average(solver, teacher.average, terms[name].memory, step)
            )
    own = _moved_average(solver, average, new.average, step) if average and new.average else None
    return new.replace(terms=terms, average=own)


def evaluated_params(solver: Solver, model: Model, state: TrainState) -> PyTree:
    """Return the solver's result so far, under the model's constraints."""
    point = solver.evaluation_params(state.params, state.opt_state)
    return point if point is state.params else constrained(live_model(model, state), point)


def _updated_terms(
    objective: Objective, terms: dict[str, TermState], measured: Measurement
) -> dict[str, TermState]:
    terms, memories, grads = dict(terms), measured.memories, measured.totals.term_grads
    for name in sorted(memories.keys() | grads.keys()):
        old = terms[name]
        new = old._replace(memory=memories.get(name, old.memory))
        if optimizer := objective.terms[name].optimizer:
            updates, opt_state = optimizer_update(
                optimizer, grads[name], old.opt_state, old.params, {}
            )
            opt_state = conform(opt_state, old.opt_state, f"The optimizer's state of {name!r}")
            new = new._replace(params=optax.apply_updates(old.params, updates), opt_state=opt_state)
        # A term at mu = 0 may be NaN in a step that is otherwise good.
        terms[name] = select(stayed_finite(new, old), new, old)
    return terms


def _moved_average(
    solver: Solver, average: Schedule, old: AverageState, step: Step
) -> AverageState:
    """Move the average, and run it on the batch so that it has batch statistics of its own."""
    state, (params, model_state, updates) = step.state, old
    rate = average(updates + 1)

    @standard_promotion()
    def moved(mean: jax.Array, new: jax.Array) -> jax.Array:
        return jnp.where(rate == 1, new, mean + rate * (new - mean)).astype(mean.dtype)

    params = jax.tree.map(moved, params, evaluated_params(solver, step.loss.model, state))
    if jax.tree.leaves(model_state):  # the compiler drops all of this but the forward pass
        state = state.replace(params=params, model_state=model_state)
        model_state = step.loss.measure(state, step.batch, step.key).model_state
    return AverageState(params, model_state, updates + 1)
