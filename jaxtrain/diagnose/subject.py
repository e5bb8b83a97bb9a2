"""The set-up that is being checked, on one batch."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core import step
from jaxtrain.core.batch import Batch
from jaxtrain.core.controller import hold
from jaxtrain.core.measure import measure
from jaxtrain.core.state import TrainState
from jaxtrain.core.trainer import Trainer
from jaxtrain.core.trees import PyTree


@dataclasses.dataclass(frozen=True)
class Subject:
    trainer: Trainer
    state: TrainState
    batch: Batch  # with its sources

    @functools.cached_property
    def nudged(self) -> TrainState:
        """Off the special points where training begins: a layer of zeros, or a hinge's corner."""
        rng = np.random.default_rng(0)

        def nudge(array: jax.Array) -> np.ndarray:
            values = np.asarray(array)
            size = 0.01 * (float(np.abs(values).mean(dtype=float)) if values.any() else 1)
            return (values + size * rng.normal(size=values.shape)).astype(values.dtype)

        return self.state.replace(params=jax.tree.map(nudge, self.state.params))

    @functools.cached_property
    def active(self) -> list[str]:
        """The terms whose weight is ever other than 0."""
        objective, steps = self.trainer.objective, [0, *(10**n for n in range(9))]
        names = (
            [] if not callable(objective.task_weight) and not objective.task_weight else ["task"]
        )
        for name, controller in objective.controllers.items():
            if controller.feedback:
                moves = controller.update is not hold or controller.periodic
                names += [name] if moves or self.state.mu[name] else []
            elif any(self._scheduled(name, step) for step in steps):
                names.append(name)
        return names

    def _scheduled(self, name: str, at: int) -> bool:
        state = self.state.replace(step=at - 1)
        return bool(self.trainer.compiled(step.skip)(state).mu[name])


def term_values(
    trainer: Trainer, state: TrainState, data: Batch, params: PyTree
) -> dict[str, jax.Array]:
    """Each unweighted term of a training step, with no gradient cut off at mu = 0."""
    batch, key = step.training_batch(trainer, state, data)
    ones: PyTree = dict.fromkeys(trainer.objective.terms, 1.0)
    model = step.live_model(trainer, state).replace(params=jax.tree.map(jnp.asarray, params))
    ungated = dataclasses.replace(state, mu=ones)
    return measure(trainer, model, ungated, batch, key, train=True).totals.values


def term_gradients(trainer: Trainer, state: TrainState, data: Batch) -> dict[str, PyTree]:
    batch, key = step.training_batch(trainer, state, data)
    return {n: step.term_gradient(trainer, state, batch, key, n) for n in trainer.objective.terms}
