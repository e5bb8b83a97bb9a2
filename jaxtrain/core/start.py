"""Make a first state, or fit a state in hand to a trainer."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jaxtrain.core import inspection, step
from jaxtrain.core.batch import Batch, as_batch, scattered, split_sources
from jaxtrain.core.broadcasts import refuse_outer_broadcasts
from jaxtrain.core.context import Context
from jaxtrain.core.keys import derive
from jaxtrain.core.measure import call, context_of, forward
from jaxtrain.core.model import Model
from jaxtrain.core.probe import first_signals
from jaxtrain.core.state import AverageState, ControllerState, TermState, TrainState
from jaxtrain.core.trees import PyTree, Scalar, as_arrays, conform, same_layout, widen

if TYPE_CHECKING:
    from jaxtrain.core.trainer import Trainer

# What init measures, it measures on at most this many rows, and fewer if rows are large.
SAMPLE_ROWS = 2048
_SAMPLE_NUMBERS = 2**20
_LEAST_SAMPLE_ROWS = 16


def start(
    trainer: Trainer,
    key: jax.Array,
    data: Any,
    mean_weight: Scalar | None = None,
    previous: TrainState | None = None,
    place: str = "the training data",
    batch_size: int | None = None,
) -> TrainState:
    """Check ``data`` and build a state, keeping from ``previous`` whatever still applies."""
    names = trainer.objective.sources
    own, sources = split_sources(as_batch(data, names), names)
    inspection.check_data(own, place, trainer.objective.missing_targets)
    model = _starting_model(trainer, own, previous)
    seen = inspection.check_for_terms(trainer, model, own, place, train=True)
    weight = inspection.mean_weight(seen, place) if mean_weight is None else mean_weight
    source_weights = check_sources(trainer, model, sources, train=True)

    rows = sample(own) | {name: sample(rows) for name, rows in sources.items()}
    first_step = 0 if previous is None else previous.step
    state = first_state(
        trainer, model, key, first_step, rows, weight, source_weights, True, batch_size
    )
    return state if previous is None else _carry_over(trainer, state, previous)


def check_sources(
    trainer: Trainer, model: Model, sources: dict[str, Batch], train: bool
) -> dict[str, PyTree]:
    """Check each source, and give its mean weight."""
    weights = {}
    for name, rows in sources.items():
        place = f"the source {name!r}"
        inspection.check_data(rows, place)
        seen = inspection.check_for_terms(trainer, model, rows, place, train, source=name)
        weights[name] = inspection.mean_weight(seen, place)
    return weights


def sample(batch: Batch) -> Batch:
    size = _SAMPLE_NUMBERS // inspection.numbers_per_row(batch["x"])
    return scattered(batch, min(SAMPLE_ROWS, max(_LEAST_SAMPLE_ROWS, size)))


def _starting_model(trainer: Trainer, data: Batch, previous: TrainState | None) -> Model:
    model = trainer.placement.state(trainer.model).replace(preprocess_fn=trainer.preprocess_fn)
    if previous is not None:
        model = model.replace(
            params=conform(previous.params, model.params, "state.params, against the model,"),
            state=conform(previous.model_state, model.state, "state.model_state"),
            statistics=previous.statistics,
        )
        if previous.statistics and trainer.preprocess_fn is None:
            raise ValueError(
                "This state was trained with preprocess=, which this trainer lacks. Pass the same "
                "preprocess=, or build the trainer from result.model, which carries it."
            )
    if trainer.preprocess and not model.statistics:
        model = model.replace(statistics=dict(trainer.preprocess.init(data)))
    return model


def first_state(
    trainer: Trainer,
    model: Model,
    key: jax.Array,
    first_step: Scalar,
    data: Batch,
    mean_weight: Scalar,
    source_weights: dict[str, Scalar],
    train: bool,
    batch_size: int | None = None,
) -> TrainState:
    """A state for ``model``; without ``train``, only the parts that evaluation needs."""
    frozen = {name: term.frozen for name, term in trainer.objective.terms.items()}
    build = trainer.compiled(_build, train=train, batch_size=batch_size)
    placement = trainer.placement
    rest = frozen, key, first_step, data, mean_weight, source_weights
    return placement.state(build(placement.state(model), *placement.arguments(rest)))


def _build(
    trainer: Trainer,
    model: Model,
    frozen: dict[str, PyTree],
    key: jax.Array,
    first_step: Scalar,
    data: Batch,
    mean_weight: Scalar,
    source_weights: dict[str, Scalar],
    train: bool,
    batch_size: int | None,
) -> TrainState:
    """Traced, so that the forward pass is compiled away unless something measures it."""
    objective = trainer.objective
    model = as_arrays(model)
    state = TrainState(
        step=jnp.asarray(first_step, jnp.int32),
        key=key,
        params=model.params,
        model_state=model.state,
        statistics=model.statistics,
        opt_state=None,
        rate_scale=_real(1),
        mu={name: _real(1) for name in objective.controllers},
        controllers={},
        terms={name: TermState(frozen=as_arrays(frozen[name])) for name in objective.terms},
        mean_weight=_real(mean_weight),
        source_mean_weights=jax.tree.map(_real, source_weights),
        average=None,
    )
    key = derive(key, "init")
    batch = step.device_batch(trainer, model, data)
    if train:
        batch = step.training_batch(trainer, state.replace(key=key), batch)[0]
    for name, term in objective.terms.items():
        if term.init or term.init_params:
            contexts, _ = forward(trainer, model, state, batch, key, train=train)
            ctx = context_of(name, contexts[objective.on.get(name)], state)
            state = state.replace(terms=state.terms | {name: _first_term_state(trainer, name, ctx)})
    refuse_outer_broadcasts(trainer, model, state, batch, train)
    if not train:
        return state

    signals = first_signals(trainer, state, batch, key, batch_size)
    mus, controllers = {}, {}
    for name, controller in objective.controllers.items():
        mu, memory = controller.init(signals[name])
        if jnp.shape(mu) != ():
            raise ValueError(f"mu of {name!r} has shape {jnp.shape(mu)}. Give a single number.")
        settings = jax.tree.map(_real, dict(controller.settings))
        mus[name], controllers[name] = _real(mu), ControllerState(settings, as_arrays(memory))
    state = dataclasses.replace(
        state,
        opt_state=as_arrays(trainer.optimizer.init(state.params)),
        mu=mus,
        controllers=controllers,
        average=AverageState(widen(state.params), model.state, jnp.int32(0))
        if trainer.average
        else None,
    )
    return trainer.placement.state(state)  # here too, so that no device ever holds all of it


def _real(value: Any) -> jax.Array:
    return jnp.asarray(value, jnp.result_type(float))


def _first_term_state(trainer: Trainer, name: str, ctx: Context) -> TermState:
    term, params, opt_state = trainer.objective.terms[name], None, None
    if term.init_params and term.optimizer:
        params = as_arrays(call(name, term.init_params, ctx))
        opt_state = term.optimizer.init(params)
    ctx = ctx.replace(term_params=params, key=derive(ctx.key, "memory"))
    memory = call(name, term.init, ctx) if term.init else None
    return as_arrays(TermState(memory, params, opt_state, ctx.frozen))


def _carry_over(trainer: Trainer, fresh: TrainState, previous: TrainState) -> TrainState:
    def keep(old: PyTree, new: PyTree) -> PyTree:
        return conform(old, new, "The state") if same_layout(old, new) else new

    mus, controllers = dict(fresh.mu), dict(fresh.controllers)
    for name, new in fresh.controllers.items():
        old = previous.controllers.get(name)
        if (
            old is not None
            and trainer.objective.controllers[name].feedback
            and same_layout(old, new)
            and all(old.settings[k] == new.settings[k] for k in new.settings)
        ):
            mus[name], controllers[name] = previous.mu[name], old
    terms = {
        name: keep(previous.terms.get(name, new)._replace(frozen=new.frozen), new)
        for name, new in fresh.terms.items()
    }
    same_optimizer = same_layout(previous.opt_state, fresh.opt_state)
    return dataclasses.replace(
        fresh,
        key=previous.key,
        opt_state=keep(previous.opt_state, fresh.opt_state),
        rate_scale=previous.rate_scale if same_optimizer else fresh.rate_scale,
        mu=mus,
        controllers=controllers,
        terms=terms,
        average=keep(previous.average, fresh.average),
    )
