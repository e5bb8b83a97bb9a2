"""The rows that choose a fold's epoch are held out as the rows that score it are."""

import json

import numpy as np
import optax
import pytest
from sklearn import model_selection as kinds

import jaxtrain as jt
from jaxtrain.driver.options import Options
from jaxtrain.study.folds import Folds
from tests import support as s
from tests.study import stored

GROUP = np.random.default_rng(0).permutation(200) // 5
DATA = {"x": np.zeros(200), "y": np.arange(200.0)}
GROUPED = DATA | {"group": GROUP}
QUIET = {"key": s.KEY, "progress": False}


def divided(folds, data=DATA, inner=None):
    options = Options(key=s.KEY, epochs=1, stop=jt.EarlyStopping())
    return [each.rows() for each in Folds(data, folds, inner, options).splits]


def level(key):
    return s.towards_ten(optax.sgd(0.25))


@pytest.mark.parametrize(
    ("folds", "data", "held_out"),
    [
        (kinds.GroupKFold(4), GROUPED, 15),
        (kinds.GroupShuffleSplit(2, test_size=0.5, random_state=0), GROUPED, 10),
        ("group", GROUPED, 20),
        (list(kinds.GroupKFold(4).split(GROUP, groups=GROUP)), GROUPED, 15),
        (list(kinds.GroupKFold(4).split(GROUP, groups=GROUP)), DATA, 50),  # another fold's rows
        (kinds.PredefinedSplit(GROUP % 4), DATA, 50),
    ],
)
def test_groups_stay_whole(folds, data, held_out):
    for rows in divided(folds, data):
        assert len(rows["inner"]) == held_out
        assert sum(len({*GROUP[each]}) for each in rows.values()) == 40


def test_the_names_of_groups_do_not_choose_the_inner_rows():
    pairs = list(kinds.GroupKFold(4).split(GROUP, groups=GROUP))
    np.testing.assert_equal(divided(pairs, GROUPED), divided(pairs, DATA | {"group": 99 - GROUP}))


@pytest.mark.parametrize("gap", [0, 7])
@pytest.mark.parametrize("data", [DATA, GROUPED])
def test_a_series_gives_its_latest_rows_after_the_same_gap(gap, data):
    for end, rows in zip(
        [50, 100, 150], divided(kinds.TimeSeriesSplit(3, gap=gap), data), strict=True
    ):
        first = end - gap - round(0.1 * (end - gap))
        assert list(rows["inner"]) == [*range(first, end - gap)]
        assert list(rows["train"]) == [*range(first - gap)]


def test_blocks_give_the_rows_beside_them_and_single_rows_are_no_blocks():
    wanted = [range(50, 80), [*range(35, 50), *range(100, 115)]]
    np.testing.assert_equal(
        [rows["inner"] for rows in divided(kinds.KFold(4), inner=0.2)[:2]], [*map(list, wanted)]
    )
    assert np.ptp(divided(kinds.LeaveOneOut())[0]["inner"]) > 100


@pytest.mark.parametrize("dtype", [int, bool, float])
def test_each_class_keeps_its_share(dtype):
    y = (GROUP < 8).astype(dtype)
    for rows in divided(kinds.StratifiedKFold(4, shuffle=True, random_state=0), DATA | {"y": y}):
        assert list(np.bincount(y[rows["inner"]] > 0)) == [12, 3]


def test_a_single_predefined_split_and_a_count_keep_each_class_too():
    data = DATA | {"y": GROUP < 8}
    for folds in kinds.PredefinedSplit(np.arange(200) % 2 - 1), 2:
        for rows in divided(folds, data):
            share = data["y"][np.append(rows["train"], rows["inner"])].mean()
            assert abs(data["y"][rows["inner"]].sum() - 10 * share) < 1


