import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import jaxtrain as jt
from jaxtrain.optimizers.least_squares import systems
from tests import support as s

LM = jt.optimizers.levenberg_marquardt
RNG = np.random.default_rng(0)
fit = functools.partial(jt.fit, key=s.KEY, progress=False)


def linear(size):
    """Two heads with their own masks, a source, a complex term, one number, and a frozen part."""
    params = {"w": RNG.normal(size=(size, 2)), "b": np.zeros((1, 2)), "fixed": np.array(2.0)}

    def apply(p, x):
        output = p["fixed"] * x @ p["w"] + p["b"]
        return {"both": output, "first": output[:, 0]}

    def turned(ctx):
        return jax.lax.complex(ctx.output["first"] - 1, ctx.output["both"][:, 1])

    objective = (
        jt.Objective(jt.head(jt.masked(jt.losses.squared_error(), ignore=np.nan), "both"), 0.5)
        .add("first", jt.head(jt.losses.squared_error(), "first"), 3.0)
        .add("edge", jt.squared(turned), 0.2, on="edge")
        .add("prior", jt.squared(lambda ctx: ctx.params["b"].sum() - 4), 0.3)
        .add("l2", jt.penalties.l2(lambda path, array: path == "w"), 0.05)
        .add("broken", jt.squared(lambda ctx: jnp.sqrt(-1 - ctx.output["first"] ** 2)), 0.0)
        .add("watched", lambda ctx: jnp.sqrt(-1 - ctx.output["first"] ** 2), 0.0)
    )
    both = RNG.normal(size=(9, 2))
    both[[0, 3, 4], [0, 1, 0]] = np.nan
    data = {
        "x": RNG.normal(size=(9, size)),
        "y": {"both": both, "first": RNG.normal(size=9)},
        "weight": np.r_[0, RNG.uniform(1, 5, 8)],
    }
    model = jt.from_function(apply, params).freeze(lambda path, array: path == "fixed")
    return jt.Trainer(model, objective, LM(1e-13)), data, {"x": RNG.normal(size=(2, size))}


def solved_by_numpy(data, edge):
    size, weight, kept = data["x"].shape[1], data["weight"], ~np.isnan(data["y"]["both"])
    weight = weight / weight.mean()

    def residuals(flat):
        w, b = flat[2:].reshape(size, 2), flat[:2]
        own, other = 2 * data["x"] @ w + b, 2 * edge["x"] @ w + b
        both = (own - data["y"]["both"]) * np.sqrt(0.5 * weight[:, None] / (weight @ kept).sum())
        first = (own[:, 0] - data["y"]["first"]) * np.sqrt(3 * weight / 9)
        others = (other - [1, 0]) * np.sqrt(0.2 / 2), np.sqrt(0.3) * (b.sum() - 4), 0.05**0.5 * w
        return np.concatenate([both[kept], first, *map(np.ravel, others)])

    at_zero = residuals(np.zeros(2 + 2 * size))
    jacobian = np.stack([residuals(unit) - at_zero for unit in np.eye(2 + 2 * size)], 1)
    flat = np.linalg.lstsq(jacobian, -at_zero)[0]
    return {"b": flat[None, :2], "w": flat[2:].reshape(size, 2), "fixed": None}


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("size", "chunk_bytes", "accumulate", "devices"),
    [(3, 2**26, 1, 3), (3, 600, 2, None), (200, 30_000, 1, None)],
    ids=["devices", "chunks of parameters' space", "chunks of residuals' space"],
)
def test_one_undamped_step_solves_a_linear_problem(
    size, chunk_bytes, accumulate, devices, monkeypatch
):
    monkeypatch.setattr(systems, "CHUNK_BYTES", chunk_bytes)
    trainer, data, edge = linear(size)
    trainer, devices = trainer.replace(accumulate=accumulate), devices and jax.devices()[:devices]
    result = fit(trainer, data, sources={"edge": edge}, epochs=1, devices=devices)
    s.assert_close(result.model.params, solved_by_numpy(data, edge), rtol=0, atol=1e-6)


