"""The traced function that builds a first state."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxtrain.core.batch.rows import Batch, sample
from jaxtrain.core.keys import derive
from jaxtrain.core.model import Model, with_masters
from jaxtrain.core.pytrees import PyTree, Scalar, as_arrays, widen
from jaxtrain.core.state import ControllerState, TermState, TrainState, first_average
from jaxtrain.core.step.batch import require_steady
from jaxtrain.core.step.model_rules import refuse_probabilities, require_masks
from jaxtrain.core.step.optax_adapter.calls import first_opt_state
from jaxtrain.core.step.stages import Stages
from jaxtrain.core.terms.context import Context
from jaxtrain.core.terms.objective import teachers_of
from jaxtrain.core.terms.term import Term, call_scorer
from jaxtrain.setup.broadcasting import refuse_broadcast_columns
from jaxtrain.setup.signals import measured_starts, unmeasured_starts
from jaxtrain.setup.term_checks import TermChecks


class StateInputs(NamedTuple):
    """The arrays from which ``first_state`` builds a state."""

    model: Model
    frozen: dict[str, PyTree]  # by term or metric
    key: jax.Array
    sample: Batch  # with its sources
    source_mean_weights: dict[str, Scalar]
    mean_weight: Scalar = 1.0
    step: Scalar = 0
    mask_means: dict[str, Scalar] | None = None


def state_inputs(
    checks: TermChecks, key: jax.Array, rows: Batch, sources: dict[str, Batch]
) -> StateInputs:
    """Check the sources, and take a sample of them and of ``rows``."""
    samples = sample(rows) | {name: sample(each) for name, each in sources.items()}
    return StateInputs(checks.model, checks.scorers.frozen, key, samples, checks.sources(sources))


def first_state(
    stages: Stages, inputs: StateInputs, train: bool, batch_size: int | None
) -> TrainState:
    """Build a state. Without ``train``, it has only the parts that evaluation needs.

    Compile this, so that the forward pass is dropped unless something measures it.
    """
    loss, objective, model = stages.loss, stages.loss.objective, as_arrays(inputs.model)
    model = with_masters(model, widen(model.params)) if train else model
    state = TrainState(
        step=jnp.asarray(inputs.step, jnp.int32),
        key=inputs.key,
        params=model.params,
        model_state=model.state,
        statistics=model.statistics,
        opt_state=None,
        rate_scale=_real(1),
        mu={name: _real(1) for name in objective.controllers},
        controllers={},
        terms={name: TermState(frozen=as_arrays(each)) for name, each in inputs.frozen.items()},
        mean_weight=_real(inputs.mean_weight),
        source_mean_weights=jax.tree.map(_real, inputs.source_mean_weights),
        mask_means=jax.tree.map(_real, inputs.mask_means or {}),
        average=None,
        frozen=model.frozen,
    )
    key = derive(inputs.key, "init")
    for name, teacher in teachers_of(objective).items():
        if teacher.average:
            state = state.replace(terms=state.terms | {name: TermState(first_average(state))})
    if stages.prepare:
        require_steady(stages.prepared, inputs.sample, key)
    if train:
        batch = stages.batch(state.replace(key=key), inputs.sample)[0]
    else:
        batch = stages.prepared(inputs.sample, key)
    for name, term in objective.terms.items():
        if term.init or term.init_params:
            ctx = loss.forward(model, state, batch, key, train=train).of(name)
            state = state.replace(terms=state.terms | {name: _term_state(name, term, ctx)})
    if model.rules.mask or model.rules.may_give_probabilities:
        contexts = loss.forward(model, state, batch, key, train=train)
        require_masks(contexts)
        refuse_probabilities(contexts)
    refuse_broadcast_columns(loss, model, state, batch, train)
    if not train:
        return state

    if (starts := unmeasured_starts(objective)) is None:
        starts = measured_starts(stages, state, batch, key, batch_size)
    mus, controllers = {}, {}
    for name, (mu, memory) in starts.items():
        if jnp.shape(mu) != ():
            raise ValueError(f"mu of {name!r} has shape {jnp.shape(mu)}. Give a single number.")
        settings = jax.tree.map(_real, dict(objective.controllers[name].settings))
        mus[name], controllers[name] = _real(mu), ControllerState(settings, memory)
    state = dataclasses.replace(
        state,
        opt_state=stages.solver.init(state.params),
        mu=mus,
        controllers=controllers,
        average=first_average(state) if stages.average else None,
    )
    return as_arrays(state)


def _real(value: Any) -> jax.Array:
    return jnp.asarray(value, jnp.result_type(float))


def _term_state(name: str, term: Term, ctx: Context) -> TermState:
    params = opt_state = None
    if term.init_params and term.optimizer:
        params = as_arrays(widen(call_scorer(name, term.init_params, ctx)))
        opt_state = first_opt_state(term.optimizer, params)
    ctx = ctx.replace(term_params=params, key=derive(ctx.key, "memory"))
    memory = call_scorer(name, term.init, ctx) if term.init else None
    return as_arrays(TermState(memory, params, opt_state, ctx.scope.frozen))
