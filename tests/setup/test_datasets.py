"""What is measured and compared when the data sets are opened."""

import numpy as np
import pytest

import jaxtrain as jt
from tests import support as s
from tests.setup.test_refusals import Loader
from tests.setup.test_unread import DATA, MODEL, ONES, PLAIN


def weighted(*means):
    return [DATA | {"weight": mean * ONES} for mean in means]


@pytest.mark.parametrize("kind", [list, Loader])
def test_a_weighted_stream_takes_the_step_that_arrays_would(kind):
    found = s.fit(PLAIN, kind(weighted(8.6, 8.6)), max_steps=1).state.params
    s.assert_close(found, 2 * DATA["x"].mean(0))  # the gradient of (x @ w - 1)^2 at w = 0


@pytest.mark.parametrize("kind", [list, Loader])
@pytest.mark.parametrize(("given", "mean"), [(None, 5), (2, 2)])
def test_a_stream_whose_first_weights_mislead(kind, given, mean):
    batches = kind(weighted(*[1] * 256, *[9] * 256))
    state = s.fit(PLAIN, batches, max_steps=1, mean_weight=given).state
    s.assert_close((state.mean_weight, state.params), (mean, 2 * DATA["x"].mean(0) / mean))


def test_rows_of_another_width_get_our_message():
    wide = np.ones((8, 3)), ONES
    for data, valid, place in [
        (DATA, wide, "validation data"),
        (DATA, {"late": [wide]}, "validation set 'late'"),
        ([DATA, wide], None, "training data"),
    ]:
        with pytest.raises(ValueError, match=rf"{place}, 'x' has shape \[rows, 3\].*\[rows, 2\]"):
            s.fit(PLAIN, data, valid=valid)
    with pytest.raises(TypeError, match=r"on the input, where 'x' has shape \[rows, 3\]"):
        jt.predict(MODEL, wide[0])
    any_length = PLAIN.replace(model=jt.from_function(lambda w, x: w * x.mean(1), np.ones(())))
    assert s.fit(any_length, DATA, valid=wide, epochs=0).state.step == 0
    findings = jt.check(any_length, DATA, valid=(ONES[:, None], ONES)).findings
    assert [finding.kind for finding in findings] == ["single_column"]
