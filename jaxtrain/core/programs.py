"""The compiled functions of a trainer and its variants."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import jax

if TYPE_CHECKING:
    from jaxtrain.core.trainer import Trainer


class Programs:
    def __init__(self) -> None:
        self._kept: dict[Hashable, Any] = {}

    def get(self, trainer: Trainer, fn: Callable[..., Any], static: dict[str, Any]) -> Any:
        entry = program_name(trainer, fn, static)
        if entry not in self._kept:
            self._kept[entry] = jax.jit(functools.partial(fn, trainer, **static))
        return self._kept[entry]


def program_name(trainer: Trainer, fn: Callable[..., Any], static: dict[str, Any]) -> Hashable:
    return fn, frozenset(trainer.changes.items()), frozenset(static.items())
