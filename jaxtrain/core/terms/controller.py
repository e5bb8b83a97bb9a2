"""The protocol by which a term's weight, mu, is set."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.arguments import check_count, check_number
from jaxtrain.core.factories import factory
from jaxtrain.core.promotion import users_call
from jaxtrain.core.pytrees import PyTree, Scalar

Schedule: TypeAlias = Callable[[jax.Array], Scalar]
NormFn: TypeAlias = Callable[[str], jax.Array]
T = TypeVar("T")

_LONGEST_WARM_UP = 2**22


@dataclasses.dataclass(frozen=True)
class Ramp:
    """A schedule that declares after how many ``steps`` it has given its final value."""

    schedule: Schedule
    steps: Scalar

    def __call__(self, step: jax.Array) -> Scalar:
        return self.schedule(step)


def warm_up_steps(schedule: Any) -> Scalar:
    """Return after how many steps a schedule's warm-up is over.

    Unless it declares that, it is when the weight first comes within 1% of its largest size. So a
    cycle has its first rise for a warm-up. A decay has none, and nor has a rise that never ends.
    """
    if isinstance(schedule, Ramp):
        return schedule.steps
    steps = np.unique(np.geomspace(1, 4 * _LONGEST_WARM_UP, 2**16).astype(np.int32)) - 1
    weights = jax.jit(lambda steps: jax.lax.map(lambda n: users_call(schedule, n), steps))(steps)
    sizes = np.abs(np.asarray(weights, float))
    peak, later = sizes[steps < _LONGEST_WARM_UP].max(), sizes[steps >= _LONGEST_WARM_UP]
    if not later.max() <= 1.01 * peak < np.inf or later.max() > later.min() >= peak:
        return 0
    return int(steps[np.argmax(sizes >= 0.99 * peak)]) + 1


@dataclasses.dataclass(frozen=True, eq=False)
class Signals:
    """The measurements from which a ``jt.Controller`` sets a mu.

    In the controller's ``init``, they are measured on a sample of the training data.

    Attributes:
        name: The name of the term whose mu is being set.
        step: The number of the step that will use the new mu, counted from where the rule began.
        terms: The mean of each term in the step just taken, before it is multiplied by its weight.
            The task is under ``"task"``.
        parts: What each term, multiplied by its weight, added to that step's loss. In ``init`` it
            is the same as ``terms``.
        grad_norm: A function ``grad_norm(name)`` that returns the norm of that term's unweighted
            gradient, on that step's batch and at the updated parameters. It costs a forward pass,
            which the rules share, and a backward pass, so prefer to call it in ``periodic``.
        controllers: Every ``jt.Controller`` of the objective, by the name of its term.
        curvatures: The trace of each unweighted term's Gauss-Newton matrix J'J in the step just
            taken. It holds the task and the terms of residuals under Levenberg-Marquardt, and is
            otherwise empty. A trace is 1 before the first step, and 0 if the term's weight was.

    >>> def share(signals):
    ...     return signals.grad_norm(signals.name) / signals.grad_norm("task")
    """

    name: str
    step: jax.Array
    terms: Mapping[str, jax.Array]
    parts: Mapping[str, jax.Array]
    grad_norm: Callable[[str], jax.Array]
    controllers: Mapping[str, "Controller"]
    curvatures: Mapping[str, jax.Array] = dataclasses.field(default_factory=dict)

    @property
    def settings(self) -> dict[str, Mapping[str, Scalar]]:
        """The ``settings`` of every controller, by the name of its term."""
        return {name: each.settings for name, each in self.controllers.items()}


UpdateFn: TypeAlias = Callable[[jax.Array, PyTree, Signals], tuple[Scalar, PyTree]]


@dataclasses.dataclass(frozen=True, eq=False)
class Controller:
    """A rule that adjusts a term's mu during training, written as pure functions.

    Give it to ``Objective.add`` as ``mu``. Its ``memory`` is any pytree of arrays that it needs to
    keep between steps, or None.

    Attributes:
        init: A function ``init(signals)`` of a ``jt.Signals`` that returns the first
            ``(mu, memory)``.
        update: A function ``update(mu, memory, signals)`` that returns the next ``(mu, memory)``
            after each step. The result is discarded if it is not finite, if the step was skipped,
            or if the term's mask kept nothing.
        periodic: A function like ``update`` for costly work. It is called just before ``update``,
            but only when the number of steps taken is a multiple of ``every``.
        every: The number of steps between calls of ``periodic``.
        limit: A pair ``(limit, tolerance)``, if the controller aims to keep its term at or below a
            limit. The tolerance is a fraction of the limit. ``result.targets`` and early stopping
            use the pair to decide whether the limit was met.
        limit_unit: For a limit of 0, a function of the memory that returns the size of which the
            tolerance is a fraction.
        resets_optimizer: A function of the old and the new mu that returns a boolean scalar. When
            it is true, the optimizer's state is initialised again.
        settings: The numbers that configure the rule, by name. If they change, ``fit(state=)``
            starts this mu again from ``init``, and a saved run refuses to resume.
        feedback: Set it to False if mu depends only on the step number. The result of ``update`` is
            then never discarded, so the schedule advances through skipped steps too.
        has_settled: For a rule with a warm-up, a function ``(memory, steps taken)`` that says
            whether the warm-up is over. Until then, early stopping neither chooses an epoch nor
            counts its patience. It is called outside ``jit``.
        positive_losses: Whether the rule only makes sense for a task and a term that are not
            negative. An epoch with a negative mean then ends the run with an error.
        needs_noise: Whether the rule relies on losses that level off slowly at their noise. A
            solver that can bring one to 0 in a few steps refuses it.
        team: A name shared by controllers that steer their terms together.
        constant: The weight, if the rule is just that number.

    >>> decay = jt.Controller(
    ...     init=lambda signals: (1.0, None), update=lambda mu, memory, signals: (0.99 * mu, None)
    ... )
    """

    init: Callable[[Signals], tuple[Scalar, PyTree]]
    update: UpdateFn
    _: dataclasses.KW_ONLY
    periodic: UpdateFn | None = None
    every: int = 1
    limit: tuple[Scalar, Scalar] | None = None
    limit_unit: Callable[[PyTree], Scalar] | None = None
    resets_optimizer: Callable[[jax.Array, jax.Array], jax.Array] | None = None
    settings: Mapping[str, Scalar] = dataclasses.field(default_factory=dict)
    feedback: bool = True
    has_settled: Callable[[PyTree, jax.Array], Any] | None = None
    positive_losses: bool = False
    needs_noise: bool = False
    team: str | None = None
    constant: Scalar | None = None

    def __post_init__(self) -> None:
        check_count("every", self.every)


def hold(mu: jax.Array, memory: PyTree, signals: Signals) -> tuple[Scalar, PyTree]:
    """The update that leaves mu as it is, so that a value put into the state stays."""
    return mu, memory


def is_held(rule: Controller) -> bool:
    """Whether a rule keeps mu at its first value."""
    return rule.update is hold and rule.periodic is None


def with_norms(
    rules: Callable[[NormFn], T], norms_of: Callable[[list[str]], Mapping[str, jax.Array]]
) -> T:
    """Call ``rules(grad_norm)``, after computing together all the norms that it will ask for."""
    asked: list[str] = []

    def trial_norm(name: str) -> jax.Array:
        asked.append(name)
        return jnp.ones((), jnp.result_type(float))

    jax.eval_shape(lambda: rules(trial_norm) and None)
    return rules((norms_of(asked) if asked else {}).__getitem__)


@factory
def as_controller(name: str, mu: Scalar | Schedule | Controller) -> Controller:
    if isinstance(mu, Controller):
        return mu
    if callable(mu):
        warm_up = functools.cache(lambda: warm_up_steps(mu))
        return Controller(
            init=lambda signals: (users_call(mu, signals.step), None),
            update=lambda _mu, _memory, signals: (users_call(mu, signals.step), None),
            feedback=False,
            has_settled=lambda _, steps: steps >= warm_up(),
        )
    check_number(f"mu of {name!r}", mu)
    return Controller(lambda signals: (mu, None), hold, settings={"constant": mu}, constant=mu)
