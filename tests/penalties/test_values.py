import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt
from tests import support as s


def penalty(term, logits, task=None, **batch):
    """The term's value at these logits, and its gradient by them."""
    model = jt.from_function(lambda params, x: params[x], np.asarray(logits, float))
    objective = jt.Objective(task or jt.losses.cross_entropy(), 0.0).add("penalty", term)
    trainer = jt.Trainer(model, objective, optax.sgd(1.0))
    (loss, _), gradient = s.loss_and_gradient(trainer, {"x": np.arange(len(logits)), **batch})
    return loss, gradient


@pytest.mark.parametrize(
    ("name", "term", "task"),
    [
        ("irm_full_binary", jt.penalties.irm(3), jt.losses.binary_cross_entropy()),
        ("irm_full_multiclass", jt.penalties.irm(3), None),
        ("irm_full_multiclass", jt.penalties.irm(5), None),  # two groups are absent
        ("irm_split_half", jt.penalties.irm(3, split=True), None),
        ("vrex", jt.penalties.vrex(3), None),
        ("vrex", jt.penalties.vrex(11), None),
        ("spectral_decoupling", jt.penalties.spectral_decoupling(), None),
    ],
)
def test_values_and_gradients_match_the_reference(name, term, task, x64):
    _, inputs, expected = s.penalty_case(name)
    order = np.arange(18).reshape(3, 6).T.ravel()  # groups interleaved, as shuffling leaves them
    logits, y, group = (np.array(inputs[key])[order] for key in ("logits", "labels", "group"))
    value, gradient = penalty(term, logits, task, y=y, group=group)
    s.assert_matches_reference(value, expected["penalty"])
    s.assert_matches_reference(gradient, np.array(expected["d_penalty_d_logits"])[order])


def test_training_as_in_the_irm_paper_matches_the_reference(x64):
    params, inputs, expected = s.penalty_case("irm_paper_training")

    def divided(mu):
        return jt.mu.anneal(mu / params["weight"], params["anneal_steps"], before=mu)

    objective = (
        jt.Objective(jt.losses.binary_cross_entropy(), task_weight=divided(1.0))
        .add("l2", jt.penalties.l2(), mu=divided(params["l2"]))
        .add("irm", jt.penalties.irm(2))
    )
    model = jt.from_function(s.affine, {"w": np.array(inputs["W"]), "b": np.array(inputs["b"])})
    data = {"x": inputs["x"], "y": inputs["labels"], "group": inputs["group"]}
    result = s.fit(jt.Trainer(model, objective, jt.optimizers.adam(params["lr"])), data, epochs=5)
    steps = expected["steps"]
    s.assert_matches_reference(result.history["train/loss"], [step["loss"] for step in steps])
    s.assert_matches_reference(result.history["train/irm"], [step["penalty"] for step in steps])
    s.assert_matches_reference(result.model.params["w"], steps[-1]["W"])


def test_split_irm_leaves_out_a_group_of_one_row():
    z, y = np.array([1.0, 2, 3, 4]), np.array([0.0, 1, 1, 0])
    slope = 2 * (z - y) * z
    term, task = jt.penalties.irm(3, split=True), jt.losses.squared_error()
    value, gradient = penalty(term, z, task, y=y, group=[0, 1, 0, 0])
    s.assert_close(value, (slope[0] + slope[3]) / 2 * slope[2])
    assert gradient[1] == 0


def test_irm_weighs_rows():
    z, y, weight = np.array([1.0, 2, 3, 4]), np.array([0.0, 1, 1, 0]), np.array([1, 3, 2, 0])
    slope = 2 * (z - y) * z
    batch = {"y": y, "group": [0, 0, 1, 1], "weight": weight}
    value, _ = penalty(jt.penalties.irm(2), z, jt.losses.squared_error(), **batch)
    s.assert_close(value, (((slope[0] + 3 * slope[1]) / 4) ** 2 + slope[2] ** 2) / 2)


