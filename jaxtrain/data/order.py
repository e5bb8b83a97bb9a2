"""The order in which an epoch visits the rows of arrays."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxtrain.core.arguments import check_count
from jaxtrain.core.batch import Batch, as_batch, row_count, take
from jaxtrain.core.keys import as_key, host_generator


def batches(
    data: Any, batch_size: int | None = None, *, key: jax.Array | None = None, step: int = 0
) -> Iterator[Batch]:
    """The batches that ``fit`` makes of ``data`` in the epoch that begins at ``step``.

    Every row appears once, so the last batch may be short. Without a key they are in order.

    >>> [len(batch["x"]) for batch in jt.batches((range(5), range(5)), 2, key=jax.random.key(0))]
    [2, 2, 1]
    """
    data = as_batch(data)
    size = clamp_batch_size(batch_size, row_count(data))
    order = row_order(row_count(data), size, None if key is None else as_key(key), int(step))
    return (take(data, order[start : start + size]) for start in range(0, len(order), size))


def clamp_batch_size(batch_size: int | None, rows: int) -> int:
    if batch_size is not None:
        check_count("batch_size", batch_size, most=2**63)
    return max(1, rows if batch_size is None else min(int(batch_size), rows))


def row_order(rows: int, batch_size: int, key: jax.Array | None, step: int) -> np.ndarray:
    """Shuffled, unless there is no key or a single batch holds everything."""
    order = np.arange(rows, dtype=np.int32)
    if key is not None and batch_size < rows:
        host_generator(key, "order", step).shuffle(order)
    return order
