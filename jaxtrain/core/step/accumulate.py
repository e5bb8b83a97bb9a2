"""Sum a batch's gradient over microbatches, so as to hold the activations of only one at a time."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.batch.rows import Batch, row_count, take
from jaxtrain.core.jaxprs import slow_in_loops
from jaxtrain.core.keys import derive
from jaxtrain.core.model import ApplyFn
from jaxtrain.core.pytrees import PyTree, conform
from jaxtrain.core.step.reduce import Measurement

# (model state, rows, key, share of the batch) -> (gradient, measurement)
PartFn: TypeAlias = Callable[[PyTree, Batch, jax.Array, float], tuple[PyTree, Measurement]]


def sum_over_microbatches(
    part_fn: PartFn, microbatches: int, model_state: PyTree, batch: Batch, key: jax.Array
) -> tuple[PyTree, Measurement]:
    """Add up the gradients and the totals that ``part_fn`` gives for each microbatch."""
    rows = row_count(batch)
    size = rows // microbatches
    program, (grads, measured) = jax.make_jaxpr(
        lambda: part_fn(model_state, take(batch, slice(size)), key, size / rows), return_shape=True
    )()
    carry = jax.tree.map(jnp.zeros_like, (grads, measured.totals)), model_state

    def add_part(carry: PyTree, part: tuple[Batch, jax.Array]) -> tuple[PyTree, None]:
        (total, model_state), (some, number) = carry, part
        share = row_count(some) / rows
        grads, measured = part_fn(model_state, some, jax.random.fold_in(key, number), share)
        return (jax.tree.map(jnp.add, total, (grads, measured.totals)), measured.model_state), None

    for stack in _microbatches(batch, rows, microbatches):
        carry, _ = jax.lax.scan(add_part, carry, stack, unroll=slow_in_loops(program.jaxpr))
    (grads, totals), model_state = carry
    return grads, Measurement(totals, model_state, {})


@dataclasses.dataclass(frozen=True, eq=False)
class MicrobatchedApply:
    """A model's ``apply`` that takes a batch one microbatch at a time, and joins the outputs.

    It serves terms that reduce the rows themselves, whose gradient is no sum over microbatches.
    Only the outputs are kept for the whole batch: the backward pass computes the rest again.
    """

    apply: ApplyFn
    rows: int
    microbatches: int
    step_key: jax.Array
    model_key: jax.Array

    def __call__(
        self, params: PyTree, state: PyTree, x: PyTree, key: jax.Array, train: bool
    ) -> Any:
        if {leaf.shape[:1] for leaf in jax.tree.leaves(x)} != {(self.rows,)}:
            return self.apply(params, state, x, key, train)  # a term's call, on other inputs
        program, whole = jax.make_jaxpr(
            lambda: self.apply(params, state, x, key, train), return_shape=True
        )()

        @jax.checkpoint
        def one(state: PyTree, part: tuple[PyTree, jax.Array]) -> tuple[PyTree, PyTree]:
            own = jax.random.fold_in(key, part[1])
            if key is self.model_key:  # the same draws as in sum_over_microbatches
                own = derive(jax.random.fold_in(self.step_key, part[1]), "model")
            output, new, features = self.apply(params, state, part[0], own, train)
            return conform(new, state, "The model's state"), (output, features)

        results = []
        for stack in _microbatches(x, self.rows, self.microbatches):
            state, result = jax.lax.scan(one, state, stack, unroll=slow_in_loops(program.jaxpr))
            results.append(result)
        output, features = jax.tree.map(_joined, whole[::2], *results)
        return output, state, features


def _joined(whole: jax.ShapeDtypeStruct, *stacks: jax.Array) -> jax.Array:
    """Join the microbatches' results along the rows, or average one that has no axis of rows."""
    pieces = [piece for stack in stacks for piece in stack]
    if pieces[0].shape == whole.shape:
        return jnp.stack(pieces).mean(0).astype(whole.dtype)
    pieces = [piece if piece.ndim == whole.ndim else piece[None] for piece in pieces]  # if squeezed
    return jnp.concatenate(pieces, int(np.argmax(np.not_equal(pieces[0].shape, whole.shape))))


def _microbatches(tree: PyTree, rows: int, microbatches: int) -> Iterator[tuple[PyTree, jax.Array]]:
    """Cut the rows into microbatches that differ by at most one row, and stack those of each size.

    Each stack comes with the numbers of its microbatches.
    """
    microbatches = min(microbatches, rows)
    size, larger = divmod(rows, microbatches)
    for first, count, length in ((0, larger, size + 1), (larger, microbatches - larger, size)):
        if count:
            start = first * (size + 1)
            own = take(tree, slice(start, start + count * length))
            yield _stack(own, count), first + jnp.arange(count)


def _stack(batch: Batch, count: int) -> PyTree:
    return jax.tree.map(lambda a: a.reshape(count, len(a) // count, *a.shape[1:]), batch)
