"""A model from a plain function."""

import dataclasses
import inspect
from collections.abc import Callable

import jax

from jaxtrain.adapters.conventions import Adapter, mode_flags, parameters, split_features
from jaxtrain.core.model import Features, Model
from jaxtrain.core.pytrees import PyTree, copied


def from_function(apply: Callable[..., PyTree], params: PyTree, *, features: bool = False) -> Model:
    """Wrap a function ``apply(params, x)``, where ``x`` is a batch of inputs.

    If ``apply`` has an argument named ``key``, or an ``rng`` without a key of its own, it receives
    a random key. If it has one named ``train``, it is told whether this is training. A function
    that has ``key=None`` but no ``train`` receives a key in training only. With ``features=True``,
    it must return ``(output, {name: array})``. For a model with state, such as batch statistics,
    use ``jt.Model``.

    >>> jt.from_function(lambda w, x: x @ w, jnp.ones((2, 3)))([[1.0, 2.0]]).shape
    (1, 3)
    """
    if not callable(apply):
        raise TypeError(f"Pass the function first: from_function(apply, params). Got {apply!r}.")
    names = parameters(apply)[2:]
    defaults = {name: each.default for name, each in inspect.signature(apply).parameters.items()}
    wants_rng = "rng" in names and any(
        defaults["rng"] is a for a in (None, inspect.Parameter.empty)
    )
    key_name = "key" if "key" in names else "rng" if wants_rng else None
    key_is_the_mode = bool(key_name and defaults[key_name] is None and not mode_flags(names, True))
    adapter = _Function(apply, names, key_name, key_is_the_mode, features)
    return Model(adapter.apply, copied(params))


@dataclasses.dataclass(eq=False, repr=False)
class _Function(Adapter):
    function: Callable[..., PyTree]
    names: list[str]
    key_name: str | None
    key_is_the_mode: bool
    has_features: bool

    def apply(
        self, params: PyTree, state: None, x: PyTree, key: jax.Array, train: bool
    ) -> tuple[PyTree, None, Features]:
        options = mode_flags(self.names, train)
        if self.key_name and (train or not self.key_is_the_mode):
            options[self.key_name] = key
        output, named = split_features(self.function(params, x, **options), self.has_features)
        return output, state, named
