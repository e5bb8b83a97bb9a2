"""Values that several terms share: ``Objective.let``, and the teachers that go in it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxtrain.core.arguments import accepts
from jaxtrain.core.model import Model
from jaxtrain.core.pytrees import PyTree, widen
from jaxtrain.core.state import AverageState, averaged_model
from jaxtrain.core.terms.context import Context
from jaxtrain.core.terms.controller import Schedule


@dataclasses.dataclass(frozen=True, eq=False)
class Teacher:
    """A fixed model, or a running average of the student, and what to compute with it."""

    model: Model | None
    average: Schedule | None
    fn: Callable[[Model, Context], PyTree] | None

    def __call__(self, ctx: Context) -> PyTree:
        """The state holds the teacher's arrays: a fixed model as frozen, an average as memory."""
        if self.average is None:
            model = ctx.frozen
        elif isinstance(ctx.memory, AverageState):
            model = averaged_model(ctx.model_call.model, ctx.memory)
        else:
            raise TypeError("A jt.teacher is not a term. Pass it to objective.let(name, teacher).")
        return widen(model(ctx.batch["x"])) if self.fn is None else self.fn(model, ctx)


class Let(NamedTuple):
    fn: Callable[[Context], PyTree]
    source: str | None
    is_optional: bool = False  # whether it is left out if the data lacks a key that it reads


def teacher(
    model: Model | Schedule, fn: Callable[[Model, Context], PyTree] | None = None
) -> Teacher:
    """Make a value for ``Objective.let`` from a second model, which is not trained.

    The teacher is in evaluation mode, has batch statistics of its own, and gets no gradient. A
    fixed teacher is held and stored once, and shares any frozen arrays with the student.

    Args:
        model: A ``jt.Model``, or one of ``jt.averages``. With an average, the teacher is the model
            that ``Trainer(average=)`` would give before this step.
        fn: A function ``fn(teacher, ctx)`` that computes the value. The default is
            ``teacher(ctx.batch["x"])``.

    >>> slow = jt.teacher(jt.averages.exponential(0.99))
    >>> agree = lambda ctx: ((ctx.output - ctx.features["slow"]) ** 2).mean(1)
    >>> objective = objective.let("slow", slow).add("agree", agree, mu=3.0)
    """
    if not (isinstance(model, Model) or _is_average(model)):
        raise TypeError(
            f"A teacher is a jt.Model, such as result.model or jt.from_nnx(module), or one of "
            f"jt.averages; got {type(model).__name__}."
        )
    if fn is not None and not accepts(fn, 2):
        raise TypeError(f"A teacher's fn takes two arguments, (teacher, ctx); got {fn!r}.")
    return Teacher(model, None, fn) if isinstance(model, Model) else Teacher(None, model, fn)


def state_name(let: str) -> str:
    """Return the name under which ``state.terms`` holds a teacher's arrays."""
    return f"let/{let}"


def _is_average(schedule: Any) -> bool:
    try:
        return jax.eval_shape(lambda count: jnp.asarray(schedule(count)), jnp.int32(1)).shape == ()
    except Exception:  # as for a module that was not wrapped
        return False
