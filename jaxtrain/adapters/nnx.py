"""A model from a Flax NNX module."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax

from jaxtrain.adapters.conventions import (
    Adapter,
    mode_flags,
    optional_flags,
    parameters,
    sown_features,
)
from jaxtrain.adapters.modes import Modes, Switch, hold, modes_of
from jaxtrain.core.jaxprs import is_computed
from jaxtrain.core.keys import derive
from jaxtrain.core.model import Features, Model, Rules, frozen_paths, is_frozen
from jaxtrain.core.pytrees import PyTree, named_leaves

if TYPE_CHECKING:
    from flax import nnx

_FLAGS = ("deterministic", "use_running_average")  # what train() and eval() set


def from_nnx(
    module: nnx.Module,
    *,
    call: Callable[[Any, PyTree, bool], PyTree] | None = None,
    layer_outputs: bool = False,
    keep_modes: bool | None = None,
) -> Model:
    """Wrap a Flax NNX module.

    The result's ``.params`` is a plain dict of the module's ``nnx.Param`` values. Your module is
    never changed: each forward pass uses a copy, whose mode is set with ``train()`` or ``eval()``,
    and whose random streams are seeded from the step's key. Values sown as ``nnx.Intermediate``
    become features. A parameter's ``optimizer_sharding`` is the layout of its optimizer state. The
    variables of the copy, and of ``unwrap()``, are plain ones, without ``hijax`` or ``ref``.

    Args:
        call: A function ``call(module, x, train)`` that returns the output, for a module that must
            be called in another way. The default calls ``module(x)``, adding ``rngs`` and a flag
            for the mode if ``__call__`` has such arguments.
        layer_outputs: Whether each submodule's output also becomes a feature, named by the
            submodule's path.
        keep_modes: Whether layers that are in evaluation mode now, such as a frozen batch norm,
            stay in it during training. By default they do. If the whole model is in evaluation
            mode and has batch statistics, you must say which you mean.

    >>> from flax import nnx
    >>> sorted(jt.from_nnx(nnx.Linear(2, 3, rngs=nnx.Rngs(0))).params)
    ['bias', 'kernel']
    """
    from flax import nnx

    if not isinstance(module, nnx.Module):
        raise TypeError(f"from_nnx needs an nnx.Module, got {type(module).__name__}.")
    plain = nnx.with_vars(module, hijax=False, ref=False, allow_duplicates=True)
    graph, *parts = nnx.split(nnx.clone(plain), nnx.Param, nnx.RngState, ...)
    params, streams, rest = parts
    switches = [
        Switch(_name(path), getattr(layer, flag) is True, flag == "use_running_average")
        for path, layer, flag in _flags(module)
    ]
    modes = modes_of(switches, keep_modes)
    names = [] if call else parameters(module.__call__)[1:]
    omitted_flags = optional_flags(module.__call__) if names and modes.keep else []
    adapter = _Nnx(graph, streams, call, layer_outputs, names, omitted_flags, modes)
    rules = Rules(
        freezes_statistics=True, optimizer_specs=_optimizer_specs(params), ties=_ties(plain)
    )
    return Model(
        adapter.apply, _values(params), _values(rest), unwrap_fn=adapter.rebuild, rules=rules
    )


@dataclasses.dataclass(eq=False, repr=False)
class _Nnx(Adapter):
    graph: Any
    streams: Any
    call: Callable[[Any, PyTree, bool], PyTree] | None
    layer_outputs: bool
    names: list[str]
    omitted_flags: list[str]  # flags that would override a frozen layer's own
    modes: Modes
    checked_writes: bool = False

    def rebuild(self, params: PyTree, state: PyTree) -> Any:
        from flax import nnx

        return nnx.merge(self.graph, params, self.streams, state, copy=True)

    def apply(
        self, params: PyTree, state: PyTree, x: PyTree, key: jax.Array, train: bool
    ) -> tuple[PyTree, PyTree, Features]:
        from flax import nnx

        if train and self.modes.ambiguity:
            raise ValueError(self.modes.ambiguity)
        with nnx.var_defaults(hijax=False, ref=False):
            result, replaced = self._run(params, state, x, key, train)
            if train and replaced and not self.checked_writes:
                self._check_writes(params, state, x, key)
        return result

    def _run(
        self, params: PyTree, state: PyTree, x: PyTree, key: jax.Array, train: bool
    ) -> tuple[tuple[PyTree, PyTree, Features], dict[str, Any]]:
        """The pass's results, and the parameters that it left holding another array."""
        from flax import nnx

        copy = self.rebuild(params, state)
        _switch(copy, train, keep=train and self.modes.keep)
        if train:
            _hold_norms(copy, frozen_paths(params))
        _reseed(copy, key)
        options = mode_flags(set(self.names) - set(self.omitted_flags if train else ()), train)
        if "rngs" in self.names:
            options["rngs"] = nnx.Rngs(derive(key, "rngs"))
        before = _own_params(copy)
        output, sown = nnx.capture(
            lambda net: self.call(net, x, train) if self.call else net(x, **options),
            nnx.Intermediate,
            method_outputs=nnx.Intermediate if self.layer_outputs else None,
        )(copy)
        replaced = {k: new for k, new in _own_params(copy).items() if new is not before.get(k)}
        state = _values(nnx.state(copy, nnx.Param, nnx.RngState, ...)[2])
        return (output, state, sown_features(nnx.to_pure_dict(sown))), replaced

    def _check_writes(self, params: PyTree, state: PyTree, x: PyTree, key: jax.Array) -> None:
        """``nnx.jit`` and ``nnx.remat`` replace the arrays too, but with the same values."""
        program, replaced = jax.make_jaxpr(
            lambda params: self._run(params, state, x, key, True)[1], return_shape=True
        )(params)
        for name, variable in zip(named_leaves(replaced), program.jaxpr.outvars, strict=True):
            if is_computed(program.jaxpr, variable):
                raise ValueError(
                    f"The forward pass assigns to the parameter {name!r}, but only the optimizer "
                    f"can change parameters here, so the new value would be lost. Keep it in an "
                    f"nnx.Variable if it is state, or project it in the optimizer."
                )
        self.checked_writes = True


