"""A mask's weights count alike at any batch size, and a mask that keeps nothing is refused."""

import jax
import numpy as np
import optax
import pytest

import jaxtrain as jt
from tests import support as s
from tests.setup.test_refusals import Loader

CONSTANT = jt.from_function(lambda w, x: w + 0 * x, np.zeros(()))
SQUARES = jt.losses.squared_error()
WEIGHTED = jt.Trainer(CONSTANT, jt.Objective(jt.masked(SQUARES, "k")), optax.sgd(0.01))
ROWS = {"x": np.zeros(4), "y": np.array([0.0, 1, 0, 1]), "k": np.array([9.0, 1, 9, 1])}
SORTED = [{key: a[n : n + 1] for key, a in ROWS.items()} for n in (1, 3, 0, 2)]


def by_hand(batches, mean=5):
    """SGD on each batch's mean of k * (w - y)^2 over the data set's mean k."""
    w = 0
    for batch in batches:
        w -= 0.01 * np.mean(2 * batch["k"] * (w - batch["y"])) / mean
    return w


@pytest.mark.parametrize(("size", "parts"), [(1, 1), (3, 2)])
def test_the_weights_of_a_mask_do_not_cancel_in_small_batches(size, parts):
    trainer = WEIGHTED.replace(accumulate=parts) if parts > 1 else WEIGHTED
    result = s.fit(trainer, ROWS, batch_size=size, shuffle=False)
    s.assert_close(result.model.params, by_hand(2 * list(jt.batches(ROWS, size))))


def test_nor_on_a_stream_or_a_source_and_a_resumed_run_keeps_their_mean(tmp_path):
    s.fit(WEIGHTED, Loader(SORTED), max_steps=6, run_dir=tmp_path)
    resumed = s.fit(WEIGHTED, Loader(SORTED), run_dir=tmp_path)
    s.assert_close(resumed.model.params, by_hand(2 * SORTED))
    objective = jt.Objective(lambda ctx: 0 * ctx.output).add("a", jt.masked(SQUARES, "k"), on="s")
    sources = {"s": jt.Source(ROWS | {"y": np.ones(4), "k": np.array([9.0, 0, 0, 1])}, 1)}
    result = s.fit(WEIGHTED.replace(objective=objective), {"x": [0.0]}, sources=sources, epochs=4)
    s.assert_close(result.model.params, 1 - (1 - 0.02 * 9 / 5) * (1 - 0.02 / 5))


@pytest.mark.parametrize("mask", [{"ignore": -1}, {"mask": "k"}], ids=["ignore", "weights"])
def test_a_step_is_not_scaled_by_the_weights_of_rows_that_are_left_out(mask):
    y, k, weight = np.array([[1.0, 2, -1, -1], [300, 100, 0, 0], [1, 3, 50, 0]])
    data = {"x": np.zeros(4), "y": y, "weight": weight} | ({"k": k} if "mask" in mask else {})
    objective = jt.Objective(jt.masked(SQUARES, **mask))
    mean = np.average(y[:2] ** 2, weights=(weight * data.get("k", 1))[:2])
    s.assert_close(s.step_once(WEIGHTED.replace(objective=objective), data)[1].loss, mean)


def test_the_mean_is_measured_on_traced_rows_with_whole_weights_too():
    state = jax.jit(WEIGHTED.init)(s.KEY, ROWS | {"weight": np.array([3, 1, 0, 0])})
    s.assert_close(state.mask_means["task"], (3 * 9 + 1) / 4)


def test_a_penalty_of_the_task_has_the_tasks_denominator():
    of_task = jt.Term(lambda ctx: ctx.task(), follows_task=True)
    trainer = WEIGHTED.replace(objective=WEIGHTED.objective.add("again", of_task))
    data = {"x": np.zeros((2, 3)), "y": np.ones((2, 3)), "k": np.array([[9.0, 3, 0], [3, 0, 0]])}
    state = trainer.init(s.KEY, data)
    terms = s.step_once(trainer, {key: a[:1] for key, a in data.items()}, state)[1].terms
    s.assert_close([terms["task"], terms["again"]], [12 / (2 * 5)] * 2)


KNOWN = WEIGHTED.replace(objective=jt.Objective(jt.masked(SQUARES, ignore=np.nan)))
FULL, EMPTY = ({"x": np.zeros(2), "y": np.full(2, y)} for y in (10.0, np.nan))


