"""Group labels on the host. Any whole numbers serve as they are; other labels become codes."""

import hashlib
import numbers
from typing import Any

import jax
import numpy as np

from jaxtrain.core.batch.checks import DataError, require_rows

_INT32 = np.iinfo(np.int32)


def encode(labels: Any) -> Any:
    """Give text, and integers too large for the device, a code that depends on the label alone.

    So training, validation, every batch of a stream and a resumed run agree without a table.
    """
    first = labels[0] if isinstance(labels, list) and labels else labels
    if isinstance(first, jax.Array):
        return labels
    array = np.asarray(labels)
    kind = array.dtype.kind
    if array.size == 0 or array.ndim == 0 or kind not in "OSUTiu":
        return array
    if kind in "iu" and _INT32.min <= array.min() <= array.max() <= _INT32.max:
        return array
    flat = array.ravel().tolist()
    codes: dict[Any, int] = {}
    for index, label in enumerate(flat):
        if not isinstance(label, str | bytes | numbers.Integral):
            problem = (
                "is not a valid group label. Use text or whole numbers, and fill in missing ones."
            )
            raise DataError("group", index * len(array) // len(flat), label, problem)
        if label not in codes:
            codes[label] = _code(label)
    if len(set(codes.values())) < len(codes):
        raise ValueError(
            "Two labels in 'group' were hashed to the same integer code. Number the groups "
            "yourself with numpy.unique(group, return_inverse=True)."
        )
    return np.array([codes[label] for label in flat], np.int32).reshape(array.shape)


def check_groups(most: int, name: str, group: np.ndarray) -> None:
    """Require at most ``most`` distinct labels, each exact on the device."""
    if group.dtype.kind == "f":
        problem = "is not a small whole number. Label groups with integers or text."
        require_rows((group == np.round(group)) & (np.abs(group) <= 2**24), "group", group, problem)
    labels, first_rows = np.unique(group, return_index=True)
    if len(labels) > most:
        row = int(np.sort(first_rows)[most])
        problem = (
            f"is one group too many: there are {len(labels)}, but {name!r} has groups={most}. Pass "
            f"groups={len(labels)}, or correct the label (a text label is shown here as its "
            f"integer code)."
        )
        raise DataError("group", row, group[row], problem)


def _code(label: Any) -> int:
    if isinstance(label, numbers.Integral) and _INT32.min <= int(label) <= _INT32.max:
        return int(label)
    text = label if isinstance(label, bytes) else str(label).encode()
    return int.from_bytes(hashlib.blake2s(text, digest_size=4).digest(), "little", signed=True)
