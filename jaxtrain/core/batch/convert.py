"""Turn data as people hold it into a dict of arrays with equal row counts.

Arrays keep their dtype and are not copied. JAX narrows 64-bit types when they reach the device,
and ``checks.py`` makes sure that this loses nothing but rounding.
"""

import math
import numbers
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.arguments import MAX_COUNT
from jaxtrain.core.batch import groups
from jaxtrain.core.batch.checks import DataError, check_integers
from jaxtrain.core.batch.frames import (
    check_pandas_alignment,
    decoded,
    is_list,
    is_plain,
    is_table,
    naming_columns,
    table_columns,
)
from jaxtrain.core.batch.rows import ONE_PER_ROW, Batch, row_count
from jaxtrain.core.pytrees import PyTree, path_name
from jaxtrain.core.sampler import Sampler

_NUMBERS = numbers.Real, Decimal, np.bool_


def as_mapping(data: Any) -> dict[str, Any]:
    """Accept a mapping or ``(x, y)``, and leave the values as they are."""
    if isinstance(data, tuple) and len(data) == 2:
        data = {"x": data[0], "y": data[1]}
    if isinstance(data, Sampler):
        raise TypeError(
            "This needs arrays, and cannot use a jt.Sampler. Pass one draw, such as "
            "sampler.draw(key); jt.fit takes the sampler itself."
        )
    if callable(data) and not isinstance(data, Mapping):
        raise TypeError(
            "The data is a function. To draw each batch on the device with draw(key), pass "
            "jt.Sampler(draw, steps=100), where steps is the length of an epoch. If it makes a "
            "loader or a generator, call it and pass the result."
        )
    if not isinstance(data, Mapping):
        kind = f"a tuple of {len(data)}" if isinstance(data, tuple) else type(data).__name__
        raise TypeError(
            f"Data must be a tuple (x, y) or a mapping such as "
            f"{{'x': inputs, 'y': targets, 'weight': weights}}, got {kind}."
        )
    return dict(data)


def as_batch(data: Any, sources: Collection[str] = ()) -> Batch:
    """Convert every value. The keys in ``sources`` hold batches of their own."""
    data = as_mapping(data)
    own = {key: value for key, value in data.items() if key not in sources and value is not None}
    batch = own if is_plain(own) and "group" not in own else _converted(own)
    _check_lengths(batch)
    for key in [key for key in ONE_PER_ROW if key in batch]:
        if not hasattr(batch[key], "shape"):
            raise TypeError(
                f"{key!r} holds several arrays, but is one number for each row, which all heads "
                f"share. For one head, use its entry of 'offset', or weight it by jt.masked."
            )
        if batch[key].ndim != 1:
            if math.prod(batch[key].shape[1:]) != 1:
                raise ValueError(
                    f"{key!r} has shape {batch[key].shape}. Give one number for each row."
                )
            batch[key] = batch[key].reshape(-1)
    return batch | {name: as_batch(data[name]) for name in sources if name in data}


def _converted(data: dict[str, Any]) -> Batch:
    check_pandas_alignment(data)
    with naming_columns(data):
        if "group" in data:
            data = data | {"group": groups.encode(_masked_as_missing(decoded(data["group"])))}
        return {key: as_array_tree(value, key) for key, value in data.items()}


def as_array_tree(value: Any, key: str) -> PyTree:
    """Convert each leaf. ``key`` names the value in messages."""
    return jax.tree.map_with_path(
        lambda path, leaf: _as_array(leaf, f"{key}/{path_name(path)}" if path else key),
        value,
        is_leaf=is_list,
    )


def _as_array(value: Any, key: str) -> Any:
    if isinstance(value, jax.Array):
        return value
    value = value if type(value) is np.ndarray else _masked_as_missing(decoded(value))
    if is_table(value) and (not hasattr(value, "iloc") or len(set(value.dtypes)) > 1):
        return _stack_columns(value, key)
    try:
        array = value if isinstance(value, np.memmap) else np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"{key!r} is a list whose rows differ in shape. Pad them to one shape; if they are "
            f"separate inputs, pass them as a tuple or a dict."
        ) from error
    if array.dtype.kind in "OSUMmT" or array.dtype.names:
        return _from_objects(array, key)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _masked_as_missing(value: Any) -> Any:
    """Put NaN or None where a value is masked, also in a list of rows, as NumPy would not."""
    if isinstance(value, np.ma.MaskedArray) and value.mask.any():
        gap: Any = np.nan if value.dtype.kind in "biuf" else None
        return np.where(value.mask, gap, value.data)
    is_nested = isinstance(value, list | tuple) and any(
        issubclass(kind, list | tuple | np.ma.MaskedArray) for kind in set(map(type, value))
    )
    return [_masked_as_missing(row) for row in value] if is_nested else value


def _stack_columns(frame: Any, key: str) -> np.ndarray:
    """Convert each column alone. Together they would take one type, and a date become a number."""
    columns = []
    for name, series in table_columns(frame):
        columns.append(_as_array(series, f"{key}/{name}"))
        check_integers(f"{key}/{name}", columns[-1])
    return np.column_stack(columns)


def _from_objects(array: np.ndarray, key: str) -> np.ndarray:
    if array.ndim == 0:
        raise TypeError(f"{key!r} is a {type(array.item()).__name__}. Pass a dense array of rows.")
    if array.size and isinstance(array.flat[0], list | np.ndarray):  # a column of vectors
        return _as_array(array.tolist(), key)
    if key.partition("/")[0] == "y":  # a gap in a nullable column, which a mask may leave out
        gaps = [item is None or type(item).__name__ == "NAType" for item in array.flat]
        array = np.where(np.reshape(gaps, array.shape), np.nan, array) if any(gaps) else array
    for index, item in np.ndenumerate(array):
        if not isinstance(item, _NUMBERS) or isinstance(item, np.timedelta64):
            repair = (
                "is not a number. Fill in missing values, encode text or dates as numbers, or drop "
                "the key. To number labels, use numpy.unique(values, return_inverse=True)."
            )
            raise DataError(key, index[0], item, repair, column=index[1] if index[1:] else None)
    values = np.array(array.tolist())
    return values.astype(float) if values.dtype == object else values


def _check_lengths(batch: Batch) -> None:
    if not jax.tree.leaves(batch.get("x", batch)):
        raise ValueError("'x' holds no arrays. Put the model's input under 'x'.")
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(batch)}
    if len(lengths) > 1 or () in lengths:
        counts = ", ".join(
            f"{path_name(path)!r} has {f'{len(leaf)} rows' if leaf.ndim else 'a single value'}"
            for path, leaf in jax.tree.leaves_with_path(batch)
        )
        raise ValueError(
            f"Every array needs the same length, with one entry for each row along its first axis, "
            f"but {counts}. Select the same rows from each array, and pass several inputs as a "
            f"tuple or a dict. To fit or predict on a graph, pass jt.whole({{'x': graph, ...}})."
        )
    if row_count(batch) > MAX_COUNT:
        raise ValueError(f"Arrays may hold at most {MAX_COUNT} rows. Pass an iterable of batches.")


def require_input(batch: Batch) -> None:
    if "x" not in batch:
        raise ValueError(
            f"Data has the keys {list(batch)}. Put the model's input under 'x', or make it with "
            f"Trainer(prepare=)."
        )