def with_term(**options):
    objective = jt.Objective(lambda ctx: 0 * ctx.output)
    return KNOWN.replace(objective=objective.add("a", KNOWN.objective.terms["task"], **options))


@pytest.mark.parametrize(
    ("trainer", "data", "options", "message"),
    [
        (KNOWN, EMPTY, {}, "'task' leaves out every entry of the training data"),
        (KNOWN, Loader([EMPTY] * 3), {}, "every entry of the training data"),
        (KNOWN, {**FULL, "y": [1, np.nan], "weight": [0, 1]}, {}, "every entry"),
        (KNOWN.replace(objective=jt.Objective(jt.losses.reconstruction())), EMPTY, {}, "every"),
        (with_term(on="s"), FULL, {"sources": {"s": EMPTY}}, "every entry of the source 's'"),
        (KNOWN, FULL, {"valid": EMPTY, "stop": jt.EarlyStopping()}, "'valid/task' is monitored"),
        (
            KNOWN,
            FULL,
            {"valid": [EMPTY], "stop": jt.EarlyStopping(lambda logs: logs["valid/task"], "min")},
            "is monitored",
        ),
        (
            KNOWN,
            FULL,
            {"valid": EMPTY, "callbacks": jt.callbacks.reduce_on_plateau("valid/task")},
            "is monitored",
        ),
    ],
)
def test_a_mask_that_keeps_nothing_is_refused(trainer, data, options, message):
    with pytest.raises(ValueError, match=message):
        s.fit(trainer, data, **options)


def test_but_not_if_labels_come_late_or_nothing_needs_them():
    late = Loader([EMPTY] * 2000 + [FULL])
    options = {"valid": {"late": late, "bare": EMPTY}, "stop": jt.EarlyStopping(), "epochs": 1}
    result = s.fit(KNOWN, late, **options)
    s.assert_close(result.history["late/task"], [9.8**2])
    assert np.isnan(result.history["bare/task"]).all()
    assert np.isnan(s.fit(with_term(mu=0), EMPTY).history["train/a"]).all()
    labelling = KNOWN.replace(augment=lambda key, batch: batch | {"y": batch["x"] + 10})
    s.assert_close(s.fit(labelling, EMPTY, epochs=1).model.params, 0.2)


@pytest.mark.parametrize("metric", [jt.metrics.mae(), jt.metrics.r2()])
def test_a_metric_may_not_score_what_marks_a_missing_target(metric):
    objective = jt.Objective(jt.masked(SQUARES, ignore=-999))
    trainer = WEIGHTED.replace(objective=objective, metrics={"m": metric})
    data = {"x": np.zeros(3), "y": [1.0, -999, 3], "other": [-999.0, 0, 0]}
    with pytest.raises(jt.DataError, match=r"row 1.*jt.masked\(term, ignore=-999\)"):
        s.fit(trainer, data)
    s.fit(trainer, data | {"y": [1.0, 2, 3]})
    metrics = {
        "same": jt.masked(jt.metrics.mae(), ignore=-999),
        "other": jt.head(jt.metrics.mae(), target="other"),
    }
    scores = jt.evaluate(trainer.replace(metrics=metrics), CONSTANT, data)
    assert scores == {"task": 5, "same": 2, "other": 333}


def test_another_loss_may_train_on_an_ignored_class_but_not_on_a_negative_mark():
    def fit(ignore):
        objective = jt.Objective(jt.masked(SQUARES, ignore=ignore)).add("h", jt.losses.huber())
        metrics = {"mae": jt.head(jt.metrics.mae(), output=abs)}
        return s.fit(
            WEIGHTED.replace(objective=objective, metrics=metrics), ([0.0] * 2, [ignore, 4])
        )

    assert fit(0).history["train/mae"][0] == 2
    with pytest.raises(jt.DataError, match="'h' would score it"):
        fit(-999)


def test_a_mark_says_nothing_of_another_sources_targets():
    objective = jt.Objective(jt.masked(SQUARES, ignore=-9)).add("edge", SQUARES, on="edge")
    sources = {"edge": {"x": [0.0], "y": [-9.0]}}
    result = s.fit(WEIGHTED.replace(objective=objective), s.ONE_ROW, sources=sources)
    assert result.history["train/edge"][0] == 81
