import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest
import xgboost

import jaxtrain as jt
from jaxtrain.boosting import Trees
from jaxtrain.boosting.forest import Forest
from tests import support as s

IDENTITY = jt.from_function(lambda params, margins: margins, {})
PLAIN = jt.Trainer(IDENTITY, jt.Objective(jt.losses.poisson()), optax.sgd(0.0))


def policies(rows=250, seed=0):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame({"age": rng.normal(size=rows), "car": rng.choice(list("abcde"), rows)})
    rate = np.exp(0.5 * x.age + x.car.isin(["a", "d"]))
    lost = rng.random(rows) < 0.2
    x.loc[lost, "age"], exposure = np.nan, rng.uniform(0.2, 1, rows)
    y = rng.poisson(exposure * rate * np.where(lost, 3, 1))
    return {"x": x, "y": y, "exposure": exposure, "weight": s.weights(rows)}


def network(columns=2):
    def apply(params, margins, key=None):
        hidden = jnp.tanh(margins @ params["in"])
        hidden = hidden if key is None else s.dropped(key, hidden, 0.8)
        return hidden @ params["out"]

    rng = np.random.default_rng(0)
    return jt.from_function(apply, {"in": rng.normal(size=(columns, 3)), "out": np.ones(3)})


def boost(trainer, data, trees, **options):
    options = {"key": s.KEY, "epochs": 2, "progress": False} | options
    return jt.boosting.fit(trainer, data, trees=trees, **options)


@pytest.fixture
def rounds(monkeypatch):
    """What each round's trees were fitted to, and the margins before it."""
    seen, grow = [], Forest.grow

    def watched(self, gradient, curvature, rate):
        seen.append((gradient.copy(), curvature.copy(), rate, self.margins(0)))
        grow(self, gradient, curvature, rate)

    monkeypatch.setattr(Forest, "grow", watched)
    return seen


@pytest.mark.parametrize(("rescale", "size", "batch_size"), [(False, 2, None), (True, 0, 64)])
def test_an_identity_network_is_xgboosts_poisson_boosting(rescale, size, batch_size):
    """The deviance is twice XGBoost's loss, so its two settings in those units are doubled."""
    train, new = policies(), policies(40, seed=1)
    ours = {"max_depth": 2, "lambda": 2 * size, "min_child_weight": 2 * size}
    trees = Trees(learning_rate=0.3, params=ours, rescale=rescale)
    model = boost(PLAIN, train, trees, epochs=8, batch_size=batch_size).model

    def matrix(data):
        options = {"weight": data["weight"], "base_margin": np.log(data["exposure"])}
        x = data["x"].astype({"car": "category"})
        return xgboost.DMatrix(x, data["y"], enable_categorical=True, **options)

    theirs = ours | {"lambda": size, "min_child_weight": size, "eta": 0.3, "max_delta_step": 0}
    booster = xgboost.train(theirs | {"objective": "count:poisson"}, matrix(train), 8)
    s.assert_close(jt.expected(PLAIN, model, new), booster.predict(matrix(new)), 1e-4)


def test_slopes_are_those_of_the_whole_objective_without_dropout(rounds):
    data = policies(50)
    data["y"] = data["y"] > 0
    objective = jt.Objective(jt.losses.bernoulli()).add("calm", lambda ctx: ctx.output**2, 0.3)
    trainer = jt.Trainer(network(), objective, optax.sgd(0.0))
    boost(trainer, data, Trees(2, 0.3), batch_size=20)
    gradient, curvature, _, margins = rounds[1]
    assert margins.any(0).all()

    params = jax.tree.map(np.asarray, trainer.model.params)
    hidden = np.tanh(margins @ params["in"])
    output, slope = hidden @ params["out"], (1 - hidden**2) * params["out"] @ params["in"].T
    p = 1 / (1 + np.exp(-output) / data["exposure"])
    first = (data["weight"] * (p - data["y"] + 0.6 * output))[:, None] * slope
    second = (data["weight"] * (p * (1 - p) + 0.6))[:, None] * slope**2
    size = second.mean(0)
    s.assert_close((gradient, curvature), (first / size, second / size), 1e-4, 1e-5)


