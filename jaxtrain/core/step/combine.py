"""The gradient stage of a trainer that has a combiner."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax

from jaxtrain.core.arguments import accepts, call_with_optional
from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.jaxprs import digest_scope
from jaxtrain.core.keys import derive
from jaxtrain.core.pytrees import PyTree, cast_like, same_layout
from jaxtrain.core.state import TrainState
from jaxtrain.core.step.loss import Loss
from jaxtrain.core.step.reduce import Measurement
from jaxtrain.core.terms.objective import Objective

Combine: TypeAlias = Callable[..., PyTree]

MAX_TERMS = 128  # each has a backward pass, and a gradient in memory


@dataclasses.dataclass(frozen=True)
class Combiner:
    """A built-in combiner, which declares whether mu has any effect on its direction."""

    combine: Combine
    ignores_mu: bool

    def __call__(self, gradients: dict[str, PyTree], key: jax.Array) -> PyTree:
        return self.combine(gradients, key)


def combined_gradient(
    combine: Combine, loss: Loss, state: TrainState, batch: Batch, key: jax.Array
) -> tuple[PyTree, Measurement]:
    gradients, measured = loss.gradient_by_term(state, batch, key)
    with digest_scope("combine"):
        direction = call_with_optional(combine, [gradients], key=derive(key, "combine"))
    if not same_layout(direction, state.params):
        raise ValueError(
            f"combine returned the shapes {jax.tree.map(jax.numpy.shape, direction)}. Return "
            f"one gradient, with the structure and the shapes of the parameters."
        )
    return cast_like(direction, state.params), measured


def check_combiner(combine: Any, objective: Objective) -> None:
    if not (accepts(combine, 1) or accepts(combine, 2)):
        raise TypeError(
            f"combine must be a function (gradients) or (gradients, key) that returns one "
            f"gradient; got {combine!r}. Call a built-in one, as in jt.combiners.upgrad()."
        )
    if len(objective.terms) > MAX_TERMS:
        raise ValueError(
            f"A combiner takes at most {MAX_TERMS} terms, but the objective has "
            f"{len(objective.terms)}. Add related terms together into one."
        )
    for name, controller in objective.controllers.items():
        if controller.limit is not None and isinstance(combine, Combiner) and combine.ignores_mu:
            raise ValueError(
                f"The mu of {name!r} steers it to a limit, but under this combiner mu does not "
                f"change the direction of a step. Use jt.combiners.upgrad(), or a constant mu."
            )
