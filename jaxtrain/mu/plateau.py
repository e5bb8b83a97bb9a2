"""Hold a term back until the task has been learnt."""

import dataclasses
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxtrain.core.arguments import check_count, check_number
from jaxtrain.core.factories import factory
from jaxtrain.core.promotion import users_call
from jaxtrain.core.pytrees import PyTree, Scalar, as_arrays, conform, select
from jaxtrain.core.terms.controller import (
    Controller,
    Schedule,
    Signals,
    UpdateFn,
    as_controller,
    hold,
)


class PlateauMemory(NamedTuple):
    waiting: jax.Array
    since: jax.Array  # the step at which the open window, or else the inner rule, began
    sums: jax.Array  # of the task and the term, over the open window
    counts: jax.Array  # of the steps in each sum
    first: jax.Array  # the untrained task
    before: jax.Array  # the task's mean over the last window; infinite until there is one
    inner: PyTree


_Answer: TypeAlias = tuple[jax.Array, PlateauMemory]


@factory
def after_plateau(
    mu: Scalar | Schedule | Controller, *, every: int = 50, tolerance: Scalar = 0.01
) -> Controller:
    """Keep the weight at 0 until the task loss levels off, and follow ``mu`` from then on.

    Penalties such as IRM work best on a model that has already learnt its features, which is why
    Arjovsky et al. (2019, arXiv:1907.02893) raise the weight at a step found by search. This rule
    finds the step from the training loss. It averages the task over windows of ``every`` steps,
    and ends the wait, once and for all, after the first window for which::

        previous window - this window <= tolerance * abs(untrained task - this window)

    ``mu`` then starts as it would in a new run: a schedule counts from 0, and ``relative`` uses
    the means of that last window. The history's ``mu/`` column shows when that was. If it is still
    0 at the end, the run was too short and the term had no effect.

    Args:
        mu: A number, a schedule or another rule.
        every: Steps in a window. Raise it if batches are small, since noise ends the wait early.
            Around ``balance`` or ``target`` it is rounded up to a multiple of their ``every``.
        tolerance: The share of the task's whole fall that still counts as no progress.

    >>> mu = jt.mu.resetting(jt.mu.after_plateau(jt.mu.relative(1e4)))
    >>> objective = objective.add("irm", jt.penalties.irm(groups=2), mu)
    """
    check_count("every", every)
    check_number("tolerance", tolerance, 0, 1)
    inner = as_controller("after_plateau", mu)
    if inner.settings.keys() & {"plateau_tolerance"}:  # the two would store one setting
        raise ValueError("after_plateau was given a rule that already waits. Use it only once.")

    def init(signals: Signals) -> tuple[Scalar, PlateauMemory]:
        values, memory = _read(signals), as_arrays(users_call(inner.init, signals)[1])
        zeros, never = jnp.zeros_like(values), jnp.full_like(values[0], jnp.inf)
        waiting = jnp.array(True)
        return 0.0, PlateauMemory(waiting, signals.step, zeros, zeros, values[0], never, memory)

    def close_window(mu: jax.Array, memory: PlateauMemory, signals: Signals) -> _Answer:
        memory = _with_step(memory, signals)
        task, term = memory.sums / jnp.maximum(memory.counts, 1)
        level = memory.before - task <= tolerance * abs(memory.first - task)
        terms = {**signals.terms, "task": task, signals.name: term}
        start = dataclasses.replace(signals, step=0 * signals.step, terms=terms, parts=terms)
        new = mu, memory.inner
        new = select(level, _checked(users_call(inner.init, start), new), new)
        zeros = jnp.zeros_like(memory.sums)
        return new[0], PlateauMemory(~level, signals.step, zeros, zeros, memory.first, task, new[1])

    def periodic(mu: jax.Array, memory: PlateauMemory, signals: Signals) -> _Answer:
        full = signals.step - memory.since >= every
        waited = select(full, close_window(mu, memory, signals), (mu, memory))
        followed = _follow(inner.periodic or hold, mu, memory, signals)
        return select(memory.waiting, waited, followed)

    def update(mu: jax.Array, memory: PlateauMemory, signals: Signals) -> _Answer:
        waited = mu, _with_step(memory, signals)
        new = select(memory.waiting, waited, _follow(inner.update, mu, memory, signals))
        return select(signals.step == memory.since, (mu, memory), new)  # periodic took this step

    def has_settled(memory: PlateauMemory, steps: jax.Array) -> bool:
        if memory.waiting or steps <= memory.since:
            return False
        return inner.has_settled is None or inner.has_settled(memory.inner, steps - memory.since)

    unit = inner.limit_unit
    return dataclasses.replace(
        inner,
        init=init,
        update=update,
        periodic=periodic,
        every=inner.every if inner.periodic else every,
        settings={**inner.settings, "after_plateau": every, "plateau_tolerance": tolerance},
        feedback=True,
        has_settled=has_settled,
        limit_unit=(lambda memory: unit(memory.inner)) if unit else None,
        constant=None,
    )


def _read(signals: Signals) -> jax.Array:
    values = jnp.stack([signals.terms["task"], signals.terms[signals.name]])
    return values.astype(jnp.result_type(float))


def _with_step(memory: PlateauMemory, signals: Signals) -> PlateauMemory:
    """A task of 0 comes from a batch without labels, and a term at mu = 0 may be NaN."""
    values = _read(signals)
    counted = jnp.stack([values[0] != 0, jnp.isfinite(values[1])])
    return memory._replace(
        sums=memory.sums + jnp.where(counted, values, 0),
        counts=memory.counts + counted.astype(values.dtype),
    )


def _follow(rule: UpdateFn, mu: jax.Array, memory: PlateauMemory, signals: Signals) -> _Answer:
    signals = dataclasses.replace(signals, step=signals.step - memory.since)
    mu, kept = _checked(users_call(rule, mu, memory.inner, signals), (mu, memory.inner))
    return mu, memory._replace(inner=kept)


def _checked(new: PyTree, old: PyTree) -> PyTree:
    return conform(new, old, "The (mu, memory) of the rule inside after_plateau")
