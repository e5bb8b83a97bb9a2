"""`prepare`, `let`, `teacher`, `alternate` and `whole` change nothing that they should not."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt
from jaxtrain.core.jaxprs import equations
from jaxtrain.core.step.stages import Stages
from tests import support as s

pytestmark = pytest.mark.usefixtures("standard_ranks")
DATA = s.amounts(16) | {"_keep": np.arange(16) % 3 > 0}
TEACHER, SGD = s.linear(1, seed=5), optax.sgd(0.02, momentum=0.5)
TAUGHT = s.logits_of(TEACHER.params, DATA["x"])[:, 0]


def everything(path, array):
    return True


def gap(ctx):
    return (ctx.output[:, 0] - ctx.batch["_taught"]) ** 2


def shared_gap(ctx):
    return (ctx.output[:, 0] - ctx.features["taught"][:, 0]) ** 2


def far(ctx):
    return ctx.output[:, 0] ** 2


def doubled(key, batch):
    return {name: batch[name] for name in batch if name != "half"} | {"x": 2 * batch["half"]}


def taught(ctx):
    return s.affine(TEACHER.params, ctx.batch["x"])


def set_up(pieces, mu=0.5, masks=False, source=False, **options):
    """Return a trainer and its data. All pieces give the same training."""
    data, task = DATA | {"_taught": TAUGHT}, jt.losses.squared_error()
    objective = jt.Objective(jt.masked(task, "_keep") if masks else task)
    if pieces & {"let", "teacher"}:
        objective = objective.let("taught", taught if "let" in pieces else jt.teacher(TEACHER))
    term = shared_gap if objective.lets else gap
    objective = objective.add("gap", jt.masked(term, "_keep") if masks else term, mu)
    objective = objective.add("far", far, 0.1, on="far") if source else objective
    optimizer = SGD
    if "alternate" in pieces:
        optimizer = jt.alternate(jt.Player(SGD, list(objective.terms), everything))
    if "prepare" in pieces:
        data, options["prepare"] = data | {"half": data["x"] / 2}, doubled
        del data["x"]
    trainer = jt.Trainer(
        s.linear(1), objective, optimizer, metrics={"r2": jt.metrics.r2()}, **options
    )
    return trainer, jt.whole(data) if "whole" in pieces else data


def fit(trainer, data, **options):
    return s.fit(trainer, data, **{"valid": data, "epochs": 5} | options)


def swept(mode, trainer, data, folder):
    options = {"key": s.KEY, "epochs": 5, "valid": data, "progress": False}
    return jt.sweep(lambda key: trainer, data, seeds=2, mode=mode, **options).members[1].result


def resumed(trainer, data, folder):
    fit(trainer, data, epochs=2, run_dir=folder, gradients=1)
    result = fit(trainer, data, run_dir=folder, gradients=1)
    assert "gap" in result.report(folder / "report.html").read_text()
    s.assert_same(jt.load(folder, trainer).model.params, result.model.params)
    return result


def checked(trainer, data, folder):
    assert jt.check(trainer, data).findings == []
    return fit(trainer, data)


def exported(trainer, data, folder):
    result = fit(trainer, data)
    jt.export(result.model, DATA["x"], folder / "model")
    served = jax.export.deserialize(bytearray((folder / "model").read_bytes()))
    s.assert_close(served.call(DATA["x"]), s.logits_of(result.model.params, DATA["x"]))
    return result


def with_options(**options):
    return lambda trainer, data, folder: fit(trainer, data, **options)


RULES = {
    "warmup": jt.mu.warmup(1.0, 3),
    "relative": jt.mu.relative(0.3),
    "balance": jt.mu.balance(every=2),
    "target": jt.mu.target(1.0, every=1),
    "uncertainty": jt.mu.uncertainty(),
    "after_plateau": jt.mu.after_plateau(1.0, every=1, tolerance=0.9),
    "resetting": jt.mu.resetting(jt.mu.anneal(2.0, 2)),
}
SOURCES = {"sources": {"far": jt.Source(s.amounts(6, seed=2), 4)}}
FEATURES = {
    **{name: ({"mu": rule}, with_options()) for name, rule in RULES.items()},
    "accumulation, masks and a source": (
        {"accumulate": 3, "masks": True, "source": True},
        with_options(**SOURCES),
    ),
    "an average and preprocessing": (
        {"average": jt.averages.equal(), "preprocess": jt.preprocess.normalize()},
        with_options(),
    ),
    "stopping": ({}, with_options(stop=jt.EarlyStopping(patience=1, min_delta=1.5))),
    "a mesh": ({}, with_options(devices=jax.devices())),
    "threads": ({}, functools.partial(swept, "threads")),
    "vmap": ({}, functools.partial(swept, "vmap")),
    "resuming and the report": ({}, resumed),
    "check": ({}, checked),
    "export": ({}, exported),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_every_piece_composes_with(feature, tmp_path):
    options, run = FEATURES[feature]
    results = {}
    for pieces in ("none", "prepare teacher alternate", "let whole"):
        (folder := tmp_path / pieces).mkdir()
        results[pieces] = run(*set_up(set(pieces.split()), **options), folder)
    plain = results.pop("none")
    columns = [name for name in plain.history if "/" in name]
    for piece, result in results.items():
        s.assert_close(result.model.params, plain.model.params)
        for name in columns:
            np.testing.assert_allclose(
                result.history[name], plain.history[name], 1e-4, 1e-5, err_msg=f"{piece} {name}"
            )


def operations(trainer, primitive, due=None):
    """How often a step's program has this operation."""
    state, step = trainer.init(s.KEY, DATA), functools.partial(Stages.of(trainer).train, due=due)
    return sum(
        each.primitive is primitive for each in equations(jax.make_jaxpr(step)(state, DATA).jaxpr)
    )


