"""What Levenberg-Marquardt refuses, because it would minimise something other than the loss."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.batch.whole import holds_whole
from jaxtrain.core.jaxprs import needed_inputs
from jaxtrain.core.model import all_params, in_own_dtypes
from jaxtrain.core.pytrees import PyTree, named_leaves
from jaxtrain.core.state import TrainState, live_model
from jaxtrain.core.step.loss import Loss
from jaxtrain.core.terms.objective import Objective, constant_weight
from jaxtrain.core.terms.squares import MeanSquare, ParameterSquares
from jaxtrain.optimizers.least_squares.problem import Problem, mixes_rows

_ADAM = "or use an optimizer such as Adam."


def dtype_of(params: PyTree) -> jnp.dtype:
    """The widest among the parameters, in which the step is solved."""
    dtypes = {path: jnp.result_type(leaf) for path, leaf in named_leaves(params).items()}
    for path, dtype in dtypes.items():
        if dtype.name not in ("float32", "float64"):
            raise TypeError(
                f"Levenberg-Marquardt needs float32 or float64 parameters, but "
                f"{path or 'params'!r} is {dtype}. Convert it (a complex one to two real ones), "
                f"{_ADAM}"
            )
    if not dtypes:
        raise ValueError("Levenberg-Marquardt has no parameter to train. Freeze fewer of them.")
    return max(dtypes.values(), key=lambda dtype: dtype.itemsize)


def check_problem(problem: Problem) -> None:
    """All that can be told from the shapes."""
    loss = problem.loss
    dtype_of(in_own_dtypes(live_model(loss.model, problem.state)).params)
    if loss.forward.precision == "bfloat16":
        raise ValueError(
            f"Levenberg-Marquardt needs float32 or more. Leave out precision=, {_ADAM}"
        )
    if holds_whole(problem.batch):
        raise ValueError(
            f"Levenberg-Marquardt differentiates each row alone, and a batch in jt.whole has no "
            f"rows. Pad each example to one row, {_ADAM}"
        )
    for name in loss.weights(problem.state):
        _check_term(name, loss.objective)
    _check_rules(problem)
    if not problem.blocks:
        raise ValueError("Levenberg-Marquardt needs a term from jt.squared or squared_error.")


def _check_rules(problem: Problem) -> None:
    """What the model's own library would do in training."""
    loss, state, rules = problem.loss, problem.state, problem.loss.model.rules

    def own_losses(params: PyTree) -> list[jax.Array]:
        measured = loss.measure(state.replace(params=params), problem.batch, problem.key)
        return measured.totals.model_losses

    if rules.loss and any(needed_inputs(jax.make_jaxpr(own_losses)(state.params).jaxpr)):
        raise ValueError(
            f"The model adds losses of its own, such as Keras regularizers, which Levenberg-"
            f"Marquardt cannot read as squares. Replace them with jt.penalties.l2, {_ADAM}"
        )
    params = all_params(state)
    if rules.constrain and rules.constrain(params, state.model_state) is not params:
        raise ValueError(
            f"The model constrains its parameters, which Levenberg-Marquardt's steps cannot "
            f"respect. Build the constraint into the model, as exp does for a positive one, {_ADAM}"
        )


def _check_term(name: str, objective: Objective) -> None:
    term, known = objective.terms[name], constant_weight(objective, name)
    if not isinstance(term.value, MeanSquare | ParameterSquares):
        if known == 0:
            return
        raise ValueError(
            f"Levenberg-Marquardt minimises a sum of squares, but the term {name!r} is not known "
            f"to be one. Write it as jt.squared(residuals), jt.losses.squared_error() or "
            f"jt.penalties.l2(); or give it mu=0, {_ADAM}"
        )
    if known is not None and known < 0:
        raise ValueError(f"The weight of {name!r} is {known}. Make it 0 or more, {_ADAM}")
    if name in objective.controllers and objective.controllers[name].needs_noise:
        raise ValueError(
            f"The rule for the mu of {name!r} takes each loss for its noise, as jt.mu.uncertainty "
            f"does. Levenberg-Marquardt can bring one loss to 0 in a few steps, and the rule would "
            f"then give the other no weight. Use jt.mu.balance() for a condition that can be met, "
            f"or for noisy data a constant: the task's noise variance divided by the term's."
        )
    if term.couples_rows or term.groups or term.update:
        raise ValueError(mixes_rows(name))


def mixing(loss: Loss, state: TrainState, batch: Batch, key: jax.Array) -> dict[str, jax.Array]:
    """By term, whether a row alone gives other residuals than it does within the batch.

    The parameters are nudged first, since a last layer of zeros would hide all that precedes it.
    So would a mu that is 0 for now.
    """
    mus = {name: float(constant_weight(loss.objective, name) != 0) for name in loss.weights(state)}
    problem = Problem(loss, state, batch, key, mus)
    check_problem(problem)
    start = problem.start
    noise = np.cos(np.arange(start.size) ** 2).astype(start.dtype)  # a draw is slow to compile
    flat = jnp.where(start == 0, 0.1 * noise, start * (1 + 0.01 * noise))
    with jax.default_matmul_precision("highest"):
        together, alone = problem.by_batch(flat), problem.by_row(flat)
    tolerance = 10 * float(jnp.finfo(jnp.float32).eps) ** 0.5

    def differ(a: jax.Array, b: jax.Array) -> jax.Array:
        return ((a - b) ** 2 - (tolerance * a) ** 2).sum() > 0

    return jax.tree.map(differ, together, alone)
