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
