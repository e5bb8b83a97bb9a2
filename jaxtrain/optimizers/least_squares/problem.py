"""A step's loss as ``|residuals(p)|^2 + sum(ridge * p^2)``, for the flat parameters ``p``."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxtrain.core.batch.rows import Batch, row_count, split_sources
from jaxtrain.core.model import Model
from jaxtrain.core.promotion import standard_promotion
from jaxtrain.core.state import TrainState, live_model
from jaxtrain.core.step.contexts import Contexts
from jaxtrain.core.step.loss import Loss
from jaxtrain.core.step.reduce import cut_at_zero_weight
from jaxtrain.core.terms.context import Context
from jaxtrain.core.terms.objective import Objective
from jaxtrain.core.terms.squares import MeanSquare, ParameterSquares
from jaxtrain.core.terms.term import call_scorer
from jaxtrain.core.terms.view import expand_like


class Residuals(NamedTuple):
    """One term's residuals, as [rows, residuals of a row]. One number counts as one row."""

    rows: Batch | None  # None for one number
    mask: jax.Array | None
    scales: jax.Array  # the square root of each residual's weight in the loss


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    loss: Loss
    state: TrainState
    batch: Batch
    key: jax.Array
    mus: dict[str, Any] | None = None  # in place of the state's

    @functools.cached_property
    def start(self) -> jax.Array:
        return self._flat[0]

    @property
    def unravel(self) -> Callable[[jax.Array], Any]:
        return self._flat[1]

    @property
    def size(self) -> int:
        """The number of residuals."""
        return sum(block.scales.size for block in self.blocks.values())

    @functools.cached_property
    @standard_promotion()
    def blocks(self) -> dict[str, Residuals]:
        own, sources = split_sources(self.batch, self.loss.scorers.sources)
        blocks = {}
        for name in self._named(MeanSquare):
            ctx, source = self._first.of(name), self.loss.scorers[name].view.source
            unscaled = self._unscaled(name, ctx)
            weights = (self._mus[name] * _weights(ctx, unscaled)).astype(self.start.dtype)
            scales = jnp.sqrt(weights)
            scales = _as_matrix(
                jax.lax.complex(scales, scales) if jnp.iscomplexobj(unscaled) else scales
            )
            rows = own if source is None else sources[source]
            blocks[name] = Residuals(rows if unscaled.ndim else None, ctx.mask, scales)
        return blocks

    @functools.cached_property
    @standard_promotion()
    def ridge(self) -> jax.Array:
        """The weight of each parameter's own square, from ``l2`` terms."""

        def total(flat: jax.Array) -> jax.Array:
            weighted = jnp.zeros((), flat.dtype)
            for name, value in self._named(ParameterSquares).items():
                ctx = self._first.of(name).replace(params=self.unravel(flat))
                weighted += (self._mus[name] * call_scorer(name, value, ctx)).astype(flat.dtype)
            return weighted

        return jax.grad(total)(jnp.ones_like(self.start)) / 2

    @standard_promotion()
    def curvatures(self, squares: dict[str, jax.Array]) -> dict[str, jax.Array]:
        """The trace of each unweighted term's J'J, from the weighted diagonals."""
        mus, names = self._mus, curved_terms(self.loss.objective, self._mus)
        return {n: jnp.where(mus[n] > 0, squares[n].sum() / mus[n], 0) for n in names}

    @property
    def is_sound(self) -> jax.Array:
        """Whether no weight is negative, and the terms that are not squares still have none."""
        squares = self._named(MeanSquare | ParameterSquares)
        signs = [mu >= 0 if name in squares else mu == 0 for name, mu in self._mus.items()]
        return jnp.array(signs).all()

    def residuals(self, flat: jax.Array) -> jax.Array:
        """All of them, scaled, in one vector."""
        weighted = self.by_row(flat) if self.loss.microbatches > 1 else self.by_batch(flat)
        return jnp.concatenate([jnp.zeros(0, flat.dtype), *(a.ravel() for a in weighted.values())])

    def by_batch(self, flat: jax.Array) -> dict[str, jax.Array]:
        """Each term's scaled residuals, as the loss computes them."""
        contexts = self._contexts(self.unravel(flat))
        return {
            name: _scaled(block.scales, _as_matrix(self._unscaled(name, contexts.of(name))))
            for name, block in self.blocks.items()
        }

    def by_row(self, flat: jax.Array) -> dict[str, jax.Array]:
        """The same from each row alone, as the Jacobian takes them, a part at a time."""
        params = self.unravel(flat)

        def of_term(name: str, block: Residuals) -> jax.Array:
            one = jax.checkpoint(lambda row: _scaled(row.scales, self._row(name, params, row)))
            size = -(-len(block.scales) // self.loss.microbatches)
            return jax.lax.map(one, block, batch_size=size)

        return {name: of_term(name, block) for name, block in self.blocks.items()}

    def jacobian(self, number: jax.Array | int, chunks: int) -> dict[str, jax.Array]:
        """One of so many equal chunks of each term's rows, as [parameters, residuals].

        The last chunks are filled up with zeros.
        """

        def of_term(name: str, block: Residuals) -> jax.Array:
            count, width = block.scales.shape
            if chunks > 1:
                index = number * -(-count // chunks) + jnp.arange(-(-count // chunks))
                block = jax.tree.map(lambda array: array[jnp.minimum(index, count - 1)], block)
                block = block._replace(scales=jnp.where(index[:, None] < count, block.scales, 0))
            slopes = jax.jacfwd if width > self.start.size else jax.jacrev

            def of_row(row: Residuals) -> list[jax.Array]:
                by_array = jax.tree.leaves(slopes(self._row, 1)(name, self.state.params, row))
                return [_scaled(row.scales[:, None], each.reshape(width, -1)) for each in by_array]

            block = block._replace(rows=block.rows and self.loss.forward.shard_rows(block.rows))
            leaves = jax.vmap(of_row)(block)
            return jnp.concatenate([a.reshape(len(a) * width, -1) for a in leaves], 1).T

        return {name: of_term(name, block) for name, block in self.blocks.items()}

    @functools.cached_property
    def _flat(self) -> tuple[jax.Array, Callable[[jax.Array], Any]]:
        with standard_promotion():
            return ravel_pytree(self.state.params)

    @functools.cached_property
    def _first(self) -> Contexts:
        """Only its shapes, masks and weights are read, so the compiler drops this forward pass."""
        return self._contexts(self.state.params)

    @functools.cached_property
    def _mus(self) -> dict[str, Any]:
        return self.mus or self.loss.weights(self.state)

    def _named(self, kind: Any) -> dict[str, Any]:
        objective = self.loss.objective
        values = {name: term.value for name, term in objective.terms.items() if name in self._mus}
        return {name: value for name, value in values.items() if isinstance(value, kind)}

    def _model(self, params: Any) -> Model:
        return live_model(self.loss.model, self.state).replace(params=params)

    def _contexts(self, params: Any) -> Contexts:
        return self.loss.forward(self._model(params), self.state, self.batch, self.key, train=True)

    def _unscaled(self, name: str, ctx: Context) -> jax.Array:
        return call_scorer(
            name, self._named(MeanSquare)[name].residuals, cut_at_zero_weight(ctx, self._mus[name])
        )

    def _row(self, name: str, params: Any, row: Residuals) -> jax.Array:
        """The unscaled residuals of a batch that holds just this row."""
        if row.rows is None:
            return _as_matrix(self._unscaled(name, self._contexts(params).of(name)))[0]
        scorers, state = self.loss.scorers, self.state
        source, forward = scorers[name].view.source, self.loss.forward
        alone = dataclasses.replace(forward, shard_rows=dict)
        rows, mask, _ = jax.tree.map(lambda array: array[None], row)
        ctx = alone.on(source, self._model(params), state, rows, self.key, True)[0]
        ctx = Contexts(scorers, {None: ctx, source: ctx}, state.terms, None).of(name, mask)
        residuals = self._unscaled(name, ctx)
        residuals = _as_matrix(residuals.reshape(1, -1))[0]
        if residuals.shape != row.scales.shape:
            raise ValueError(mixes_rows(name))
        return residuals


def curved_terms(objective: Objective, names: Collection[str]) -> list[str]:
    """Those with residuals, if the task is one. Without it, a rule has nothing to compare with."""
    curved = [name for name in names if isinstance(objective.terms[name].value, MeanSquare)]
    return curved if "task" in curved else []


def mixes_rows(name: str) -> str:
    return (
        f"Levenberg-Marquardt differentiates each row alone, but the residuals of {name!r} for a "
        f"row depend on the other rows, on its place among them or on a random draw. Look for "
        f"batch norm, dropout, a mean over axis 0 or a captured array with an entry for each row "
        f"(put that in the data). Remove it, or use an optimizer such as Adam."
    )


def _weights(ctx: Context, residuals: jax.Array) -> jax.Array:
    """What each squared residual counts for in its term, read off the term's own reduction."""
    if not residuals.ndim:
        return jnp.ones(())
    shape = (row_count(ctx.batch),) if ctx.mask is None else ctx.mask.shape
    if residuals.shape[: len(shape)] != shape:
        raise ValueError(
            f"{ctx.scope.name!r} has residuals of shape {residuals.shape}, which must begin with "
            f"{shape}, for the rows. Put points of its own into a source, and add it with on=."
        )
    each = jax.grad(ctx.reduce)(jnp.ones(shape, residuals.real.dtype))
    each = expand_like(each, residuals) / math.prod(residuals.shape[len(shape) :])
    return jnp.broadcast_to(each, residuals.shape)


def _as_matrix(array: jax.Array) -> jax.Array:
    array = array.reshape(len(array) if array.ndim else 1, -1)
    return jnp.concatenate([array.real, array.imag], 1) if jnp.iscomplexobj(array) else array


def _scaled(scales: jax.Array, values: jax.Array) -> jax.Array:
    """What has no weight is 0, even if it is NaN."""
    return jnp.where(scales != 0, scales * values.astype(scales.dtype), 0)
