"""Where a run takes place, and with whom it has to keep step."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax

from jaxtrain.core.batch import Batch
from jaxtrain.core.placement import Devices, Placement
from jaxtrain.core.trees import PyTree, is_key
from jaxtrain.data.hosts import Hosts


@dataclasses.dataclass(frozen=True)
class Site:
    """
    Attributes:
        residents: The arrays on the devices, by their data set's name, if runs share them.
        least: Gives the least of the numbers that the runs of one vectorised study pass it.
    """

    placement: Placement = dataclasses.field(default_factory=Placement)
    hosts: Hosts = dataclasses.field(default_factory=Hosts)
    residents: dict[str, Batch] | None = None
    least: Callable[[int], int] | None = None

    @classmethod
    def of(cls, devices: Devices, params: PyTree, shard_params: bool = False) -> Self:
        placement = Placement.of(devices, params, shard_params)
        return cls(placement, Hosts.of(placement.mesh))

    def agree(self, steps: int) -> int:
        """The length of the next run of steps: the least that anyone asks for."""
        return self.least(steps) if self.least else min(self.hosts.exchange(steps))

    def local(self, tree: PyTree) -> PyTree:
        """With each array that is whole here as this process's own, to use without the others."""

        def leaf(array: jax.Array) -> jax.Array:
            if not (isinstance(array, jax.Array) and array.is_fully_replicated):
                return array
            if is_key(array):
                words = jax.random.key_data(array.addressable_data(0))
                return jax.random.wrap_key_data(leaf(words), impl=jax.random.key_impl(array))
            return jax.device_put(jax.device_get(array))

        with jax.set_mesh(None):
            return tree if self.hosts.size == 1 else jax.tree.map(leaf, tree)