def test_several_outputs_have_the_curvature_of_each_column(rounds):
    data = s.classes(30)
    boost(s.classifier(s.linear(3, inputs=2)), data, Trees(2, rescale=False, warmup_epochs=2))
    gradient, curvature, _, margins = rounds[1]
    params = s.linear(3, inputs=2).params
    p, w = np.exp(s.log_softmax(s.logits_of(params, margins))), np.asarray(params["w"])
    wanted = (p - np.eye(3)[data["y"]]) @ w.T, p @ (w**2).T - (p @ w.T) ** 2
    s.assert_close((gradient, curvature), wanted, 1e-4, 1e-5)


def test_every_row_reaches_the_trees_once_and_warming_up_holds_the_network(rounds):
    trainer, seen = PLAIN.replace(model=network(), optimizer=jt.optimizers.adam(0.1)), []
    trees = Trees(2, 0.1, every=2, rounds=2, warmup_epochs=1, warmup_rate=0.5)
    watch = jt.Callback(on_epoch_end=lambda event: seen.append(event.state.params))
    result = boost(trainer, policies(45), trees, batch_size=10, callbacks=[watch])
    assert result.history["rounds"] == [3, 9]
    s.assert_close(result.history["learning_rate"], [0, 0.1])
    assert [rate for _, _, rate, _ in rounds] == [0.5] * 3 + [0.1] * 6
    used = np.array([curvature[:, 0] > 0 for _, curvature, _, _ in rounds])
    assert used.sum(1).tolist() == [20, 20, 5, 20, 20, 20, 20, 5, 5]
    assert (used[:3].sum(0) == 1).all()
    assert (used[3::2].sum(0) == 1).all()
    s.assert_same(seen[0], trainer.model.params)
    assert s.differ(seen[1], seen[0])


def test_it_stops_early_resumes_exactly_and_loads(tmp_path):
    train, valid = policies(90), policies(60, seed=1)
    trainer = PLAIN.replace(model=network(), optimizer=jt.optimizers.adam(0.02))
    trees = Trees(2, 0.15, {"subsample": 0.7, "max_depth": 3}, every=2)
    plan = jt.Validation(valid, keep_predictions=True)
    options = {"valid": plan, "epochs": 30, "batch_size": 30, "stop": jt.EarlyStopping(patience=2)}
    options["reweight"] = jt.reweighting.by_label(0.01)
    whole = boost(trainer, train, trees, **options)
    assert whole.stop_reason == "early_stopping"
    best = whole.best_epoch - 1
    assert whole.model.trees.num_boosted_rounds() == whole.history["rounds"][best] == 2 * best + 2
    s.assert_same(whole.predictions["valid"], jt.predict(whole.model, valid["x"]))
    found = jt.evaluate(trainer, whole.model, valid)["task"]
    assert found == pytest.approx(whole.history["valid/task"][best], 1e-5)

    for steps in (1, 4, 3 * whole.best_epoch + 2, None):
        resumed = boost(trainer, train, trees, run_dir=tmp_path, max_steps=steps, **options)
    s.assert_same(resumed.state, whole.state)
    np.testing.assert_equal(s.untimed(resumed.history), s.untimed(whole.history))
    for model in (resumed.model, jt.boosting.load(tmp_path, trainer).model):
        s.assert_same(jt.predict(model, valid["x"]), jt.predict(whole.model, valid["x"]))
    with pytest.raises(jt.RunDirectoryError, match=r"jt\.boosting\.load"):
        jt.load(tmp_path, trainer)
    with pytest.raises(jt.RunDirectoryError, match="set-up has changed"):
        boost(trainer, train, Trees(2, 0.2), run_dir=tmp_path, **options)


