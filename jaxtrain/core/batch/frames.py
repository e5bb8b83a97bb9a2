"""What the objects of pandas, polars, Arrow and xarray know, and plain arrays would lose.

They are recognised by their attributes, so that none of those libraries is imported.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxtrain.core.batch.checks import DataError, relocated
from jaxtrain.core.pytrees import path_name

# Each frame's key in the data, and its column names. Tuples, because a model's are static.
Columns: TypeAlias = tuple[tuple[str, tuple[str, ...]], ...]
_DIMENSIONS = ".dims"  # ends the key of an entry that holds the names of an array's axes


_MARKS = ("iloc", "categories", "columns", "coords", "null_count")


def is_plain(tree: Any) -> bool:
    """Whether it holds only NumPy arrays of numbers, which need no conversion."""
    return all(
        type(leaf) is np.ndarray and leaf.dtype.kind in "biufc" and leaf.dtype.isnative
        for leaf in jax.tree.leaves(tree, is_leaf=is_list)
    )


def is_list(node: Any) -> bool:
    """A list is one array of rows, whereas dicts and tuples are structure."""
    return isinstance(node, list)


def frames_of(data: Any) -> dict[str, Any]:
    """The frames, series and labelled arrays of a mapping or of ``(x, y)``, by their keys."""
    data = dict(zip("xy", data, strict=False)) if isinstance(data, tuple) else data
    if not isinstance(data, Mapping) or is_plain(dict(data)):
        return {}
    leaves = jax.tree.leaves_with_path(dict(data), is_leaf=is_list)
    return {path_name(path): a for path, a in leaves if any(hasattr(type(a), n) for n in _MARKS)}


def is_table(value: Any) -> bool:
    return hasattr(type(value), "columns")


def column_names(frame: Any) -> list[Any]:
    """Return the labels of the second of two axes, or none. Arrow's ``columns`` are its data."""
    if is_table(frame):
        return list(frame.column_names if hasattr(type(frame), "column_names") else frame.columns)
    return list(frame.indexes.get(frame.dims[1], ())) if len(dimensions(frame)) == 2 else []


def series_labels(values: Any) -> tuple[str, ...]:
    """Return the labels of what holds a value for each column, as ``frame.mean()`` does."""
    index = column_names(values) if is_table(values) else _row_index(values)  # polars: one row
    return () if index is None else tuple(map(str, index))


def table_columns(frame: Any) -> Iterable[tuple[Any, Any]]:
    """Return the name and the values of each column. pandas lets two have one name."""
    return frame.items() if hasattr(frame, "iloc") else [(n, frame[n]) for n in column_names(frame)]


def dimensions(array: Any) -> tuple[Any, ...]:
    return tuple(array.dims) if hasattr(type(array), "coords") else ()


def without_rows(data: Any) -> dict[str, Any]:
    """Return the frames in ``data`` without their rows, but with their columns' names."""
    return {key: a.take([]) if hasattr(a, "iloc") else a[:0] for key, a in frames_of(data).items()}


def check_pandas_alignment(data: Mapping[str, Any]) -> None:
    """Refuse objects whose indexes or named axes disagree, because they are paired by position."""
    frames = frames_of(data)
    for pair in itertools.combinations([(k, a) for k, a in frames.items() if dimensions(a)], 2):
        _check_dimensions(*pair[0], *pair[1])
    indexed = [(key, index) for key, a in frames.items() if (index := _row_index(a)) is not None]
    for (key, index), (other_key, other) in itertools.pairwise(indexed):
        if len(index) == len(other) and not index.equals(other):
            cause = (
                "the same pandas index in different orders"
                if _is_reordered(index, other)
                else "different pandas indexes"
            )
            raise ValueError(
                f"{key!r} and {other_key!r} have {cause}. Align them with a.align(b, join='inner', "
                f"axis=0) or xarray.align, or pass one as .to_numpy() to pair the rows by position."
            )


