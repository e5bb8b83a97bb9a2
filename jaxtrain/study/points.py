"""The settings that a sweep visits."""

import itertools
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

Point: TypeAlias = dict[str, Any]
Points: TypeAlias = Mapping[str, Iterable[Any]] | Sequence[Mapping[str, Any]] | None

MAX_MEMBERS = 10_000
_RESERVED = ("seeds", "failed")  # columns of the study's table


def as_points(argument: str, given: Points) -> list[Point]:
    """A grid as a dict of lists, or a list of points."""
    if not given and isinstance(given, Mapping | None):
        return [{}]
    if isinstance(given, Mapping):
        axes = {name: _axis(argument, name, values) for name, values in given.items()}
        check_size(math.prod(map(len, axes.values())))
        points = [dict(zip(axes, row, strict=True)) for row in itertools.product(*axes.values())]
    elif isinstance(given, Sequence) and given and all(isinstance(p, Mapping) for p in given):
        points = [{name: _plain(value) for name, value in point.items()} for point in given]
    else:
        raise TypeError(
            f"{argument} must be a grid, such as {{'mu': [0.1, 1.0]}}, or a list of points, such "
            f"as [{{'mu': 0.1}}, {{'mu': 1.0}}]; got {given!r}."
        )
    seen = set()
    for point in points:
        if point.keys() != points[0].keys():
            raise ValueError(
                f"In {argument}, {point} has other names than {points[0]}. Give every "
                f"entry the same names."
            )
        if (text := describe(dict(sorted(point.items())))) in seen:
            raise ValueError(f"{argument} holds the point {point} twice. For repeats, use seeds=.")
        seen.add(text)
    for name in points[0].keys() & {"key", *_RESERVED}:
        raise ValueError(f"In {argument}, the name {name!r} is reserved. Choose another.")
    return points


def traceable(point: Point) -> Point:
    """Return the values as floats: 0 and 0.1 would compile apart, and a traced 10**-n is 0."""
    for name, value in point.items():
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(
                f"over= takes numbers, which may arrive traced, but {name!r} is {value!r}. "
                f"Move it to static=."
            )
    return {name: float(value) for name, value in point.items()}


def check_size(members: int) -> None:
    if members > MAX_MEMBERS:
        raise ValueError(
            f"This sweep would have {members} runs or more, and the most is {MAX_MEMBERS}. Use "
            f"fewer seeds or folds, or pass a random sample of the grid as a list of dicts."
        )


def describe(point: Point) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in point.items())


def _axis(argument: str, name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"In {argument}, {name!r} needs a list of values: write [{values!r}].")
    if not (plain := [_plain(value) for value in values]):
        raise ValueError(f"In {argument}, {name!r} has no values. Give at least one.")
    return plain


def _plain(value: Any) -> Any:
    is_scalar = isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0
    return value.item() if is_scalar else value
