"""Run a model that was written for a mesh, on any number of rows.

A run's own mesh has Auto axes, because under Explicit ones, which ``jax.make_mesh`` gives, ordinary
code such as ``x.T @ x`` fails on a sharded batch. But ``out_sharding=`` and ``reshard`` need
Explicit axes. So a forward pass that does not trace under Auto axes gets its own axis types back.
"""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from jaxtrain.core.jaxprs import equations
from jaxtrain.core.model import ApplyFn
from jaxtrain.core.pytrees import PyTree, path_name

_WHOLE = PartitionSpec()


@dataclasses.dataclass(frozen=True)
class MeshApply:
    """A model's ``apply``, with what it may assume of the mesh.

    Attributes:
        names: The names of the mesh's axes.
        explicit: Those that are Explicit.
        row_axes: Those that divide the rows.
        specs: The layouts in which the parameters and the state came, by their paths in that pair.
    """

    apply: ApplyFn
    names: tuple[str, ...]
    explicit: tuple[str, ...]
    row_axes: tuple[str, ...]
    specs: tuple[tuple[str, PartitionSpec], ...]

    def __call__(
        self, params: PyTree, state: PyTree, x: PyTree, key: jax.Array, train: bool
    ) -> Any:
        arguments, mesh = (params, state, x, key), jax.sharding.get_abstract_mesh()

        def apply(params: PyTree, state: PyTree, x: PyTree, key: jax.Array) -> Any:
            return self.apply(params, state, x, key, train)

        try:
            # If a constraint divides rows unevenly, JAX 0.10 gets an embedding's gradient wrong.
            return apply(*arguments) if self._divides(x, mesh) else unconstrained(apply, *arguments)
        except Exception as error:
            if not is_about_meshes(error):
                raise
        run = functools.partial(self._on_own_mesh, apply)
        return (jax.jit(run) if mesh.empty else run)(*arguments)

    def _divides(self, x: PyTree, mesh: AbstractMesh) -> bool:
        shares = math.prod(mesh.shape.get(name, 1) for name in self.row_axes)
        return all(leaf.ndim == 0 or len(leaf) % shares == 0 for leaf in jax.tree.leaves(x))

    def _on_own_mesh(self, apply: Callable[..., Any], *arguments: PyTree) -> Any:
        mesh, x = jax.sharding.get_abstract_mesh(), arguments[2]
        meshes = [mesh, *(jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arguments))]
        mesh = next((each for each in meshes if not each.empty), mesh)
        has_rows = len({leaf.shape[:1] for leaf in jax.tree.leaves(x)} - {()}) == 1
        rows = PartitionSpec(self.row_axes) if has_rows else _WHOLE
        if mesh.axis_names == self.names:
            if self._divides(x, mesh):
                return self._typed(apply, mesh, rows, arguments)
            with contextlib.suppress(ValueError):  # unless the model divides the rows itself
                return self._typed(apply, mesh, _WHOLE, arguments)
        # Each axis of rows gets length 1, and one that the model does not know takes its devices.
        sizes = {f"{n}'" if n in self.row_axes else n: size for n, size in mesh.shape.items()}
        sizes |= {name: 1 for name in self.names if name not in sizes}
        other = AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))
        run = functools.partial(self._typed, apply, other, rows)
        if mesh.size > 1:
            self._require_untied(run, arguments)
        result = run(arguments)
        with jax.sharding.use_abstract_mesh(mesh):
            return result if mesh.empty else jax.sharding.reshard(result, _WHOLE)

    def _require_untied(self, run: Callable[..., Any], arguments: Any) -> None:
        """On a mesh other than the run's, ``shard_map`` would sum over the wrong devices."""
        refusal = ValueError(
            f"The model uses jax.shard_map or names its mesh, so the devices along {self.row_axes} "
            f"need equal shares of each batch, but 'x' has shape "
            f"{jax.tree.leaves(arguments[2])[0].shape}. Give every batch, also the last, a number "
            f"of rows that divides evenly, by dropping rows or by adding rows of weight 0."
        )
        try:
            program = jax.make_jaxpr(run)(arguments)
        except Exception as error:
            if not is_about_meshes(error):
                raise
            raise refusal from error
        if any(each.primitive.name == "shard_map" for each in equations(program.jaxpr)):
            raise refusal

    def _typed(
        self, apply: Callable[..., Any], mesh: AbstractMesh, rows: PartitionSpec, arguments: Any
    ) -> Any:
        def explicit(spec: PartitionSpec) -> PartitionSpec:
            entries = map(jax.tree.leaves, spec)
            return PartitionSpec(*(tuple(n for n in e if n in self.explicit) for e in entries))

        specs = dict(self.specs)
        arrays = jax.tree.map_with_path(lambda p, _: specs.get(path_name(p), _WHOLE), arguments[:2])
        x = jax.tree.map(lambda leaf: rows if leaf.ndim else _WHOLE, arguments[2])
        layout = jax.tree.map(explicit, (*arrays, x, _WHOLE))
        with jax.sharding.use_abstract_mesh(mesh):
            typed = jax.sharding.explicit_axes(apply, axes=self.explicit, in_sharding=layout)
            return typed(*arguments)


def is_about_meshes(error: Exception) -> bool:
    """Whether JAX objects to the current mesh. It has no class for such errors."""
    signs = "AxisType[.]|axis_types=.*Explicit|jax[.]set_mesh|^shard_map|to shard_map"
    return bool(re.search(signs, str(error)))


def unconstrained(function: Callable[..., Any], *arguments: PyTree) -> Any:
    """Call ``function`` as if it had no ``with_sharding_constraint``."""
    program, like = jax.make_jaxpr(function, return_shape=True)(*arguments)
    jaxpr = _without_constraints(program.jaxpr)
    results = jax.core.eval_jaxpr(jaxpr, program.consts, *jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(like), results)


def _without_constraints(value: Any) -> Any:
    """``value`` is a program, or any other parameter of an equation."""
    if type(value) is tuple:
        return tuple(map(_without_constraints, value))
    if not hasattr(value, "eqns"):
        return value
    if getattr(value, "jaxpr", value) is not value:
        return value.replace(jaxpr=_without_constraints(value.jaxpr))
    return value.replace(
        eqns=[
            each.replace(primitive=jax.lax.copy_p, params={})
            if each.primitive.name == "sharding_constraint"
            else each.replace(params={k: _without_constraints(v) for k, v in each.params.items()})
            for each in value.eqns
        ]
    )
