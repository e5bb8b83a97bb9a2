"""Recognise the work that must stay out of compiled loops.

XLA's CPU back end runs a convolution's kernel gradient about 20 times slower inside ``scan``,
``fori_loop`` or ``cond`` than outside. The choice rests on the program, never on a timing, so
that runs repeat exactly.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax

if TYPE_CHECKING:
    from jax.extend import core


def slow_in_loops(jaxpr: core.Jaxpr) -> bool:
    return jax.default_backend() == "cpu" and uses(jaxpr, jax.lax.conv_general_dilated_p)


def uses(jaxpr: core.Jaxpr, primitive: core.Primitive) -> bool:
    from jax.extend import core  # slow to import

    return any(
        equation.primitive is primitive
        or any(uses(inner, primitive) for inner in core.jaxprs_in_params(equation.params))
        for equation in jaxpr.eqns
    )
