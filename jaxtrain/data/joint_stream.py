"""A stream of which each process reads its own share. Their batches join, side by side."""

import collections
import contextlib
import dataclasses
from collections.abc import Generator
from typing import Any

import jax
import numpy as np

from jaxtrain.core.pytrees import checksum
from jaxtrain.data.block import Block
from jaxtrain.data.feed import Batches, Fingerprint
from jaxtrain.data.packing import Packs
from jaxtrain.data.position import Bookmark, Position
from jaxtrain.data.prefetch import prefetch
from jaxtrain.data.stream import Item, StreamFeed
from jaxtrain.data.stream_head import PassSum
from jaxtrain.devices.hosts import stacked


class JointStreamFeed(StreamFeed):
    _whole_pass = PassSum()

    def fingerprint(self) -> Fingerprint:
        return {"processes": self.runtime.hosts.exchange(self._own_fingerprint())}

    def pass_sum(self) -> PassSum | None:
        """Only whole passes are summed over the processes, and only if they can be read again."""
        return self._whole_pass if self._whole_pass.has_ended and not self._is_single_use else None

    def changes_since(self, stored: Fingerprint) -> list[str] | None:
        hosts, shares = self.runtime.hosts, stored.get("processes", ())
        if len(shares) != hosts.size:
            return None
        verdicts = hosts.exchange(super().changes_since(shares[hosts.rank]))
        changed = sorted({key for verdict in verdicts for key in verdict or ()})
        return changed or (None if None in verdicts else [])

    def _summed_like(self, then: PassSum) -> PassSum:
        return self._of_all(super()._summed_like(then))

    def _of_all(self, own: PassSum) -> PassSum:
        ended, batches, _, totals = zip(*self.runtime.hosts.exchange(own), strict=True)
        return PassSum(all(ended), max(batches), own.epoch, sum(totals) % 2**64)

    def _all_shares(self, packs: Packs) -> list[Batches]:
        """Return the rows of all processes. The first batches of a pass are pooled already."""
        return super()._all_shares(_pooled(packs) if packs.first.numbers[0] else packs)

    def _items(self, at: Position) -> Generator[Item, None, None]:
        """Read in a thread, but exchange messages in this one, so that they keep their order."""
        hosts, is_first = self.runtime.hosts, True
        own = dataclasses.replace(at, bookmark=at.bookmark and at.bookmark["processes"][hosts.rank])
        groups = prefetch(lambda closed: self._packs(own, closed), self._all_have_read)
        with contextlib.closing(groups):
            for packs, mark in groups:
                self._require_alike(packs)
                if packs.last and not self._whole_pass.has_ended:
                    self._whole_pass = self._of_all(self._widest)
                block = self._joined(packs, {"processes": hosts.exchange(mark)})
                if is_first and len(set(hosts.exchange(checksum(packs.first.rows)))) == 1:
                    raise ValueError(
                        f"Every process reads the same batches from {self.title}, so each row "
                        f"would count {hosts.size} times. Give each process its own share of the "
                        f"data, chosen by jax.process_index()."
                    )
                # Whatever is measured before training is measured on the same rows everywhere.
                yield _pooled(packs) if is_first else packs, block
                is_first = False

    def _require_alike(self, packs: Packs) -> None:
        packed, batches = packs.first, f"{packs.end} batches" + " or more" * (not packs.last)
        layout = [[*a.shape[1:], a.dtype.name] for a in packed.buffers]
        self.runtime.hosts.require_same(
            {
                f"the length of {self.title}, or in where its batches change shape": batches,
                f"the batch size of {self.title}": packed.batch_size,
                f"the columns of {self.title}": self.columns,
                f"the arrays of {self.title}": [str(packed.layout[0]), layout],
            },
            "Give every process as many batches as the others, with the same shapes. Pad a short "
            "share with rows of weight 0, or pass arrays, whose lengths may differ between "
            "processes.",
        )

    def _joined(self, packs: Packs, bookmark: Bookmark) -> Block:
        packed = packs.first
        placement, size = self.runtime.placement, self.runtime.hosts.size
        assert placement.mesh is not None
        sharding = jax.NamedSharding(
            placement.mesh, jax.sharding.PartitionSpec(None, placement.axes)
        )
        if size * packed.batch_size % placement.shares or not _is_apart(sharding, placement.shares):
            return _pooled(packs).to_device(placement, bookmark)

        def join(own: np.ndarray) -> jax.Array:
            shape = (len(own), size * packed.batch_size, *own.shape[2:])
            return jax.make_array_from_process_local_data(sharding, own, shape)

        rows, index = jax.tree.map(join, packed.batches), placement.replicated(packed.index)
        return Block(rows, index, 0, packed.count, packs.last, bookmark)


def _is_apart(sharding: jax.NamedSharding, shares: int) -> bool:
    """Whether the processes hold equally many shares of a batch, and no two hold the same."""
    parts: Any = sharding.devices_indices_map((1, shares)).items()
    held = {(device.process_index, index[1].start) for device, index in parts}
    counts = collections.Counter(process for process, _ in held)
    return len(held) == shares and len(set(counts.values())) == 1


def _pooled(packs: Packs) -> Packs:
    """The joint batches, whole in every process."""
    packed, buffers = packs.first, []
    for own in jax.tree.leaves(packed.batches):
        parts = stacked(own[: packed.count]).swapaxes(0, 1)  # [batches, processes, rows, ...]
        batch_size = parts.shape[1] * packed.batch_size
        buffers.append(np.zeros((len(own) * batch_size, *own.shape[2:]), own.dtype))
        buffers[-1][: packed.count * batch_size] = parts.reshape(-1, *own.shape[2:])
    packed = dataclasses.replace(packed, batch_size=batch_size, buffers=buffers)
    return dataclasses.replace(packs, by_layout={packed.layout: packed})
