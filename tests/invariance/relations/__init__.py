"""The changes that should not matter.

A relation is a function ``(run, rng)`` that returns two dicts of numbers, which must agree.
"""

import dataclasses
from collections.abc import Callable


@dataclasses.dataclass(frozen=True)
class Relation:
    compare: Callable
    applies: Callable  # of a set-up
    compiles: bool  # whether it needs a second training program, which takes most of the time

    @property
    def name(self):
        return self.compare.__name__


def relation(applies=lambda setup: True, *, compiles):
    return lambda compare: Relation(compare, applies, compiles)


def without(numbers, *words):
    """Leave out the columns whose names hold one of these words."""
    return {name: each for name, each in numbers.items() if not any(w in name for w in words)}
