"""Data as people hold it gives the result of clean arrays, or a message."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxtrain as jt
from jaxtrain.core.batch.convert import as_batch
from tests import support as s

TRAINER, REGRESSOR = s.classifier(), s.regressor()
X, Y = s.classes().values()
FRAME = pd.DataFrame(X, columns=list("abcd"))


def trained(data, trainer=TRAINER):
    return s.fit(trainer, data, batch_size=25).state.params


@pytest.mark.parametrize(
    "form",
    [
        lambda: {"x": X, "y": Y, "_note": np.full(50, np.nan)},
        lambda: (jnp.asarray(X), jnp.asarray(Y)),
        lambda: (X.tolist(), Y.tolist()),
        lambda: (X.astype(np.float64), Y.astype(np.int64)),
        lambda: (np.asfortranarray(X), Y.astype(np.uint8)),
        lambda: (X.astype(">f4"), Y[:, None]),
        lambda: (X, Y.astype(float)),
        lambda: (X, np.eye(3)[Y]),
        lambda: (FRAME, pd.Series(Y)),
        lambda: (FRAME.astype({"a": "Float64"}), pd.DataFrame({"y": Y}).astype("Int64")),
        lambda: (FRAME.set_axis(np.arange(50) + 99), pd.Series(Y, np.arange(50) + 99, "category")),
        lambda: (FRAME.set_axis(np.arange(50)[::-1] + 99), Y),
        lambda: (pd.Series(list(X)), pd.get_dummies(Y)),
        lambda: {"x": X, "y": Y, "weight": np.full((50, 1), 2)},
    ],
)
def test_every_form_trains_as_clean_arrays_do(form):
    s.assert_close(trained(form()), trained((X, Y)))


def test_a_column_of_targets_does_not_broadcast():
    x, y = s.amounts().values()
    s.assert_same(trained((x, y[:, None]), REGRESSOR), trained((x, y), REGRESSOR))


def test_bool_labels_are_zero_and_one():
    trainer = REGRESSOR.replace(objective=jt.Objective(jt.losses.binary_cross_entropy()))
    s.assert_same(trained((X, Y > 0), trainer), trained((X, 1.0 * (Y > 0)), trainer))


def test_uint8_images_do_not_wrap_around():
    images = np.random.default_rng(0).integers(256, size=(50, 4), dtype=np.uint8)
    trainer = s.classifier(jt.from_function(lambda p, x: s.affine(p, x - 128), s.linear().params))
    s.assert_close(trained((images, Y), trainer), trained((images.astype(float), Y), trainer))


def test_x_may_be_a_pytree():
    def apply(params, x):
        return s.affine(params, jnp.hstack([x["left"], *x["right"]]))

    x = {"left": FRAME[["a", "b"]], "right": (X[:, 2:3], X[:, 3:].tolist())}
    trainer = s.classifier(jt.from_function(apply, s.linear().params))
    s.assert_close(trained((x, Y), trainer), trained((X, Y)))


def spoiled(array, value, dtype=None):
    array = np.array(array, dtype)
    array[7] = value
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": Y[:49]}, "'x' has 50 rows, 'y' has 49 rows"),
        ({"x": X[:0], "y": Y[:0]}, "no rows"),
        ({"x": spoiled(X, np.nan)}, "'x' at row 7 holds nan.*Fill it in"),
        ({"x": spoiled(X, -np.inf)}, "'x' at row 7 holds -inf"),
        ({"x": spoiled(X, 1e300, float)}, "'x' at row 7 .* infinite as a float32"),
        ({"x": spoiled(X, 2**40, int)}, "'x' at row 7 holds 1099511627776.*32-bit"),
        ({"x": np.ma.masked_invalid(spoiled(X, np.nan))}, "'x' at row 7"),
        ({"x": list(np.ma.masked_equal(spoiled(X, -999), -999))}, "'x' at row 7 holds nan"),
        ({"y": list(np.ma.masked_equal(spoiled(Y, 9), 9))}, "'y' at row 7 holds nan"),
        ({"group": np.ma.masked_equal(spoiled(Y, 9), 9)}, "'group' at row 7 holds nan"),
        ({"group": np.ma.masked_equal(spoiled(["a"] * 50, "?"), "?")}, "row 7 holds None"),
        ({"x": FRAME.assign(c="red")}, "'x/c' at row 0 holds 'red'.*encode"),
        ({"x": [*X[:49].tolist(), [1.0]]}, "rows differ in shape"),
        ({"y": spoiled(Y, -1)}, "'y' at row 7 holds -1.*from 0 to 2"),
        ({"y": spoiled(Y, 3)}, "'y' at row 7 holds 3.*from 0 to 2"),
        ({"y": spoiled(Y, 0.5, float)}, "'y' at row 7 holds 0.5.*fractional"),
        ({"y": spoiled(Y, None, object)}, "'y' at row 7 holds nan.*jt.masked"),
        ({"y": spoiled(np.eye(3)[Y], 1)}, "'y' at row 7 holds 3.0.*should be 1"),
        ({"y": np.eye(4)[Y]}, r"'y' has shape \[rows, 4\]"),
        ({"y": None}, "needs the key 'y'"),
        ({"weight": spoiled(np.ones(50), -2)}, "'weight' at row 7 holds -2.0.*0 or more"),
        ({"weight": np.zeros(50)}, "'weight' is zero in all rows"),
        ({"weight": np.ones((50, 2))}, "one number for each row"),
        ({"sample_weight": np.ones(50)}, "Rename it to 'weight'"),
        ({"x": FRAME, "y": pd.Series(Y)[::-1]}, "same pandas index in different orders"),
    ],
)
@pytest.mark.parametrize("role", ["train", "valid"])
def test_bad_data_is_refused_before_the_first_step(change, message, role):
    events, good = [], {"x": X, "y": Y}
    data = {"train": good, "valid": good, role: good | change}
    watch = jt.Callback(on_train_begin=events.append)
    with pytest.raises((ValueError, TypeError), match=message):
        s.fit(TRAINER, data["train"], valid=data["valid"], callbacks=[watch])
    assert not events


def test_a_bad_row_far_into_large_data_keeps_its_number():
    data = s.classes(400_000)
    data["y"][345_678] = 5
    with pytest.raises(jt.DataError) as caught:
        s.fit(TRAINER, data)
    assert (caught.value.key, caught.value.row, caught.value.value) == ("y", 345_678, 5)


def test_columns_in_another_order_are_refused_wherever_they_turn_up(tmp_path):
    swapped = FRAME[list("bacd")]
    result = s.fit(TRAINER, (FRAME, Y), valid=(X, Y), run_dir=tmp_path)
    model = result.model
    for use in (
        lambda: s.fit(TRAINER, (FRAME, Y), valid=(swapped, Y)),
        lambda: s.fit(TRAINER, [(FRAME, Y), (swapped, Y)]),
        lambda: s.fit(TRAINER, [(FRAME, Y)], valid=[(swapped, Y)]),
        lambda: s.fit(TRAINER, (swapped, Y), valid=(X, Y), run_dir=tmp_path),
        lambda: s.fit(TRAINER.replace(model=model), (swapped, Y)),
        lambda: jt.evaluate(TRAINER, model, (swapped, Y)),
        lambda: jt.predict(model, swapped),
        lambda: model(swapped),
        lambda: jt.evaluate(TRAINER, result.state, (swapped, Y)),
        lambda: s.fit(TRAINER, (swapped, Y), state=result.state),
        lambda: TRAINER.model_at(TRAINER.init(s.KEY, (FRAME, Y)))(swapped),
        lambda: jt.load(tmp_path, TRAINER).model(swapped),
    ):
        with pytest.raises(ValueError, match=r"column.*\['a', 'b', 'c', 'd'\]"):
            use()
    s.assert_same(jt.predict(model, FRAME), jt.predict(model, X))


def test_a_row_number_within_a_sample_says_so():
    with pytest.raises(jt.DataError, match="sample that max_rows took of the training data"):
        s.fit(TRAINER, (X, Y - 1), max_rows=10)


def test_a_gap_in_a_nullable_target_is_a_missing_label():
    wide = pd.DataFrame({"a": [1, None], "b": [None, 0]}, dtype="Int64")
    np.testing.assert_array_equal(as_batch({"y": wide})["y"], [[1, np.nan], [np.nan, 0]])
    np.testing.assert_array_equal(as_batch({"y": pl.Series([True, None])})["y"], [1, np.nan])


def test_a_whole_batch_and_a_teacher_get_the_checks_of_frames():
    x, y = pd.DataFrame(np.eye(4), columns=list("abcd")), pd.Series(np.arange(4.0))
    with pytest.raises(ValueError, match="in different orders"):
        jt.whole((x, y.iloc[::-1]))
    with pytest.raises(ValueError, match="categories in the column 'a'"):
        jt.whole((x.assign(a=pd.Categorical([1, 5, 7, 1])), y))
    teacher, trainer = s.linear(1).replace(columns=(("x", tuple("abdc")),)), s.regressor()
    for objective in (
        trainer.objective.let("taught", jt.teacher(teacher)),
        trainer.objective.add("taught", jt.penalties.distillation(teacher)),
    ):
        with pytest.raises(ValueError, match="'c' where a teacher's training data had 'd'"):
            s.fit(trainer.replace(objective=objective), (x, y))
    narrow = jt.from_function(lambda w, x: x @ w, np.ones(2)).replace(columns=(("x", ("c", "d")),))
    term = jt.Term(lambda ctx: ctx.frozen(ctx.batch["x"][:, 2:]), frozen=narrow)
    trainer = trainer.replace(objective=trainer.objective.add("narrow", term))
    assert s.fit(trainer, (x, y), epochs=1).history["train/narrow"] == [0.5]
