import jax
import numpy as np
import optax
import pytest

import jaxtrain as jt
from jaxtrain.store import items
from tests import support as s


def test_a_model_loads_with_its_preprocessing_alone_and_is_read_once(tmp_path, monkeypatch):
    x = np.random.default_rng(0).normal(50, 10, size=(8, 4))
    model = jt.from_function(lambda w, x: x @ w[:4], np.ones(2**19, np.float32))
    objective, scaled = jt.Objective(jt.losses.squared_error()), jt.preprocess.normalize()
    trainer = jt.Trainer(model, objective, optax.sgd(0.1), preprocess=scaled)
    s.fit(trainer, (x, np.zeros(8)), epochs=1, run_dir=tmp_path)
    z = (x - x.mean(0)) / x.std(0)
    w = 1 - 0.2 * z.sum(1) @ z / 8

    def read(path, wanted, read=items.read):
        found = read(path, wanted)
        sizes.extend(array.size for array in found.values())
        return found

    sizes = []
    monkeypatch.setattr(items, "read", read)
    saved = jt.load(tmp_path, model, preprocess=jt.preprocess.normalize())
    assert sizes.count(2**19) == 1
    s.assert_close(saved.params[""][:4], w)
    saved.params[""][:] = 0  # the model has its own
    s.assert_close(saved.model(x), z @ w, atol=1e-5)

    for like, preprocess, message in [
        (model, None, r"jt.load\(run_dir, model, preprocess="),
        (model, lambda batch: batch, r"had fitted \['mean', 'std'\]"),
        (trainer.replace(preprocess=lambda batch: batch), None, r"had fitted \['mean', 'std'\]"),
        (None, scaled, "goes with a model"),
        (jax.eval_shape(lambda: model), scaled, "without eval_shape"),
    ]:
        with pytest.raises((jt.RunDirectoryError, TypeError), match=message):
            jt.load(tmp_path, like, preprocess=preprocess)


def test_normalize_says_that_a_loaded_model_was_trained_without_it(tmp_path):
    model, x = jt.from_function(lambda w, x: x @ w, np.ones(2, np.float32)), np.ones((4, 2))
    objective = jt.Objective(jt.losses.squared_error())
    trainer = jt.Trainer(model, objective, optax.sgd(0.1), preprocess=lambda batch: batch)
    s.fit(trainer, (x, np.zeros(4)), epochs=1, run_dir=tmp_path)
    with pytest.raises(ValueError, match="same preprocess= as in training"):
        jt.load(tmp_path, model, preprocess=jt.preprocess.normalize()).model(x)
