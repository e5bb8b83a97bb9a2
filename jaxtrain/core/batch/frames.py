"""What pandas objects know about their values, and plain arrays would lose."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from jaxtrain.core.batch.checks import DataError, relocated
from jaxtrain.core.pytrees import path_name


def frames_of(data: Any) -> dict[str, Any]:
    """The frames, series and categoricals of a mapping or of ``(x, y)``, by their keys."""
    data = dict(zip("xy", data, strict=False)) if isinstance(data, tuple) else data
    leaves = jax.tree.leaves_with_path(
        dict(data) if isinstance(data, Mapping) else {}, is_leaf=lambda node: isinstance(node, list)
    )
    return {
        path_name(path): leaf
        for path, leaf in leaves
        if hasattr(leaf, "iloc") or hasattr(leaf, "categories")
    }


def without_rows(data: Any) -> dict[str, Any]:
    """Return empty copies of the frames in ``data``, which keep their columns' names and types."""
    return {key: frame.take([]) for key, frame in frames_of(data).items()}


def check_pandas_alignment(data: Mapping[str, Any]) -> None:
    """Refuse pandas objects whose indexes disagree, because rows are paired by position."""
    indexed = [(key, a.index) for key, a in frames_of(data).items() if hasattr(a, "iloc")]
    for (key, index), (other_key, other) in itertools.pairwise(indexed):
        if len(index) == len(other) and not index.equals(other):
            is_reordered = index.nlevels == other.nlevels and index.isin(other).all()
            cause = (
                "the same pandas index in different orders"
                if is_reordered
                else "different pandas indexes"
            )
            raise ValueError(
                f"{key!r} and {other_key!r} have {cause}. Align them with a.align(b, join='inner', "
                f"axis=0), or pass one as .to_numpy() to pair the rows by position."
            )


def check_categories(data: Any) -> None:
    """Refuse a categorical input, whose labels would count as quantities. 0 and 1 are safe."""
    found = []
    for key, frame in frames_of(data).items():
        dtypes = frame.dtypes.items() if frame.ndim == 2 else [(_name(frame), frame.dtype)]
        for name, dtype in dtypes if key.partition("/")[0] == "x" else ():
            if dtype.name == "category" and not set(dtype.categories) <= {0, 1}:
                found.append(repr(key) if name is None else f"the column {name!r} of {key!r}")
    if found:
        raise ValueError(
            f"The model would get the categories in {' and '.join(found)} as plain numbers, and "
            f"treat their labels as quantities. Encode them with pandas.get_dummies. If they "
            f"really are quantities, or indices into an embedding, convert them with .astype(int)."
        )


@contextlib.contextmanager
def naming_columns(data: Any, place: str = "") -> Iterator[None]:
    """Put its column's name into a ``DataError`` about ``data``, the data set ``place``."""
    try:
        yield
    except DataError as error:
        known = _column_names(frames_of(data).get(error.key), error.key)
        number = 0 if len(known) == 1 and error.column is None else error.column
        if isinstance(number, int) and number < len(known) and error.place.endswith(place):
            raise relocated(error, error.row, error.place, known[number]) from None
        raise


def _column_names(frame: Any, key: str) -> list[str]:
    if hasattr(frame, "columns"):
        return [str(name) for name in frame.columns]
    return [] if _name(frame) in (None, key) else [str(_name(frame))]


def _name(series: Any) -> Any:
    return getattr(series, "name", None)
