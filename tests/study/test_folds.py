import gc
import json
import shutil
import weakref

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from sklearn import model_selection

import jaxtrain as jt
from jaxtrain.diagnose.command import main
from jaxtrain.driver.options import Options
from jaxtrain.study import family
from jaxtrain.study.folds import Folds
from tests import support as s
from tests.study import stored

RNG = np.random.default_rng(0)
X = RNG.normal([50, -3], [10, 0.1], size=(23, 2))
Y = X @ [0.1, 5] + 10 + RNG.normal(size=23)
WEIGHT, TOWN = s.weights(23), np.resize(["Mons", "Gent", "Aalst", "Gent"], 23)
DATA = {"x": pd.DataFrame(X, columns=["age", "dose"]), "y": list(Y), "weight": WEIGHT[:, None]}
QUIET = {"key": s.KEY, "progress": False}


def line(key, lr=0.1):
    model = jt.from_function(lambda w, x: x @ w, jax.random.normal(key, (2,)))
    objective = jt.Objective(jt.losses.squared_error())
    return jt.Trainer(model, objective, optax.sgd(lr), preprocess=jt.preprocess.normalize())


def by_hand(train, lr, seed, epochs, batch_size):
    """Weighted SGD in NumPy, with the scaling and the mean weight of these rows alone."""
    w = np.array(jax.random.normal(jax.random.fold_in(s.KEY, seed), (2,)), float)
    centred = X - np.average(X[train], 0, WEIGHT[train])
    scaled = centred / np.sqrt(np.average(centred[train] ** 2, 0, WEIGHT[train]))
    weight = WEIGHT / WEIGHT[train].mean()
    for rows in epochs * np.split(train, range(batch_size, len(train), batch_size)):
        w -= lr * 2 * (weight[rows] * (scaled[rows] @ w - Y[rows])) @ scaled[rows] / len(rows)
    return scaled @ w


def splits(folds, data=DATA, inner=None, key=s.KEY):
    return [each.rows() for each in Folds(data, folds, inner, Options(key=key, epochs=1)).splits]


@pytest.mark.parametrize("mode", ["threads", "vmap"])
def test_folds_of_weighted_frames_match_numpy_and_share_their_programs(mode, compilations):
    splitter, rates = model_selection.KFold(4), [0.003, 0.1]
    options = QUIET | {"epochs": 3, "batch_size": 4 if mode == "threads" else None, "mode": mode}
    study = jt.sweep(
        line, DATA, folds=splitter, over={"lr": rates}, seeds=2, shuffle=False, **options
    )
    # Folds train on 17 or 18 rows, and validate on 6 or 5. Only the last, short batches differ.
    counts = [compilations.count(f"jit({name})") for name in ("looped", "vectorised")]
    assert counts == ([6, 0] if mode == "threads" else [0, 4])

    folds, size = list(splitter.split(X)), options["batch_size"] or 99
    outputs = np.array(
        [[[by_hand(a, lr, n, 3, size) for a, _ in folds] for n in (0, 1)] for lr in rates]
    )
    errors = (outputs - Y) ** 2
    scores = np.stack(
        [np.average(errors[:, :, f, b], -1, WEIGHT[b]) for f, (_, b) in enumerate(folds)], -1
    )
    assert [(m.seed, m.fold) for m in study.members] == 2 * [*np.ndindex(2, 4)]
    s.assert_close([m.values["valid/task"] for m in study.members], list(scores.ravel()), 1e-3)
    table = study.table()
    assert (table["folds"], table["seeds"], table["failed"]) == ([4, 4], [2, 2], [0, 0])
    s.assert_close(table["valid/task mean"], list(scores.mean((1, 2))), 1e-3)
    s.assert_close(table["valid/task std"], list(scores.mean(1).std(1, ddof=1)), 1e-3)
    assert study.best() == {"lr": rates[scores.mean((1, 2)).argmin()]} == {"lr": 0.1}
    unseen = np.concatenate([outputs[:, :, f, b] for f, (_, b) in enumerate(folds)], -1)
    s.assert_close(study.out_of_fold(), unseen[1].mean(0), atol=1e-4)
    squares = study.out_of_fold({"lr": 0.003}, transform=lambda a: {"square": a**2})
    s.assert_close(squares["square"], (unseen[0] ** 2).mean(0), atol=1e-3)
    s.assert_close(study.predict(DATA["x"]), outputs[1].mean((0, 1)), atol=1e-4)
    with pytest.raises(ValueError, match="'dose' where the training data had 'age'"):
        study.predict(DATA["x"][["dose", "age"]])


