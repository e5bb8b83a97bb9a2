"""Let pickle store what a factory makes, although that is built from closures.

Each closure in the result remembers the call that made it, and loading repeats that call. The
closures carry this and not the result, so it outlives ``dataclasses.replace`` and ``jt.masked``.
Those that are our own formulas also run under standard dtype promotion.
"""

import contextlib
import copy
import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any, ParamSpec, Self, TypeVar

from jaxtrain.core.promotion import standard_promotion

P = ParamSpec("P")
T = TypeVar("T")
Path = tuple[str, ...]


def factory(make: Callable[P, T]) -> Callable[P, T]:
    """Decorate a module's function that returns a closure, or a record with closures in it."""

    @functools.wraps(make)
    def remembering(*arguments: P.args, **keywords: P.kwargs) -> T:
        call = _Call(remembering, arguments, keywords)
        return _remembered(make(*arguments, **keywords), call, ())

    return remembering


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    """Loading it gives the call's result, once for all the closures that came from it."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(self.function, **self.keywords), self.arguments


class _Closure:
    """Stands in for a function: it has its name, signature and attributes, and equals its like."""

    __slots__ = ("__dict__", "__weakref__", "_call", "_function", "_path")

    def __init__(self, function: Callable[..., Any], call: _Call, path: Path) -> None:
        self._function, self._call, self._path = function, call, path
        functools.update_wrapper(self, function)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        module = getattr(self._function, "func", self._function).__module__
        with standard_promotion() if module.startswith("jaxtrain.") else contextlib.nullcontext():
            return self._function(*arguments, **keywords)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Closure) and self._function == other._function

    def __hash__(self) -> int:
        return hash(self._function)

    def __repr__(self) -> str:
        return repr(self._function)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.reduce, (getattr, self._path, self._call)


def _remembered(made: Any, call: _Call, path: Path) -> Any:
    if any(made is given for given in (*call.arguments, *call.keywords.values())):
        return made
    if isinstance(made, functools.partial) or (
        isinstance(made, types.FunctionType) and "<" in made.__qualname__
    ):
        return _Closure(made, call, path)
    if dataclasses.is_dataclass(made) and not isinstance(made, type):
        names = [field.name for field in dataclasses.fields(made)]
    elif isinstance(made, tuple) and hasattr(made, "_fields"):
        names = made._fields
    else:
        return made
    parts = {name: _remembered(getattr(made, name), call, (*path, name)) for name in names}
    changed = {name: part for name, part in parts.items() if part is not getattr(made, name)}
    if not changed:
        return made
    if isinstance(made, tuple):
        return made._replace(**changed)  # type: ignore[attr-defined]
    made = copy.copy(made)
    vars(made).update(changed)
    return made
