"""The gradient and the curvature of any objective by each row's margins."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxtrain.core.batch.rows import Batch, row_count
from jaxtrain.core.keys import derive
from jaxtrain.core.model import ApplyFn, Features
from jaxtrain.core.pytrees import PyTree, is_float
from jaxtrain.core.state import TrainState, live_model
from jaxtrain.core.step.batch import device_rows
from jaxtrain.core.step.stages import Stages
from jaxtrain.core.terms.objective import term_weights
from jaxtrain.data.block import gather

_NUMBERS_AT_ONCE = 2**19  # rows times columns
_LEAST_CURVATURE = 1e-8
_LEAST_MEAN = 1e-36  # of a column; below it, dividing would overflow a float32


class Slopes(NamedTuple):
    """What a round's trees are fitted to: ``[all rows, columns]``, 0 outside the window."""

    gradient: jax.Array
    curvature: jax.Array
    sizes: jax.Array  # the largest of the columns' mean absolute gradients, and curvatures


def slopes(
    stages: Stages,
    state: TrainState,
    rows: Batch,
    window: list[jax.Array] | None,
    round_number: int,
    rate: float,
    curvature: bool,
    rescale: bool,
) -> Slopes:
    """Of the loss summed over the window's rows, with their weights.

    ``window`` holds row numbers ``[batches, batch_size]``; None is all rows in one batch. Rows meet
    in the batches that the network saw, so a term that compares rows is the same term.
    """
    key = derive(state.key, "trees", round_number)

    def of_batches(index: jax.Array) -> tuple[jax.Array, jax.Array]:
        def one(number: jax.Array) -> tuple[jax.Array, jax.Array]:
            own_key = jax.random.fold_in(key, index[number, 0])
            return _slopes(stages, state, gather(rows, index, number), own_key, rate, curvature)

        at_once = max(1, _NUMBERS_AT_ONCE // (index.shape[1] * rows["x"].shape[1]))
        stacked = jax.lax.map(one, jnp.arange(len(index)), batch_size=min(at_once, len(index)))
        return jax.tree.map(lambda a: a.reshape(-1, a.shape[-1]), stacked)

    if window is None:
        first, second = _slopes(stages, state, rows, key, rate, curvature)
    else:
        first, second = (jnp.concatenate(p) for p in zip(*map(of_batches, window), strict=True))
    size, bend = (jnp.stack([jnp.abs(c).mean() for c in both.T]) for both in (first, second))
    pulls, sizes = size > _LEAST_MEAN, jnp.stack([size.max(), bend.max()])
    factor = 1 / jnp.where((bend > _LEAST_MEAN) & jnp.isfinite(bend) & rescale, bend, 1)[None]
    both = [first * jnp.where(pulls[None], factor, 0), second * factor + _LEAST_CURVATURE]
    if window is not None:
        numbers = jnp.concatenate([index.ravel() for index in window])
        blank = jnp.zeros(rows["x"].shape, first.dtype)
        both = [blank.at[numbers].set(a, unique_indices=True) for a in both]
    return Slopes(both[0], both[1], jnp.where(pulls.any() | jnp.isnan(sizes), sizes, 0))


def steepest(stages: Stages, state: TrainState, columns: int) -> jax.Array:
    """The largest slope of the network's output by a margin, where the margins are 0."""
    model = live_model(stages.loss.model, state)

    def total(margins: jax.Array) -> jax.Array:
        return optax.tree.sum(model.forward(margins, state.key, train=False)[0])

    return jnp.abs(jax.grad(total)(jnp.zeros((2, columns)))).max()


def _slopes(
    stages: Stages, state: TrainState, batch: Batch, key: jax.Array, rate: float, curvature: bool
) -> tuple[jax.Array, jax.Array]:
    model, objective = live_model(stages.loss.model, state), stages.loss.objective
    batch, mus = device_rows(model, batch), term_weights(objective, state)
    margins, terms = batch["x"], list(objective.terms)
    scale = state.mean_weight * (row_count(batch) if objective.reduction == "mean" else 1)

    def steady(params: PyTree, own: PyTree, x: PyTree, key: jax.Array, train: bool) -> PyTree:
        return model.apply(params, own, x, key, False)  # terms as in training, but no dropout

    def loss(x: jax.Array, apply: ApplyFn, names: list[str]) -> jax.Array:
        changed, rows = model.replace(apply=apply), batch | {"x": x}
        measured = stages.loss.reduce(
            stages.loss.forward(changed, state, rows, key, train=True), mus
        )
        return scale * sum(measured.totals.weighted[name] for name in names)

    def gauss_newton(names: list[str]) -> tuple[jax.Array, jax.Array]:
        """Each row's curvature, and how much more there is where these terms are stiff.

        The first is along a shift of a column in all rows, which is exact, and the second 0, for
        terms that treat rows apart. A gap between groups is blind to such a shift.
        """
        straight = _straightened(steady)
        pull, bend = jax.linearize(lambda x: jax.grad(loss)(x, straight, names), margins)
        shifts = jnp.eye(margins.shape[1], dtype=margins.dtype)
        along = jax.vmap(
            lambda e: (bend(jnp.broadcast_to(e, margins.shape)) * e[None]).sum(1), out_axes=1
        )
        rows = jnp.maximum(along(shifts), 0)

        def excess(way: jax.Array) -> jax.Array:
            way /= jnp.abs(way).max().clip(_LEAST_MEAN)
            beyond = bend(way) - margins.shape[1] * rows * way
            return (way * beyond).sum() / (way**2).sum().clip(1)

        # A term at its minimum has no pull, so also try the one that this round would give it.
        return rows, jnp.maximum(excess(pull), excess(bend(gradient)))

    gradient = jax.grad(loss)(margins, steady, terms)
    weight = jnp.broadcast_to(batch.get("weight", jnp.ones(len(margins)))[:, None], margins.shape)
    if not curvature:
        return gradient, weight
    try:
        total = gauss_newton(terms[:1])[0]
        if terms[1:]:  # apart, so that a regularizer that bends down cannot cancel the task
            rows, excess = gauss_newton(terms[1:])
            total = jnp.maximum(total + rows, rate * excess)  # a round then cannot overshoot it
    except TypeError as error:
        error.add_note("Curvatures need forward-mode derivatives. Pass Trees(curvature=False).")
        raise
    # A row that pulls and has no curvature, as beyond Huber's delta, would make its leaf overshoot.
    typical = total.sum(0) / jnp.where(total > 0, weight, 0).sum(0).clip(_LEAST_MEAN)
    return gradient, jnp.where((total == 0) & (gradient != 0), weight * typical[None], total)


def _straightened(apply: ApplyFn) -> ApplyFn:
    """The network with the same values and slopes, but no curvature of its own."""

    def linear(
        params: PyTree, state: PyTree, x: jax.Array, key: jax.Array, train: bool
    ) -> tuple[PyTree, PyTree, Features]:
        here = jax.lax.stop_gradient(x)
        values, changes = jax.jvp(
            lambda x: apply(params, state, x, key, train)[::2], (here,), (x - here,)
        )
        output, features = jax.tree.map(lambda a, b: a + b if is_float(a) else a, values, changes)
        if isinstance(output, jax.Array) and output.size == len(x):
            # One backward pass then finds the slopes of all columns.
            slope = jax.grad(lambda x: apply(params, state, x, key, train)[0].sum())(here)
            change = sum(slope[:, k] * (x - here)[:, k] for k in range(x.shape[1]))
            output = values[0] + jnp.reshape(change, output.shape)
        return output, state, features

    return linear
