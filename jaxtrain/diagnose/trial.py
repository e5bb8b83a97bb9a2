"""The set-up that is being checked, on one batch."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.pytrees import PyTree
from jaxtrain.core.state import TrainState
from jaxtrain.core.step.stages import Stages
from jaxtrain.core.terms.controller import is_held
from jaxtrain.core.terms.objective import Objective, is_switched_off
from jaxtrain.setup.programs import Programs


@dataclasses.dataclass(frozen=True)
class Trial:
    programs: Programs
    state: TrainState
    batch: Batch  # with its sources

    @property
    def objective(self) -> Objective:
        return self.programs.trainer.objective

    @functools.cached_property
    def nudged(self) -> TrainState:
        """The state with a little noise, off special points such as zeros or a hinge's corner."""
        rng = np.random.default_rng(0)

        def nudge(array: jax.Array) -> np.ndarray:
            values = np.asarray(array)
            size = 0.01 * (float(np.abs(values).mean(dtype=float)) if values.any() else 1)
            return (values + size * rng.normal(size=values.shape)).astype(values.dtype)

        return self.state.replace(params=jax.tree.map(nudge, self.state.params))

    @functools.cached_property
    def active(self) -> list[str]:
        """The terms whose weight is ever other than 0."""
        objective, steps = self.objective, [0, *(10**n for n in range(9))]
        names = [] if is_switched_off(objective, "task") else ["task"]
        for name, controller in objective.controllers.items():
            if controller.feedback:
                names += [name] if not is_held(controller) or self.state.mu[name] else []
            elif any(self._scheduled(name, step) for step in steps):
                names.append(name)
        return names

    def _scheduled(self, name: str, at: int) -> bool:
        state = self.state.replace(step=at - 1)
        return bool(self.programs.compiled(Stages.skip)(state).mu[name])


def term_values(
    stages: Stages, state: TrainState, data: Batch, params: PyTree
) -> dict[str, jax.Array]:
    """Each unweighted term of a training step, with no gradient cut off at mu = 0."""
    batch, key = stages.batch(state, data)
    loss, state = stages.loss, state.replace(params=jax.tree.map(jnp.asarray, params))
    ones = dict.fromkeys(loss.objective.terms, 1.0)
    whole = dataclasses.replace(loss, microbatches=1)
    return whole.measure(state, batch, key, ones).totals.values


def term_gradients(stages: Stages, state: TrainState, data: Batch) -> dict[str, PyTree]:
    return stages.loss.term_gradients(state, *stages.batch(state, data))
