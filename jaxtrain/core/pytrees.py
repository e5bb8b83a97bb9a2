"""Operations on pytrees that JAX and optax do not offer."""

import operator
import zlib
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

PyTree: TypeAlias = Any
Scalar: TypeAlias = float | jax.Array
T = TypeVar("T")


def path_name(path: jax.tree_util.KeyPath) -> str:
    """Spell a leaf's path as in ``layers/0/kernel``."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def named_leaves(tree: PyTree) -> dict[str, Any]:
    """Every leaf by its path, in order. Paths that are spelt alike are told apart by a ``'``."""
    named: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = path_name(path)
        while name in named:
            name += "'"
        named[name] = leaf
    return named


def is_none(node: Any) -> bool:
    return node is None


def merged(part: T, rest: PyTree) -> T:
    """``part`` with each None filled in from ``rest``."""
    if rest is None:
        return part
    return jax.tree.map(lambda a, b: b if a is None else a, part, rest, is_leaf=is_none)


def is_large(leaf: Any) -> bool:
    """Whether an array is worth sharing, in memory and on disk, rather than copying."""
    return leaf.size * leaf.dtype.itemsize >= 2**16


def total_bytes(tree: PyTree) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def is_float(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def is_half(leaf: Any) -> bool:
    return is_float(leaf) and leaf.dtype.itemsize < 4


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def cast_floats(tree: T, dtype: jax.typing.DTypeLike) -> T:
    return jax.tree.map(lambda a: a.astype(dtype) if is_float(a) else a, tree)


def cast_like(tree: T, like: T) -> T:
    return jax.tree.map(lambda a, b: a if a.dtype == b.dtype else a.astype(b.dtype), tree, like)


def widen(tree: T) -> T:
    """Raise half-precision leaves to float32 and leave the rest."""
    arrays = jax.tree.map(_as_array, tree)
    return jax.tree.map(lambda a: a.astype(jnp.float32) if is_half(a) else a, arrays)


def as_arrays(tree: T) -> T:
    """Make every leaf a strongly typed array: a weak type would compile twice."""
    arrays = jax.tree.map(_as_array, tree)
    return jax.tree.map(lambda a: jnp.asarray(a, a.dtype) if jax.typeof(a).weak_type else a, arrays)


def _as_array(leaf: Any) -> Any:
    """``jnp.asarray`` is slow enough to show in the start-up of a model with many arrays."""
    return leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)


def require_values(tree: PyTree) -> None:
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(tree)):
        raise TypeError(
            "The model is abstract, as eval_shape makes it, and so holds no arrays. Build it "
            "without eval_shape. For jt.load, its parameters may have any values."
        )


def copied(tree: T) -> T:
    """``jnp.array`` of every leaf, without its compilation for each shape of JAX array."""

    def leaf(a: Any) -> jax.Array:
        is_plain = isinstance(a, jax.Array) and not is_traced(a) and a.is_fully_addressable
        return jax.device_put(a, may_alias=False) if is_plain else jnp.array(a)

    require_values(tree)
    return jax.tree.map(leaf, tree)


def conform(new: T, old: T, what: str) -> T:
    """Give ``new`` the dtypes of ``old``; refuse any change that a cast would hide."""
    if jax.tree.structure(new) != jax.tree.structure(old):  # type: ignore[operator]
        raise ValueError(
            f"{what} changed structure, from {jax.tree.structure(old)} to "
            f"{jax.tree.structure(new)}. Keep the structure that it started with."
        )

    def leaf(path: jax.tree_util.KeyPath, after: Any, before: Any) -> jax.Array:
        after, before = _as_array(after), _as_array(before)
        if jax.typeof(after) == jax.typeof(before) and not jax.typeof(after).weak_type:
            return after
        if after.shape != before.shape or (is_float(after) and not is_float(before)):
            raise ValueError(
                f"{what} changed at {path_name(path)!r}, from {before.dtype}{list(before.shape)} "
                f"to {after.dtype}{list(after.shape)}. Keep the shape and type it started with."
            )
        after, layout = jnp.asarray(after, before.dtype), jax.typeof(before).sharding
        # Under Explicit axes, an array's layout is a part of its type.
        is_moved = layout.mesh.explicit_axes and jax.typeof(after).sharding != layout
        return jax.sharding.reshard(after, layout.spec) if is_moved else after

    return jax.tree.map_with_path(leaf, new, old)


def select(condition: jax.Array, new: T, old: T) -> T:
    """``where`` on every leaf that changed. Never ``cond``: see ``jaxprs.slow_in_loops``."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), new, old)


def _inexact_leaves(tree: PyTree) -> list[jax.Array]:
    return [a for a in jax.tree.leaves(tree) if jnp.issubdtype(a.dtype, jnp.inexact)]


def all_finite(tree: PyTree) -> jax.Array:
    return jnp.array([jnp.isfinite(a).all() for a in _inexact_leaves(tree)], bool).all()


def stayed_finite(new: T, old: T) -> jax.Array:
    """Whether no entry turned non-finite. A mask that always held -inf is no fault."""
    pairs = zip(_inexact_leaves(new), _inexact_leaves(old), strict=True)
    return jnp.array([(jnp.isfinite(a) | ~jnp.isfinite(b)).all() for a, b in pairs], bool).all()


def same_layout(a: PyTree, b: PyTree) -> bool:
    """Whether two trees have one structure and the same shapes."""
    ours, structure = jax.tree.flatten(a)
    theirs, other = jax.tree.flatten(b)
    return operator.eq(structure, other) and [*map(jnp.shape, ours)] == [*map(jnp.shape, theirs)]


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def key_as_numbers(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def checksum(tree: PyTree) -> int:
    """The CRC-32 of the arrays that this process holds whole."""
    total = 0
    for leaf in jax.tree.leaves(tree):
        if getattr(leaf, "is_fully_addressable", True) or leaf.is_fully_replicated:
            array = np.atleast_1d(np.asarray(key_as_numbers(leaf)))
            rows = max(1, 2**24 * len(array) // max(1, array.nbytes))  # never a copy of it all
            for start in range(0, len(array), rows):
                part = np.ascontiguousarray(array[start : start + rows])
                total = zlib.crc32(part.reshape(-1).view(np.uint8).data, total)
    return total


def shapes_of(tree: PyTree, rows: int | None = None) -> PyTree:
    """Return the shapes and the types on a device, with ``rows`` for each first axis if given."""

    def shape(leaf: Any) -> jax.ShapeDtypeStruct:
        dtype = leaf.dtype if is_key(leaf) else jax.dtypes.canonicalize_dtype(leaf.dtype)
        return jax.ShapeDtypeStruct(leaf.shape if rows is None else (rows, *leaf.shape[1:]), dtype)

    return jax.tree.map(shape, tree)


def register_dict(kind: type, rebuild: Callable[[Any], Any]) -> None:
    """Let JAX treat a subclass of dict as it does a dict. ``rebuild`` takes key and value pairs."""

    def flatten(own: Any) -> tuple[list[Any], tuple[Any, ...]]:
        keys = tuple(sorted(own))
        return [(jax.tree_util.DictKey(key), dict.get(own, key)) for key in keys], keys

    jax.tree_util.register_pytree_with_keys(
        kind, flatten, lambda keys, values: rebuild(zip(keys, values, strict=True))
    )
