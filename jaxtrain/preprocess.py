"""Fitted preprocessing, for ``Trainer(preprocess=)``."""

import dataclasses
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.batch.checks import DataError
from jaxtrain.core.batch.rows import Batch, chunks
from jaxtrain.core.factories import factory
from jaxtrain.core.model import Preprocess, Statistics, UnfittedError
from jaxtrain.core.promotion import as_float, standard_promotion
from jaxtrain.core.pytrees import PyTree, is_traced

__all__ = ["normalize"]


@factory
def normalize(
    axis: int = -1,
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
            0 for one mean and deviation over everything.
        mean, std: Known values, one for each column, to use instead of fitting.
        input_name: Which entry to scale, when ``x`` is a dict.

    A constant column is only centred. Rows count equally, whatever their weight.

    >>> trainer = trainer.replace(preprocess=jt.preprocess.normalize())
    """
    if (mean is None) != (std is None):
        raise ValueError("normalize needs both mean= and std=, or neither.")
    if std is not None and not is_traced(std) and not (np.asarray(std) > 0).all():
        raise ValueError(f"std must be positive, got {std}. Use 1 for a constant column.")

    def init_batches(batches: Iterator[Batch]) -> Statistics:
        x = _input(next(batches), input_name)
        if not -x.ndim <= axis < x.ndim:
            raise ValueError(f"normalize has axis={axis}, but 'x' has only {x.ndim} axes.")
        kept = axis % x.ndim or None
        shape = [size if i == kept else 1 for i, size in enumerate(x.shape)]
        if mean is None:
            rest = (_input(batch, input_name) for batch in batches)
            centre, spread = _moments(x, rest, tuple(i for i in range(x.ndim) if i != kept))
            _check_resolution(x, f"x/{input_name}" if input_name else "x", shape, centre, spread)
        else:
            centre, spread = (
                jnp.broadcast_to(jnp.ravel(jnp.array(v)), max(shape)) for v in (mean, std)
            )
        return {"mean": (1.0 * centre).reshape(shape), "std": (1.0 * spread).reshape(shape)}

    apply = _Normalize(input_name, repr((axis, mean, std)))
    return Preprocess(lambda data: init_batches(iter([data])), apply, init_batches)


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
                f"with the columns or channels of the training rows."
            )
        dtype = as_float(x).dtype
        x = ((x - mean) / statistics["std"]).astype(dtype)
        return batch | {"x": x if self.input_name is None else {**batch["x"], self.input_name: x}}


def _input(batch: Batch, name: str | None) -> PyTree:
    x = batch["x"] if name is None else batch["x"][name]
    if not hasattr(x, "shape"):
        raise TypeError(
            "normalize scales one array, but 'x' holds several. Make 'x' a dict, and say which "
            "entry to scale with input_name=."
        )
    return x


def _check_resolution(
    x: PyTree, key: str, shape: list[int], centre: PyTree, spread: PyTree
) -> None:
    """Scaling happens on the device, after the values have been rounded to its floats."""
    real = jax.dtypes.canonicalize_dtype(float)
    if is_traced(x) or np.can_cast(x.dtype, real):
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


def _moments(x: PyTree, rest: Iterator[PyTree], axes: tuple[int, ...]) -> tuple[PyTree, PyTree]:
    if is_traced(x):
        centre, spread = x.mean(axes), x.std(axes)
        return centre, jnp.where(x.max(axes) > x.min(axes), spread, 1)
    # Sums about the first value, in float64: exact for a constant column, and one pass.
    origin = np.asarray(x[tuple(slice(1) if i in axes else slice(None) for i in range(x.ndim))])
    total, squares, count = np.zeros(()), np.zeros(()), 0
    for part in itertools.chain([x], rest):
        count += part.size // origin.size
        for _, chunk in chunks({"x": part}):
            shifted = chunk["x"].astype(np.float64) - origin
            total, squares = total + shifted.sum(axes), squares + (shifted**2).sum(axes)
    spread = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))
    return origin.reshape(np.shape(total)) + total / count, np.where(spread > 0, spread, 1)
