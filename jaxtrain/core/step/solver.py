"""The protocol of whatever goes into ``Trainer(optimizer=)``."""

import abc
import zlib
from collections.abc import Callable, Collection
from typing import Any, ClassVar, NamedTuple, NoReturn

import jax

from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.closures import contents_of
from jaxtrain.core.pytrees import PyTree
from jaxtrain.core.state import TrainState
from jaxtrain.core.step.loss import Loss
from jaxtrain.core.step.reduce import Measurement
from jaxtrain.core.terms.objective import Objective


class Step(NamedTuple):
    """The training step that a solver is asked to take.

    Attributes:
        loss: The loss, as a function of a state, a batch and a key.
        state: The state before the step. The solver's own is ``state.opt_state``.
        differentiate: A function ``(loss, state, batch, key)`` that gives the gradient, or a
            combiner's direction, and what the forward pass measured.
        due: The names of the periodic work that is due in this step, if that is known.
        allows_grad: Whether the caller may differentiate the whole step.
    """

    loss: Loss
    state: TrainState
    batch: Batch
    key: jax.Array
    differentiate: Callable[[Loss, TrainState, Batch, jax.Array], tuple[PyTree, Measurement]]
    due: Collection[str] | None = None
    allows_grad: bool = False

    def gradient(self, params: PyTree) -> PyTree:
        """Return the gradient at ``params``, on this batch."""
        state = self.state.replace(params=params)
        return self.differentiate(self.loss, state, self.batch, self.key)[0]

    def value(self, params: PyTree) -> jax.Array:
        """Return the total loss at ``params``, on this batch."""
        state = self.state.replace(params=params)
        return self.loss.measure(state, self.batch, self.key).totals.loss


class Proposal(NamedTuple):
    """A step that the guard has yet to accept.

    Attributes:
        grads: Arrays like the parameters, which are finite if the step may be taken.
        result: A function that gives the new parameters and the solver's new state.
    """

    grads: PyTree
    measured: Measurement
    result: Callable[[], tuple[PyTree, PyTree]]


class Needs(NamedTuple):
    """What a solver requires of a run.

    Attributes:
        name: What messages call the solver.
        all_rows: Whether minibatches of a fixed data set would give a wrong result.
        true_gradient: Whether a combiner's direction cannot stand in for the gradient.
        fixed_loss: Whether it works poorly on a loss that changes between steps.
    """

    name: str = "This optimizer"
    all_rows: bool = False
    true_gradient: bool = False
    fixed_loss: bool = False


class Solver(abc.ABC):
    """A rule that moves the parameters. It needs ``init``, and either ``step`` or ``propose``.

    All methods but ``warning`` are pure functions, which may be traced. A solver's state is any
    pytree of arrays that keeps its shapes.

    Attributes:
        lowers_the_sum: Whether it lowers the weighted sum of all terms in all parameters.
    """

    lowers_the_sum: ClassVar[bool] = True

    @abc.abstractmethod
    def init(self, params: PyTree) -> PyTree:
        """Return the solver's first state."""

    def step(self, step: Step, grads: PyTree, value: jax.Array) -> tuple[PyTree, PyTree]:
        """Return the new parameters and the solver's new state, from the gradient and the loss.

        Multiply the learning rate, or whatever takes its place, by ``step.state.rate_scale``.
        """
        raise NotImplementedError(f"Give {type(self).__name__} a step or a propose method.")

    def propose(self, step: Step) -> Proposal:
        """Measure the batch. Override it only to take other gradients than the whole loss's."""
        grads, measured = step.differentiate(step.loss, step.state, step.batch, step.key)
        return Proposal(grads, measured, lambda: self.step(step, grads, measured.totals.loss))

    def check(self, objective: Objective, params: PyTree) -> None:  # noqa: B027
        """Refuse an objective or parameters that it cannot train, when a trainer is made."""

    def periods(self) -> dict[str, int]:
        """Return the period in steps of any work that it does not do in every step, by name."""
        return {}

    def needs(self, opt_state: PyTree) -> Needs:
        """Return what the solver requires of a run."""
        return Needs()

    def curved_terms(self, objective: Objective, names: Collection[str]) -> Collection[str]:
        """Return those of these terms whose ``curvatures`` it adds to each step's measurement."""
        return ()

    def faults(self, step: Step) -> dict[str, jax.Array]:
        """Test the problem before training. Return error messages, each with whether it applies."""
        return {}

    def evaluation_params(self, params: PyTree, opt_state: PyTree) -> PyTree:
        """Return the parameters to evaluate. That is ``params`` itself unless they differ."""
        return params

    def columns(self, old: TrainState, new: TrainState) -> dict[str, jax.Array]:
        """Return the numbers that the history shows for a step, such as ``learning_rate``."""
        return {}

    def warning(self, opt_state: PyTree) -> str | None:
        """Return a warning for the user, if there is one. It is called between steps."""
        return None

    def setting_paths(self, opt_state: PyTree) -> list[str]:
        """Return the paths of the state's arrays that are the user's settings, and not learnt."""
        return []

    def fingerprint(self, params: PyTree, opt_state: PyTree) -> PyTree:
        """Return values whose computation depends on all of the solver's settings.

        It is never run. ``fit(state=)`` traces and hashes it, to tell if the solver is the same.
        """
        settings = contents_of(vars(self), with_settings=True).checksums
        text = repr([type(self).__qualname__, sorted(settings.values())])
        return self.init(params), zlib.crc32(text.encode()) / 2

    def is_spent(self, state: TrainState) -> bool | jax.Array:
        """Whether it would never move the parameters again, as after the end of a schedule."""
        return False

    def update(self, *arguments: Any, **keywords: Any) -> NoReturn:
        """Refuse to serve as an optax transformation."""
        raise ValueError(
            f"{self.needs(None).name} does not use the gradient as an optax optimizer does, so it "
            f"cannot be chained, wrapped (as by clipping, optax.freeze, partition or MultiSteps) "
            f"or called by hand. Pass it alone, as jt.Trainer(model, objective, optimizer), and "
            f"use model.freeze to hold some parameters still."
        )
