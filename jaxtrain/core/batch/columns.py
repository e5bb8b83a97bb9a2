"""A model reads columns and axes by position. Refuse data whose names say that they have moved."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from jaxtrain.core.batch.frames import column_names, dimensions, frames_of

# Each frame's key in the data, and its column names. Tuples, because a model's are static.
Columns: TypeAlias = tuple[tuple[str, tuple[str, ...]], ...]
_DIMENSIONS = ".dims"  # ends the key of an entry that holds the names of an array's axes


def as_columns(pairs: Sequence[Sequence[Any]]) -> Columns:
    return tuple((key, tuple(map(str, names))) for key, names in pairs)


def matching_columns(data: Mapping[str, Any] | tuple[Any, Any], known: Columns) -> Columns:
    """``known``, with the frames of ``data`` added. Wholly other names count as a renaming."""
    earlier = dict(known)
    for key, frame in frames_of(data).items():
        dims = tuple(map(str, dimensions(frame)))
        expected = earlier.setdefault(key + _DIMENSIONS, dims) if dims else ()
        if any(dims.index(name) != expected.index(name) for name in {*dims} & {*expected}):
            raise ValueError(
                f"{key!r} has the dimensions {dims} where the training data had {expected}. Put "
                f"them in that order with .transpose."
            )
        names = tuple(map(str, column_names(frame)))
        expected = earlier.setdefault(key, names) if names else ()
        if names != expected and set(names) & set(expected):
            now, then = next(p for p in itertools.zip_longest(names, expected) if p[0] != p[1])
            raise ValueError(
                f"{key!r} has the column {now!r} where the training data had {then!r}. Select "
                f"the same columns in the same order: {list(expected)}."
            )
    return tuple(earlier.items())
