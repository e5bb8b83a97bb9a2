"""What the penalties that compare groups of rows share."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.batch import Batch
from jaxtrain.core.checks import require_rows
from jaxtrain.core.context import Context
from jaxtrain.core.term import CheckFn
from jaxtrain.core.trees import PyTree

MAX_GROUPS = 4096  # membership is a dense [groups, rows] array


def check_groups(groups: int) -> CheckFn:
    def check(batch: Batch, output: PyTree, train: bool) -> None:
        if train or "group" in batch:
            group = batch["group"]
            problem = (
                f"is not one of the {groups} groups 0 to {groups - 1}. Raise groups=, or number "
                f"them with numpy.unique(group, return_inverse=True)."
            )
            ok = (group >= 0) & (group < groups) & (group == np.round(group * 1.0))
            require_rows(ok, "group", group, problem)

    return check


def membership(ctx: Context, groups: int) -> jax.Array:
    """Each row's weight within each group, ``[groups, rows]``.

    Evaluation data without a ``group`` is one group.
    """
    group = ctx.batch["group"] if ctx.train else ctx.batch.get("group", 0)
    return (group == jnp.arange(groups)[:, None]) * ctx.weight


def group_means(member: jax.Array, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The weighted mean of ``rows`` in each group (0 if absent), and which groups are present."""
    total = member.sum(-1)
    sums = (member * jnp.where(member > 0, rows, 0)).sum(-1)
    return sums / jnp.where(total > 0, total, 1), total > 0


def mean_where(values: jax.Array, present: jax.Array) -> jax.Array:
    """The mean over the entries that are present; 0 if none is."""
    return jnp.where(present, values, 0).sum() / jnp.maximum(present.sum(), 1)


def task_rows(ctx: Context, output: PyTree = None) -> jax.Array:
    rows = ctx.task(output)
    if rows.ndim != 1:
        raise ValueError("A group penalty needs the task's loss by row. Do not reduce the task.")
    return rows
