"""Terms and controllers with state, written as a user would write them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt
from tests import support as s


def group_risks(ctx, rows):
    member = ctx.batch["group"] == jnp.arange(3)[:, None]
    return (member * rows).sum(1) / member.sum(1)


def test_memory_gives_group_dro(x64):
    params, inputs, expected = s.penalty_case("group_dro")

    def update(ctx):
        risks = jax.lax.stop_gradient(group_risks(ctx, ctx.task()))
        return jax.nn.log_softmax(ctx.memory + params["eta"] * risks)

    worst = jt.Term(
        lambda ctx: jnp.exp(ctx.memory) @ group_risks(ctx, ctx.task()),
        init=lambda ctx: jnp.zeros(3),
        update=update,
    )
    objective = jt.Objective(jt.losses.cross_entropy(), task_weight=0.0).add("dro", worst)
    model = jt.from_function(lambda logits, x: logits[x], np.zeros((18, 3)))
    trainer, state = jt.Trainer(model, objective, optax.sgd(1.0)), None
    for given, wanted in zip(inputs["steps"], expected["steps"], strict=True):
        batch = {"x": np.arange(18), "y": given["labels"], "group": inputs["group"]}
        logits = jnp.array(given["logits"])
        state = (state or trainer.init(s.KEY, batch)).replace(params=logits)
        state, info = s.step_once(trainer, batch, state)
        s.assert_matches_reference(np.exp(state.terms["dro"].memory), wanted["q"])
        s.assert_matches_reference(info.loss, wanted["loss"])
        s.assert_matches_reference(logits - state.params, wanted["d_loss_d_logits"])


def test_apply_at_other_parameters_gives_mldg(x64):
    params, inputs, expected = s.penalty_case("mldg_sgd_inner")

    def meta(ctx):
        def risk(at, group):
            return group_risks(ctx, ctx.task(ctx.apply(ctx.batch["x"], at)))[group]

        total = 0.0
        for seen, held_out in inputs["pairs"]:
            slope = jax.lax.stop_gradient(jax.grad(risk)(ctx.params, seen))
            ahead = optax.tree.add_scale(ctx.params, -params["inner_lr"], slope)
            total += risk(ctx.params, seen) + params["beta"] * risk(ahead, held_out)
        return total / 3

    model = jt.from_function(s.affine, {"w": np.array(inputs["W"]), "b": np.array(inputs["b"])})
    objective = jt.Objective(jt.losses.cross_entropy(), task_weight=0.0).add("mldg", meta)
    batch = {"x": inputs["x"], "y": inputs["labels"], "group": inputs["group"]}
    (loss, _), gradient = s.loss_and_gradient(jt.Trainer(model, objective, optax.sgd(1.0)), batch)
    s.assert_matches_reference(loss, expected["loss"])
    s.assert_matches_reference(gradient["w"], expected["grad_W"])


@pytest.mark.parametrize("accumulate", [1, 3])
def test_an_adversary_descends_its_term_while_a_negative_mu_makes_the_model_ascend(accumulate):
    adversary = jt.Term(
        lambda ctx: (ctx.term_params * ctx.output[:, 0] - ctx.batch["group"]) ** 2,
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


def test_a_feedback_controller_finds_a_known_multiplier():
    # The least (p - 3)^2 with p^2 <= 1 is at p = 1, with the multiplier 2.
    ascent = jt.Controller(
        init=lambda signals: (1.0, None),
        update=lambda mu, _, signals: (mu * jnp.exp(0.05 * (signals.terms["size"] - 1)), None),
    )
    objective = jt.Objective(lambda ctx: (ctx.params - 3) ** 2)
    objective = objective.add("size", jt.penalties.l2(), mu=ascent)
    trainer = jt.Trainer(jt.from_function(lambda p, x: p * x, 0.0), objective, optax.sgd(0.05))
    state = s.fit(trainer, {"x": np.ones(400)}, batch_size=1, epochs=1).state
    s.assert_close((state.mu["size"], state.params), (2.0, 1.0), rtol=1e-3)


def test_a_controller_can_ask_for_gradient_norms():
    def ratio(signals):
        return signals.grad_norm("task") / signals.grad_norm(signals.name), None

    trainer = s.classifier(mu=jt.Controller(ratio, lambda mu, memory, signals: ratio(signals)))
    data, params = s.classes(), jax.device_get(trainer.model.params)
    error = (np.exp(s.log_softmax(s.logits_of(params, data["x"]))) - np.eye(3)[data["y"]]) / 50
    task = np.linalg.norm(np.vstack([data["x"].T @ error, error.sum(0)]))
    expected = task / np.linalg.norm(2 * np.vstack([params["w"], params["b"]]))
    state, info = s.step_once(trainer, data)
    s.assert_close((info.mu["l2"], state.mu["l2"]), (expected, expected))


def test_a_term_checks_its_data_on_the_host():
    def check(batch, output, train):
        jt.require_rows(batch["age"] >= 0, "age", batch["age"], "is negative. Drop the row.")

    trainer = jt.Trainer(
        s.linear(), jt.Objective(jt.Term(lambda ctx: 0.0, check=check)), optax.sgd(1)
    )
    with pytest.raises(jt.DataError, match=r"'age' at row 8 holds -1, which is negative"):
        s.fit(trainer, s.classes() | {"age": 7 - np.arange(50)})
