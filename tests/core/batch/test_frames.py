"""Frames that would be misread are refused, and a message names the column at fault."""

import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import jaxtrain as jt
from tests import support as s
from tests.setup.test_unread import DATA, MODEL, ONES, PLAIN

FRAME = pd.DataFrame(DATA["x"], columns=["age", "area"])


@pytest.mark.parametrize("as_data", [lambda x: (x, ONES), lambda x: [(x, ONES)] * 2])
def test_a_categorical_input_is_no_magnitude(as_data):
    postcodes = FRAME.assign(area=pd.Categorical([10115, 80331] * 4))
    with pytest.raises(ValueError, match=r"the column 'area' of 'x'.*get_dummies"):
        s.fit(PLAIN, as_data(postcodes))
    result = s.fit(PLAIN, as_data(FRAME.assign(area=pd.Categorical([0, 1] * 4))), max_steps=1)
    s.assert_close(result.model.params, np.array([2 * FRAME["age"].mean(), 1]))


def test_check_reports_the_refusal():
    (finding,) = jt.check(PLAIN, (FRAME.assign(area=pd.Categorical(range(8))), ONES)).findings
    assert finding.kind == "refused"
    assert "'area'" in finding.message


@pytest.mark.parametrize(
    "index", [range(1, 9), range(100, 108), list("abcdefgh"), range(7, -1, -1)]
)
def test_frames_whose_indexes_disagree_are_refused(index):
    y = pd.Series(np.arange(8.0), index=index)
    for rows in ((FRAME, y), [(FRAME, y)] * 3):
        with pytest.raises(ValueError, match=r"'x' and 'y' have .*pandas index.*to_numpy"):
            s.fit(PLAIN, rows)
    for repaired in ((FRAME.set_axis(index), y), (FRAME, y.to_numpy())):
        found = s.fit(PLAIN, repaired, epochs=1).model.params
        s.assert_close(found, 2 * np.arange(8) @ DATA["x"] / 8)


@pytest.mark.parametrize(
    ("value", "dtype"), [(np.nan, float), (1e300, float), (None, "Float64"), ("far", object)]
)
def test_a_message_about_a_frame_names_the_column(value, dtype):
    bad = FRAME.astype(dtype)
    bad.loc[5, "area"] = value
    for use in (
        lambda: s.fit(PLAIN, (bad, ONES)),
        lambda: s.fit(PLAIN, (FRAME, ONES), valid=(bad, ONES)),
        lambda: s.fit(PLAIN, [(FRAME, ONES), (bad, ONES)], epochs=0, valid=[(bad, ONES)]),
        lambda: PLAIN.init(s.KEY, (bad, ONES)),
        lambda: jt.predict(MODEL, bad),
    ):
        with pytest.raises(jt.DataError, match=r"'x' at row 5 holds .* in the column 'area'"):
            use()


def test_the_checks_of_terms_and_of_normalize_name_the_column():
    counts = PLAIN.replace(objective=jt.Objective(jt.losses.poisson()))
    with pytest.raises(jt.DataError, match="in the column 'claims', which is a negative count"):
        s.fit(counts, (FRAME, pd.Series(-ONES, name="claims")))
    scaled = PLAIN.replace(preprocess=jt.preprocess.normalize())
    with pytest.raises(jt.DataError, match=r"in the column 'area'.*Subtract an origin"):
        s.fit(scaled, (FRAME.astype(float) + np.array([0, 1e9]), ONES))


def test_the_frame_of_a_source_is_held_to_the_training_columns():
    trainer = PLAIN.replace(objective=PLAIN.objective.add("rim", lambda c: c.output, on="edge"))
    swapped = "source 'edge', 'x' has the column 'area' where the training data had 'age'"
    with pytest.raises(ValueError, match=swapped):
        s.fit(trainer, (FRAME, ONES), sources={"edge": {"x": FRAME[["area", "age"]]}})
    with pytest.raises(ValueError, match="source 'edge', 'y' has the column 'area'"):
        s.fit(trainer, (FRAME, FRAME), sources={"edge": (FRAME, FRAME[["area", "age"]])})
    two = trainer.replace(objective=trainer.objective.add("top", lambda c: c.output, on="top"))
    with pytest.raises(ValueError, match="'x' has the column"):  # only the sources name them
        s.fit(two, DATA, sources={"edge": {"x": FRAME}, "top": {"x": FRAME[["area", "age"]]}})
    with pytest.raises(jt.DataError, match=r"source 'edge'.*in the column 'area'"):
        s.fit(trainer, DATA, sources={"edge": {"x": FRAME.assign(area=np.nan)}})
    with pytest.raises(ValueError, match=r"source 'edge', 'x' has shape \[rows, 3\]"):
        s.fit(trainer, DATA, sources={"edge": {"x": np.ones((8, 3))}})


def test_given_statistics_are_held_to_the_order_of_the_columns():
    mean, std = FRAME.mean(), FRAME.std()
    given = PLAIN.replace(preprocess=jt.preprocess.normalize(mean=mean, std=std))
    statistics = s.fit(given, (FRAME, ONES), epochs=1).model.statistics
    s.assert_close(statistics["mean"][0], DATA["x"].mean(0))
    with pytest.raises(ValueError, match="'area' where the preprocessing's values had 'age'"):
        s.fit(given, (FRAME[["area", "age"]], ONES))
    with pytest.raises(ValueError, match="'x' has the column 'area'"):
        s.fit(given, DATA, epochs=1).model(FRAME[["area", "age"]])
    other = pl.DataFrame({"area": [0.0, 1], "age": [0.0, 1]})
    scaled = jt.preprocess.normalize(mean=other.mean(), std=other.std())
    with pytest.raises(ValueError, match="'age' where the preprocessing's values had 'area'"):
        s.fit(PLAIN.replace(preprocess=scaled), (FRAME, ONES))
    with pytest.raises(ValueError, match="'std' has the column 'area' where mean had 'age'"):
        jt.preprocess.normalize(mean=mean, std=std[::-1])


