"""Frames that would be misread are refused, and a message names the column at fault."""

import numpy as np
import pandas as pd
import pytest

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
    with pytest.raises(jt.DataError, match=r"source 'edge'.*in the column 'area'"):
        s.fit(trainer, DATA, sources={"edge": {"x": FRAME.assign(area=np.nan)}})
    with pytest.raises(ValueError, match=r"source 'edge', 'x' has shape \[rows, 3\]"):
        s.fit(trainer, DATA, sources={"edge": {"x": np.ones((8, 3))}})
