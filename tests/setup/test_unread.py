"""An unread weight, mask, exposure or offset is refused. `jt.check` finds other unread keys."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt
from tests import support as s

ONES = np.ones(8, np.float32)
DATA = {"x": np.arange(16, dtype=np.float32).reshape(8, 2) / 16, "y": ONES}
MODEL = jt.from_function(lambda w, x: x @ w, np.zeros(2))
PLAIN = jt.Trainer(MODEL, jt.Objective(jt.losses.squared_error()), optax.sgd(1.0))


@pytest.mark.parametrize("key", ["Weight", "class_weight", "weights", "Exposure", "mask", "Offset"])
def test_an_unread_key_is_refused_wherever_it_turns_up(key):
    data = DATA | {key: ONES}
    for place, use in [
        ("training data", lambda: s.fit(PLAIN, data, valid=data)),
        ("validation data", lambda: s.fit(PLAIN, DATA, valid=data)),
        ("", lambda: jt.evaluate(PLAIN, MODEL, data)),
    ]:
        with pytest.raises(ValueError, match=f"{place}, no model, term or metric reads '{key}'"):
            use()


def test_other_keys_train_in_silence_and_check_reports_them():
    data = DATA | {"group": np.arange(8) % 2, "_mask": ONES, "offset": 0 * ONES, "wieght": ONES}
    s.assert_close(s.fit(PLAIN, data, epochs=1).model.params, 2 * DATA["x"].mean(0))
    (finding,) = jt.check(PLAIN, data).findings
    assert finding.kind == "unread"
    assert "reads 'wieght'. If 'wieght' is meant as 'weight'" in finding.message


def readers(word):
    """A set-up in which each key has a reader of another kind, and ends in ``word``."""

    def check(batch, output, train):
        jt.require_rows(batch[f"check{word}"] > 0, "check", batch["y"], "is not positive.")

    def term(ctx):
        read = jax.jit(lambda batch: batch[f"term{word}"])(dict(ctx.batch))
        return read * ctx.output + ctx.memory

    def applied(statistics, batch):
        if f"applied{word}" not in batch:
            return batch
        return batch | {"weight": batch[f"applied{word}"] * batch.get("weight", 1.0)}

    own = jt.Term(term, check=check, init=lambda ctx: ctx.batch[f"init{word}"].sum())
    objective = jt.Objective(jt.masked(jt.losses.squared_error(), f"kept{word}")).add("own", own)
    trainer = jt.Trainer(
        jt.from_function(lambda w, x: x["used"] @ w, np.zeros(2)),
        objective.add("rim", lambda ctx: ctx.output * ctx.batch[f"edge{word}"], on="edge"),
        optax.sgd(0.01),
        metrics={
            "step": lambda ctx: ctx.output if ctx.train else ctx.batch[f"metric{word}"],
            "pass": jt.Metric(lambda c: c.batch[f"pass{word}"], over_pass=lambda v, w: v.max()),
        },
        augment=lambda key, b: jax.tree.map(jnp.flip, b) | {"y": b["y"] + b[f"augment{word}"]},
        preprocess=jt.Preprocess(
            lambda rows: {"top": rows[f"fitted{word}"].max()},
            applied,
        ),
        accumulate=2,
    )
    keys = "check term init kept metric pass augment fitted applied rule".split()  # noqa: SIM905
    x = {"used": DATA["x"], "spare": ONES}
    options = {
        "sources": {"edge": {"x": x, f"edge{word}": ONES}},
        "reweight": jt.reweighting.by_function(lambda ctx, old: ctx.batch[f"rule{word}"]),
    }
    return trainer, {f"{key}{word}": ONES for key in keys} | {"x": x, "y": ONES}, options


def test_every_kind_of_reader_counts_and_passing_a_key_along_does_not():
    trainer, data, options = readers("_mask")
    assert s.fit(trainer, data, epochs=1, **options).state.step == 1
    with pytest.raises(ValueError, match=r"In the training data.* reads 'idle_mask'"):
        s.fit(trainer, data | {"idle_mask": ONES}, **options)
    options["sources"]["edge"]["term_mask"] = ONES
    with pytest.raises(ValueError, match=r"In the source 'edge'.* reads 'term_mask'"):
        s.fit(trainer, data, **options)


def test_check_knows_every_kind_of_reader_too():
    trainer, data, options = readers("")
    options["sources"]["edge"]["term"] = ONES
    findings = jt.check(trainer, data | {"idle": ONES}, **options).findings
    (message,) = (finding.message for finding in findings if finding.kind == "unread")
    assert "reads 'edge/term', 'edge/x/spare', 'idle', 'x/spare'." in message


def test_a_key_for_a_callback_reaches_it():
    data, seen = DATA | {"row": np.arange(8), "_mask": ONES}, []
    looks = jt.Callback(on_step=lambda event: seen.append(event.batch()), every=2)
    s.fit(PLAIN, data, callbacks=looks)
    assert (sorted(seen[0]["row"].tolist()), seen[0]["_mask"].sum()) == (list(range(8)), 8)


def test_the_search_compiles_nothing(compilations):
    with pytest.raises(ValueError, match="reads 'mask'"):
        s.fit(PLAIN, DATA | {"mask": ONES, "weight": ONES})
    compilations.clear()
    with pytest.raises(ValueError, match="reads 'row_mask'"):
        s.fit(PLAIN, DATA | {"row_mask": ONES, "weight": ONES})
    assert compilations == ["jit(_first_state)"]


def test_a_task_that_reduces_its_own_rows_must_read_the_weights():
    def trainer(reduce):
        task = jt.Objective(lambda ctx: reduce(ctx, (ctx.output - ctx.batch["y"]) ** 2))
        return PLAIN.replace(objective=task)

    weight, mean = np.arange(8.0), trainer(lambda ctx, rows: rows.mean())
    with pytest.raises(ValueError, match="does not read the row weights"):
        s.fit(mean, DATA | {"weight": weight})
    s.assert_close(s.fit(mean, DATA, epochs=1).model.params, 2 * DATA["x"].mean(0))
    result = s.fit(trainer(lambda ctx, rows: ctx.reduce(rows)), DATA | {"weight": weight}, epochs=1)
    s.assert_close(result.model.params, 2 * np.average(DATA["x"], 0, weight))


def mean_square(ctx):
    return ((ctx.output - ctx.batch["y"]) ** 2).mean()


WEIGHTED = DATA | {"weight": np.arange(8.0)}


@pytest.mark.parametrize(
    ("changes", "data", "options", "message"),
    [
        ({"objective": PLAIN.objective.add("own", mean_square)}, WEIGHTED, {}, "'own'.*training"),
        ({"metrics": {"own": mean_square}}, WEIGHTED, {}, "'own'.*training"),
        ({"objective": jt.Objective(mean_square)}, DATA, {"valid": WEIGHTED}, "'task'.*validation"),
        (
            {"objective": PLAIN.objective.add("own", mean_square, on="rim")},
            DATA,
            {"sources": {"rim": WEIGHTED}},
            "'own'.*source 'rim'",
        ),
        (
            {"metrics": {"own": mean_square}, "preprocess": lambda b: b | {"weight": b["x"][:, 0]}},
            DATA,
            {},
            "'own'.*training",
        ),
    ],
)
def test_so_must_whatever_takes_its_own_mean_of_the_targets(changes, data, options, message):
    with pytest.raises(ValueError, match=f"{message}.*no effect on it"):
        s.fit(PLAIN.replace(**changes), data, **options)


def test_scalar_penalties_need_not_read_the_weights():
    objective = PLAIN.objective.add("prior", lambda c: (c.params**2).sum() / len(c.batch["y"]))
    objective = objective.add("slope", lambda ctx: ctx.apply(ctx.batch["x"]).var())
    objective = objective.add("declared", jt.Term(mean_square, couples_rows=True))
    found = jt.evaluate(PLAIN.replace(objective=objective), MODEL, WEIGHTED)
    assert found == {"task": 1, "prior": 0, "slope": 0, "declared": 1}


def test_weights_that_preprocessing_loses_are_refused():
    rule = jt.reweighting.by_function(lambda ctx, factors: factors / 2)
    with pytest.raises(ValueError, match="of reweight= would have no effect"):
        s.fit(PLAIN.replace(preprocess=lambda b: b | {"weight": b["x"][:, 0]}), DATA, reweight=rule)
    dropping = PLAIN.replace(preprocess=lambda b: {key: b[key] for key in b.keys() & {"x", "y"}})
    with pytest.raises(ValueError, match="drops or replaces them"):
        s.fit(dropping, WEIGHTED)


def test_a_mask_among_the_inputs_must_be_read():
    def network(w, ids, attention_mask=1.0, **others):
        return ids @ w * attention_mask

    def trainer(apply):
        return PLAIN.replace(model=jt.from_function(apply, np.ones(2)))

    data = DATA | {"x": {"ids": DATA["x"], "attention_mask": 0 * ONES, "weight": ONES}}
    with pytest.raises(ValueError, match="reads 'x/attention_mask'"):
        s.fit(trainer(lambda w, x: network(w, x["ids"])), data)
    reading = trainer(lambda w, x: jax.jit(network)(w, **x))
    assert jt.evaluate(reading, reading.model, data) == {"task": 1}


def test_check_reports_a_term_that_takes_text_groups_for_numbers():
    def by_number(ctx):
        return jnp.where(ctx.batch["group"] == 1, ctx.output, 0) ** 2

    objective = PLAIN.objective.add("number", by_number).add("vrex", jt.penalties.vrex(2))
    data = DATA | {"group": np.array(["north", "south"] * 4)}
    findings = jt.check(PLAIN.replace(objective=objective), data).findings
    assert [finding.term for finding in findings if finding.kind == "group_codes"] == ["number"]


TWO_HEADS = jt.from_function(lambda w, x: (x @ w[0], x @ w[1]), np.zeros((2, 2)))


@pytest.mark.parametrize("outputs", [(0, 1), (lambda out: out[0], lambda out: out[1])])
def test_each_head_gets_the_offset_of_its_name(outputs):
    a, b = (
        jt.head(jt.losses.squared_error(), n, output=o) for n, o in zip("ab", outputs, strict=True)
    )
    trainer = jt.Trainer(TWO_HEADS, jt.Objective(a).add("b", b), optax.sgd(0.1))
    data = DATA | {"y": {"a": ONES, "b": ONES}, "offset": {"a": 3 * ONES, "b": 4 * ONES}}
    history = s.fit(trainer, data, epochs=1).history
    assert (history["train/task"], history["train/b"]) == ([4], [9])
    with pytest.raises(ValueError, match="reads 'offset/B'"):
        s.fit(trainer, data | {"offset": {"a": ONES, "B": ONES}})
    with pytest.raises(ValueError, match="trained with 'offset/b', but the validation data"):
        s.fit(trainer, data, valid=data | {"offset": {"a": ONES}})
    model = s.fit(
        trainer.replace(optimizer=optax.sgd(0)), data, valid=data | {"offset": ONES}
    ).model
    for offset in ({"a": ONES}, ONES):
        s.assert_close(jt.expected(trainer, model, {"x": DATA["x"], "offset": offset}), ONES)
    with pytest.raises(ValueError, match="Give it 'offset/a'"):
        jt.expected(trainer, model, {"x": DATA["x"], "offset": {"b": ONES}})
    with pytest.raises(TypeError, match="is on no head"):
        s.fit(PLAIN, DATA | {"offset": {"a": ONES}})


def test_a_source_that_a_metric_scores_needs_the_exposure_of_training():
    metrics = {"ratio": jt.metrics.on(jt.metrics.actual_over_expected(), "s")}
    trainer = PLAIN.replace(objective=jt.Objective(jt.losses.poisson()), metrics=metrics)
    data = DATA | {"exposure": ONES / 4}
    assert s.fit(trainer, data, sources={"s": data}).history["train/ratio"][0] == 4
    with pytest.raises(ValueError, match="the source 's' has none"):
        s.fit(trainer, data, sources={"s": DATA})


def test_expected_means_need_the_offset_and_no_misspelt_exposure():
    trainer = jt.Trainer(MODEL, jt.Objective(jt.losses.poisson()), optax.sgd(0.0))
    model = s.fit(trainer, DATA | {"offset": ONES, "exposure": ONES}).model
    rows = {"x": DATA["x"], "offset": np.log(2) * ONES}
    s.assert_close(jt.expected(trainer, model, rows), 2 * ONES)
    s.assert_close(jt.expected(trainer, model, rows | {"exposure": 3 * ONES}), 6 * ONES)
    with pytest.raises(ValueError, match="Give it 'offset'"):
        jt.expected(trainer, model, {"x": DATA["x"]})
    with pytest.raises(ValueError, match="Give it 'exposure'"):
        jt.expected(trainer, model, rows | {"Exposure": ONES})


def test_an_unread_mask_that_prepare_makes_is_refused():
    trainer = PLAIN.replace(prepare=lambda key, batch: batch | {"mask": batch["y"] > 0})
    with pytest.raises(ValueError, match="reads 'mask'"):
        s.fit(trainer, DATA)
    masked = jt.Objective(jt.masked(jt.losses.squared_error(), "mask"))
    data = DATA | {"y": np.float32([2, 0] * 4)}
    assert s.fit(trainer.replace(objective=masked), data).history["train/task"][0] == 4


def test_weights_must_reach_a_scalar_term_whatever_its_target_is_called():
    objective = PLAIN.objective.add("u", lambda ctx: ((ctx.output - ctx.batch["u"]) ** 2).mean())
    with pytest.raises(ValueError, match="'u' returns one number"):
        s.fit(PLAIN.replace(objective=objective), DATA | {"u": ONES, "weight": ONES})
