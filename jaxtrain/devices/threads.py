"""Take the caller's JAX settings along to another thread."""

import contextlib
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

from jaxtrain.core.errors import THREAD_CALLER, caller

P = ParamSpec("P")
T = TypeVar("T")

# Each is a context manager, ``jax.NAME(value)``, that holds only for the thread which entered it.
_SETTINGS = (
    "enable_x64",
    "default_device",
    "default_matmul_precision",
    "default_prng_impl",
    "threefry_partitionable",
    "numpy_dtype_promotion",
    "numpy_rank_promotion",
    "debug_nans",
    "debug_infs",
)


def with_own_settings(fn: Callable[P, T]) -> Callable[P, T]:
    """``fn`` under the settings that hold here and now, whichever thread calls it."""
    settings = {name: _value(name) for name in _SETTINGS if hasattr(jax, name)}
    started_by = caller()

    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        THREAD_CALLER.set(started_by)
        with contextlib.ExitStack() as stack:
            for name, value in settings.items():
                if _value(name) != value:
                    stack.enter_context(getattr(jax, name)(value))
            return fn(*arguments, **keywords)

    return call


def _value(name: str) -> object:
    return getattr(jax.config, f"jax_{name}", None)