def test_each_kind_of_folds_gives_the_rows_that_it_should():
    data = {"x": X, "y": Y > 0, "group": pd.Series(TOWN)}
    kinds = model_selection
    for given, splitter in [
        ("group", kinds.LeaveOneGroupOut()),
        (kinds.GroupKFold(2),) * 2,
        (kinds.StratifiedKFold(3, shuffle=True, random_state=0),) * 2,
        (kinds.ShuffleSplit(2, random_state=0),) * 2,
        (kinds.TimeSeriesSplit(2).split(X), kinds.TimeSeriesSplit(2)),
        (
            [(t != TOWN, list(np.flatnonzero(t == TOWN))) for t in sorted({*TOWN})],
            kinds.LeaveOneGroupOut(),
        ),
    ]:
        wanted = splitter.split(X, Y > 0, TOWN if "Group" in repr(splitter) else None)
        np.testing.assert_equal(splits(given, data), [{"train": a, "valid": b} for a, b in wanted])

    dealt = splits(5, inner=0.2)
    assert [list(map(len, fold.values())) for fold in dealt] == 3 * [[14, 5, 4]] + 2 * [[15, 4, 4]]
    assert all(sorted(np.concatenate([*fold.values()])) == [*range(23)] for fold in dealt)
    order = list(np.concatenate([fold["valid"] for fold in dealt]))
    assert sorted(order) == [*range(23)] != order
    np.testing.assert_equal(dealt, splits(5, inner=0.2))
    assert s.differ(dealt, splits(5, inner=0.2, key=jax.random.key(1)))


def level(key, lr=0.1):
    """One number, which closes 2 * lr of its distance to the mean of y in each step."""
    objective = jt.Objective(jt.losses.squared_error()).add("l2", jt.penalties.l2(), 0.0)
    return jt.Trainer(jt.from_function(lambda p, x: p + x, 0.0), objective, optax.sgd(lr))


@pytest.mark.parametrize(
    "monitor", [None, "valid/task", lambda logs: logs["valid/task"]], ids=["none", "name", "fn"]
)
def test_early_stopping_watches_the_inner_rows_and_the_table_the_fold(monitor):
    folds, zeros = [(np.arange(10), np.arange(10, 13))], np.zeros(13)
    y = np.where(np.arange(13) < 10, 10.0, 2.0)
    y[splits(folds, (zeros, zeros), 0.3)[0]["inner"]] = 6.0
    stop = jt.EarlyStopping(monitor, monitor and "min", patience=1)
    options = QUIET | {"over": {"lr": [0.1, 0.2]}, "epochs": 9, "stop": stop}
    study = jt.sweep(level, (zeros, y), folds=folds, inner=0.3, **options)
    assert [member.result.best_epoch for member in study.members] == [4, 2]
    ends = 10 - 10 * np.array([0.8**4, 0.6**2])  # the nearest to 6
    s.assert_close(study.table()["valid/task mean"], list((ends - 2) ** 2))
    assert study.best() == {"lr": 0.1}
    with pytest.warns(jt.TrainingWarning, match="10 of 13 rows are in no fold"):
        np.testing.assert_allclose(study.out_of_fold(), [np.nan] * 10 + [ends[0]] * 3, 1e-5)


@pytest.mark.parametrize(
    ("monitor", "inner", "held_out"),
    [
        (None, None, 2),
        ("valid/task", None, 2),
        (lambda logs: logs["valid/task"], None, 2),
        (None, 0, 0),
    ],
)
def test_early_stopping_gets_a_tenth_of_the_training_rows_by_default(monitor, inner, held_out):
    zeros, y = np.zeros(30), np.arange(30.0) ** 2 / 30
    stop = jt.EarlyStopping(monitor, monitor and "min", patience=None)
    study = jt.sweep(level, (zeros, y), folds=3, inner=inner, stop=stop, epochs=9, **QUIET)
    divided = splits(3, (zeros, y), 0.1 if held_out else None)
    for member, rows in zip(study.members, divided, strict=True):
        assert (len(rows["train"]), len(rows["valid"])) == (20 - held_out, 10)
        path = y[rows["train"]].mean() * (1 - 0.8 ** np.arange(1, 10))
        errors = {name: ((path[:, None] - y[own]) ** 2).mean(1) for name, own in rows.items()}
        best = errors["inner" if held_out else "valid"].argmin()
        assert member.result.best_epoch == best + 1
        s.assert_close(member.values["valid/task"], errors["valid"][best])


