"""With default settings a result is right, or the call is refused before training."""

import itertools

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxtrain as jt
from tests import support as s

X = np.random.default_rng(0).normal(size=(96, 2)).astype(np.float32)
Y, GROUP = X.sum(1), np.arange(96) % 2
FRAME = pd.DataFrame(X, columns=["age", "area"])
LINE = jt.from_function(lambda w, x: x @ w, np.zeros(2))
SQUARES = jt.Objective(jt.losses.squared_error())
PLAIN = jt.Trainer(LINE, SQUARES, optax.sgd(0.1))
ON_A_SOURCE = PLAIN.replace(objective=SQUARES.add("small", lambda ctx: ctx.output**2, on="more"))
CORAL = PLAIN.replace(objective=SQUARES.add("coral", jt.penalties.coral(2, lambda ctx: ctx.output)))
OWN_MEAN = PLAIN.replace(
    objective=jt.Objective(lambda ctx: ((ctx.output - ctx.batch["y"]) ** 2).mean())
)
COUNTS = PLAIN.replace(objective=jt.Objective(jt.losses.poisson()))
EXPOSED = {"x": X, "y": np.ones(96), "exposure": np.full(96, 0.5)}
NORMALISED = PLAIN.replace(preprocess=jt.preprocess.normalize())
ROWS = {"x": X, "y": Y}


class Loader:
    def __init__(self, batches, endless=False):
        self.batches, self.endless, self.passes = batches, endless, 0

    def __iter__(self):
        self.passes += 1
        return itertools.cycle(self.batches) if self.endless else iter(self.batches)


def in_batches(rows, size):
    return list(jt.batches(rows, size))