def test_validation_sets_are_held_to_each_other_if_only_they_name_their_columns():
    valid = {"near": (FRAME, ONES), "far": (FRAME[["area", "age"]], ONES)}
    with pytest.raises(ValueError, match="'x' has the column 'area'"):
        s.fit(PLAIN, DATA, valid=valid)


def test_a_loop_of_ones_own_and_a_single_row_are_held_to_the_columns():
    state, swapped = PLAIN.init(s.KEY, (FRAME, ONES)), FRAME[["area", "age"]]
    for step in PLAIN.train_step, PLAIN.eval_step:
        with pytest.raises(ValueError, match="'x' has the column 'area'"):
            step(state, (swapped, ONES))
    with pytest.raises(ValueError, match="'x' has the column 'area'"):
        PLAIN.model_at(state)(swapped.iloc[0])


def test_decimals_are_numbers():
    exact = FRAME.map(lambda value: decimal.Decimal(float(value)))
    s.assert_close(s.fit(PLAIN, (exact, ONES), epochs=1).model.params, 2 * DATA["x"].mean(0))


TABLES = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "arrow": pa.table}
COLUMNS = {name: column.to_numpy() for name, column in FRAME.items()}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
@pytest.mark.parametrize("as_data", [lambda x: (x, ONES), lambda x: [(x, ONES)]])
def test_each_librarys_table_is_read_by_its_columns(table, as_data):
    model = s.fit(PLAIN, as_data(table(COLUMNS)), valid=(FRAME, ONES), epochs=1).model
    s.assert_close(model.params, 2 * DATA["x"].mean(0))
    assert model.columns == (("x", ("age", "area")),)
    with pytest.raises(ValueError, match=r"^'x' has the column 'area' where .* had 'age'"):
        model(table(dict(reversed(COLUMNS.items()))))
    for column, message in [
        ([datetime.date(2024, 1, day) for day in range(1, 9)], "'x/area' at row 0 holds 2024-01"),
        ([datetime.timedelta(day) for day in range(8)], "'x/area' at row 0 .* not a number"),
        ([1, 2, 3, None, 5, 6, 7, 8], "'x' at row 3 holds nan in the column 'area'"),
        ([2**40] * 8, "'x/area' at row 0 .* 32-bit"),
    ]:
        with pytest.raises(jt.DataError, match=message):
            s.fit(PLAIN, as_data(table(COLUMNS | {"area": column})))


def test_an_arrow_dictionary_is_a_categorical():
    table = pa.table(COLUMNS | {"area": pa.array([10115, 80331] * 4).dictionary_encode()})
    with pytest.raises(ValueError, match=r"categories in the column 'area' of 'x'"):
        s.fit(PLAIN, [(table, ONES)])


def test_a_packed_column_hides_no_gap_and_no_date():
    y = pa.table({"y": pa.array([0, None, 1, 1] * 2).dictionary_encode()})["y"]
    with pytest.raises(jt.DataError, match="'y' at row 1 holds nan"):
        s.fit(PLAIN, (FRAME, y))
    x = pl.DataFrame({"age": ONES, "area": [datetime.date(2024, 1, 1)] * 8}).to_struct()
    with pytest.raises(jt.DataError, match="'x/area' at row 0 holds 2024-01-01"):
        s.fit(PLAIN, (x, ONES))


GRID = xr.DataArray(
    np.random.default_rng(0).normal(size=(3, 3, 3)),
    {"time": [1, 2, 3], "lat": [10, 20, 30], "lon": [4, 5, 6]},
)
COPIER = PLAIN.replace(model=jt.from_function(lambda w, x: w * x, 1.0))


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (GRID.transpose("time", "lon", "lat"), r"dimensions.*\.transpose"),
        (GRID.rename(time="later").transpose("lat", "later", "lon"), r"dimensions.*rows first"),
        (GRID.sortby("lat", ascending=False), "coordinate 'lat' in different orders"),
        (GRID.sortby("time", ascending=False), "index in different orders"),
    ],
)
def test_named_axes_that_disagree_are_refused(y, message):
    for data in ((GRID, y), [(GRID, y)]):
        with pytest.raises(ValueError, match=message):
            s.fit(COPIER, data)


def test_named_axes_are_held_to_the_order_of_training():
    result = s.fit(COPIER, xr.Dataset({"x": GRID, "y": GRID}), epochs=1)
    assert result.history["train/task"] == [0]
    with pytest.raises(ValueError, match=r"dimensions \('time', 'lon', 'lat'\) where the training"):
        result.model(GRID.transpose("time", "lon", "lat"))
    table = xr.DataArray(FRAME, dims=["row", "column"])
    with pytest.raises(ValueError, match="the column 'area' where the training data had 'age'"):
        s.fit(PLAIN, (table, ONES), valid=(table[:, ::-1], ONES))
