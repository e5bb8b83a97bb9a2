"""The whole step. Each stage gets what it uses when it is called, so any field can be replaced."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp

from jaxtrain.core.batch.convert import require_input
from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.jaxprs import digest_scope
from jaxtrain.core.keys import derive
from jaxtrain.core.model import Model, Preprocess, in_own_dtypes
from jaxtrain.core.pytrees import PyTree
from jaxtrain.core.state import StepInfo, TrainState, averaged_model, live_model
from jaxtrain.core.step.batch import Augment, device_batch, transformed
from jaxtrain.core.step.combine import Combine, combined_gradient
from jaxtrain.core.step.forward import Forward
from jaxtrain.core.step.guard import Guarded, UpdateFn, skip_bad_step
from jaxtrain.core.step.loss import Loss
from jaxtrain.core.step.mu import Readings, update_mu
from jaxtrain.core.step.optax_adapter.adapter import as_solver
from jaxtrain.core.step.reduce import Measurement, Reduction, Totals, is_empty
from jaxtrain.core.step.solver import Solver, Step
from jaxtrain.core.step.update import evaluated_params, updated
from jaxtrain.core.terms.controller import Schedule
from jaxtrain.core.terms.objective import Objective, term_weights
from jaxtrain.core.terms.scorers import Scorers
from jaxtrain.core.terms.term import Metric

T = TypeVar("T")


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
    prepare: Augment | None


def model_of(trainer: TrainerFields) -> Model:
    """Return the trainer's model, with the function of the trainer's preprocessing, if any."""
    model, preprocess = trainer.model, trainer.preprocess
    return model.replace(preprocess_fn=preprocess.apply) if preprocess else model


@dataclasses.dataclass(frozen=True, eq=False)
class Stages:
    """The pure functions of a trainer."""

    loss: Loss
    solver: Solver
    augment: Augment | None
    prepare: Augment | None
    combine: Combine | None
    average: Schedule | None
    guard: Callable[[TrainState, UpdateFn, PyTree, Measurement], Guarded] = skip_bad_step

    @classmethod
    def of(cls, trainer: TrainerFields, shard_rows: Callable[[Batch], Batch] = dict) -> Self:
        """``shard_rows`` tells the compiler how the rows of a batch are divided among devices."""
        scorers = Scorers(trainer.objective, trainer.metrics)
        forward = Forward(scorers, trainer.precision, shard_rows)
        loss = Loss(model_of(trainer), forward, Reduction(scorers), trainer.accumulate)
        solver = as_solver(trainer.optimizer)
        return cls(loss, solver, trainer.augment, trainer.prepare, trainer.combine, trainer.average)

    def train(
        self,
        state: TrainState,
        data: Any,
        due: Collection[str] | None = None,
        allows_grad: bool = False,
    ) -> tuple[TrainState, StepInfo, dict[str, jax.Array]]:
        """Take a step. The last result holds the solver's columns for the history."""
        step = self.step(state, data)._replace(due=due, allows_grad=allows_grad)
        grads, measured, _ = proposal = self.solver.propose(step)
        update = functools.partial(updated, self.solver, self.average, step, proposal)
        with digest_scope("optimizer"):
            new, finite, applied = self.guard(state, update, grads, measured)
            columns = self.solver.columns(state, new)  # before a rule for mu can reset the solver
        # At the new parameters: keeping the old ones for a cond would copy them in every step.
        norm = functools.partial(
            self.loss.grad_norms, state.replace(params=new.params), step.batch, step.key
        )
        totals, new = measured.totals, new.replace(step=state.step + 1)
        counts = {name: applied & ~jnp.array(is_empty(s)) for name, s in totals.sums.items()}
        readings = Readings(totals.means, totals.weighted, norm, counts, measured.curvatures or {})
        with digest_scope("mu"):
            new = update_mu(self.loss.objective, self.solver, new, readings, due)
        return new, self._info(state, totals, finite, applied), columns

    def batch(self, state: TrainState, data: Any) -> tuple[Batch, jax.Array]:
        """Return the augmented and prepared batch, and the key of this step's draws."""
        model = self.loss.model
        sources = self.loss.scorers.sources
        key = derive(state.key, "step", state.step)
        batch = device_batch(model, sources, data)
        batch = transformed("augment", self.augment, key, model, batch, sources)
        return self.prepared(batch, key), key

    def prepared(self, data: Any, key: jax.Array, sources: Collection[str] | None = None) -> Batch:
        """Return a batch as evaluation sees it. ``sources`` names those in it, by default all."""
        model, sources = self.loss.model, self.loss.scorers.sources if sources is None else sources
        batch = device_batch(model, sources, data)
        batch = transformed("prepare", self.prepare, key, model, batch, sources)
        require_input(batch)
        return batch

    def step(self, state: TrainState, data: Any) -> Step:
        """Return the problem that the solver is given."""
        if self.combine and (needs := self.solver.needs(state.opt_state)).true_gradient:
            raise ValueError(
                f"{needs.name} needs the gradient of the loss, and a combiner's direction is not "
                f"that. Leave out combine=, or use an optimizer such as Adam."
            )
        return Step(self.loss, state, *self.batch(state, data), self._differentiate)

    def gradient(
        self, state: TrainState, batch: Batch, key: jax.Array
    ) -> tuple[PyTree, Measurement]:
        """Return the gradient of the loss, or the direction that a combiner puts in its place."""
        return self._differentiate(self.loss, state, batch, key)

    def _differentiate(
        self, loss: Loss, state: TrainState, batch: Batch, key: jax.Array
    ) -> tuple[PyTree, Measurement]:
        if self.combine is None:
            return loss.gradient(state, batch, key)
        return combined_gradient(self.combine, loss, state, batch, key)

    def skip(self, state: TrainState) -> TrainState:
        """Return the state after a step that is not applied: only the count and schedules move."""
        objective, new = self.loss.objective, state.replace(step=state.step + 1)
        zeros, counts = (dict.fromkeys(objective.terms, jnp.array(each)) for each in (0.0, False))
        readings = Readings(zeros, zeros, lambda _: zeros, counts, {})
        return update_mu(objective, self.solver, new, readings, due=())

    def preview(self, state: TrainState, data: Any) -> StepInfo:
        """Return what a training step would measure."""
        totals = self.loss.measure(state, *self.batch(state, data)).totals
        finite = jnp.isfinite(totals.loss)
        return self._info(state, totals, finite, finite & (totals.vetoes == 0))

    def evaluate(self, model: Model, state: TrainState, data: Any, key: jax.Array) -> StepInfo:
        """Measure ``model`` in evaluation mode. ``state`` supplies the weights and the memories."""
        contexts = self.loss.forward(model, state, self.prepared(data, key), key, train=False)
        totals = self.loss.reduce(contexts, term_weights(self.loss.objective, state)).totals
        return self._info(state, totals, jnp.isfinite(totals.loss), jnp.array(False))

    def model_at(self, state: TrainState) -> Model:
        """Return the model to evaluate: the average if there is one, or the solver's result."""
        model = live_model(self.loss.model, state)
        if state.average is None:
            return in_own_dtypes(model.replace(params=evaluated_params(self.solver, model, state)))
        return in_own_dtypes(averaged_model(model, state.average))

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


def with_objective(trainer: T, objective: Objective) -> T:
    """Return a copy for evaluation alone, without metrics. Its solver is not asked if it agrees."""
    other = copy.copy(trainer)
    vars(other).update(objective=objective, metrics={})
    return other
