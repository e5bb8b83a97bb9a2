"""`jt.head`, `jt.across`, metrics on a source, and terms that are called within a function."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt
from tests import support as s

X = s.amounts(12)["x"]
A, B = np.arange(12.0), np.sin(np.arange(12.0))
ERROR = jt.losses.squared_error()


def trainer_of(apply, task, **metrics):
    model = jt.from_function(lambda w, x: apply(x * w), 1.0)
    return jt.Trainer(model, jt.Objective(task), optax.sgd(0.1), metrics=metrics)


def as_dict(x):
    return {"a": x[:, 0], "b": x[:, 1]}


@pytest.mark.parametrize(
    ("apply", "choice", "data"),
    [
        (as_dict, {"name": "b"}, {"y": {"a": A, "b": B}}),
        (lambda x: (x[:, 0], x[:, 1]), {"name": 1}, {"y": (A, B)}),
        (as_dict, {"output": "b"}, {"y": B[:, None]}),
        (as_dict, {"name": "b", "target": "other"}, {"other": B}),
        (as_dict, {"name": "b"}, {"y": {"b": B + A}, "offset": {"a": B, "b": A}}),
        (
            lambda x: x,
            {"output": lambda o: o[:, 1], "target": lambda b: b["y"][:, 0]},
            {"y": np.c_[B, A]},
        ),
    ],
)
def test_a_head_keeps_the_root_of_rmse(apply, choice, data):
    trainer = trainer_of(apply, jt.head(ERROR, **choice), rmse=jt.head(jt.metrics.rmse(), **choice))
    squares = np.mean((X[:, 1] - B) ** 2)
    found = jt.evaluate(trainer, trainer.model, {"x": X} | data, 6)
    s.assert_close(found, {"task": squares, "rmse": squares**0.5})


@pytest.mark.parametrize(
    ("term", "y", "message"),
    [
        (jt.head(ERROR, "c"), {"c": A}, "cannot find 'c' in the model's output"),
        (jt.head(ERROR, "a"), A, r"the target is y\[name\]"),
        (jt.head(jt.losses.poisson(), "b"), {"b": B}, "'y/b' at row 4"),
        (ERROR, A, r"jt\.head"),
    ],
)
def test_a_head_keeps_its_check_and_says_what_is_missing(term, y, message):
    with pytest.raises((TypeError, ValueError), match=message):
        s.fit(trainer_of(as_dict, term), (X, y))


def test_a_penalty_on_a_head_uses_that_heads_loss_and_mask():
    b, group = np.where(A % 3 == 0, np.nan, B), np.arange(12) // 5
    trainer = trainer_of(as_dict, jt.head(ERROR, "a"))
    objective = trainer.objective.add("b", jt.head(jt.masked(ERROR, ignore=np.nan), "b"))
    trainer = trainer.replace(objective=objective.add("vrex", jt.head(jt.penalties.vrex(3), "b")))
    found = jt.evaluate(trainer, trainer.model, {"x": X, "y": {"a": A, "b": b}, "group": group})
    risks = [np.nanmean(((X[:, 1] - b) ** 2)[group == n]) for n in range(3)]
    s.assert_close(found["vrex"], np.var(risks))
    alone = jt.Objective(jt.head(ERROR, "a")).add("vrex", jt.head(jt.penalties.vrex(3), "b"))
    with pytest.raises(ValueError, match="objective has no loss on that head"):
        s.fit(trainer.replace(objective=alone), {"x": X, "y": {"a": A}, "group": group})


@pytest.mark.parametrize("whole", [True, False], ids=["all heads", "one head"])
def test_distillation_of_one_head_over_the_kept_tokens(whole):
    x, kept = X.reshape(4, 3, 4), np.tri(4, 3, dtype=bool)
    teacher = jt.from_function(lambda w, x: {"a": w * x, "b": x} if whole else w * x, 2.0)
    term = jt.head(jt.masked(jt.penalties.distillation(teacher, 1.0), "kept"), "a")
    trainer = trainer_of(lambda x: {"a": x, "b": -x}, term)
    log_p, log_q = s.log_softmax(2 * x[kept]), s.log_softmax(x[kept])
    expected = (np.exp(log_p) * (log_p - log_q)).sum(-1).mean()
    s.assert_close(jt.evaluate(trainer, trainer.model, {"x": x, "kept": kept})["task"], expected)


def test_distillation_passes_over_a_class_that_both_models_rule_out():
    def apply(w, x):
        return jnp.broadcast_to(w + jnp.array([0, 0, -jnp.inf]), (len(x), 3))

    teacher = jt.from_function(apply, np.array([np.log(3), 0, 0]))
    objective = jt.Objective(jt.losses.cross_entropy())
    objective = objective.add("teacher", jt.penalties.distillation(teacher, 1.0))
    trainer = jt.Trainer(jt.from_function(apply, np.zeros(3)), objective, optax.sgd(1.0))
    s.assert_close(s.fit(trainer, (X[:1], [0]), epochs=1).model.params, np.array([0.75, -0.75, 0]))


def test_coral_across_unlabelled_rows_and_a_metric_on_them():
    target, y = 2 * s.amounts(9, seed=1)["x"] + 1, np.arange(9.0)
    trainer = trainer_of(as_dict, jt.head(ERROR, "a"))
    coral = jt.head(jt.across(jt.penalties.coral(2, lambda ctx: ctx.output), "target"), "b")
    rmse = jt.metrics.on(jt.head(jt.metrics.rmse(), "b", target="b"), "target")
    trainer = trainer.replace(
        objective=trainer.objective.add("coral", coral), metrics={"rmse": rmse}
    )
    data, sources = {"x": X, "y": {"a": A}}, {"target": {"x": target, "b": y}}
    own, other = X[:, 1], target[:, 1]
    expected = {
        "coral": (own.mean() - other.mean()) ** 2 + (own.var(ddof=1) - other.var(ddof=1)) ** 2,
        "rmse": np.mean((other - y) ** 2) ** 0.5,
    }
    found = jt.evaluate(trainer, trainer.model, data, sources=sources)
    history = s.fit(trainer, data, sources=sources, epochs=1).history
    for name, value in expected.items():
        s.assert_close([found[name], history[f"train/{name}"][0]], [value, value])
    with pytest.raises(ValueError, match="needs the whole batch"):
        trainer.replace(accumulate=2)
    with pytest.raises(ValueError, match="compares two groups"):
        jt.across(ERROR, "target")


def test_across_compares_pooled_features_of_sequences_that_differ_in_length():
    def trainer(name):
        coral = jt.across(jt.penalties.coral(2, lambda ctx: ctx.output[name]), "target")
        own = trainer_of(lambda x: {"mean": x.mean(1), "all": x}, jt.head(ERROR, "mean"))
        return own.replace(objective=own.objective.add("coral", coral))

    target = np.sin(np.arange(63.0) ** 2).reshape(9, 7)
    data, options = {"x": X, "y": {"mean": A}}, {"sources": {"target": {"x": target}}, "epochs": 1}
    own, other = X.mean(1), target.mean(1)
    wanted = (own.mean() - other.mean()) ** 2 + (own.var(ddof=1) - other.var(ddof=1)) ** 2
    s.assert_close(s.fit(trainer("mean"), data, **options).history["train/coral"], [wanted])
    with pytest.raises(ValueError, match="Pool it to one size"):
        s.fit(trainer("all"), data, **options)


def within(scorer):
    return lambda ctx: scorer(ctx.replace(output=ctx.output["a"]))


@pytest.mark.parametrize(
    ("scorer", "option"),
    [
        (jt.metrics.rmse(), "finish"),
        (jt.metrics.auc(), "over_pass"),
        (jt.losses.reconstruction(), "frozen"),
        (jt.masked(ERROR, ignore=-1), "mask"),
    ],
)
def test_a_metric_within_a_function_is_refused_if_its_value_would_change(scorer, option):
    trainer = trainer_of(as_dict, jt.head(ERROR, output="a"), inner=within(scorer))
    with pytest.raises(ValueError, match=rf"'inner'.*loses its {option}.*jt\.head"):
        jt.evaluate(trainer, trainer.model, (X, A))


def test_a_loss_within_a_function_runs_unless_what_it_loses_changes_its_value():
    trainer = trainer_of(as_dict, within(ERROR))
    found = jt.evaluate(trainer, trainer.model, (X, A))
    s.assert_close(found["task"], np.mean((X[:, 0] - A) ** 2))
    spread = jt.Term(lambda ctx: (ctx.output["a"] - ctx.output["a"].mean()) ** 2, couples_rows=True)
    parted = trainer.replace(accumulate=2)
    with pytest.raises(ValueError, match="loses its couples_rows"):
        s.fit(parted.replace(objective=jt.Objective(lambda ctx: 2 * spread(ctx))), {"x": X})
    whole = jt.Objective(lambda ctx: 2 * spread(ctx).mean())  # one number is of the whole batch
    found = s.fit(parted.replace(objective=whole), {"x": X}, epochs=1).model.params
    s.assert_close(found, 1 - 0.1 * 4 * X[:, 0].var())


def test_a_masked_mean_by_hand_is_of_the_whole_batch_under_accumulation():
    def by_hand(ctx):
        kept = ctx.batch["kept"]
        return (kept * ctx.output[:, 0] ** 2).sum() / kept.sum().clip(1)

    objective = jt.Objective(jt.masked(ERROR, "kept")).add("mine", by_hand)
    objective = objective.add("mean", lambda ctx: (ctx.output**2).mean())
    trainer = s.regressor(accumulate=2).replace(objective=objective.add("l2", jt.penalties.l2()))
    checkup = jt.check(trainer, {"x": X, "y": B, "kept": 1.0 * (A < 7)})
    assert checkup.findings == []
    output = s.logits_of(trainer.model.params, X)[:, 0]
    s.assert_close(
        [checkup.terms[name]["value"] for name in ("task", "mine", "mean")],
        [np.mean((output - B)[:7] ** 2), np.mean(output[:7] ** 2), np.mean(output**2)],
    )


@pytest.mark.parametrize("source_has_mask", [True, False])
def test_a_mask_under_across_applies_to_a_source_that_has_it(source_has_mask):
    def gap(ctx):
        member = jt.penalties.membership(ctx, 2)
        means = member @ ctx.output / member.sum(1)
        return means[0] - means[1]

    term = jt.masked(jt.across(jt.Term(gap, groups=2), "other"), "kept")
    trainer, kept = trainer_of(lambda x: x, ERROR, gap=term), A < 4
    other = {"x": B} | ({"kept": ~kept} if source_has_mask else {})
    data = {"x": A, "y": A, "kept": kept}
    found = jt.evaluate(trainer, trainer.model, data, sources={"other": other})["gap"]
    s.assert_close(found, A[:4].mean() - B[4 * source_has_mask :].mean())
