"""Give a Linen module every random stream that it asks for.

Linen serves a missing stream from ``"params"``, but ``scan`` and ``vmap`` split each stream by its
name, so every step would get the same draw. A module does not list its streams: they are learnt by
watching it run.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxtrain.core.keys import derive

Method = Callable[[Any], Any]


class Streams:
    def __init__(self) -> None:
        # By mode. They are kept because linen.jit does not run a module that it has seen before.
        self.known = {True: frozenset(["params", "dropout"]), False: frozenset(["params"])}

    def run(
        self,
        apply: Callable[[dict[str, jax.Array], Method], Any],
        method: Method,
        key: jax.Array,
        train: bool,
    ) -> Any:
        """``apply(rngs, method)``, repeated for as long as the module asks for more streams."""
        from flax import errors, linen

        while True:
            watch = _Watch(self.known[train], train)
            rngs = {name: derive(key, name) for name in sorted(watch.given)}
            try:
                with linen.intercept_methods(watch.intercept):
                    result = apply(rngs, watch.around(method))
                if not watch.missing:
                    return result
            except errors.InvalidRngError:
                if not watch.missing:
                    raise
            self.known[train] |= watch.missing


class _Watch:
    """Stands between each bound module and its ``make_rng`` and ``has_rng``, for one pass."""

    def __init__(self, given: frozenset[str], train: bool) -> None:
        self.given, self.train = given, train
        self.missing: set[str] = set()

    def around(self, method: Method) -> Method:
        def watched(module: Any) -> Any:
            with self._watching(module):
                return method(module)

        return watched

    def intercept(self, method: Any, arguments: Any, keywords: Any, context: Any) -> Any:
        with self._watching(context.module):
            return method(*arguments, **keywords)

    @contextlib.contextmanager
    def _watching(self, module: Any) -> Iterator[None]:
        kind = type(module)

        def make_rng(name: str = "params") -> jax.Array:
            self.missing |= {name} - self.given
            return kind.make_rng(module, name)

        def has_rng(name: str) -> bool:
            """Modules ask this to learn whether they are training."""
            if self.train:
                self.missing |= {name} - self.given
            return kind.has_rng(module, name) and (self.train or name == "params")

        stand_ins = {} if "make_rng" in vars(module) else {"make_rng": make_rng, "has_rng": has_rng}
        vars(module).update(stand_ins)
        try:
            yield
        finally:
            for name in stand_ins:
                del vars(module)[name]