def test_early_stopping_on_the_training_loss_holds_no_rows_out():
    stop = jt.EarlyStopping("train/task", "min")
    study = jt.sweep(level, (0 * Y, Y), folds=2, stop=stop, epochs=1, **QUIET)
    expected = [0.2 * Y[rows["train"]].mean() for rows in splits(2, (Y, Y))]
    s.assert_close([member.result.model.params for member in study.members], expected)


def test_a_callback_that_steers_by_the_scored_rows_is_refused():
    plateau = [jt.callbacks.reduce_on_plateau()]
    for callbacks in (plateau, lambda point, seed, fold: plateau):
        with pytest.raises(ValueError, match=r"rows that score.*'inner/task'"):
            jt.sweep(level, (Y, Y), folds=2, inner=0.2, callbacks=callbacks, epochs=1, **QUIET)


def test_a_point_that_lacks_a_fold_has_no_mean_and_errors_count_rows_in_the_whole_data():
    def fragile(key, edge):
        term = jt.Term(lambda ctx: 0 * jax.numpy.log(edge - ctx.batch["y"]))
        return level(key).replace(objective=level(key).objective.add("edge", term, 1.0))

    y, folds = np.array([1.0, 2, 3, 9]), model_selection.KFold(2)
    with pytest.warns(jt.TrainingWarning, match=r"fold=0.*in the data they are \[3\]"):
        study = jt.sweep(
            fragile, (0 * y, y), folds=folds, over={"edge": [5, 10]}, epochs=1, **QUIET
        )
    table = study.table()
    assert (table["folds"], table["failed"], study.members[0].error.rows) == ([1, 2], [1, 0], [3])
    assert np.isnan(table["valid/task mean"][0])
    assert (study.best(), study.front("l2")["edge"]) == ({"edge": 10}, [10])
    with pytest.raises(ValueError, match="No member of fold 0 finished"):
        study.out_of_fold({"edge": 5})

    gap = DATA | {"x": DATA["x"].assign(dose=np.where(np.arange(23) == 20, np.nan, 1))}
    with pytest.raises(jt.DataError, match="'x' at row 20 holds nan in the column 'dose'"):
        jt.sweep(line, gap, folds=folds, epochs=1, **QUIET)


def test_groups_are_left_out_under_a_group_penalty_and_a_folds_rows_are_freed(monkeypatch):
    def build(key):
        return level(key).replace(
            objective=level(key).objective.add("v", jt.penalties.vrex(2), 0.0)
        )

    def taken(self, numbers, take=Folds._taken):
        rows = take(self, numbers)
        copies.append(weakref.ref(rows["x"]))
        return rows

    def callbacks(point, seed, fold):
        alive.append((fold, sum(copy() is not None for copy in copies)))
        return []

    copies, alive, group = [], [], np.resize([7, 3, 5], 24)
    monkeypatch.setattr(Folds, "_taken", taken)
    data = {"x": np.zeros(24), "y": group, "group": group}
    options = {"seeds": 2, "parallel": 1, "balanced": True, "batch_size": 8, "callbacks": callbacks}
    gc.disable()  # the rows must not wait for the collector
    try:
        study = jt.sweep(build, data, folds="group", epochs=1, **options, **QUIET)
    finally:
        gc.enable()
    s.assert_close(study.out_of_fold(), (15 - group) / 2 * (1 - 0.8**2))
    assert alive == [(fold, 0) for fold in (0, 0, 1, 1, 2, 2)]
    assert len(copies) == 12


def test_under_vmap_large_folds_go_one_at_a_time_and_their_rows_once(monkeypatch):
    def vectorised(program, structure, leaves, run=family.vectorised):
        stacked.extend(np.shape(leaf[0]) for leaf in leaves if isinstance(leaf, tuple))
        return run(program, structure, leaves)

    stacked, y = [], np.repeat([2.0, 6.0], 7)
    monkeypatch.setattr(family, "vectorised", vectorised)
    monkeypatch.setattr("jaxtrain.study.folds._STACKED_BYTES", 100)
    options = {"folds": model_selection.KFold(2), "seeds": 2, "mode": "vmap", "epochs": 1}
    s.assert_close(jt.sweep(level, (0 * y, y), **options, **QUIET).out_of_fold(), 0.2 * y[::-1])
    assert set(stacked) == {()}