def test_two_training_groups_both_stay_in_training():
    for rows in divided("group", DATA | {"group": np.arange(200) % 3}):
        assert (len({*rows["train"] % 3}), len(rows["inner"])) == (2, 13)
    by_folder = DATA | {"group": np.arange(200) // 68, "y": np.arange(200) // 34 % 2}
    for rows in divided("group", by_folder):
        assert np.bincount(by_folder["y"][rows["inner"]], minlength=2).min() >= 6


def test_a_single_group_is_divided_only_as_the_call_says():
    two = DATA | {"group": GROUP % 2}
    with pytest.raises(ValueError, match=r"fold 0 form a single group.*inner=ShuffleSplit"):
        divided("group", two)
    splitter = kinds.ShuffleSplit(1, test_size=0.1, random_state=0)
    rows, own = divided("group", two, splitter)[0], np.flatnonzero(GROUP % 2)
    ((train, inner),) = splitter.split(own)
    np.testing.assert_equal([rows["train"], rows["inner"]], [np.sort(own[train]), own[inner]])


def test_early_stopping_on_a_series_chooses_by_its_latest_rows():
    y = np.r_[np.full(18, 8.0), np.full(2, 4.0), np.full(10, 3.0)]  # the model goes 4, 6, 7, ...
    options = QUIET | {"epochs": 5, "stop": jt.EarlyStopping()}
    (member,) = jt.sweep(level, (0 * y, y), folds=[(range(20), range(20, 30))], **options).members
    assert (member.result.best_epoch, member.values["valid/task"]) == (1, pytest.approx(1, 1e-4))


@pytest.mark.parametrize("length", [{"epochs": 3}, {"epochs": 9, "max_steps": 3}])
def test_a_fold_is_scored_by_its_last_model_however_rarely_it_is_validated(length):
    data, rarely = DATA | {"y": np.full(200, 8.0)}, jt.Validation(None, every_epochs=2)
    study = jt.sweep(level, data, over={}, folds=2, valid=rarely, **length, **QUIET)
    assert study.table()["valid/task mean"] == [(8 - 7) ** 2]


def test_a_count_is_refused_if_it_would_cut_groups_that_serve_nothing_else():
    def build(key, reads):
        metrics = {"first": lambda ctx: (ctx.batch["group"] == 0).astype(float)}
        return level(key).replace(metrics=metrics if reads else {})

    options = QUIET | {"folds": 2, "epochs": 1}
    with pytest.raises(ValueError, match=r"scored on groups that it trained on.*GroupKFold\(2\)"):
        jt.sweep(build, GROUPED, static={"reads": [False]}, **options)
    study = jt.sweep(build, GROUPED, static={"reads": [False, True]}, **options)
    assert study.table()["valid/first mean"][1] == pytest.approx(5 / 200)


def test_a_study_of_format_2_without_inner_rows_goes_on_without_them(tmp_path):
    def sweep(epochs, **options):
        return stored.sweep("format2", tmp_path, epochs, stop=jt.EarlyStopping(), **options)

    sweep(1, inner=0)
    with pytest.raises(jt.RunDirectoryError, match="other rows in its folds"):
        sweep(2)
    path = tmp_path / "format2" / "study.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    sweep(2)
    s.assert_close(sweep(3).out_of_fold(), np.repeat([6 * (1 - 0.8**2), 2 * (1 - 0.8**3)], 2))


def test_a_refused_sweep_leaves_the_list_of_members_as_it_was(tmp_path):
    def sweep(rates, y):
        return jt.sweep(
            stored.build, ([0.0], [y]), over={"lr": rates}, run_dir=tmp_path, epochs=1, **QUIET
        )

    sweep([0.1, 0.2], 1.0)
    before = (tmp_path / "study.json").read_bytes()
    for rates, y, message in [([0.1], 2.0, "differs from this call"), ([0.3], np.nan, "nan")]:
        with pytest.raises(ValueError, match=message):
            sweep(rates, y)
        assert (tmp_path / "study.json").read_bytes() == before
    sweep([0.3], 1.0)
    assert json.loads((tmp_path / "study.json").read_text())["members"][0]["point"] == {"lr": 0.3}
