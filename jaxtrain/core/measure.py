"""One forward pass, and every term and metric on it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from jaxtrain.core.batch import Batch, row_count, split_sources, with_row_axis
from jaxtrain.core.context import Context, weighted_sum
from jaxtrain.core.keys import derive
from jaxtrain.core.model import Model
from jaxtrain.core.state import TermState, TrainState
from jaxtrain.core.term import Metric
from jaxtrain.core.trees import PyTree, Scalar, conform, widen

if TYPE_CHECKING:
    from jaxtrain.core.trainer import Trainer


class Totals(NamedTuple):
    """The part of a measurement that adds up over the parts of a batch."""

    loss: jax.Array
    values: dict[str, jax.Array]  # each term as it enters the loss
    means: dict[str, jax.Array]  # the same under the mean reduction
    parts: dict[str, jax.Array]  # the values times their weights
    sums: dict[str, PyTree]
    weight: jax.Array
    vetoes: jax.Array
    term_grads: dict[str, PyTree]


class Measurement(NamedTuple):
    totals: Totals
    model_state: PyTree
    memories: dict[str, PyTree]


def measure(
    trainer: Trainer,
    model: Model,
    state: TrainState,
    batch: Batch,
    key: jax.Array,
    *,
    train: bool,
    share: float = 1.0,
) -> Measurement:
    """Evaluate the objective on ``batch``, which holds ``share`` of the step's rows."""
    objective = trainer.objective
    contexts, model_state = forward(trainer, model, state, batch, key, train=train)
    own = contexts[None]
    weight = own.weight.sum()
    mus = objective.weights(state.step, state.mu)

    values, means, memories, term_grads, vetoes = {}, {}, {}, {}, []
    sums: dict[str, PyTree] = {}
    for name, term in objective.terms.items():
        ctx = context_of(name, contexts[objective.on.get(name)], state)
        ctx = _gate(ctx, mus[name])
        # Every value is an estimate for the whole batch, so a part's sum is scaled up.
        scale = share if objective.reduction == "sum" and name not in objective.on else 1.0
        ctx = ctx.replace(_divisor=ctx._divisor * scale)
        if term.update:
            memory = call(name, term.update, ctx)
            memories[name] = conform(memory, ctx.memory, f"The memory of {name!r}")
            ctx = ctx.replace(memory=memories[name])
        raw = rows_or_scalar(name, term.value, ctx)
        value = ctx.reduce(raw) if raw.ndim else raw
        summed = raw.ndim == 1 and train and objective.reduction == "sum"
        mean = scale * value / row_count(ctx.batch) if summed else value
        own_rows = raw.ndim == 1 and name not in objective.on
        values[name], means[name] = share * value, share * mean
        sums[name] = weighted_sum(ctx.batch, raw) if own_rows else _times(weight, mean)
        if term.optimizer and train:
            term_grads[name] = _own_gradient(name, term.value, ctx, share)
        if term.veto and train:
            vetoes.append(jnp.any(call(name, term.veto, ctx)))

    parts = {name: _times(mus[name], values[name]) for name in values}
    loss = jnp.asarray(sum(parts.values()))
    sums["loss"] = sum(_times(mus[name], sums[name]) for name in values)
    for name, metric in trainer.step_metrics.items():
        sums[name] = _metric_sum(name, metric, context_of(name, own, state), weight)
    veto_count = jnp.array(vetoes, jnp.int32).sum()
    totals = Totals(loss, values, means, parts, sums, weight, veto_count, term_grads)
    return Measurement(totals, model_state, memories)


def forward(
    trainer: Trainer,
    model: Model,
    state: TrainState,
    batch: Batch,
    key: jax.Array,
    *,
    train: bool,
    with_sources: bool = True,
) -> tuple[dict[str | None, Context], PyTree]:
    """Run the model on the batch's own rows (under None) and on each source.

    Only the batch's own rows change the model's state.
    """
    objective = trainer.objective
    dtype = trainer.precision if train else None

    def task_fn(ctx: Context) -> jax.Array:
        ctx = context_of("task", ctx.replace(key=key), state)
        return rows_or_scalar("task", objective.terms["task"].value, ctx)

    def expected_fn(ctx: Context) -> jax.Array:
        if (expected := objective.terms["task"].expected) is None:
            raise ValueError(
                "The task does not say which mean of 'y' an output stands for. Use a loss from "
                "jt.losses, or wrap yours as jt.Term(loss, expected=lambda ctx: ...)."
            )
        return call("task", expected, context_of("task", ctx.replace(key=key), state))

    def run(rows: Batch, stream: str, mean_weight: jax.Array) -> tuple[Context, PyTree]:
        rows, model_key = trainer.placement.rows(rows), derive(key, stream)
        output, model_state, features = model.forward(
            rows["x"], model_key, train=train, dtype=dtype, batch=rows
        )
        raw, rows = rows, model.preprocess(rows) | {"x": rows["x"]}
        ctx = Context(
            output=jax.tree.map(functools.partial(_by_row, rows), widen(output)),
            batch=rows,
            params=model.params,
            features=widen(features),
            key=key,
            step=state.step,
            train=train,
            uses_exposure=objective.terms["task"].uses_exposure,
            _model=model,
            _raw_batch=raw,
            _model_key=model_key,
            _dtype=dtype,
            _task_fn=task_fn,
            _expected_fn=expected_fn,
            _divisor=_divisor(rows, mean_weight, objective.reduction, train),
        )
        return ctx, model_state

    own_rows, sources = split_sources(batch, objective.sources if with_sources else ())
    own, model_state = run(own_rows, "model", state.mean_weight)
    contexts: dict[str | None, Context] = {None: own}
    for name, rows in sources.items():
        contexts[name] = run(rows, f"model/{name}", state.source_mean_weights[name])[0]
    return contexts, model_state


