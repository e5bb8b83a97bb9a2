"""Fitted preprocessing, for ``Trainer(preprocess=)``."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.arguments import check_choice
from jaxtrain.core.batch.checks import DataError
from jaxtrain.core.batch.frames import require_columns, series_labels
from jaxtrain.core.batch.layout import ends_in_channels
from jaxtrain.core.batch.rows import Batch, chunks
from jaxtrain.core.factories import factory
from jaxtrain.core.model import Preprocess, Statistics, UnfittedError
from jaxtrain.core.promotion import as_float, standard_promotion
from jaxtrain.core.pytrees import PyTree, is_traced

__all__ = ["normalize"]


@factory
def normalize(
    axis: int | None = None,
    *,
    mean: jax.typing.ArrayLike | None = None,
    std: jax.typing.ArrayLike | None = None,
    input_name: str | None = None,
) -> Preprocess:
    """Scale each column or channel of ``x`` to mean 0 and standard deviation 1.

    The statistics are fitted on the training rows, and stay with the trained model. A stream is
    read once for them, so give ``mean`` and ``std`` for one that has no end.

    Args:
        axis: Where the columns or channels are: -1 for ``[rows, columns]`` and
            ``[rows, height, width, channels]``, 1 for ``[rows, channels, height, width]``, and
            0 for one mean and deviation over everything. The default is -1, but is refused unless
            the shape plainly ends in the columns or channels, as ``[rows, 32, 32, 3]`` does.
        mean, std: Known values, one for each column, to use instead of fitting.
        input_name: Which entry to scale, when ``x`` is a dict.

    A constant column is only centred. Each row counts in proportion to its weight.

    >>> trainer = trainer.replace(preprocess=jt.preprocess.normalize())
    """
    if (mean is None) != (std is None):
        raise ValueError("normalize needs both mean= and std=, or neither.")
    names = series_labels(mean) or series_labels(std)
    require_columns("std", series_labels(std), names, "mean")
    means, stds = _as_numbers(mean), _as_numbers(std)
    if stds is not None and not is_traced(stds) and not (np.asarray(stds) > 0).all():
        raise ValueError(f"std must be positive, got {std}. Use 1 for a constant column.")

    def init_batches(batches: Iterator[Batch]) -> Statistics:
        parts = ((_input(batch, input_name), batch.get("weight")) for batch in batches)
        x, weight = first = next(parts)
        given = 0 if means is None else max(np.size(means), np.size(stds))
        kept = _kept_axis(x.shape, axis, given)
        shape = [size if i == kept else 1 for i, size in enumerate(x.shape)]
        axes = tuple(i for i in range(x.ndim) if i != kept)
        centre: PyTree
        spread: PyTree
        if given:
            if not {np.size(v) for v in (means, stds)} <= {1, max(shape)}:
                raise ValueError(
                    f"normalize needs 1 or {max(shape)} values in mean and in std, for rows of "
                    f"shape {x.shape[1:]}. Give one for each column or channel, or correct axis=."
                )
            centre, spread = (
                jnp.broadcast_to(jnp.ravel(jnp.array(v)), max(shape)) for v in (means, stds)
            )
        elif is_traced(first):
            centre, spread = _traced_moments(x, weight, axes)
        else:
            centre, spread = _moments(itertools.chain([first], parts), axes, max(shape))
            _check_resolution(x, f"x/{input_name}" if input_name else "x", shape, centre, spread)
        return {"mean": (1.0 * centre).reshape(shape), "std": (1.0 * spread).reshape(shape)}

    apply = _Normalize(input_name, repr((-1 if axis is None else axis, means, stds)))
    columns = ((f"x/{input_name}" if input_name else "x", names),) if names else ()
    return Preprocess(lambda data: init_batches(iter([data])), apply, init_batches, columns)


@dataclasses.dataclass(frozen=True)
class _Normalize:
    """A class, so that a trained model's normaliser equals that of a trainer built anew."""

    input_name: str | None
    settings: str

    @standard_promotion()
    def __call__(self, statistics: Statistics, batch: Batch) -> Batch:
        try:
            mean = statistics["mean"]
        except KeyError as error:
            raise UnfittedError(
                "normalize has no fitted mean, because this model was not trained with it. Load "
                "the model with the same preprocess= as in training."
            ) from error
        x = _input(batch, self.input_name)
        if x.ndim != mean.ndim or any(
            m not in (1, n) for m, n in zip(mean.shape, x.shape, strict=True)
        ):
            raise ValueError(
                f"'x' has shape {x.shape}, but normalize was fitted for {mean.shape}. Pass a batch "
                f"with the columns or channels of the training rows, or x[None] for one row."
            )
        dtype = as_float(x).dtype
        x = ((x - mean) / statistics["std"]).astype(dtype)
        return batch | {"x": x if self.input_name is None else {**batch["x"], self.input_name: x}}


