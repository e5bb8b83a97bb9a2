"""Half precision rounds neither the ids in an input nor the small steps of a parameter away."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt
from tests import support as s

SQUARES = jt.Objective(jt.losses.squared_error())
IDS = np.c_[np.arange(1000.0, 1008.0), np.zeros(8)]


def look_up(table, x):
    return table[x.reshape(len(x), -1)[:, 0].astype(int) - 1000]


def trained(model, x, **options):
    """One step takes each entry of a table of zeros to its target."""
    trainer = jt.Trainer(model, SQUARES, optax.sgd(4.0), precision="bfloat16", **options)
    return s.fit(trainer, (x, np.arange(1.0, 9.0)), epochs=1).model.params


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (IDS, {}),
        (IDS[:, None], {"accumulate": 2}),
        (IDS - 1000, {"prepare": lambda key, batch: batch | {"x": batch["x"] + 1000}}),
    ],
)
def test_ids_in_a_float_column_stay_distinct(x, options):
    s.assert_close(trained(jt.from_function(look_up, np.zeros(8)), x, **options), np.arange(1, 9))


@pytest.mark.parametrize("shape", [(1, 3, 3), (1, 9)])
def test_a_convolution_beside_them_gets_its_input_in_half_precision(shape):
    def apply(table, x):
        kernel = jnp.zeros((1, *shape), table.dtype)
        seen = jax.lax.conv(x["signal"], kernel, [1] * len(shape[1:]), "VALID")
        return look_up(table, x["ids"]) + seen.ravel()

    x = {"ids": IDS, "signal": np.ones((8, *shape))}
    s.assert_close(trained(jt.from_function(apply, np.zeros(8)), x), np.arange(1, 9))


def test_a_flat_input_may_go_straight_to_lax():
    model = jt.from_function(lambda w, x: jax.lax.mul(x, w[None]).sum(1), np.zeros(8))
    s.assert_close(trained(model, np.eye(8)), np.arange(1, 9))
