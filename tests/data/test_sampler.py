import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt
from jaxtrain.driver.stepping import training
from tests import support as s

RATE, START = 0.1, 2.0
LINE = jt.from_function(lambda p, x: p["w"] * x, {"w": jnp.float32(START)})


def squares(ctx):
    return ctx.output**2


def uniform(key):
    return {"x": jax.random.uniform(key, (4,))}


def by_model(key, model):
    """Four times 1 + w / 4, so that a run has a closed form."""
    return {"x": 1 + model(jnp.full(4, 0.25))}


def expected_w(steps, every, rate=RATE):
    w = START
    for step in range(steps):
        x = 1 + w / 4 if step % every == 0 else x  # noqa: F821
        w -= rate * 2 * w * x**2
    return w


ALONE = jt.Trainer(LINE, jt.Objective(squares), optax.sgd(RATE))
WITH_RIM = ALONE.replace(objective=ALONE.objective.add("rim", squares, 0.5, on="rim"))
FRESH, KEPT = jt.Sampler(uniform, steps=5), jt.Sampler(by_model, steps=5, every=3)


def batches_of(trainer, train, **options):
    seen = []
    watch = jt.Callback(on_step=lambda event: seen.append(event.batch()))
    return s.fit(trainer, train, callbacks=[watch], **options), seen


def test_training_follows_the_draws_and_a_source_keeps_its_own():
    options = {"sources": {"rim": jt.Sampler(uniform, every=4)}}
    result, seen = batches_of(WITH_RIM, FRESH, **options)
    own, rim = np.array([b["x"] for b in seen]), np.array([b["rim"]["x"] for b in seen])
    assert result.history["step"] == [5, 10]
    assert len(np.unique([own, rim])) == 4 * (10 + 3)
    np.testing.assert_array_equal(rim, rim[[0, 0, 0, 0, 4, 4, 4, 4, 8, 8]])
    factors = 1 - 2 * RATE * ((own**2).mean(1) + 0.5 * (rim**2).mean(1))
    s.assert_close(result.state.params["w"], START * factors.prod())


def test_a_draw_that_sees_the_model_is_kept_across_a_resume_and_a_second_call(tmp_path):
    whole = s.fit(ALONE, KEPT)
    s.assert_close(whole.state.params["w"], expected_w(10, 3))
    s.fit(ALONE, KEPT, max_steps=4, run_dir=tmp_path)
    s.assert_same_run(s.fit(ALONE, KEPT, run_dir=tmp_path), whole)
    half = s.fit(ALONE, KEPT, epochs=1).state
    s.assert_same(s.fit(ALONE, KEPT, epochs=1, state=half).state, whole.state)

    other = jt.Sampler(lambda key: {"x": jnp.zeros(4)}, steps=5, every=3)
    s.assert_same(s.fit(ALONE, other, state=half).state.params, half.params)  # no old points
    with pytest.raises(jt.RunDirectoryError, match="differs from this call in the sampler"):
        s.fit(ALONE, other, run_dir=tmp_path)
    with pytest.raises(jt.RunDirectoryError, match=r"steps and every.*'every': 3.*'every': 2"):
        s.fit(ALONE, jt.Sampler(by_model, steps=5, every=2), run_dir=tmp_path)


@pytest.mark.parametrize("mode", ["threads", "vmap"])
def test_a_sweep_draws_once_a_period(mode):
    calls = []

    def counted(key, model):
        jax.debug.callback(lambda w: calls.append(w), model.params["w"])
        return by_model(key, model)

    def build(key, rate):
        return ALONE.replace(optimizer=optax.sgd(rate))

    points, rates = jt.Sampler(counted, steps=5, every=3), [0.05, 0.1]
    options = {"key": s.KEY, "epochs": 2, "progress": False, "mode": mode}
    study = jt.sweep(build, points, over={"rate": rates}, **options)
    found = [member.result.state.params["w"] for member in study.members]
    s.assert_close(found, [expected_w(10, 3, rate) for rate in rates])
    jax.effects_barrier()
    assert len(calls) == 2 * (1 + 4)  # one to check the rows, then at steps 0, 3, 6 and 9


def test_devices_accumulation_and_donation_change_nothing(monkeypatch):
    monkeypatch.setattr(training, "_DONATED_BYTES", 0)
    result = s.fit(ALONE.replace(accumulate=2), KEPT, devices=jax.devices()[:2])
    s.assert_close(result.state.params["w"], expected_w(10, 3))


def test_an_epoch_may_be_longer_than_a_run_of_steps():
    long = jt.Sampler(by_model, steps=1030, every=3)
    assert s.fit(ALONE, long).history["step"] == [1030, 2060]


def test_validation_and_evaluation_draw_a_source_with_the_model_that_they_score():
    options = {"sources": {"rim": KEPT}}
    stop = jt.EarlyStopping(patience=1, monitor="valid/rim", mode="max")
    result = s.fit(WITH_RIM, FRESH, valid=FRESH, stop=stop, epochs=9, **options)
    assert (result.stop_reason, result.best_epoch) == ("early_stopping", 1)
    w, x = float(result.model.params["w"]), np.asarray(uniform(jax.random.key(0))["x"])
    expected = {"task": ((w * x) ** 2).mean(), "rim": (w * (1 + w / 4)) ** 2}
    s.assert_close({name: result.history[f"valid/{name}"][0] for name in expected}, expected)
    s.assert_close(jt.evaluate(WITH_RIM, result.model, FRESH, **options), expected)


