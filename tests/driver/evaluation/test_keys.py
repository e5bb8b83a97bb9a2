"""Each batch and each source is evaluated with a key of its own, the same every time."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt
from tests import support as s

ROWS, MODEL = {"x": np.arange(4096.0)}, jt.from_function(lambda w, x: w * x, np.ones(()))


def noise(ctx):
    return jax.random.normal(ctx.key, ctx.output.shape) ** 2 + 0 * ctx.output


def normal(key):
    return {"x": jax.random.normal(key, (4096,))}


def prepare(key, batch):
    return {"x": jax.random.normal(key, batch["x"].shape)}


PASS = {"pass": jt.Metric(noise, over_pass=lambda values, weights: values.mean())}
NOISY = jt.Trainer(MODEL, jt.Objective(noise), optax.sgd(0.0), metrics=PASS)
SQUARE = jt.Trainer(MODEL, jt.Objective(lambda ctx: ctx.output**2), optax.sgd(0.0))


@pytest.mark.parametrize("size", [1, 1000])
def test_a_mean_of_squared_normal_draws_is_one_at_any_batch_size(size):
    values = [
        *jt.evaluate(NOISY, MODEL, ROWS, size).values(),
        jt.row_losses(NOISY, MODEL, ROWS, size).mean(),
        jt.evaluate(SQUARE.replace(prepare=prepare), MODEL, ROWS, size)["task"],
        jt.evaluate(NOISY, MODEL, list(jt.batches(ROWS, size)))["pass"],
    ]
    np.testing.assert_allclose(values, 1, atol=0.07)  # three standard errors
    np.testing.assert_allclose(values[0], values[2], rtol=1e-5)
    np.testing.assert_allclose(values[1], values[4], rtol=1e-5)


def test_every_epoch_has_the_same_draws():
    valid = jt.Validation(ROWS, batch_size=100)
    values = s.fit(NOISY, ROWS, valid=valid, epochs=3).history["valid/task"]
    assert values == [jt.evaluate(NOISY, MODEL, ROWS, 100)["task"]] * 3


def test_a_loop_of_ones_own_and_predict_draw_anew_for_each_batch():
    state, step = NOISY.init(s.KEY, ROWS), jax.jit(NOISY.eval_step)
    losses = [float(step(state, batch).loss) for batch in jt.batches(ROWS, 8)]
    assert len(set(losses)) == len(losses)
    assert np.mean(losses) == pytest.approx(1, abs=0.07)
    assert step(state, ROWS).loss == step(state, ROWS).loss != step(state, ROWS, s.KEY).loss
    model = jt.from_function(lambda w, x, key: w * jax.random.normal(key, x.shape), np.ones(()))
    assert jt.predict(model, ROWS["x"], 2).var() == pytest.approx(1, abs=0.07)


@pytest.mark.parametrize("source", [normal, jt.Source(ROWS, prepare=prepare)])
def test_two_samplers_draw_different_points(source):
    def gap(ctx):
        return jnp.mean(jnp.subtract(*jnp.split(ctx.output, 2)) ** 2)

    objective = SQUARE.objective.add("own", jt.across(gap, "a")).add(
        "both", jt.across(gap, "a"), on="b"
    )
    sampler = jt.Sampler(normal, steps=1)
    history = s.fit(
        SQUARE.replace(objective=objective),
        sampler,
        valid={"one": sampler, "two": sampler},
        sources={"a": source, "b": source},
        epochs=1,
    ).history
    np.testing.assert_allclose(history["one/own"] + history["one/both"], 2, atol=0.14)
    assert history["one/task"] != history["two/task"]


def test_a_sources_prepare_is_never_run_an_operation_at_a_time():
    """That would compile each operation by itself, which costs seconds and memory."""
    traced = []

    def noting(key, batch):
        traced.append(isinstance(batch["x"], jax.core.Tracer))
        return prepare(key, batch)

    objective = SQUARE.objective.add("more", lambda ctx: ctx.output**2, on="a")
    sources = {"a": jt.Source(ROWS, 8, prepare=noting)}
    jt.evaluate(SQUARE.replace(objective=objective), MODEL, ROWS, sources=sources)
    assert set(traced) == {True}
