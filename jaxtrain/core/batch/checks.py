"""Refuse bad values on the host, naming the key, the row, the value and the repair."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxtrain.core.batch.rows import KNOWN_KEYS, WHOLE_MARK, Batch, chunks, row_count
from jaxtrain.core.promotion import as_float
from jaxtrain.core.pytrees import Scalar, is_float, is_traced, named_leaves

TRAINING = "the training data"
LEAVE_OUT = " To leave out missing labels, wrap the term in jt.masked(term, ignore={})."


class DataError(ValueError):
    """The data holds a value that cannot be used, such as NaN or a label out of range.

    Attributes:
        key: The key of the data under which the value was found, such as ``"y"``.
        row: The value's row, counted from 0.
        value: The value itself.
        problem: The part of the message that says what is wrong and how to repair it.
        place: The name of the data set, such as ``"the training data"``, or an empty string.
        column: In a table, the column's name if it has one, and otherwise its number. It is None
            for other data.

    >>> try:
    ...     jt.evaluate(trainer, model, (data["x"][:2], [0, -1]))
    ... except jt.DataError as error:
    ...     print(error.key, error.row, error.value)
    y 1 -1
    """

    among = 0  # which of several batches of ``jt.whole``, checked in one call, holds the value

    def __init__(
        self,
        key: str,
        row: int,
        value: Any,
        problem: str,
        place: str = "",
        column: int | str | None = None,
    ) -> None:
        super().__init__(key, row, value, problem, place, column)
        self.column = column
        self.key, self.row, self.value, self.problem, self.place = key, row, value, problem, place

    def __str__(self) -> str:
        value = repr(str(self.value)) if isinstance(self.value, str) else str(self.value)
        prefix = f"In {self.place}, " if self.place else ""
        value += f" in the column {self.column!r}" if isinstance(self.column, str) else ""
        return f"{prefix}{self.key!r} at row {self.row} holds {value}, which {self.problem}"


def relocated(error: DataError, row: int, title: str, column: str | None = None) -> DataError:
    """Return a copy of ``error`` that points to ``row`` of the data set named ``title``."""
    column_or_number = error.column if column is None else column
    return DataError(error.key, row, error.value, error.problem, title, column_or_number)


@contextlib.contextmanager
def located(title: str, first_row: int = 0) -> Iterator[None]:
    """Put a data set's title, such as "the training data", into any ``DataError``."""
    try:
        yield
    except DataError as error:
        raise relocated(error, first_row + error.row, title) from None


@contextlib.contextmanager
def in_whole_batch(number: int) -> Iterator[None]:
    """Say in any ``DataError`` which of several batches of ``jt.whole`` its row belongs to."""
    try:
        yield
    except DataError as error:
        error.among = number
        raise


def require_rows(ok: np.ndarray, key: str, values: np.ndarray, problem: str) -> None:
    """Raise a ``jt.DataError`` at the first entry of ``values`` for which ``ok`` is false.

    Call it from the ``check`` function of a ``jt.Term`` or a ``jt.Metric``.

    Args:
        ok: A NumPy array of booleans, of shape ``[rows, ...]``, that is true for valid entries.
        key: The key of the data that is being checked, such as ``"y"``.
        values: The array that is being checked, with the same shape as ``ok``.
        problem: The end of the message, which begins like "'y' at row 3 holds -1, which". It should
            say what is wrong and how to repair it.

    >>> jt.require_rows(np.array([2, 0]) >= 0, "y", np.array([2, 0]), "is negative. Drop it.")
    """
    if not ok.all():
        index = np.unravel_index(np.argmin(ok), ok.shape)
        column = int(index[1]) if len(index) == 2 else None
        raise DataError(key, int(index[0]), values[index], problem, column=column)


def check_integers(key: str, values: Any) -> None:
    """Refuse integers that JAX would wrap around when it narrows them."""
    narrow = jax.dtypes.canonicalize_dtype(values.dtype)
    if narrow != values.dtype and values.dtype.kind in "iu":
        limits = np.iinfo(narrow)
        problem = (
            "does not fit in a 32-bit integer. Renumber or rescale the values, convert them to "
            "floats, or enable jax_enable_x64."
        )
        require_rows((values >= limits.min) & (values <= limits.max), key, values, problem)


def check_values(batch: Mapping[str, Any], finite: tuple[str, ...]) -> None:
    """The checks that hold whatever the objective. Keys outside ``finite`` may hold NaN."""
    for key, tree in batch.items():
        for path, values in named_leaves(tree).items():
            name = f"{key}/{path}" if path else key
            check_integers(name, values)
            if key in finite and is_float(values):
                _check_finite(name, values)
    if "weight" in batch:
        problem = "is a negative weight. Use weights of 0 or more."
        require_rows(batch["weight"] >= 0, "weight", batch["weight"], problem)


def _check_finite(key: str, values: np.ndarray) -> None:
    problem = "is not finite. Fill it in, or drop the row."
    problem += LEAVE_OUT.format("np.nan") if key.partition("/")[0] == "y" else ""
    require_rows(np.isfinite(values), key, values, problem)
    if jax.dtypes.canonicalize_dtype(values.dtype) != values.dtype:
        problem = "is infinite as a float32. Rescale the values, or enable jax_enable_x64."
        require_rows(np.abs(values) <= np.finfo(np.float32).max, key, values, problem)


def check_data(batch: Batch, title: str, nan_keys: Collection[str] = ()) -> None:
    """The checks of a whole data set that need no model. Keys in ``nan_keys`` may hold NaN."""
    if row_count(batch) == 0:
        raise ValueError(
            f"In {title}, 'x' has no rows. Pass at least one row, and check whether a filter has "
            f"removed them all."
        )
    if is_traced(batch):
        return
    finite = tuple(key for key in KNOWN_KEYS if key not in nan_keys)
    try:
        for start, chunk in chunks(batch):
            with located(title, start):
                check_values(chunk, finite)
    except DataError as error:
        if WHOLE_MARK in batch:  # look again, to name the row within that batch
            number = error.row
            with in_whole_batch(number), located(title):
                check_values(jax.tree.map(lambda a: np.atleast_1d(a[number]), batch), finite)
        raise


def check_some_weight(total: float, title: str) -> None:
    if not total > np.finfo(jax.dtypes.canonicalize_dtype(float)).tiny:
        raise ValueError(
            f"In {title}, 'weight' is zero in all rows, so no row would count. Give some rows a "
            f"positive weight, or leave the key out."
        )


def mean_weight_of(batch: Batch, title: str) -> Scalar:
    if "weight" not in batch:
        return 1.0
    if is_traced(batch["weight"]):
        return as_float(batch["weight"]).mean()
    mean = float(np.asarray(batch["weight"]).mean(dtype=np.float64))
    check_some_weight(mean, title)
    return mean
