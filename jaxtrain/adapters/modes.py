"""Which layers stay in evaluation mode while a model trains.

A layer that was frozen on purpose looks just like one that was left in evaluation mode after
predicting. Only the model's other layers can tell them apart.
"""

import functools
import inspect
from collections.abc import Collection
from typing import Any, NamedTuple


class Switch(NamedTuple):
    """A layer's mode flag, as it was when the model was wrapped."""

    name: str
    evaluating: bool
    has_statistics: bool


class Modes(NamedTuple):
    keep: bool  # whether the layers that were evaluating stay so
    ambiguity: str = ""  # why training is refused, if the model does not show what is meant


def hold(norm: Any, base: type, flag: str) -> None:
    """Make a pass's own copy of a norm use its statistics, even if its caller passes ``flag``."""
    kind: type = type(norm)
    object.__setattr__(norm, flag, True)
    object.__setattr__(norm, "__class__", _held(kind, base, flag))


@functools.cache
def _held(kind: type, base: Any, flag: str) -> type:
    """A user's subclass keeps its own ``__call__``, and reaches this one through ``super``."""
    signature = inspect.signature(base.__call__)

    def call(*arguments: Any, **keywords: Any) -> Any:
        bound = signature.bind(*arguments, **keywords)
        bound.arguments[flag] = True
        return base.__call__(*bound.args, **bound.kwargs)

    held = type(base)(base.__name__, (base,), {"__call__": call, "__module__": __name__})
    return held if kind is base else type(base)(kind.__name__, (kind, held), {})


def modes_of(switches: Collection[Switch], keep: bool | None) -> Modes:
    if not isinstance(keep, bool | None):
        raise TypeError(f"keep_modes must be True, False or None, got {keep!r}.")
    off = [switch for switch in switches if switch.evaluating]
    if keep is not None or not off:
        return Modes(bool(keep and off))
    if len(off) < len(switches):
        return Modes(True)
    norms = [switch.name for switch in off if switch.has_statistics]
    if not norms:
        return Modes(False)
    return Modes(
        False,
        f"This whole model was in evaluation mode when it was wrapped, so it is unclear whether "
        f"the running statistics of {norms[0] or 'the model'!r} are meant to be frozen. Wrap it "
        f"with keep_modes=True to keep its layers as they are, or with keep_modes=False to train "
        f"them all.",
    )
