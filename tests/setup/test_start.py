"""What `fit` traces and compiles before its first step."""

import jax.numpy as jnp
import optax

import jaxtrain as jt
from tests import support as s


def test_a_small_fit_compiles_and_traces_no_more_than_it_needs(compilations):
    sizes = []

    def apply(params, x):
        sizes.append(len(x))
        return x @ params

    model = jt.from_function(apply, jnp.zeros((4, 3)))
    trainer = s.classifier(model, optax.sgd(optax.constant_schedule(0.1)))
    options = {"valid": s.classes(40), "batch_size": 16, "stop": jt.EarlyStopping(patience=3)}
    compilations.clear()
    s.fit(trainer, s.classes(50), **options)
    names = [name.removeprefix("jit(").removesuffix(")") for name in compilations]
    # The first state, and a loop and a short last batch for each of training and validation.
    assert sorted(names) == ["_first_state", *["looped"] * 4]
    assert sizes.count(50) == 1  # for the shape of the output; no loss is measured at a constant mu
