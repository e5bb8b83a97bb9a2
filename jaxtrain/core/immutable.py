"""What keeps a trainer a plain value: read-only dicts, and a cache that is held outside it."""

import copy
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")
V = TypeVar("V")

_KEPT: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


class FrozenDict(dict[str, V]):
    """Unlike a ``MappingProxyType``, it can be copied and pickled."""

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError(
            "This mapping is read-only. Use objective.add or trainer.replace to make a changed "
            "copy."
        )

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


def cached(owner: T, name: Hashable, make: Callable[[T], V]) -> V:
    """``make(owner)``, made once and kept for as long as ``owner`` lives.

    ``make`` gets a shallow copy, because a result that held the owner would keep it alive.
    """
    kept = _KEPT.setdefault(owner, {})
    return kept[name] if name in kept else kept.setdefault(name, make(copy.copy(owner)))
