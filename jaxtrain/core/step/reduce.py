"""Reduce every term and metric of one forward pass to a number, and to sums for reports."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxtrain.core.promotion import standard_promotion, users_call
from jaxtrain.core.pytrees import PyTree, Scalar, conform
from jaxtrain.core.step.contexts import Contexts, with_safe_padding, with_same_lets
from jaxtrain.core.step.model_rules import own_loss
from jaxtrain.core.terms.context import Context, reweighted, weighted_sum, with_default_mask
from jaxtrain.core.terms.scorers import Scorers
from jaxtrain.core.terms.term import OfSums, Scorer, Term, call_scorer, row_arrays, rows_or_scalar


class Totals(NamedTuple):
    """The part of a measurement that adds up over microbatches."""

    loss: jax.Array
    values: dict[str, jax.Array]  # each term as it enters the loss
    means: dict[str, jax.Array]  # the same under the mean reduction
    weighted: dict[str, jax.Array]  # the values times their weights
    model_losses: list[jax.Array]  # what the model itself adds to the loss
    sums: dict[str, PyTree]
    weight: jax.Array
    vetoes: jax.Array
    term_grads: dict[str, PyTree]


class Measurement(NamedTuple):
    totals: Totals
    model_state: PyTree
    memories: dict[str, PyTree]
    curvatures: dict[str, jax.Array] | None = None  # for ``Signals``, if the solver knows them


class WeightedSum(NamedTuple):
    """The sum of a term or metric that has a denominator of its own."""

    total: PyTree
    weight: Any


class PooledSum(WeightedSum):
    """The sums of an ``OfSums``, which are not divided by their weight."""


@dataclasses.dataclass(frozen=True, eq=False)
class Reduction:
    scorers: Scorers

    @standard_promotion()
    def __call__(
        self,
        contexts: Contexts,
        mus: Mapping[str, Scalar],
        share: float = 1.0,
        kept: Mapping[str, jax.Array] | None = None,
        on: Collection[str | None] | None = None,
    ) -> Measurement:
        """Reduce the terms in ``mus``, and the metrics.

        Args:
            share: The share of the batch's rows that a microbatch has.
            kept: What each masked term is divided by, for the whole batch.
            on: The sources whose terms and metrics count, with None for the batch's own rows.
        """
        on = contexts.passes.keys() if on is None else on
        train, weight = contexts.own.train, contexts.own.weight.sum()
        values, means, sums, memories, term_grads, vetoes = {}, {}, {}, {}, {}, []
        for name, term in self.scorers.objective.terms.items():
            if name not in mus or term.view.source not in on:
                continue
            ctx = cut_at_zero_weight(contexts.of(name), mus[name])
            if not term.view.source:  # every value is an estimate for the whole batch
                ctx = reweighted(ctx, share=share, kept=(kept or {}).get(name, ctx.weighting.kept))
            if term.update:
                memory = call_scorer(name, term.update, ctx)
                memories[name] = conform(memory, ctx.memory, f"The memory of {name!r}")
                ctx = ctx.replace(memory=memories[name])
            ctx = with_safe_padding(ctx) if train else ctx
            raw = _values(name, term, ctx)
            ctx = with_default_mask(ctx, raw)
            value = mean = ctx.reduce(raw) if raw.ndim else raw
            if raw.ndim and ctx.weighting.sums_rows:
                mean = reweighted(ctx, sums_rows=False).reduce(raw)
            values[name], means[name] = share * value, share * mean
            own_rows = raw.ndim and not (term.view.source or term.view.across)
            sums[name] = (
                _sum(ctx, raw) if own_rows or ctx.mask is not None else _times(weight, mean)
            )
            if term.optimizer and train:
                term_grads[name] = _own_gradient(name, term, ctx, share)
            if term.veto and train:
                vetoes.append(jnp.any(call_scorer(name, term.veto, ctx)))
        weighted = {name: _times(mus[name], values[name]) for name in values}
        own = own_loss(contexts) if None in on else []
        sums["loss"] = loss_sum(mus, sums, weight, own)
        for name, metric in self.scorers.step_metrics.items():
            if metric.view.source not in on:
                continue
            ctx = _with_inputs(jax.lax.stop_gradient, contexts.of(name))  # it may have no gradient
            raw = (
                row_arrays(name, metric.value, ctx) if metric.finish else _values(name, metric, ctx)
            )
            other_rows = bool(metric.view.source or metric.view.across)
            sums[name] = _sum(with_default_mask(ctx, raw), raw, other_rows)
        for name, scorer in (self.scorers.metrics if train else self.scorers.all).items():
            if name in sums and isinstance(pooled := scorer.value, OfSums):
                ctx = contexts.of(name)
                sums[name] = PooledSum(call_scorer(name, pooled.sums, ctx), ctx.weight.sum())
        own = [share * each for each in own]
        loss = functools.reduce(jnp.add, [*weighted.values(), *own] or [jnp.zeros(())])
        vetoed = jnp.array(vetoes, jnp.int32).sum()
        totals = Totals(loss, values, means, weighted, own, sums, weight, vetoed, term_grads)
        return Measurement(totals, contexts.model_state, memories)

    @standard_promotion()
    def means(self, sums: Mapping[str, PyTree], weight: Any) -> dict[str, Any]:
        """Divide each sum by its weight. A term that kept nothing is NaN, and adds no loss."""
        shared, *own = sums["loss"] if isinstance(sums["loss"], list) else [sums["loss"]]
        means = {
            "loss": sum((total / (count + (count == 0)) for total, count in own), shared / weight)
        }
        for name in [*self.scorers.objective.terms, *self.scorers.step_metrics]:
            summed, pooled = sums[name], self.scorers[name].value
            total, count = summed if isinstance(summed, WeightedSum) else (summed, weight)
            if isinstance(summed, PooledSum) and isinstance(pooled, OfSums):
                means[name] = pooled.finish(total) * (count / count)
            else:
                means[name] = jax.tree.map(lambda each, count=count: each / count, total)
        return means

    def finish_of(self, name: str) -> Callable[[PyTree], PyTree] | None:
        """Return the function that turns a metric's means into its value, if it has one."""
        return self.scorers.metrics[name].finish if name in self.scorers.metrics else None

    def summarize(self, sums: Mapping[str, PyTree], weight: Any) -> dict[str, Any]:
        """Return the loss, the terms and the metrics."""
        return {
            name: users_call(finish, mean) if (finish := self.finish_of(name)) else mean
            for name, mean in self.means(sums, weight).items()
        }