def _check_dimensions(key: str, array: Any, other_key: str, other: Any) -> None:
    shared = [name for name in array.dims if name in other.dims]
    rows_differ = array.dims[0] != other.dims[0] and {array.dims[0], other.dims[0]} & {*shared}
    if rows_differ or shared != [name for name in other.dims if name in shared]:
        raise ValueError(
            f"{key!r} has the dimensions {array.dims} and {other_key!r} has {other.dims}, but they "
            f"would be paired by position. Put them in one order with .transpose, rows first."
        )
    for name in {*shared} & {*array.indexes} & {*other.indexes} - {array.dims[0]}:
        if _is_reordered(array.indexes[name], other.indexes[name]):
            raise ValueError(
                f"{key!r} and {other_key!r} have the coordinate {name!r} in different orders, but "
                f"they would be paired by position. Align them with b.reindex_like(a)."
            )


def _row_index(frame: Any) -> Any:
    if dimensions(frame):
        return frame.indexes.get(frame.dims[0])
    return frame.index if hasattr(frame, "iloc") else None


def _is_reordered(index: Any, other: Any) -> bool:
    is_alike = len(index) == len(other) and index.nlevels == other.nlevels
    return is_alike and not index.equals(other) and index.isin(other).all()


def check_categories(data: Any) -> None:
    """Refuse a categorical input, whose labels would count as quantities. 0 and 1 are safe."""
    offenders = []
    for key, frame in frames_of(data).items():
        columns = table_columns(frame) if is_table(frame) else [(_name(frame), frame)]
        for name, column in columns if key.partition("/")[0] == "x" else ():
            if not set(_categories(column)) <= {0, 1}:
                offenders.append(repr(key) if name is None else f"the column {name!r} of {key!r}")
    if offenders:
        raise ValueError(
            f"The model would get the categories in {' and '.join(offenders)} as plain numbers, "
            f"and treat their labels as quantities. Encode them with pandas.get_dummies. If they "
            f"really are quantities, or indices into an embedding, convert them with .astype(int)."
        )


def decoded(column: Any) -> Any:
    """Unpack what NumPy misreads: a gap in an Arrow dictionary, or a date in a polars struct."""
    if _is_dictionary(column):
        return column.cast(column.type.value_type)
    is_struct = type(getattr(column, "dtype", None)).__name__ == "Struct"
    return column.struct.unnest() if is_struct else column


def _is_dictionary(column: Any) -> bool:
    return hasattr(type(column), "null_count") and hasattr(getattr(column, "type", 0), "index_type")


def _categories(column: Any) -> Iterable[Any]:
    """Return the labels of a categorical column. Those of polars are text, and refused anyway."""
    if _is_dictionary(column):
        return column.unique().to_pylist()
    return getattr(getattr(column, "dtype", None), "categories", ())


@contextlib.contextmanager
def naming_columns(data: Any, title: str = "") -> Iterator[None]:
    """Put its column's name into a ``DataError`` about ``data``, the data set ``title``."""
    try:
        yield
    except DataError as error:
        known = _column_names(frames_of(data).get(error.key), error.key)
        number = 0 if len(known) == 1 and error.column is None else error.column
        if isinstance(number, int) and number < len(known) and error.place.endswith(title):
            raise relocated(error, error.row, error.place, known[number]) from None
        raise


def _column_names(frame: Any, key: str) -> list[str]:
    if names := column_names(frame):
        return [str(name) for name in names]
    return [] if _name(frame) in (None, "", key) else [str(_name(frame))]


def _name(series: Any) -> Any:
    return getattr(series, "name", None)


def matching_columns(data: Mapping[str, Any] | tuple[Any, Any], known: Columns) -> Columns:
    """Return ``known`` with the frames of ``data`` added, and refuse columns that have moved.

    A model reads columns and axes by position. Wholly other names count as a renaming.
    """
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
        require_columns(key, names, earlier.setdefault(key, names) if names else ())
        if not names and len(frame) == len(earlier.get(key, ())):  # it may be one row of a frame
            require_columns(key, series_labels(frame), earlier.get(key, ()))
    return tuple(earlier.items())


def require_columns(
    key: str, names: Sequence[str], expected: Sequence[str], other: str = "the training data"
) -> None:
    if names != expected and set(names) & set(expected):
        now, then = next(p for p in itertools.zip_longest(names, expected) if p[0] != p[1])
        raise ValueError(
            f"{key!r} has the column {now!r} where {other} had {then!r}. Select "
            f"the same columns in the same order: {list(expected)}."
        )


def as_columns(pairs: Sequence[Sequence[Any]]) -> Columns:
    return tuple((key, tuple(map(str, names))) for key, names in pairs)
