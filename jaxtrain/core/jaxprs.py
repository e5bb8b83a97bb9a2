"""Read traced programs. It does not use ``jax.extend``, whose import empties JAX's caches."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from jaxtrain.core.pytrees import PyTree, named_leaves

BY_DEVICE = "by device"  # a part that gives one result in several ways, and so is in no digest
_JOINS = ("concatenate", "stack")
_SUMS = ("reduce_sum", "reduce_window_sum", "add")
_MOVES = (
    "reshape",
    "squeeze",
    "transpose",
    "broadcast_in_dim",
    "slice",
    "dynamic_slice",
    "gather",
    "reduce_max",
    "reduce_window_max",
    "convert_element_type",
)


def equations(jaxpr: Any) -> Iterator[Any]:
    """Yield a program's equations in order, including those of nested programs."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in programs_among(equation.params.values()):
            yield from equations(inner)


def programs_among(params: Iterable[Any]) -> list[Any]:
    """Those of an equation's parameters that are programs, alone or in a tuple."""
    flat = (each for param in params for each in (param if isinstance(param, tuple) else [param]))
    return [each for each in flat if hasattr(each, "eqns")]


def digest_scope(name: str) -> contextlib.AbstractContextManager[Any]:
    """Mark what is traced inside as one part of the step. Profilers show the name too."""
    return jax.named_scope(f"jt[{name}]")


def scope_of(equation: Any) -> str | None:
    """The innermost ``digest_scope`` in which an equation was traced."""
    names = re.findall(r"jt\[(.*?)\](?=$|[/)])", str(equation.source_info.name_stack))
    return names[-1] if names else None


def uses(jaxpr: Any, primitive: Any) -> bool:
    return any(equation.primitive is primitive for equation in equations(jaxpr))


def is_computed(jaxpr: Any, variable: Any) -> bool:
    """Whether an operation makes this result, which is not just handed through inner programs."""
    for equation in jaxpr.eqns:
        for index, result in enumerate(equation.outvars):
            if result is variable:
                inner = equation.params.get("jaxpr")
                inner = getattr(inner, "jaxpr", inner)
                if inner is None:
                    return not equation.params.keys() & {"branches", "body_jaxpr", "call_jaxpr"}
                return is_computed(inner, inner.outvars[index])
    return False


def slow_in_loops(jaxpr: Any) -> bool:
    """Whether this program must stay out of compiled loops.

    XLA's CPU back end runs a convolution's kernel gradient about 20 times slower inside ``scan``,
    ``fori_loop`` or ``cond`` than outside. The choice rests on the program, never on a timing, so
    that runs repeat exactly.
    """
    return jax.default_backend() == "cpu" and uses(jaxpr, jax.lax.conv_general_dilated_p)


def needed_inputs(jaxpr: Any, outputs: Iterable[int] | None = None) -> list[bool]:
    """For each input, whether these outputs (by default all) or a side effect may depend on it.

    It looks into calls. Any other equation is taken to need all of its inputs.
    """
    chosen = jaxpr.outvars if outputs is None else [jaxpr.outvars[n] for n in outputs]
    needed = set(map(id, chosen))
    for equation in reversed(jaxpr.eqns):
        wanted = [n for n, variable in enumerate(equation.outvars) if id(variable) in needed]
        if not (wanted or equation.effects):
            continue
        inputs = equation.invars
        if equation.primitive.name == "jit":
            inner = equation.params["jaxpr"]
            flags = needed_inputs(getattr(inner, "jaxpr", inner), wanted)
            inputs = [variable for variable, flag in zip(inputs, flags, strict=True) if flag]
        needed.update(map(id, inputs))
    return [id(variable) in needed for variable in jaxpr.invars]


def needed_leaves(fn: Callable[[PyTree], PyTree], tree: PyTree) -> list[str]:
    """The paths of the arrays in ``tree`` on which ``fn(tree)`` may depend."""
    flags = needed_inputs(jax.make_jaxpr(fn)(tree).jaxpr)
    return list(itertools.compress(named_leaves(tree), flags))


def ends_in_activation(jaxpr: Any) -> list[bool]:
    """For each result, whether it is a sigmoid, a softmax or an exponential, moved or pooled."""
    made = {id(v): (each, n) for each in equations(jaxpr) for n, v in enumerate(each.outvars)}

    def comes_from(variable: Any, name: str) -> bool:
        """``name`` is an operation, or a probability, a total of some, or one that is scaled."""
        if id(variable) not in made:
            return False
        equation, index = made[id(variable)]
        kind, inputs = equation.primitive.name, equation.invars
        if inner := equation.params.get("jaxpr", equation.params.get("call_jaxpr")):
            return comes_from(getattr(inner, "jaxpr", inner).outvars[index], name)
        if kind in _JOINS or kind in _MOVES:
            return all(comes_from(each, name) for each in inputs[: 1 if kind in _MOVES else None])
        if name == "total" and kind in _SUMS:
            return all(comes_from(a, "probability") or comes_from(a, name) for a in inputs)
        if (kind, name) == ("div", "probability"):
            is_softmax = comes_from(inputs[0], "exp") and comes_from(inputs[1], "reduce_sum")
            return is_softmax or comes_from(inputs[0], "total")
        if (kind, name) == ("select_n", "probability"):  # a dropout
            return any(comes_from(each, "scaled") for each in inputs[1:])
        if (kind, name) == ("div", "scaled"):
            return comes_from(inputs[0], "probability")
        return kind == ("logistic" if name == "probability" else name)

    return [comes_from(each, "probability") or comes_from(each, "exp") for each in jaxpr.outvars]