def test_norms_and_selectors():
    params = {"w": np.array([[3.0], [-4], [0], [0]]), "b": np.array([2.0])}

    def measured(term):
        trainer = jt.Trainer(jt.from_function(s.affine, params), jt.Objective(term), optax.sgd(1))
        (loss, _), gradient = s.loss_and_gradient(trainer, s.amounts())
        return float(loss), gradient["w"][:, 0].tolist(), float(gradient["b"][0])

    assert measured(jt.penalties.l2()) == (29, [6, -8, 0, 0], 4)
    assert measured(jt.penalties.l1()) == (9, [1, -1, 0, 0], 1)
    assert measured(jt.penalties.l2(lambda path, array: array.ndim == 2)) == (25, [6, -8, 0, 0], 0)
    assert measured(jt.penalties.l1(lambda path, array: path == "b")) == (2, [0, 0, 0, 0], 1)
    with pytest.raises(ValueError, match=r"chose no parameter.*\['b', 'w'\]"):
        measured(jt.penalties.l2(lambda path, array: path == "kernel"))


def outputs(ctx):
    return ctx.output


def linear_case(inputs):
    model = jt.from_function(s.affine, {"w": np.array(inputs["W"]), "b": np.array(inputs["b"])})
    return model, {
        "x": np.array(inputs["x"]),
        "y": np.array(inputs["labels"]),
        "group": np.array(inputs["group"]),
    }


def alone(term, model, task=None):
    objective = jt.Objective(task or jt.losses.cross_entropy(), 0.0).add("term", term)
    return jt.Trainer(model, objective, optax.sgd(1.0))


@pytest.mark.parametrize("groups", [3, 5])  # coral has a formula for each
@pytest.mark.parametrize(
    ("name", "factory"), [("coral", jt.penalties.coral), ("mmd_gaussian", jt.penalties.mmd)]
)
def test_feature_penalties_match_the_reference(name, factory, groups, x64):
    _, inputs, expected = s.penalty_case(name)
    batch = {"y": np.zeros(18, int), "group": inputs["group"]}
    value, gradient = penalty(factory(groups, outputs), inputs["features"], **batch)
    s.assert_matches_reference(value, expected["penalty"])
    s.assert_matches_reference(gradient, expected["d_penalty_d_features"])


def test_mmd_keeps_its_accuracy_in_float32_far_from_the_origin():
    rng = np.random.default_rng(0)
    f = (rng.normal(size=(300, 8)) * 0.01 + rng.choice([-30, 30], (300, 1))).astype(np.float32)
    sign = np.resize([1, -1], 300) / 150
    differences = f[:, None].astype(float) - f[None]
    kernel = sign[:, None] * sign * np.exp(-1000 * (differences**2).sum(-1))
    batch = {"y": np.zeros(300, int), "group": sign > 0}
    value, gradient = penalty(jt.penalties.mmd(2, outputs, gammas=[1000]), f, **batch)
    s.assert_close(value, kernel.sum(), rtol=1e-4)
    expected = -4000 * (kernel[..., None] * differences).sum(1)
    s.assert_close(gradient, expected, atol=0.01 * np.abs(expected).max())


def test_group_dro_and_the_task_add_up_to_the_reference(x64):
    params, inputs, expected = s.penalty_case("group_dro")
    objective = jt.Objective(jt.losses.cross_entropy())
    objective = objective.add("dro", jt.penalties.group_dro(3, params["eta"]))
    model = jt.from_function(lambda logits, x: logits[x], np.zeros((18, 3)))
    trainer, state = jt.Trainer(model, objective, optax.sgd(1.0)), None
    for given, wanted in zip(inputs["steps"], expected["steps"], strict=True):
        batch = {"x": np.arange(18), "y": given["labels"], "group": inputs["group"]}
        logits = jnp.array(given["logits"])
        state = (state or trainer.init(s.KEY, batch)).replace(params=logits)
        state, info = s.step_once(trainer, batch, state)
        s.assert_matches_reference(np.exp(state.terms["dro"].memory.log_q), wanted["q"])
        s.assert_matches_reference(info.loss, wanted["loss"])
        s.assert_matches_reference(logits - state.params, wanted["d_loss_d_logits"])


