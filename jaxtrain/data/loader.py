"""The calls by which the loaders of other libraries learn the epoch, and save their position."""

import base64
import contextlib
import functools
import io
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

# Where PyTorch's loaders keep the objects that may want to know the epoch.
_PARTS = ("dataset", "sampler", "batch_sampler", "batch_sampler.sampler")
_HOOKS = ("on_epoch_begin", "on_epoch_end")  # Keras's
_HOOK_CALLS = "_jaxtrain_hook_calls"


class Loader:
    """A user's iterable of batches. Epochs count from 0."""

    def __init__(self, data: Any, is_new_run: bool, first_epoch: int) -> None:
        self._data, self._iterator, self._first_epoch = data, None, first_epoch
        parts = (
            functools.reduce(lambda part, name: getattr(part, name, None), path.split("."), data)
            for path in _PARTS
        )
        self._parts = list({id(part): part for part in (data, *parts)}.values())
        self.has_hooks = any(hasattr(data, name) for name in _HOOKS)
        self.has_state_dict = hasattr(data, "state_dict") and hasattr(data, "load_state_dict")
        # Hooks take no epoch, so a resumed run repeats the calls that this object has not had.
        self._calls = getattr(data, _HOOK_CALLS, 0)
        if is_new_run and self.has_hooks:
            self._count(self._calls % 2)

    @contextlib.contextmanager
    def opened(self, epoch: int, position: Any = None) -> Iterator[Iterator[Any]]:
        """Give an iterator over an epoch, from its start or from an earlier ``position()``."""
        self._call_hooks(2 * epoch + 1)
        for part in self._parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(self._first_epoch + epoch)
        if position is not None and self.has_state_dict:
            state, generator = _from_json(position)
            self._data.load_state_dict(state)
        iterator = self._iterator = iter(self._data)
        if position is not None and not self.has_state_dict:
            iterator.set_state(_from_json(position))
        elif position is not None and generator is not None:
            self._data.generator.set_state(generator)  # torchdata has drawn from it in loading
        try:
            yield iterator
        finally:
            self._iterator = None
            for part in self._parts if position is not None else ():
                # Hugging Face's would start every later pass over this epoch from that position.
                if type(part).__module__ == "datasets.iterable_dataset":
                    part.load_state_dict({})

    def position(self) -> Any:
        """Return where the open iterator is, in JSON values, or None if that cannot be stored."""
        with contextlib.suppress(TypeError, ValueError, NotImplementedError):
            if self.has_state_dict:
                draws = getattr(getattr(self._data, "generator", None), "get_state", None)
                return _to_json([self._data.state_dict(), draws and draws()])
            if hasattr(self._iterator, "get_state") and hasattr(self._iterator, "set_state"):
                return _to_json(self._iterator.get_state())  # type: ignore[attr-defined]
        return None

    def end(self, epoch: int) -> None:
        self._call_hooks(2 * epoch + 2)

    def _call_hooks(self, calls: int) -> None:
        while self.has_hooks and self._calls < calls:
            if hook := getattr(self._data, _HOOKS[self._calls % 2], None):
                hook()
            self._count(self._calls + 1)

    def _count(self, calls: int) -> None:
        self._calls = calls
        with contextlib.suppress(AttributeError):
            setattr(self._data, _HOOK_CALLS, calls)


def _to_json(state: Any) -> dict[str, Any]:
    """Tag each value with its kind. A pickle would let a run directory execute code."""
    if isinstance(state, dict):
        return {"dict": [[_to_json(key), _to_json(value)] for key, value in state.items()]}
    if type(state) in (list, tuple):
        return {type(state).__name__: [_to_json(value) for value in state]}
    if isinstance(state, str | int | float | None):
        return {"json": state}
    if isinstance(state, bytes):
        return {"bytes": base64.b64encode(state).decode()}
    is_tensor = type(state).__module__ == "torch"
    if not (is_tensor or isinstance(state, np.ndarray | np.generic)):
        raise TypeError(f"A {type(state).__name__} cannot be stored.")
    np.save(file := io.BytesIO(), np.asarray(state), allow_pickle=False)
    return {"tensor" if is_tensor else "array": base64.b64encode(file.getvalue()).decode()}


def _from_json(state: dict[str, Any]) -> Any:
    ((kind, value),) = state.items()
    if kind == "dict":
        return {_from_json(key): _from_json(item) for key, item in value}
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(map(_from_json, value))
    if kind in ("json", "bytes"):
        return value if kind == "json" else base64.b64decode(value)
    array = np.load(io.BytesIO(base64.b64decode(value)))
    return sys.modules["torch"].from_numpy(array) if kind == "tensor" else array[()]
