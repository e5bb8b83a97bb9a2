"""How hard each term pulls on the parameters, and whether with the task or against it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import optax

from jaxtrain.core import step
from jaxtrain.core.batch import Batch
from jaxtrain.core.state import TrainState
from jaxtrain.core.trees import widen

if TYPE_CHECKING:
    from jaxtrain.core.trainer import Trainer


def norms_and_cosines(
    trainer: Trainer, state: TrainState, data: Batch
) -> dict[str, dict[str, jax.Array]]:
    """By term: the unweighted gradient's ``norm``, its ``cosine`` with the task's (NaN if either
    is 0), and the ``share`` that the weighted norm has of their sum.
    """
    batch, key = step.training_batch(trainer, state, data)
    mus = trainer.objective.weights(state.step, state.mu)
    grads = {name: widen(step.term_gradient(trainer, state, batch, key, name)) for name in mus}
    norms = {name: optax.tree.norm(grad) for name, grad in grads.items()}
    pulls = {name: jnp.where(mu != 0, jnp.abs(mu) * norms[name], 0) for name, mu in mus.items()}
    return {
        "norm": norms,
        "share": {name: pull / sum(pulls.values()) for name, pull in pulls.items()},
        "cosine": {
            name: jnp.real(optax.tree.vdot(grad, grads["task"])) / norms[name] / norms["task"]
            for name, grad in grads.items()
        },
    }