def test_group_dro_follows_labels_that_come_and_go_in_a_stream():
    model = jt.from_function(lambda p, x: 0 * p + x, 0.0)
    objective = jt.Objective(outputs).add("dro", jt.penalties.group_dro(3, eta=np.log(3)))
    stream = [
        {"x": [1.0, 1.0, 0.0], "group": [70, 70, 90]},
        {"x": [1000.0, 0.0], "group": [-5, 90]},
    ]
    trainer, losses = jt.Trainer(model, objective, optax.sgd(1.0)), []
    watch = jt.Callback(on_step=lambda event: losses.append(event.logs["train/loss"]))
    memory = s.fit(trainer, stream, epochs=1, callbacks=[watch]).state.terms["dro"].memory
    assert memory.roster.labels.tolist() == [70, 90, -5]
    s.assert_close(
        (np.exp(memory.log_q), losses), (np.array([0.5, 0, 0.5]), [0.75, 1000]), atol=1e-4
    )


def test_fishr_matches_the_reference(x64):
    params, inputs, expected = s.penalty_case("fishr")

    def apply(params, x):
        return s.affine(params, params["f"][x]), {"f": params["f"][x]}

    head = {"w": jnp.array(inputs["W"]), "b": jnp.array(inputs["b"])}
    model = jt.from_function(apply, head | {"f": np.zeros((18, 4))}, features=True)
    trainer, state = alone(jt.penalties.fishr(3, "f", params["ema"]), model), None
    for given, wanted in zip(inputs["steps"], expected["steps"], strict=True):
        batch = {"x": np.arange(18), "y": given["labels"], "group": inputs["group"]}
        before = head | {"f": jnp.array(given["features"])}
        state = (state or trainer.init(s.KEY, batch)).replace(params=before)
        state, info = s.step_once(trainer, batch, state)
        s.assert_matches_reference(info.loss, wanted["penalty"])
        for name, key in {"f": "features", "w": "W", "b": "b"}.items():
            s.assert_matches_reference(
                before[name] - state.params[name], wanted[f"d_penalty_d_{key}"]
            )


@pytest.mark.parametrize("inner", ["sgd", "adam"])
def test_mldg_matches_the_reference_when_it_holds_out_the_same_group(inner, x64):
    params, inputs, expected = s.penalty_case(f"mldg_{inner}_inner")
    model, batch = linear_case(inputs)
    seen = batch["group"] != inputs["pairs"][0][1]
    # The reference sums over two pairs and divides by three groups.
    objective = jt.Objective(jt.losses.cross_entropy(), 0.0)
    objective = objective.add("seen", lambda ctx: jnp.where(seen, ctx.task(), 0))
    objective = objective.add(
        "mldg", jt.penalties.mldg(3, params["inner_lr"], inner), params["beta"] * 2 / 3
    )
    trainer = jt.Trainer(model, objective, optax.sgd(1.0))
    state, at = trainer.init(s.KEY, batch), jax.jit(jax.value_and_grad(trainer.loss, has_aux=True))
    found = [at(state.params, state.replace(step=step), batch) for step in range(20)]
    assert len({round(float(loss), 9) for (loss, _), _ in found}) == 3
    (loss, _), gradient = min(found, key=lambda pair: abs(pair[0][0] - expected["loss"]))
    s.assert_matches_reference(loss, expected["loss"])
    s.assert_matches_reference(gradient["w"], expected["grad_W"])


def test_vrex_training_with_an_optimizer_reset_matches_the_reference(x64):
    params, inputs, expected = s.penalty_case("vrex_training_adam_reset")
    model, data = linear_case(inputs)
    mu = jt.mu.resetting(jt.mu.anneal(params["weight"], params["anneal_steps"]))
    objective = jt.Objective(jt.losses.cross_entropy()).add("vrex", jt.penalties.vrex(3), mu)
    result = s.fit(jt.Trainer(model, objective, jt.optimizers.adam(params["lr"])), data, epochs=5)
    s.assert_matches_reference(result.history["train/loss"], [t["loss"] for t in expected["steps"]])
    s.assert_matches_reference(result.model.params["w"], expected["steps"][-1]["W"])


