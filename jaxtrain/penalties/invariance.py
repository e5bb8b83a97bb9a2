"""Penalties that ask one predictor to suit every group."""

import jax
import jax.numpy as jnp

from jaxtrain.core.arguments import check_count
from jaxtrain.core.context import Context
from jaxtrain.core.term import Term
from jaxtrain.penalties.groups import (
    MAX_GROUPS,
    check_groups,
    group_means,
    mean_where,
    membership,
    task_rows,
)


def irm(groups: int, split: bool = False) -> Term:
    """IRMv1 (Arjovsky et al., 2019), for any per-row task loss; a scalar.

    With s the derivative of a row's loss by a scale on the output, at 1, it is the mean over
    groups of (the group's mean s)^2. That is biased upward on small batches. ``split=True``
    multiplies the means over a group's even and odd rows instead: unbiased, possibly negative,
    and it leaves out a group of one row. ``batch["group"]`` numbers the groups from 0.

    >>> objective = objective.add("irm", jt.penalties.irm(groups=2), mu=100.0)
    """
    check_count("groups", groups, most=MAX_GROUPS)

    def value(ctx: Context) -> jax.Array:
        _, slope = jax.jvp(lambda output: task_rows(ctx, output), (ctx.output,), (ctx.output,))
        member = membership(ctx, groups)
        if not split:
            mean, present = group_means(member, slope)
            return mean_where(mean**2, present)
        first = jnp.cumsum(member > 0, axis=1) % 2 == 1
        even, _ = group_means(member * first, slope)
        odd, present = group_means(member * ~first, slope)
        return mean_where(even * odd, present)

    return Term(value, check=check_groups(groups), couples_rows=True)
