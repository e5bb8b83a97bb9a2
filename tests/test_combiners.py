import itertools
import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import jaxtrain as jt
from tests import support as s

REFERENCE = json.loads((s.ROOT / "tests" / "reference" / "combiners.json").read_text())
COMBINERS = {name: getattr(jt.combiners, name)() for name in jt.combiners.__all__}
COMPILED = {name: jax.jit(combine) for name, combine in COMBINERS.items()}


def direction(name, rows, dtype=np.float32, key=s.KEY):
    """With the rows split over two arrays, as parameters are."""
    rows = np.asarray(rows, dtype)
    gradients = {f"t{n}": (row[:2], row[None, 2:]) for n, row in enumerate(rows)}
    first, rest = COMPILED[name](gradients, key)
    return np.concatenate([first, rest[0]])


def upgrad_by_scipy(rows):
    return sum(row + scipy.optimize.nnls(rows.T, -row)[0] @ rows for row in rows)


def config_by_numpy(rows):
    unit = np.linalg.pinv(rows / np.linalg.norm(rows, axis=1, keepdims=True)).sum(1)
    return unit * (rows @ unit).sum() / (unit @ unit)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-7), (np.float32, 1e-4)])
def test_the_reference_directions(dtype, tolerance):
    compared = set()
    for case in REFERENCE["cases"]:
        rows = np.array(case["jacobian"])
        upgrad = len(rows) * np.array(case["transcription"]["upgrad"])
        wanted = case["upstream_run"] | {"upgrad": upgrad}
        for name in COMBINERS.keys() & wanted.keys():
            size = np.linalg.norm(wanted[name]) if case["name"] != "opposite_rows" else 1
            error = np.linalg.norm(direction(name, rows, dtype) - wanted[name])
            assert error <= tolerance * size, (case["name"], name)
            compared.add(name)
    assert compared == COMBINERS.keys()


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("terms", "size"), [(5, 6), (12, 8)])
def test_random_gradients_of_very_different_sizes(terms, size):
    rng = np.random.default_rng(terms)
    for _ in range(50):
        rows = rng.normal(size=(terms, size)) * 10 ** rng.uniform(-8, -4, (terms, 1))
        scale = np.linalg.norm(rows)
        for name, wanted in {"upgrad": upgrad_by_scipy, "config": config_by_numpy}.items():
            found = direction(name, rows, np.float64)
            np.testing.assert_allclose(found / scale, wanted(rows) / scale, atol=1e-7)


def test_pcgrad_follows_one_of_the_possible_orders_and_varies_with_the_key():
    rows = np.array([[1, 0, 0.2, 0], [-0.8, 1, 0, 0], [-0.5, -0.9, 0.1, 0.3]])

    def projected(row, others):
        for other in others:
            row = row - min(0, row @ other) / (other @ other) * other
        return row

    choices = [
        [projected(row, order) for order in itertools.permutations(np.delete(rows, n, 0))]
        for n, row in enumerate(rows)
    ]
    possible = np.array([sum(each) for each in itertools.product(*choices)])
    found = np.array([direction("pcgrad", rows, key=jax.random.key(n)) for n in range(20)])
    distances = np.abs(found[:, None] - possible[None]).max(-1)
    assert distances.min(1).max() < 1e-5
    assert len(set(distances.argmin(1))) > 3


@pytest.mark.parametrize("name", COMBINERS)
def test_zero_repeated_and_opposite_gradients_do_no_harm(name):
    rng = np.random.default_rng(0)
    for _ in range(20):
        a, b = rng.normal(size=(2, 4))
        b -= a * (a @ b) / (a @ a)
        for rows, wanted in (
            ([a, 0 * a, 0 * a], a),
            ([0 * a, 0 * a, 0 * a], 0 * a),
            ([a, a, 3 * a], 5 * a),
            ([a, -3 * a, 0 * a], 0 * a),
            ([a, -a, b], b),
        ):
            np.testing.assert_allclose(direction(name, rows), wanted, atol=2e-4)


DATA = {
    "x": np.random.default_rng(0).normal(size=(22, 4)).astype(np.float32),
    "y": np.random.default_rng(1).normal(size=22).astype(np.float32),
    "keep": np.arange(22) % 5 < 2,
}
START = np.float32([1, -1, 0.5, 2])


