"""A model from an Equinox module."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from jaxtrain.adapters.conventions import (
    Adapter,
    mode_flags,
    optional_flags,
    parameters,
    split_features,
)
from jaxtrain.adapters.modes import Modes, Switch, hold, modes_of
from jaxtrain.core.model import Features, Model, Rules, frozen_paths, is_frozen
from jaxtrain.core.pytrees import PyTree, copied, is_float, is_key, merged, path_name

if TYPE_CHECKING:
    import equinox


def from_equinox(
    module: equinox.Module,
    state: equinox.nn.State | None = None,
    *,
    features: bool = False,
    batched: bool = False,
    keep_modes: bool | None = None,
) -> Model:
    """Wrap an Equinox module that takes one example.

    The module is mapped over the rows with ``vmap``, and each row gets its own key if ``__call__``
    has an argument named ``key``. Its mode is set with ``equinox.nn.inference_mode``. The result's
    ``.params`` is the module, filtered to its inexact arrays. Its integer and boolean arrays are
    kept with the state, so they are saved and restored too.

    Args:
        state: The state from ``equinox.nn.make_with_state``. The module is then called as
            ``module(x, state)`` and must return ``(output, state)``, and ``unwrap`` returns both
            the module and its state.
        features: Whether the module returns ``(output, {name: array})``.
        batched: Whether the module takes a whole batch, so that no ``vmap`` is needed.
        keep_modes: Whether layers that are in evaluation mode now, such as a frozen batch norm,
            stay in it during training. By default they do. If the whole model is in evaluation
            mode and has batch statistics, you must say which you mean.

    >>> import equinox as eqx
    >>> jt.from_equinox(eqx.nn.Linear(2, 3, key=jax.random.key(0)))(jnp.ones((5, 2))).shape
    (5, 3)
    """
    import equinox as eqx

    if state is None and _layers(module, eqx.nn.StateIndex):
        raise ValueError(
            "This module has state. Build it with module, state = eqx.nn.make_with_state(Net)(...) "
            "and pass both: jt.from_equinox(module, state)."
        )
    params, rest = eqx.partition(module, eqx.is_inexact_array)
    integers, static = eqx.partition(rest, lambda leaf: eqx.is_array(leaf) and not is_key(leaf))
    own = _State(_fresh(state), copied(integers)) if jax.tree.leaves(integers) else _fresh(state)
    modes, norms = modes_of(list(_switches(module)), keep_modes), _layers(module, eqx.nn.BatchNorm)
    adapter = _Equinox(
        static=static,
        names=parameters(module.__call__)[1:],  # type: ignore[operator]
        omitted_flags=optional_flags(module.__call__) if modes.keep else [],  # type: ignore[operator]
        modes=modes,
        axis_name=_batch_axis_name([layer.axis_name for _, layer in norms]),
        has_features=features,
        batched=batched,
    )
    rules = Rules(freezes_statistics=True)
    return Model(adapter.apply, params, own, unwrap_fn=adapter.unwrap, rules=rules)


class _State(NamedTuple):
    """The model's state if the module has integer arrays. Otherwise it is Equinox's own."""

    equinox_state: PyTree
    integer_arrays: PyTree = None


@dataclasses.dataclass(eq=False, repr=False)
class _Equinox(Adapter):
    static: PyTree
    names: list[str]
    omitted_flags: list[str]  # flags that would override a frozen layer's own
    modes: Modes
    axis_name: Any
    has_features: bool
    batched: bool

    def apply(
        self, params: PyTree, state: PyTree, x: PyTree, key: jax.Array, train: bool
    ) -> tuple[PyTree, PyTree, Features]:
        import equinox as eqx

        if train and self.modes.ambiguity:
            raise ValueError(self.modes.ambiguity)
        net = self._module(params, state)
        state, integers = _parts(state)
        if not (train and self.modes.keep):
            net = eqx.nn.inference_mode(net, not train)
        if train:
            _prepare_norms(net, frozen_paths(params), _narrowest(params) < _narrowest(state))
        flags = mode_flags(set(self.names) - set(self.omitted_flags if train else ()), train)

        def one(x: PyTree, state: PyTree, key: jax.Array) -> tuple[PyTree, PyTree]:
            options = flags | ({"key": key} if "key" in self.names else {})
            return (net(x, **options), None) if state is None else net(x, state, **options)

        if self.batched:
            result, state = one(x, _fresh(state), key)
        else:
            keys = jax.random.split(key, len(jax.tree.leaves(x)[0]))
            by_row = jax.vmap(one, (0, None, 0), (0, None), self.axis_name)
            result, state = by_row(x, _fresh(state), keys)
        output, named = split_features(result, self.has_features)
        return output, state if integers is None else _State(state, integers), named

    def unwrap(self, params: PyTree, state: PyTree) -> Any:
        net, own = self._module(params, state), _parts(state).equinox_state
        return net if own is None else (net, _fresh(own))

    def _module(self, params: PyTree, state: PyTree) -> Any:
        import equinox as eqx

        return eqx.combine(merged(params, _parts(state).integer_arrays), self.static)


def _parts(state: PyTree) -> _State:
    return state if isinstance(state, _State) else _State(state)


def _layers(module: PyTree, kind: type) -> list[tuple[str, Any]]:
    nodes = jax.tree.leaves_with_path(module, is_leaf=lambda node: isinstance(node, kind))
    return [(path_name(path), layer) for path, layer in nodes if isinstance(layer, kind)]


def _prepare_norms(net: PyTree, frozen: dict[str, bool], half: bool) -> None:
    """Hold the frozen batch norms of a pass's own copy, and check that the others can train."""
    import equinox as eqx

    for path, norm in _layers(net, eqx.nn.BatchNorm):
        if is_frozen(path, frozen):
            hold(norm, eqx.nn.BatchNorm, "inference")
        elif half and norm.mode == "ema" and not norm.inference:
            raise ValueError("BatchNorm(mode='ema') cannot train in bfloat16. Use mode='batch'.")


def _fresh(state: PyTree) -> PyTree:
    """Equinox invalidates a ``State`` once it is used."""
    return jax.tree.map(lambda leaf: leaf, state)


def _switches(node: PyTree, path: jax.tree_util.KeyPath = ()) -> Iterator[Switch]:
    """The flags that ``inference_mode`` sets."""
    import equinox as eqx

    if hasattr(node, "inference"):
        has_statistics = isinstance(node, eqx.nn.BatchNorm | eqx.nn.SpectralNorm)
        yield Switch(path_name(path), node.inference is True, has_statistics)

    def is_layer(inner: PyTree) -> bool:
        return inner is not node and hasattr(inner, "inference")

    for more, inner in jax.tree.leaves_with_path(node, is_leaf=is_layer):
        if is_layer(inner):
            yield from _switches(inner, (*path, *more))


def _narrowest(tree: PyTree) -> int:
    return min((leaf.dtype.itemsize for leaf in jax.tree.leaves(tree) if is_float(leaf)), default=4)


def _batch_axis_name(names: list[Any]) -> Any:
    single = {name for name in names if not isinstance(name, tuple | list)}
    if len(single) > 1:
        raise ValueError(f"The BatchNorm layers name the axes {single}. Give them one axis_name.")
    return single.pop() if single else "batch"
