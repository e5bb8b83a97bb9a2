"""The loss as a function of a state and a batch, and its gradients: the gradient stage."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxtrain.core.batch.rows import Batch, row_count, split_sources, take
from jaxtrain.core.model import Model
from jaxtrain.core.promotion import standard_promotion
from jaxtrain.core.pytrees import PyTree, Scalar, widen
from jaxtrain.core.state import TrainState, live_model
from jaxtrain.core.step.accumulate import sum_over_microbatches
from jaxtrain.core.step.contexts import Contexts
from jaxtrain.core.step.forward import Forward, as_terms_see
from jaxtrain.core.step.reduce import Measurement, Reduction, Totals, joined_totals
from jaxtrain.core.terms.context import Context
from jaxtrain.core.terms.objective import Objective, term_weights
from jaxtrain.core.terms.scorers import Scorers
from jaxtrain.core.terms.term import rows_or_scalar

_Gradients = dict[str, PyTree]  # by term, or under "loss" that of their sum
_Measure = Callable[[PyTree], Measurement]  # of one part of a batch, at these parameters


@dataclasses.dataclass(frozen=True, eq=False)
class Loss:
    """Every method takes a batch and a key from the batch stage, and works in training mode.

    Attributes:
        model: Supplies the functions. The arrays come from the state.
        microbatches: Into how many a batch is split for accumulation.
        only: The terms that count, if not all do, as for one of several players.
    """

    model: Model
    forward: Forward
    reduce: Reduction
    microbatches: int
    only: Collection[str] | None = None

    _known: dict[str, bool] = dataclasses.field(default_factory=dict, init=False, repr=False)

    @property
    def objective(self) -> Objective:
        return self.scorers.objective

    @property
    def scorers(self) -> Scorers:
        return self.forward.scorers

    def weights(self, state: TrainState) -> dict[str, Scalar]:
        """Return the weight of each term that counts."""
        weights = term_weights(self.objective, state)
        names = [name for name in self.objective.terms if self.only is None or name in self.only]
        return {name: weights[name] for name in names}

    def gradient(
        self, state: TrainState, batch: Batch, key: jax.Array
    ) -> tuple[PyTree, Measurement]:
        """Return the gradient of the loss, and what the forward pass measured."""

        def differentiate(measure: _Measure) -> tuple[_Gradients, Measurement]:
            def value_at(params: PyTree) -> tuple[jax.Array, Measurement]:
                measured = measure(params)
                return measured.totals.loss, measured

            grads, measured = jax.grad(value_at, has_aux=True)(state.params)
            return {"loss": grads}, measured

        grads, measured = self._summed(differentiate, state, batch, key)
        return grads["loss"], measured

    def gradient_by_term(
        self, state: TrainState, batch: Batch, key: jax.Array
    ) -> tuple[_Gradients, Measurement]:
        """Each mu-weighted term's gradient. The losses that a model brings count with the task."""

        @standard_promotion()
        def weighted(totals: Totals) -> dict[str, jax.Array]:
            return {
                n: sum(totals.model_losses, p) if n == "task" else p
                for n, p in totals.weighted.items()
            }

        differentiate = functools.partial(_each_gradient, weighted, state.params)
        grads, measured = self._summed(differentiate, state, batch, key)
        return {name: grads[name] for name in self.objective.terms}, measured

    def measure(
        self,
        state: TrainState,
        batch: Batch,
        key: jax.Array,
        mus: Mapping[str, Scalar] | None = None,
    ) -> Measurement:
        return self._summed(lambda at: ({}, at(state.params)), state, batch, key, mus)[1]

    def term_gradients(
        self, state: TrainState, batch: Batch, key: jax.Array, names: Collection[str] | None = None
    ) -> _Gradients:
        """Return the gradient of each unweighted term, or of those in ``names``."""
        mus = {name: 1.0 for name in self.objective.terms if names is None or name in names}
        differentiate = functools.partial(
            _each_gradient, lambda totals: totals.values, state.params
        )
        return self._summed(differentiate, state, batch, key, mus)[0]

    def grad_norms(
        self, state: TrainState, batch: Batch, key: jax.Array, names: Collection[str]
    ) -> dict[str, jax.Array]:
        grads = self.term_gradients(state, batch, key, names)
        return {name: optax.tree.norm(widen(grad)) for name, grad in grads.items()}

    def compare_gradients(self, state: TrainState, batch: Batch, key: jax.Array) -> dict[str, Any]:
        """By term: the unweighted gradient's ``norm``, its ``cosine`` with the task's (NaN if
        either is 0), and the ``share`` that the weighted norm has of their sum.
        """
        mus = term_weights(self.objective, state)
        grads = widen(self.term_gradients(state, batch, key))
        norms = {name: optax.tree.norm(grad) for name, grad in grads.items()}
        sizes = {name: jnp.where(mu != 0, jnp.abs(mu) * norms[name], 0) for name, mu in mus.items()}
        return {
            "norm": norms,
            "share": {name: size / sum(sizes.values()) for name, size in sizes.items()},
            "cosine": {
                name: _inner(grad, grads["task"]) / norms[name] / norms["task"]
                for name, grad in grads.items()
            },
        }

    def _summed(
        self,
        differentiate: Callable[[_Measure], tuple[_Gradients, Measurement]],
        state: TrainState,
        batch: Batch,
        key: jax.Array,
        mus: Mapping[str, Scalar] | None = None,
    ) -> tuple[_Gradients, Measurement]:
        """Differentiate the loss of each microbatch, and add up the results.

        Sources are not split, so the terms on them are differentiated once, apart from the rest.
        """
        own, sources = split_sources(batch, self.scorers.sources)
        weights, model = mus or self.weights(state), live_model(self.model, state)

        def result(
            model_state: PyTree,
            rows: Batch,
            key: jax.Array,
            share: float = 1.0,
            *,
            on: Collection[str | None] = (None, *sources),
            microbatches: int = 1,
            kept: Mapping[str, jax.Array] | None = None,
        ) -> tuple[_Gradients, Measurement]:
            needed = {*on, *(each.view.across for each in self.scorers.all.values())}
            given = {name: each for name, each in sources.items() if name in needed}

            def measure(params: PyTree) -> Measurement:
                at = model.replace(params=params, state=model_state)
                contexts = self.forward(
                    at,
                    state,
                    rows | given,
                    key,
                    train=True,
                    sources=given,
                    microbatches=microbatches,
                )
                return self.reduce(contexts, weights, share, kept, on)

            grads, measured = differentiate(measure)
            # JAX's gradient of a complex parameter is the conjugate of the direction of ascent.
            return jax.tree.map(jnp.conj, grads), measured

        microbatches = min(self.microbatches, row_count(own))
        if microbatches == 1 or self._reduces_rows(state, batch, key):
            return result(state.model_state, own, key, microbatches=microbatches)
        unsplit = self._scored_sources()
        on = [source for source in (None, *sources) if source not in unsplit]
        part_fn = functools.partial(result, on=on, kept=self._kept(state, own))
        grads, measured = sum_over_microbatches(part_fn, microbatches, state.model_state, own, key)
        if not unsplit:
            return grads, measured
        more, apart = result(state.model_state, own, key, on=unsplit)
        both = {name: optax.tree.add(grads[name], more[name]) for name in grads.keys() & more}
        totals = joined_totals(weights, measured.totals, apart.totals)
        return grads | more | both, measured._replace(totals=totals)

    def _scored_sources(self) -> list[str]:
        return [source for source in self.scorers.sources if self.scorers.on(source)]

    def _reduces_rows(self, state: TrainState, batch: Batch, key: jax.Array) -> bool:
        """Whether a term or a let sums up the batch's rows itself, in some way of its own."""

        def reduces(name: str, ctx: Context) -> bool:
            value = self.objective.terms[name].value
            if rows_or_scalar(name, value, ctx).ndim:
                return False
            with contextlib.suppress(Exception):  # one of the parameters alone needs no rows
                value(ctx.replace(output=None, features={}, batch={}))
                return False
            return True

        def probe(batch: Batch) -> tuple[list[tuple[int, ...]], Contexts]:
            contexts = self.forward(live_model(self.model, state), state, batch, key, train=True)
            shared = [contexts.own.features.get(name) for name in self.objective.lets]
            return [leaf.shape for leaf in jax.tree.leaves(shared)], contexts

        def are_by_row(shapes: list[tuple[int, ...]]) -> bool:
            """At a single number of rows, an axis of features or of pairs could pass for them."""
            own, sources = split_sources(batch, self.scorers.sources)
            if {shape[:1] for shape in shapes} != {(rows := row_count(own),)}:
                return not shapes
            twice = take(own, np.repeat(np.arange(rows), 2)) | sources
            return probe(twice)[0] == [(2 * rows, *shape[1:]) for shape in shapes]

        def decide() -> None:
            shapes, contexts = probe(batch)
            names = sorted(self.scorers.on(None).keys() & self.objective.terms)
            is_reduced = any(reduces(name, contexts.of(name)) for name in names)
            self._known["reduces"] = is_reduced or not are_by_row(shapes)

        if "reduces" not in self._known:
            jax.eval_shape(decide)
        return self._known["reduces"]

    def _kept(self, state: TrainState, rows: Batch) -> dict[str, jax.Array]:
        """Each masked term's denominator, which every part of the batch must know."""
        scorers, kept = self.scorers, {}
        batches: Any = {None: as_terms_see(live_model(self.model, state), rows)}
        for name in [name for name in self.objective.terms if not scorers[name].view.source]:
            if (total := scorers.mask_denominator(name, batches, state.mask_means)) is not None:
                kept[name] = total
        return kept


def _inner(a: PyTree, b: PyTree) -> jax.Array:
    """For the matrix product in ``optax.tree.vdot``, XLA gathers some sharded arrays."""
    return optax.tree.sum(jax.tree.map(lambda x, y: jnp.real(x.conj() * y), a, b))


def _each_gradient(
    of: Callable[[Totals], dict[str, jax.Array]], params: PyTree, measure: _Measure
) -> tuple[_Gradients, Measurement]:
    """Linearise once, and pull each value back through only what it depends on.

    With ``jax.vjp``, each would run every term's backward pass, and could get a NaN from it.
    """

    def values_at(params: PyTree) -> tuple[dict[str, jax.Array], Measurement]:
        measured = measure(params)
        return of(measured.totals), measured

    values, linear, measured = jax.linearize(values_at, params, has_aux=True)
    linear = jax.jit(linear)  # so that it is traced once, and not for each term

    def gradient(name: str) -> PyTree:
        backward = jax.linear_transpose(lambda move: linear(move)[name], params)
        return backward(jnp.ones_like(values[name]))[0]

    return {name: gradient(name) for name in values}, measured