def own_context(trainer: Trainer, model: Model, state: TrainState, rows: Batch) -> Context:
    """The context of rows that come without sources, in evaluation mode."""
    key = jax.random.key(0)
    return forward(trainer, model, state, rows, key, train=False, with_sources=False)[0][None]


def context_of(name: str, ctx: Context, state: TrainState) -> Context:
    """``ctx`` with the key, memory and parameters of one term or metric."""
    own, key = state.terms.get(name, TermState()), derive(ctx.key, f"term/{name}")
    return ctx.replace(key=key, memory=own.memory, term_params=own.params, frozen=own.frozen)


def call(name: str, fn: Callable[[Context], PyTree], ctx: Context) -> PyTree:
    """Call a user's function, and say whose it was if it fails."""
    try:
        return fn(ctx)
    except KeyError as error:
        raise ValueError(
            f"{name!r} needs the key {error}. The data has {sorted(ctx.batch)} and the model's "
            f"features are {sorted(ctx.features)}. Add the key, or correct its spelling."
        ) from error
    except Exception as error:
        error.add_note(f"Raised while evaluating {name!r}.")
        raise


def _by_row(batch: Batch, output: jax.Array) -> jax.Array:
    """Restore the row axis of a squeezed single row, and cut the gradient of zero-weight rows."""
    rows = row_count(batch)
    output = with_row_axis(output, rows)
    if "weight" not in batch or output.shape[:1] != (rows,):
        return output
    counts = (batch["weight"] != 0).reshape(-1, *[1] * (output.ndim - 1))
    return jnp.where(counts, output, jax.lax.stop_gradient(output))


def _divisor(batch: Batch, mean_weight: jax.Array, reduction: str, train: bool) -> Scalar:
    rows = 1 if train and reduction == "sum" else row_count(batch)
    if "weight" not in batch:
        return rows
    if train:  # the batch's own total would cancel the weights of a small batch
        return rows * mean_weight
    total = batch["weight"].sum()
    return jnp.where(total > 0, total, 1)


def _gate(ctx: Context, mu: Scalar) -> Context:
    """At mu = 0, cut the term's gradient at its inputs: masking its value leaves 0 * NaN."""
    if isinstance(mu, int | float) and mu != 0:
        return ctx
    output, params, features = jax.tree.map(
        lambda a: jnp.where(mu != 0, a, jax.lax.stop_gradient(a)),
        (ctx.output, ctx.params, ctx.features),
    )
    return ctx.replace(output=output, params=params, features=features)


def _times(factor: Scalar, value: jax.Array) -> jax.Array:
    """The product, with 0 * NaN taken as 0."""
    return jnp.where(factor != 0, factor * value, 0)


def _as_float(value: PyTree) -> jax.Array:
    value = jnp.asarray(value)
    return value.astype(jnp.promote_types(value.dtype, jnp.float32))


def rows_or_scalar(name: str, fn: Callable[[Context], PyTree], ctx: Context) -> jax.Array:
    value, rows = call(name, fn, ctx), row_count(ctx.batch)
    if not (hasattr(value, "shape") or isinstance(value, int | float)):
        raise TypeError(
            f"{name!r} returned {type(value).__name__}. Return an array of shape [rows] or []."
        )
    if jnp.shape(value) not in ((), (rows,)):
        raise ValueError(
            f"{name!r} returned shape {jnp.shape(value)}, but must return one value a row, "
            f"({rows},), or a scalar, (). Reduce the other axes, as in .mean(axis=-1), and check "
            f"that no ({rows}, 1) array met a ({rows},) one."
        )
    return _as_float(value)


def _own_gradient(name: str, fn: Callable[[Context], PyTree], ctx: Context, part: float) -> PyTree:
    def value_at(params: PyTree) -> jax.Array:
        raw = rows_or_scalar(name, fn, ctx.replace(term_params=params))
        return part * (ctx.reduce(raw) if raw.ndim else raw)

    return jax.grad(value_at)(ctx.term_params)


def _metric_sum(name: str, metric: Metric, ctx: Context, weight: jax.Array) -> PyTree:
    if metric.finish is None:
        raw = rows_or_scalar(name, metric.value, ctx)
        return weighted_sum(ctx.batch, raw) if raw.ndim else _times(weight, raw)
    return jax.tree.map(functools.partial(weighted_sum, ctx.batch), row_arrays(name, metric, ctx))


def row_arrays(name: str, fn: Callable[[Context], PyTree], ctx: Context) -> PyTree:
    raw = jax.tree.map(_as_float, call(name, fn, ctx))
    if any(leaf.shape[:1] != (row_count(ctx.batch),) for leaf in jax.tree.leaves(raw)):
        raise ValueError(
            f"{name!r} returned shapes {jax.tree.map(jnp.shape, raw)}. Here it must return arrays "
            f"of shape [rows, ...]."
        )
    return raw
