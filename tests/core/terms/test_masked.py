"""`jt.masked`: values from PyTorch, MONAI and scikit-learn, and one denominator for each term."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt
from jaxtrain.losses import labels
from tests import support as s

REFERENCE = s.reference("masked")
CROSS_ENTROPY = jt.losses.cross_entropy()


@pytest.mark.parametrize("case", REFERENCE["losses"], ids=lambda case: case["name"])
def test_losses_and_their_gradients_match_the_reference(case, x64):
    given = REFERENCE["inputs"][case["data"]]
    y, batch, mask = np.array(given["y"], float if case["name"] == "mse" else int), {}, None
    if case["name"] == "mse":
        term = jt.losses.squared_error()
    elif case["name"] == "soft_dice":
        term = jt.losses.dice(case["smooth"], per_row=not case["pooled_over_batch"])
    else:
        term = jt.losses.cross_entropy(case["label_smoothing"])
        if case["use_class_weights"]:
            mask, batch["k"] = "k", np.array(given["class_weights"])[y.clip(0)]
    term = jt.masked(term, mask, ignore=given.get("ignore_index", np.nan))
    value, gradient = s.on_output(term, given["output"], y=y, **batch)
    s.assert_matches_reference(value, case["value"])
    s.assert_matches_reference(gradient, case["d_value_d_output"])


@pytest.mark.parametrize(
    "case", [case for case in REFERENCE["losses"] if case["name"] == "soft_dice"]
)
def test_a_masked_dice_loss_is_a_metric_too(case, x64):
    given = REFERENCE["inputs"][case["data"]]
    dice = jt.losses.dice(case["smooth"], per_row=not case["pooled_over_batch"])
    task, dice = (jt.masked(each, ignore=given["ignore_index"]) for each in (CROSS_ENTROPY, dice))
    model = jt.from_function(lambda w, x: w * x, 1.0)
    trainer = jt.Trainer(model, jt.Objective(task), optax.sgd(0.0), metrics={"dice": dice})
    data = np.array(given["output"]), np.array(given["y"])
    history = s.fit(trainer, data, valid=data, epochs=1).history
    s.assert_matches_reference(history["train/dice"] + history["valid/dice"], 2 * [case["value"]])


def tokens(rows=24, seed=0):
    """Padded sequences whose later rows are shorter, and a size that most rows lack."""
    rng = np.random.default_rng(seed)
    kept = np.arange(5) < np.sort(rng.integers(0, 6, rows))[::-1, None]
    size = np.where(rng.random(rows) < 0.3, rng.normal(size=rows), np.nan)
    return {
        "x": rng.normal(size=(rows, 5, 4)).astype(np.float32),
        "y": {"tokens": np.where(kept, rng.integers(3, size=kept.shape), -100), "size": size},
        "weight": s.weights(rows, seed),
    }


def two_heads(params, x):
    return {"tokens": x @ params["tokens"], "size": x[:, 0] @ params["size"]}


DATA = tokens()
PARAMS = {"tokens": np.sin(np.arange(12.0)).reshape(4, 3), "size": np.cos(np.arange(4.0))}


@functools.cache
def trainer_of(**options):
    return build(None, 0.5).replace(**options)


def build(key, mu):
    def own(ctx):
        return (ctx.output - ctx.batch["y"]) ** 2

    objective = jt.Objective(jt.head(jt.masked(CROSS_ENTROPY, ignore=-100), "tokens"))
    objective = objective.add("size", jt.masked(jt.head(own, "size"), ignore=np.nan), mu)
    metrics = {
        "accuracy": jt.head(jt.masked(jt.metrics.accuracy(), ignore=-100), "tokens"),
        "perplexity": jt.head(jt.masked(jt.metrics.perplexity(), ignore=-100), "tokens"),
        "rmse": jt.head(jt.masked(jt.metrics.rmse(), ignore=np.nan), "size"),
    }
    model = jt.from_function(two_heads, PARAMS)
    return jt.Trainer(model, objective, optax.sgd(1.0), metrics=metrics)


def by_hand(data, mu=0.5):
    """The report, and the parameters after one step on all rows."""
    x, y, w = data["x"].astype(float), data["y"], data["weight"].astype(float)
    kept, known = y["tokens"] >= 0, ~np.isnan(y["size"])
    log_p, hot = s.log_softmax(x @ PARAMS["tokens"]), np.eye(3)[y["tokens"].clip(0)]
    wk, error = w[:, None] * kept, np.where(known, x[:, 0] @ PARAMS["size"] - y["size"], 0)
    task = (wk * -(hot * log_p).sum(-1)).sum() / wk.sum()
    size = (w * error**2).sum() / (w * known).sum()
    accuracy = (wk * (log_p.argmax(-1) == y["tokens"])).sum() / wk.sum()
    report = {"task": task, "size": size, "accuracy": accuracy}
    report |= {"perplexity": np.exp(task), "rmse": size**0.5}
    slopes = {
        "tokens": np.einsum("rt,rtd,rtc->dc", wk, x, np.exp(log_p) - hot) / wk.sum(),
        "size": mu * 2 * (w * error) @ x[:, 0] / (w * known).sum(),
    }
    return report, {name: PARAMS[name] - slopes[name] for name in PARAMS}


@pytest.mark.parametrize(("parts", "devices"), [(1, None), (5, None), (2, 4)])
def test_a_step_and_its_report_are_exact_in_parts_and_on_several_devices(parts, devices):
    devices = devices and jax.devices()[:devices]
    result = s.fit(trainer_of(accumulate=parts), DATA, epochs=1, devices=devices)
    report, params = by_hand(DATA)
    s.assert_close(result.model.params, params)
    s.assert_close({name: result.history[f"train/{name}"][0] for name in report}, report)
    s.assert_close(result.history["train/loss"][0], report["task"] + 0.5 * report["size"])


@pytest.mark.parametrize("size", [2, 7, "stream"])
def test_a_report_does_not_depend_on_the_batches(size):
    data, size = (list(jt.batches(DATA, 2)), None) if size == "stream" else (DATA, size)
    trainer = trainer_of()
    s.assert_close(jt.evaluate(trainer, trainer.model, data, size), by_hand(DATA)[0])


def test_your_own_loop_adds_up_the_same_report():
    trainer = trainer_of()
    state, step = trainer.init(s.KEY, DATA), jax.jit(trainer.eval_step)
    infos = [step(state, batch) for batch in jt.batches(DATA, 8)]
    sums, weight = jax.tree.map(lambda *a: sum(a), *[(info.sums, info.weight) for info in infos])
    found, report = trainer.summarize(sums, weight), by_hand(DATA)[0]
    s.assert_close({name: found[name] for name in report}, report)


def test_members_of_a_vectorised_sweep_each_take_the_exact_step():
    options = {"key": s.KEY, "epochs": 1, "mode": "vmap", "progress": False}
    study = jt.sweep(build, DATA, over={"mu": [0.25, 2.0]}, **options)
    for member in study.members:
        s.assert_close(member.result.model.params, by_hand(DATA, **member.point)[1], atol=1e-5)


def test_a_resume_within_an_epoch_keeps_every_denominator(tmp_path):
    trainer, options = trainer_of(), {"batch_size": 2, "valid": DATA}
    s.fit(trainer, DATA, max_steps=5, run_dir=tmp_path, **options)
    resumed = s.fit(trainer, DATA, run_dir=tmp_path, **options)
    s.assert_same_run(resumed, s.fit(trainer, DATA, **options))


def test_with_nothing_kept_a_step_gives_no_gradient_and_a_pass_gives_nan():
    data = DATA | {"y": DATA["y"] | {"size": np.full(24, np.nan)}}
    state, info = s.step_once(trainer_of(), data)
    s.assert_close(state.params["size"], PARAMS["size"], rtol=1e-7)
    assert info.loss == info.terms["task"]
    found = jt.evaluate(trainer_of(), state, data)
    assert np.isnan([found["size"], found["rmse"]]).all()


def test_rows_losses_and_expected_values_are_those_of_the_tasks_head():
    trainer, y = trainer_of(), DATA["y"]["tokens"]
    log_p = s.log_softmax(DATA["x"] @ PARAMS["tokens"])
    each = -np.take_along_axis(log_p, y.clip(0)[..., None], -1)[..., 0] * (y >= 0)
    s.assert_close(
        jt.row_losses(trainer, trainer.model, DATA), each.sum(1) / (y >= 0).sum(1).clip(1)
    )
    s.assert_close(jt.expected(trainer, trainer.model, {"x": DATA["x"]}), np.exp(log_p))


def test_a_controller_sees_the_masked_value_and_waits_while_nothing_is_kept():
    follow = jt.Controller(lambda _: (7.0, None), lambda mu, _, signals: (signals.terms["a"], None))
    term = jt.masked(lambda ctx: ctx.batch["a"], "kept")
    trainer = s.regressor().replace(objective=s.regressor().objective.add("a", term, follow))
    data = s.amounts(4) | {"a": np.array([1.0, 3.0, np.nan, 9.0]), "kept": np.arange(4) < 2}
    state, step = trainer.init(s.KEY, data), jax.jit(trainer.train_step)
    assert step(state, data)[0].mu["a"] == 2
    assert step(state, data | {"kept": np.zeros(4, bool)})[0].mu["a"] == 7


LOSSES = {
    name: (getattr(jt.losses, name)(), y)
    for name, y in {
        "cross_entropy": "classes",
        "dice": "classes",
        "binary_cross_entropy": "shares",
        "bernoulli": "shares",
        **dict.fromkeys(["squared_error", "huber", "reconstruction"], "amounts"),
        **dict.fromkeys(["poisson", "gamma", "tweedie"], "amounts"),
    }.items()
} | {"softened": (jt.losses.softened(CROSS_ENTROPY), "classes")}
METRICS = {
    name: (getattr(jt.metrics, name)(), y)
    for y, names in {
        "classes": "accuracy top_k_accuracy f1 iou precision recall perplexity",
        "shares": "binary_accuracy auc",
        "amounts": "mae rmse r2 gini lift actual_over_expected",
    }.items()
    for name in names.split()
}


def test_the_tables_cover_every_loss_and_metric():
    assert set(LOSSES) == set(jt.losses.__all__)
    assert set(METRICS) == set(jt.metrics.__all__) - {"lift_curve", "on"}


@functools.cache
def on_three_heads(mask):
    def shown(scorer, y):
        return jt.head(jt.masked(scorer, mask) if mask else scorer, y)

    objective = jt.Objective(lambda ctx: jnp.zeros(()))
    for name, pair in LOSSES.items():
        objective = objective.add(name, shown(*pair))
    model = jt.from_function(
        lambda w, x: {"classes": x @ w, "shares": x @ w[:, 0], "amounts": x @ w[:, 1]},
        PARAMS["tokens"] / 3,
    )
    metrics = {name: shown(*pair) for name, pair in METRICS.items()}
    return jt.Trainer(model, objective, optax.sgd(1.0), metrics=metrics)


@pytest.mark.parametrize("shape", [(20,), (5, 2, 2)], ids=["rows", "positions"])
def test_every_loss_and_metric_under_a_mask_is_itself_on_what_is_kept(shape):
    """Those on the kept entries alone are held to their references in their own tests."""
    rng, kept = np.random.default_rng(0), np.arange(20) % 3 > 0
    y = {"classes": rng.integers(3, size=20), "shares": 1.0 * (rng.random(20) < 0.5)}
    y["amounts"] = rng.gamma(2, size=20)
    flat = {"x": rng.normal(size=(20, 4)), "y": y}
    junk = {"classes": 255, "shares": np.nan, "amounts": -np.inf}
    spoilt = flat | {"y": {name: np.where(kept, y[name], junk[name]) for name in y}, "mask": kept}
    spoilt = jax.tree.map(lambda a: a.reshape(*shape, *a.shape[1:]), spoilt)

    def outcome(trainer, data):
        result = s.fit(trainer, data, epochs=1)
        history = s.untimed(result.history)
        if len(shape) > 1:  # r2 is then a mean over the last axis, as test_confusion.py holds
            del history["train/r2"]
        return result.model.params, history

    alone = jax.tree.map(lambda a: a[kept], flat)
    found = outcome(on_three_heads("mask"), spoilt)
    s.assert_close(found, outcome(on_three_heads(None), alone), rtol=1e-4, atol=1e-5)


def test_a_left_out_row_may_lack_its_exposure_offset_and_group():
    kept = np.arange(8) != 0
    data = {"x": s.amounts(8)["x"], "y": np.arange(8.0), "exposure": s.weights(8)}
    data |= {"offset": s.weights(8, 1) / 5, "group": np.arange(8.0) % 2}
    spoilt = {k: v if k == "x" else np.where(kept, v, np.nan) for k, v in data.items()}

    def value(wrap, data):
        objective = jt.Objective(wrap(jt.losses.poisson())).add("v", wrap(jt.penalties.vrex(2)))
        return s.loss_and_gradient(s.regressor().replace(objective=objective), data)

    (loss, _), gradient = value(lambda term: jt.masked(term, ignore=np.nan), spoilt)
    (plain, _), expected = value(lambda term: term, {k: v[kept] for k, v in data.items()})
    s.assert_close((loss, gradient), (plain, expected), rtol=1e-4)


def test_a_term_may_read_beyond_its_mask_and_is_still_spared_what_is_unusable():
    def slopes(ctx):
        twice = ctx.output + ctx.apply(ctx.batch["x"])
        error = twice - ctx.batch["y"]
        return (error - jnp.roll(error, 1, 1)) ** 2 + 0 * twice**0.5

    output, y, kept = [[1.0, 2.0, 4.0, -1.0]], [[7.0, 3.0, 3.0, np.nan]], [[0, 1, 1, 0]]
    term = jt.masked(slopes, "kept")
    loss, gradient = s.on_output(term, output, y=np.array(y), kept=np.array(kept))
    s.assert_close((loss, gradient), ((6**2 + 4**2) / 2, np.array([[-12, 12 - 8, 8, 0]])))


def test_a_metric_of_all_positions_takes_sequences_of_several_lengths():
    y = np.arange(10.0)
    stream = [{"x": (a + 1).reshape(2, -1, 1), "y": a.reshape(2, -1, 1)} for a in (y[:4], y[4:])]
    metrics = {"r2": jt.masked(jt.metrics.r2(), ignore=0)}
    model = jt.from_function(lambda w, x: w * x, 1.0)
    trainer = s.regressor(metrics=metrics).replace(model=model)
    s.assert_close(jt.evaluate(trainer, model, stream)["r2"], 1 - 1 / y[1:].var())


def test_the_sum_reduction_adds_up_what_is_kept():
    objective = jt.Objective(jt.masked(lambda ctx: ctx.batch["a"], "k"), reduction="sum")
    data = s.amounts(4) | {"a": np.array([1.0, 2.0, 4.0, 8.0]), "k": np.array([1, 0, 2, 1])}
    info = s.step_once(s.regressor(accumulate=2).replace(objective=objective), data)[1]
    assert info.loss == 17


def test_a_non_finite_step_names_the_kept_row_at_fault():
    term = jt.masked(lambda ctx: jnp.log(ctx.batch["a"]) + ctx.output[:, 0], "k")
    data = s.amounts(6) | {"a": np.array([1, -1, 1, 1, -1, 1.0]), "k": np.arange(6) != 1}
    with pytest.raises(jt.NonFiniteError) as caught:
        s.fit(s.regressor().replace(objective=jt.Objective(term)), data)
    assert caught.value.rows == [4]


def changed(row, value):
    return np.where(np.arange(8) == row, value, 1)


@pytest.mark.parametrize(
    ("term", "data", "message"),
    [
        *[
            (CROSS_ENTROPY, {"y": changed(3, label)}, rf"row 3.*jt.masked\(term, ignore={text}\)")
            for label, text in [(-100, -100), (255, 255), (-1, -1), (np.nan, "np.nan")]
        ],
        (jt.masked(CROSS_ENTROPY, ignore=-1), {"y": changed(3, 7)}, "row 3 holds 7"),
        (jt.masked(CROSS_ENTROPY, ignore=-1), {"y": changed(3, np.nan)}, "row 3 holds nan"),
        (jt.masked(CROSS_ENTROPY, "k"), {"y": changed(3, 7), "k": np.arange(8) > 2}, "row 3 holds"),
        (jt.masked(CROSS_ENTROPY, "k"), {"k": changed(2, -1)}, "row 2.*weights of 0 or more"),
        (jt.masked(CROSS_ENTROPY, "k"), {}, "needs the key 'k'"),
        (jt.masked(CROSS_ENTROPY, lambda batch: batch["x"][0]), {}, "mask has shape"),
        (jt.masked(jt.penalties.l2(), ignore=-1), {}, "mask would have no effect"),
        (jt.masked(lambda ctx: ctx.output[:, 0], "k"), {"k": np.ones((8, 3))}, "for each entry"),
        (
            jt.masked(jt.penalties.coral(2, "a"), "k"),
            {"k": np.ones((8, 3))},
            "needs a mask of whole rows",
        ),
        (jt.masked(CROSS_ENTROPY, ignore=-1), {"y": {"a": changed(0, 0)}}, "holds several"),
    ],
)
def test_refusals(term, data, message):
    with pytest.raises(ValueError, match=message):
        s.fit(s.classifier(metrics={}).replace(objective=jt.Objective(term)), s.classes(8) | data)


def test_your_own_term_on_a_masked_task_and_mixup_are_refused():
    objective = jt.Objective(jt.masked(CROSS_ENTROPY, ignore=-1))
    squared = objective.add("squared", lambda ctx: ctx.task() ** 2)
    with pytest.raises(ValueError, match=r"Wrap that term in jt\.masked too"):
        s.fit(s.classifier().replace(objective=squared), s.classes(8))
    with pytest.raises(ValueError, match="mixup would blend"):
        s.classifier(augment=jt.augment.chain(jt.augment.mixup())).replace(objective=objective)
    with pytest.raises(TypeError, match="pass ignore=-100"):
        jt.masked(CROSS_ENTROPY, -100)


def test_a_large_vocabulary_gives_the_same_loss_and_gradient_and_hides_what_is_left_out():
    rng = np.random.default_rng(0)
    logits, y = rng.normal(size=(4, 64, 4096)), rng.integers(4096, size=(4, 64))
    kept, log_p = y % 3 > 0, s.log_softmax(logits)
    target = 0.9 * (y[..., None] == np.arange(4096)) + 0.1 / 4096
    term = jt.masked(jt.losses.cross_entropy(0.1), ignore=-100)
    spoilt = np.where(kept[..., None], logits, np.nan)
    loss, gradient = s.on_output(term, spoilt, y=np.where(kept, y, -100))
    s.assert_close(loss, -(target * log_p).sum(-1)[kept].mean())
    s.assert_close(gradient, kept[..., None] * (np.exp(log_p) - target) / kept.sum(), atol=1e-9)
    found = labels.own_logits(jnp.array([-1, 3, 0.5, 2]), jnp.arange(12.0).reshape(4, 3))
    np.testing.assert_array_equal(found, [np.nan, np.nan, np.nan, 11])


@pytest.mark.parametrize(
    ("mixed", "slopes"),
    [(lambda a: jnp.diff(a, append=a[:, -1:]), [1, 2]), (lambda a: a.cumsum(1), [0, 1])],
)
@pytest.mark.parametrize("key", ["y", "level"])
def test_a_finite_padding_spoils_no_neighbour(mixed, slopes, key):
    term = jt.masked(lambda ctx: (mixed(ctx.output) - jnp.log(ctx.batch[key])) ** 2, "mask")
    trainer = jt.Trainer(jt.from_function(jnp.multiply, 0.0), jt.Objective(term), optax.sgd(1.0))
    mask = np.array([[True, True, False, False]])
    data = {"x": np.array([[0.0, 1, 3, 6]]), key: 3 * mask, "mask": mask}
    s.assert_close(s.fit(trainer, data, epochs=1).model.params, 2 * np.log(3) * np.mean(slopes))


def test_a_padding_whose_value_the_term_hides_spoils_no_shared_parameter():
    def guarded(ctx):
        y, gap = ctx.batch["y"], jnp.diff(ctx.batch["day"], append=9).astype(float)
        return gap * jnp.where(y > 0, ctx.params * jnp.log(y * ctx.batch["price"]), 0)

    objective = jt.Objective(jt.masked(guarded, "mask"))
    trainer = jt.Trainer(jt.from_function(jnp.multiply, 1.0), objective, optax.sgd(1.0))
    mask = np.array([[True, True, False]])
    data = {
        "x": np.ones((1, 3)),
        "y": 3.0 * mask,
        "price": 2.0 * mask,
        "day": np.array([[0, 1, 4]]),
    }
    s.assert_close(s.fit(trainer, data | {"mask": mask}, epochs=1).model.params, 1 - 2 * np.log(6))


def test_a_masked_term_may_run_a_while_loop_on_a_let_of_the_data():
    def halved(ctx):
        goal = jax.lax.while_loop(lambda a: a.max() > 3, lambda a: a / 2, ctx.features["goal"])
        return (ctx.output - goal) ** 2

    objective = jt.Objective(jt.masked(halved, "mask")).let("goal", lambda ctx: ctx.batch["y"])
    trainer = jt.Trainer(jt.from_function(jnp.multiply, 0.0), objective, optax.sgd(0.5))
    data = {"x": np.ones(2), "y": np.array([8.0, 0]), "mask": np.array([True, False])}
    assert s.fit(trainer, data, epochs=1).model.params == 2


@pytest.mark.parametrize("key", ["y", "reward"])
def test_a_padding_that_only_the_gradient_reads_stays_as_it_is(key):
    def surrogate(ctx):
        returns = jax.lax.cumsum(ctx.batch[key], 1, reverse=True)
        return -(ctx.output - jax.lax.stop_gradient(ctx.output)) * returns

    objective = jt.Objective(jt.masked(surrogate, "mask"))
    trainer = jt.Trainer(jt.from_function(jnp.multiply, 0.0), objective, optax.sgd(1.0))
    data = {"x": np.ones((1, 3)), key: np.array([[1.0, 2, 0]]), "mask": np.array([[1, 1, 0]]) > 0}
    s.assert_close(s.fit(trainer, data, epochs=1).model.params, (3 + 2) / 2)


def test_a_finite_padding_spoils_no_shared_parameter_and_can_be_read_on_purpose():
    def scaled(ctx):
        return ctx.params["scale"] * (ctx.output - jnp.log(ctx.batch["y"])) ** 2

    def growth(ctx):
        return jnp.diff(ctx.output - ctx.batch["y"], prepend=0.0) ** 2

    model = jt.from_function(lambda p, x: p["w"][x], {"w": np.zeros(3), "scale": 1.0})
    data = {"x": np.arange(3), "y": np.array([np.e, 0, np.e]), "k": np.array([True, False, True])}
    for term, wanted in [
        (scaled, {"scale": 1.0, "w": np.array([-1.0, 0, -1])}),
        (growth, {"scale": 0.0, "w": np.e * np.array([-1, 1, -1])}),
    ]:
        trainer = jt.Trainer(model, jt.Objective(jt.masked(term, "k")), optax.sgd(1.0))
        s.assert_close(s.loss_and_gradient(trainer, data)[1], wanted)
