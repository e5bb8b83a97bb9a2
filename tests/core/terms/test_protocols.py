"""Terms and controllers with state, written as a user would write them."""

import jax
import numpy as np
import optax
import pytest

import jaxtrain as jt
from tests import support as s


@pytest.mark.parametrize("accumulate", [1, 3])
def test_an_adversary_descends_its_term_while_a_negative_mu_makes_the_model_ascend(accumulate):
    adversary = jt.Term(
        lambda ctx: (ctx.term_params * ctx.output[:, 0] - ctx.batch["group"].astype(float)) ** 2,
        init_params=lambda ctx: 0.5,
        optimizer=optax.sgd(0.1),
    )
    objective = jt.Objective(jt.losses.squared_error(), 0.0).add("adversary", adversary, mu=-2.0)
    trainer = jt.Trainer(s.linear(1), objective, optax.sgd(1.0), accumulate=accumulate)
    data = s.amounts() | {"group": np.arange(50) % 2}
    output = s.logits_of(trainer.model.params, data["x"])[:, 0]
    error = 2 * (0.5 * output - data["group"])

    state, _ = s.step_once(trainer, data)

    s.assert_close(state.terms["adversary"].params, 0.5 - 0.1 * (error * output).mean())
    s.assert_close(state.params["b"], trainer.model.params["b"] + 2 * 0.5 * error.mean())


def test_frozen_arrays_travel_in_the_state():
    teacher = s.linear(1, seed=5).params
    match = jt.Term(
        lambda ctx: (ctx.output - s.affine(ctx.frozen, ctx.batch["x"]))[:, 0] ** 2, frozen=teacher
    )
    trainer = jt.Trainer(s.linear(1), jt.Objective(match), optax.sgd(0.2))
    state = s.fit(trainer, s.amounts(), epochs=100).state
    s.assert_same(state.terms["task"].frozen, teacher)
    s.assert_close(state.params, teacher, atol=1e-4)


def test_a_controller_can_ask_for_gradient_norms():
    def ratio(signals):
        return signals.grad_norm("task") / signals.grad_norm(signals.name), None

    trainer = s.classifier(mu=jt.Controller(ratio, lambda mu, memory, signals: ratio(signals)))
    data, params = s.classes(), jax.device_get(trainer.model.params)
    error = (np.exp(s.log_softmax(s.logits_of(params, data["x"]))) - np.eye(3)[data["y"]]) / 50
    task = np.linalg.norm(np.vstack([data["x"].T @ error, error.sum(0)]))
    expected = task / np.linalg.norm(2 * np.vstack([params["w"], params["b"]]))
    state, info = s.step_once(trainer, data)
    s.assert_close(info.mu["l2"], expected)
    moved = trainer.replace(model=trainer.model_at(state))
    s.assert_close(state.mu["l2"], moved.init(s.KEY, data).mu["l2"])


def test_a_term_checks_its_data_on_the_host():
    def check(batch, output, train):
        jt.require_rows(batch["age"] >= 0, "age", batch["age"], "is negative. Drop the row.")

    trainer = jt.Trainer(
        s.linear(), jt.Objective(jt.Term(lambda ctx: 0.0, check=check)), optax.sgd(1)
    )
    with pytest.raises(jt.DataError, match=r"'age' at row 8 holds -1, which is negative"):
        s.fit(trainer, s.classes() | {"age": 7 - np.arange(50)})
