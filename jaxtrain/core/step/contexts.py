"""What each term and metric sees of a forward pass: its rows, its head and its mask."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp

from jaxtrain.core.batch.rows import KNOWN_KEYS, Batch, is_whole, row_count
from jaxtrain.core.keys import derive
from jaxtrain.core.promotion import standard_promotion
from jaxtrain.core.pytrees import PyTree, same_layout, select, shapes_of
from jaxtrain.core.state import TermState
from jaxtrain.core.terms.context import (
    Context,
    Scope,
    cut_gradient,
    reweighted,
    through_heads,
    under_mask,
)
from jaxtrain.core.terms.scorers import Scorers
from jaxtrain.core.terms.shared import state_name
from jaxtrain.core.terms.term import Scorer, call_scorer, rows_or_scalar
from jaxtrain.core.terms.view import TARGETS, covers, fill_masked

_TASK_MASK = "_task_mask"  # in the batch, so that it follows rows that a term rearranges


@dataclasses.dataclass(frozen=True, eq=False)
class Contexts:
    """The outcome of a forward pass.

    Attributes:
        passes: The model's run on each source, and under None on the batch's own rows.
        model_state: Only the batch's own rows change it.
    """

    scorers: Scorers
    passes: Mapping[str | None, Context]
    states: Mapping[str, TermState]
    model_state: PyTree
    mask_means: Mapping[str, jax.Array] = dataclasses.field(default_factory=dict)

    @property
    def own(self) -> Context:
        """The batch's own rows, for no term in particular."""
        return self._with_task(self.passes[None], "task", refuses_masks=False)

    def with_lets(self, names: Collection[str], ctx: Context) -> Context:
        """Add these of the objective's shared values to the features."""
        for name, let in self.scorers.objective.lets.items():
            if name not in names:
                continue
            if name in ctx.features:
                raise ValueError(
                    f"The model already has a feature {name!r}. Give the let another name."
                )
            own = self.states.get(state_name(name), TermState())
            shown = under_mask(ctx, None).replace(
                key=derive(self.passes[None].key, state_name(name)),
                memory=own.memory,
                scope=Scope(name, frozen=own.frozen),
            )
            shown = self._with_task(shown, "task", refuses_masks=False)
            try:
                value = call_scorer(name, let.fn, shown)
            except ValueError as error:
                if let.is_optional and isinstance(error.__cause__, KeyError):
                    continue
                raise
            ctx = ctx.replace(features={**ctx.features, name: jax.tree.map(jnp.asarray, value)})
        return ctx

    def with_lets_anew(self, ctx: Context) -> Context:
        """Compute the shared values again, for another output or batch. A head cannot give them."""
        names = ctx.features.keys() & self.scorers.objective.lets
        ctx = ctx.replace(features={n: each for n, each in ctx.features.items() if n not in names})
        return ctx if ctx.scope.heads else self.with_lets(names, ctx)

    @standard_promotion()
    def of(self, name: str, mask: jax.Array | None = None) -> Context:
        """Return the context of a term or metric.

        ``mask`` is for rows that were cut from a batch, whose mask may have read the others.
        """
        scorers, view = self.scorers, self.scorers[name].view
        ctx, is_of_batch = self.passes[view.source], mask is None
        batches = {source: each.batch for source, each in self.passes.items()}
        mask, task = scorers.mask(name, batches) if is_of_batch else mask, scorers.task_of(name)
        if view.across:
            ctx = _joined(ctx, self.passes[view.across])
        if task and scorers[task].view.is_masked:
            with contextlib.suppress(KeyError):  # rows without labels, on which it will not run
                ctx = ctx.replace(
                    batch=ctx.batch | {_TASK_MASK: scorers[task].view.mask(ctx.batch)}
                )
        ctx = through_heads(self._with_state(name, ctx), view.heads)
        if mask is not None:
            ctx = _masked(ctx, mask)
            if is_of_batch and name in self.mask_means:
                ctx = reweighted(ctx, kept=scorers.mask_denominator(name, batches, self.mask_means))
        return self._with_task(ctx, task, refuses_masks=mask is None)

    def _with_state(self, name: str, ctx: Context) -> Context:
        own = self.states.get(name, TermState())
        key = derive(self.passes[None].key, f"term/{name}")
        scope = ctx.scope._replace(name=name, scorer=self.scorers[name], frozen=own.frozen)
        return ctx.replace(key=key, memory=own.memory, term_params=own.params, scope=scope)

    def _with_task(self, ctx: Context, task: str | None, refuses_masks: bool) -> Context:
        return ctx.replace(
            uses_exposure=task is not None and self.scorers.objective.terms[task].uses_exposure,
            scope=ctx.scope._replace(
                task=functools.partial(self._task, task, refuses_masks),
                expected=functools.partial(self._expected, task),
                loss=task and self.scorers[task],
                lets=self.scorers.objective.lets,
                let_inputs=(ctx.output, ctx.batch),
            ),
        )

    @standard_promotion()
    def _task(self, task: str | None, refuses_masks: bool, ctx: Context) -> jax.Array:
        """Return the task's loss by row, or by position for a caller with such a mask."""
        name, own = self._as_task(task, ctx)
        term, rank = self.scorers[name], 1 if ctx.mask is None else ctx.mask.ndim
        if not term.view.is_masked:
            return rows_or_scalar(name, term.value, own if rank > 1 else under_mask(own, None))
        if refuses_masks:
            raise ValueError(
                f"ctx.task() is the masked term {name!r}, so a term that is built on it must leave "
                f"out the same rows. Wrap that term in jt.masked too, with the same mask."
            )
        mask = ctx.batch[_TASK_MASK] if _TASK_MASK in ctx.batch else term.view.mask(ctx.batch)
        values = rows_or_scalar(name, term.value, with_safe_padding(_masked(own, mask)))
        if values.ndim <= rank:
            return values if values.ndim < mask.ndim else jnp.where(mask > 0, values, 0)
        axes = tuple(range(rank, mask.ndim))
        total, count = (mask * jnp.where(mask > 0, values, 0)).sum(axes), mask.sum(axes)
        return total / jnp.where(count > 0, count, 1)

    def _expected(self, task: str | None, ctx: Context) -> jax.Array:
        name, own = self._as_task(task, ctx)
        if (expected := self.scorers.objective.terms[name].expected) is None:
            raise ValueError(
                "The task does not define how to convert the model's output to a predicted mean of "
                "'y'. Use a loss from jt.losses, or wrap yours as jt.Term(loss, expected=lambda "
                "ctx: ...)."
            )
        return call_scorer(name, expected, own)

    def _as_task(self, task: str | None, ctx: Context) -> tuple[str, Context]:
        """Return the task's name and context. Heads that ``ctx`` has applied are not repeated."""
        if task is None:
            raise ValueError(
                "This term is computed from the loss of its head, but the objective has no loss on "
                "that head. Add one with jt.head and the same name or output=, or leave this term "
                "outside jt.head."
            )
        is_changed = any(map(operator.is_not, (ctx.output, ctx.batch), ctx.scope.let_inputs))
        if ctx.scope.lets and is_changed:
            ctx = self.with_lets_anew(ctx)
        taken = sum(head.output is not None for head, _ in ctx.scope.heads)
        heads = list(self.scorers[task].view.heads)
        while taken:
            taken -= heads.pop(0).output is not None
        own = [head for head, _ in ctx.scope.heads]  # a target must not be transformed twice
        heads = [head for head in heads if head.output is not None or head not in own]
        return task, through_heads(self._with_state(task, ctx), heads)


