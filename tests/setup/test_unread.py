"""Data that has no effect, or the wrong one, is put right or named."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxtrain as jt
from tests import support as s

pytestmark = pytest.mark.filterwarnings("error::jaxtrain.TrainingWarning")

ONES = np.ones(8, np.float32)
DATA = {"x": np.arange(16, dtype=np.float32).reshape(8, 2) / 16, "y": ONES}
FRAME = pd.DataFrame(DATA["x"], columns=["age", "area"])
MODEL = jt.from_function(lambda w, x: x @ w, np.zeros(2))
PLAIN = jt.Trainer(MODEL, jt.Objective(jt.losses.squared_error()), optax.sgd(1.0))


def said(trainer, data, **options):
    """The warnings of a run, which by default takes no step and so compiles none."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", jt.TrainingWarning)
        s.fit(trainer, data, **{"epochs": 0, **options})
    return [str(each.message) for each in caught if each.category is jt.TrainingWarning]


class Loader:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def test_keys_that_nothing_reads_are_named_once():
    idle = dict.fromkeys(["Weight", "class_weight", "exposure", "mask"], ONES)
    data = DATA | idle | {"group": np.arange(8), "_id": ONES, "offset": ONES}
    (message,) = said(PLAIN, data, valid=data)
    assert "reads 'Weight', 'class_weight', 'exposure', 'mask', so" in message
    assert "jt.masked" in message
    (message,) = said(PLAIN, DATA, valid=DATA | {"Offset": ONES})
    assert "In the validation data" in message
    assert "meant as 'offset'" in message
    with pytest.warns(jt.TrainingWarning, match="'Weight'"):
        jt.evaluate(PLAIN, MODEL, DATA | {"Weight": ONES})


def test_every_kind_of_reader_counts_and_passing_a_key_along_does_not():
    def check(batch, output, train):
        jt.require_rows(batch["check"] > 0, "check", batch["check"], "is not positive.")

    def term(ctx):
        read = jax.jit(lambda batch: batch["term"])(dict(ctx.batch))
        return read * ctx.output + ctx.memory

    own = jt.Term(term, check=check, init=lambda ctx: ctx.batch["init"].sum())
    objective = jt.Objective(jt.masked(jt.losses.squared_error(), "kept")).add("own", own)
    trainer = jt.Trainer(
        jt.from_function(lambda w, x: x["used"] @ w, np.zeros(2)),
        objective.add("rim", lambda ctx: ctx.output * ctx.batch["edge term"], on="edge"),
        optax.sgd(1.0),
        metrics={
            "step": lambda ctx: ctx.output if ctx.train else ctx.batch["metric"],
            "pass": jt.Metric(lambda ctx: ctx.batch["pass"], over_pass=lambda v, w: v.max()),
        },
        augment=lambda key, b: jax.tree.map(jnp.flip, b) | {"y": b["y"] + b["augment"]},
        preprocess=jt.Preprocess(
            lambda rows: {"top": rows["fitted"].max()},
            lambda _, b: b | ({"weight": b["applied"]} if "applied" in b else {}),
        ),
        accumulate=2,
    )
    keys = "check term init kept metric pass augment fitted applied rule idle y".split()  # noqa: SIM905
    x = {"used": DATA["x"], "spare": ONES}
    messages = said(
        trainer,
        dict.fromkeys(keys, ONES) | {"x": x},
        sources={"edge": {"x": x, "edge term": ONES, "term": ONES}},
        reweight=jt.reweighting.by_function(lambda ctx, old: ctx.batch["rule"]),
    )
    assert [message.partition(", so ")[0] for message in messages] == [
        "In the training data, no model, term or metric reads 'idle', 'x/spare'",
        "In the source 'edge', no model, term or metric reads 'term', 'x/spare'",
    ]


def test_a_callback_that_looks_at_the_batch_is_a_reader():
    data, seen = DATA | {"row": ONES}, []
    looks = jt.Callback(on_step=lambda event: seen.append(event.batch()["row"]), every=2)
    assert not said(PLAIN, data, epochs=2, callbacks=looks)
    assert len(said(PLAIN, data, epochs=2, callbacks=jt.Callback(on_step=seen.append))) == 1


def test_the_search_compiles_nothing(compilations):
    data = DATA | {"spare": ONES, "weight": ONES}
    said(PLAIN, DATA | {"_spare": ONES, "weight": ONES})
    compilations.clear()
    assert said(PLAIN, data)
    assert compilations == ["jit(_first_state)"]