def test_dann_trains_its_discriminator_down_and_the_model_up():
    data, model = s.classes() | {"group": np.arange(50) % 2 * 7}, s.linear()
    term = jt.penalties.dann(2, outputs, hidden=[], optimizer=optax.sgd(0.1))
    trainer = alone(term, model)
    before = trainer.init(s.KEY, data).replace(mu={"term": 0.5})
    after, info = s.step_once(trainer, data, before)
    ((w, b),), f = jax.device_get(before.terms["term"].params), s.logits_of(model.params, data["x"])
    error = (np.exp(s.log_softmax(f @ w + b)) - np.eye(2)[np.arange(50) % 2]) / 50
    s.assert_close(info.terms["term"], s.cross_entropy(f @ w + b, np.arange(50) % 2).mean())
    s.assert_close(after.terms["term"].params[0][0], w - 0.1 * f.T @ error)
    s.assert_close(after.params["w"], model.params["w"] + 0.5 * data["x"].T @ error @ w.T)


def test_group_mixup_pairs_rows_around_a_ring_and_blends_their_losses():
    group = np.array([5, 5, 5, 1, 1, 9, 9, 9, 9])
    costs = np.random.default_rng(0).uniform(size=(9, 9))
    seen = []

    def task(ctx):  # the output is the blend of one-hot rows, so it shows partners and shares
        jax.debug.callback(seen.append, ctx.output)
        return (ctx.output * ctx.batch["y"]).sum(1)

    trainer = alone(
        jt.penalties.group_mixup(4, alpha=5.0), jt.from_function(lambda p, x: x + 0 * p, 0.0), task
    )
    _, info = s.step_once(trainer, {"x": np.eye(9), "y": costs, "group": group})
    blend = np.asarray(next(output for output in seen[::-1] if np.diag(output).max() < 1))
    partner = (blend * (1 - np.eye(9))).argmax(1)
    rings = [5, 6, 7, 0, 1, 3, 4, 3, 4], [3, 4, 3, 5, 6, 0, 1, 2, 0]
    assert partner.tolist() in rings
    assert len(set(np.diag(blend))) == 3
    s.assert_close(info.loss, (blend * (blend @ costs)).sum(1).mean())


@pytest.mark.parametrize(
    ("options", "reach"),
    [({}, 0.3), ({"step_size": 0.05, "steps": 4}, 0.2), ({"kl": True, "step_size": 0.2}, 0.3)],
)
def test_an_attack_on_a_linear_model_goes_straight_to_the_corner(options, reach):
    (x, y), model = s.amounts().values(), s.linear(1)
    trainer = alone(
        jt.penalties.adversarial(0.3, **options), model, jt.losses.binary_cross_entropy()
    )
    margin = np.sign(y) * s.logits_of(model.params, x)[:, 0]
    expected = np.logaddexp(0, reach * np.abs(model.params["w"]).sum() - margin).mean()
    s.assert_close(s.step_once(trainer, (x, y > 0))[1].loss, expected, rtol=2e-3)


def test_an_attack_keeps_within_bounds_and_leaves_integers_alone():
    model = jt.from_function(lambda p, x: p * x["amount"] + x["kind"].astype(float), 1.0)
    trainer = alone(jt.penalties.adversarial(0.5, bounds=(0, 1)), model, outputs)
    _, info = s.step_once(trainer, {"x": {"amount": [0.0, 0.9], "kind": [2, 2]}})
    s.assert_close(info.loss, 2.75)


@pytest.mark.parametrize(("classes", "temperature"), [(3, 2.0), (1, 2.0), (3, None)])
def test_distillation(classes, temperature):
    x, student = s.classes()["x"], s.linear(classes)
    teacher = s.linear(classes, seed=7).replace(
        preprocess_fn=lambda _, batch: {"x": 2 * batch["x"]}
    )
    t, z = s.logits_of(teacher.params, 2 * x), s.logits_of(student.params, x)
    expected = ((t - z) ** 2).mean()
    if temperature:
        t, z = (s.log_softmax(np.pad(a, [(0, 0), (int(classes == 1), 0)]) / 2) for a in (t, z))
        expected = 4 * (np.exp(t) * (t - z)).sum(1).mean()
    trainer = alone(jt.penalties.distillation(teacher, temperature), student, lambda ctx: 0.0)
    s.assert_close(s.step_once(trainer, {"x": x})[1].loss, expected)