def _name(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, path))


def _values(state: Any) -> PyTree:
    """As stored, which is what ``nnx.Optimizer`` trains if a variable overrides ``get_value``."""
    from flax import nnx

    return nnx.to_pure_dict(
        state, lambda leaf: leaf.get_raw_value() if isinstance(leaf, nnx.Variable) else leaf
    )


def _ties(module: Any) -> tuple[tuple[str, str], ...]:
    """``nnx.split`` keeps a tied parameter under only the first of its paths."""
    from flax import nnx

    groups = nnx.find_duplicates(module, only=nnx.Param)
    return tuple((_name(first), _name(other)) for first, *others in groups for other in others)


def _optimizer_specs(params: Any) -> tuple[tuple[str, jax.sharding.PartitionSpec], ...]:
    """The layouts that ``nnx.Optimizer`` would give, after any rules for logical axes."""
    from flax import nnx

    return tuple(
        (_name(path), nnx.get_partition_spec(param.replace(out_sharding=own)).get_raw_value())
        for path, param in nnx.to_flat_state(params)
        if (own := param.get_metadata().get("optimizer_sharding")) is not None
    )


def _own_params(module: nnx.Module) -> dict[str, Any]:
    """The arrays by path, less those that NNX's own wrappers normalise anew in every pass."""
    from flax import nnx

    wrappers = nnx.WeightNorm | nnx.SpectralNorm
    wrapped = [path for path, layer in nnx.iter_modules(module) if isinstance(layer, wrappers)]
    return {
        _name(path): param.get_raw_value()
        for path, param in nnx.to_flat_state(nnx.state(module, nnx.Param))
        if not any(path[: len(start)] == start for start in wrapped)
    }


def _flags(module: nnx.Module) -> list[tuple[tuple[Any, ...], nnx.Module, str]]:
    from flax import nnx

    layers = nnx.iter_modules(module)
    return [
        (path, layer, flag) for path, layer in layers for flag in _FLAGS if hasattr(layer, flag)
    ]


def _switch(module: nnx.Module, train: bool, keep: bool) -> None:
    """In both of NNX's ways: a layer of the user's may know only the one that ``view`` takes."""
    from flax import nnx

    kept = [(layer, flag) for _, layer, flag in _flags(module) if keep and getattr(layer, flag)]
    for _, layer in nnx.iter_modules(module):
        if hasattr(layer, "set_view") and (flags := mode_flags(parameters(layer.set_view), train)):
            layer.set_view(**flags)
    module.train() if train else module.eval()
    for layer, flag in kept:
        setattr(layer, flag, True)


def _hold_norms(module: nnx.Module, frozen: dict[str, bool]) -> None:
    from flax import nnx

    for path, layer, flag in _flags(module) if frozen else ():
        if flag == "use_running_average" and is_frozen(_name(path), frozen):
            if isinstance(layer, nnx.BatchNorm):
                hold(layer, nnx.BatchNorm, flag)
            else:
                setattr(layer, flag, True)


def _reseed(module: nnx.Module, key: jax.Array) -> None:
    """Give each stream a key by its path, so that adding a layer moves no other layer's draws."""
    from flax import nnx

    def stream_key(path: tuple[Any, ...], _: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        own = derive(key, _name(path))
        return jax.random.split(own, shape) if shape else own

    tags = {stream.tag for _, stream in nnx.to_flat_state(nnx.state(module, nnx.RngKey))}
    nnx.reseed(module, graph=True, policy=stream_key, **dict.fromkeys(tags, key))
