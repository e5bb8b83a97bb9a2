"""What a term sees: one forward pass, and ways to run the model and the task again."""

import dataclasses
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxtrain.core.batch.rows import Batch, is_whole, row_count
from jaxtrain.core.model import Features, Model
from jaxtrain.core.promotion import standard_promotion
from jaxtrain.core.pytrees import PyTree, Scalar, same_layout, widen
from jaxtrain.core.terms.view import Head, covers, expand_like, joint_mask, row_totals

_MANY = 2**20


class ModelCall(NamedTuple):
    """How the model was called, so that ``Context.apply`` can call it again in the same way."""

    model: Model
    batch: Batch  # before preprocessing
    key: jax.Array
    dtype: jax.typing.DTypeLike | None


class Scope(NamedTuple):
    """Whose context this is, and how it has been narrowed to a head."""

    name: str = ""
    scorer: Any = None
    frozen: PyTree = None
    heads: tuple[tuple[Head, PyTree], ...] = ()  # each with the output that it was chosen from
    task: Callable[..., jax.Array] | None = None
    expected: Callable[..., jax.Array] | None = None
    loss: Any = None  # the term that is the task on its head
    lets: Collection[str] = ()
    let_inputs: tuple[PyTree, ...] = ()  # the output and the batch that the lets were computed from
    probabilities: jax.Array | None = None  # an output that is known not to hold logits


class Weighting(NamedTuple):
    """What each of a term's values counts for, beside the batch's row weights."""

    mean_weight: Scalar
    sums_rows: bool
    mask: jax.Array | None = None
    counts: jax.Array | None = None  # the weights of the term's values: as a rule, the mask
    share: float = 1.0  # of the step's rows, under accumulation
    kept: jax.Array | None = None  # what a step divides by in place of the counts' sum


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Context:
    """The result of a forward pass, which every term and metric receives as its argument.

    Attributes:
        output: The model's raw output, such as logits, with shape ``[rows, ...]``.
        batch: The batch, as a dict of arrays. ``batch["x"]`` has been augmented but not
            preprocessed, which is the form that ``ctx.apply`` takes.
        params: The model's trainable parameters.
        features: The intermediate values that the model exposes, and those of the objective's
            ``let``, by name.
        key: A random key for this term alone. It is new in each step, and fixed in evaluation.
        step: The number of steps taken before this one.
        train: Whether this is a training step. It is a Python bool, so ``if`` can test it.
        memory: The state that this term keeps between steps, if it is a ``jt.Term`` with ``init``.
        term_params: This term's own parameters, if it is a ``jt.Term`` with ``init_params``.
        uses_exposure: Whether the task adds ``log(exposure)`` to the output.
        model_call, scope, weighting: What the methods below work from. A term need not read them.

    >>> def input_gradient(ctx):
    ...     slope = jax.grad(lambda x: ctx.apply(x).sum())(ctx.batch["x"])
    ...     return (slope**2).sum(-1)
    """

    output: PyTree
    batch: Batch
    params: PyTree
    features: Features
    key: jax.Array
    step: jax.Array
    train: bool
    memory: PyTree = None
    term_params: PyTree = None
    uses_exposure: bool = False
    model_call: ModelCall
    weighting: Weighting
    scope: Scope

    def apply(
        self,
        x: PyTree,
        params: PyTree = None,
        *,
        key: jax.Array | None = None,
        train: bool | None = None,
    ) -> PyTree:
        """Make another forward pass and return its output, without changing the model's state.

        The result is differentiable with respect to ``x`` and ``params``.

        Args:
            x: A batch of inputs, before preprocessing.
            params: The parameters to use. The default is ``ctx.params``.
            key: The model's random key. The default repeats the dropout masks of the first pass.
            train: Whether the model is in training mode. The default is ``ctx.train``.
        """
        return self.forward(x, params, key=key, train=train)[0]

    def forward(
        self,
        x: PyTree,
        params: PyTree = None,
        *,
        key: jax.Array | None = None,
        train: bool | None = None,
    ) -> tuple[PyTree, Features]:
        """Do what ``apply`` does, and return the output together with the model's features."""
        model, batch, own_key, dtype = self.model_call
        model = model.replace(params=self.params if params is None else params)
        train = self.train if train is None else train
        key = own_key if key is None else key
        dtype = dtype if train else None
        output, features = widen(model.forward(x, key, train=train, dtype=dtype, batch=batch)[::2])
        for head, _ in self.scope.heads:
            output = head.of_output(output)
        if self.mask is None:
            return output, features
        return cut_gradient(self.mask, (output, features), keep_finite=True)

    def task(self, output: PyTree = None) -> jax.Array:
        """Return the task's loss on each row for ``output``, by default ``ctx.output``."""
        assert self.scope.task
        return self.scope.task(self if output is None else self.replace(output=output))

    def expected(self) -> jax.Array:
        """Return the mean of ``y`` that the output predicts, such as counts or probabilities."""
        assert self.scope.expected
        return self.scope.expected(self)

    @property
    def frozen(self) -> PyTree:
        """The fixed arrays that were given to this term or metric as ``frozen=``."""
        if self.scope.frozen is None:
            raise ValueError(
                f"{self.scope.name!r} reads ctx.frozen, but was given no frozen arrays. Wrap it as "
                f"jt.Term(fn, frozen=arrays) or jt.Metric(fn, frozen=arrays). Each term and metric "
                f"has its own."
            )
        return self.scope.frozen

    @property
    def mask(self) -> jax.Array | None:
        """The weight that ``jt.masked`` gives each row or position, or None without a mask."""
        return self.weighting.mask

    @property
    def ignored(self) -> tuple[float, ...]:
        """The target values that ``jt.masked`` was given as ``ignore=``."""
        return self.scope.scorer.view.ignored if self.scope.scorer else ()

    @property
    @standard_promotion()
    def weight(self) -> jax.Array:
        """The weight of each row, with shape ``[rows]``, or ones if the data has no weights.

        Inside ``jt.masked``, each weight is multiplied by how much of its row the mask keeps.
        """
        weight = self.batch.get("weight", jnp.ones(row_count(self.batch)))
        counts = self.weighting.counts
        return weight if counts is None else weight * row_totals(counts)

    @standard_promotion()
    def reduce(self, rows: jax.Array) -> jax.Array:
        """Reduce ``rows`` to one number, with the row weights and the objective's reduction.

        ``rows`` holds one value for each row or, inside ``jt.masked``, for each entry of the mask.
        """
        ctx = with_default_mask(self, rows)
        return weighted_sum(ctx, rows) / _divisor(ctx)

    def head_of(self, output: PyTree) -> PyTree:
        """Return the part of another output, such as a teacher's, that ``jt.head`` has chosen.

        An output that consists of just that head is returned as it is.
        """
        for head, whole in self.scope.heads:
            if not hasattr(output, "shape") or same_layout(output, whole):
                output = head.of_output(output)
        return output

    def replace(self, **changes: Any) -> Self:
        """Return a copy in which the given fields are replaced.

        For example, ``ctx.replace(batch=other).task()`` computes the task with other labels.
        """
        return dataclasses.replace(self, **changes)


