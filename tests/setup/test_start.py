"""What `fit` traces and compiles before its first step."""

import itertools

import jax.numpy as jnp
import numpy as np
import optax
import pytest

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


@pytest.mark.parametrize("kind", [list, iter])
def test_a_relative_weight_is_measured_on_all_of_a_sorted_stream(kind):
    trainer = s.towards_ten(optax.sgd(0.0))
    flat = trainer.objective.add("flat", lambda ctx: 1 + 0 * ctx.output, jt.mu.relative(1.0))
    batches = [(np.zeros(1), np.full(1, y)) for y in np.repeat([0.1, 10], 1024)]
    result = s.fit(trainer.replace(objective=flat), kind(batches), epochs=1)
    s.assert_close(result.history["mu/flat"], [(0.01 + 100) / 2], 1e-4)
    assert result.state.step == 2048


def test_a_relative_weight_is_measured_on_the_start_of_an_endless_stream():
    trainer = s.towards_ten(optax.sgd(0.0))
    flat = trainer.objective.add("flat", lambda ctx: 1 + 0 * ctx.output, jt.mu.relative(1.0))
    result = s.fit(trainer.replace(objective=flat), itertools.repeat(s.ONE_ROW), max_steps=3)
    assert result.history["mu/flat"] == [100]
