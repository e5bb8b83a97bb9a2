"""Let our own formulas mix dtypes, also under ``jax_numpy_dtype_promotion="strict"``.

They run under JAX's standard promotion. A user's function that they call gets the user's own
setting back, so that strict promotion still checks it.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

T = TypeVar("T")
_USERS_SETTING: contextvars.ContextVar[str | None] = contextvars.ContextVar(
    "promotion", default=None
)


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Use it around our own arithmetic, also as a decorator. ``@factory`` does so for closures."""
    if (setting := jax.numpy_dtype_promotion.value) == "standard":
        yield
        return
    outer = _USERS_SETTING.set(setting)
    try:
        with jax.numpy_dtype_promotion("standard"):
            yield
    finally:
        _USERS_SETTING.reset(outer)


def users_promotion() -> contextlib.AbstractContextManager[object]:
    """Use it around a call of a user's function from within ``standard_promotion``."""
    setting = _USERS_SETTING.get()
    return contextlib.nullcontext() if setting is None else jax.numpy_dtype_promotion(setting)


def users_call(function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
    """Call a user's function under ``users_promotion``."""
    with users_promotion():
        return function(*arguments, **keywords)


def as_float(values: ArrayLike) -> jax.Array:
    """Return ``values`` as floats of at least 32 bits. Complex numbers stay complex."""
    values = jnp.asarray(values)
    is_wide = jnp.issubdtype(values.dtype, jnp.inexact) and values.dtype.itemsize >= 4
    return values if is_wide and not values.weak_type else values.astype(jnp.float32)
