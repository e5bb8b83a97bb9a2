import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt
from tests import support as s

FAMILY = {
    "sgd": jt.optimizers.sgd,
    "momentum": jt.optimizers.sgd,
    "nesterov": functools.partial(jt.optimizers.sgd, nesterov=True),
    "rmsprop": jt.optimizers.rmsprop,
    "adam": jt.optimizers.adam,
    "amsgrad": jt.optimizers.amsgrad,
}


def follow(optimizer, params, grads):
    def step(carry, grad):
        updates, state = optimizer.update(grad, carry[1], carry[0])
        params = optax.apply_updates(carry[0], updates)
        return (params, state), params

    return jax.lax.scan(step, (params, optimizer.init(params)), grads)[1]


@pytest.mark.parametrize("name", FAMILY)
@pytest.mark.parametrize("variant", ["constant_lr", "step_lr_and_decay"])
def test_the_family_matches_the_reference(name, variant, x64):
    (case,) = [c for c in s.reference("optimizers")["cases"] if c["name"] == f"{name}/{variant}"]

    def arrays(steps):  # as a matrix, w is decayed by default
        return {
            "w": np.reshape([t["w"] for t in steps], (-1, 2, 2)),
            "b": np.array([t["b"] for t in steps]),
        }

    rate = jt.optimizers.step_decay(case["lr"][0], case["lr"][3] / case["lr"][0], every=3)
    momentum = {k: v for k, v in case["hyper"].items() if k == "momentum"}
    optimizer = FAMILY[name](rate, weight_decay=case["weight_decay"], **momentum)
    first = jax.tree.map(lambda a: a[0], arrays([case["initial"]]))
    found = follow(optimizer, first, arrays(case["grads"]))
    s.assert_close(found, arrays(case["weights"]), rtol=0, atol=1e-10)


@pytest.mark.usefixtures("standard_dtypes")
def test_adam_has_the_state_and_the_bits_of_optaxs():
    ours, theirs = jt.optimizers.adam(0.1), optax.adam(0.1)
    params, grads = jnp.ones(4), s.amounts(300)["x"]
    assert jax.tree.structure(ours.init(params)) == jax.tree.structure(theirs.init(params))
    s.assert_same(follow(ours, params, grads), follow(theirs, params, grads))


def test_a_mask_chooses_what_decays():
    optimizer = jt.optimizers.sgd(0.5, weight_decay=0.2, mask={"w": False, "b": True})
    params = {"w": jnp.ones((1, 1)), "b": jnp.ones(1)}
    found = follow(optimizer, params, jax.tree.map(lambda a: 0 * a[None], params))
    s.assert_close(found, {"w": 1.0, "b": 0.9})


def test_no_bias_decays_whatever_its_shape():
    import equinox as eqx
    from flax.linen import Partitioned

    def ones(layer):
        return jax.tree.map(jnp.ones_like, layer)

    convolutions = [eqx.nn.Conv(axes, 1, 4, 1, key=s.KEY) for axes in (1, 2, 3)]
    decayed = {
        "weights": [{"weight": ones(layer.weight)} for layer in convolutions],
        "unnamed": [jnp.ones((4, 1)), jnp.ones((1, 4)), jnp.ones((1, 1, 4, 1))],
        "boxed": {"kernel": Partitioned(jnp.ones((3, 1, 1)), (None,) * 3)},
        "bias_net": [jnp.ones((2, 4)), {"lora_b": jnp.ones((2, 4))}],
    }
    kept = {
        "layers": [ones(eqx.tree_at(lambda c: c.weight, layer, None)) for layer in convolutions],
        "attention": {"query_bias": jnp.ones((2, 4))},
        "unnamed": [jnp.ones((4, 1, 1))],
        "boxed": {"bias": Partitioned(jnp.ones((2, 4)), (None, None))},
        "listed": {"biases": [jnp.ones((1, 4))], "outBias": jnp.ones((1, 4))},
    }
    params, optimizer = (decayed, kept), jt.optimizers.sgd(0.5, weight_decay=0.2)
    found = follow(optimizer, params, jax.tree.map(lambda a: 0 * a[None], params))
    s.assert_close(found, jax.tree.map(lambda a: a[None], (optax.tree.scale(0.9, decayed), kept)))


def test_lookahead_pulls_back_and_restarts_the_fast_weights():
    optimizer = jt.optimizers.lookahead(optax.sgd(1.0), every=2, rate=0.25)
    assert follow(optimizer, jnp.zeros(()), -jnp.ones(5)).tolist() == [1, 0.5, 1.5, 1, 2]


def test_lookahead_trains_through_fit():
    data = s.amounts()
    inner = s.fit(s.regressor(), data, epochs=3).state.params
    ahead = s.fit(s.regressor(jt.optimizers.lookahead(optax.sgd(0.05), 3)), data, epochs=3)
    halfway = jax.tree.map(lambda a, b: (a + b) / 2, s.linear(1).params, inner)
    s.assert_close(ahead.model.params, halfway)