def _masked(ctx: Context, mask: jax.Array) -> Context:
    """Keep what a mask leaves out from spoiling the gradient of the context's term.

    A term with a check, or with groups, must meet only the values that were checked. Any other may
    read beyond the mask, as a difference of neighbours does, and so loses only what is unusable.
    """
    scorer = ctx.scope.scorer
    is_free = _may_read_beyond_mask(scorer)
    output, features = cut_gradient(mask, (ctx.output, ctx.features), keep_finite=is_free)
    batch = fill_masked(ctx.batch, mask, only=ctx.ignored if is_free else None)
    ctx = ctx.replace(output=output, features=features, batch=batch)
    return under_mask(ctx, mask, scorer.whole_rows)


def _may_read_beyond_mask(scorer: Scorer) -> bool:
    return not (scorer.check or scorer.groups)


@standard_promotion()
def with_safe_padding(ctx: Context) -> Context:
    """Replace masked entries by kept ones, if they spoil the gradient and do not affect the value.

    Finite padding can do that: log(y) of a 0 gives NaN to whatever else that position reads, such
    as a learnt variance or its neighbour. Each of the user's own keys is tried apart from the
    targets, so a term may read some of them on purpose.
    """
    name, scorer, mask = ctx.scope.name, ctx.scope.scorer, ctx.mask
    if mask is None or scorer.follows_task or not _may_read_beyond_mask(scorer):
        return ctx  # the task has seen to them, or ``_masked`` has
    given = [each.mask for each in scorer.view.masks if each.mask is not None]
    rounds = [TARGETS] if given and "y" in ctx.batch else []
    for key in sorted(key for key in ctx.batch if key not in (*KNOWN_KEYS, *given, _TASK_MASK)):
        arrays = jax.tree.leaves(ctx.batch[key])
        if any(jnp.issubdtype(a.dtype, jnp.number) and covers(mask, a) for a in arrays):
            rounds.append(frozenset([key]))
    if not rounds:
        return ctx
    inputs = {part: getattr(ctx, part) for part in ("output", "features", "params", "term_params")}

    def kept_values(shift: jax.Array, batch: Batch) -> tuple[jax.Array, jax.Array]:
        moved = jax.tree.map(
            lambda a: a + shift.astype(a.dtype) if jnp.issubdtype(a.dtype, jnp.inexact) else a,
            jax.lax.stop_gradient(inputs),
        )
        values = rows_or_scalar(name, scorer.value, with_same_lets(ctx, batch=batch, **moved))
        values = jnp.where(ctx.weighting.counts > 0, values, 0)  # type: ignore[operator]
        return values.sum(), jax.lax.stop_gradient(values)

    batch, zero = ctx.batch, jnp.zeros(())
    try:
        slope, values = jax.grad(kept_values, has_aux=True)(zero, batch)
    except ValueError:  # a while loop or a callback has no gradient, so assume the worst
        slope, values = jnp.nan, kept_values(zero, batch)[1]
    for keys in rounds:
        filled = fill_masked(batch, mask, keys=keys)
        is_unread = jnp.allclose(kept_values(zero, filled)[1], values, rtol=1e-6, atol=0)
        batch = select(is_unread & ~jnp.isfinite(slope), filled, batch)
    return with_same_lets(ctx, batch=batch)


