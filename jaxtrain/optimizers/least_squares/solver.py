"""Levenberg-Marquardt as a ``Solver``."""

import dataclasses
from collections.abc import Collection

import jax
import jax.numpy as jnp
import optax

from jaxtrain.core.arguments import check_number
from jaxtrain.core.jaxprs import digest_scope
from jaxtrain.core.pytrees import PyTree, Scalar
from jaxtrain.core.state import TrainState
from jaxtrain.core.step.solver import Needs, Proposal, Solver, Step
from jaxtrain.core.terms.objective import Objective
from jaxtrain.optimizers.least_squares import checks, damped_step
from jaxtrain.optimizers.least_squares.problem import Problem, curved_terms, mixes_rows

_ROUNDED_STEPS = 10  # that rounding may hold back before the user is told


def levenberg_marquardt(damping: Scalar = 1.0) -> Solver:
    """Damped Gauss-Newton steps, for a ``jt.Trainer`` whose weighted terms are all squares.

    Those are ``jt.squared``, ``jt.losses.squared_error`` and ``jt.penalties.l2``. A step solves
    ``(J'J + damping * D) v = -J'r`` for the residuals r and their Jacobian J, and adds geodesic
    acceleration. If that does not lower the batch's loss, the parameters stay as they are
    and the damping rises. Where J'J is too ill-conditioned, the step comes from J's QR factors.

    Args:
        damping: The first step's, relative to the curvature D. It adapts from there.

    >>> optimizer = jt.optimizers.levenberg_marquardt()
    """
    check_number("damping", damping, least=1e-30)
    return LevenbergMarquardt(damping)


@dataclasses.dataclass(frozen=True, eq=False)
class LevenbergMarquardt(Solver):
    damping: Scalar

    def init(self, params: PyTree) -> damped_step.LevenbergMarquardtState:
        return damped_step.first_state(
            self.damping, checks.dtype_of(params), optax.tree.size(params)
        )

    def propose(self, step: Step) -> Proposal:
        """It takes no gradient of the loss, since the Jacobian gives that."""
        state, problem = step.state, Problem(step.loss, step.state, step.batch, step.key)
        with jax.default_matmul_precision("highest"):
            measured = step.loss.measure(state, step.batch, step.key)
            checks.check_problem(problem)
            with digest_scope("optimizer"):
                move, new, curvatures = damped_step.step(problem, state.opt_state)
        move = problem.unravel(state.rate_scale.astype(move.dtype) * move)
        result = optax.apply_updates(state.params, move), new
        return Proposal(move, measured._replace(curvatures=curvatures), lambda: result)

    def curved_terms(self, objective: Objective, names: Collection[str]) -> Collection[str]:
        return curved_terms(objective, names)

    def needs(self, opt_state: PyTree) -> Needs:
        return Needs("Levenberg-Marquardt", all_rows=True, true_gradient=True)

    def faults(self, step: Step) -> dict[str, jax.Array]:
        mixing = checks.mixing(step.loss, step.state, step.batch, step.key)
        return {mixes_rows(name): mixes for name, mixes in mixing.items()}

    def columns(self, old: TrainState, new: TrainState) -> dict[str, jax.Array]:
        return {"damping": new.opt_state.damping.astype(new.rate_scale.dtype)}

    def warning(self, opt_state: PyTree) -> str | None:
        if opt_state.least.dtype != jnp.float32 or opt_state.rounded < _ROUNDED_STEPS:
            return None
        return (
            "By now, float32 rounding is what limits Levenberg-Marquardt: with any less damping, "
            "its linear system cannot be solved accurately. To go further, call "
            "jax.config.update('jax_enable_x64', True) first and use float64 parameters."
        )
