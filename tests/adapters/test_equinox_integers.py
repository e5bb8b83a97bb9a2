"""An Equinox module's integer arrays are part of what a run stores."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxtrain as jt
from tests import support as s


class Permuted(eqx.Module):
    weight: jax.Array
    order: jax.Array

    def __call__(self, x):
        return x[self.order] @ self.weight


def test_they_are_saved_and_restored(tmp_path):
    def model(order):
        return jt.from_equinox(Permuted(jnp.arange(4.0), jnp.array(order)))

    data = s.amounts()
    trainer = jt.Trainer(
        model([2, 0, 3, 1]), jt.Objective(jt.losses.squared_error()), optax.sgd(0.1)
    )
    weight = s.fit(trainer, data, run_dir=tmp_path).model.unwrap().weight
    loaded = jt.load(tmp_path, model([0, 1, 2, 3])).model
    assert loaded.unwrap().order.tolist() == [2, 0, 3, 1]
    s.assert_close(loaded(data["x"]), data["x"][:, [2, 0, 3, 1]] @ np.asarray(weight))
