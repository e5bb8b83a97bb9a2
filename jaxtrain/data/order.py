"""The order in which an epoch visits the rows of arrays."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxtrain.core.arguments import check_count
from jaxtrain.core.batch.convert import as_batch
from jaxtrain.core.batch.rows import Batch, row_count, take
from jaxtrain.core.keys import as_key, host_generator


def batches(
    data: Any,
    batch_size: int | None = None,
    *,
    key: jax.Array | None = None,
    step: int = 0,
    balanced: bool = False,
) -> Iterator[Batch]:
    """Iterate over the same batches that ``jt.fit`` would make for one epoch.

    Without ``balanced``, every row appears once. The last batch may be smaller than the others.

    Args:
        data: A dict of arrays with equal numbers of rows, or a tuple ``(x, y)``.
        batch_size: The number of rows in a batch. None puts all rows in one batch.
        key: The random key that was given to ``fit``. Without it, the rows are not shuffled.
        step: The value of ``state.step`` at the start of the epoch. Together with ``key``, it
            determines the order.
        balanced: Whether to fill each batch equally from every group, as in ``jt.fit``. This needs
            a ``key``.

    >>> [len(batch["x"]) for batch in jt.batches((range(5), range(5)), 2, key=jax.random.key(0))]
    [2, 2, 1]
    """
    data = as_batch(data)
    size = clamp_batch_size(batch_size, row_count(data))
    order = row_order(data, size, None if key is None else as_key(key), int(step), balanced)
    return (take(data, order[start : start + size]) for start in range(0, len(order), size))


def clamp_batch_size(batch_size: int | None, rows: int) -> int:
    if batch_size is not None:
        check_count("batch_size", batch_size, most=2**63)
    return max(1, rows if batch_size is None else min(int(batch_size), rows))


def row_order(
    data: Batch, batch_size: int, key: jax.Array | None, step: int, balanced: bool
) -> np.ndarray:
    """Shuffled, unless there is no key or a single batch holds everything."""
    generator = None if key is None else host_generator(key, "order", step)
    if balanced:
        if generator is None:
            raise ValueError(
                "balanced=True samples rows, so it needs a key. Pass key=jax.random.key(0), or "
                "another random key."
            )
        return _groups_in_turn(data, generator)
    order = np.arange(row_count(data), dtype=np.int32)
    if generator and batch_size < len(order):
        generator.shuffle(order)
    return order


def _groups_in_turn(data: Batch, generator: np.random.Generator) -> np.ndarray:
    """Order an epoch by taking a row of each group in turn. Small groups are repeated."""
    if "group" not in data:
        raise ValueError(
            f"balanced=True needs the key 'group', but the data has {sorted(data)}. Add each row's "
            f"group under that key."
        )
    group = np.asarray(data["group"])
    sizes = np.unique(group, return_counts=True)[1]
    members = np.split(np.argsort(group, kind="stable"), np.cumsum(sizes)[:-1])
    order = np.empty(len(group), np.int32)
    for turn, number in enumerate(generator.permutation(len(sizes))):
        slots = order[turn :: len(sizes)]
        cycles = np.tile(members[number], (-(-len(slots) // int(sizes[number])), 1))
        slots[:] = generator.permuted(cycles, axis=1).ravel()[: len(slots)]
    return order
