import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt
from tests import support as s


def test_a_step_is_gradient_descent_on_the_weighted_sum():
    data, trainer = s.classes(), s.classifier(optimizer=optax.sgd(0.1), mu=0.3)
    params = jax.device_get(trainer.model.params)
    logits = s.logits_of(params, data["x"])
    error = (np.exp(s.log_softmax(logits)) - np.eye(3)[data["y"]]) / 50
    task = s.cross_entropy(logits, data["y"]).mean()
    l2 = (params["w"] ** 2).sum() + (params["b"] ** 2).sum()

    state, info = s.step_once(trainer, data)

    s.assert_close((info.terms, info.loss), ({"task": task, "l2": l2}, task + 0.3 * l2))
    s.assert_close(info.metrics["accuracy"], (logits.argmax(1) == data["y"]).mean())
    s.assert_close(state.params["w"], 0.94 * params["w"] - 0.1 * data["x"].T @ error)
    s.assert_close(state.params["b"], 0.94 * params["b"] - 0.1 * error.sum(0))
    assert state.step == 1


def test_steps_compose_with_scan_and_vmap_over_a_traced_mu():
    data = s.classes()

    def train(mu):
        trainer = s.classifier(s.noisy(), mu=jt.mu.warmup(mu, steps=2))
        step = lambda state, _: trainer.train_step(state, data)  # noqa: E731
        return jax.lax.scan(step, trainer.init(s.KEY, data), length=3)[0].params

    together = jax.jit(jax.vmap(train))(jnp.array([0.0, 0.5]))
    alone = s.fit(s.classifier(s.noisy(), mu=jt.mu.warmup(0.5, steps=2)), data, epochs=3)
    s.assert_close(jax.tree.map(lambda a: a[1], together), alone.state.params)
    assert s.differ(together["in"][0], together["in"][1])


def test_changing_mu_compiles_nothing(compilations):
    data, trainer = s.classes(), s.classifier()
    step = jax.jit(trainer.train_step)
    state, _ = step(trainer.init(s.KEY, data), data)
    state = state.replace(mu={"l2": 2})
    assert compilations
    compilations.clear()
    _, info = step(state, data)
    assert not compilations
    s.assert_close(info.loss, info.terms["task"] + 2 * info.terms["l2"])


def test_a_step_divides_by_the_mean_weight_that_init_saw():
    data, trainer = s.classes() | {"weight": s.weights()}, s.classifier(mu=0.0)
    batch = {name: rows[:2] for name, rows in data.items()}
    losses = s.cross_entropy(s.logits_of(trainer.model.params, batch["x"]), batch["y"])
    _, info = s.step_once(trainer, batch, trainer.init(s.KEY, data))
    s.assert_close(info.loss, (batch["weight"] * losses).mean() / data["weight"].mean())


def test_whole_weights_equal_repeated_rows_and_zero_drops_a_row():
    data, trainer = s.classes(), s.classifier()
    counts = np.arange(50) % 4
    repeated = {name: np.repeat(rows, counts, axis=0) for name, rows in data.items()}
    (loss, _), gradient = s.loss_and_gradient(trainer, data | {"weight": counts})
    (expected_loss, _), expected = s.loss_and_gradient(trainer, repeated)
    s.assert_close((loss, gradient), (expected_loss, expected))


@pytest.mark.parametrize(
    "poison",
    [
        lambda ctx: jnp.sqrt(-jnp.abs(ctx.output) - 1).sum(-1),
        lambda ctx: jnp.sqrt(-jnp.abs(ctx.params["in"]) - 1).sum(),
        lambda ctx: jnp.sqrt(-jnp.abs(ctx.features["hidden"]) - 1).sum(),
        lambda ctx: jnp.sqrt(-jnp.abs(ctx.apply(ctx.batch["x"])) - 1).sum(),
        lambda ctx: jnp.sqrt(-ctx.task() - 1),
    ],
)
def test_a_nan_at_mu_zero_is_reported_and_reaches_nothing(poison):
    data, clean = s.classes(), s.classifier(s.noisy())
    state, info = s.step_once(clean.replace(objective=clean.objective.add("bad", poison, 0)), data)
    expected, expected_info = s.step_once(clean, data)
    assert np.isnan(info.terms["bad"])
    assert info.finite
    s.assert_close((state.params, info.loss), (expected.params, expected_info.loss))


@pytest.mark.parametrize(
    "term",
    [
        lambda ctx: jnp.where(ctx.step == 1, jnp.nan, 0.0),  # the loss alone
        lambda ctx: jnp.sqrt(
            0 * ctx.output.sum() + jnp.where(ctx.step == 1, 0.0, 1.0)
        ),  # the gradient alone
    ],
)
def test_a_non_finite_step_changes_nothing_but_the_count(term):
    data, trainer = s.classes(), s.classifier(s.noisy(), average=jt.averages.exponential(0.9))
    trainer = trainer.replace(objective=trainer.objective.add("bad", term))
    step = jax.jit(trainer.train_step)
    before, first = step(trainer.init(s.KEY, data), data)
    after, second = step(before, data)
    assert (bool(first.finite), bool(second.finite), bool(second.applied)) == (True, False, False)
    s.assert_same(after, before.replace(step=2))


