"""Which device holds which part of an array. The compiler derives all communication from this."""

import contextlib
import dataclasses
import math
from collections.abc import Hashable, Iterable, Iterator, MutableMapping, Sequence
from typing import Any, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxtrain.core.model import Model, all_params
from jaxtrain.core.pytrees import PyTree, is_key, is_large, named_leaves, path_name
from jaxtrain.devices.mesh_apply import MeshApply, is_about_meshes

Devices: TypeAlias = Any  # a device, a sequence of them, a mesh, a batch's sharding, or None
Layouts: TypeAlias = tuple[tuple[str, tuple[int, ...], PartitionSpec], ...]  # path, shape, layout
T = TypeVar("T")

_REPLICATED = PartitionSpec()
_ROW_AXES = ("replica", "data", "batch", "dp", "fsdp")


@dataclasses.dataclass(frozen=True)
class Placement:
    """Each method moves arrays, or in traced code tells the compiler where they are.

    Attributes:
        mesh: The run's mesh, whose axes are all Auto, or None for the default device.
        axes: Those of its axes that divide the rows of a batch.
        explicit: Those that were Explicit as the caller gave them.
        shard_params: Whether parameters that come whole are divided along ``axes``.
        split: Whether any array of the state may be divided.
        ambient: The caller's form of the mesh, if they have made it JAX's current one.
        home: The caller's form of the mesh, if results belong on it.
    """

    mesh: Mesh | None = None
    axes: tuple[str, ...] = ()
    explicit: tuple[str, ...] = ()
    shard_params: bool = False
    split: bool = False
    ambient: Mesh | None = None
    home: Mesh | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def of(cls, devices: Devices, given: PyTree, shard_params: bool = False) -> Self:
        """The default mesh is that of the ``given`` models and arrays, or JAX's current one."""
        leaves = [leaf for leaf in jax.tree.leaves(given) if _sharding(leaf)]
        leaves.sort(key=lambda leaf: leaf.is_fully_replicated)
        try:
            current = jax.sharding.get_mesh()
        except ValueError:  # the caller is tracing, and so places the arrays
            return cls()
        own: Any = leaves[0].sharding.mesh if leaves else None if current.empty else current
        theirs = _as_mesh(devices, own)
        if theirs is None:
            if shard_params:
                raise ValueError("shard_params=True needs devices, as in devices=jax.devices().")
            return cls()
        names = theirs.axis_names
        mesh = Mesh(theirs.devices, names, (AxisType.Auto,) * len(names))
        ambient, home = (each if _is_form_of(mesh, each) else None for each in (current, own))
        models = filter(_is_model, jax.tree.leaves(given, is_leaf=_is_model))
        split = shard_params or any(model.rules.optimizer_specs for model in models)
        split |= any(_own_spec(leaf, mesh) != _REPLICATED for leaf in leaves)
        axes = _row_axes(devices, names)
        return cls(mesh, axes, theirs.explicit_axes, shard_params, split, ambient, ambient or home)

    @property
    def platform(self) -> str:
        return self.mesh.devices.flat[0].platform if self.mesh else jax.default_backend()

    @property
    def shares(self) -> int:
        """Into how many parts the rows of a batch are divided."""
        return _size(self.mesh, self.axes)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Make the mesh JAX's current one, so that a model's own annotations find it."""
        try:
            with contextlib.nullcontext() if self.mesh is None else jax.set_mesh(self.mesh):
                yield
        except Exception as error:
            if self.explicit and is_about_meshes(error):
                error.add_note(
                    "Only a model's forward pass can have Explicit axes here. Terms, metrics, "
                    "optimizers and other functions run under Auto axes, so leave out their "
                    "out_sharding=, and let them close over NumPy arrays, not arrays on the mesh. "
                    "Keep a model's own arrays in its parameters or its state."
                )
            raise

    def inactive(self, mesh: Mesh | None = None) -> contextlib.AbstractContextManager[Any]:
        """Leave the run's mesh for a user's code, whose arrays are on ``mesh`` or on any device."""
        return contextlib.nullcontext() if self.mesh is None else jax.set_mesh(mesh)

    def replicated(self, tree: PyTree) -> PyTree:
        """A full copy on every device."""
        return jax.tree.map(lambda leaf: self.put(leaf, _REPLICATED), tree)

    def arguments(self, tree: T) -> T:
        """Replicate a program's arguments on the mesh. Without one, ``jit`` moves them itself."""
        return tree if self.mesh is None else self.replicated(tree)

    def readable(self, tree: T) -> T:
        """Replicate results that the host will read, if other processes hold some of the shards."""
        return self.replicated(tree) if self.mesh and self.mesh.is_multi_process else tree

    def rows(self, tree: PyTree, axis: int = 0) -> PyTree:
        """Divided along ``axis``, over as many of ``axes`` as divide it evenly."""
        return jax.tree.map(lambda a: self.put(a, self._along(axis, a.shape, self.axes)), tree)

    def state(
        self, tree: T, like: T | None = None, copies: MutableMapping[Hashable, Any] | None = None
    ) -> T:
        """Models, a train state or fixed arrays. An array that is divided keeps its layout.

        Args:
            tree: What to put on the mesh.
            like: The same on the mesh, whose layouts the other arrays get.
            copies: The arrays that have been moved, so that models which share one still do.
        """
        mesh = self.mesh
        moved = {} if copies is None else copies
        if mesh is None:
            return tree

        def leaf(array: Any, spec: PartitionSpec) -> jax.Array:
            spec = spec if (own := _own_spec(array, mesh)) == _REPLICATED else own
            if not isinstance(array, jax.Array):
                return self.put(array, spec)
            if (copy := moved.get((id(array), spec))) is None:
                copy = moved[id(array), spec] = self.put(array, spec)
            return copy

        def node(each: Any) -> Any:
            if not _is_model(each):
                is_worth = isinstance(each, jax.Array) and is_large(each)
                return leaf(each, self._sharded(each) if is_worth else _REPLICATED)
            params, frozen = jax.tree.map(
                lambda array: leaf(array, self._sharded(array)), (each.params, each.frozen)
            )
            rest = each.replace(apply=self.with_mesh_apply(each).apply, params=None, frozen=None)
            rest = jax.tree.map(lambda array: leaf(array, _REPLICATED), rest)
            return rest.replace(params=params, frozen=frozen)

        if like is None:
            return jax.tree.map(node, tree, is_leaf=_is_model)
        specs = self.specs(jax.tree.leaves(like))
        return jax.tree.unflatten(jax.tree.structure(like), map(leaf, jax.tree.leaves(tree), specs))

    def with_mesh_apply(self, model: Model) -> Model:
        """Let the model see the mesh that it was written for."""
        mesh = self.mesh
        if not (mesh and (mesh.size > 1 or self.explicit)) or isinstance(model.apply, MeshApply):
            return model
        leaves = named_leaves((all_params(model), model.state))
        specs = tuple(zip(leaves, self.specs(leaves.values()), strict=True))
        apply = MeshApply(model.apply, mesh.axis_names, self.explicit, self.axes, specs)
        return model.replace(apply=apply)

    def returned(self, tree: T, mesh: Mesh | None) -> T:
        """Move results to the caller's ``mesh``, if any, and undo ``with_mesh_apply``."""

        def leaf(array: Any) -> Any:
            if mesh is None or not _sharding(array) or array.is_deleted():
                return array
            return _moved(array, NamedSharding(mesh, array.sharding.spec))

        def untyped(node: Any) -> Any:
            is_typed = _is_model(node) and isinstance(node.apply, MeshApply)
            return node.replace(apply=node.apply.apply) if is_typed else node

        if mesh or not self.explicit:  # else the arrays stay under Auto axes
            tree = jax.tree.map(untyped, tree, is_leaf=_is_model)
        return jax.tree.map(leaf, tree)

    def for_callback(self, tree: T) -> T:
        """Move arrays to the mesh that was current when ``fit`` was called, for a callback."""
        return self.returned(tree, self.ambient) if self.ambient and self.explicit else tree

    def specs(self, arrays: Iterable[Any]) -> tuple[PartitionSpec, ...]:
        """Return the layouts that these arrays have, for traced code, which cannot see them."""
        return tuple(_own_spec(array, self.mesh) for array in arrays)

    def layouts(self, model: Model) -> Layouts:
        """Return the path, shape and layout of a model's arrays, for ``shard_like_params``."""
        leaves = named_leaves(model.state) | named_leaves(all_params(model)) if self.mesh else {}
        return tuple((p, jnp.shape(a), _own_spec(a, self.mesh)) for p, a in leaves.items())

    def shard_like_params(
        self, tree: T, layouts: Layouts, chosen: Iterable[tuple[str, Any]] = ()
    ) -> T:
        """Shard each subtree that mirrors the parameters, such as Adam's moments, as they are.

        ``chosen`` gives other layouts for some paths. What follows no parameter is whole.
        """
        if (mesh := self.mesh) is None:
            return tree
        known, other = {path: (shape, spec) for path, shape, spec in layouts}, dict(chosen)

        def follows(node: Any) -> bool:
            return named_leaves(node).keys() <= known.keys()

        def leaf(path: jax.tree_util.KeyPath, array: Any) -> jax.Array:
            shape, spec = known.get(name := path_name(path), ((), _REPLICATED))
            spec = other[name] if name in other and _fits(other[name], shape, mesh) else spec
            stacked = array.ndim - len(shape)  # as in the memory of L-BFGS
            is_alike = spec != _REPLICATED and array.shape[stacked:] == shape
            spec = PartitionSpec(*[None] * stacked, *spec) if is_alike else _REPLICATED
            return self.put(array, spec)

        return jax.tree.map(lambda node: jax.tree.map_with_path(leaf, node), tree, is_leaf=follows)

    def put(self, array: Any, spec: PartitionSpec) -> jax.Array:
        """One array, in this layout."""
        traced = isinstance(array, jax.core.Tracer)
        if self.mesh is None:
            return array if traced else jax.device_put(array)
        sharding = NamedSharding(self.mesh, spec)
        return (
            jax.lax.with_sharding_constraint(array, sharding) if traced else _moved(array, sharding)
        )

    def _sharded(self, array: Any) -> PartitionSpec:
        """Return the layout under ``shard_params``: along the longest axis that divides best."""
        shape = jnp.shape(array)
        if self.mesh is None or not self.shard_params or len(shape) < 2:
            return _REPLICATED
        axes = tuple(name for name in self.axes if name != "replica") or self.axes
        longest = sorted(range(len(shape)), key=lambda dimension: -shape[dimension])
        specs = [self._along(dimension, shape, axes) for dimension in longest]
        return max(specs, key=lambda spec: _size(self.mesh, tuple(spec)))

    def _along(self, dimension: int, shape: tuple[int, ...], axes: Sequence[str]) -> PartitionSpec:
        used: list[str] = []
        for name in axes:
            used += [name] * (shape[dimension] % _size(self.mesh, [*used, name]) == 0)
        return PartitionSpec(*[None] * dimension, tuple(used)) if used else _REPLICATED