def test_the_product_in_panels_is_the_upper_half_of_the_whole():
    matrix = RNG.normal(size=(1201, 7)).astype(np.float32)
    found = jax.jit(systems._upper_product)(matrix)
    np.testing.assert_allclose(np.triu(found), np.triu(matrix @ matrix.T), atol=1e-4)
    assert not found[-1, 0]


def decay(p, x, xp=jnp):
    return p[0] * xp.exp(-p[1] * x)


X = np.linspace(0, 1e6, 30)
CURVE = {"x": X, "y": decay([3e6, 2e-6], X, np) + RNG.normal(0, 3e4, 30)}
FITTED = scipy.optimize.least_squares(
    lambda p: decay(p, X, np) - CURVE["y"], [3e6, 2e-6], x_scale=[1e6, 1e-6], jac="cs", ftol=1e-14
).x
CURVE_FIT = jt.Trainer(
    jt.from_function(decay, np.float32([1e6, 1e-5])), jt.Objective(jt.losses.squared_error()), LM()
)


def test_the_defaults_fit_parameters_twelve_orders_apart_from_any_of_these_starts_in_float32():
    state = CURVE_FIT.init(s.KEY, CURVE)
    for start in [1e6, 1e-5], [1, 0], [0, 0], [1e8, 1e-7], [3e6, 2e-6]:
        start = state.replace(params=jnp.float32(np.array(start)))
        result = fit(CURVE_FIT, CURVE, state=start, epochs=80)
        np.testing.assert_allclose(result.model.params, FITTED, rtol=1e-4)
        losses = np.array(result.history["train/loss"])
        assert (losses[1:] <= losses[:-1] * (1 + 1e-5)).all()


def test_a_step_that_does_not_help_is_rejected_and_raises_the_damping():
    state = CURVE_FIT.init(s.KEY, CURVE).replace(params=jnp.float32(np.array([1, 0])))
    result = fit(CURVE_FIT, CURVE, state=state, epochs=3)  # these steps overflow
    assert result.model.params.tolist() == [1, 0]
    assert result.history["damping"] == [2, 8, 64]


def test_a_resumed_run_is_exact_and_early_stopping_ends_it(tmp_path):
    options = {"valid": CURVE, "stop": jt.EarlyStopping(patience=3), "epochs": 99}
    whole = fit(CURVE_FIT, CURVE, **options)
    fit(CURVE_FIT, CURVE, run_dir=tmp_path, **options | {"epochs": 4})
    resumed = fit(pickle.loads(pickle.dumps(CURVE_FIT)), CURVE, run_dir=tmp_path, **options)
    assert resumed.stop_reason == "early_stopping"
    s.assert_close(resumed.state, whole.state, rtol=0, atol=0)
    assert resumed.history["damping"] == whole.history["damping"]


def test_it_follows_a_mu_that_changes_long_after_it_has_converged_in_a_sweep():
    def build(key, last):
        model = jt.from_function(lambda p, x: p * x, jax.random.normal(key))
        mu = lambda step: jnp.where(step < 60, 0.0, last)  # noqa: E731
        objective = jt.Objective(jt.losses.squared_error()).add("l2", jt.penalties.l2(), mu)
        return jt.Trainer(model, objective, LM())

    rows, options = (np.ones(2), np.full(2, 3.0)), {"key": s.KEY, "epochs": 64, "progress": False}
    with pytest.warns(jt.TrainingWarning, match="1 of 3 members diverged"):  # a negative mu
        study = jt.sweep(build, rows, over={"last": [0.5, 2.0, -0.5]}, mode="vmap", **options)
    s.assert_close([m.result.model.params for m in study.members[:2]], [2.0, 1.0], rtol=1e-4)


