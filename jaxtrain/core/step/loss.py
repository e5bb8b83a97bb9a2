"""The loss as a function of a state and a batch, and its gradients: the gradient stage."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxtrain.core.batch.rows import Batch, row_count, split_sources
from jaxtrain.core.model import Model
from jaxtrain.core.promotion import standard_promotion
from jaxtrain.core.pytrees import PyTree, Scalar, widen
from jaxtrain.core.state import TrainState, live_model
from jaxtrain.core.step.accumulate import sum_over_microbatches
from jaxtrain.core.step.forward import Forward, as_terms_see
from jaxtrain.core.step.reduce import Measurement, Reduction, Totals
from jaxtrain.core.terms.context import Context, kept_rows
from jaxtrain.core.terms.objective import Objective, term_weights
from jaxtrain.core.terms.scorers import Scorers
from jaxtrain.core.terms.term import rows_or_scalar

_Measure = Callable[[PyTree], Measurement]  # of one part of a batch, at these parameters


@dataclasses.dataclass(frozen=True, eq=False)
class Loss:
    """Every method takes a batch and a key from the batch stage, and works in training mode.

    Attributes:
        model: Supplies the functions. The arrays come from the state.
        parts: Into how many a batch is split for accumulation.
        only: The terms that count, if not all do, as for one of several players.
    """

    model: Model
    forward: Forward
    reduce: Reduction
    parts: int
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
        return {
            name: weights[name]
            for name in self.objective.terms
            if self.only is None or name in self.only
        }

    def gradient(
        self,
        state: TrainState,
        batch: Batch,
        key: jax.Array,
        mus: Mapping[str, Scalar] | None = None,
        of: Callable[[Totals], jax.Array] = lambda totals: totals.loss,
    ) -> tuple[PyTree, Measurement]:
        """The gradient ``of`` one of the totals, under the state's weights or under ``mus``."""

        def differentiate(measure: _Measure) -> tuple[PyTree, Measurement]:
            def value_at(params: PyTree) -> tuple[jax.Array, Measurement]:
                measured = measure(params)
                return of(measured.totals), measured

            return jax.grad(value_at, has_aux=True)(state.params)

        return self._summed(differentiate, state, batch, key, mus)

    def gradient_by_term(
        self, state: TrainState, batch: Batch, key: jax.Array
    ) -> tuple[dict[str, PyTree], Measurement]:
        """Each mu-weighted term's gradient. The losses that a model brings count with the task."""

        def differentiate(measure: _Measure) -> tuple[PyTree, Measurement]:
            def parts_at(params: PyTree) -> tuple[dict[str, jax.Array], Measurement]:
                measured = measure(params)
                with standard_promotion():
                    task = sum(measured.totals.own, measured.totals.parts["task"])
                return measured.totals.parts | {"task": task}, measured

            parts, linear, measured = jax.linearize(parts_at, state.params, has_aux=True)

            def gradient(name: str) -> PyTree:
                """With vjp, each term's gradient would run all terms' backward passes."""
                backward = jax.linear_transpose(lambda move: linear(move)[name], state.params)
                return backward(jnp.ones_like(parts[name]))[0]

            return {name: gradient(name) for name in parts}, measured

        grads, measured = self._summed(differentiate, state, batch, key)
        return {name: grads[name] for name in self.objective.terms}, measured

    def measure(
        self,
        state: TrainState,
        batch: Batch,
        key: jax.Array,
        mus: Mapping[str, Scalar] | None = None,
    ) -> Measurement:
        return self._summed(lambda at: (None, at(state.params)), state, batch, key, mus)[1]

    def term_gradient(self, state: TrainState, batch: Batch, key: jax.Array, name: str) -> PyTree:
        """The gradient of one unweighted term. With the others at mu = 0, none can leak a NaN."""
        alone = {other: float(other == name) for other in self.objective.terms}
        return self.gradient(state, batch, key, alone, lambda totals: totals.values[name])[0]

    def grad_norm(self, state: TrainState, batch: Batch, key: jax.Array, name: str) -> jax.Array:
        return optax.tree.norm(widen(self.term_gradient(state, batch, key, name)))

    def compare_gradients(self, state: TrainState, batch: Batch, key: jax.Array) -> dict[str, Any]:
        """By term: the unweighted gradient's ``norm``, its ``cosine`` with the task's (NaN if
        either is 0), and the ``share`` that the weighted norm has of their sum.
        """
        mus = term_weights(self.objective, state)
        grads = {name: widen(self.term_gradient(state, batch, key, name)) for name in mus}
        norms = {name: optax.tree.norm(grad) for name, grad in grads.items()}
        sizes = {name: jnp.where(mu != 0, jnp.abs(mu) * norms[name], 0) for name, mu in mus.items()}
        return {
            "norm": norms,
            "share": {name: size / sum(sizes.values()) for name, size in sizes.items()},
            "cosine": {
                name: jnp.real(optax.tree.vdot(grad, grads["task"])) / norms[name] / norms["task"]
                for name, grad in grads.items()
            },
        }

    def _summed(
        self,
        differentiate: Callable[[_Measure], tuple[PyTree, Measurement]],
        state: TrainState,
        batch: Batch,
        key: jax.Array,
        mus: Mapping[str, Scalar] | None = None,
    ) -> tuple[PyTree, Measurement]:
        """Differentiate the loss of each microbatch, and add up the results."""
        own, sources = split_sources(batch, self.scorers.sources)
        weights = mus or self.weights(state)
        is_joined = self.parts > 1 and (
            row_count(own) == 1 or self._reduces_rows(state, batch, key)
        )
        parts, model_parts = (1, min(self.parts, row_count(own))) if is_joined else (self.parts, 1)
        kept = self._kept(state, own) if parts > 1 else None

        def part_fn(
            model_state: PyTree, rows: Batch, key: jax.Array, share: float
        ) -> tuple[PyTree, Measurement]:
            def measure(params: PyTree) -> Measurement:
                model = live_model(self.model, state).replace(params=params, state=model_state)
                contexts = self.forward(
                    model, state, rows | sources, key, train=True, parts=model_parts
                )
                return self.reduce(contexts, weights, share, kept)

            grads, measured = differentiate(measure)
            # JAX's gradient of a complex parameter is the conjugate of the direction of ascent.
            return jax.tree.map(jnp.conj, grads), measured

        return sum_over_microbatches(part_fn, parts, state.model_state, own, key)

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

        def probe() -> None:
            contexts = self.forward(live_model(self.model, state), state, batch, key, train=True)
            names = self.scorers.on(None).keys() & self.objective.terms
            shared = [contexts.own.features.get(name) for name in self.objective.lets]
            rows = {leaf.shape[:1] for leaf in jax.tree.leaves(shared)} - {(row_count(batch),)}
            self._known["reduces"] = bool(rows) or any(
                reduces(n, contexts.of(n)) for n in sorted(names)
            )

        if "reduces" not in self._known:
            jax.eval_shape(probe)
        return self._known["reduces"]

    def _kept(self, state: TrainState, rows: Batch) -> dict[str, jax.Array]:
        """Each masked term's denominator, which every part of the batch must know."""
        scorers, kept = self.scorers, {}
        batches: Any = {None: as_terms_see(live_model(self.model, state), rows)}
        for name in [name for name in self.objective.terms if not scorers[name].view.source]:
            if (mask := scorers.mask(name, batches)) is not None:
                kept[name] = (kept_rows(mask) if scorers[name].whole_rows else mask).sum()
        return kept
