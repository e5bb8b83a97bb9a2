"""Each mistake is planted in an otherwise sound set-up, and must be all that is found."""

import importlib
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxtrain as jt
from tests import support as s

DATA = s.classes(40) | {"group": np.arange(40) % 2}
TASK = jt.losses.cross_entropy()


def kinds(checkup):
    return [finding[:3] for finding in checkup.findings]


def with_term(term, mu=1.0):
    return jt.Trainer(s.linear(), jt.Objective(TASK).add("t", term, mu), optax.sgd(0.1))


def with_model(apply, task=TASK, **params):
    model = jt.from_function(apply, s.linear().params | params)
    return jt.Trainer(model, jt.Objective(task), optax.sgd(0.1))


@jax.custom_jvp
def square(x):
    return x**2


square.defjvp(lambda xs, ts: (xs[0] ** 2, 2.1 * xs[0] * ts[0]))


def reversed_square(ctx):
    return (optax.scale_gradient(ctx.output, -1) ** 2).mean(1)


def own_cross_entropy(ctx):
    return optax.softmax_cross_entropy_with_integer_labels(ctx.output, ctx.batch["y"])


def own_binary(ctx):
    return optax.sigmoid_binary_cross_entropy(ctx.output, ctx.batch["group"]).mean()


def softmaxed(p, x):
    return jax.nn.softmax(s.affine(p, x))


