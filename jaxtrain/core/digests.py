"""Digests of a traced step, which change when what it computes does.

They depend on the operations, their constants and how they are joined. They do not depend on
names, on the identity of objects, on the order of independent operations, or on the devices.
"""

import collections
import enum
import hashlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtrain.core.jaxprs import BY_DEVICE, programs_among, scope_of
from jaxtrain.core.pytrees import checksum, named_leaves

WHOLE = "step"
_INCIDENTAL = ("name", "num_consts", "cond_nconsts", "body_nconsts")  # parameters of operations


class _Value(NamedTuple):
    digest: int
    is_constant: bool = False


def digests(program: Any, input_names: Iterable[str] | None = None) -> dict[str, str]:
    """Return a digest of a traced program, and one of each ``digest_scope`` to name what changed.

    Inputs are told apart by their positions, or by ``input_names``.
    """
    parts: dict[str, int] = collections.defaultdict(int)
    inputs = [_Value(_digest(name)) for name in input_names or range(len(program.in_avals))]
    parts[WHOLE] = _digest(_outputs(program, inputs, WHOLE, parts))
    return {name: f"{total % 2**64:016x}" for name, total in parts.items()}


def digest_of(function: Callable[..., Any], *arguments: Any) -> str:
    """Return the digest of what ``function`` computes from arguments of these shapes."""
    program = jax.make_jaxpr(lambda *given: function(*given))(*arguments)
    return digests(program, named_leaves(arguments))[WHOLE]


def _outputs(
    program: Any, inputs: list[_Value], within: str, parts: dict[str, int]
) -> list[_Value]:
    jaxpr = getattr(program, "jaxpr", program)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    values |= zip(jaxpr.constvars, map(_constant, getattr(program, "consts", ())), strict=False)

    def read(variable: Any) -> _Value:
        return (
            _constant(variable.val) if hasattr(variable, "val") else values.get(variable, _Value(0))
        )

    for equation in jaxpr.eqns:
        operands = list(map(read, equation.invars))
        name = scope_of(equation) or within
        if equation.primitive.name in ("sharding_constraint", "reshard", "copy"):
            values[equation.outvars[0]] = operands[0]
            continue
        if name == BY_DEVICE:
            continue
        params = sorted(item for item in equation.params.items() if item[0] not in _INCIDENTAL)
        own = _digest([equation.primitive.name, [(k, s) for k, v in params if (s := _setting(v))]])
        inner = programs_among(value for _, value in params)
        choice = operands[: equation.primitive.name == "cond"]
        given = operands[len(choice) :]
        carried = 0  # how many results go into a loop's next round, where their order matters
        if equation.primitive.name == "while":  # the test's constants, the body's, and the carry
            tested, used = equation.params["cond_nconsts"], equation.params["body_nconsts"]
            carry, carried = _numbered(operands[tested + used :]), len(equation.outvars)
            choice = _outputs(inner.pop(), operands[:tested] + carry, name, parts)
            given = operands[tested : tested + used] + carry
        if equation.primitive.name == "scan":  # the constants, the carry, and what is sliced
            body = getattr(inner[0], "jaxpr", inner[0])
            end, carried = (
                _unsliced(equation.invars, body.invars),
                _unsliced(equation.outvars, body.outvars),
            )
            given = operands[: end - carried] + _numbered(operands[end - carried : end])
            given += [each._replace(digest=_digest(each)) for each in operands[end:]]
        if inner and {*map(_arity, inner)} == {(len(given), len(equation.outvars))}:
            # The order of the other operands is arbitrary, and on a mesh one may be there twice.
            ways = list(zip(*(_outputs(p, given, name, parts) for p in inner), strict=True))
            shared = _digest([own, choice, ways[:carried] + sorted(ways[carried:])])
            results = [_Value(_digest([shared, each])) for each in ways]
        else:
            bodies = [
                _outputs(p, list(map(_Value, range(_arity(p)[0]))), name, parts) for p in inner
            ]
            shared = _digest([own, operands, bodies])
            results = [_Value(shared + number) for number in range(len(equation.outvars))]
        parts[name] += _digest([own, sorted(each for each in operands if each.is_constant)])
        values |= zip(equation.outvars, results, strict=True)
    return list(map(read, jaxpr.outvars))


def _numbered(carry: list[_Value]) -> list[_Value]:
    """Hash a loop's carries with their positions, to tell apart those with equal first values."""
    return [_Value(_digest(each)) for each in enumerate(carry)]


def _unsliced(outer: list[Any], own: list[Any]) -> int:
    """Count those of a scan's operands or results that have the same rank in its body."""
    return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, own, strict=False))


def _arity(program: Any) -> tuple[int, int]:
    jaxpr = getattr(program, "jaxpr", program)
    return len(jaxpr.invars), len(jaxpr.outvars)


def _constant(value: Any) -> _Value:
    if isinstance(value, jax.core.Tracer):
        return _Value(0)
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    return _Value(_digest([array.shape, checksum(array)]), True)


def _setting(value: Any) -> str:
    """An operation's parameter as text; empty for functions, layouts and the like."""
    if isinstance(value, tuple):
        texts = list(map(_setting, value))
        return f"({','.join(texts)})" if any(text not in ("", "False") for text in texts) else ""
    plain = int | float | str | enum.Enum | np.dtype | np.generic
    return str(value) if isinstance(value, plain) else ""


def _digest(value: Any) -> int:
    return int.from_bytes(hashlib.blake2s(repr(value).encode(), digest_size=8).digest())