def weighted_sum(ctx: Context, values: jax.Array) -> jax.Array:
    """Sum over the rows, or the mask's axes. An entry without weight adds nothing, even NaN."""
    weight = joint_mask(ctx.batch.get("weight"), ctx.weighting.counts)
    if weight is None:
        return values.sum(0)
    wide = expand_like(weight, values)
    return (wide * jnp.where(wide != 0, values, 0)).sum(tuple(range(weight.ndim)))


def _divisor(ctx: Context) -> Scalar:
    """Return what a sum is divided by. Training uses the data's mean weight, not the batch's."""
    mean_weight, sums_rows, _, counts, share, kept = ctx.weighting
    if not ctx.train and ("weight" in ctx.batch or counts is not None):
        return _positive(ctx.weight.sum())
    if ctx.train and sums_rows:
        return mean_weight * share
    if counts is None:
        return row_count(ctx.batch) * mean_weight
    return _positive(counts.sum() if kept is None else kept * share) * mean_weight


def reweighted(ctx: Context, **changes: Any) -> Context:
    """Return ``ctx`` with other fields in its ``weighting``."""
    return ctx.replace(weighting=ctx.weighting._replace(**changes))


def under_mask(ctx: Context, mask: jax.Array | None, whole_rows: bool = False) -> Context:
    counts = mask if mask is None or not whole_rows else kept_rows(mask)
    return reweighted(ctx, mask=mask, counts=counts, kept=None)


def with_default_mask(ctx: Context, values: PyTree) -> Context:
    """In a batch of ``jt.whole``, let unmasked values count as if a mask kept each of them."""
    first = jax.tree.leaves(values)[0]
    if is_whole(ctx.batch) and ctx.mask is None and first.ndim:
        return under_mask(ctx, jnp.ones(len(first)))
    return ctx


def through_heads(ctx: Context, heads: Iterable[Head]) -> Context:
    """Narrow the output and the target to a head, and then to a head of that, and so on."""
    for head in heads:
        scope = ctx.scope._replace(heads=(*ctx.scope.heads, (head, ctx.output)))
        ctx = ctx.replace(
            output=head.of_output(ctx.output), batch=head.of_batch(ctx.batch), scope=scope
        )
    return ctx


def kept_rows(mask: jax.Array) -> jax.Array:
    return (row_totals(mask) > 0).astype(mask.dtype)


def cut_gradient(weight: jax.Array, tree: PyTree, keep_finite: bool = False) -> PyTree:
    """Let no gradient, not even a NaN, flow back from where the weight is 0.

    With ``keep_finite``, a finite one does flow, since a kept value may depend on that place.
    """

    def cut(array: jax.Array) -> jax.Array:
        if not (covers(weight, array) and jnp.issubdtype(array.dtype, jnp.inexact)):
            return array
        if array.size >= _MANY:  # or XLA computes its gradient anew for each use, in more memory
            array = jax.lax.optimization_barrier(array)
        kept = expand_like(weight.astype(bool), array)
        if not keep_finite:
            return jnp.where(kept, array, jax.lax.stop_gradient(array))
        # The identity with a transpose of its own. A custom_vjp would forbid forward mode.
        return jax.lax.custom_linear_solve(
            lambda a: a, array, lambda _, a: a, lambda _, g: jnp.where(kept | jnp.isfinite(g), g, 0)
        )

    return jax.tree.map(cut, tree)


def _positive(total: jax.Array) -> jax.Array:
    return jnp.where(total > 0, total, 1)