def _as_numbers(values: Any) -> Any:
    """Return Python's floats, by which equal statistics compare equal however they were held."""
    return values if values is None or is_traced(values) else np.asarray(values, float).tolist()


def _input(batch: Batch, name: str | None) -> PyTree:
    x = batch["x"]
    if name is not None:
        check_choice("input_name", name, list(x) if isinstance(x, Mapping) else [None])
        x = x[name]
    if not hasattr(x, "shape"):
        raise TypeError(
            "normalize scales one array, but 'x' holds several. Make 'x' a dict, and say which "
            "entry to scale with input_name=."
        )
    return x


def _kept_axis(shape: tuple[int, ...], axis: int | None, given: int) -> int | None:
    """Return the axis of the columns. ``given`` is the number of means that the user gave."""
    is_told = given == 1 or (given == shape[-1] and given not in shape[1:-1])
    if axis is None and not (is_told or ends_in_channels(shape)):
        raise ValueError(
            f"normalize cannot tell which axis holds the columns or channels, in rows of shape "
            f"{shape[1:]}. Pass axis=1 if they come first, axis=-1 if they come last, or axis=0 "
            f"if there are none, as in grey images."
        )
    axis = -1 if axis is None else axis
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"normalize has axis={axis}, but 'x' has only {len(shape)} axes.")
    return axis % len(shape) or None


def _check_resolution(
    x: PyTree, key: str, shape: list[int], centre: PyTree, spread: PyTree
) -> None:
    """Scaling happens on the device, after the values have been rounded to its floats."""
    real = jax.dtypes.canonicalize_dtype(float)
    if np.can_cast(x.dtype, real):
        return
    varies = np.ravel(spread != 1)
    lost = varies & np.ravel(spread < 30 * np.finfo(real).eps * np.abs(centre))
    if lost.any():
        column = int(lost.argmax())
        problem = (
            f"is too near the others. Column {column} of {key!r} varies too little about "
            f"{np.ravel(centre)[column]:g} for {real} to tell its values apart. Subtract an origin "
            f"from it first."
        )
        first = np.ravel(x[tuple(slice(None if n > 1 else 1) for n in shape)])[column]
        raise DataError(key, 0, first, problem, column=column)


def _moments(
    parts: Iterator[tuple[PyTree, PyTree]], axes: tuple[int, ...], columns: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sum about the first value that counts, in float64: one pass, and exact for a constant."""
    origin = None
    total = np.zeros(columns)
    squares = np.zeros(columns)
    count = 0.0
    for x, weight in parts:
        weight = np.broadcast_to(1, len(x)) if weight is None else weight
        for _, chunk in chunks({"x": x, "weight": weight}):
            counts = chunk["weight"] > 0
            values, own = chunk["x"][counts], chunk["weight"][counts].astype(np.float64)
            if not values.size:
                continue
            if origin is None:
                origin = values[tuple(slice(1 if i in axes else None) for i in range(x.ndim))]
            shifted = values.astype(np.float64) - origin
            weighted = shifted * own.reshape(-1, *[1] * (x.ndim - 1))
            total, squares = total + weighted.sum(axes), squares + (weighted * shifted).sum(axes)
            count += own.sum() * values[0].size / columns
    if origin is None:  # fit goes on to refuse data without any weight
        return total, np.ones(columns)
    spread = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))
    return origin.ravel() + total / count, np.where(spread > 0, spread, 1)


@standard_promotion()
def _traced_moments(x: PyTree, weight: PyTree, axes: tuple[int, ...]) -> tuple[PyTree, PyTree]:
    x, weight = as_float(x), jnp.ones(len(x)) if weight is None else weight
    weight = jnp.broadcast_to(weight.reshape(-1, *[1] * (x.ndim - 1)), x.shape)
    centre = jnp.average(x, axes, weight, keepdims=True)
    spread = jnp.sqrt(jnp.average((x - centre) ** 2, axes, weight))
    highest, negated_lowest = (a.max(axes, where=weight > 0, initial=-jnp.inf) for a in (x, -x))
    return centre, jnp.where(highest > -negated_lowest, spread, 1)