def test_activation_and_input_gradient_penalties():
    (x, y), model = s.amounts().values(), s.linear(1)
    z, slope = s.logits_of(model.params, x)[:, 0], float((model.params["w"] ** 2).sum())
    metrics = {
        "square": jt.penalties.activation(outputs),
        "size": jt.penalties.activation(outputs, power=1),
        "of output": jt.penalties.input_gradient("output"),
        "of task": jt.penalties.input_gradient(),
    }
    task = ((z - y) ** 2).mean()
    expected = {"task": task, "square": (z**2).mean(), "size": np.abs(z).mean()}
    expected |= {"of output": slope, "of task": 4 * task * slope}
    s.assert_close(jt.evaluate(s.regressor(metrics=metrics), model, (x, y)), expected)


def test_a_penalty_that_runs_the_model_again_gives_the_task_that_pass():
    """Both tasks are 9 x^2."""
    model = jt.from_function(lambda w, x: (w * x, {"own": w * x}), 3.0, features=True)
    data = {"x": np.array([1.0, 2.0]), "y": np.zeros(2), "group": [0, 1]}
    metrics = {
        "slope": jt.penalties.input_gradient(),
        "attack": jt.penalties.adversarial(0.5, steps=1, step_size=1.0),
        "mldg": jt.penalties.mldg(2, inner_lr=0.01),
    }
    by_feature, by_output = (
        jt.evaluate(
            jt.Trainer(model, jt.Objective(task), optax.sgd(1), metrics=metrics), model, data
        )
        for task in (lambda ctx: ctx.features["own"] ** 2, lambda ctx: ctx.output**2)
    )
    s.assert_close(by_feature, by_output)
    s.assert_close([by_feature["slope"], by_feature["attack"]], [18**2 * 2.5, 9 * 4.25])


def test_a_head_that_the_task_shares_transforms_the_target_once():
    def halved(batch):
        return batch["y"] / 2

    task = jt.head(jt.losses.squared_error(), target=halved)
    metrics = {"again": jt.head(lambda ctx: ctx.task(), target=halved)}
    trainer = s.towards_ten(optax.sgd(1)).replace(objective=jt.Objective(task), metrics=metrics)
    assert jt.evaluate(trainer, trainer.model, s.ONE_ROW) == {"task": 25, "again": 25}


def test_distillation_with_a_class_that_both_models_rule_out():
    def model(*logits):
        ruled_out = jnp.array([0, 0, -jnp.inf])
        return jt.from_function(lambda w, x: x * (w + ruled_out)[None], np.array([*logits, 0.0]))

    teacher = jt.penalties.distillation(model(np.log(3), 0), temperature=1.0)
    objective = jt.Objective(jt.losses.cross_entropy()).add("teacher", teacher)
    trainer = jt.Trainer(model(0, 0), objective, optax.sgd(1.0))
    result = s.fit(trainer, (np.ones((1, 1)), [0]), epochs=1)
    s.assert_close(result.state.params, np.array([0.75, -0.75, 0]))


def test_distillation_follows_the_kind_of_its_loss():
    student, teacher = (jt.from_function(lambda w, x: w + x, np.float32(w)) for w in (0, 5))
    data = {"x": np.zeros((1, 3)), "y": np.ones((1, 3))}

    def value(loss, *temperature):
        objective = jt.Objective(loss).add("kd", jt.penalties.distillation(teacher, *temperature))
        return jt.evaluate(jt.Trainer(student, objective, optax.sgd(0.1)), student, data)["kd"]

    p = 1 / (1 + np.exp(-2.5))
    by_label = 4 * (p * np.log(2 * p) + (1 - p) * np.log(2 * (1 - p)))
    s.assert_close(value(jt.losses.binary_cross_entropy()), by_label)
    with pytest.raises(ValueError, match="Pass temperature=None"):
        value(jt.losses.squared_error())
    s.assert_close([value(jt.losses.squared_error(), given) for given in (None, 2.0)], [25, 0])


@pytest.mark.parametrize("rule", [jt.mu.balance(0.5), jt.mu.relative(0.5)])
@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_a_divergence_from_the_starting_model_starts_at_the_given_weight(rule, precision):
    model = jt.from_function(lambda w, x: x.astype(w.dtype) @ w, s.linear().params["w"])
    objective = jt.Objective(jt.losses.cross_entropy())
    objective = objective.add("kd", jt.penalties.distillation(model), rule)
    trainer = jt.Trainer(model, objective, optax.sgd(0.1), precision=precision)
    assert trainer.init(s.KEY, s.classes()).mu["kd"] == 0.5
