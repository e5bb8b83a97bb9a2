"""`prepare`, `let` and `teacher`, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt
from tests import support as s
from tests.support import ONE_ROW, towards_ten

pytestmark = pytest.mark.usefixtures("standard_ranks")
SQUARES = jt.Objective(jt.losses.squared_error())


def doubled(key, batch):
    return {"x": batch["point"], "y": 2 * batch["point"].sum(1)}


@pytest.mark.parametrize("as_stream", [False, True])
def test_prepare_makes_the_batch_in_training_and_evaluation(as_stream):
    points = s.amounts()["x"] + 3
    data = list(jt.batches({"point": points}, 50)) if as_stream else {"point": points}
    trainer = s.regressor(prepare=doubled, preprocess=jt.preprocess.normalize())
    result = s.fit(trainer, data, valid=data, epochs=1)
    x, y = (points - points.mean(0)) / points.std(0), 2 * points.sum(1)
    before, after = (
        np.mean((s.logits_of(m.params, x)[:, 0] - y) ** 2) for m in (trainer.model, result.model)
    )
    s.assert_close(
        [result.history["train/task"][0], result.history["valid/task"][0]], [before, after]
    )
    s.assert_close(result.model(points), s.logits_of(result.model.params, x), atol=1e-5)
    assert jt.check(trainer, data).ok


def test_a_source_is_prepared_with_a_new_key_in_each_step():
    source = jt.Source(
        {"n": np.zeros(4)}, 2, prepare=lambda key, b: {"x": jax.random.uniform(key, b["n"].shape)}
    )
    trainer = towards_ten(optax.sgd(0.1)).replace(
        objective=SQUARES.add("draw", lambda ctx: ctx.batch["x"], on="more")
    )
    history = s.fit(trainer, ONE_ROW, valid=ONE_ROW, sources={"more": source}, epochs=3).history
    assert (len(set(history["train/draw"])), len(set(history["valid/draw"]))) == (3, 1)


def test_a_prepare_that_is_not_a_function_of_its_key_is_refused():
    widths = iter(range(1, 99))
    trainer = towards_ten(optax.sgd(0.1)).replace(
        prepare=lambda key, b: b | {"pad": jnp.zeros((1, next(widths)))}
    )
    with pytest.raises(ValueError, match="other shapes"):
        s.fit(trainer, ONE_ROW)
    with pytest.raises(ValueError, match="other shapes"):
        on_a_source(ONE_ROW, trainer.prepare)


def on_a_source(rows, prepare):
    objective = SQUARES.add("seen", lambda ctx: ctx.batch["x"], on="more")
    trainer = towards_ten(optax.sgd(0.1)).replace(objective=objective)
    sources = {"more": jt.Source(rows, prepare=prepare)}
    return jt.evaluate(trainer, trainer.model, ONE_ROW, sources=sources)["seen"]


def test_prepare_loses_nothing_in_silence():
    pixels = {"x": np.uint8([3]), "mask": [2.0]}
    assert on_a_source(pixels, lambda key, b: b | {"x": b["x"] - 64 * b["mask"]}) == -125
    with pytest.raises(ValueError, match="reads 'mask'"):
        on_a_source(pixels, lambda key, b: {**b})
    trainer = towards_ten(optax.sgd(0.1)).replace(prepare=lambda key, b: {n: b[n] for n in "xy"})
    with pytest.raises(ValueError, match="drops the row weights"):
        on_a_source(ONE_ROW | {"weight": [2.0]}, trainer.prepare)
    with pytest.raises(ValueError, match="'offset' would have no effect"):
        jt.evaluate(trainer, trainer.model, ONE_ROW | {"offset": [2.0]})
    counting = trainer.replace(objective=jt.Objective(jt.losses.poisson()))
    with pytest.raises(jt.DataError, match="row 49999 holds -1"):
        s.fit(counting, {"x": np.zeros(50_000), "y": 49_998.0 - np.arange(50_000)})


def test_a_prepare_that_names_its_keys_can_be_reweighted():
    def own_keys(key, batch):
        return {name: batch[name] for name in batch.keys() & {"x", "y", "weight"}}

    halved = jt.reweighting.by_function(lambda ctx, factors: factors / 2)
    result = s.fit(towards_ten(optax.sgd(0.25)).replace(prepare=own_keys), ONE_ROW, reweight=halved)
    assert result.model.params == pytest.approx(5 + 5 / 4)


def test_row_weights_are_followed_through_a_let():
    def task(reduce, **metrics):
        objective = jt.Objective(lambda ctx: ctx.features["loss"]).let("loss", reduce)
        trainer = towards_ten(optax.sgd(0.1)).replace(objective=objective, metrics=metrics)
        data = {"x": [0.0, 0.0], "y": [1.0, 5.0], "weight": [3.0, 1.0]}
        return jt.evaluate(trainer, trainer.model, data)["task"]

    assert task(lambda ctx: ctx.reduce(ctx.batch["y"] - ctx.output)) == 2
    with pytest.raises(ValueError, match="does not read the row weights"):
        task(lambda ctx: (ctx.batch["y"] - ctx.output).mean(), mae=jt.metrics.mae())


def test_terms_share_one_draw_and_gradients_flow_through_it():
    objective = jt.Objective(lambda ctx: (ctx.features["z"] - 10) ** 2)
    objective = objective.let("noise", lambda ctx: jax.random.normal(ctx.key, (1,)))
    objective = objective.let("z", lambda ctx: ctx.output + ctx.features["noise"])
    trainer = towards_ten(optax.sgd(0.25)).replace(
        objective=objective, metrics={"noise": lambda ctx: ctx.features["noise"]}
    )
    result = s.fit(trainer, ONE_ROW, epochs=1)
    assert result.model.params == pytest.approx((10 - result.history["train/noise"][0]) / 2)


def test_a_penalty_that_recomputes_the_task_recomputes_the_lets_that_it_reads():
    objective = jt.Objective(lambda ctx: ctx.features["error"] ** 2)
    objective = objective.let("error", lambda ctx: ctx.output - ctx.batch["y"])
    model, slope = jt.from_function(lambda w, x: w * x, 3.0), jt.penalties.input_gradient()
    trainer = jt.Trainer(model, objective.add("slope", slope), optax.sgd(0.1))
    assert jt.evaluate(trainer, model, ONE_ROW)["slope"] == (2 * 3 * 10) ** 2
    within = objective.add("slope", jt.head(slope, target="y"))
    with pytest.raises(ValueError, match="that let is not computed here"):
        jt.evaluate(trainer.replace(objective=within), model, ONE_ROW)


def test_a_let_that_sums_up_the_batch_is_the_same_under_accumulation():
    objective = SQUARES.let("mean", lambda ctx: ctx.output.mean()).add(
        "spread", lambda ctx: (ctx.output[:, 0] - ctx.features["mean"]) ** 2
    )
    whole, parts = (
        s.fit(s.regressor(accumulate=n).replace(objective=objective), s.amounts()) for n in (1, 5)
    )
    s.assert_close(parts.model.params, whole.model.params)


@pytest.mark.usefixtures("standard_ranks")
@pytest.mark.parametrize("mixed", [lambda z: z @ z.T, lambda z: z.mean(0)])
def test_a_let_whose_first_axis_only_looks_like_the_rows_sees_the_whole_batch(mixed):
    x = np.random.default_rng(0).normal(size=(4, 4))
    objective = jt.Objective(lambda ctx: ((ctx.output - ctx.features["mixed"]) ** 2).mean(1))
    objective = objective.let("mixed", lambda ctx: mixed(ctx.output))
    trainer = jt.Trainer(
        jt.from_function(jnp.multiply, 1.0), objective, optax.sgd(0.1), accumulate=2
    )
    history = s.fit(trainer, {"x": x}, epochs=1, shuffle=False).history
    s.assert_close(history["train/task"][0], np.mean((x - mixed(x)) ** 2))


def test_a_let_that_is_read_too_early_or_named_twice_is_refused():
    early = SQUARES.let("a", lambda ctx: ctx.features["b"]).let("b", lambda ctx: ctx.output)
    with pytest.raises(ValueError, match="'a' needs the key 'b'"):
        s.fit(s.regressor().replace(objective=early), s.amounts())
    with pytest.raises(ValueError, match="already used"):
        early.let("a", lambda ctx: 0)
    trainer = s.classifier(s.noisy())
    with pytest.raises(ValueError, match="already has a feature 'hidden'"):
        s.fit(
            trainer.replace(objective=trainer.objective.let("hidden", lambda ctx: 0)), s.classes()
        )


def test_a_mean_teacher_is_the_average_from_before_the_step(tmp_path):
    objective = SQUARES.let("slow", jt.teacher(jt.averages.equal()))
    objective = objective.add("agree", lambda ctx: (ctx.output - ctx.features["slow"]) ** 2)
    trainer, seen, w = towards_ten(optax.sgd(0.1)).replace(objective=objective), [], 0.0
    for _ in range(5):
        w -= 0.2 * (w - 10) + 0.2 * (w - (np.mean(seen) if seen else 0))
        seen.append(w)
    first = s.fit(trainer, ONE_ROW, epochs=2, run_dir=tmp_path)
    assert s.fit(trainer, ONE_ROW, epochs=5, run_dir=tmp_path).model.params == pytest.approx(w)
    assert s.fit(trainer, ONE_ROW, epochs=3, state=first.state).model.params == pytest.approx(w)
    assert jt.check(trainer, ONE_ROW).ok


def test_a_fixed_teacher_has_its_own_statistics_also_in_a_sweep():
    data, teacher = s.classes(), s.noisy()
    wanted = np.mean(
        np.tanh(data["x"] @ np.asarray(teacher.params["in"])) @ np.asarray(teacher.params["out"])
    )

    def build(key):
        trainer = s.classifier(s.noisy(), metrics={"taught": lambda ctx: ctx.features["t"].mean(1)})
        return trainer.replace(objective=trainer.objective.let("t", jt.teacher(teacher)))

    (member,) = jt.sweep(build, data, valid=data, key=s.KEY, epochs=3, progress=False).members
    s.assert_close(
        member.result.history["train/taught"] + member.result.history["valid/taught"], [wanted] * 6
    )
