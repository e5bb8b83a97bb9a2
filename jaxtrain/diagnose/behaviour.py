"""What the model and the terms do with their rows, found by changing one thing at a time."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxtrain.core.batch.rows import Batch, row_count, split_sources, take
from jaxtrain.core.jaxprs import needed_leaves
from jaxtrain.core.pytrees import PyTree, is_float
from jaxtrain.core.state import TrainState, live_model
from jaxtrain.core.step.contexts import Contexts
from jaxtrain.core.step.stages import Stages
from jaxtrain.core.terms.context import Context
from jaxtrain.core.terms.term import rows_or_scalar
from jaxtrain.diagnose.findings import Finding
from jaxtrain.diagnose.trial import Trial

_LARGEST_LABEL = 2**20  # beyond this, a group's label is taken for the code of a text


def rows_and_keys(trial: Trial) -> Iterator[Finding]:
    state, batch = trial.nudged, trial.batch
    own, sources = split_sources(batch, trial.programs.scorers.sources)
    halved = _first_half_twice(own) | {n: _first_half_twice(rows) for n, rows in sources.items()}
    run = trial.programs.compiled(_evaluated)
    (output, redrawn, terms), (other_output, _, other_terms) = (
        jax.device_get(run(state, rows)) for rows in (batch, halved)
    )
    if _differ(output, redrawn):
        yield Finding(
            "warning",
            "random_evaluation",
            None,
            "The model's output in evaluation depends on a random draw, so validation and "
            "predictions are noisy. Turn dropout and sampling off when train is false. A plain "
            "function gets that flag if it has an argument named train.",
        )
    if _differ(*map(_first_half, (output, other_output))):
        yield Finding(
            "warning",
            "mixes_rows",
            None,
            "In evaluation, the model's output for a row depends on the other rows of its batch. "
            "Give batch norm its running averages there, and look for a mean or a softmax over "
            "axis 0.",
        )
        return
    for name, rows in terms.items():
        if _differ(_first_half(rows), _first_half(other_terms[name])):
            yield Finding(
                "warning",
                "mixes_rows",
                name,
                f"{name!r} gives a value for each row, but that value depends on other rows, so "
                f"row weights, accumulate and the batch size change its meaning. Look for a mean "
                f"or a softmax over axis 0. If it is on purpose, declare it: jt.Term(fn, "
                f"couples_rows=True).",
            )


def group_codes(trial: Trial) -> Iterator[Finding]:
    """Text labels are hashed, so a term must give the same if they are numbered from 0 instead."""
    group = np.asarray(trial.batch.get("group", 0))
    if np.abs(group.astype(float)).max() <= _LARGEST_LABEL:
        return
    numbered = trial.batch | {"group": np.unique(group, return_inverse=True)[1].astype(group.dtype)}
    run = trial.programs.compiled(_stateless_values)
    coded, plain = (jax.device_get(run(trial.nudged, rows)) for rows in (trial.batch, numbered))
    for name in coded:
        if _differ(plain[name], coded[name]):
            yield Finding(
                "warning",
                "group_codes",
                name,
                f"{name!r} uses the values in 'group' as numbers, but text labels reach it as "
                f"arbitrary codes. Use jt.penalties.membership, or number the groups yourself with "
                f"numpy.unique(group, return_inverse=True).",
            )


def weights_applied_twice(trial: Trial) -> Iterator[Finding]:
    if "weight" not in trial.batch:
        return
    run, doubled = trial.programs.compiled(_evaluated), {"weight": 2 * trial.batch["weight"]}
    once, twice = (run(trial.nudged, trial.batch | change)[2] for change in ({}, doubled))
    for name, rows in jax.device_get(once).items():
        if rows.any() and not _differ(2 * rows, np.asarray(twice[name])):
            yield Finding(
                "warning",
                "weighted_twice",
                name,
                f"{name!r} multiplies each row's value by its weight, which jaxtrain does too, so "
                f"the weights are squared. Return the unweighted values.",
            )


def _stateless_values(stages: Stages, state: TrainState, data: Batch) -> PyTree:
    """A term with a memory may hold the codes in it."""
    contexts, scorers = _contexts(stages, state, data, state.key), stages.loss.scorers.on(None)
    return {n: s.value(contexts.of(n)) for n, s in scorers.items() if not getattr(s, "init", None)}


def _evaluated(stages: Stages, state: TrainState, data: Batch) -> PyTree:
    """The output under two keys, and the terms and metrics that should treat rows apart."""
    first, second = (_contexts(stages, state, data, jax.random.key(n)) for n in (0, 1))
    apart = {n: term for n, term in stages.loss.objective.terms.items() if not term.couples_rows}
    values = {
        name: rows_or_scalar(name, term.value, first.of(name)) for name, term in apart.items()
    }
    return first.own.output, second.own.output, {n: v for n, v in values.items() if v.ndim}


def _contexts(stages: Stages, state: TrainState, data: Batch, key: jax.Array) -> Contexts:
    model = live_model(stages.loss.model, state)
    batch = stages.prepared(data, jax.random.key(0))
    return stages.loss.forward(model, state, batch, key, train=False)


def _first_half_twice(batch: Batch) -> Batch:
    rows = row_count(batch)
    return take(batch, np.arange(rows) % max(1, rows // 2))


def _first_half(tree: PyTree) -> PyTree:
    return [a[: len(a) // 2] for a in jax.tree.leaves(tree) if a.ndim]


def _differ(one: PyTree, other: PyTree) -> bool:
    pairs = zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True)
    with np.errstate(invalid="ignore"):
        return any(
            (np.abs(a - b) > 1e-4 * np.abs(a).max(initial=0)).any() for a, b in pairs if is_float(a)
        )


def squashed_output(trial: Trial) -> Iterator[Finding]:
    """Report a task that takes logits, if the output is never negative for random parameters."""
    output = trial.programs.compiled(_output_range)(trial.nudged, trial.batch)
    if output is None or not (output["takes_logits"] and output["least"] >= 0 < output["most"]):
        return
    if output["most"] <= 1 + 1e-5:
        yield Finding(
            "error",
            "probabilities",
            "task",
            "The model gives probabilities, but the task takes logits and would apply a softmax or "
            "sigmoid to them again. Remove the last softmax or sigmoid. After training, "
            "jt.expected gives the probabilities.",
        )
    else:
        yield Finding(
            "warning",
            "probabilities",
            "task",
            "The model's output is never negative, but the task takes logits or log rates. Remove "
            "the last activation.",
        )


def _output_range(stages: Stages, state: TrainState, data: Batch) -> dict[str, jax.Array] | None:
    ctx = _contexts(stages, state, data, state.key).of("task")
    if not (is_float(ctx.output) and jax.tree.leaves(ctx.params)):
        return None
    task = stages.loss.scorers["task"].value
    if not needed_leaves(lambda output: task(ctx.replace(output=output)), ctx.output):
        return None  # it reads only features

    def wild(number: jax.Array) -> jax.Array:
        noise = optax.tree.random_like(jax.random.fold_in(state.key, number // 2), ctx.params)
        size = jnp.where(number % 2 == 1, 3.0, -3.0)
        return ctx.apply(ctx.batch["x"], optax.tree.add_scale(ctx.params, size, noise))

    outputs = jnp.append(jax.lax.map(wild, jnp.arange(8)), ctx.output)
    linked = stages.loss.objective.terms["task"].expected is not None
    takes_logits = _has_link(ctx) if linked else _acts_on_logits(ctx)
    return {"least": jnp.nanmin(outputs), "most": jnp.nanmax(outputs), "takes_logits": takes_logits}


def _has_link(ctx: Context) -> jax.Array:
    rise = [ctx.replace(output=jnp.full_like(ctx.output, n)).expected() for n in (0, 1)]
    return ~jnp.allclose(rise[1] - rise[0], 1, atol=1e-2)


def _acts_on_logits(ctx: Context) -> jax.Array:
    """Softmax ignores a shift of all logits. Through a sigmoid, the loss's slope is a sigmoid."""
    zero = jnp.zeros_like(ctx.output)
    ramp = jnp.arange(zero.size, dtype=zero.dtype).reshape(zero.shape) % 3
    flat, here, shifted = (ctx.task(output) for output in (zero, ramp, ramp - 5))
    low, mid, high = (jax.grad(lambda z: ctx.task(z).sum())(zero + n).sum() for n in (-12, 1, 12))
    softmax = jnp.allclose(here, shifted, rtol=1e-4) & ~jnp.allclose(here, flat)
    return softmax | jnp.isclose((mid - low) / (high - low), jax.nn.sigmoid(1.0), atol=0.005)