def test_a_let_that_three_terms_read_is_computed_once():
    objective = jt.Objective(jt.losses.squared_error()).let(
        "wave", lambda c: jnp.sin(c.output[:, 0])
    )
    for power in (1, 2, 3):
        objective = objective.add(f"power{power}", lambda c, n=power: c.features["wave"] ** n)
    trainer = s.regressor().replace(objective=objective)
    assert [operations(trainer, each) for each in (jax.lax.sin_p, jax.lax.cos_p)] == [1, 1]


def test_a_player_that_sits_a_step_out_costs_nothing():
    calls = []

    def costly(ctx):
        jax.debug.callback(lambda: calls.append(None))
        return jnp.sin(ctx.output[:, 0])

    alone = s.regressor(jt.alternate(jt.Player(SGD, "task", everything)))
    both = alone.replace(
        objective=alone.objective.add("costly", costly),
        optimizer=jt.alternate(
            *alone.optimizer.players, jt.Player(SGD, "costly", everything, every=4)
        ),
    )
    counts = [operations(each, jax.lax.dot_general_p, due=()) for each in (alone, both)]
    assert counts == [2, 2]  # the model's product, and its gradient's
    s.fit(both, DATA, batch_size=1, epochs=1)
    jax.effects_barrier()
    assert len(calls) == 16 // 4


def test_expected_needs_y_only_if_the_mean_uses_a_let_that_reads_it():
    model, x = jt.from_function(lambda w, x: w * x, 2.0), np.arange(3.0)

    def mean_from(let):
        task = jt.Term(lambda ctx: ctx.features["gap"] ** 2, expected=lambda ctx: ctx.features[let])
        objective = jt.Objective(task).let("gap", lambda ctx: ctx.output - ctx.batch["y"])
        objective = objective.let("mean", lambda ctx: ctx.output + 1)
        return jt.expected(jt.Trainer(model, objective, optax.sgd(0.1)), model, {"x": x})

    s.assert_close(mean_from("mean"), 2 * x + 1)
    with pytest.raises(ValueError, match="'gap', but that let is not computed"):
        mean_from("gap")