def test_balance_weighs_a_source_against_a_drawn_task():
    rule = jt.mu.balance(every=1, smoothing=0.0)
    trainer = ALONE.replace(objective=ALONE.objective.add("rim", squares, rule, on="rim"))
    result, seen = batches_of(trainer, FRESH, sources={"rim": {"x": np.full(3, 0.5)}})
    s.assert_close(result.state.mu["rim"], (np.asarray(seen[-1]["x"]) ** 2).mean() / 0.25)


def test_check_finds_a_balance_beside_a_task_that_never_has_a_gradient():
    def findings(task, model):
        objective = jt.Objective(task).add("size", lambda c: (c.output - 1) ** 2, jt.mu.balance())
        checkup = jt.check(jt.Trainer(model, objective, optax.sgd(RATE)), {"x": np.ones(2)})
        return [finding[1:3] for finding in checkup.findings]

    assert findings(lambda ctx: 0 * ctx.output, LINE) == [("zero_gradient", "task")]
    assert findings(lambda ctx: ctx.batch["x"], LINE) == [("no_path", "task")]
    at_zero = LINE.replace(params={"w": jnp.float32(0)})
    assert ("no_path", "task") not in findings(squares, at_zero)  # it has one as soon as w moves


def test_a_pool_on_the_host_may_not_change_in_a_run_and_read_again_by_the_next():
    pool = np.zeros(4, np.float32)
    points = jt.Sampler(lambda key: {"x": jnp.asarray(pool)}, steps=1)
    refresh = jt.Callback(on_epoch_end=lambda event: pool.fill(event.epoch == 5))
    with pytest.raises(ValueError, match=r"has changed during the run.*draw\(key, model\)"):
        s.fit(ALONE, points, callbacks=[refresh], epochs=5)
    s.assert_close(s.fit(ALONE, points, epochs=1).state.params["w"], START * (1 - 2 * RATE))


def test_a_bad_draw_is_traced_to_its_step_and_row():
    def draw(key, model):
        return {"x": jnp.ones(4).at[2].set(jnp.sqrt(model.params["w"] - 1.2) * 0 + 1)}

    with pytest.raises(jt.NonFiniteError, match="row 2 of the step's batch") as caught:
        s.fit(ALONE, jt.Sampler(draw, steps=9, every=2))
    assert caught.value.step == 4  # w = 2 * 0.8 ** step is below 1.2 from step 3 on


def test_check_and_find_rate_take_a_sampler():
    found = jt.check(ALONE, KEPT, valid=FRESH)
    assert found.findings == []
    s.assert_close(found.terms["task"]["value"], (START * 1.5) ** 2)
    assert "batch_size=" in jt.check(ALONE, KEPT, batch_size=2).findings[0].message
    search = jt.find_rate(ALONE, FRESH, optax.sgd, key=s.KEY, least=1e-3, steps=30)
    assert 0.1 < search.high < 3  # the curvature is 2 / 3


def test_preprocessing_is_fitted_on_one_draw():
    trainer = ALONE.replace(preprocess=jt.preprocess.normalize())
    points = jt.Sampler(lambda key: {"x": jnp.array([1.0, 5.0])})
    assert s.fit(trainer, points, epochs=0).model(np.array([5.0])).tolist() == [START]
    with pytest.raises(ValueError, match="Scale the inputs within the model"):
        s.fit(trainer, KEPT)


def test_check_objects_to_lbfgs_unless_the_points_last_for_the_run(standard_dtypes):
    trainer = ALONE.replace(optimizer=optax.chain(optax.scale_by_lbfgs(1), optax.scale(-1.0)))
    (finding,) = jt.check(trainer, KEPT, epochs=2).findings
    assert finding.kind == "changing_loss"
    assert "the sampler draws other rows" in finding.message
    assert jt.check(trainer, jt.Sampler(by_model, steps=5, every=10), epochs=2).findings == []


@pytest.mark.parametrize(
    ("train", "options", "message"),
    [
        (uniform, {}, r"pass jt.Sampler\(draw, steps=100\)"),
        (FRESH, {"batch_size": 2}, "batch_size= does not apply.*draw that many rows"),
        (FRESH, {"shuffle": False}, "shuffle= does not apply"),
        (FRESH, {"reweight": jt.reweighting.by_function(lambda c, f: f)}, "return a 'weight'"),
        (FRESH, {"valid": {"far": KEPT}}, "the validation set 'far' depends on the model"),
        (jt.Sampler(lambda key: jnp.ones(4)), {}, "bare array"),
        (jt.Sampler(lambda key: {"x": jnp.full(4, jnp.nan)}), {}, "'x' at row 0"),
        (jt.Sampler(lambda key: {"x": np.random.default_rng().random(4)}), {}, "numpy.random"),
    ],
)
def test_what_cannot_work_is_refused(train, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        s.fit(ALONE, train, **options)


def test_a_balance_whose_term_starts_without_a_gradient_resumes(tmp_path):
    objective = jt.Objective(jt.losses.squared_error()).add("size", squares, jt.mu.balance())
    trainer = jt.Trainer(LINE.replace(params={"w": jnp.float32(0)}), objective, optax.sgd(RATE))
    for epochs in (1, 2):
        result = s.fit(trainer, (np.ones(2), np.ones(2)), epochs=epochs, run_dir=tmp_path)
    s.assert_close(result.model.params["w"], 2 * RATE + RATE * (2 - 8 * RATE))
