import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt
from tests import support as s


@pytest.mark.parametrize("shape", ["linear", "exponential"])
@pytest.mark.parametrize("sign", [1, -1])
def test_warmup_matches_the_reference(shape, sign, x64):
    params, inputs, expected = s.penalty_case(f"warmup_{shape}")
    schedule = jt.mu.warmup(sign * params["target"], params["total_steps"], shape)
    s.assert_matches_reference(sign * schedule(np.array(inputs["t"])), expected["value"])


@pytest.mark.parametrize(
    ("mu", "expected"),
    [
        (0.5, [0.5] * 4),
        (jt.mu.warmup(3.0, steps=3), [1, 2, 3, 3]),
        (jt.mu.anneal(8.0, at_step=2), [1, 1, 8, 8]),
        (optax.linear_schedule(1.0, 0.0, 2), [1, 0.5, 0, 0]),
    ],
)
def test_each_step_uses_its_own_weight(mu, expected):
    history = s.fit(s.classifier(mu=mu), s.classes(), epochs=4).history
    s.assert_close(history["mu/l2"], expected)
    total = np.array(history["train/task"]) + np.multiply(expected, history["train/l2"])
    s.assert_close(history["train/loss"], list(total))


@pytest.mark.parametrize(
    ("task", "term", "expected"), [(2, 8, 0.025), (2, -8, 0.025), (2, 0, 0.1), (0, 8, 0.1)]
)
def test_relative_is_measured_once_and_keeps_its_sign(task, term, expected):
    objective = jt.Objective(lambda ctx: jnp.float32(task))
    objective = objective.add("term", lambda ctx: term + ctx.step, jt.mu.relative(0.1))
    history = s.fit(jt.Trainer(s.linear(), objective, optax.sgd(1.0)), s.classes()).history
    s.assert_close(history["mu/term"], [expected, expected])
