"""The traced function that builds a first state."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxtrain.core.batch.rows import Batch, sample
from jaxtrain.core.keys import derive
from jaxtrain.core.model import Model
from jaxtrain.core.pytrees import PyTree, Scalar, as_arrays, widen
from jaxtrain.core.state import AverageState, ControllerState, TermState, TrainState
from jaxtrain.core.step.batch import device_batch
from jaxtrain.core.step.model_rules import require_masks
from jaxtrain.core.step.optax_adapter.calls import first_opt_state
from jaxtrain.core.step.stages import Stages
from jaxtrain.core.terms.context import Context
from jaxtrain.core.terms.term import Term, call_scorer
from jaxtrain.setup.broadcasting import refuse_broadcast_columns
from jaxtrain.setup.signals import first_signals, unmeasured_starts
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


def state_inputs(
    checks: TermChecks, key: jax.Array, rows: Batch, sources: dict[str, Batch]
) -> StateInputs:
    """Check the sources, and take a sample of them and of ``rows``."""
    scorers = checks.scorers.all.items()
    frozen = {n: s.frozen for n, s in scorers if isinstance(s, Term) or s.frozen is not None}
    samples = sample(rows) | {name: sample(each) for name, each in sources.items()}
    return StateInputs(checks.model, frozen, key, samples, checks.sources(sources))


def first_state(
    stages: Stages, inputs: StateInputs, train: bool, batch_size: int | None
) -> TrainState:
    """Build a state. Without ``train``, it has only the parts that evaluation needs.

    Compile this, so that the forward pass is dropped unless something measures it.
    """
    loss, objective, model = stages.loss, stages.loss.objective, as_arrays(inputs.model)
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
        average=None,
        frozen=model.frozen,
    )
    key = derive(inputs.key, "init")
    batch = device_batch(model, loss.scorers.sources, inputs.sample)
    if train:
        batch = stages.batch(state.replace(key=key), batch)[0]
    for name, term in objective.terms.items():
        if term.init or term.init_params:
            ctx = loss.forward(model, state, batch, key, train=train).of(name)
            state = state.replace(terms=state.terms | {name: _term_state(name, term, ctx)})
    if model.rules.mask:
        require_masks(loss.forward(model, state, batch, key, train=train))
    refuse_broadcast_columns(loss, model, state, batch, train)
    if not train:
        return state

    if (starts := unmeasured_starts(objective)) is None:
        signals = first_signals(loss, state, batch, key, batch_size)
        starts = {name: objective.controllers[name].init(each) for name, each in signals.items()}
    mus, controllers = {}, {}
    for name, (mu, memory) in starts.items():
        if jnp.shape(mu) != ():
            raise ValueError(f"mu of {name!r} has shape {jnp.shape(mu)}. Give a single number.")
        settings = jax.tree.map(_real, dict(objective.controllers[name].settings))
        mus[name], controllers[name] = _real(mu), ControllerState(settings, memory)
    average = AverageState(widen(state.params), state.model_state, jnp.int32(0))
    state = dataclasses.replace(
        state,
        opt_state=stages.solver.init(state.params),
        mu=mus,
        controllers=controllers,
        average=average if stages.average else None,
    )
    return as_arrays(state)


def _real(value: Any) -> jax.Array:
    return jnp.asarray(value, jnp.result_type(float))


def _term_state(name: str, term: Term, ctx: Context) -> TermState:
    params = opt_state = None
    if term.init_params and term.optimizer:
        params = as_arrays(call_scorer(name, term.init_params, ctx))
        opt_state = first_opt_state(term.optimizer, params)
    ctx = ctx.replace(term_params=params, key=derive(ctx.key, "memory"))
    memory = call_scorer(name, term.init, ctx) if term.init else None
    return as_arrays(TermState(memory, params, opt_state, ctx.scope.frozen))
