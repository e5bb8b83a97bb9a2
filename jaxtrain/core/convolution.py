"""Recognise the work that must stay out of compiled loops.

XLA's CPU back end runs a convolution's kernel gradient about 20 times slower inside ``scan``,
``fori_loop`` or ``cond`` than outside. The choice rests on the program, never on a timing, so
that runs repeat exactly.
"""

from typing import Any

import jax


def slow_in_loops(jaxpr: Any) -> bool:
    return jax.default_backend() == "cpu" and uses(jaxpr, jax.lax.conv_general_dilated_p)


def uses(jaxpr: Any, primitive: Any) -> bool:
    """Without ``jax.extend``: importing that makes JAX compile every function again."""
    return any(
        equation.primitive is primitive
        or any(uses(inner, primitive) for inner in _programs(equation.params.values()))
        for equation in jaxpr.eqns
    )


def _programs(params: Any) -> list[Any]:
    flat = [item for param in params for item in (param if type(param) is tuple else [param])]
    return [item for item in flat if hasattr(item, "eqns")]
