"""The training step and the evaluation step."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import optax

from jaxtrain.core.accumulate import over_parts
from jaxtrain.core.batch import Batch, as_batch, split_sources
from jaxtrain.core.keys import derive
from jaxtrain.core.measure import Measurement, Totals, measure
from jaxtrain.core.model import Model
from jaxtrain.core.state import AverageState, StepInfo, TermState, TrainState
from jaxtrain.core.steering import update_mu
from jaxtrain.core.trees import PyTree, all_finite, cast_like, conform, select, stayed_finite, widen

if TYPE_CHECKING:
    from jaxtrain.core.trainer import Trainer


def train_step(
    trainer: Trainer,
    state: TrainState,
    data: Any,
    *,
    guard: bool = True,
    due: Collection[str] | None = None,
) -> tuple[TrainState, StepInfo]:
    """One update. Without ``guard`` it is made even if ``info.applied`` is false.

    The driver drops the guard when a bad step would end the run anyway, and replays instead. A
    non-finite gradient then shows as a NaN parameter, not in ``info``: that costs no pass over
    the gradient, and the driver looks at the parameters once for a whole run of steps.
    """
    batch, key = training_batch(trainer, state, data)
    grads, (totals, model_state, memories) = differentiate(trainer, state, batch, key)
    finite = jnp.isfinite(totals.loss) & stayed_finite(model_state, state.model_state)
    info = report(trainer, state, totals, finite & all_finite(grads) if guard else finite)

    def value_fn(params: PyTree) -> jax.Array:
        return totals_at(trainer, state, batch, key, params).loss

    updates, opt_state = optax.with_extra_args_support(trainer.optimizer).update(
        grads, state.opt_state, state.params, value=totals.loss, grad=grads, value_fn=value_fn
    )
    updates = jax.tree.map(lambda u: state.rate_scale.astype(u.dtype) * u, updates)
    params = optax.apply_updates(state.params, updates)
    if not guard:
        params = jax.tree.map(lambda p, g: jnp.where(jnp.isfinite(g), p, jnp.nan), params, grads)
    new = dataclasses.replace(
        state,
        params=params,
        model_state=model_state,
        opt_state=conform(opt_state, state.opt_state, "The optimizer's state"),
        terms=_update_terms(trainer, state, memories, totals.term_grads),
    )
    new = dataclasses.replace(new, average=_update_average(trainer, new, batch, key))
    if guard:
        new = select(info.applied, new, state)

    # At the new parameters: keeping the old ones for a cond would copy them in every step.
    grad_norm = grad_norm_fn(trainer, state.replace(params=new.params), batch, key)
    new = dataclasses.replace(new, step=state.step + 1)
    return update_mu(trainer, new, totals.means, totals.parts, grad_norm, info.applied, due), info


def skip(trainer: Trainer, state: TrainState) -> TrainState:
    """The state after a step that is not applied: only the count and the schedules move."""
    state = dataclasses.replace(state, step=state.step + 1)
    unmeasured = dict.fromkeys(trainer.objective.terms, jnp.zeros(()))
    return update_mu(
        trainer, state, unmeasured, unmeasured, unmeasured.__getitem__, jnp.array(False), due=()
    )


def eval_step(trainer: Trainer, model: Model, state: TrainState, data: Any) -> StepInfo:
    batch = device_batch(trainer, model, data)
    totals = measure(trainer, model, state, batch, jax.random.key(0), train=False).totals
    info = report(trainer, state, totals, jnp.isfinite(totals.loss))
    return dataclasses.replace(info, applied=jnp.array(False))


def device_batch(trainer: Trainer, model: Model, data: Any) -> Batch:
    names = trainer.objective.sources
    own, sources = split_sources(as_batch(data, names), names)
    return device_rows(model, own) | {n: device_rows(model, rows) for n, rows in sources.items()}


def device_rows(model: Model, rows: Batch) -> Batch:
    """``rows`` as terms see them: JAX arrays, with images and weights as floats."""
    rows = jax.tree.map(jnp.asarray, rows) | {"x": model.inputs(rows["x"])}
    if "weight" in rows:
        rows["weight"] = widen(rows["weight"] * 1.0)
    return rows


def training_batch(trainer: Trainer, state: TrainState, data: Any) -> tuple[Batch, jax.Array]:
    """The augmented batch, and the key from which this step's draws derive."""
    key = derive(state.key, "step", state.step)
    batch = device_batch(trainer, trainer.model, data)
    if trainer.augment is None:
        return batch, key
    own, sources = split_sources(batch, trainer.objective.sources)
    augmented = trainer.augment(derive(key, "augment"), dict(own))
    if not isinstance(augmented, Mapping) or not augmented.keys() >= own.keys():
        raise TypeError(
            f"augment must return a batch with all of the keys {sorted(own)}, such as "
            f"{{**batch, 'x': new_x}}."
        )
    return as_batch(augmented) | sources, key


