"""Find out which keys of a dict a user's function looks up."""

from collections.abc import Mapping
from typing import Any, Self

from jaxtrain.core.batch.rows import is_whole
from jaxtrain.core.pytrees import register_dict


class Lookups(dict[str, Any]):
    """A dict that adds each key that is asked for to ``seen``, whether or not it holds the key.

    A loop over all of its entries could read any key, and is noted as None.
    """

    def __init__(self, entries: Mapping[str, Any], seen: set[str | None]) -> None:
        super().__init__(entries)
        self.seen, self.is_whole = seen, is_whole(entries)

    def __getitem__(self, key: str) -> Any:
        self.seen.add(key)
        return super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        self.seen.add(key)
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def items(self) -> Any:
        self.seen.add(None)
        return super().items()

    def values(self) -> Any:
        self.seen.add(None)
        return super().values()

    def copy(self) -> Self:
        return type(self)(self, self.seen)

    def __or__(self, other: Any) -> Any:
        merged = self.copy()
        merged.update(other)
        return merged


register_dict(Lookups, dict)
