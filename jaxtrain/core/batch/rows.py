"""A batch is a dict of arrays with equal row counts. These functions select its rows."""

import math
from collections.abc import Collection, Iterable, Iterator
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxtrain.core.pytrees import PyTree

Batch: TypeAlias = dict[str, Any]

ONE_PER_ROW = ("weight", "group", "exposure")
KNOWN_KEYS = ("x", "y", "offset", *ONE_PER_ROW)
WHOLE_MARK = "_whole"  # the key that says that each row is a batch of ``jt.whole``

SAMPLE_ROWS = 2048
_LEAST_SAMPLE_ROWS = 16
_NUMBERS_AT_ONCE = 2**20  # bounds a sample, and the temporaries of a pass over data of any size


def row_count(batch: Batch) -> int:
    return 1 if is_whole(batch) else jax.tree.leaves(_inputs(batch))[0].shape[0]


def is_whole(batch: Any) -> bool:
    """Whether this is a batch of ``jt.whole``, as the terms see it."""
    return getattr(batch, "is_whole", False)


def _inputs(batch: Batch) -> PyTree:
    """Return ``x``, or all the arrays of data whose ``x`` is still to be made by ``prepare``."""
    return batch["x"] if "x" in batch.keys() else batch  # noqa: SIM118


def take(batch: Batch, rows: Any) -> Batch:
    return jax.tree.map(lambda a: a[rows], batch)


def joined(parts: Iterable[PyTree]) -> PyTree:
    """Concatenate batches on the host."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def shape_text(shape: tuple[int, ...]) -> str:
    """Spell a shape as in ``[rows, 28, 28]``."""
    return f"[{', '.join(['rows', *map(str, shape[1:])])}]"


def with_row_axis(output: jax.Array, rows: int) -> jax.Array:
    """Undo a model's squeezing of its output, on a last batch of one row."""
    return output[None] if rows == 1 and output.shape[:1] != (1,) else output


def random_subset(batch: Batch, size: int) -> Batch:
    """Return a fixed random sample of at most ``size`` rows, since the data may be sorted."""
    rows = row_count(batch)
    if rows <= size:
        return batch
    return take(batch, np.sort(np.random.default_rng(0).choice(rows, size, replace=False)))


def split_sources(batch: Batch, sources: Collection[str]) -> tuple[Batch, dict[str, Batch]]:
    """Separate a batch's own rows from the named sources that travel inside it."""
    for name in sources:
        if name not in batch:
            raise ValueError(
                f"A term is evaluated on={name!r}, but no such source was given. Pass "
                f"sources={{{name!r}: rows}}, or in your own loop put the rows in batch[{name!r}]."
            )
    own = {key: value for key, value in batch.items() if key not in sources}
    return own, {name: batch[name] for name in sources}


def sample(batch: Batch) -> Batch:
    """The rows on which a first state is measured."""
    return random_subset(batch, sample_size(batch))


def sample_size(batch: Batch) -> int:
    """The most rows in a sample: fewer if they are large, and a power of 2, for devices."""
    size = 2 ** int(math.log2(_rows_at_once(_inputs(batch))))
    return min(SAMPLE_ROWS, max(_LEAST_SAMPLE_ROWS, size))


def chunks(batch: Batch) -> Iterator[tuple[int, Batch]]:
    """Consecutive slices as NumPy arrays, each with the number of its first row."""
    batch, size = jax.tree.map(np.asarray, batch), _rows_at_once(batch)
    for start in range(0, row_count(batch), size):
        yield start, take(batch, slice(start, start + size))


def _rows_at_once(tree: PyTree) -> int:
    numbers = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(tree))
    return max(1, _NUMBERS_AT_ONCE // max(1, numbers))
