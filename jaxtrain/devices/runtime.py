"""Where a run takes place, and with whom it has to keep step."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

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
        return (
            self.shortest_chunk(steps) if self.shortest_chunk else min(self.hosts.exchange(steps))
        )

    def on_host(self, rows: Batch, place: str) -> Batch:
        """Rows that come on devices have to leave them, to be laid out on a mesh."""
        if is_traced(rows):
            return rows
        if not all(getattr(leaf, "is_fully_addressable", True) for leaf in jax.tree.leaves(rows)):
            raise ValueError(
                f"The arrays of {place} span several processes. Pass each process's own rows, as "
                f"NumPy arrays, and jaxtrain will join them."
            )
        return rows if self.placement.mesh is None else jax.tree.map(np.asanyarray, rows)

    def gathered(self, tree: PyTree) -> PyTree:
        """``local``, and whole. If parameters are split among processes, all must call this."""
        if self.splits_among_hosts:
            self.hosts.exchange()
            # One array at a time, so that no device holds them all.
            tree = jax.tree.map(
                lambda a: (
                    a
                    if getattr(a, "is_fully_replicated", True)
                    else np.asarray(self.placement.whole(a))
                ),
                tree,
            )
        return self._without_others(tree)

    def local(self, tree: PyTree) -> PyTree:
        """As the caller can use it: on their mesh, or if it is whole, without other processes."""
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
