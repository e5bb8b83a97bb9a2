"""Which point is best, and when a study cannot say."""

import types

import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
from flax.core import FrozenDict

import jaxtrain as jt
from jaxtrain.study.ranking import require_comparable
from tests import support as s
from tests.support import ONE_ROW, towards_ten

QUIET = {"key": s.KEY, "progress": False}
BASE = towards_ten(optax.sgd(0.1))


def test_a_point_that_meets_its_target_beats_one_with_a_lower_task():
    """The least (p - 10) ** 2 with p ** 2 at most 4 is at 2. A fixed mu gives 10 / (1 + mu)."""

    def build(key, mu):
        rule = jt.Controller(lambda _: (mu, None), lambda mu, *_: (mu, None), limit=(4.0, 0.02))
        return BASE.replace(objective=BASE.objective.add("l2", jt.penalties.l2(), rule))

    over = {"mu": [0.01, 1, 4, 7]}
    study = jt.sweep(build, ONE_ROW, valid=ONE_ROW, over=over, epochs=60, **QUIET)
    s.assert_close([m.result.model.params for m in study.members], [10 / 1.01, 5, 2, 1.25], 1e-4)
    assert study.best() == study.best("train/task") == {"mu": 4}
    assert jt.Study(study.members[:2]).best() == {"mu": 1}  # the closest, if none meets it
    assert study.best(mode="max") == {"mu": 7}


@pytest.mark.parametrize("currency", [0.01, 100])
def test_a_swept_loss_does_not_rank_and_a_shared_metric_does(currency):
    def build(key, power):
        model = jt.from_function(lambda p, x: p + x, np.log(currency))
        error = {"error": lambda ctx: jnp.abs(ctx.expected() - ctx.batch["y"])}
        optimizer = optax.chain(optax.scale_by_sign(), optax.scale(0.5 - power / 2))
        return jt.Trainer(model, jt.Objective(jt.losses.tweedie(power)), optimizer, metrics=error)

    rows = [0.0], [currency * np.exp(0.4)]  # a power of 1.8 takes a step of 0.4
    study = jt.sweep(build, rows, valid=rows, over={"power": [1.2, 1.8]}, epochs=1, **QUIET)
    for rank in (study.best, lambda: study.best("valid/task"), lambda: study.predict(rows[0])):
        with pytest.raises(ValueError, match=r"another function at power=1.8.*'valid/error'"):
            rank()
    assert study.best("valid/error", "min") == {"power": 1.8}


def scored(term, **fields):
    return BASE.replace(objective=jt.Objective(term), **fields)


def with_let(name, value):
    objective = jt.Objective(lambda ctx: ctx.output - ctx.features["read"])
    for each in ("read", "unread"):
        objective = objective.let(each, lambda ctx, own=value * (each == name): own)
    return BASE.replace(objective=objective)


def configured(config):
    return scored(lambda ctx: ctx.output**config.power)


def from_point(point):
    return scored(lambda ctx: ctx.output ** point["power"])


def under(loss):
    return scored(lambda ctx: loss(ctx.batch["y"], ctx.output))


def in_units(statistics, batch):
    return batch | {"y": batch.get("y", 0) / statistics["n"]}


def penalised(mu):
    return BASE.replace(objective=BASE.objective.add("l2", jt.penalties.l2(), mu))


def finished(n):
    return BASE.replace(metrics={"m": jt.Metric(lambda c: c.output, finish=lambda m: {"a": n * m})})


@pytest.mark.parametrize(
    ("score", "build"),
    [
        ("task", lambda n: scored(jt.masked(jt.losses.cross_entropy(n / 10), ignore=-1))),
        ("task", lambda n: scored(jt.Term(lambda ctx: ctx.frozen, frozen=jnp.full(2, n)))),
        ("task", lambda n: configured(types.SimpleNamespace(power=n, lr=1))),
        ("task", lambda n: from_point({"power": n, "lr": 1})),
        ("task", lambda n: from_point(FrozenDict(power=n, lr=1))),
        ("task", lambda n: under(keras.losses.Huber(n / 2))),
        ("task", lambda n: BASE.replace(preprocess=jt.Preprocess(lambda _: {"n": n}, in_units))),
        ("task", lambda n: with_let("read", n)),
        ("task", lambda n: BASE.replace(prepare=lambda key, b: b | {"x": n * b["x"]})),
        ("task", lambda n: BASE.replace(preprocess=lambda b: b | {"y": n * b.get("y", 0)})),
        ("m", lambda n: scored(lambda c: n * c.output, metrics={"m": lambda c: c.task()})),
        ("m/a", finished),
        ("loss", penalised),
    ],
)
def test_whatever_changes_a_score_is_noticed(score, build):
    require_comparable(f"valid/{score}", {"one": build(1), "again": build(1)})
    with pytest.raises(ValueError, match="another function at two than at one"):
        require_comparable(f"valid/{score}", {"one": build(1), "two": build(2)})


@pytest.mark.parametrize(
    "build",
    [
        penalised,
        lambda n: BASE.replace(model=s.linear(seed=n), optimizer=optax.adam(n)),
        lambda n: configured(types.SimpleNamespace(power=2, lr=n)),
        lambda n: from_point({"power": 2, "lr": n}),
        lambda n: from_point(FrozenDict(power=2, lr=n)),
        lambda n: under(keras.losses.Huber(1.0)),
        lambda n: with_let("unread", n),
        lambda n: BASE.replace(augment=lambda key, b: b | {"x": n * b["x"]}),
        lambda n: BASE.replace(preprocess=jt.preprocess.normalize() if n > 1 else None),
    ],
)
def test_what_only_changes_the_model_or_its_training_leaves_the_task_comparable(build):
    require_comparable("valid/task", {"one": build(1), "two": build(2)})


def test_the_task_alone_does_not_rank_beside_a_term_with_data_of_its_own():
    def build(key, mu):
        objective = jt.Objective(lambda ctx: ctx.output**2)
        edge = jt.losses.squared_error()
        return BASE.replace(objective=objective.add("edge", edge, mu, on="edge"))

    def sweep(**options):
        rows, sources = {"x": np.zeros(1)}, {"edge": ONE_ROW}
        options |= QUIET | {"over": {"mu": [0.01, 1, 4]}, "epochs": 30}
        return jt.sweep(build, rows, valid=rows, sources=sources, **options)

    with pytest.raises(ValueError, match=r"'edge' has data of its own.*best\('valid/task'\)"):
        sweep().best()
    # mu = 1 ends at 5, where the sum is least.
    both = jt.EarlyStopping(
        lambda logs: logs["valid/task"] + logs["valid/edge"], "min", start_from_epoch=29
    )
    assert sweep(stop=both).best() == {"mu": 1}


def test_a_metric_compares_the_model_with_its_frozen_arrays():
    def build(key, reference):
        teacher = BASE.model.replace(params=jnp.asarray(reference))
        gap = jt.Metric(lambda ctx: ctx.frozen(ctx.batch["x"]) - ctx.output, frozen=teacher)
        return BASE.replace(metrics={"gap": gap})

    study = jt.sweep(build, ONE_ROW, valid=ONE_ROW, over={"reference": [3, 7]}, epochs=1, **QUIET)
    assert [member.values["train/gap"] for member in study.members] == [3, 7]
    s.assert_close(study.table()["valid/gap mean"], [1.0, 5.0])  # the model has moved to 2
    member = study.members[1]
    s.assert_close(jt.evaluate(member.trainer, member.result.model, ONE_ROW)["gap"], 5)