def _moved(array: Any, sharding: NamedSharding) -> jax.Array:
    if _sharding(array) == sharding:
        return array
    if is_key(array) and not sharding.is_fully_addressable:
        with jax.set_mesh(None):
            words = _moved(jax.random.key_data(array), sharding)
            return jax.random.wrap_key_data(words, impl=jax.random.key_impl(array))
    is_here = getattr(array, "is_fully_addressable", True)
    if not is_here and array.sharding.is_equivalent_to(sharding, array.ndim):
        shards = [shard.data for shard in array.addressable_shards]  # device_put would copy them
        return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)
    if sharding.is_fully_addressable or not is_here:
        return jax.device_put(array, sharding)
    # Across processes, device_put would send the array around to see that all have the same.
    array = np.asarray(array)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def _is_model(node: Any) -> bool:
    return isinstance(node, Model)


def _sharding(array: Any) -> Any:
    """Return that of an array on a mesh, or None."""
    sharding = None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def _own_spec(array: Any, mesh: Mesh | None) -> PartitionSpec:
    """Return an array's layout if it is divided, and can be so on this mesh."""
    spec = own.spec if (own := _sharding(array)) else _REPLICATED
    return spec if mesh and any(spec) and _fits(spec, array.shape, mesh) else _REPLICATED