REFUSED = {
    "indexes": (
        PLAIN,
        (FRAME[:3].set_axis([10, 11, 12]), pd.Series(Y[:3], [13, 12, 11])),
        {},
        "to_numpy",
    ),
    "swapped source": (
        ON_A_SOURCE,
        (FRAME, Y),
        {"sources": {"more": {"x": FRAME[["area", "age"]]}}},
        "the source 'more'.*same order",
    ),
    "postcodes": (PLAIN, (FRAME.assign(area=pd.Categorical(1000 + GROUP)), Y), {}, "get_dummies"),
    "mask": (PLAIN, ROWS | {"mask": GROUP}, {}, "reads 'mask'.*jt.masked"),
    "mask beside an augmentation": (
        PLAIN.replace(augment=lambda key, b: {**b, "x": -b["x"]}),
        ROWS | {"lossMask": GROUP},
        {},
        "reads 'lossMask'",
    ),
    "mask of a stream": (NORMALISED, in_batches(ROWS | {"mask": GROUP}, 8), {}, "reads 'mask'"),
    "mask of a source": (
        ON_A_SOURCE,
        ROWS,
        {"sources": {"more": ROWS | {"mask": GROUP}}},
        "source 'more'.*'mask'",
    ),
    "mask in validation": (
        PLAIN,
        ROWS,
        {"valid": ROWS | {"mask": GROUP}},
        "validation data.*'mask'",
    ),
    "Weight": (PLAIN, ROWS | {"Weight": GROUP}, {}, "Rename it to 'weight'"),
    "exposure": (PLAIN, EXPOSED, {}, "reads 'exposure'"),
    "offset": (OWN_MEAN, ROWS | {"offset": Y}, {}, "reads 'offset'"),
    "weight and a mean": (OWN_MEAN, ROWS | {"weight": GROUP}, {}, "ctx.reduce"),
    "reweight and a mean": (OWN_MEAN, ROWS, {"reweight": jt.reweighting.by_label()}, "ctx.reduce"),
    "a group without weight": (CORAL, ROWS | {"group": GROUP, "weight": GROUP}, {}, "only one"),
    "sorted groups": (
        CORAL,
        ROWS | {"group": np.sort(GROUP)},
        {"batch_size": 8, "shuffle": False},
        "no batch",
    ),
    "tiny batches": (CORAL, ROWS | {"group": GROUP}, {"batch_size": 3}, "with 2 rows each"),
    "a group to a batch": (
        CORAL,
        Loader(in_batches(ROWS | {"group": np.sort(GROUP)}, 8)),
        {},
        "no batch",
    ),
    "minibatches": (
        PLAIN.replace(optimizer=jt.optimizers.levenberg_marquardt()),
        ROWS,
        {"batch_size": 8},
        "without batch_size",
    ),
    "a stream of minibatches": (
        PLAIN.replace(optimizer=optax.lbfgs()),
        Loader(in_batches(ROWS, 48)),
        {},
        "L-BFGS.*without batch_size",
    ),
    "no monitor": (
        ON_A_SOURCE,
        ROWS,
        {"sources": {"more": ROWS}, "stop": jt.EarlyStopping()},
        "a monitor",
    ),
    "no exposure": (COUNTS, EXPOSED, {"valid": (X, np.ones(96))}, "trained with 'exposure'"),
    "endless statistics": (NORMALISED, Loader([ROWS], True), {"max_steps": 3}, "mean=, std="),
    "endless generator": (NORMALISED, itertools.repeat(ROWS), {}, "only once.*mean=, std="),
    "endless weights": (
        PLAIN,
        Loader([ROWS | {"weight": GROUP}], True),
        {"max_steps": 3},
        "mean_weight=",
    ),
    "numpy sampler": (
        ON_A_SOURCE,
        ROWS,
        {"sources": {"more": lambda key: {"x": np.random.default_rng().normal(size=(4, 2))}}},
        "jax.random",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_set_up_that_would_go_wrong_is_refused_before_any_step(name):
    trainer, data, options, message = REFUSED[name]
    begun = []
    with pytest.raises(ValueError, match=message):
        s.fit(trainer, data, callbacks=[jt.Callback(on_train_begin=begun.append)], **options)
    assert not begun


def test_init_check_and_evaluate_refuse_an_unread_mask_too():
    data = ROWS | {"mask": GROUP}
    assert [finding.kind for finding in jt.check(PLAIN, data).findings] == ["refused"]
    for call in (lambda: PLAIN.init(s.KEY, data), lambda: jt.evaluate(PLAIN, LINE, data)):
        with pytest.raises(ValueError, match="reads 'mask'"):
            call()


def test_a_model_trained_with_an_exposure_is_not_scored_without(tmp_path):
    result = s.fit(COUNTS, EXPOSED, run_dir=tmp_path)
    for model in (result.model, result.state, jt.load(tmp_path, LINE).model):
        for score in (jt.evaluate, jt.row_losses):
            with pytest.raises(ValueError, match="trained with 'exposure'"):
                score(COUNTS, model, (X, np.ones(96)))
    s.assert_close(
        jt.expected(COUNTS, result.model, {"x": X}), np.exp(X @ np.asarray(result.model.params))
    )


SORTED = np.float32(
    np.random.default_rng(0).normal(size=(8192, 2)) + np.repeat([0, 100], 4096)[:, None]
)


@pytest.mark.parametrize("kind", [list, Loader, iter])
@pytest.mark.parametrize("held", [2**28, 0])
def test_a_sorted_stream_is_measured_whole(kind, held, monkeypatch):
    monkeypatch.setattr("jaxtrain.data.stream._HELD_BYTES", held)
    weight = np.repeat([1.0, 9.0], 4096)
    stream = kind(in_batches({"x": SORTED, "y": SORTED[:, 0], "weight": weight}, 64))
    if kind is iter and not held:
        with pytest.raises(ValueError, match="only once"):
            s.fit(NORMALISED, stream, epochs=1)
        return
    result = s.fit(NORMALISED, stream, epochs=1)
    repeated = np.repeat(SORTED, weight.astype(int), 0)
    s.assert_close(
        result.model.statistics,
        {"mean": repeated.mean(0, float)[None], "std": repeated.std(0, float)[None]},
    )
    assert (result.state.mean_weight, result.state.step) == (5, 128)
    assert getattr(stream, "passes", 0) <= (1 if held else 2)


def test_a_preprocessing_of_ones_own_sees_the_whole_stream():
    peak = jt.Preprocess(
        lambda data: {"peak": data["x"].max()}, lambda fitted, b: b | {"x": b["x"] / fitted["peak"]}
    )
    result = s.fit(
        PLAIN.replace(preprocess=peak), Loader(in_batches((SORTED, SORTED[:, 0]), 64)), epochs=0
    )
    assert result.model.statistics["peak"] == SORTED.max()


@pytest.mark.parametrize("parts", [2, 5])
def test_a_task_that_takes_its_own_mean_has_the_same_step_under_accumulation(parts):
    def task(ctx):
        keep = ctx.batch["keep"]
        return (keep * (ctx.output - ctx.batch["y"]) ** 2).sum() / keep.sum()

    keep = np.float32(np.arange(96) % 50 < 9)
    objective = jt.Objective(task).add("spread", lambda ctx: jnp.var(ctx.apply(ctx.batch["x"])))
    model = LINE.replace(params=jnp.ones(2) / 2)
    trainer = jt.Trainer(model, objective, optax.sgd(0.1), accumulate=parts)
    output, centred = X.sum(1) / 2, X - X.mean(0)
    gradient = (
        2 * (keep * (output - Y)) @ X / keep.sum() + 2 * (output - output.mean()) @ centred / 96
    )
    s.assert_close(
        s.fit(trainer, ROWS | {"keep": keep}, epochs=1).model.params, 0.5 - 0.1 * gradient
    )


def test_a_mean_and_its_rows_draw_the_same_dropout_under_accumulation():
    rows = jt.losses.cross_entropy()
    by_row, at_once = (
        s.fit(jt.Trainer(s.noisy(), jt.Objective(task), optax.sgd(0.1), accumulate=3), s.classes())
        for task in (rows, lambda ctx: rows(ctx).mean())
    )
    s.assert_close(at_once.state, by_row.state)


def test_a_weight_for_each_head_a_missing_head_and_foreign_residuals_are_named():
    model, ones = jt.from_function(lambda w, x: {"a": w * x}, 1.0), np.ones(4)
    heads = jt.Trainer(model, jt.Objective(jt.head(jt.losses.poisson(), "a")), optax.sgd(0.1))
    with pytest.raises(TypeError, match="'weight' holds several arrays"):
        s.fit(heads, {"x": ones, "y": {"a": ones}, "weight": {"a": ones}})
    with pytest.raises(ValueError, match=r"needs the key 'y/a'.*\['x', 'y/b'\]"):
        s.fit(heads, {"x": ones, "y": {"b": ones}})
    edge = jt.Objective(jt.squared(lambda ctx: ctx.apply(ones[:2])["a"]))
    with pytest.raises(ValueError, match=r"residuals of shape \(2,\).*on="):
        s.fit(jt.Trainer(model, edge, jt.optimizers.levenberg_marquardt()), {"x": ones})


@pytest.mark.usefixtures("standard_ranks")
def test_a_column_is_not_broadcast_in_validation_or_in_a_let():
    def error(ctx):
        return ctx.output - ctx.batch["y"]

    rows = {"x": np.arange(3.0), "y": np.arange(3.0)}
    column, trainer = rows | {"y": rows["y"][:, None]}, s.towards_ten(optax.sgd(0.0))
    own = trainer.replace(objective=jt.Objective(lambda ctx: (error(ctx) ** 2).mean()))
    with pytest.raises(ValueError, match="'task' combines shapes"):
        s.fit(own, rows, valid=column)
    s.assert_close(s.fit(trainer, rows, valid=column).history["valid/task"], [5 / 3] * 2)
    shared = jt.Objective(lambda ctx: (ctx.features["error"] ** 2).mean()).let("error", error)
    with pytest.raises(ValueError, match="'let error' combines shapes"):
        s.fit(trainer.replace(objective=shared), column)
