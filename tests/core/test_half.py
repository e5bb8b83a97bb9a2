"""Half precision rounds neither the ids in an input nor the small steps of a parameter away."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt
from jaxtrain.core.model import Rules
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
        (IDS.astype(np.float16), {}),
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


def climber(dtype=jnp.bfloat16, optimizer=None, **options):
    """The gradient of ``w`` is always -1, so each step of Adam adds its rate."""

    def apply(params, x):
        assert params["w"].dtype == params["base"].dtype == dtype
        return (params["w"] * params["base"]).astype(float) + x

    model = jt.from_function(apply, {"w": jnp.ones((), dtype), "base": jnp.ones((), dtype)})
    model, optimizer = model.freeze(lambda path, a: path == "base"), optimizer or ADAM
    return jt.Trainer(model, jt.Objective(lambda ctx: -ctx.output), optimizer, **options)


ADAM, ROWS = jt.optimizers.adam(0.001), {"x": np.zeros(2)}


@pytest.mark.parametrize(
    ("trainer", "expected"),
    [
        (climber(), jnp.bfloat16(1.2)),
        (climber(jnp.float16, accumulate=2), jnp.float16(1.2)),
        (climber(average=jt.averages.equal()), jnp.bfloat16(1.1)),
        (
            climber(optimizer=jt.alternate(jt.Player(ADAM, ["task"], lambda path, a: True))),
            jnp.bfloat16(1.2),
        ),
    ],
)
def test_small_steps_add_up_in_float32_and_the_model_keeps_its_type(trainer, expected):
    result = s.fit(trainer, ROWS, valid=ROWS, epochs=200)
    s.assert_close(result.state.params, 1.2, rtol=1e-4)
    s.assert_same(result.model.unwrap(), {"w": expected, "base": jnp.ones_like(expected)})
    s.assert_same((result.model.params, result.state.frozen), (expected, jnp.ones_like(expected)))
    assert result.history["valid/task"][-1] == -float(expected)


def test_the_masters_outlast_a_resume_and_a_second_call(tmp_path):
    trainer = climber()
    whole, first = s.fit(trainer, ROWS, epochs=9), s.fit(trainer, ROWS, epochs=3, run_dir=tmp_path)
    s.assert_same(s.fit(trainer, ROWS, epochs=6, state=first.state).state, whole.state)
    s.assert_same_run(s.fit(trainer, ROWS, epochs=9, run_dir=tmp_path), whole)
    s.assert_same(jt.load(tmp_path, trainer).model.params, jnp.bfloat16(1.009))


def test_a_constraint_in_half_precision_leaves_the_masters_their_digits():
    def capped(params, state):  # Keras's constraints see each variable in its own type
        return jax.tree.map(lambda a: jnp.minimum(a.astype(jnp.bfloat16), 1.125), params)

    trainer = climber()
    trainer = trainer.replace(model=trainer.model.replace(rules=Rules(constrain=capped)))
    s.assert_same(s.fit(trainer, ROWS, epochs=200).model.params, jnp.bfloat16(1.125))