def test_a_task_that_reduces_its_own_rows_ignores_weights():
    def trainer(reduce):
        task = jt.Objective(lambda ctx: reduce(ctx, (ctx.output - ctx.batch["y"]) ** 2))
        return PLAIN.replace(objective=task)

    data, mean = DATA | {"weight": ONES}, trainer(lambda ctx, rows: rows.mean())
    assert "does not read the row weights" in said(mean, data)[0]
    assert (
        "does not read the row weights" in said(mean, DATA, reweight=jt.reweighting.by_label())[0]
    )
    assert not said(mean, DATA)
    assert not said(trainer(lambda ctx, rows: ctx.reduce(rows)), data)


GROUPED = PLAIN.replace(
    objective=PLAIN.objective.add("vrex", jt.penalties.vrex(2))
    .add("irm", jt.penalties.irm(2))
    .add("coral", jt.penalties.coral(2, lambda ctx: ctx.output[:, None]))
)
SORTED = DATA | {"group": np.repeat([3, 9], 4), "weight": ONES}


@pytest.mark.parametrize(
    ("change", "options", "terms"),
    [
        ({}, {"balanced": True}, []),
        ({"group": np.full(8, 3)}, {}, ["vrex", "irm", "coral"]),
        ({"weight": np.repeat(np.float32([1, 0]), 4)}, {}, ["vrex", "irm", "coral"]),
        ({}, {"shuffle": False}, ["vrex", "coral"]),
        ({"group": np.array([3, 3, 3, 9] * 2)}, {"shuffle": False}, ["coral"]),
    ],
)
def test_a_term_whose_groups_never_meet_is_named(change, options, terms):
    messages = said(GROUPED, SORTED | change, batch_size=4, **options)
    assert [message.split("'")[1] for message in messages] == terms


def test_a_stream_of_one_group_to_a_batch_is_named_once():
    trainer = PLAIN.replace(objective=PLAIN.objective.add("vrex", jt.penalties.vrex(2)))
    (message,) = said(trainer, list(jt.batches(SORTED, 4)), epochs=2)
    assert "0 of 2 batches" in message


def test_check_reports_them_too():
    data = {"x": FRAME.assign(area=pd.Categorical(range(8))), "y": ONES, "Weight": ONES}
    found = {finding.kind: finding.message for finding in jt.check(PLAIN, data).findings}
    assert "'Weight'" in found["unread"]
    assert "'area'" in found["frames"]


def weighted(*means):
    return [DATA | {"weight": mean * ONES} for mean in means]


@pytest.mark.parametrize("kind", [list, Loader])
def test_a_weighted_stream_takes_the_step_that_arrays_would(kind):
    found = s.fit(PLAIN, kind(weighted(8.6, 8.6)), max_steps=1).state.params
    s.assert_close(found, 2 * DATA["x"].mean(0))  # the gradient of (x @ w - 1)^2 at w = 0


def test_a_stream_whose_first_weights_mislead():
    batches, still = weighted(*[1] * 256, *[9] * 256), {"epochs": 2}
    start = s.fit(PLAIN, batches, epochs=0).state
    assert start.mean_weight == 5
    still["callbacks"] = jt.Callback(on_train_begin=lambda e: e.state.replace(rate_scale=0))
    (message,) = said(PLAIN, Loader(batches), **still)
    assert "to be 1, but over 4096 rows it is 5" in message
    assert not said(PLAIN, Loader(batches), mean_weight=1, **still)


def test_threads_keep_64_bits():
    def build(key):
        model = jt.from_function(lambda w, x: w * x, np.zeros(()))
        return PLAIN.replace(model=model, optimizer=optax.sgd(0.5))

    data = {"x": np.ones(4), "y": np.full(4, 1 + 2.0**-40)}
    with jax.enable_x64():
        trainer, once = build(None), {"epochs": 1, "progress": False}
        results = [
            s.fit(trainer, [data], **once),
            s.fit(trainer, data, batch_size=2, keep_on_device=False, **once),
            jt.sweep(build, data, key=s.KEY, **once).members[0].result,
        ]
    assert [float(each.state.params) for each in results] == [1 + 2.0**-40] * 3


@pytest.mark.parametrize("as_data", [lambda x: (x, ONES), lambda x: [(x, ONES)] * 2])
def test_a_categorical_input_is_no_magnitude(as_data):
    postcodes = FRAME.assign(area=pd.Categorical([10115, 80331] * 4))
    (message,) = said(PLAIN, as_data(postcodes), valid=as_data(postcodes))
    assert "the column 'area' of 'x'" in message
    assert not said(PLAIN, as_data(FRAME.assign(area=pd.Categorical([0, 1] * 4))))