def oscillator(dtype):
    """u'' = -9 u from u(0) = 0 and u'(0) = 3, with more parameters than residuals."""

    def derivative(u):
        return lambda t: jax.jvp(u, (t,), (jnp.ones_like(t),))[1]

    def start(ctx):
        return jnp.stack([ctx.output, derivative(ctx.apply)(ctx.batch["x"]) - 3], -1)

    def equation(ctx):
        return derivative(derivative(ctx.apply))(ctx.batch["x"]) + 9 * ctx.output

    w = np.random.default_rng(1).normal(size=(3, 1, 16)).astype(dtype)
    model = jt.from_function(lambda w, t: jnp.tanh(t[:, None] * w[0] + w[1]) @ w[2, 0], w)
    objective = jt.Objective(jt.squared(equation)).add("start", jt.squared(start), on="start")
    points = jt.Sampler(lambda key: {"x": jax.random.uniform(key, (40,), dtype, 0, 2)}, every=20)
    sources = {"start": {"x": np.zeros(1, dtype)}}
    result = fit(jt.Trainer(model, objective, LM()), points, sources=sources, epochs=2)
    t = np.linspace(0, 2, 50, dtype=dtype)
    return np.abs(result.model(t) - np.sin(3 * t)).max()


@pytest.mark.usefixtures("x64")
def test_a_network_solves_an_equation_beyond_the_precision_of_float32():
    assert oscillator(np.float64) < 2e-7


def test_float32_goes_as_far_as_it_can_and_says_so():
    with pytest.warns(jt.TrainingWarning, match="jax_enable_x64") as said:
        assert oscillator(np.float32) < 1e-3
    assert len(said) == 1


ROWS = {"x": RNG.normal(size=(6, 2)).astype(np.float32), "y": np.ones(6, np.float32)}
SQUARES = jt.Objective(jt.losses.squared_error())
CUMULATIVE = jt.squared(lambda ctx: jnp.cumsum(ctx.output))


