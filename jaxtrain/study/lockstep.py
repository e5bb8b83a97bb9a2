"""Take the steps of several members in one vectorised program.

Each member is an ordinary run in a thread of its own, with its own stopping, history and saves.
When it comes to take steps it waits here, and once all wait, those with like calls go under one
``vmap``. Members that have finished are stood in for, so the width and the program stay the same.
"""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any

import jax
import jax.numpy as jnp

from jaxtrain.core.pytrees import PyTree, is_large

_CONSTANT, _ROWS = 2, 3  # places among the arguments of a member's stepping program


class Lockstep:
    def __init__(
        self, members: int, width: int, together: Callable[..., Any], same_data: bool
    ) -> None:
        """``together`` is ``vectorised``, compiled by whoever should keep its programs.

        Without ``same_data``, rows are stacked even once a single fold is left, in one program.
        """
        self._running, self._how = members, (width, together, same_data)
        self._lock = threading.Lock()
        self._waiting: dict[Hashable, list[tuple[Any, Future[Any]]]] = {}

    def shortest_chunk(self, steps: int) -> int:
        """Wait for the other members, and return the fewest steps that any of them asks for."""
        return self._meet((_minimum, ()), steps)

    def call(self, program: Any, arguments: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(arguments)
        shapes = tuple(getattr(leaf, "shape", ()) for leaf in leaves)
        return self._meet((_together, (program, structure, shapes, *self._how)), arguments)

    def leave(self) -> None:
        with self._lock:
            self._running -= 1
            self._advance()

    def _meet(self, work: tuple[Callable[..., list[Any]], tuple[Any, ...]], own: Any) -> Any:
        answer: Future[Any] = Future()
        with self._lock:
            self._waiting.setdefault(work, []).append((own, answer))
            self._advance()
        return answer.result()

    def _advance(self) -> None:
        """The smallest group goes first, so that members who lag catch up with the rest."""
        if not self._waiting or sum(map(len, self._waiting.values())) < self._running:
            return
        work: Any = min(self._waiting, key=lambda work: len(self._waiting[work]))
        given, answers = zip(*self._waiting.pop(work), strict=True)
        try:
            results = work[0](given, *work[1])
        except Exception as error:
            for answer in answers:
                answer.set_exception(error)
        else:
            for answer, result in zip(answers, results, strict=False):
                answer.set_result(result)


def _minimum(numbers: tuple[int, ...]) -> list[int]:
    return [min(numbers)] * len(numbers)


def _together(
    calls: tuple[PyTree, ...],
    program: Any,
    structure: Any,
    shapes: Any,
    width: int,
    run: Any,
    same_data: bool,
) -> list[PyTree]:
    """Data, frozen arrays and step counts that all members share go in once."""
    calls += calls[:1] * (width - len(calls))
    indices = [n for n, argument in enumerate(calls[0]) for _ in jax.tree.leaves(argument)]
    leaves: list[Any] = []
    for index, each in zip(indices, zip(*map(jax.tree.leaves, calls), strict=True), strict=True):
        shareable = (index == _ROWS and same_data) or (index == _CONSTANT and is_large(each[0]))
        same_rows = shareable and all(leaf is each[0] for leaf in each)
        same_count = index > _ROWS + 1 and len(set(each)) == 1
        leaves.append(each[0] if same_rows or same_count else each)
    return run(program, structure, leaves)


def vectorised(program: Any, structure: Any, leaves: list[Any]) -> list[PyTree]:
    axes = [0 if isinstance(leaf, tuple) else None for leaf in leaves]
    stacked = [jnp.stack(leaf) if isinstance(leaf, tuple) else leaf for leaf in leaves]
    run = jax.vmap(lambda *each: program(*jax.tree.unflatten(structure, each)), tuple(axes))
    results = run(*stacked)
    return [jax.tree.map(lambda a, n=n: a[n], results) for n in range(len(leaves[0]))]
