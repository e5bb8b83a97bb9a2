"""What several terms or microbatches share is computed once."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt
from jaxtrain.core.step.stages import Stages
from tests import support as s

DATA = s.amounts(8)


def test_rules_for_mu_share_one_forward_pass():
    calls = []

    def apply(params, x):
        calls.append(None)
        return s.affine(params, x)

    objective = jt.Objective(jt.losses.squared_error())
    for n in range(1, 6):
        objective = objective.add(
            f"t{n}", lambda c, n=n: n * c.output[:, 0] ** 2, jt.mu.balance(every=2, smoothing=0)
        )
    trainer = jt.Trainer(jt.from_function(apply, s.linear(1).params), objective, optax.sgd(0.01))
    state = trainer.init(s.KEY, DATA).replace(step=jnp.int32(1))
    calls.clear()
    state = s.step_once(trainer, DATA, state)[0]
    assert len(calls) == 2  # for the step, and for all of the rules
    x, out = np.c_[DATA["x"], np.ones(8)], s.logits_of(state.params, DATA["x"])[:, 0]
    ratio = np.linalg.norm((out - DATA["y"]) @ x) / np.linalg.norm(out @ x)
    s.assert_close([state.mu[f"t{n}"] for n in range(1, 6)], [ratio / n for n in range(1, 6)])


@pytest.mark.parametrize("combine", [None, jt.combiners.upgrad()])
def test_a_source_is_evaluated_once_under_accumulation(combine):
    calls = []

    def far(ctx):
        jax.debug.callback(lambda: calls.append(None))
        return ctx.output[:, 0] ** 2

    objective = jt.Objective(jt.losses.squared_error()).add("far", far, 0.5, on="far")
    trainer = s.regressor(combine=combine).replace(objective=objective)
    data = DATA | {"weight": s.weights(8), "far": s.amounts(5, seed=3)}
    whole, state = s.step_once(trainer, data), trainer.init(s.KEY, data)
    jax.effects_barrier()
    calls.clear()
    parts = s.step_once(trainer.replace(accumulate=4), data, state)
    jax.effects_barrier()
    assert len(calls) == 1
    s.assert_close(parts, whole)


def test_the_guard_holds_no_copy_of_the_state():
    params = [np.zeros((256, 256), np.float32)] * 4
    model = jt.from_function(
        lambda ws, x: jnp.linalg.multi_dot([jnp.tanh(x @ ws[0]), *ws[1:]]), params
    )
    trainer = jt.Trainer(
        model, jt.Objective(lambda c: (c.output**2).sum(1)), jt.optimizers.adam(0.1)
    )
    data = {"x": np.ones((2, 256), np.float32)}
    step = jax.jit(Stages.of(trainer).train, donate_argnums=0).lower(
        trainer.init(s.KEY, data), data
    )
    gradient = sum(array.nbytes for array in params)
    assert step.compile().memory_analysis().temp_size_in_bytes < 1.3 * gradient
