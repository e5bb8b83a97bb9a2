"""Programs that compute different things have different digests."""

import jax
import jax.numpy as jnp

from jaxtrain.core.digests import digest_of


def test_a_scan_tells_its_carry_from_the_constant_that_it_starts_as():
    def power(a):
        return jax.lax.scan(lambda carry, _: (carry * a, None), a, length=3)[0]

    def squares(a):
        return jax.lax.scan(lambda carry, _: (carry * carry, None), a, length=3)[0]

    assert digest_of(power, jnp.ones(())) != digest_of(squares, jnp.ones(()))


def test_carries_that_start_alike_are_told_apart():
    def scanned(cell, last):
        return lambda x: jax.lax.scan(cell, (0.0, 0.0), x)[0][last]

    def looped(cell, last):
        return lambda x: jax.lax.while_loop(
            lambda c: c[0] + c[1] < 9, lambda c: cell(c, x[0])[0], (0.0, 0.0)
        )[last]

    cells = [
        (lambda c, x: ((c[0] / 2 + x, c[1] / 3 + x), None), 0),
        (lambda c, x: ((c[1] / 2 + x, c[0] / 3 + x), None), 0),
        (lambda c, x: ((c[1] / 3 + x, c[0] / 2 + x), None), 1),
    ]
    found = {digest_of(loop(*cell), jnp.ones(3)) for loop in (scanned, looped) for cell in cells}
    assert len(found) == 6