@standard_promotion()
def joined_totals(mus: Mapping[str, Scalar], own: Totals, other: Totals) -> Totals:
    """Join two measurements of different terms on one batch."""
    sums = own.sums | other.sums
    terms = {name: sums[name] for name in mus}
    return own._replace(
        loss=own.loss + other.loss,
        values=own.values | other.values,
        means=own.means | other.means,
        weighted=own.weighted | other.weighted,
        sums=sums | {"loss": loss_sum(mus, terms, own.weight, own.model_losses)},
        vetoes=own.vetoes + other.vetoes,
        term_grads=own.term_grads | other.term_grads,
    )


def is_empty(total: PyTree) -> jax.Array | bool:
    """Whether a term's mask kept nothing, so that its value of 0 says nothing."""
    return isinstance(total, WeightedSum) and total.weight == 0


def _values(name: str, scorer: Scorer, ctx: Context) -> jax.Array:
    raw = rows_or_scalar(name, scorer.value, ctx)
    if raw.ndim or ctx.mask is None:
        return raw
    if not (scorer.groups or scorer.couples_rows):
        raise ValueError(
            f"{name!r} is masked but returned one number, so the mask would have no effect. Return "
            f"a value for each row or position, or leave jt.masked out. If it reduces them by "
            f"ctx.weight or ctx.mask itself, declare it: jt.Term(fn, couples_rows=True)."
        )
    return jnp.where(ctx.weight.sum() > 0, raw, 0)


def _sum(ctx: Context, raw: PyTree, other_rows: bool = False) -> PyTree:
    weight = ctx.weight.sum()
    total = jax.tree.map(lambda a: weighted_sum(ctx, a) if a.ndim else _times(weight, a), raw)
    return WeightedSum(total, weight) if other_rows or ctx.mask is not None else total


@standard_promotion()
def loss_sum(
    mus: Mapping[str, Scalar], sums: dict[str, PyTree], weight: jax.Array, of_model: list[jax.Array]
) -> PyTree:
    """One sum for the terms that share the batch's denominator, and one for each of the others."""
    more = [_times(weight, each) for each in of_model]
    shared = [_times(mus[n], each) for n, each in sums.items() if not isinstance(each, WeightedSum)]
    own = [
        WeightedSum(_times(mus[n], s.total), s.weight)
        for n, s in sums.items()
        if isinstance(s, WeightedSum)
    ]
    total = sum(shared + more or [0 * weight])
    return [total, *own] if own else total


def cut_at_zero_weight(ctx: Context, mu: Scalar) -> Context:
    """At mu = 0, cut the term's gradient at its inputs: masking its value leaves 0 * NaN."""
    if isinstance(mu, int | float) and mu != 0:
        return ctx
    return _with_inputs(lambda a: jnp.where(mu != 0, a, jax.lax.stop_gradient(a)), ctx)


def _with_inputs(fn: Callable[[jax.Array], jax.Array], ctx: Context) -> Context:
    """Apply ``fn`` to each array through which a gradient can enter a term."""
    output, params, features = jax.tree.map(fn, (ctx.output, ctx.params, ctx.features))
    return with_same_lets(ctx, output=output, params=params, features=features)


def _times(factor: Scalar, value: jax.Array) -> jax.Array:
    """The product, with 0 * NaN taken as 0."""
    return jnp.where(factor != 0, factor * value, 0)


def _own_gradient(name: str, term: Term, ctx: Context, part: float) -> PyTree:
    def value_at(params: PyTree) -> jax.Array:
        raw = rows_or_scalar(name, term.value, ctx.replace(term_params=params))
        return part * (ctx.reduce(raw) if raw.ndim else raw)

    return jax.grad(value_at)(ctx.term_params)
