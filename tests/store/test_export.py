import json
import subprocess
import sys

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx

import jaxtrain as jt
from tests import support as s

ELSEWHERE = """
import sys, jax, numpy as np
model, x = jax.export.deserialize(bytearray(open("model", "rb").read())), np.load("x.npy")
np.savez("outputs", *[model.call(x[:rows]) for rows in (1, 33)])
assert not {"jaxtrain", "flax", "optax"} & set(sys.modules)
"""


def test_a_trained_model_runs_elsewhere_with_its_preprocessing(tmp_path):
    rngs, x = nnx.Rngs(0), np.random.default_rng(0).integers(256, size=(40, 4, 4, 2), dtype="u1")
    net = nnx.Sequential(
        nnx.Conv(2, 3, (3, 3), rngs=rngs),
        nnx.BatchNorm(3, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
        lambda x: x.reshape(len(x), -1),
        nnx.Linear(48, 3, rngs=rngs),
    )
    trainer = s.classifier(jt.from_nnx(net), preprocess=jt.preprocess.normalize())
    model = s.fit(trainer, (x, np.arange(40) % 3), devices=jax.devices("cpu")[:2]).model
    jt.export(model, x[:3], tmp_path / "model")
    np.save(tmp_path / "x", x)
    subprocess.run([sys.executable, "-c", ELSEWHERE], cwd=tmp_path, check=True)
    outputs = list(np.load(tmp_path / "outputs.npz").values())
    s.assert_close(outputs, [model(x[:1]), model(x[:33])], atol=1e-5)


def test_the_serving_side_can_read_the_names_of_the_columns(tmp_path):
    def served(model, x):
        return jax.export.deserialize(bytearray(jt.export(model, x, tmp_path / "m").read_bytes()))

    names, x = ["size", 'a "b"/\n', "größe", "0"], s.classes(8)["x"]
    frame, model = pd.DataFrame(x, columns=names), s.linear()
    trained = model.replace(columns=(("x", tuple(names)), ("y", ("label",))))
    for loaded in (served(trained, x), served(model, frame)):
        columns = json.loads(loaded.fun_name)["columns"]
        assert columns == {"x": names}
        outputs = jax.jit(loaded.call)(frame[names[::-1]][columns["x"]].to_numpy())
        s.assert_close(outputs, s.logits_of(model.params, x))
    assert json.loads(served(model, x).fun_name) == {"columns": {}}


def test_equinox_and_several_inputs(tmp_path):
    class Pair(eqx.Module):
        layer: eqx.nn.Linear

        def __call__(self, x):
            return {"sum": self.layer(x["a"]) + x["b"].astype(float)}

    model = jt.from_equinox(Pair(eqx.nn.Linear(2, 3, key=s.KEY)))
    x = {"a": np.arange(10.0).reshape(5, 2), "b": np.arange(5)}
    loaded = jax.export.deserialize(bytearray(jt.export(model, x, tmp_path / "m").read_bytes()))
    weight, bias = s.plain((model.params.layer.weight, model.params.layer.bias))
    s.assert_close(loaded.call(x)["sum"], x["a"] @ weight.T + bias + x["b"][:, None])


@pytest.mark.parametrize(
    ("apply", "message"),
    [
        (lambda p, x: 100 + s.affine(p, x - x.mean(0)[None]), "depends on the rest of its batch"),
        (lambda p, x, key: x + jax.random.normal(key, x.shape), "or on a random draw"),
        (lambda p, x: {"mean": x, "spread": p["b"][0]}, r"'spread' has shape \(\)"),
    ],
)
def test_what_would_differ_is_refused_even_from_one_row(apply, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        jt.export(jt.from_function(apply, s.linear().params), s.classes(1)["x"], tmp_path / "m")
    assert not list(tmp_path.iterdir())


def test_a_first_row_that_hides_the_dependence_does_not_get_it_exported(tmp_path):
    model = jt.from_function(lambda w, x: jax.nn.relu(x - w * x.mean()), 1.0)
    with pytest.raises(ValueError, match="depends on the rest of its batch"):
        jt.export(model, np.array([0.0, 9.0]), tmp_path / "m")
