"""Raw rows as the trees take them: numbers, missing values and categories."""

import dataclasses
from typing import Any, Self

import numpy as np

from jaxtrain.core.batch.checks import DataError, located, require_rows
from jaxtrain.core.batch.convert import as_array_tree
from jaxtrain.core.batch.frames import as_columns, column_names, is_table, matching_columns


@dataclasses.dataclass(frozen=True)
class Schema:
    """The training table's columns. Plain JSON values, which are stored with the trees.

    Attributes:
        names: None if the table was an array.
        categories: For each column its labels, in the order of their codes; None for numbers.
    """

    names: list[str] | None
    categories: list[list[Any] | None]

    @classmethod
    def of(cls, x: Any) -> Self:
        if not hasattr(x, "iloc"):
            return cls([*map(str, column_names(x))] or None, [None] * _numbers(x).shape[1])
        columns = _columns(x)
        labels = [_labels(c) if _is_categorical(c) else None for c in columns.values()]
        return cls(list(columns), labels)

    @property
    def kinds(self) -> list[str]:
        return ["q" if labels is None else "c" for labels in self.categories]

    def encode(self, x: Any, title: str) -> np.ndarray:
        """float32 ``[rows, features]``, with NaN where a value is missing."""
        with located(title):
            named = self.names is not None and hasattr(x, "iloc")
            table = self._by_name(x, title) if named else self._by_position(x, title)
            problem = "is infinite as a float32. Mark a missing value with NaN."
            for name, column in zip(self.names or [], table.T, strict=False) if named else ():
                require_rows(~np.isinf(column), f"x/{name}", column, problem)
            require_rows(~np.isinf(table), "x", table, problem)
        if not table.size:
            raise ValueError(f"In {title}, 'x' has no rows or no columns. Is a filter too strict?")
        return table

    def labelled(self, table: np.ndarray) -> Any:
        """Undo ``encode``, if it has categories of the kinds that XGBoost can store."""
        known = [labels for labels in self.categories if labels is not None]
        if not (known and all(map(_are_storable, known))):
            return table
        import pandas as pd  # only its frames give categories

        def column(values: np.ndarray, labels: list[Any] | None) -> Any:
            if labels is None:
                return values
            return pd.Categorical.from_codes(np.nan_to_num(values, nan=-1).astype(int), labels)

        return pd.DataFrame(dict(enumerate(map(column, table.T, self.categories))))

    def _by_position(self, x: Any, title: str) -> np.ndarray:
        if "c" in self.kinds:
            raise TypeError(f"The trees read categories, so pass {title} as a pandas DataFrame.")
        matching_columns({"x": x}, as_columns([("x", self.names or ())]))
        table = _numbers(x)
        if table.shape[1] != len(self.kinds):
            raise ValueError(
                f"In {title}, 'x' has {table.shape[1]} columns, but the trees read "
                f"{len(self.kinds)}. Pass those of training; one row is [[...]]."
            )
        return table

    def _by_name(self, x: Any, title: str) -> np.ndarray:
        columns = _columns(x)
        names = self.names or []
        if absent := [name for name in names if name not in columns]:
            raise ValueError(f"In {title}, 'x' lacks the columns {absent}. The trees read {names}.")
        table = np.empty((len(x), len(names)), np.float32)
        for number, (name, labels) in enumerate(zip(names, self.categories, strict=True)):
            key, column = f"x/{name}", columns[name]
            table[:, number] = (
                _amounts(key, column) if labels is None else _codes(key, column, labels)
            )
        return table


def _are_storable(labels: list[Any]) -> bool:
    """XGBoost 3.2 confuses labels whose characters take several bytes."""
    if {*map(type, labels)} == {int}:
        return max(map(abs, labels)) < 2**63
    return {*map(type, labels)} == {str} and "".join(labels).isascii()


def _columns(frame: Any) -> dict[str, Any]:
    frame = frame.to_frame() if frame.ndim == 1 else frame
    columns = {str(name): column for name, column in frame.items()}
    if len(columns) < frame.shape[1]:
        raise ValueError(f"Two of the columns {list(frame.columns)} have one name. Rename one.")
    return columns


def _is_categorical(column: Any) -> bool:
    return column.dtype.name == "category" or (
        column.dtype.kind in "OSU" and all(isinstance(item, str) for item in column.dropna())
    )


def _labels(column: Any) -> list[Any]:
    labels = column.astype("category").cat.categories.tolist()
    return [label if isinstance(label, str | int | float) else str(label) for label in labels]


def _codes(key: str, column: Any, known: list[Any]) -> np.ndarray:
    column, codes = column.astype("category"), {label: n for n, label in enumerate(known)}
    translated = np.array([*(codes.get(label, -1) for label in _labels(column)), np.nan])
    numbers = translated[column.cat.codes.to_numpy()]
    if (numbers == -1).any():
        row = int(np.argmax(numbers == -1))
        problem = (
            f"is no category of the training data, such as {known[:5]}. Correct it, set it to "
            f"missing, or train on a column whose category dtype lists it."
        )
        raise DataError(key, row, column.iloc[row], problem)
    return numbers


def _amounts(key: str, column: Any) -> np.ndarray:
    if column.dtype.kind not in "biuf":
        for row, (item, missing) in enumerate(zip(column, column.isna(), strict=True)):
            if not (missing or isinstance(item, int | float | np.number | np.bool_)):
                problem = "is not a number. Convert the column to numbers, or to a category dtype."
                raise DataError(key, row, item, problem)
    with np.errstate(over="ignore"):
        return column.astype("Float64").to_numpy(float, na_value=np.nan).astype(np.float32)


def _numbers(x: Any) -> np.ndarray:
    x = as_array_tree(x, "x") if is_table(x) and not hasattr(x, "iloc") else x
    try:
        with np.errstate(over="ignore"):
            table = np.ma.filled(np.ma.asarray(x).astype(np.float32), np.nan)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"For trees, 'x' is a dense table of numbers, or a pandas DataFrame, which may hold "
            f"text and categories; got {type(x).__name__} ({error})."
        ) from None
    if table.ndim not in (1, 2):
        raise ValueError(f"For trees, 'x' is [rows, features], not {table.shape}. Reshape it.")
    return table[:, None] if table.ndim == 1 else table
