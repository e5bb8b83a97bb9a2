"""One Levenberg-Marquardt step, and how its damping adapts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxtrain.core.pytrees import Scalar, select
from jaxtrain.optimizers.least_squares.problem import Problem
from jaxtrain.optimizers.least_squares.systems import Guess, InParameters, InResiduals, system_for

_CORRECTIONS = 7
_WORTHWHILE = 0.02  # the share of the linear step's gain that a correction must add, to get another


class LevenbergMarquardtState(NamedTuple):
    damping: jax.Array  # relative to the curvature
    growth: jax.Array  # the factor on the damping if the next step is rejected
    least: jax.Array  # the damping below which J'J is too coarse, so that J itself is factored
    rounded: jax.Array  # how many useful steps had a damping below that


class Attempt(NamedTuple):
    move: jax.Array
    gain: jax.Array  # by how much the loss falls


class _Search(NamedTuple):
    guess: Guess
    linear: Attempt  # the first step, with the gain that the linear problem promises
    best: Attempt
    tried: jax.Array
    goes_on: jax.Array


def first_state(damping: Scalar, dtype: jnp.dtype, size: int) -> LevenbergMarquardtState:
    """J'J is rounded relative to its norm, which can be ``size`` times the mean curvature."""
    return LevenbergMarquardtState(
        damping=jnp.asarray(damping, dtype),
        growth=jnp.asarray(2, dtype),
        least=jnp.asarray(2 * size * jnp.finfo(dtype).eps, dtype),
        rounded=jnp.int32(0),
    )


def step(
    problem: Problem, state: LevenbergMarquardtState
) -> tuple[jax.Array, LevenbergMarquardtState, dict[str, jax.Array]]:
    """The move of the flat parameters (0 if none helps), the next state, and the curvatures."""
    start, ridge, by_qr = problem.start, problem.ridge, state.damping < state.least
    system = system_for(problem, lambda curvature: state.damping * _units(curvature), by_qr)
    residuals = problem.residuals(start)
    search = _search(problem, system, residuals)
    (velocity, promised), (move, gain) = search.linear, search.best

    eps = float(jnp.finfo(start.dtype).eps)
    loss, helps = residuals @ residuals + (ridge * start) @ start, gain > 0
    # A step that rounding swallows was too short to judge. More damping would never get out.
    too_short = (jnp.abs(promised) <= 4 * eps * loss) | (start + velocity == start).all()
    factor = jnp.maximum(1 / 3, 1 - (2 * gain / promised - 1) ** 3)
    factor = jnp.where(too_short, 1 / 3, jnp.where(helps, jnp.minimum(factor, 2), state.growth))
    factored = jnp.isfinite(system.factor[-1, -1])
    new = LevenbergMarquardtState(
        damping=jnp.clip(state.damping * factor, eps**2, eps**-2),
        growth=jnp.where(helps | too_short, 2, jnp.minimum(2 * state.growth, 64)),
        least=jnp.where(factored, state.least, 4 * state.damping),
        rounded=state.rounded + (by_qr & (gain > 1e-3 * loss)).astype(jnp.int32),
    )
    # No damping repairs a Jacobian that is not finite, so that must not pass for a rejected step.
    is_sound = problem.is_sound & jnp.isfinite(system.curvature.mean())
    move = jnp.where(is_sound, jnp.where(helps, move, 0), jnp.nan)
    return move, new, problem.curvatures(system.squares)


def _units(curvature: jax.Array) -> jax.Array:
    """What the damping is relative to, for each parameter.

    A network trains best with one unit for all, as Levenberg had it. A small model whose parameters
    differ in scale needs Marquardt's, each parameter's own curvature. This is the first, but never
    more than a factor from the second, and the factor grows with the number of parameters.
    """
    units = jnp.minimum(curvature.mean(), float(len(curvature)) ** 2 * curvature)
    return jnp.where(units == 0, 1, units)


def _search(problem: Problem, system: InParameters | InResiduals, before: jax.Array) -> _Search:
    """Take the linear step, and bend it along the residuals' curve for as long as that pays.

    The first correction is geodesic acceleration, with the second derivative as a finite
    difference over the step itself. Later ones add higher orders, and undo the factor's rounding.
    """
    start, ridge = problem.start, problem.ridge
    slope = system.slope(before) + ridge * start

    def attempt(old: _Search) -> _Search:
        move, expected = system.corrected(old.guess)
        after = problem.residuals(start + move)
        gain = (before - after) @ (before + after) - (ridge * move) @ (2 * start + move)
        linear = Attempt(move, move @ (system.damping * move - slope))
        linear = select(old.tried == 0, linear, old.linear)
        best = select(gain > old.best.gain, Attempt(move, gain), old.best)
        pays = (gain > old.best.gain + _WORTHWHILE * linear.gain) & (old.tried < _CORRECTIONS)
        return _Search(Guess(move, after, expected), linear, best, old.tried + 1, pays)

    nothing = Attempt(jnp.zeros_like(start), jnp.array(-jnp.inf, start.dtype))
    first = _Search(system.origin(before), nothing, nothing, jnp.int32(0), jnp.array(True))
    return jax.lax.while_loop(lambda search: search.goes_on, attempt, first)
