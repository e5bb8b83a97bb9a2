"""The gradient and the curvature of any objective by each row's margins."""

import jax
import jax.numpy as jnp

from jaxtrain.core import step
from jaxtrain.core.batch import Batch, row_count
from jaxtrain.core.keys import derive
from jaxtrain.core.measure import measure
from jaxtrain.core.model import ApplyFn, Features
from jaxtrain.core.state import TrainState
from jaxtrain.core.trainer import Trainer
from jaxtrain.core.trees import PyTree, is_float
from jaxtrain.data.block import gather

_NUMBERS_AT_ONCE = 2**16  # rows times columns


def slopes(
    trainer: Trainer,
    state: TrainState,
    rows: Batch,
    index: jax.Array | None,
    round_number: int,
    curvature: bool,
) -> tuple[jax.Array, jax.Array]:
    """Both ``[rows of index, columns]``, of the loss summed over rows with their weights.

    The rows meet in the batches that the network saw, so a term that compares rows is the same.
    """
    key = derive(state.key, "trees", round_number)

    def of_batch(number: jax.Array) -> tuple[jax.Array, jax.Array]:
        batch = gather(rows, index, number)
        return _slopes(trainer, state, batch, jax.random.fold_in(key, number), curvature)

    if index is None:
        return of_batch(jnp.int32(0))
    at_once = max(1, _NUMBERS_AT_ONCE // (index.shape[1] * rows["x"].shape[1]))
    found = jax.lax.map(of_batch, jnp.arange(len(index)), batch_size=min(at_once, len(index)))
    return jax.tree.map(lambda a: a.reshape(-1, a.shape[-1]), found)


def _slopes(
    trainer: Trainer, state: TrainState, batch: Batch, key: jax.Array, curvature: bool
) -> tuple[jax.Array, jax.Array]:
    model = step.live_model(trainer, state)
    batch = step.device_rows(model, batch)
    margins, terms = batch["x"], list(trainer.objective.terms)
    scale = state.mean_weight * (row_count(batch) if trainer.objective.reduction == "mean" else 1)

    def steady(params: PyTree, own: PyTree, x: PyTree, key: jax.Array, train: bool) -> PyTree:
        return model.apply(params, own, x, key, False)  # terms as in training, but no dropout

    def loss(x: jax.Array, apply: ApplyFn, names: list[str]) -> jax.Array:
        found = measure(
            trainer, model.replace(apply=apply), state, batch | {"x": x}, key, train=True
        )
        return scale * sum(found.totals.parts[name] for name in names)

    def gauss_newton(names: list[str]) -> jax.Array:
        """Along a shift of one column in all rows: exact for a term that treats rows apart."""
        _, bend = jax.linearize(lambda x: jax.grad(loss)(x, _straightened(steady), names), margins)
        shifts = jnp.eye(margins.shape[1], dtype=margins.dtype)
        along = jax.vmap(lambda e: bend(jnp.broadcast_to(e, margins.shape)) @ e, out_axes=1)
        return jnp.maximum(along(shifts), 0)

    gradient = jax.grad(loss)(margins, steady, terms)
    if not curvature:
        weight = batch.get("weight", jnp.ones(len(margins)))
        return gradient, jnp.broadcast_to(weight[:, None], margins.shape)
    # Apart, so that a regularizer that bends down cannot cancel the task's curvature.
    return gradient, gauss_newton(terms[:1]) + (gauss_newton(terms[1:]) if terms[1:] else 0)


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
        return output, state, features

    return linear
