"""M-HOF-Opt: steer each term to a setpoint that shrinks while the task still improves."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxtrain.core.arguments import check_number
from jaxtrain.core.factories import factory
from jaxtrain.core.pytrees import Scalar, select
from jaxtrain.core.terms.controller import Controller, Signals

_LARGEST_MOVE = 5.0  # of log mu, in one period


class MhofMemory(NamedTuple):
    """Vectors have an entry for each term under ``mhof``, after one for the task where noted."""

    sums: jax.Array  # over this period, with the task
    steps: jax.Array
    smoothed: jax.Array  # with the task
    best_task: jax.Array
    setpoints: jax.Array
    error: jax.Array  # this term's, smoothed
    gain: jax.Array  # 0 until it is known


@factory
def mhof(
    every: Scalar,
    *,
    start: Scalar = 1e-3,
    gain: Scalar | None = None,
    gain_ratio: Scalar = 0.1,
) -> Controller:
    """Push terms down for as long as the task still improves, with the M-HOF-Opt controller.

    The method is from Sun et al. (2024, arXiv:2403.13728). Each term has a goal, its setpoint,
    which begins 1% below the untrained term. After every period, with the term's mean over it::

        error = (error + term - setpoint) / 2
        mu = mu * exp(clip(gain * error, -5, 5))

    mu stays within 1e-6 and 1e4, and does not move if the term has just crossed its setpoint
    against the sign of ``error``. When the task is at its best so far and all terms under ``mhof``
    have met their setpoints, each setpoint moves a tenth of the way down to its term.

    A term may be negative, or cross zero. One that must grow for the task to be learnt, as logits
    do, never meets its setpoint, and mu then swings: use ``target`` for such a term.

    Args:
        every: Steps in a period, usually those of an epoch.
        start: The value of mu before its first move, which is made ahead of the first step.
        gain: How far log mu moves for each unit of error.
        gain_ratio: Without ``gain``, the gain is set so that the largest first move of a log mu is
            ``5 * gain_ratio``.

    >>> objective = objective.add("size", jt.penalties.l1(), jt.mu.mhof(every=100))
    """
    check_number("every", every, least=1)
    check_number("start", start, 1e-6, 1e4)
    check_number("gain_ratio", gain_ratio, least=0)
    settings = {"mhof": every, "start": start, "gain_ratio": gain_ratio}
    if gain is not None:
        check_number("gain", gain, least=1e-30)
        settings["gain"] = gain

    def steer(
        mu: Scalar, memory: MhofMemory, terms: jax.Array, own: int
    ) -> tuple[jax.Array, MhofMemory]:
        errors = terms - memory.setpoints
        fitted = jnp.where(errors.max() > 0, gain_ratio * _LARGEST_MOVE / errors.max(), 0)
        known = jnp.where(memory.gain > 0, memory.gain, fitted)
        error = (memory.error + errors[own]) / 2
        move = jnp.clip(known * error, -_LARGEST_MOVE, _LARGEST_MOVE)
        move = jnp.where(errors[own] * error < 0, 0, move)  # the term has already crossed over
        return jnp.clip(mu * jnp.exp(move), 1e-6, 1e4), memory._replace(error=error, gain=known)

    def init(signals: Signals) -> tuple[jax.Array, MhofMemory]:
        values, own = _read(signals)
        margins = 0.01 * jnp.abs(values[1:])
        memory = MhofMemory(
            sums=jnp.zeros_like(values),
            steps=jnp.int32(0),
            smoothed=jnp.zeros_like(values),
            best_task=values[0],
            setpoints=values[1:] - margins,
            error=margins[own],
            gain=jnp.asarray(0 if gain is None else gain, values.dtype),
        )
        return steer(start, memory, values[1:], own)

    def update(mu: jax.Array, memory: MhofMemory, signals: Signals) -> tuple[jax.Array, MhofMemory]:
        values, own = _read(signals)
        memory = memory._replace(sums=memory.sums + values, steps=memory.steps + 1)
        means = memory.sums / every
        smoothed = jnp.where(memory.steps == every, means, 0.1 * memory.smoothed + 0.9 * means)
        met = (smoothed[0] < memory.best_task) & (smoothed[1:] <= memory.setpoints).all()
        closed = memory._replace(
            sums=jnp.zeros_like(means),
            smoothed=smoothed,
            best_task=jnp.minimum(smoothed[0], memory.best_task),
            setpoints=jnp.where(met, 0.9 * memory.setpoints + 0.1 * smoothed[1:], memory.setpoints),
        )
        return select(memory.steps % every == 0, steer(mu, closed, means[1:], own), (mu, memory))

    return Controller(init, update, settings=settings, team="mhof")


def _read(signals: Signals) -> tuple[jax.Array, int]:
    names = [name for name, each in signals.controllers.items() if each.team == "mhof"]
    values = [signals.terms[name] for name in ["task", *names]]
    return jnp.stack(values), names.index(signals.name)