def test_new_rows_are_read_by_name_and_by_label():
    train = policies()
    trees = Trees(params={"monotone_constraints": {"age": 1}})
    model, x = boost(PLAIN, train, trees, epochs=3).model, train["x"].iloc[:40]
    wanted = model(x)
    assert set(model.trees.get_score()) == {"age", "car"}
    rows, plain = (x, train["y"][:40]), jt.Objective(jt.losses.squared_error())
    unexposed = dataclasses.replace(model, network=model.network.replace(row_keys=()))
    losses = jt.row_losses(PLAIN.replace(objective=plain), unexposed, [list(rows)])
    s.assert_close(losses, (np.ravel(wanted) - rows[1]) ** 2)
    with pytest.raises(ValueError, match="same pandas index in different orders"):
        jt.evaluate(PLAIN, model, (x[::-1], pd.Series(train["y"][:40])))
    other = x.astype({"age": "Float64", "car": pd.CategoricalDtype(list("zedcba"))}).assign(id=1)
    s.assert_same(model(other[["id", "car", "age"]]), wanted)
    s.assert_same(model(x[x.car == "d"]), wanted[(x.car == "d").to_numpy()])
    assert np.isfinite(model(pd.DataFrame({"age": [None], "car": [None]}))).all()
    for bad, message in [
        (x.assign(car=["a"] * 39 + ["A"]), "'x/car' at row 39 holds 'A', which is no category"),
        (x.assign(age=[1] * 39 + ["?"]), "'x/age' at row 39 holds '[?]', which is not a number"),
        (x.assign(age=np.inf), "row 0 holds inf"),
        (x[["age"]], r"lacks the columns \['car'\]"),
        (np.ones((3, 2)), "as a pandas DataFrame"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            model(bad)


def test_reconstruction_with_missing_values_on_both_sides():
    x = np.random.default_rng(0).normal(size=(200, 1)) * [1, 2, 3]
    x[::7, 1] = np.nan
    objective = jt.Objective(jt.losses.reconstruction(np.nanstd(x, axis=0)))
    trainer = jt.Trainer(s.linear(3, inputs=1), objective, jt.optimizers.adam(0.1))
    result = boost(trainer, (x, x), Trees(learning_rate=0.5, curvature=False), epochs=60)
    scores = jt.row_losses(trainer, result.model, ([[1, np.nan, 3], [1, 2, -3]],) * 2)
    assert scores[0] < 0.05 < 0.5 < scores[1]


def test_what_cannot_work_is_explained():
    data = policies(20)
    with pytest.raises(ValueError, match=r"margins, \[rows, 3\], not the raw"):
        boost(PLAIN.replace(model=network()), data, Trees(3))
    with pytest.raises(ValueError, match="preprocess="):
        boost(PLAIN.replace(preprocess=jt.preprocess.normalize()), data, Trees())
    with pytest.raises(ValueError, match="combine="):
        boost(PLAIN.replace(combine=jt.combiners.upgrad()), data, Trees())
    with pytest.raises(ValueError, match=r"Trees\(learning_rate=\)"):
        Trees(params={"eta": 0.1})
    with pytest.raises(TypeError, match="all rows at once"):
        boost(PLAIN, [data], Trees())
    straight = jt.Objective(lambda ctx: jnp.abs(ctx.output[:, 0] - ctx.batch["y"].astype(float)))
    with pytest.raises(ValueError, match=r"curvature=False"):
        boost(PLAIN.replace(objective=straight), (data["x"], data["y"]), Trees())
    flat = jt.from_function(lambda params, margins: jax.nn.relu(margins), {})
    with pytest.raises(ValueError, match="Use tanh"):
        boost(PLAIN.replace(model=flat), data, Trees())


def test_subsample_draws_that_share_of_rows_anew_for_each_tree():
    data, trainer = (
        s.amounts(2000),
        PLAIN.replace(objective=jt.Objective(jt.losses.squared_error())),
    )
    model = boost(trainer, (data["x"], data["y"]), Trees(params={"subsample": 0.3}), epochs=4).model
    rows = model.trees.trees_to_dataframe().query("Node == 0").Cover
    assert rows.nunique() > 1
    np.testing.assert_allclose(rows, 600, atol=4 * np.sqrt(2000 * 0.3 * 0.7))
    with pytest.raises(ValueError, match="subsample must be"):
        Trees(params={"subsample": 70})


def test_the_scale_of_the_targets_does_not_matter():
    data, trainer = s.amounts(200), PLAIN.replace(objective=jt.Objective(jt.losses.squared_error()))
    small, large = (boost(trainer, (data["x"], k * data["y"]), Trees()).model for k in (1, 2**17))
    assert np.std(small(data["x"])) > 0.2
    s.assert_close(large(data["x"]) / 2**17, small(data["x"]), atol=1e-5)


def test_a_stiff_gap_between_groups_is_not_overshot_and_dann_trains():
    data = policies()
    data["group"] = data["x"].car.isin(["a", "d"]).to_numpy()

    def gap(ctx):
        output, inside = ctx.output[:, 0], ctx.batch["group"]
        return (output.mean(where=inside) - output.mean(where=~inside)) ** 2

    dann = jt.penalties.dann(2, lambda ctx: ctx.output, hidden=[2])
    objective = PLAIN.objective.add("gap", gap, 100.0).add("dann", dann, 1e-3)
    history = boost(PLAIN.replace(objective=objective), data, Trees(), epochs=15).history
    assert max(history["train/loss"][1:]) < history["train/loss"][0]
    assert max(history["train/gap"]) < 0.01


def test_a_polars_table_keeps_its_names_and_its_dates_are_no_numbers():
    x = pl.DataFrame({"age": [1.0, None, 3.0, 4.0], "area": [0, 1, 0, 1]})
    model = boost(PLAIN, (x, np.arange(4)), Trees(columns=1), epochs=1).model
    with pytest.raises(ValueError, match="column 'area' where the training data had 'age'"):
        model(x["area", "age"])
    with pytest.raises(jt.DataError, match="'x/area' at row 0 holds 1970-01-01"):
        model(x.cast({"area": pl.Date}))


def test_one_rare_claim_moves_its_leaf_by_one_and_not_by_its_newton_step():
    x, y = np.arange(1000.0), 1.0 * (np.arange(1000) == 999)
    rare = PLAIN.replace(model=jt.from_function(lambda bias, m: m[:, 0] + bias, np.log(y.mean())))
    model = boost(rare, (x, y), Trees(params={"max_bin": 1024}), epochs=1).model
    s.assert_close(model.encode(x).max(), 1.0)


def test_xgboost_alone_reads_a_frame_that_lacks_a_category(tmp_path):
    train, stop = policies(), jt.EarlyStopping(patience=0, min_delta=9)
    model = boost(PLAIN, train, Trees(), epochs=3, stop=stop).model
    model.trees.save_model(tmp_path / "trees.json")
    x = train["x"][train["x"].car != "a"]
    matrix = xgboost.DMatrix(x.astype({"car": "category"}), enable_categorical=True)
    booster = xgboost.Booster(model_file=tmp_path / "trees.json")
    s.assert_close(booster.predict(matrix, output_margin=True), model.encode(x)[:, 0])


@pytest.mark.parametrize("labels", [["é", "è", "e"], [1, 2**63 + 1, 2**63 + 2], [0.5, 1.5, 2.5]])
def test_any_labels_resume_exactly(labels, tmp_path):
    data = pd.DataFrame({"kind": pd.Categorical(labels * 9)}), np.array([0, 1, 4] * 9)
    boost(PLAIN, data, Trees(), epochs=1, run_dir=tmp_path)
    resumed, whole = (boost(PLAIN, data, Trees(), epochs=3, run_dir=d) for d in (tmp_path, None))
    s.assert_same(resumed.model(data[0]), whole.model(data[0]))


def test_a_row_beyond_hubers_delta_gets_the_curvature_of_the_others():
    trainer = PLAIN.replace(objective=jt.Objective(jt.losses.huber(1.0)))
    data = np.zeros((4, 1)), np.array([0.5, 5, 5, 5])
    trees = Trees(learning_rate=1, params={"reg_lambda": 0})
    model = jt.boosting.fit(trainer, data, trees=trees, key=s.KEY, epochs=1, progress=False).model
    s.assert_close(model(data[0])[0], [(0.5 + 3) / 4])