def plain(apply=lambda w, x: x @ w, objective=SQUARES, optimizer=None, w=None, **options):
    model = jt.from_function(apply, np.zeros(2, np.float32) if w is None else w)
    return jt.Trainer(model, objective, optimizer or LM(), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": SQUARES.add("l1", jt.penalties.l1())}, "'l1' is not known to be one"),
        ({"objective": SQUARES.add("l2", jt.penalties.l2(), -1.0)}, "weight of 'l2' is -1"),
        ({"objective": jt.Objective(jt.penalties.l2())}, "needs a term from jt.squared"),
        ({"apply": lambda w, x: (x - x.mean(0)[None]) @ w}, "'task' for a row depend on the other"),
        ({"apply": lambda w, x, key: jax.random.normal(key, x.shape) @ w + 1}, "a random draw"),
        (
            {"objective": SQUARES.add("c", CUMULATIVE, jt.mu.warmup(1.0, 5))},
            "'c' for a row depend",
        ),
        ({"objective": jt.Objective(jt.squared(lambda ctx: (ctx.output,) * 2))}, "jnp.stack"),
        ({"optimizer": optax.chain(optax.clip(1.0), LM())}, "does not use the gradient"),
        ({"objective": SQUARES.add("u", jt.losses.squared_error(), jt.mu.uncertainty())}, "noise"),
        ({"combine": jt.combiners.upgrad()}, "Leave out combine="),
        ({"precision": "bfloat16"}, "Leave out precision="),
        ({"w": jnp.zeros(2, jnp.bfloat16), "apply": lambda w, x: x @ w.astype(float)}, "bfloat16"),
        ({"w": np.zeros(2, np.complex64), "apply": lambda w, x: x @ w.real}, "is complex64"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(plain(**options), ROWS, epochs=1)


def test_a_problem_past_the_limit_is_refused_with_its_bytes():
    trainer = plain(lambda w, x: x[:, 0] * w[0], w=np.zeros(50_000, np.float32))
    with pytest.raises(ValueError, match=r"need 30,000,400,000 bytes.*60,000 residuals"):
        fit(trainer, (np.ones((60_000, 1)), np.ones(60_000)), epochs=1)


def test_a_loop_of_ones_own_is_refused_a_model_that_mixes_rows():
    with pytest.raises(ValueError, match="depend on the other rows"):
        plain(lambda w, x: (x - x.mean(0)[None]) @ w).init(s.KEY, ROWS)
    with pytest.raises(ValueError, match=r"cannot be chained.*or called by hand"):
        LM().update(jnp.ones(2), LM().init(jnp.ones(2)))


def test_check_finds_nothing_wrong():
    assert not jt.check(plain(), ROWS, key=s.KEY).findings


def test_a_mask_may_depend_on_the_other_rows():
    x = np.random.default_rng(2).normal(size=(8, 20)).astype(np.float32)
    upper = jt.masked(jt.losses.squared_error(), lambda b: b["x"][:, 0] > b["x"][:, 0].mean())
    trainer = plain(objective=jt.Objective(upper), optimizer=LM(1e-5), w=0 * x[0])
    kept = x[x[:, 0] > x[:, 0].mean()]
    wanted = np.linalg.pinv(kept) @ np.ones(len(kept))
    s.assert_close(fit(trainer, (x, np.ones(8)), epochs=1).model(kept), kept @ wanted, atol=1e-4)


def test_minibatches_are_refused_and_a_batch_of_all_rows_is_not():
    x = np.random.default_rng(1).normal(size=(96, 2)).astype(np.float32)
    data = {"x": x, "y": x.sum(1) + np.random.default_rng(2).normal(size=96)}
    with pytest.raises(ValueError, match=r"fit of the last batches.*without batch_size"):
        fit(plain(), data, batch_size=8, epochs=9)
    with pytest.raises(ValueError, match="minibatches of the training data"):
        fit(plain(), data | {"group": np.arange(96) < 8}, balanced=True, epochs=1)
    apart = plain(objective=SQUARES.add("data", jt.losses.squared_error(), on="s"))
    with pytest.raises(ValueError, match="minibatches of the source 's'"):
        fit(apart, data, sources={"s": jt.Source(data, 8)}, epochs=1)
    found = fit(plain(), data, batch_size=96, epochs=9).model.params
    s.assert_close(found, np.linalg.lstsq(x, data["y"])[0], rtol=1e-3)


def test_a_jacobian_that_overflows_is_an_error_and_not_an_endless_rejection():
    state = CURVE_FIT.init(s.KEY, CURVE).replace(params=jnp.float32(np.array([1e14, 0])))
    with pytest.raises(jt.NonFiniteError):
        fit(CURVE_FIT, CURVE, state=state, epochs=2)


def test_balance_equalises_the_terms_jacobians_from_the_second_step_on():
    edge = np.float32([[0.1, 0.0], [0.0, 0.3]])
    objective = SQUARES.add("edge", jt.squared(lambda ctx: ctx.output), jt.mu.balance(2.0), on="e")
    result = fit(plain(objective=objective), ROWS, sources={"e": {"x": edge}}, epochs=3)
    wanted = 20 * (ROWS["x"] ** 2).sum(1).mean() / (edge**2).sum(1).mean()
    np.testing.assert_allclose(result.history["mu/edge"], [20, wanted, wanted], rtol=1e-4)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("shape", "digits"), [((30, 8), 11), ((8, 30), 9.4)])
def test_it_trains_directions_that_the_normal_equations_would_round_away(shape, digits):
    """They end at 8 digits. With fewer residuals, the step is J' times a large vector: about 10."""
    rng = np.random.default_rng(3)
    u, _, v = np.linalg.svd(rng.normal(size=shape), full_matrices=False)
    x, wanted = u * np.logspace(0, -digits, 8)[None] @ v, v.sum(0)
    result = fit(plain(w=np.zeros(shape[1])), (x, x @ wanted), epochs=90)
    np.testing.assert_allclose(v @ result.model.params, np.ones(8), atol=1e-3)


def test_every_product_of_a_step_has_the_highest_precision():
    trainer = plain()
    text = jax.jit(trainer.train_step).lower(trainer.init(s.KEY, ROWS), ROWS).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert len(products) > 3
    assert all("HIGHEST, HIGHEST" in line for line in products)
