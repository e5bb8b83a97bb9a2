"""Measure what controllers see before the first step."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxtrain.core.batch.rows import Batch, random_subset, row_count, split_sources, take
from jaxtrain.core.batch.whole import unpacked
from jaxtrain.core.model import preprocess_batch
from jaxtrain.core.pytrees import PyTree
from jaxtrain.core.state import TrainState, live_model
from jaxtrain.core.step.loss import Loss
from jaxtrain.core.step.stages import Stages
from jaxtrain.core.terms.controller import NormFn, Signals, with_norms
from jaxtrain.core.terms.objective import Objective

_MOST_BATCHES = 8
_MOST_OUTPUTS = 2**26  # of a sample that is larger than a batch, such as the logits of all tokens


def unmeasured_starts(objective: Objective) -> dict[str, PyTree] | None:
    """Return each rule's first mu and memory, if none needs a forward pass for them."""
    rules, nothing = objective.controllers, dict[str, jax.Array]()
    if any(rule.feedback and rule.constant is None for rule in rules.values()):
        return None
    with contextlib.suppress(KeyError):  # a user's schedule may start from a measurement
        shared = nothing, nothing, nothing.__getitem__, rules
        return {name: rules[name].init(Signals(name, jnp.int32(0), *shared)) for name in rules}
    return None


def measured_starts(
    stages: Stages, state: TrainState, sample: Batch, key: jax.Array, batch_size: int | None
) -> dict[str, PyTree]:
    """Return each rule's first mu and memory.

    They are measured on the whole sample, but on batches of it where the batch size matters. It
    does for a term that compares rows, whose bias falls with their number, and for sums.
    """
    loss, objective = stages.loss, stages.loss.objective
    own, sources = split_sources(sample, loss.scorers.sources)
    if batch_size and batch_size < row_count(own) and objective.controllers:
        own = random_subset(own, max(batch_size, _rows_that_fit(loss, state, sample, key)))
        sample = own | sources
    # The sample's own mean weight, so that a ratio to a scalar term is not skewed by sampling.
    seen = preprocess_batch(live_model(loss.model, state), unpacked(own))
    weight = seen.get("weight", jnp.ones(1)).mean()
    state = state.replace(mean_weight=jnp.where(weight > 0, weight, 1))
    size = min(batch_size or row_count(own), row_count(own))

    def over_batches(fn: Callable[[Batch], PyTree]) -> PyTree:
        if size == row_count(own):
            return fn(sample)
        count = min(_MOST_BATCHES, row_count(own) // size)
        rows = jax.random.permutation(key, row_count(own))[: count * size].reshape(count, size)
        each = jax.vmap(lambda rows: fn(take(own, rows) | sources))(rows)
        return jax.tree.map(jnp.mean, each)

    def means(batch: Batch) -> dict[str, jax.Array]:
        """In full precision, in which a term that starts at 0 is not rounded away from it."""
        forward = dataclasses.replace(loss.forward, precision=None)
        return dataclasses.replace(loss, forward=forward).measure(state, batch, key).totals.means

    def batch_norms(names: list[str]) -> dict[str, jax.Array]:
        return over_batches(lambda batch: loss.grad_norms(state, batch, key, names))

    def starts(names: list[str], norm: NormFn) -> dict[str, PyTree]:
        shared = terms, terms, norm, rules, curvatures
        return {n: rules[n].init(Signals(n, jnp.int32(0), *shared)) for n in names}

    curvatures = dict.fromkeys(stages.solver.curved_terms(objective, objective.terms), jnp.ones(()))
    coupled = {name for name, term in objective.terms.items() if term.couples_rows}
    terms, rules = means(sample), objective.controllers
    if coupled:
        terms |= {name: value for name, value in over_batches(means).items() if name in coupled}
    batched = [name for name in rules if name in coupled or objective.reduction == "sum"]
    whole_norms = functools.partial(loss.grad_norms, state, sample, key)
    return with_norms(functools.partial(starts, batched), batch_norms) | with_norms(
        functools.partial(starts, [name for name in rules if name not in batched]), whole_norms
    )


def _rows_that_fit(loss: Loss, state: TrainState, sample: Batch, key: jax.Array) -> int:
    model = live_model(loss.model, state)
    outputs = jax.eval_shape(lambda: loss.forward(model, state, sample, key, train=True).own.output)
    size = sum(leaf.size for leaf in jax.tree.leaves(outputs))
    return _MOST_OUTPUTS * row_count({"x": sample["x"]}) // max(size, 1)
