"""The library's own threads work under the settings of their caller."""

import jax
import numpy as np
import optax

import jaxtrain as jt
from tests import support as s
from tests.setup.test_unread import PLAIN


def test_threads_keep_64_bits():
    def build(key):
        model = jt.from_function(lambda w, x: w * x, np.zeros(()))
        return PLAIN.replace(model=model, optimizer=optax.sgd(0.5))

    data = {"x": np.ones(4), "y": np.full(4, 1 + 2.0**-40)}
    with jax.enable_x64():
        trainer, once = build(None), {"epochs": 1, "progress": False}
        results = [
            s.fit(trainer, [data], **once),
            s.fit(trainer, data, batch_size=2, keep_on_device=False, **once),
            jt.sweep(build, data, key=s.KEY, **once).members[0].result,
        ]
    assert [float(each.state.params) for each in results] == [1 + 2.0**-40] * 3