def test_a_large_gradient_is_finite_exactly_if_each_entry_is():
    """At parameters of 0 the loss is 0, and the gradient is the array ``slopes``."""

    @jax.custom_vjp
    def flat(w, slopes):
        return w.sum()

    flat.defvjp(lambda w, slopes: (w.sum(), slopes), lambda slopes, _: (slopes, 0 * slopes))
    model = jt.from_function(lambda w, x: x, np.zeros((2, 64, 256), np.float32))
    objective = jt.Objective(lambda ctx: flat(ctx.params, ctx.batch["x"][0]))
    trainer = jt.Trainer(model, objective, optax.sgd(1e-30))
    x = np.full((1, 2, 64, 256), 3e38, np.float32)  # their sum would overflow
    state, step = trainer.init(s.KEY, {"x": x}), jax.jit(trainer.train_step)
    for pair in [(3e38, -3e38), (np.inf, 0), (np.inf, -np.inf), (0, np.nan)]:
        x[0, 1, 63, -2:] = pair
        assert bool(step(state, {"x": x})[1].finite) == np.isfinite(pair).all()


def test_an_optimizer_is_traced_once_for_all_shapes_of_batch():
    traces = []
    counting = optax.stateless(lambda updates, params: traces.append(None) or updates)
    s.fit(s.regressor(optax.chain(counting, optax.sgd(0.01))), s.amounts(10), batch_size=4)
    assert len(traces) == 1


def test_a_term_can_veto_an_update():
    data, trainer = s.classes(), s.classifier()
    gate = jt.Term(lambda ctx: 0.0, veto=lambda ctx: ctx.step % 2 == 1)
    trainer = trainer.replace(objective=trainer.objective.add("gate", gate))
    vetoed, unvetoed = s.fit(trainer, data, epochs=4), s.fit(s.classifier(), data, epochs=2)
    assert vetoed.history["skipped"] == [0, 1, 0, 1]
    s.assert_close(vetoed.state.params, unvetoed.state.params)


def test_each_term_and_step_has_a_key_that_other_terms_do_not_move():
    def draws(*names):
        objective = jt.Objective(jt.losses.cross_entropy())
        for name in names:
            objective = objective.add(name, lambda ctx: jax.random.uniform(ctx.key), mu=0.0)
        return s.fit(jt.Trainer(s.noisy(), objective, optax.sgd(0.1)), s.classes()).history

    one, two = draws("a"), draws("b", "a")
    assert (one["train/a"], one["train/task"]) == (two["train/a"], two["train/task"])
    assert len({*two["train/a"], *two["train/b"]}) == 4


def test_all_terms_share_one_forward_pass():
    trainer = s.classifier()
    objective = trainer.objective.add("sd", jt.penalties.spectral_decoupling())
    trainer = trainer.replace(objective=objective.add("irm", jt.penalties.irm(2)))
    data = s.classes() | {"group": np.arange(50) % 2}
    state = trainer.init(s.KEY, data)
    assert str(jax.make_jaxpr(trainer.loss)(state.params, state, data)).count("dot_general") == 1


def test_bfloat16_computes_in_half_and_keeps_everything_else_in_float32():
    seen = set()

    def apply(params, x, train):
        seen.update((train, a.dtype.name) for a in (x @ params["w"], params["w"]))
        return s.affine(params, x)

    data, model = s.classes(), jt.from_function(apply, s.linear().params)
    half = s.fit(s.classifier(model, precision="bfloat16"), data, valid=data, batch_size=25)
    full = s.fit(s.classifier(), data, valid=data, batch_size=25)
    assert seen == {(True, "bfloat16"), (False, "float32")}
    assert {a.dtype.name for a in s.plain(half.state)} == {"float32", "int32", "uint32"}
    assert half.history["train/task"] != full.history["train/task"]
    s.assert_close(half.history["train/task"], full.history["train/task"], rtol=0.02)


def test_float64_survives_training_saving_and_loading(x64, tmp_path):
    x = np.random.default_rng(0).normal(size=(40, 4))
    truth = np.array([1 + 1e-11, -2, 0, 0.5])
    trainer = s.regressor(optax.sgd(0.2), preprocess=lambda batch: batch)
    s.fit(trainer, (x, x @ truth), epochs=150, batch_size=10, run_dir=tmp_path)
    model = jt.load(tmp_path, trainer).model
    np.testing.assert_allclose(model.params["w"][:, 0], truth, rtol=0, atol=1e-13)
    assert jt.predict(model, x).dtype == np.float64


def test_a_zero_weight_row_may_hold_a_missing_value():
    x, y = s.amounts().values()
    objective = jt.Objective(lambda ctx: (ctx.output[:, 0] - ctx.batch["aux"]) ** 2)
    data = {"x": x, "aux": np.where(y > 0, y, np.nan), "weight": y > 0}
    found = s.loss_and_gradient(s.regressor().replace(objective=objective), data)[1]
    s.assert_close(found, s.loss_and_gradient(s.regressor(), (x[y > 0], y[y > 0]))[1])
