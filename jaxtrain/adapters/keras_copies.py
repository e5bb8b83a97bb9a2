"""Copy and pickle a Keras model, whatever it is made of.

Keras does both by saving a model's configuration and building it again. That fails for a class
which is not registered, and forgets whatever was changed after ``__init__``.
"""

import collections
import copy
import functools
import pickle
import re
import types
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_CONTAINERS = (collections.OrderedDict, dict, list, set)


def layers_of(model: Any) -> list[Any]:
    """The model and every layer in it, each after one that holds it."""
    import keras

    seen = {id(model): model}
    for layer in (queue := [model]):
        for part in _parts(vars(layer)):
            if isinstance(part, keras.Layer) and id(part) not in seen:
                seen[id(part)] = part
                queue.append(part)
    return queue


def set_trainable(parts: Sequence[Any], flags: Sequence[bool]) -> None:
    """Setting a layer's flag sets all within it, so go on until each part has its own."""
    for _ in parts:
        if [part.trainable for part in parts] == list(flags):
            return
        for part, flag in zip(parts, flags, strict=True):
            if part.trainable != flag:
                part.trainable = flag


def twin(model: Any) -> Any:
    """A copy, object by object, that shares no layer, variable or array with ``model``."""
    trained = _Copier().run(model)
    for name in ("train_function", "test_function", "predict_function"):
        if hasattr(trained, name):  # compiled for the original
            setattr(trained, name, None)
    return trained


class Packed:
    """Loads as the model: Keras's own bytes, with what Keras needs and what it forgets."""

    def __init__(self, model: Any) -> None:
        layers, variables = layers_of(model), model.variables
        held = [*layers, *(part for each in (*layers, *variables) for part in _parts(vars(each)))]
        kinds = [each if isinstance(each, types.FunctionType) else type(each) for each in held]
        custom = {kind.__name__: kind for kind in kinds if _is_custom(kind)}
        settings = [_settings(layer) for layer in layers]
        trainable = [part.trainable for part in (*layers, *variables)]
        self.contents = pickle.dumps(model), custom, settings, trainable

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, self.contents


def _unpacked(
    saved: bytes, custom: dict[str, Any], settings: list[dict[str, Any]], trainable: list[bool]
) -> Any:
    import keras

    try:
        with keras.saving.custom_object_scope(custom):
            model = pickle.loads(saved)
        layers = layers_of(model)
        for layer, own in zip(layers, settings, strict=True):
            vars(layer).update(own)
        set_trainable([*layers, *model.variables], trainable)
    except Exception as error:
        error.add_note(
            "Keras pickles a model by its configuration, and could not build this one again. Give "
            "your own classes a get_config that returns all the arguments of their __init__."
        )
        raise
    return model


def _settings(layer: Any) -> dict[str, Any]:
    plain = str | int | float | np.ndarray | jax.Array
    return {k: v for k, v in vars(layer).items() if k[0] != "_" and isinstance(v, plain)}


def _is_custom(kind: Any) -> bool:
    """Whether a configuration could name it, although Keras does not know it."""
    if _is_from_keras(kind):
        return False
    if isinstance(kind, types.FunctionType):  # Keras stores a lambda's code, and wraps build itself
        return kind.__name__ not in ("<lambda>", "build")
    return hasattr(kind, "get_config")


def _is_from_keras(kind: Any) -> bool:
    return str(kind.__module__).partition(".")[0] == "keras"


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _parts(each)
    else:
        yield value


class _Copier:
    """Copies Keras's objects and whatever leads to them. It queues, as a graph can be very deep."""

    def __init__(self) -> None:
        self.copies: dict[int, Any] = {}
        self.queue: list[tuple[Any, Any]] = []

    def run(self, root: Any) -> Any:
        result = self._of(root)
        for old, new in self.queue:
            self._fill(old, new)
        for _, new in self.queue:
            self._renumber(new)
        return result

    def _of(self, old: Any) -> Any:
        """Its copy, which may still be empty."""
        if id(old) in self.copies:
            return self.copies[id(old)]
        kind: Any = type(old)
        if isinstance(old, tuple):
            items = map(self._of, old)
            return kind(*items) if hasattr(old, "_fields") else kind(items)
        if isinstance(old, types.MethodType):
            return kind(old.__func__, self._of(old.__self__))
        if isinstance(old, functools.partial):
            keywords = {name: self._of(value) for name, value in old.keywords.items()}
            return kind(self._of(old.func), *self._of(old.args), **keywords)
        if isinstance(old, jax.Array):
            return old if isinstance(old, jax.core.Tracer) or old.is_deleted() else jnp.array(old)
        new: Any
        if isinstance(old, types.FunctionType) and old.__closure__:
            cells = tuple(map(self._of, old.__closure__))
            new = kind(old.__code__, old.__globals__, old.__name__, old.__defaults__, cells)
            new.__kwdefaults__ = old.__kwdefaults__
            functools.update_wrapper(new, old)
            del new.__wrapped__
        elif isinstance(old, types.CellType):
            new = kind()
        elif isinstance(old, collections.defaultdict):
            new = kind(old.default_factory)
        elif isinstance(old, _CONTAINERS):
            new = kind.__new__(kind)
        elif hasattr(old, "__dict__") and any(map(_is_from_keras, kind.__mro__)):
            new = object.__new__(kind)
        else:
            return copy.copy(old) if isinstance(old, np.ndarray) else old
        self.copies[id(old)] = new
        self.queue.append((old, new))
        return new

    def _fill(self, old: Any, new: Any) -> None:
        """Through the built-in types' methods, which the tracking of Keras's own does not see."""
        if isinstance(old, types.CellType):
            if old != types.CellType():
                new.cell_contents = self._of(old.cell_contents)
        elif isinstance(old, dict):
            for key, value in old.items():
                _base(old).__setitem__(new, self._of(key), self._of(value))
        elif isinstance(old, list):
            list.extend(new, map(self._of, old))
        elif isinstance(old, set):
            set.update(new, map(self._of, old))
        if hasattr(old, "__dict__"):
            vars(new).update({name: self._of(value) for name, value in vars(old).items()})

    def _renumber(self, new: Any) -> None:
        """Keras knows its parts by ``id``, as members of sets and keys of dicts, also in text."""

        def renumbered(key: Any) -> Any:
            if isinstance(key, str):
                return re.sub(r"^\d{6,}", lambda digits: str(renumbered(int(digits[0]))), key)
            return id(self.copies[key]) if type(key) is int and key in self.copies else key

        if isinstance(new, set | dict):
            base = _base(new)
            for key in [
                key for key in new if isinstance(key, int | str) and renumbered(key) != key
            ]:
                if isinstance(new, set):
                    base.symmetric_difference_update(new, {key, renumbered(key)})
                else:
                    base.__setitem__(new, renumbered(key), base.pop(new, key))


def _base(container: Any) -> Any:
    return next(kind for kind in _CONTAINERS if isinstance(container, kind))
