"""What the penalties that compare groups of rows share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxtrain.core.batch.rows import row_count
from jaxtrain.core.promotion import standard_promotion
from jaxtrain.core.pytrees import PyTree
from jaxtrain.core.terms.context import Context
from jaxtrain.core.terms.term import Term

_NO_LABEL = jnp.iinfo(jnp.int32).max


class GroupSlots(NamedTuple):
    """Which label has which slot, for a term that remembers something about each group."""

    labels: jax.Array
    filled: jax.Array  # how many slots are taken

    @classmethod
    def empty(cls, groups: int) -> "GroupSlots":
        return cls(jnp.zeros(groups, jnp.int32), jnp.int32(0))

    def slots(self, ctx: Context) -> jax.Array:
        """Whether each row is in each slot's group, ``[groups, rows]``."""
        taken = jnp.arange(len(self.labels), dtype=jnp.int32) < self.filled
        return taken[:, None] & (self.labels[:, None] == _labels(ctx)[None, :])

    def joined(self, ctx: Context) -> "GroupSlots":
        """With the batch's new labels in the free slots, in rising order."""
        numbers = jnp.arange(len(self.labels), dtype=jnp.int32)
        fresh, slots, _ = _smallest(_labels(ctx), ~self.slots(ctx).any(0), len(numbers))
        is_used = slots.any(1)
        labels = jnp.where(numbers < self.filled, self.labels, fresh[numbers - self.filled])
        return GroupSlots(
            labels, jnp.minimum(len(numbers), self.filled + is_used.sum(dtype=jnp.int32))
        )

    def membership(self, ctx: Context) -> jax.Array:
        """As ``membership``, by slot. Evaluation leaves out groups that have none."""
        slots = self.slots(ctx)
        return jnp.where(ctx.train & ~slots.any(0).all(), jnp.nan, slots * ctx.weight[None])


@standard_promotion()
def membership(ctx: Context, groups: int) -> jax.Array:
    """The weight of each row in each group of the batch, as an array ``[groups, rows]``.

    Use it to write a penalty that compares groups. An entry is the row's weight if the row is in
    that group, and 0 otherwise. The groups are sorted by label, and absent groups are rows of zeros
    at the end. Evaluation data without the key ``group`` counts as one group. If the batch has more
    than ``groups`` groups, the result is NaN.

    >>> sizes = jt.Term(lambda ctx: jt.penalties.membership(ctx, 3).sum(1).std(), groups=3)
    """
    member, too_many = _members(ctx, groups)
    return jnp.where(too_many, jnp.nan, member)


def group_term(
    groups: int, value: Callable[[Context, jax.Array], jax.Array], **options: Any
) -> Term:
    """A term ``value(ctx, membership)`` that has no memory. ``options`` are those of ``Term``."""

    def checked(ctx: Context) -> jax.Array:
        member, too_many = _members(ctx, groups)
        return jnp.where(too_many, jnp.nan, value(ctx, member))

    options.setdefault("compares_groups", 1)
    return Term(checked, groups=groups, couples_rows=True, **options)


def or_nan(member: jax.Array, value: jax.Array) -> jax.Array:
    """Keep the NaN of too many groups, which a penalty's masks would hide."""
    return jnp.where(jnp.isnan(member[0, 0]), jnp.nan, value)


def shares(member: jax.Array) -> jax.Array:
    """Weights that sum to 1 within each group that is present."""
    total = member.sum(-1, keepdims=True)
    return member / jnp.where(total > 0, total, 1)


def has_rows(member: jax.Array, least: int = 1) -> jax.Array:
    return (member > 0).sum(-1) >= least


def group_means(member: jax.Array, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The weighted mean of ``rows`` in each group (0 if absent), and which groups are present."""
    total = member.sum(-1)
    sums = (member * jnp.where(member > 0, rows[None, :], 0)).sum(-1)
    return sums / jnp.where(total > 0, total, 1), total > 0


def mean_where(values: jax.Array, present: jax.Array) -> jax.Array:
    """The mean over the first axis, of the entries that are present; 0 if none is."""
    mask = present.reshape(-1, *[1] * (values.ndim - 1))
    return jnp.where(mask, values, 0).sum(0) / jnp.maximum(present.sum(), 1)


def spread(values: jax.Array, present: jax.Array) -> jax.Array:
    """The variance of ``[groups, ...]`` across the groups present, averaged over entries."""
    return mean_where((values - mean_where(values, present)[None]) ** 2, present).mean()


def rerun(ctx: Context, x: PyTree, params: PyTree = None, train: bool | None = None) -> Context:
    """Return the context of another forward pass, since the task may read more than the output."""
    params = ctx.params if params is None else params
    output, features = ctx.forward(x, params, train=train)
    return ctx.replace(output=output, features={**ctx.features, **features}, params=params)


def task_rows(ctx: Context, output: PyTree = None) -> jax.Array:
    _require_whole_rows(ctx)
    rows = ctx.task(output)
    if rows.ndim != 1:
        raise ValueError(
            "This penalty needs the task's loss for each row, but the task returns a scalar. "
            "Return an array of shape [rows] from the task, and jaxtrain will take the mean."
        )
    return rows


def _require_whole_rows(ctx: Context) -> None:
    if ctx.mask is not None and ctx.mask.ndim > 1:
        raise ValueError(
            f"This penalty needs a mask of whole rows, with the shape [rows], but its mask has the "
            f"shape {ctx.mask.shape}. A penalty that is computed from the task's loss, such as "
            f"irm, needs no mask of its own, because it uses the task's."
        )


def _labels(ctx: Context) -> jax.Array:
    _require_whole_rows(ctx)
    if not ctx.train and "group" not in ctx.batch:
        return jnp.full(row_count(ctx.batch), _NO_LABEL, jnp.int32)
    return ctx.batch["group"].astype(jnp.int32)


def _members(ctx: Context, groups: int) -> tuple[jax.Array, jax.Array]:
    _, slots, left = _smallest(_labels(ctx), jnp.ones(row_count(ctx.batch), bool), groups)
    return slots * ctx.weight[None, :], left.any()


def _smallest(labels: jax.Array, among: jax.Array, count: int) -> tuple[jax.Array, ...]:
    """The first distinct labels, the rows of each, and the rows left. Cheaper than sorting."""

    def take(left: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        label = jnp.where(left, labels, _NO_LABEL).min()
        return left & (labels != label), (label, left & (labels == label))

    left, (distinct, slots) = jax.lax.scan(take, among, length=count, unroll=count <= 8)
    return distinct, slots, left
