"""A model from a Flax Linen module."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax

from jaxtrain.adapters.conventions import (
    Adapter,
    mode_flags,
    parameters,
    refuse_float8,
    sown_features,
)
from jaxtrain.adapters.linen_streams import Streams
from jaxtrain.adapters.modes import Modes, Switch, modes_of
from jaxtrain.core.model import Features, Model, Rules, frozen_paths, is_frozen
from jaxtrain.core.pytrees import PyTree, copied

if TYPE_CHECKING:
    from flax import linen

_FROZEN = "use_running_average"


def from_linen(
    module: linen.Module,
    variables: Mapping[str, PyTree],
    *,
    call: Callable[[Any, PyTree, bool], PyTree] | None = None,
    layer_outputs: bool = False,
    keep_modes: bool | None = None,
) -> Model:
    """Wrap a Flax Linen module and its variables.

    The result's ``.params`` is ``variables["params"]``, and ``unwrap`` returns the variables. The
    training or evaluation mode is given to any argument of ``__call__``, or field of the module,
    that is named ``train``, ``training``, ``is_training``, ``is_train``, ``deterministic``,
    ``use_running_average`` or ``inference``, and to an argument ``enable_dropout``. Values sown
    into ``"intermediates"`` become features. Values sown into other collections do too, under their
    collection's name.

    Args:
        call: A function ``call(bound_module, x, train)`` that returns the output, for a module that
            must be called in another way.
        layer_outputs: Whether each submodule's output also becomes a feature, named by the
            submodule's path.
        keep_modes: Whether a field ``use_running_average=True`` of this module stays true during
            training. By default it does. If the module's other fields are set for evaluation too,
            you must say which you mean.

    >>> from flax import linen
    >>> dense = linen.Dense(3)
    >>> list(jt.from_linen(dense, dense.init(jax.random.key(0), jnp.ones((1, 2)))).unwrap())
    ['params']
    """
    from flax.core import unfreeze

    if not isinstance(variables, Mapping) or "params" not in variables:
        raise ValueError("from_linen needs all that module.init returned, with its 'params' key.")
    # As a field, enable_dropout is a setting of the model, and no mode.
    fields = [each.name for each in dataclasses.fields(module) if each.name != "enable_dropout"]
    names = [] if call else parameters(module.__call__)[1:]
    modes = modes_of(_switches(module, fields, names), keep_modes)
    adapter = _Linen(module, call, layer_outputs, fields, names, modes, Streams())

    def is_sown(collection: PyTree) -> bool:
        leaves = jax.tree.leaves(collection, is_leaf=lambda node: isinstance(node, tuple))
        return all(type(leaf) is tuple for leaf in leaves)

    kept = variables.keys() - {"params", "intermediates"}
    state = {name: variables[name] for name in kept if not is_sown(variables[name])}
    params, state = copied((variables["params"], unfreeze(state)))
    return Model(
        adapter.apply, params, state, unwrap_fn=_variables, rules=Rules(freezes_statistics=True)
    )


@dataclasses.dataclass(eq=False, repr=False)
class _Linen(Adapter):
    module: linen.Module
    call: Callable[[Any, PyTree, bool], PyTree] | None
    layer_outputs: bool
    fields: list[str]
    names: list[str]
    modes: Modes
    streams: Streams

    def apply(
        self, params: PyTree, state: PyTree, x: PyTree, key: jax.Array, train: bool
    ) -> tuple[PyTree, PyTree, Features]:
        from flax import linen
        from flax.core import DenyList, unfreeze
        from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT

        if train and OVERWRITE_WITH_GRADIENT in state:
            raise refuse_float8("Linen's Fp8 operations")
        if train and self.modes.ambiguity:
            raise ValueError(self.modes.ambiguity)
        # A flag may be a field or an argument, but not both. Some modules read the mode from
        # whether they have a random stream, or may change their batch statistics.
        flags, settings = mode_flags(self.names, train), mode_flags(self.fields, train)
        if self.modes.keep:
            (flags if _FROZEN in flags else settings)[_FROZEN] = True
        settings.update(dict.fromkeys(flags.keys() & self.fields))
        module = self.module.clone(**settings)
        # Perturbations are zeros for finding gradients by hand, in the shape of init's batch.
        variables = {k: v for k, v in _variables(params, state).items() if k != "perturbations"}
        fixed = ["params", "perturbations", *([] if train else ["batch_stats"])]
        frozen = frozen_paths(params) if train else {}
        if frozen:  # no collection has this name, but it makes linen.jit trace each choice anew
            fixed.append(f"frozen: {sorted(path for path in frozen if frozen[path])}")
        with linen.intercept_methods(functools.partial(_holding_norms, frozen)):
            output, changed = self.streams.run(
                lambda rngs, method: module.apply(
                    variables,
                    rngs=rngs,
                    method=method,
                    mutable=DenyList(fixed),
                    capture_intermediates=self.layer_outputs,
                ),
                lambda net: self.call(net, x, train) if self.call else net(x, **flags),
                key,
                train,
            )
        changed = unfreeze(changed)
        features = sown_features(changed.pop("intermediates", {}))
        features |= sown_features({name: changed[name] for name in changed if name not in state})
        return output, {name: changed.get(name, state[name]) for name in state}, features


def _holding_norms(
    frozen: dict[str, bool], method: Any, arguments: Any, keywords: Any, context: Any
) -> Any:
    """Give a frozen batch norm its flag as it already gets it: as a field or as an argument."""
    from flax import linen

    norm = context.module
    is_norm = isinstance(norm, linen.BatchNorm) and context.method_name == "__call__"
    if not (frozen and is_norm and is_frozen("/".join(norm.path), frozen)):
        return method(*arguments, **keywords)
    if (field := norm.use_running_average) is None:
        bound = inspect.signature(context.orig_method).bind(*arguments, **keywords)
        if _FROZEN in bound.signature.parameters:
            bound.arguments[_FROZEN] = True
        return method(*bound.args, **bound.kwargs)
    vars(norm)[_FROZEN] = True
    try:
        return method(*arguments, **keywords)
    finally:
        vars(norm)[_FROZEN] = field


def _variables(params: PyTree, state: PyTree) -> dict[str, PyTree]:
    return {"params": params, **state}


def _switches(module: linen.Module, fields: list[str], names: list[str]) -> list[Switch]:
    """Only a norm can be frozen by a field: any other flag is simply how the mode is passed."""
    if _FROZEN not in fields or getattr(module, _FROZEN) is not True:
        return []
    off = mode_flags([*fields, *names], train=False)
    return [
        Switch(name, name in fields and getattr(module, name) is value, name == _FROZEN)
        for name, value in off.items()
    ]
