"""Small problems, and NumPy formulas to compare with."""

import contextlib
import json
import signal
import struct
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxtrain as jt
from jaxtrain.data.feed import FeedRequest
from jaxtrain.data.feeds import open_feed
from jaxtrain.devices.runtime import Runtime
from jaxtrain.driver.stepping.ownership import Ownership
from jaxtrain.driver.stepping.training import Training
from jaxtrain.setup.programs import Programs

ROOT = Path(__file__).parents[1]
KEY = jax.random.key(0)
TIMES = ("seconds", "train_seconds")


def reference(name):
    return json.loads((ROOT / "tests" / "reference" / f"{name}.json").read_text())


def penalty_case(name):
    case = reference("penalties")["cases"][name]
    return case["params"], case["inputs"], case["expected"]


def classes(rows=50, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 4)).astype(np.float32)
    return {"x": x, "y": (x[:, :3] + rng.normal(size=(rows, 3))).argmax(1).astype(np.int32)}


def amounts(rows=50, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 4)).astype(np.float32)
    return {"x": x, "y": (x @ [1, -2, 0, 0.5] + rng.normal(size=rows)).astype(np.float32)}


def weights(rows=50, seed=0):
    return np.random.default_rng(seed).uniform(0.1, 5, rows).astype(np.float32)


def affine(params, x):
    return x.astype(params["w"].dtype) @ params["w"] + params["b"][None]


def dropped(key, values, keep):
    return jnp.where(jax.random.bernoulli(key, keep, values.shape), values, 0)


def linear(outputs=3, inputs=4, seed=1):
    rng = np.random.default_rng(seed)
    params = {"w": rng.normal(size=(inputs, outputs)), "b": rng.normal(size=outputs)}
    return jt.from_function(affine, jax.tree.map(lambda a: 0.5 * a, params))


def noisy():
    """A classifier with dropout and a running mean, as a general ``jt.Model``."""

    def apply(params, state, x, key, train):
        hidden = jnp.tanh(x @ params["in"])
        mean = hidden.mean(0) if train else state["mean"]
        hidden = hidden - mean[None]
        if train:
            hidden = dropped(key, hidden, 0.75) / 0.75
            state = {"mean": 0.9 * state["mean"] + 0.1 * mean}
        return hidden @ params["out"], state, {"hidden": hidden}

    rng = np.random.default_rng(2)
    params = {"in": rng.normal(size=(4, 8)), "out": rng.normal(size=(8, 3)) / 3}
    return jt.Model(apply, jax.tree.map(jnp.asarray, params), {"mean": jnp.zeros(8)})


def classifier(model=None, optimizer=None, mu=0.01, **options):
    objective = jt.Objective(jt.losses.cross_entropy()).add("l2", jt.penalties.l2(), mu=mu)
    options.setdefault("metrics", {"accuracy": jt.metrics.accuracy()})
    return jt.Trainer(
        model or linear(), objective, optimizer or jt.optimizers.adam(0.05), **options
    )


def regressor(optimizer=None, **options):
    objective = jt.Objective(jt.losses.squared_error())
    return jt.Trainer(linear(1), objective, optimizer or optax.sgd(0.05), **options)


ONE_ROW = {"x": [0.0], "y": [10.0]}


def towards_ten(optimizer):
    """On ``ONE_ROW``, a step of SGD at the rate r covers 2 r of the way from 0 to 10."""
    model = jt.from_function(lambda w, x: w + 0 * x, np.zeros(()))
    return jt.Trainer(model, jt.Objective(jt.losses.squared_error()), optimizer)


def fit(trainer, data, **options):
    return jt.fit(trainer, data, **{"key": KEY, "epochs": 2, "progress": False, **options})


@contextlib.contextmanager
def traced_steps(trainer, data, batch_size, devices=None):
    """The program in which `fit` would take its steps."""
    runtime = Runtime.of(devices, None)
    with (
        runtime.placement.active(),
        open_feed(data, FeedRequest("", runtime, batch_size=batch_size)) as feed,
    ):
        programs, state = Programs(trainer, runtime.placement), trainer.init(KEY, data)
        block = next(feed.blocks())
        yield Training(programs, feed, {}, state, block.batch(0), Ownership()).trace(state, block)


def step_once(trainer, data, state=None):
    state = trainer.init(KEY, data) if state is None else state
    return jax.jit(trainer.train_step)(state, data)


def loss_and_gradient(trainer, data, state=None):
    state = trainer.init(KEY, data) if state is None else state
    return jax.jit(jax.value_and_grad(trainer.loss, has_aux=True))(state.params, state, data)


def on_output(term, output, **batch):
    """The value of a term when the model's output is ``output``, and its gradient by that."""
    model = jt.from_function(lambda params, x: params[x], np.asarray(output, float))
    trainer = jt.Trainer(model, jt.Objective(term), optax.sgd(1.0))
    (loss, _), gradient = loss_and_gradient(trainer, {"x": np.arange(len(output)), **batch})
    return loss, gradient


def logits_of(params, x):
    return np.asarray(x) @ np.asarray(params["w"], float) + np.asarray(params["b"], float)


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def cross_entropy(logits, labels):
    return -log_softmax(logits)[np.arange(len(labels)), labels]


def plain(tree):
    def leaf(a):
        is_key = isinstance(a, jax.Array) and jnp.issubdtype(a.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(a) if is_key else a)

    return [leaf(a) for a in jax.tree.leaves(tree)]


def assert_same(a, b):
    assert plain(a), "nothing to compare"
    for left, right in zip(plain(a), plain(b), strict=True):
        np.testing.assert_array_equal(left, right, strict=True)


def assert_close(a, b, rtol=1e-5, atol=1e-6):
    assert plain(a), "nothing to compare"
    for left, right in zip(plain(a), plain(b), strict=True):
        np.testing.assert_allclose(left, right, rtol=rtol, atol=atol, equal_nan=False)


def assert_matches_reference(a, b):
    np.testing.assert_allclose(a, b, rtol=1e-7, atol=1e-9)


def differ(a, b):
    return any(not np.array_equal(x, y) for x, y in zip(plain(a), plain(b), strict=True))


def untimed(history):
    return {name: column for name, column in history.items() if name not in TIMES}


def assert_same_run(a, b):
    assert_same((a.state, a.model), (b.state, b.model))
    np.testing.assert_equal(untimed(a.history), untimed(b.history))
    np.testing.assert_equal(a.validations, b.validations)
    assert (a.best_epoch, a.stop_reason) == (b.best_epoch, b.stop_reason)


def board_points(folder):
    """The (step, value) pairs of each tag, from all of TensorBoard's files in ``folder``."""
    from tensorboardX.proto.event_pb2 import Event

    points = {}
    for file in sorted(folder.iterdir()):
        records = file.read_bytes()
        while records:  # a length, its checksum, an event, its checksum
            (length,) = struct.unpack("<Q", records[:8])
            event, records = Event.FromString(records[12 : 12 + length]), records[16 + length :]
            for value in event.summary.value:
                points.setdefault(value.tag, []).append((event.step, value.simple_value))
    return points


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)
