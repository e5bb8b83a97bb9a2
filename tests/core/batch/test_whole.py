"""Batches whose arrays differ in length, against NumPy."""

import jax
import numpy as np
import optax
import pytest

import jaxtrain as jt
from tests import support as s


def graph(nodes, seed):
    rng = np.random.default_rng(seed)
    x = {"nodes": rng.normal(size=(nodes, 2)), "edges": rng.integers(nodes, size=(2, 9))}
    return {"x": x, "y": rng.normal(size=nodes), "mask": np.arange(nodes) < nodes - seed}


def apply(w, x):
    return jax.ops.segment_sum(x["nodes"][x["edges"][0]], x["edges"][1], len(x["nodes"])) @ w


def summed(g):
    total = np.zeros_like(g["x"]["nodes"])
    np.add.at(total, g["x"]["edges"][1], g["x"]["nodes"][g["x"]["edges"][0]])
    return total


MODEL, GRAPHS = jt.from_function(apply, np.ones(2)), [graph(5, 0), graph(5, 3), graph(7, 2)]
MASKED = jt.masked(jt.losses.squared_error(), "mask")
METRICS = {"mae": jt.metrics.mae(), "r2": jt.masked(jt.metrics.r2(), "mask")}
TRAINER = jt.Trainer(MODEL, jt.Objective(MASKED), optax.sgd(0.01), metrics=METRICS)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_steps_and_reports_are_exact_over_all_entries(accumulate):
    w, stream = np.ones(2), [jt.whole(g) for g in GRAPHS]
    for g in GRAPHS:
        w = w - 0.02 * (g["mask"] * (summed(g) @ w - g["y"])) @ summed(g) / g["mask"].sum()
    valid = jt.Validation(stream, keep_predictions=True)
    result = s.fit(TRAINER.replace(accumulate=accumulate), stream, valid=valid, epochs=1)
    errors, y, mask = (
        np.concatenate([f(g) for g in GRAPHS])
        for f in (lambda g: summed(g) @ w - g["y"], lambda g: g["y"], lambda g: g["mask"])
    )
    wanted = [
        w,
        np.mean(errors[mask] ** 2),
        abs(errors).mean(),
        1 - np.mean(errors[mask] ** 2) / y[mask].var(),
    ]
    s.assert_close(
        [result.model.params, *(result.history[f"valid/{n}"][0] for n in ("task", "mae", "r2"))],
        wanted,
    )
    s.assert_close(result.predictions["valid"], errors + y)
    s.assert_close(jt.predict(result.model, stream[2]), summed(GRAPHS[2]) @ w)


def test_one_graph_is_seen_as_it_was_given_and_checked():
    seen = []
    objective = jt.Objective(MASKED).add(
        "look", lambda ctx: seen.append(jax.tree.map(np.shape, dict(ctx.batch))) or ctx.output.sum()
    )
    trainer = TRAINER.replace(objective=objective)
    s.fit(trainer, jt.whole(GRAPHS[2]), devices=jax.devices())
    assert seen
    assert all(jax.tree.map(np.shape, GRAPHS[2]).items() <= shapes.items() for shapes in seen)
    assert jt.check(trainer, jt.whole(GRAPHS[2])).ok
    with pytest.raises(ValueError, match="reads 'mask'"):
        s.fit(
            jt.Trainer(MODEL, jt.Objective(jt.losses.squared_error()), optax.sgd(0.1)),
            jt.whole(GRAPHS[2]),
        )


def test_across_is_refused_because_it_joins_rows():
    model = jt.from_function(lambda w, x: w * x, 1.0)
    alike = jt.across(jt.penalties.mmd(2, lambda ctx: ctx.output), "other")
    trainer = jt.Trainer(
        model, jt.Objective(jt.losses.squared_error()).add("a", alike), optax.sgd(1)
    )
    rows = {"x": np.arange(3.0), "y": np.ones(3)}
    with pytest.raises(ValueError, match="joins the rows"):
        s.fit(trainer, jt.whole(rows), sources={"other": rows})


def test_a_rule_for_mu_starts_on_a_whole_batch_that_is_normalised():
    model = jt.from_function(lambda w, x: x @ w, np.zeros(1))
    objective = jt.Objective(jt.masked(jt.losses.squared_error(), ignore=-1))
    objective = objective.add("one", lambda ctx: 1 + 0 * ctx.output, jt.mu.relative(1.0))
    trainer = jt.Trainer(model, objective, optax.sgd(0.5), preprocess=jt.preprocess.normalize())
    data = jt.whole({"x": np.array([[10.0], [30.0]]), "y": np.array([-1.0, 3.0])})
    result = s.fit(trainer, data, epochs=1)
    s.assert_close((result.model.params, result.state.mu["one"]), (np.array([3.0]), 9.0))


def test_targets_are_checked_after_preprocess_and_errors_name_the_batch_and_the_entry():
    model = jt.from_function(lambda w, x: w * x, 0.0)
    trainer = jt.Trainer(model, jt.Objective(jt.losses.poisson()), optax.sgd(0.1))
    good, bad, gap = (jt.whole((np.ones(4), [1.0, 2.0, 3.0, last])) for last in (2, -2, np.nan))
    for data, place in [
        ([good, bad, good], "batch 1 of"),
        ([good, good, gap], "batch 2 of"),
        (gap, "In"),
    ]:
        with pytest.raises(jt.DataError, match=f"{place} the training data, 'y' at row 3 "):
            s.fit(trainer, data)
    signless = trainer.replace(preprocess=lambda b: b | {"y": abs(b["y"])} if "y" in b else b)
    assert s.fit(signless, bad, epochs=1).model.params == pytest.approx(0.1 * 2 * (2 - 1))


def test_an_export_of_a_graph_says_what_to_do(tmp_path):
    for x in (GRAPHS[0]["x"], jt.whole(GRAPHS[0])):
        with pytest.raises(ValueError, match="Pad each graph to a row"):
            jt.export(MODEL, x, tmp_path / "model")