PLANTED = {
    "argmax": (
        with_term(lambda ctx: ctx.output.argmax(1).astype(float)),
        ("error", "no_path", "t"),
    ),
    "captured": (
        with_term(lambda ctx: (s.linear().params["w"] ** 2).sum(), jt.mu.anneal(1, 500, before=0)),
        ("error", "no_path", "t"),
    ),
    "idle hinge": (
        with_term(lambda ctx: jax.nn.relu(ctx.output.max(1) - 99)),
        ("warning", "zero_gradient", "t"),
    ),
    "root of 0": (
        with_term(lambda ctx: jnp.sqrt(0 * ctx.output[:, 0])),
        ("error", "nonfinite", "t"),
    ),
    "drowning": (with_term(jt.penalties.l2(), 1e4), ("warning", "drowning", "t")),
    "drowned": (with_term(jt.penalties.l2(), 1e-9), ("warning", "drowning", "task")),
    "custom rule": (
        with_term(lambda ctx: square(ctx.output).mean(1)),
        ("error", "wrong_gradient", "t"),
    ),
    "reversal": (with_term(reversed_square), ("error", "wrong_gradient", "t")),
    "one array stopped": (
        with_term(
            lambda ctx: (ctx.params["w"] * jax.lax.stop_gradient(ctx.params["b"])[None]).sum()
        ),
        ("error", "wrong_gradient", "t"),
    ),
    "axis 0": (
        with_term(lambda ctx: jax.nn.softmax(ctx.output, axis=0)[:, 0] ** 2),
        ("warning", "mixes_rows", "t"),
    ),
    "unused": (with_model(s.affine, spare=np.ones(2)), ("warning", "untrained", None)),
    "masked": (
        with_model(s.affine).replace(optimizer=optax.freeze({"w": True, "b": False})),
        ("warning", "untrained", None),
    ),
    "dropout": (
        with_model(lambda p, x, key: s.affine(p, s.dropped(key, x, 0.5))),
        ("warning", "random_evaluation", None),
    ),
    "batch statistics": (
        with_model(lambda p, x: s.affine(p, x - x.mean(0)[None])),
        ("warning", "mixes_rows", None),
    ),
    "softmax": (with_model(softmaxed), ("error", "probabilities", "task")),
    "softmax, own loss": (
        with_model(softmaxed, own_cross_entropy),
        ("error", "probabilities", "task"),
    ),
    "sigmoid, own loss": (
        with_model(lambda p, x: jax.nn.sigmoid(s.affine(p, x).sum(1)), own_binary),
        ("error", "probabilities", "task"),
    ),
    "column": (with_term(lambda ctx: ctx.output), ("error", "refused", None)),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_mistake_is_found(name):
    trainer, wanted = PLANTED[name]
    checkup = jt.check(trainer, DATA)
    assert kinds(checkup) == [wanted]
    assert checkup.ok == (wanted[0] != "error")
    assert f"{wanted[0]}: " in str(checkup)


@pytest.mark.usefixtures("standard_dtypes")  # for optax.MultiSteps
def test_what_is_declared_or_harmless_is_not():
    objective = (
        jt.Objective(
            lambda ctx: -jnp.log(ctx.output[:, 0].clip(1e-7, 1))
        )  # this one takes probabilities
        .add("reversed", jt.Term(reversed_square, exact_gradient=False))
        .add("centred", jt.Term(lambda ctx: ctx.task() / ctx.task().sum(), couples_rows=True), 0.0)
        .add("watched", lambda ctx: ctx.output.argmax(1).astype(float), mu=0.0)
    )
    warming = optax.MultiSteps(optax.sgd(optax.linear_schedule(0, 0.1, 100)), 32)
    trainer = with_model(softmaxed).replace(objective=objective, optimizer=warming)
    sparse = DATA | {"weight": np.arange(40) % 10 == 0}
    assert kinds(jt.check(trainer, sparse, batch_size=4, epochs=3)) == []
    assert jt.check(PLANTED["one array stopped"][0], DATA, inexact=["b"]).findings == []


def test_the_table_against_closed_forms():
    trainer = with_term(jt.penalties.l2(), 0.1)
    w, b = (np.asarray(trainer.model.params[name]) for name in "wb")
    logits = DATA["x"] @ w + b
    errors = (np.exp(s.log_softmax(logits)) - np.eye(3)[DATA["y"]]) / 40
    task, l2 = np.append(DATA["x"].T @ errors, errors.sum(0)), 2 * np.append(w, b)
    norms = np.linalg.norm([task, l2], axis=1)
    wanted = {
        "value": l2 @ l2 / 4,
        "mu": 0.1,
        "share": 0.1 * norms[1] / (norms[0] + 0.1 * norms[1]),
        "cosine": task @ l2 / norms.prod(),
    }
    assert jt.check(trainer, DATA).terms["t"] == pytest.approx(wanted, rel=1e-4)

    history = s.fit(trainer, DATA, epochs=3, gradients=2).history
    logged = [history[f"grad_{kind}/t"][0] for kind in ("norm", "share", "cosine")]
    assert logged == pytest.approx([norms[1], wanted["share"], wanted["cosine"]], rel=1e-4)
    assert np.isnan(history["grad_norm/task"]).tolist() == [False, True, False]


def test_thin_groups_and_shared_rows():
    trainer, data = with_term(jt.penalties.vrex(2)), s.classes(400)
    data["group"] = np.arange(400) % 20 == 0
    leaked = {"x": pd.DataFrame(np.vstack([s.classes(9, 1)["x"], data["x"][5:7]]), dtype=float)}
    leaked["y"] = [0] * 9 + data["y"][5:7].tolist()
    checkup = jt.check(trainer, data, valid=leaked, batch_size=16)
    assert kinds(checkup) == [("warning", "thin_groups", "t"), ("warning", "shared_rows", None)]
    assert "2 of the 11 rows of the validation data" in checkup.findings[1].message
    repeated = {key: np.tile(rows.T, 3).T for key, rows in s.classes(200).items()}
    train, valid = ({key: a[part] for key, a in repeated.items()} for part in np.s_[:500, 500:])
    assert kinds(jt.check(s.classifier(), train, valid=valid)) == [("warning", "shared_rows", None)]
    coarse = data | {"x": data["x"].round()}
    valid = {"x": s.classes(200, 1)["x"].round(), "y": s.classes(200, 1)["y"]}
    assert kinds(jt.check(trainer, coarse, valid=valid, batch_size=16, balanced=True)) == []


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the advice is for a CPU")
def test_slow_pooling_is_pointed_out():
    from flax import nnx

    def pooled(p, x):
        return nnx.max_pool(jnp.tile(s.affine(p, x)[:, None], (1, 2, 1)), (2,), (2,))[:, 0]

    assert kinds(jt.check(with_model(pooled), DATA)) == [("note", "slow_pooling", None)]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(s.ROOT / "scripts" / "tools")
    before = set(sys.modules)
    yield importlib.import_module
    for name in set(sys.modules) - before:
        if "/scripts/" in str(getattr(sys.modules[name], "__file__", "")):
            del sys.modules[name]


@pytest.mark.usefixtures("standard_dtypes", "standard_ranks")
def test_nothing_fires_on_the_examples(script):
    """`scripts/tools/check_examples.py` does this for all of them, on their real data."""
    for name, (trainer, data, options) in script("check_examples").without_files():
        assert kinds(jt.check(trainer, data, **options)) == [], name


def test_a_model_that_refuses_altered_rows_is_still_checked():
    """Diffrax refuses times that are out of order in this way."""

    def apply(rate, times):
        return jnp.exp(rate * eqx.error_if(times, (jnp.diff(times) < 0).any(), "Out of order."))

    times = np.linspace(0, 1, 16)
    trainer = s.regressor().replace(model=jt.from_function(apply, 0.5))
    checkup = jt.check(trainer, (times, times))
    assert [finding.kind for finding in checkup.findings] == ["not_tested"]
    assert checkup.terms["task"]["value"] == pytest.approx(
        np.mean((np.exp(times / 2) - times) ** 2)
    )


def test_metrics_that_see_other_entries_or_keys_than_the_loss():
    trainer = s.regressor(metrics={"mae": jt.metrics.mae()})
    masked = trainer.replace(objective=jt.Objective(jt.masked(jt.losses.squared_error(), "kept")))
    found = jt.check(masked, s.amounts() | {"kept": np.arange(50) < 40})
    assert kinds(found) == [("warning", "unmasked_metric", "mae")]
    own = trainer.replace(objective=jt.Objective(lambda c: (c.output[:, 0] - c.batch["y"]) ** 2))
    assert kinds(jt.check(own, s.amounts() | {"offset": np.ones(50)})) == [
        ("warning", "unread", None)
    ]
    assert kinds(jt.check(trainer, s.amounts() | {"offset": np.ones(50)})) == []


def test_what_validation_refuses_is_reported():
    trainer = s.regressor(prepare=lambda key, batch: batch)
    found = jt.check(trainer, s.amounts(), valid=jt.Validation(s.amounts(), keep_predictions=True))
    assert kinds(found) == [("error", "refused", None)]


def test_a_term_that_applies_the_weights_itself():
    data = DATA | {"weight": s.weights(40)}
    twice = with_term(lambda ctx: ctx.batch["weight"] * ctx.output[:, 0] ** 2)
    assert kinds(jt.check(twice, data)) == [("warning", "weighted_twice", "t")]
    assert kinds(jt.check(with_term(lambda c: c.output[:, 0] ** 2 / c.batch["weight"]), data)) == []
