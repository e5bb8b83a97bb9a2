"""A model from a Flax Linen module."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jaxtrain.adapters.conventions import mode_flags, parameters, sown_features
from jaxtrain.core.keys import derive
from jaxtrain.core.model import Features, Model
from jaxtrain.core.trees import PyTree

if TYPE_CHECKING:
    from flax import linen


def from_linen(
    module: linen.Module,
    variables: Mapping[str, PyTree],
    *,
    call: Callable[[Any, PyTree, bool], PyTree] | None = None,
    layer_outputs: bool = False,
) -> Model:
    """Wrap a Linen module. ``.params`` is ``variables["params"]``; ``unwrap`` gives variables.

    The mode goes to any argument of ``__call__``, or field of the module, named ``train``,
    ``training``, ``is_training``, ``deterministic``, ``use_running_average`` or ``inference``.
    Values sown into ``"intermediates"`` become features.

    Args:
        call: ``call(bound_module, x, train) -> output``, for any other convention.
        layer_outputs: Make each submodule's output a feature too, under the submodule's path.

    >>> from flax import linen
    >>> dense = linen.Dense(3)
    >>> list(jt.from_linen(dense, dense.init(jax.random.key(0), jnp.ones((1, 2)))).unwrap())
    ['params']
    """
    from flax.core import unfreeze

    if not isinstance(variables, Mapping) or "params" not in variables:
        raise ValueError("from_linen needs all that module.init returned, with its 'params' key.")
    fields = [field.name for field in dataclasses.fields(module)]
    names = [] if call else parameters(module.__call__)[1:]

    def run(
        params: PyTree, state: PyTree, x: PyTree, key: jax.Array, train: bool
    ) -> tuple[PyTree, PyTree, Features]:
        output, changed = module.clone(**mode_flags(fields, train)).apply(
            {"params": params, **state},
            # Linen serves a stream of any other name from "params".
            rngs={name: derive(key, name) for name in ("dropout", "params")},
            method=lambda net: call(net, x, train) if call else net(x, **mode_flags(names, train)),
            mutable=[*state, "intermediates"],
            capture_intermediates=layer_outputs,
        )
        changed = unfreeze(changed)
        features = sown_features(changed.pop("intermediates", {}))
        return output, changed, features

    state = {name: variables[name] for name in variables.keys() - {"params", "intermediates"}}
    params, state = jax.tree.map(jnp.array, (variables["params"], unfreeze(state)))
    return Model(run, params, state, unwrap_fn=lambda params, state: {"params": params, **state})