def differentiate(
    trainer: Trainer,
    state: TrainState,
    batch: Batch,
    key: jax.Array,
    of: Callable[[Totals], jax.Array] | None = lambda totals: totals.loss,
) -> tuple[PyTree, Measurement]:
    """Measure the batch in training mode, with the gradient ``of`` one of its totals."""
    own, sources = split_sources(batch, trainer.objective.sources)

    def part_fn(
        model_state: PyTree, rows: Batch, key: jax.Array, share: float
    ) -> tuple[PyTree, Measurement]:
        def value_at(params: PyTree) -> tuple[jax.Array | None, Measurement]:
            model = live_model(trainer, state).replace(params=params, state=model_state)
            found = measure(trainer, model, state, rows | sources, key, train=True, share=share)
            return of(found.totals) if of else None, found

        if of is None:
            return value_at(state.params)
        grads, found = jax.grad(value_at, has_aux=True)(state.params)
        # JAX's gradient of a complex parameter is the conjugate of the direction of ascent.
        return jax.tree.map(jnp.conj, grads), found

    return over_parts(part_fn, trainer.accumulate, state.model_state, own, key)


def totals_at(
    trainer: Trainer, state: TrainState, batch: Batch, key: jax.Array, params: PyTree
) -> Totals:
    return differentiate(trainer, state.replace(params=params), batch, key, of=None)[1].totals


def term_gradient(
    trainer: Trainer, state: TrainState, batch: Batch, key: jax.Array, name: str
) -> PyTree:
    """The gradient of one unweighted term. With the others at mu = 0, none can leak a NaN."""
    mus: PyTree = {other: float(other == name) for other in trainer.objective.terms}
    alone = dataclasses.replace(state, mu=mus)  # with "task", which overrides the task's weight
    return differentiate(trainer, alone, batch, key, of=lambda totals: totals.values[name])[0]


def grad_norm_fn(
    trainer: Trainer, state: TrainState, batch: Batch, key: jax.Array
) -> Callable[[str], jax.Array]:
    return lambda name: optax.tree.norm(widen(term_gradient(trainer, state, batch, key, name)))


def live_model(trainer: Trainer, state: TrainState) -> Model:
    return trainer.model.replace(
        params=state.params,
        state=state.model_state,
        statistics=state.statistics,
        preprocess_fn=trainer.preprocess_fn,
        columns=state.columns,
    )


def report(trainer: Trainer, state: TrainState, totals: Totals, finite: jax.Array) -> StepInfo:
    summary = trainer.summarize(totals.sums, totals.weight)
    return StepInfo(
        loss=totals.loss,
        terms=totals.values,
        mu=state.mu,
        metrics={name: summary[name] for name in trainer.step_metrics},
        finite=finite,
        applied=finite & (totals.vetoes == 0),
        sums=totals.sums,
        weight=totals.weight,
    )


def _update_terms(
    trainer: Trainer, state: TrainState, memories: dict[str, PyTree], grads: dict[str, PyTree]
) -> dict[str, TermState]:
    terms = dict(state.terms)
    for name in sorted(memories.keys() | grads.keys()):
        old = terms[name]
        new = old._replace(memory=memories.get(name, old.memory))
        if optimizer := trainer.objective.terms[name].optimizer:
            updates, opt_state = optimizer.update(grads[name], old.opt_state, old.params)
            opt_state = conform(opt_state, old.opt_state, f"The optimizer's state of {name!r}")
            new = new._replace(params=optax.apply_updates(old.params, updates), opt_state=opt_state)
        # A term at mu = 0 may be NaN in a step that is otherwise good.
        terms[name] = select(stayed_finite(new, old), new, old)
    return terms


def _update_average(
    trainer: Trainer, state: TrainState, batch: Batch, key: jax.Array
) -> AverageState | None:
    """Move the average, and run it on the batch so that it has batch statistics of its own."""
    if trainer.average is None or state.average is None:
        return None
    updates = state.average.updates + 1
    rate = trainer.average(updates)
    params = jax.tree.map(
        lambda mean, new: jnp.where(rate == 1, new, mean + rate * (new - mean)).astype(mean.dtype),
        state.average.params,
        state.params,
    )
    model_state = state.average.model_state
    if jax.tree.leaves(model_state):  # the compiler drops all of this but the forward pass
        averaged = state.replace(params=cast_like(params, state.params), model_state=model_state)
        model_state = differentiate(trainer, averaged, batch, key, of=None)[1].model_state
    return AverageState(params, model_state, updates)
