"""The declaration of a loss: a task and named, weighted terms."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

from jaxtrain.core.arguments import accepts, check_choice, check_name, check_number
from jaxtrain.core.batch.rows import KNOWN_KEYS
from jaxtrain.core.immutable import FrozenDict, cached
from jaxtrain.core.pytrees import PyTree, Scalar, is_traced
from jaxtrain.core.state import TrainState, own_step
from jaxtrain.core.terms.context import Context
from jaxtrain.core.terms.controller import Controller, Schedule, as_controller, warm_up_steps
from jaxtrain.core.terms.shared import Let, Teacher, state_name
from jaxtrain.core.terms.term import Scorer, Term, TermFn, as_term


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class Objective:
    """The loss ``task_weight * task + sum(mu * term)``, built by adding one term at a time.

    Args:
        task: The main loss. Like any term, it is one of ``jt.losses``, a ``jt.Term``, or a function
            of a ``jt.Context`` that returns one value for each row or a scalar.
        task_weight: The task's weight, as a number or as a function of the step number.
        reduction: Whether a training step takes the ``"mean"`` or the ``"sum"`` of a term's values
            over the rows. The history reports means in both cases.

    >>> objective = jt.Objective(jt.losses.cross_entropy()).add("l2", jt.penalties.l2(), mu=1e-4)
    >>> list(objective.terms)
    ['task', 'l2']
    """

    terms: Mapping[str, Term]
    controllers: Mapping[str, Controller]
    lets: Mapping[str, Let]
    task_weight: Scalar | Schedule
    reduction: str

    def __init__(
        self,
        task: Term | TermFn,
        task_weight: Scalar | Schedule = 1.0,
        reduction: Literal["mean", "sum"] = "mean",
    ) -> None:
        check_choice("reduction", reduction, ("mean", "sum"))
        if not callable(task_weight):
            check_number("task_weight", task_weight)
        vars(self).update(
            terms=FrozenDict(task=_on(as_term("task", task), None)),
            controllers=FrozenDict(),
            lets=FrozenDict(),
            task_weight=task_weight,
            reduction=reduction,
        )

    def add(
        self,
        name: str,
        term: Term | TermFn,
        mu: Scalar | Schedule | Controller = 1.0,
        on: str | None = None,
    ) -> Self:
        """Return a new objective that has one more term.

        Args:
            name: The term's name, which labels its columns in the history.
            term: A built-in loss or penalty, a ``jt.Term``, or a function of a ``jt.Context`` that
                returns one value for each row or a scalar.
            mu: The term's weight. It is a number, a function of the step number, or a controller
                such as those in ``jt.mu``.
            on: The name of a source, given to ``fit(sources=)``, on which to evaluate the term. By
                default the term is evaluated on the training batch.
        """
        check_name("term", name, ["loss", *self.terms])
        if on is not None:
            check_name("source", on, KNOWN_KEYS)
        term, mu = as_term(name, term), as_controller(name, mu)
        if term.reverses_gradient and mu.limit is not None:
            raise ValueError(
                f"The gradient of {name!r} is reversed, so a larger mu raises its value and cannot "
                f"keep it below a limit. Give it a number, or a schedule such as jt.mu.warmup."
            )
        terms = {**self.terms, name: _on(term, on)}
        return with_parts(self, terms=terms, controllers={**self.controllers, name: mu})

    def let(self, name: str, fn: Callable[[Context], PyTree], on: str | None = None) -> Self:
        """Return a new objective that computes a value once in each pass, for its terms to share.

        Terms, metrics and later calls of ``let`` read it as ``ctx.features[name]``, and gradients
        flow through it.

        Args:
            name: The value's name, which no feature of the model may have.
            fn: A function of a ``jt.Context`` that returns any pytree of arrays, or a
                ``jt.teacher``. Its ``ctx.key`` is its own.
            on: The name of the source on whose rows it is computed, for the terms on that source.
                By default it is computed on the training batch.

        >>> noisy = objective.let("z", lambda ctx: ctx.output + jax.random.normal(ctx.key, (1, 3)))
        """
        check_name("let", name, self.lets)
        if on is not None:
            check_name("source", on, KNOWN_KEYS)
        if isinstance(fn, Scorer) or not accepts(fn, 1):
            raise TypeError(
                f"let takes a function of one argument, ctx, or a jt.teacher; got {fn!r}."
            )
        return with_parts(self, lets={**self.lets, name: Let(fn, on)})


def with_parts(objective: Any, **parts: Mapping[str, Any]) -> Any:
    """Return a copy of an objective with other ``terms``, ``controllers`` or ``lets``."""
    changed = copy.copy(objective)
    vars(changed).update({name: FrozenDict(part) for name, part in parts.items()})
    return changed


def _on(term: Term, source: str | None) -> Term:
    if term.view.source == source:
        return term
    return dataclasses.replace(term, view=dataclasses.replace(term.view, source=source))


def losses_of(objective: Objective) -> dict[str, Term]:
    """Return the task, and each other term that predicts a mean and so is the loss of a head."""
    return {name: term for name, term in objective.terms.items() if name == "task" or term.expected}


def teachers_of(objective: Objective) -> dict[str, Teacher]:
    """Return the objective's teachers, by their names in ``state.terms``."""
    return {
        state_name(name): let.fn
        for name, let in objective.lets.items()
        if isinstance(let.fn, Teacher)
    }


def term_weights(objective: Objective, state: TrainState) -> dict[str, Scalar]:
    """Return the weight of every term, with the task, in the step that starts at ``state``."""
    weight = objective.task_weight
    return {"task": weight(own_step(state, "task")) if callable(weight) else weight, **state.mu}


def is_switched_off(objective: Objective, name: str) -> bool:
    """Whether a term's weight is the constant 0, so that the term is only logged."""
    return constant_weight(objective, name) == 0


def active_terms(objective: Objective, source: str | None) -> dict[str, Term]:
    """Return the terms on this source, or on the batch's own rows, that are not switched off."""
    terms = {name: term for name, term in objective.terms.items() if term.view.source == source}
    return {name: term for name, term in terms.items() if not is_switched_off(objective, name)}


def term_on_a_source(objective: Objective) -> str | None:
    """Return a term with data of its own, beside which the task alone cannot choose a model."""
    apart = (name for name, term in objective.terms.items() if term.view.source)
    return next((name for name in apart if not is_switched_off(objective, name)), None)


def constant_weight(objective: Objective, name: str) -> float | None:
    """Return a term's weight if it was given as a number that is known before tracing."""
    weight = objective.task_weight if name == "task" else objective.controllers[name].constant
    return None if weight is None or callable(weight) or is_traced(weight) else float(weight)


def weights_are_final(objective: Objective, state: TrainState) -> bool:
    """Whether the warm-up of every weight had ended by the step that led to ``state``."""
    if callable(objective.task_weight):
        steps = cached(objective, "warm-up", lambda own: warm_up_steps(own.task_weight))
        if own_step(state, "task") < steps:
            return False
    return all(
        each.has_settled(state.controllers[name].memory, own_step(state, name))
        for name, each in objective.controllers.items()
        if each.has_settled
    )