def _fits(spec: PartitionSpec, shape: tuple[int, ...], mesh: Mesh) -> bool:
    return set(jax.tree.leaves(tuple(spec))) <= set(mesh.shape) and all(
        size % _size(mesh, entry) == 0 for entry, size in zip(spec, shape, strict=False)
    )


def _size(mesh: Any, names: PyTree) -> int:
    return math.prod(mesh.shape[name] for name in jax.tree.leaves(names))


def _is_form_of(mesh: Mesh, other: Mesh | None) -> bool:
    """Whether the two differ at most in their axis types."""
    if other is None or other.axis_names != mesh.axis_names:
        return False
    return other.devices.tolist() == mesh.devices.tolist()


def _row_axes(devices: Devices, names: tuple[str, ...]) -> tuple[str, ...]:
    if not isinstance(devices, NamedSharding):
        return tuple(name for name in names if name in _ROW_AXES) or names[:1]
    if any(devices.spec[1:]):
        raise ValueError(
            f"devices= divides only the rows of a batch, but got {devices.spec}. Name the axes for "
            f"the rows in its first entry, as in P(('replica', 'data')), and divide other "
            f"dimensions within the model."
        )
    return tuple(jax.tree.leaves(tuple(devices.spec)))


def _as_mesh(devices: Devices, own: Mesh | None) -> Any:
    if devices is None or isinstance(devices, Mesh | NamedSharding):
        return getattr(devices, "mesh", devices) or own
    devices = as_devices(devices)
    is_own = own is not None and set(own.devices.flat) == set(devices)
    return own if is_own else Mesh(np.array(devices), ("data",), (AxisType.Auto,))


def as_devices(devices: Devices) -> list[Any]:
    listed = list(np.ravel(devices)) if isinstance(devices, Sequence | np.ndarray) else [devices]
    if not (listed and all(isinstance(device, jax.Device) for device in listed)):
        raise TypeError(
            f"devices must be a list such as jax.devices()[:2], or a mesh; got {devices!r}."
        )
    if len(set(listed)) < len(listed):
        raise ValueError(f"devices names one device twice: {listed}. List each once.")
    return listed
