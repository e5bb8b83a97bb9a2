"""Metrics against scikit-learn, and metrics that give several numbers."""

import csv

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn import metrics as sk

import jaxtrain as jt
from tests import support as s

REFERENCE = s.reference("masked")
NAMES = ("precision", "recall", "f1", "iou")
IDENTITY = jt.from_function(lambda w, x: x, {})


def measuring(**metrics):
    objective = jt.Objective(lambda ctx: jnp.zeros(()))
    return jt.Trainer(IDENTITY, objective, optax.sgd(0.0), metrics=metrics)


@pytest.mark.parametrize("case", REFERENCE["metrics"], ids=lambda case: case["data"])
def test_the_reference(case, x64):
    given = REFERENCE["inputs"][case["data"]]
    data = {
        "x": given["output"],
        "y": given["y"],
        "weight": given["weight"] if case["use_weight"] else None,
    }
    if case["data"] == "continuous":
        expected = {"r2": case["r2_uniform_average"]}
    else:
        expected = {name: case.get(name, case.get(f"macro_{name}")) for name in NAMES}
    trainer = measuring(
        **{name: jt.masked(getattr(jt.metrics, name)(), ignore=255) for name in expected}
    )
    found = jt.evaluate(trainer, IDENTITY, data, batch_size=2 if len(given["y"]) < 5 else 4)
    s.assert_matches_reference([found[name] for name in expected], list(expected.values()))


def test_r2_of_large_values_with_a_small_spread_and_of_outputs_with_gaps():
    rng = np.random.default_rng(0)
    y = (1e4 + rng.normal(size=(40, 2)) * [1, 5]).astype(np.float32)
    x, known = y + rng.normal(size=y.shape).astype(np.float32), rng.random(y.shape) < 0.7
    trainer = measuring(r2=jt.masked(jt.metrics.r2(), ignore=np.nan))
    each = [sk.r2_score(y[k, n].astype(float), x[k, n]) for n, k in enumerate(known.T)]
    s.assert_close(
        jt.evaluate(trainer, IDENTITY, (x, np.where(known, y, np.nan)))["r2"], np.mean(each)
    )


def test_arrays_and_dicts_become_columns_everywhere(tmp_path):
    data = s.classes(24)
    trainer = measuring(
        iou=jt.metrics.iou(per_class=True),
        ends=jt.Metric(lambda ctx: ctx.output, finish=lambda m: {"first": m[0], "rest": m[1:3]}),
        range=jt.Metric(lambda ctx: ctx.output, over_pass=lambda x, w: {"top": x.max()}),
    )
    options = {"valid": data, "batch_size": 8, "run_dir": tmp_path / "run"}
    options["stop"] = jt.EarlyStopping("valid/iou/2", "max")
    result = s.fit(trainer, data, callbacks=[jt.callbacks.csv_log(tmp_path / "log.csv")], **options)
    x = data["x"]
    expected = {
        f"iou/{n}": v for n, v in enumerate(sk.jaccard_score(data["y"], x.argmax(1), average=None))
    }
    expected |= {"ends/first": x[:, 0].mean(), "ends/rest/1": x[:, 2].mean(), "range/top": x.max()}
    logged = next(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    saved, found = jt.load(tmp_path / "run").history, jt.evaluate(trainer, IDENTITY, data, 8)
    for name, value in expected.items():
        places = [saved[f"train/{name}"][0], float(logged[f"valid/{name}"]), found[name]]
        s.assert_close([*places, result.validations[f"valid/{name}"][0]], [value] * 4)
    assert "iou/2" in result.report(tmp_path / "report.html").read_text()