@pytest.mark.parametrize("index", [range(1, 9), range(100, 108), list("abcdefgh")])
def test_frames_whose_indexes_disagree_are_named(index):
    data = FRAME, pd.Series(ONES, index=index)
    for rows in (data, [data] * 3):
        (message,) = said(PLAIN, rows)
        assert "'x' and 'y' have different pandas indexes" in message
    assert not said(PLAIN, (FRAME.set_axis(index), data[1]))


@pytest.mark.parametrize(
    ("value", "dtype"), [(np.nan, float), (1e300, float), (None, "Float64"), ("far", object)]
)
def test_a_message_about_a_frame_names_the_column(value, dtype):
    bad = FRAME.astype(dtype)
    bad.loc[5, "area"] = value
    for use in (
        lambda: s.fit(PLAIN, (bad, ONES)),
        lambda: s.fit(PLAIN, (FRAME, ONES), valid=(bad, ONES)),
        lambda: s.fit(PLAIN, [(FRAME, ONES), (bad, ONES)], epochs=0, valid=[(bad, ONES)]),
        lambda: PLAIN.init(s.KEY, (bad, ONES)),
        lambda: jt.predict(MODEL, bad),
    ):
        with pytest.raises(jt.DataError, match=r"'x' at row 5 holds .* in the column 'area'"):
            use()


def test_the_checks_of_terms_and_of_normalize_name_the_column():
    counts = PLAIN.replace(objective=jt.Objective(jt.losses.poisson()))
    with pytest.raises(jt.DataError, match="in the column 'claims', which is a negative count"):
        s.fit(counts, (FRAME, pd.Series(-ONES, name="claims")))
    scaled = PLAIN.replace(preprocess=jt.preprocess.normalize())
    with pytest.raises(jt.DataError, match=r"in the column 'area'.*Subtract an origin"):
        s.fit(scaled, (FRAME.astype(float) + np.array([0, 1e9]), ONES))


def test_the_frame_of_a_source_is_held_to_the_training_columns():
    trainer = PLAIN.replace(objective=PLAIN.objective.add("rim", lambda c: c.output, on="edge"))
    (message,) = said(trainer, (FRAME, ONES), sources={"edge": {"x": FRAME[["area", "age"]]}})
    assert "source 'edge', 'x' has the column 'area' where the training data had 'age'" in message
    with pytest.raises(jt.DataError, match=r"source 'edge'.*in the column 'area'"):
        s.fit(trainer, DATA, sources={"edge": {"x": FRAME.assign(area=np.nan)}})
    with pytest.raises(ValueError, match=r"source 'edge', 'x' has shape \[rows, 3\]"):
        s.fit(trainer, DATA, sources={"edge": {"x": np.ones((8, 3))}})


def test_rows_of_another_width_get_our_message():
    wide = np.ones((8, 3)), ONES
    for data, valid, place in [
        (DATA, wide, "validation data"),
        (DATA, {"late": [wide]}, "validation set 'late'"),
        ([DATA, wide], None, "training data"),
    ]:
        with pytest.raises(ValueError, match=rf"{place}, 'x' has shape \[rows, 3\].*\[rows, 2\]"):
            s.fit(PLAIN, data, valid=valid)
    with pytest.raises(TypeError, match=r"on the input, where 'x' has shape \[rows, 3\]"):
        jt.predict(MODEL, wide[0])
    any_length = PLAIN.replace(model=jt.from_function(lambda w, x: w * x.mean(1), np.ones(())))
    assert not said(any_length, DATA, valid=wide)
    assert "one number for each row" in said(any_length, DATA, valid=(ONES[:, None], ONES))[0]


def test_distillation_with_a_class_that_both_models_rule_out():
    def model(*logits):
        ruled_out = jnp.array([0, 0, -jnp.inf])
        return jt.from_function(lambda w, x: x * (w + ruled_out)[None], np.array([*logits, 0.0]))

    teacher = jt.penalties.distillation(model(np.log(3), 0), temperature=1.0)
    objective = jt.Objective(jt.losses.cross_entropy()).add("teacher", teacher)
    trainer = jt.Trainer(model(0, 0), objective, optax.sgd(1.0))
    result = s.fit(trainer, (np.ones((1, 1)), [0]), epochs=1)
    s.assert_close(result.state.params, np.array([0.75, -0.75, 0]))
