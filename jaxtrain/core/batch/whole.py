"""Batches that are not rows. Outside the forward pass, such a batch travels as a single row."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxtrain.core.batch.convert import as_array_tree, as_batch, as_mapping
from jaxtrain.core.batch.frames import check_categories, check_pandas_alignment
from jaxtrain.core.batch.rows import ONE_PER_ROW, WHOLE_MARK, Batch, row_count, take
from jaxtrain.core.pytrees import register_dict


def whole(batch: Any) -> Batch:
    """Mark a batch whose arrays may differ in length, as those of padded graphs do.

    Give the result to ``fit`` as the data, or as an item of a stream. It is never shuffled or
    split, and the model and the terms see it as it was given. A term returns a scalar, or one
    value for each of some entries, such as nodes. Wrap it in ``jt.masked`` to leave out the
    padding. The history then holds its mean over all kept entries of all batches.

    Args:
        batch: A dict of arrays or of pytrees of arrays, or a tuple ``(x, y)``.

    >>> graph = {"nodes": np.ones((5, 4)), "edges": np.array([[0, 1], [1, 2]])}
    >>> data = jt.whole({"x": graph, "y": np.zeros(5, int)})
    """
    given = {key: value for key, value in as_mapping(batch).items() if value is not None}
    if WHOLE_MARK in given:
        return given
    check_pandas_alignment(given)
    check_categories(given)
    arrays = {key: as_array_tree(value, key) for key, value in given.items()}
    for key in arrays.keys() & set(ONE_PER_ROW):
        raise ValueError(
            f"{key!r} holds one number for each row, but a batch in jt.whole has no rows. Rename "
            f"it, and read it in a term. To weight a term's entries, use jt.masked(term, key)."
        )
    return jax.tree.map(lambda array: array[None], arrays) | {WHOLE_MARK: np.ones(1, bool)}


class WholeBatch(dict[str, Any]):
    """Such a batch as a user's function sees it. It counts as one row."""

    is_whole = True

    def copy(self) -> "WholeBatch":
        return WholeBatch(self)

    def __or__(self, other: Any) -> Any:
        return WholeBatch(super().__or__(other))


register_dict(WholeBatch, WholeBatch)


def holds_whole(batch: Batch) -> bool:
    """Whether the rows of ``batch`` are batches of ``jt.whole``."""
    return WHOLE_MARK in batch


def separated(batch: Batch) -> Iterable[Batch]:
    """Return each batch of ``jt.whole`` in ``batch`` by itself, and ordinary rows together."""
    singly = (take(batch, slice(n, n + 1)) for n in range(row_count(batch)))
    return singly if holds_whole(batch) else [batch]


def unpacked(batch: Batch) -> Batch:
    """Return a batch as it was given to ``jt.whole``, and any other batch as it is."""
    if WHOLE_MARK not in batch:
        return batch
    if row_count(batch) != 1:
        raise ValueError("A batch in jt.whole cannot be joined with others, as of other processes.")
    return WholeBatch({key: take(value, 0) for key, value in batch.items() if key != WHOLE_MARK})


def repacked(batch: Mapping[str, Any], original: Batch) -> Batch:
    """Return what a user's function has made of ``unpacked(original)``, in the form of that."""
    return whole(dict(batch)) if WHOLE_MARK in original else as_batch(batch)
