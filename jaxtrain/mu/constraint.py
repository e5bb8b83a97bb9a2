"""Set mu to the Lagrange multiplier of a limit on its term.

log mu follows a proportional-integral controller on the term's relative excess over the limit. The
integral part finds the multiplier at any scale, and the proportional part damps the oscillation, as
in Sohrabi et al. (2024). How fast the model responds to mu is unknown, so three guards adapt it:

- Each crossing of the limit lowers a gain: the proportional one if crossings come quickly (ringing,
  or the noise of small batches), otherwise the integral one. Both recover slowly.
- A slow optimizer lags for thousands of steps, and the integral would wind up meanwhile. So while
  the term falls, mu does not rise far past the ratio of the gradient norms, where more of it would
  hardly change the direction. If the term stalls there, that cap is raised.
- A fast optimizer diverges once mu is too large for its step, which raises the term and so mu.
  So mu is halved, and held down for a while, when the loss rises faster and faster.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxtrain.core.arguments import check_number
from jaxtrain.core.factories import factory
from jaxtrain.core.pytrees import Scalar
from jaxtrain.core.terms.controller import Controller, Signals
from jaxtrain.mu.ratio import BOUNDS, gradient_ratio

_DAMPING = 3.0  # the proportional gain, at most
_SLEW = 0.1  # the most that it moves log mu in a step
_RINGING_STEPS = 40  # crossings of the limit closer than this come from too much of that gain
_BACK_OFF = 0.7  # the factor on a gain at each crossing that it is blamed for
_LEAST_GAINS = (0.01, 0.2)
_RECOVERY = 1e-3  # of the logarithm of a gain or the ceiling, each step
_WINDOW = (1e-4, 5.0)  # for mu, in units of the gradient ratio
_RUNAWAY_STEPS = 4


class TargetMemory(NamedTuple):
    unit: jax.Array  # the excess that counts as 1
    noise: jax.Array  # how much the term jumps about from step to step
    ratio: jax.Array  # of the gradient norms
    stretch: jax.Array  # the factor on the top of the window
    levels: jax.Array  # the smoothed excess, now and at the last measurement
    ceiling: jax.Array
    gains: jax.Array  # the shares in use of the proportional and the integral gain
    push: jax.Array  # the proportional part of log mu
    last: jax.Array  # the step before's rest of the loss, mean term and reduced term
    last_change: jax.Array
    since_crossing: jax.Array
    rising: jax.Array  # steps in a row in which the loss rose faster


@factory
def target(
    limit: Scalar, *, tolerance: Scalar = 0.02, rate: Scalar = 0.03, every: int = 50
) -> Controller:
    """Keep the term's mean over training rows at or below ``limit``, with the least mu that does.

    mu rises while the term is above the limit and falls while it is below, by the formula::

        excess = (term - limit) / abs(limit)
        log mu += rate * excess + 3 * (tanh(excess) - tanh(previous excess))

    This is a proportional-integral controller, as in Sohrabi et al. (2024, "On PI Controllers for
    Updating Lagrange Multipliers in Constrained Optimization"). Both parts are capped, and they
    weaken when the term oscillates or is noisy. For a limit of 0, the excess is divided by the
    size of the untrained term. mu stays within 1e-15 and 1e15.

    ``result.targets`` says whether the limit was met, and early stopping prefers epochs that meet
    it. Allow about a thousand steps for mu to settle.

    Args:
        tolerance: The term settles about the limit, so it counts as met up to this share above.
            For a limit of 0, it is a share of the untrained term, or of 1 if that is 0.
        rate: How far log mu moves in a step when the term is twice the limit.
        every: Steps between measurements of the task's and the term's gradient norms, whose ratio
            keeps mu in a useful range. A measurement costs two extra gradient computations.

    >>> objective = objective.add("sd", jt.penalties.spectral_decoupling(), jt.mu.target(4.0))
    """
    check_number("limit", limit)
    check_number("tolerance", tolerance, least=0)
    check_number("rate", rate, 0, 1)

    def read(signals: Signals, mu: Scalar) -> jax.Array:
        others = [part for name, part in signals.parts.items() if name != signals.name]
        rest, own = sum(others), signals.parts[signals.name] / mu
        return jnp.stack([rest, signals.terms[signals.name], own])

    def init(signals: Signals) -> tuple[jax.Array, TargetMemory]:
        task, term, values = signals.terms["task"], signals.terms[signals.name], read(signals, 1)
        own_size = jnp.where(term != 0, jnp.abs(term), 1)
        unit = jnp.where(limit != 0, jnp.abs(limit), own_size)
        by_value = jnp.where(task != 0, jnp.abs(task), 1) / jnp.maximum(jnp.abs(term), unit)
        ratio = gradient_ratio(signals, jnp.clip(by_value, *BOUNDS))
        zero = jnp.zeros_like(term)
        memory = TargetMemory(
            unit=unit,
            noise=zero,
            ratio=ratio,
            stretch=zero + 1,
            levels=jnp.full(2, term - limit),
            ceiling=zero + BOUNDS[1],
            gains=jnp.ones(2),
            push=_DAMPING * jnp.tanh((term - limit) / unit),
            last=values,
            last_change=0 * values,
            since_crossing=jnp.int32(0),
            rising=jnp.int32(0),
        )
        return jnp.clip(jnp.minimum(ratio, by_value), *BOUNDS), memory

    def measure(
        mu: jax.Array, memory: TargetMemory, signals: Signals
    ) -> tuple[jax.Array, TargetMemory]:
        now, before = memory.levels
        capped = mu >= 0.5 * _WINDOW[1] * memory.stretch * memory.ratio
        stalled = (now > 0) & (now > 0.998 * before)
        stretch = memory.stretch * jnp.where(capped, jnp.where(stalled, 3.0, 1.0), 0.9)
        return mu, memory._replace(
            ratio=gradient_ratio(signals, memory.ratio),
            stretch=jnp.clip(stretch, 1, BOUNDS[1]),
            levels=jnp.full(2, now),
        )

    def update(
        mu: jax.Array, memory: TargetMemory, signals: Signals
    ) -> tuple[jax.Array, TargetMemory]:
        mu = jnp.clip(mu, *BOUNDS)  # one that was set to 0 could never rise
        values = read(signals, mu)

        change, unit = values - memory.last, jnp.maximum(memory.unit, memory.noise)
        error = (values[1] - limit) / unit

        crossed = (values[1] > limit) != (memory.last[1] > limit)
        quick = memory.since_crossing < _RINGING_STEPS
        gains = jnp.where(crossed & jnp.stack([quick, ~quick]), _BACK_OFF, jnp.exp(_RECOVERY))
        gains = jnp.clip(gains * memory.gains, jnp.array(_LEAST_GAINS), 1)
        push = gains[0] * _DAMPING * jnp.tanh(error)
        push = jnp.clip(push, (memory.push - _SLEW), (memory.push + _SLEW))
        moved = mu * jnp.exp(gains[1] * rate * jnp.clip(error, -3, 3) + push - memory.push)
        # The window stops mu but never drags it, since one batch's ratio may be far off.
        bottom, top = _WINDOW[0] * memory.ratio, _WINDOW[1] * memory.stretch * memory.ratio
        moved = jnp.clip(moved, jnp.minimum(mu, bottom), jnp.maximum(mu, top))

        rise, rise_before = (c[0] + mu * c[2] for c in (change, memory.last_change))
        faster = (rise_before > 0) & (rise > 1.1 * rise_before) & (change[1] > (1e-4 * unit))
        rising = jnp.where(faster, memory.rising + 1, 0)
        recovered = jnp.minimum(memory.ceiling * jnp.exp(_RECOVERY), BOUNDS[1])
        runaway = (rising >= _RUNAWAY_STEPS) & (change[1] > (4 * memory.noise))
        ceiling = jnp.where(runaway, mu / 2, recovered)

        levels = memory.levels
        return jnp.clip(jnp.minimum(moved, ceiling), *BOUNDS), memory._replace(
            noise=(0.99 * memory.noise) + 0.01 * jnp.abs(change[1] - memory.last_change[1]),
            levels=levels.at[0].add(0.05 * (values[1] - limit - levels[0])),
            ceiling=ceiling,
            gains=gains,
            push=push,
            last=values,
            last_change=change,
            since_crossing=jnp.where(crossed, 0, memory.since_crossing + 1),
            rising=rising,
        )

    return Controller(
        init,
        update,
        periodic=measure,
        every=every,
        limit=(limit, tolerance),
        limit_unit=lambda memory: memory.unit,
        settings={"target": limit, "rate": rate, "every": every},
    )
