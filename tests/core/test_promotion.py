"""Our formulas may mix dtypes, but strict promotion still checks the functions of a user."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt
from tests import support as s

DATA = s.amounts(8) | {"group": np.arange(8) % 2, "kept": np.arange(8) < 6}
PLAIN = s.regressor()
TASK = PLAIN.objective


def mixed(values):
    """Return ``values``, by way of a sum of floats and integers."""
    return values + jnp.zeros((), jnp.int32)


def term(ctx):
    return mixed(ctx.output[:, 0]) ** 2


def with_term(*arguments):
    return {"objective": TASK.add("mine", *arguments)}


PLACES = {
    "task": {"objective": jt.Objective(term)},
    "term": with_term(term),
    "masked term": with_term(jt.masked(term, "kept")),
    "residual": with_term(jt.squared(term)),
    "memory": with_term(
        jt.Term(lambda c: c.memory, init=lambda c: 0.0, update=lambda c: mixed(c.memory))
    ),
    "metric": {"metrics": {"mine": term}},
    "features of a penalty": with_term(jt.penalties.coral(2, lambda ctx: mixed(ctx.output))),
    "schedule": with_term(jt.penalties.l2(), lambda step: mixed(jnp.ones(()))),
    "model": {"model": jt.from_function(lambda p, x: mixed(s.affine(p, x)), s.linear(1).params)},
    "augmentation": {"augment": jt.augment.chain(lambda key, b: b | {"x": mixed(b["x"])})},
}


@pytest.mark.parametrize("place", PLACES)
def test_a_users_function_that_mixes_dtypes_fails_just_under_strict_promotion(place):
    def trace():
        trainer = PLAIN.replace(**PLACES[place])
        jax.eval_shape(lambda: trainer.train_step(trainer.init(s.KEY, DATA), DATA))

    with pytest.raises(jax.dtypes.TypePromotionError):
        trace()
    with jax.numpy_dtype_promotion("standard"):
        trace()


def test_fit_passes_the_error_on():
    with pytest.raises(jax.dtypes.TypePromotionError):
        s.fit(PLAIN.replace(**PLACES["term"]), DATA)


def test_a_built_in_loss_takes_integer_targets():
    result = s.fit(s.towards_ten(optax.sgd(0.25)), {"x": [0.0], "y": np.int32([10])}, epochs=1)
    assert result.model.params == 5