def test_stored_studies_report_and_go_on_but_only_with_the_same_folds(tmp_path):
    for name in stored.STUDIES:
        shutil.copytree(stored.HERE / name, tmp_path / name)
        main(["report", str(tmp_path / name), "-o", str(tmp_path / f"{name}.html")])
    pages = {name: (tmp_path / f"{name}.html").read_text() for name in stored.STUDIES}
    assert "over the folds" in pages["format2"]
    assert "over the folds" not in pages["format1"]
    # After one epoch the two folds predict 0.2 * 6 and 0.2 * 2.
    assert f"{np.mean([(1.2 - 2) ** 2 + 1, (0.4 - 6) ** 2 + 1]):.4g} ±" in pages["format2"]

    begun = []
    note = [jt.Callback(on_train_begin=lambda event: begun.append(event.step))]
    plain, *folded = (stored.sweep(n, tmp_path, 3, callbacks=note) for n in stored.STUDIES)
    assert begun == [1] * 5
    s.assert_close(plain.predict(np.zeros(1)), 4 * (1 - 0.8**3))
    for study in folded:
        s.assert_close(study.out_of_fold(), np.array([6, 6, 2, 2]) * (1 - 0.8**3))
    assert json.loads((tmp_path / "format2" / "study.json").read_text())["format"] == 2
    for folds, message in [([([0, 2], [1]), ([1], [3])], "other rows"), (None, "has 2 folds")]:
        with pytest.raises(jt.RunDirectoryError, match=message):
            stored.sweep("format2", tmp_path, 3, folds=folds)


@pytest.mark.parametrize(("name", "means"), [("format1", [4]), ("format2", [6, 2])])
def test_a_finished_stored_study_is_returned_to_the_same_call_and_no_other(name, means, tmp_path):
    def faster(key, lr):
        return stored.build(key, 2 * lr)

    folder = shutil.copytree(stored.HERE / name, tmp_path / name)
    seconds = [jt.load(run).history["seconds"] for run in sorted(folder.glob("members/*"))]
    with pytest.raises(jt.RunDirectoryError, match="cannot be shown to be the same"):
        stored.sweep(name, tmp_path, 1, faster)
    results = [member.result for member in stored.sweep(name, tmp_path, 1).members]
    assert [result.history["seconds"] for result in results] == seconds
    s.assert_close([result.model.params for result in results], [0.2 * mean for mean in means])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "from 2 to the 23 rows"),
        ({"folds": 2.5}, "must be a count"),
        ({"folds": "groups"}, "must be a count"),
        ({"folds": model_selection.KFold}, "must be a count"),
        ({"folds": "group"}, "Put each row's group under 'group'"),
        ({"folds": []}, "holds no fold"),
        ({"folds": [0, 1, 0]}, "entry 0 is not a pair"),
        ({"folds": [([0, 1], [1])]}, "Row 1 is among both"),
        ({"folds": [([0], [23])]}, "numbered from 0 to 22"),
        ({"folds": [([0], [])]}, "are empty"),
        ({"folds": [([0.0], [1.0])]}, "Give a list of row numbers"),
        ({"folds": iter(lambda: ([0], [1]), None)}, "the most is 1000"),
        ({"folds": 20, "seeds": 501}, "the most is 10000"),
        ({"folds": model_selection.GroupKFold(2)}, "'x', 'y' and 'group'"),
        ({"folds": 2, "valid": DATA}, "another name"),
        ({"inner": 0.1}, "Add folds="),
        ({"folds": 2, "inner": 1}, "between 0 and 1"),
        ({"folds": 2, "inner": 0.99}, "no rows to train on"),
        ({"folds": 2, "train": [DATA]}, "a list has no fixed rows"),
        ({"folds": 2, "train": jt.Sampler(lambda key: DATA)}, "a Sampler has no fixed rows"),
        ({"folds": 2, "callbacks": lambda p, n: [jt.callbacks.csv_log("a")]}, "seed, fold:"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jt.sweep(line, **{"train": DATA, "epochs": 1} | QUIET | options)


def test_folds_divide_data_whose_inputs_prepare_makes():
    def prepare(key, batch):
        return {"x": 2 * batch["half"], "y": batch["y"]}

    model = jt.from_function(lambda w, x: w * x, 1.0)
    trainer = jt.Trainer(model, jt.Objective(jt.losses.squared_error()), optax.sgd(0.0))
    trainer = trainer.replace(prepare=prepare)
    data = {"half": np.arange(4.0), "y": np.zeros(4)}
    study = jt.sweep(
        lambda key: trainer,
        data,
        folds=model_selection.KFold(2),
        key=s.KEY,
        epochs=1,
        progress=False,
    )
    assert [member.values["valid/task"] for member in study.members] == [(0 + 4) / 2, (16 + 36) / 2]
    with pytest.raises(ValueError, match="take prepared inputs"):
        study.out_of_fold()
    assert "refused" not in [each.kind for each in jt.check(trainer, data, valid=data).findings]
