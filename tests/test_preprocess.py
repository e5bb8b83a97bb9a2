import jax
import numpy as np
import optax
import pytest

import jaxtrain as jt
from tests import support as s


def test_normalizing_is_fitted_on_training_rows_and_stays_with_the_model(tmp_path):
    train, valid = s.classes(), s.classes(20, seed=1)
    for data in (train, valid):
        data["x"] = data["x"] * [1, 100, 0.01, 0] + [5, -300, 0, 7]
    mean, std = train["x"].mean(0), np.append(train["x"].std(0)[:3], 1)
    by_hand = [data | {"x": (data["x"] - mean) / std} for data in (train, valid)]
    expected = s.fit(s.classifier(), by_hand[0], valid=by_hand[1])

    trainer = s.classifier(preprocess=jt.preprocess.normalize())
    result = s.fit(trainer, train, valid=valid, run_dir=tmp_path)

    s.assert_close(s.untimed(result.history), s.untimed(expected.history))
    continued = s.fit(trainer, valid, state=result.state, epochs=0).model
    rebuilt = s.fit(s.classifier(result.model), valid, epochs=0).model
    for model in (result.model, jt.load(tmp_path, trainer).model, continued, rebuilt):
        s.assert_close(jt.predict(model, valid["x"]), expected.model(by_hand[1]["x"]), atol=1e-5)
    with pytest.raises(ValueError, match="does not carry it yet"):
        jt.evaluate(trainer, trainer.model, valid)
    with pytest.raises(ValueError, match="trained with preprocess="):
        s.fit(s.classifier(), train, state=result.state)


@pytest.mark.parametrize(("axis", "over"), [(-1, (0, 1, 2)), (1, (0, 2, 3)), (0, None)])
def test_channels_of_many_uint8_images(axis, over):
    images = np.random.default_rng(0).integers(
        [50, 150, 256], size=(30_000, 4, 4, 3), dtype=np.uint8
    )
    statistics = jt.preprocess.normalize(axis).init({"x": images})
    expected = {"mean": images.mean(over, keepdims=True), "std": images.std(over, keepdims=True)}
    s.assert_close(statistics, expected)


def test_a_stream_is_fitted_on_all_its_rows_unless_statistics_are_given():
    data, stream = s.classes(), [s.classes(1024, seed) for seed in range(3)]
    model = s.fit(s.classifier(preprocess=jt.preprocess.normalize()), stream).model
    s.assert_close(model.statistics["mean"][0], np.vstack([rows["x"] for rows in stream]).mean(0))
    known = s.classifier(preprocess=jt.preprocess.normalize(mean=1, std=[1, 2, 3, 4]))
    by_hand = data | {"x": (data["x"] - 1) / [1, 2, 3, 4]}
    s.assert_close(s.fit(known, [data]).state.params, s.fit(s.classifier(), by_hand).state.params)


def test_preprocess_may_read_and_make_other_keys():
    def prepare(batch):
        if "label" not in batch:
            return batch
        return {
            "x": batch["x"] * batch["mask"].astype(np.float32),
            "y": batch["label"] - 1,
            "weight": 10 * batch["label"].astype(np.float32),
        }

    x, y = s.classes().values()
    raw = {"x": x, "label": y + 1, "mask": x > 0}
    found = s.fit(
        s.classifier(optimizer=optax.sgd(0.1), preprocess=prepare), raw, valid=raw, batch_size=25
    )
    expected = s.fit(
        s.classifier(optimizer=optax.sgd(0.1)), prepare(raw), valid=prepare(raw), batch_size=25
    )
    s.assert_close(s.untimed(found.history), s.untimed(expected.history))
    with pytest.raises(jt.DataError, match="'y' at row 0 holds -1"):
        s.fit(s.classifier(preprocess=prepare), raw | {"label": 0 * y})


def test_a_column_that_float32_would_flatten_is_refused():
    with pytest.raises(ValueError, match=r"Column 1.*Subtract an origin"):
        jt.preprocess.normalize().init({"x": np.arange(33)[:, None] + [0, 1.7e9]})


def test_other_statistics_for_a_trained_model_are_refused():
    trainer = s.classifier(preprocess=jt.preprocess.normalize())
    model = s.fit(trainer, s.classes(), epochs=0).model
    with pytest.raises(ValueError, match="already carries"):
        trainer.replace(model=model, preprocess=jt.preprocess.normalize(mean=9, std=9))


@pytest.mark.parametrize("shape", [(3, 32, 32), (13, 8, 8), (20, 8, 8), (3, 100), (28, 28)])
def test_the_default_axis_is_refused_unless_the_channels_are_plainly_last(shape):
    scales = np.geomspace(1, 100, shape[0]).reshape(-1, *[1] * (len(shape) - 1))
    batch = {"x": np.random.default_rng(0).normal(size=(16, *shape)) * scales}
    with pytest.raises(ValueError, match=r"cannot tell which axis.*axis=1"):
        jt.preprocess.normalize().init(batch)
    declared = jt.preprocess.normalize(axis=1)
    scaled = np.asarray(declared.apply(declared.init(batch), batch)["x"])
    s.assert_close(scaled.swapaxes(0, 1).reshape(shape[0], -1).std(1), np.ones(shape[0]))


@pytest.mark.parametrize(
    ("shape", "given", "expected"),
    [
        ((100, 8), {}, (1, 1, 8)),
        ((9, 9, 5), {}, (1, 1, 1, 5)),
        ((2, 5), {"mean": np.zeros(5), "std": 1}, (1, 1, 5)),
        ((3, 8, 8), {"mean": 0.5, "std": 2}, (1, 1, 1, 8)),
    ],
)
def test_a_plain_layout_or_given_statistics_need_no_axis(shape, given, expected):
    statistics = jt.preprocess.normalize(**given).init({"x": np.ones((4, *shape))})
    assert statistics["mean"].shape == expected


def test_given_statistics_must_match_the_columns():
    with pytest.raises(ValueError, match="needs 1 or 4 values in mean and in std"):
        jt.preprocess.normalize(mean=0, std=[1, 2, 3]).init(s.classes())


@pytest.mark.parametrize("form", ["arrays", "stream", "traced"])
def test_a_weight_counts_as_that_many_rows(form):
    weight, data = np.arange(48) // 16, s.classes(48)
    data["x"][:, 3] = 0.1
    data["x"][weight == 0] = 1e9
    repeated, data = np.repeat(data["x"], weight, 0), data | {"weight": weight}
    scaled = jt.preprocess.normalize()
    if form == "traced":
        statistics = jax.jit(scaled.init)(data)
    else:  # the stream begins with a batch of a shape of its own, which has no weight at all
        parts = [{key: a[part] for key, a in data.items()} for part in (slice(9), slice(9, None))]
        rows = data if form == "arrays" else parts
        statistics = s.fit(s.classifier(preprocess=scaled), rows, epochs=0).model.statistics
    s.assert_close(statistics["mean"][0], repeated.mean(0))
    s.assert_close(statistics["std"][0], np.append(repeated.std(0)[:3], 1))


def test_a_model_is_not_unwrapped_without_its_preprocessing_unless_told():
    data = s.classes()
    model = s.fit(s.classifier(preprocess=jt.preprocess.normalize()), data, epochs=0).model
    with pytest.raises(ValueError, match="drop_preprocess=True"):
        model.unwrap()
    x = model.preprocess_fn(model.statistics, {"x": data["x"]})["x"]
    s.assert_close(s.logits_of(model.unwrap(drop_preprocess=True), x), model(data["x"]))
