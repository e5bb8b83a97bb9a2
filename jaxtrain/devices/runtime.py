"""The devices of a run, and the other processes or runs that it is synchronised with."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.pytrees import PyTree, is_key, is_traced
from jaxtrain.devices.hosts import Hosts
from jaxtrain.devices.placement import Devices, Placement


@dataclasses.dataclass(frozen=True)
class Runtime:
    """The devices and the processes of a run.

    Attributes:
        residents: The arrays on the devices, by their data set's name, if runs share them.
        shortest_chunk: Gives the least of the lengths that a vectorised study's runs ask for.
    """

    placement: Placement = dataclasses.field(default_factory=Placement)
    hosts: Hosts = dataclasses.field(default_factory=Hosts)
    residents: dict[str, Batch] | None = None
    shortest_chunk: Callable[[int], int] | None = None

    @classmethod
    def of(cls, devices: Devices, given: PyTree, shard_params: bool = False) -> Self:
        placement = Placement.of(devices, given, shard_params)
        return cls(placement, Hosts.of(placement.mesh))

    @property
    def splits_among_hosts(self) -> bool:
        """Whether each process may lack some of the state."""
        return self.hosts.size > 1 and self.placement.split

    def agree(self, steps: int) -> int:
        """The length of the next chunk of steps: the least that anyone asks for."""
        if self.shortest_chunk:
            return self.shortest_chunk(steps)
        return min(self.hosts.exchange(steps))

    def on_host(self, rows: Batch, title: str) -> Batch:
        """Bring rows to the host if they or the run have a mesh. They will be laid out anew."""
        arrays = [leaf for leaf in jax.tree.leaves(rows) if not isinstance(leaf, np.ndarray)]
        if not arrays or is_traced(arrays):
            return rows
        if not all(array.is_fully_addressable for array in arrays):
            raise ValueError(
                f"The arrays of {title} span several processes. Pass each process's own rows, as "
                f"NumPy arrays, and jaxtrain will join them."
            )
        moves = self.placement.mesh or any(isinstance(a.sharding, NamedSharding) for a in arrays)
        return jax.tree.map(np.asanyarray, rows) if moves else rows

    def gathered(self, tree: PyTree) -> PyTree:
        """Return whole arrays in this process. If the state is split among them, all must call."""

        def whole(array: Any) -> Any:  # one at a time, so that no device holds them all
            is_whole = getattr(array, "is_fully_replicated", True)
            return array if is_whole else np.asarray(self.placement.replicated(array))

        if self.splits_among_hosts:
            self.hosts.exchange()
            tree = jax.tree.map(whole, tree)
        return self._without_others(tree)

    def local(self, tree: PyTree) -> PyTree:
        """Return results for the caller: on their own mesh, or else local to this process."""
        home = self.placement.home
        tree = self.placement.returned(tree, home)
        return tree if home else self._without_others(tree)

    def _without_others(self, tree: PyTree) -> PyTree:
        def leaf(array: Any) -> Any:
            if getattr(array, "is_fully_addressable", True) or not array.is_fully_replicated:
                return array
            if is_key(array):
                words = jax.device_put(np.asarray(jax.random.key_data(array.addressable_data(0))))
                return jax.random.wrap_key_data(words, impl=jax.random.key_impl(array))
            return jax.device_put(np.asarray(array))

        with self.placement.inactive():
            return jax.tree.map(leaf, tree)
