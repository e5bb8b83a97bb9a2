"""The whole step. Each stage gets what it uses when it is called, so any field can be replaced."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.jaxprs import named_part
from jaxtrain.core.model import Model, Preprocess
from jaxtrain.core.pytrees import PyTree, cast_like
from jaxtrain.core.state import StepInfo, TrainState, live_model
from jaxtrain.core.step.batch import Augment, device_batch, training_batch
from jaxtrain.core.step.combine import Combine, combined_gradient
from jaxtrain.core.step.forward import Forward
from jaxtrain.core.step.guard import Guarded, UpdateFn, skip_bad_step
from jaxtrain.core.step.loss import Loss
from jaxtrain.core.step.mu import update_mu
from jaxtrain.core.step.optax_adapter.adapter import as_solver
from jaxtrain.core.step.reduce import Measurement, Reduction, Totals, is_empty
from jaxtrain.core.step.solver import Solver, Step
from jaxtrain.core.step.update import evaluated_params, updated
from jaxtrain.core.terms.controller import Schedule
from jaxtrain.core.terms.objective import Objective, term_weights
from jaxtrain.core.terms.scorers import Scorers
from jaxtrain.core.terms.term import Metric


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class TrainerFields:
    """The arguments of a ``jt.Trainer``, checked. It adds the methods that users call."""

    model: Model
    objective: Objective
    optimizer: Any
    metrics: Mapping[str, Metric]
    preprocess: Preprocess | None
    augment: Augment | None
    accumulate: int
    average: Schedule | None
    precision: str | None
    on_nonfinite: str
    max_skips: int
    combine: Combine | None


def model_of(trainer: TrainerFields) -> Model:
    """Return the trainer's model, with the function of the trainer's preprocessing, if any."""
    return (
        trainer.model.replace(preprocess_fn=trainer.preprocess.apply)
        if trainer.preprocess
        else trainer.model
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Stages:
    """The pure functions of a trainer."""

    loss: Loss
    solver: Solver
    augment: Augment | None
    combine: Combine | None
    average: Schedule | None
    guard: Callable[[TrainState, UpdateFn, PyTree, Measurement], Guarded] = skip_bad_step

    @classmethod
    def of(cls, trainer: TrainerFields, shard_rows: Callable[[Batch], Batch] = dict) -> Self:
        """``shard_rows`` tells the compiler how the rows of a batch are divided among devices."""
        scorers = Scorers(trainer.objective, trainer.metrics)
        forward = Forward(scorers, trainer.precision, shard_rows)
        loss = Loss(model_of(trainer), forward, Reduction(scorers), trainer.accumulate)
        return cls(
            loss, as_solver(trainer.optimizer), trainer.augment, trainer.combine, trainer.average
        )

    def train(
        self, state: TrainState, data: Any, due: Collection[str] | None = None
    ) -> tuple[TrainState, StepInfo, dict[str, jax.Array]]:
        """Take a step. The last result holds the solver's columns for the history."""
        step = self.step(state, data)
        grads, measured = self.gradient(state, step.batch, step.key)
        update = functools.partial(updated, self.solver, self.average, step, grads, measured)
        with named_part("optimizer"):
            new, finite, applied = self.guard(state, update, grads, measured)
            columns = self.solver.columns(state, new)  # before a rule for mu can reset the solver
        # At the new parameters: keeping the old ones for a cond would copy them in every step.
        norm = functools.partial(
            self.loss.grad_norm, state.replace(params=new.params), step.batch, step.key
        )
        totals, new = measured.totals, new.replace(step=state.step + 1)
        counts = {name: applied & ~jnp.array(is_empty(s)) for name, s in totals.sums.items()}
        with named_part("mu"):
            new = update_mu(
                self.loss.objective, self.solver, new, totals.means, totals.parts, norm, counts, due
            )
        return new, self._info(state, totals, finite, applied), columns

    def batch(self, state: TrainState, data: Any) -> tuple[Batch, jax.Array]:
        """Return the augmented batch, and the key of this step's draws."""
        return training_batch(self.loss.model, self.loss.scorers.sources, self.augment, state, data)

    def step(self, state: TrainState, data: Any) -> Step:
        """Return the problem that the solver is given."""
        batch, key = self.batch(state, data)
        return Step(
            self.loss,
            state,
            batch,
            key,
            lambda params: self.gradient(state.replace(params=params), batch, key)[0],
        )

    def gradient(
        self, state: TrainState, batch: Batch, key: jax.Array
    ) -> tuple[PyTree, Measurement]:
        """Return the gradient of the loss, or the direction that a combiner puts in its place."""
        if self.combine is None:
            return self.loss.gradient(state, batch, key)
        if (needs := self.solver.needs(state.opt_state)).true_gradient:
            raise ValueError(
                f"{needs.name} needs the gradient of the loss, and a combiner's direction is not "
                f"that. Leave out combine=, or use an optimizer such as Adam."
            )
        return combined_gradient(self.combine, self.loss, state, batch, key)

    def skip(self, state: TrainState) -> TrainState:
        """Return the state after a step that is not applied: only the count and schedules move."""
        objective, new = self.loss.objective, state.replace(step=state.step + 1)
        zeros, counts = (dict.fromkeys(objective.terms, jnp.array(each)) for each in (0.0, False))
        return update_mu(objective, self.solver, new, zeros, zeros, zeros.__getitem__, counts, ())

    def preview(self, state: TrainState, data: Any) -> StepInfo:
        """Return what a training step would measure."""
        totals = self.loss.measure(state, *self.batch(state, data)).totals
        finite = jnp.isfinite(totals.loss)
        return self._info(state, totals, finite, finite & (totals.vetoes == 0))

    def evaluate(self, model: Model, state: TrainState, data: Any) -> StepInfo:
        """Measure ``model`` in evaluation mode. ``state`` supplies the weights and the memories."""
        batch = device_batch(model, self.loss.scorers.sources, data)
        contexts = self.loss.forward(model, state, batch, jax.random.key(0), train=False)
        totals = self.loss.reduce(contexts, term_weights(self.loss.objective, state)).totals
        return self._info(state, totals, jnp.isfinite(totals.loss), jnp.array(False))

    def model_at(self, state: TrainState) -> Model:
        """Return the model to evaluate: the average if there is one, or the solver's result."""
        model = live_model(self.loss.model, state)
        if state.average is None:
            return model.replace(params=evaluated_params(self.solver, model, state))
        return model.replace(
            params=cast_like(state.average.params, state.params), state=state.average.model_state
        )

    def _info(
        self, state: TrainState, totals: Totals, finite: jax.Array, applied: jax.Array
    ) -> StepInfo:
        summary = self.loss.reduce.summarize(totals.sums, totals.weight)
        return StepInfo(
            loss=totals.loss,
            terms=totals.values,
            mu=state.mu,
            metrics={name: summary[name] for name in self.loss.scorers.step_metrics},
            finite=finite,
            applied=applied,
            sums=totals.sums,
            weight=totals.weight,
        )
