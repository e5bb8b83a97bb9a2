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
