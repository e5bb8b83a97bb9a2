"""The CRC-32 of an array's values in their order, whichever devices and processes hold them.

The CRC of joined pieces is the XOR of their CRCs, each shifted by the bytes that follow it, as in
zlib's ``crc32_combine``. So each process reads only its own shards, and nothing is gathered.
"""

import functools
import math
import zlib
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxtrain.core.pytrees import PyTree, checksum, key_as_numbers
from jaxtrain.devices.hosts import Hosts


def array_checksums(arrays: Iterable[Any]) -> list[int]:
    """Return each array's CRC-32. If one is split among processes, all of them must call this."""
    arrays = list(arrays)
    own = [_of_shards(key_as_numbers(a)) if _is_split(a) else checksum(a) for a in arrays]
    spans = [_is_split(array) and not array.is_fully_addressable for array in arrays]
    if not any(spans):
        return own
    parts = Hosts(jax.process_count(), jax.process_index()).exchange(own)
    return np.where(spans, np.bitwise_xor.reduce(parts), own).tolist()


def whole_checksum(tree: PyTree) -> int:
    """Return one number for all of ``array_checksums``."""
    return checksum(np.array(array_checksums(jax.tree.leaves(tree)), np.uint32))


def _is_split(array: Any) -> bool:
    return isinstance(array, jax.Array) and array.size > 0 and not array.is_fully_replicated


def _of_shards(array: jax.Array) -> int:
    """Return this process's part of the CRC. A shard is made of contiguous runs of the array."""
    shape, total = array.shape, 0
    for shard in array.addressable_shards:
        if shard.replica_id == 0:
            values = np.ascontiguousarray(shard.data)
            last = np.flatnonzero(np.not_equal(values.shape, shape))[-1]
            ranges = [range(size)[part] for size, part in zip(shape, shard.index, strict=True)]
            ends = np.ravel_multi_index(
                np.ix_(*ranges[:last], ranges[last][-1:]), shape[: last + 1]
            )
            following = array.size - (ends.ravel() + 1) * math.prod(shape[last + 1 :])
            runs = values.reshape(ends.size, -1).view(np.uint8)
            crcs = np.fromiter(map(zlib.crc32, runs), np.uint32, len(runs))
            total ^= int(np.bitwise_xor.reduce(_shifted(crcs, following * values.itemsize)))
    return total


def _shifted(crcs: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    for power in range(int(lengths.max()).bit_length()):
        chosen = np.flatnonzero(lengths & 1 << power)
        crcs[chosen] = _looked_up(_shift_table(power), crcs[chosen])
    return crcs


@functools.cache
def _shift_table(power: int) -> np.ndarray:
    """``[4, 256]``: what a shift by ``2**power`` bytes makes of each value of a CRC's bytes."""
    if power:
        return _looked_up(_shift_table(power - 1), _shift_table(power - 1))
    crcs = [[zlib.crc32(b"\0", value << 8 * byte) for value in range(256)] for byte in range(4)]
    return np.array(crcs, np.uint32) ^ np.uint32(zlib.crc32(b"\0"))


def _looked_up(table: np.ndarray, crcs: np.ndarray) -> np.ndarray:
    return np.bitwise_xor.reduce([table[byte][crcs >> 8 * byte & 255] for byte in range(4)])