def with_same_lets(ctx: Context, **changes: PyTree) -> Context:
    """Replace fields by values for which the lets need not be computed again."""
    ctx = ctx.replace(**changes)
    return ctx.replace(scope=ctx.scope._replace(let_inputs=(ctx.output, ctx.batch)))


def _joined(own: Context, other: Context) -> Context:
    """Return the rows of both as two groups, with the keys that they share.

    An array whose rows differ in shape between the two, as sequences may, is left out.
    """
    if is_whole(own.batch) or is_whole(other.batch):
        raise ValueError(
            "jt.across joins the rows of two batches, and a batch in jt.whole has none. Put both "
            "domains into one batch, and compare them in a term of your own."
        )

    def stacked(a: jax.Array, b: jax.Array) -> jax.Array | None:
        if a.shape[1:] != b.shape[1:]:
            return None
        return jnp.concatenate([a, b]) if a.ndim else a

    join = functools.partial(jax.tree.map, stacked)

    def shared(a: Batch, b: Batch) -> Batch:
        alike = [
            key for key in a if key in b and same_layout(shapes_of(a[key], 1), shapes_of(b[key], 1))
        ]
        return {key: join(a[key], b[key]) for key in alike}

    sizes = row_count(own.batch), row_count(other.batch)
    more = {"group": jnp.concatenate([jnp.full(n, group) for group, n in enumerate(sizes)])}
    if "weight" in own.batch | other.batch:
        more["weight"] = join(*(each.weight / each.weighting.mean_weight for each in (own, other)))
    return own.replace(
        output=join(own.output, other.output),
        features={
            name: join(own.features[name], other.features[name])
            for name in own.features
            if name in other.features
        },
        batch=shared(own.batch, other.batch) | more,
        model_call=own.model_call._replace(
            batch=shared(own.model_call.batch, other.model_call.batch)
        ),
        weighting=own.weighting._replace(mean_weight=1.0),
    )
