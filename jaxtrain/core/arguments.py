"""Checks of the settings that users pass to factories and to the driver."""

import difflib
import inspect
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

MAX_COUNT = 2**31 - 1  # steps and row numbers are int32 on the device


def check_count(name: str, value: Any, least: int = 1, most: int = MAX_COUNT) -> None:
    """Require a whole number that is known before tracing."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, got {value!r}.")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} must be between {least} and {most}, got {value}.")


def check_number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> None:
    """Require one finite number in a closed range. A traced number is taken on trust."""
    is_array = isinstance(value, jax.Array | np.ndarray)
    if not (value.shape == () if is_array else isinstance(value, numbers.Real)):
        raise TypeError(f"{name} must be a single number, got {value!r}.")
    if isinstance(value, jax.core.Tracer):
        return
    if not (math.isfinite(value) and least <= value <= most):
        bounds = "" if (least, most) == (-math.inf, math.inf) else f" and in [{least}, {most}]"
        raise ValueError(f"{name} must be finite{bounds}, got {value}.")


def check_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    """Require one of ``choices``; the error lists them and suggests the nearest."""
    choices = list(choices)
    if value not in choices:
        near = difflib.get_close_matches(str(value), [str(c) for c in choices], n=1)
        hint = f" Did you mean {near[0]!r}?" if near else ""
        raise ValueError(f"{name} must be one of {choices}, got {value!r}.{hint}")


def check_name(kind: str, name: Any, taken: Iterable[str]) -> None:
    """Require a name that can label a history column."""
    if not isinstance(name, str):
        raise TypeError(f"A {kind}'s name must be a string, got {name!r}.")
    if not name or not name.isprintable():
        raise ValueError(f"A {kind}'s name must be printable text, got {name!r}.")
    if name in (taken := sorted(taken)):
        raise ValueError(
            f"The {kind} name {name!r} is reserved or already used. Choose one outside {taken}."
        )


def accepts(function: Any, count: int) -> bool:
    """Whether ``function`` can be called with this many positional arguments."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # it has no signature to go by
        return True
    return True


def wants(function: Callable[..., Any], count: int, name: str) -> bool:
    """Whether a user's function takes an optional argument after its first ``count``.

    It does if it has an argument of that ``name``, or needs one more. Any other argument with a
    default is a setting of its own, as in ``lambda key, size=size``.
    """
    return not accepts(function, count) or name in _argument_names(function)[count:]


def call_with_optional(function: Callable[..., Any], arguments: list[Any], **optional: Any) -> Any:
    """Call a user's function, and give it the one optional argument if it ``wants`` that."""
    ((name, value),) = optional.items()
    if name in _argument_names(function)[len(arguments) :]:
        return function(*arguments, **optional)
    return function(*arguments, *[value] * wants(function, len(arguments), name))


def _argument_names(function: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:
        return []