def conflicting(apply=lambda w, x: x @ w, start=START, **options):
    objective = (
        jt.Objective(jt.losses.squared_error())
        .add("away", jt.masked(lambda ctx: -ctx.output * ctx.output, "keep"), 0.7)
        .add("l2", jt.penalties.l2(), 1e-3)
        .add("broken", lambda ctx: jnp.sqrt(-1 - ctx.output**2), 0.0)
    )
    return jt.Trainer(jt.from_function(apply, start), objective, optax.sgd(0.1), **options)


def gradients_by_numpy(w, data=DATA):
    x, kept = data["x"], data["x"][data["keep"]]
    task = 2 * x.T @ (x @ w - data["y"]) / len(x)
    return np.array([task, -1.4 * kept.T @ kept @ w / len(kept), 2e-3 * w], float)


@pytest.mark.parametrize(
    ("name", "options", "devices"),
    [("upgrad", {}, None), ("upgrad", {"accumulate": 3}, 2), ("config", {"accumulate": 2}, None)],
)
def test_a_fit_follows_the_whole_gradients_beside_a_nan_term_at_mu_0(name, options, devices):
    trainer = conflicting(combine=COMBINERS[name], **options)
    devices = devices and jax.devices()[:devices]
    result = jt.fit(trainer, DATA, key=s.KEY, epochs=3, devices=devices, progress=False)
    w, plain = START, START
    for _ in range(3):
        w = w - 0.1 * {"upgrad": upgrad_by_scipy, "config": config_by_numpy}[name](
            gradients_by_numpy(w)
        )
        plain = plain - 0.1 * gradients_by_numpy(plain).sum(0)
    np.testing.assert_allclose(result.model.params, w, atol=1e-4)
    assert np.abs(w - plain).max() > 0.05


@pytest.mark.parametrize(
    "options", [{"precision": "bfloat16"}, {"start": jnp.asarray(START, jnp.bfloat16)}]
)
def test_bfloat16(options):
    trainer = conflicting(
        lambda w, x: x.astype(w.dtype) @ w, combine=COMBINERS["upgrad"], **options
    )
    state = jax.jit(trainer.train_step)(trainer.init(s.KEY, DATA), DATA)[0]
    assert trainer.model_at(state).params.dtype == trainer.model.params.dtype
    wanted = START - 0.1 * upgrad_by_scipy(gradients_by_numpy(START))
    np.testing.assert_allclose(np.float32(state.params), wanted, atol=0.01)


def test_a_users_combiner_sees_each_term_after_one_forward_pass_through_a_custom_gradient():
    @jax.custom_vjp
    def counted(output):
        return output

    def forward(output):
        return jnp.sin(output) * 0 + output, None

    counted.defvjp(forward, lambda _, cotangent: (2 * cotangent,))

    def apply(w, x):
        return counted(jax.lax.map(lambda row: row @ w, x))

    def combine(gradients, factor=3):
        assert list(gradients) == ["task", "away", "l2", "broken"]
        return gradients["task"] - factor * gradients["away"] + gradients["broken"]

    trainer = conflicting(apply, combine=combine)
    state = trainer.init(s.KEY, DATA)
    assert str(jax.make_jaxpr(trainer.train_step)(state, DATA)).count(" sin ") == 1
    task, away, _ = gradients_by_numpy(START)
    found = jax.jit(trainer.train_step)(state, DATA)[0].params
    np.testing.assert_allclose(found, START - 0.2 * (task - 3 * away), atol=1e-5)


def test_a_nan_gradient_is_never_hidden_by_the_combiner():
    trainer = conflicting(combine=COMBINERS["config"])
    steep = trainer.objective.add("steep", lambda ctx: jnp.sqrt(ctx.output - ctx.output))
    with pytest.raises(jt.NonFiniteError, match="steep"):
        jt.fit(trainer.replace(objective=steep), DATA, key=s.KEY, epochs=1)


def test_refusals():
    with pytest.raises(TypeError, match=r"jt.combiners.upgrad\(\)"):
        conflicting(combine=jt.combiners.upgrad)
    trainer = conflicting(combine=pickle.loads(pickle.dumps(COMBINERS["config"])))
    with pytest.raises(ValueError, match="mu does not change the direction"):
        trainer.replace(objective=trainer.objective.add("t", jt.penalties.l2(), jt.mu.target(1.0)))
    with pytest.raises(ValueError, match="L-BFGS needs the gradient of the loss"):
        jt.fit(trainer.replace(optimizer=optax.lbfgs()), DATA, key=s.KEY, epochs=1)
    with pytest.raises(ValueError, match="Return one gradient"):
        jt.fit(trainer.replace(combine=lambda gradients: gradients), DATA, key=s.KEY, epochs=1)
