"""Terms that train for the worst group, or for a group that was held out."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxtrain.core.arguments import check_choice, check_count, check_number
from jaxtrain.core.factories import factory
from jaxtrain.core.pytrees import PyTree, Scalar
from jaxtrain.core.terms.context import Context
from jaxtrain.core.terms.term import Term
from jaxtrain.penalties.groups import (
    GroupSlots,
    group_means,
    group_term,
    has_rows,
    mean_where,
    or_nan,
    rerun,
    shares,
    task_rows,
)

MAX_MLDG_GROUPS = 32  # each adds two passes to the compiled step


class DroMemory(NamedTuple):
    roster: GroupSlots
    log_q: jax.Array


@factory
def group_dro(groups: int, eta: Scalar = 0.01) -> Term:
    """Group distributionally robust optimisation (GroupDRO), which favours the worst groups.

    It keeps a weight ``q[g]`` for each group, equal at first. With ``R[g]`` the mean of the task's
    loss in group g, each step computes

        q[g] = q[g] * exp(eta * R[g]),  normalised to sum to 1
        the term's mean over rows = sum(q * R) - the task's mean over rows

    So at mu = 1 and ``task_weight=1``, the total loss is GroupDRO's ``sum(q * R)``, and a smaller
    mu stays closer to the plain mean. No gradient flows through q. A group that is absent from a
    batch keeps its weight.

    Reference: Sagawa et al. (2020), arXiv:1911.08731.

    >>> objective = objective.add("dro", jt.penalties.group_dro(groups=3))
    """
    check_number("eta", eta, least=0)

    def init(ctx: Context) -> DroMemory:
        return DroMemory(
            GroupSlots.empty(groups).joined(ctx), jax.nn.log_softmax(jnp.zeros(groups))
        )

    def update(ctx: Context) -> DroMemory:
        slots, log_q = ctx.memory.roster.joined(ctx), ctx.memory.log_q
        risks, present = group_means(slots.membership(ctx), jax.lax.stop_gradient(task_rows(ctx)))
        raised = log_q + eta * risks
        kept = jax.nn.logsumexp(log_q, where=present) - jax.nn.logsumexp(raised, where=present)
        return DroMemory(slots, jax.nn.log_softmax(jnp.where(present, raised + kept, log_q)))

    def value(ctx: Context) -> jax.Array:
        member = ctx.memory.roster.membership(ctx)
        q = jax.nn.softmax(ctx.memory.log_q, where=has_rows(member))
        weight = member.sum(0)
        by_row = jnp.matmul(q, shares(member), precision="highest")
        factor = by_row * weight.sum() / jnp.where(weight > 0, weight, 1)
        return or_nan(member, jnp.where(weight > 0, (factor - 1) * task_rows(ctx), 0))

    return Term(
        value,
        init=init,
        update=update,
        groups=groups,
        compares_groups=1,
        couples_rows=True,
        follows_task=True,
        exact_gradient=False,
    )


@factory
def mldg(groups: int, inner_lr: Scalar, inner: Literal["sgd", "adam"] = "sgd") -> Term:
    """First-order meta-learning for domain generalisation (MLDG).

    Each step holds out one group h at random, and measures its loss after a gradient step on each
    other group. With ``R[g](p)`` the mean loss of group g at the parameters p, it is the scalar

        mean over groups g other than h of  R[h](p - inner_lr * gradient of R[g](p))

    No gradient flows through the inner gradient. mu is the paper's beta. With ``inner="adam"``, the
    inner step is the first step of a new Adam optimizer, as in DomainBed. The term costs about
    three passes over the batch for each group, and is 0 if only one group is present.

    Reference: Li et al. (2017), arXiv:1710.03463.

    >>> objective = objective.add("mldg", jt.penalties.mldg(groups=3, inner_lr=0.01))
    """
    check_count("groups", groups, least=2, most=MAX_MLDG_GROUPS)
    check_number("inner_lr", inner_lr, least=0)
    check_choice("inner", inner, ("sgd", "adam"))

    def value(ctx: Context, member: jax.Array) -> jax.Array:
        def risks(params: PyTree) -> jax.Array:
            return group_means(member, task_rows(rerun(ctx, ctx.batch["x"], params)))[0]

        present = has_rows(member)
        held_out = jax.random.categorical(ctx.key, jnp.where(present, 0, -jnp.inf))
        others = (held_out + jnp.arange(1, groups, dtype=held_out.dtype)) % groups
        now, pull_back = jax.vjp(risks, jax.lax.stop_gradient(ctx.params))
        after = []
        for other in others:
            (slope,) = pull_back(jax.nn.one_hot(other, groups, dtype=now.dtype))
            if inner == "adam":
                slope = jax.tree.map(lambda g: g / (jnp.abs(g) + 1e-8), slope)
            after.append(risks(optax.tree.add_scale(ctx.params, -inner_lr, slope))[held_out])
        return mean_where(jnp.stack(after), present[others])

    return group_term(groups, value, follows_task=True, exact_gradient=False)
