"""``freeze`` in every adapter, beside NumPy."""

import functools
import pickle

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
from flax import linen, nnx

import jaxtrain as jt
from tests import support as s

pytestmark = pytest.mark.usefixtures(
    "standard_dtypes", "standard_ranks"
)  # for the libraries themselves
# Each model is norm(x) @ w * table[0, 0], where the table is large state that never changes.
X, Y = s.amounts(8)["x"] + 2, s.amounts(8)["y"][:, None]
DATA, RATE, EPSILON = {"x": X, "y": Y}, 0.02, 1e-5
W = np.float32([[0.5], [-0.5], [0.25], [1]])
TABLE = np.random.default_rng(0).normal(size=(3, 5501)).astype(np.float32)
TABLE[0, 0] = 1
OBJECTIVE, SGD = jt.Objective(jt.losses.squared_error()), optax.sgd(RATE)


class NnxNet(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
        self.w, self.table = nnx.Param(jnp.array(W)), nnx.Variable(jnp.array(TABLE))

    def __call__(self, x, train):
        return self.norm(x, not train) @ self.w[...] * self.table[0, 0]


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        table = self.variable("tables", "table", lambda: jnp.array(TABLE)).value
        x = linen.BatchNorm(not train, name="norm")(x)
        return x @ self.param("w", lambda key: jnp.array(W)) * table[0, 0]


class EquinoxNet(eqx.Module):
    norm: eqx.nn.BatchNorm
    w: jax.Array
    table: eqx.nn.StateIndex

    def __init__(self):
        self.norm, self.w = eqx.nn.BatchNorm(4, "batch", mode="ema"), jnp.array(W)
        self.table = eqx.nn.StateIndex(jnp.array(TABLE))

    def __call__(self, x, state, inference):
        x, state = self.norm(x, state, inference=inference)
        return x @ self.w * state.get(self.table)[0, 0], state


class KerasHead(keras.Layer):
    def build(self, shape):
        self.w = self.add_weight(W.shape, lambda *_, **__: W)
        self.table = self.add_weight(TABLE.shape, lambda *_, **__: TABLE, trainable=False)

    def call(self, x):
        return x @ self.w * self.table[0, 0]


def from_equinox():
    net, state = eqx.nn.make_with_state(EquinoxNet)()
    return jt.from_equinox(net, state.set(net.norm.ema_state_index, (jnp.zeros(4), jnp.ones(4))))


def from_keras():
    norm = keras.layers.BatchNormalization(epsilon=EPSILON)
    return jt.from_keras(keras.Sequential([keras.Input([4]), norm, KerasHead()]))


BUILD = {
    "nnx": lambda: jt.from_nnx(NnxNet()),
    "linen": lambda: jt.from_linen(LinenNet(), LinenNet().init(s.KEY, X, False)),
    "equinox": from_equinox,
    "keras": from_keras,
}
PREDICT = {
    "nnx": lambda net: net(X, False),
    "linen": lambda variables: LinenNet().apply(variables, X, False),
    "equinox": lambda both: jax.vmap(lambda x: both[0](x, both[1], True)[0])(X),
    "keras": lambda net: net(X),
}
every_library = pytest.mark.parametrize("library", BUILD)


def is_norm(path, array):
    return array.shape == (4,)


@functools.cache
def whole(library):
    return BUILD[library]()


@functools.cache
def tuner(library):
    return jt.Trainer(whole(library).freeze(is_norm), OBJECTIVE, SGD)


def descended(steps, rate=RATE):
    """The head and the outputs after gradient descent, behind statistics of 0 and 1."""
    hidden, w = X / np.sqrt(1 + EPSILON), W
    for _ in range(steps):
        w = w - rate * 2 * hidden.T @ (hidden @ w - Y) / len(X)
    return w, hidden @ w


def in_training(model):
    return jax.jit(lambda model: model.forward(X, s.KEY, train=True)[:2])(model)


def tables():
    arrays = [a for a in jax.live_arrays() if a.shape == TABLE.shape and not a.is_deleted()]
    return {a.unsafe_buffer_pointer() for a in arrays}


def stored(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return [p.relative_to(folder).parts[0] for p in files if TABLE.tobytes() in p.read_bytes()]


@every_library
def test_a_frozen_norm_keeps_and_uses_its_statistics_wherever_the_model_goes(library, tmp_path):
    result, (w, output) = s.fit(tuner(library), DATA, run_dir=tmp_path / "run"), descended(2)
    s.assert_close(result.model.params, w)
    s.assert_same(result.model.state, whole(library).state)
    s.assert_close(PREDICT[library](result.model.unwrap()), output, atol=1e-5)
    path = jt.export(result.model, X, tmp_path / "model")
    s.assert_close(jax.export.deserialize(bytearray(path.read_bytes())).call(X), output, atol=1e-5)
    loaded = jt.load(tmp_path / "run", whole(library)).model
    for model in (loaded, pickle.loads(cloudpickle.dumps(result.model))):
        s.assert_close(in_training(model), (output, result.model.state), atol=1e-5)


@every_library
def test_a_norm_trains_on_while_one_of_its_parameters_does(library):
    model = whole(library).freeze(lambda path, array: is_norm(path, array) and array[0] == 1)
    output, state = in_training(model)
    s.assert_close(output, (X - X.mean(0)) / np.sqrt(X.var(0) + EPSILON) @ W, atol=1e-4)
    assert s.differ(state, model.state)


@every_library
def test_state_that_never_changes_is_held_and_stored_once(library, tmp_path):
    options = {"accumulate": 2, "average": jt.averages.exponential(0.5), "precision": "bfloat16"}
    trainer = tuner(library).replace(**options)
    before = tables()
    result = s.fit(trainer, DATA, run_dir=tmp_path, valid=DATA, stop=jt.EarlyStopping())
    assert tables() <= before
    assert stored(tmp_path) == ["frozen"]
    s.assert_close(result.state.params, descended(2)[0], atol=0.02)
    s.assert_same(result.model.state, trainer.model.state)


def test_a_state_goes_on_as_its_new_trainer_freezes():
    thawed = tuner("nnx").replace(model=whole("nnx"))
    first = s.fit(tuner("nnx"), DATA, state=thawed.init(s.KEY, DATA))
    s.assert_close(first.model.params, descended(2)[0])
    second = s.fit(thawed, DATA, state=first.state, epochs=1)
    s.assert_close(second.model.state["norm"]["mean"], 0.01 * X.mean(0))


@every_library
def test_a_sweep_holds_frozen_norms(library):
    def build(key, rate):
        return jt.Trainer(BUILD[library]().freeze(is_norm), OBJECTIVE, optax.sgd(rate))

    rates, options = [0.01, 0.02], {"key": s.KEY, "epochs": 2, "progress": False}
    study = jt.sweep(build, DATA, over={"rate": rates}, mode="vmap", **options)
    for member, rate in zip(study.members, rates, strict=True):
        s.assert_close(member.result.model.params, descended(2, rate)[0])


@every_library
def test_a_term_runs_other_parameters_on_the_frozen_ones(library):
    def doubled(ctx):
        return ctx.apply(ctx.batch["x"], jax.tree.map(lambda w: 2 * w, ctx.params))[:, 0]

    trainer = tuner(library).replace(objective=jt.Objective(doubled))
    s.assert_close(s.loss_and_gradient(trainer, DATA)[0][0], 2 * descended(0)[1].mean())


@pytest.mark.parametrize("library", ["equinox", "keras"])  # whose params are not dicts
def test_check_finds_nothing(library):
    assert not jt.check(tuner(library), DATA).findings


def test_linen_jit_traces_a_frozen_norm_anew():
    class Inner(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.BatchNorm()(x, use_running_average=False)

    jitted = linen.jit(Inner)

    class Outer(linen.Module):
        @linen.compact
        def __call__(self, x):
            return jitted()(x)

    model = jt.from_linen(Outer(), Outer().init(s.KEY, X))
    live = (X - X.mean(0)) / np.sqrt(X.var(0) + EPSILON)
    for each, expected in ((model, live), (model.freeze(is_norm), X), (model, live)):
        s.assert_close(in_training(each)[0], expected, atol=1e-4)


def test_a_subclass_without_parameters_follows_the_layer_around_it():
    class Doubled(nnx.BatchNorm):
        def __call__(self, x):
            return 2 * super().__call__(x, use_running_average=False)

    rngs = nnx.Rngs(0)
    bare = Doubled(4, use_scale=False, use_bias=False, rngs=rngs)
    block = nnx.Sequential(nnx.BatchNorm(4, rngs=rngs), bare)
    model = jt.from_nnx(nnx.Sequential(block, nnx.BatchNorm(4, rngs=rngs)))
    model = model.freeze(lambda path, array: path.startswith("layers/0/"))
    state = in_training(model)[1]["layers"]
    s.assert_same(state[0], model.state["layers"][0])
    s.assert_close(state[1]["mean"], 0.01 * 2 * X.mean(0), rtol=1e-4)
    assert type(model.unwrap().layers[0].layers[1]) is Doubled


def test_a_frozen_keras_layer_is_one_that_is_not_trainable():
    dense = keras.layers.Dense(4, kernel_regularizer="l2")
    net = keras.Sequential([keras.Input([4]), dense, keras.layers.BatchNormalization()])
    model = jt.from_keras(net).freeze(lambda path, array: path in ("0", "1"))
    assert model.forward(X, s.KEY, train=True)[2]["losses"] == 0
    assert dense.trainable
    assert len(net.trainable_variables) == 4


def test_a_general_model_keeps_the_state_of_wholly_frozen_layers():
    def apply(params, state, x, key, train):
        return x, jax.tree.map(lambda count: count + 1, state), {}

    params = {"a": {"scale": W, "bias": W}, "ab": {"scale": W, "bias": W}, "c": [W, W]}
    state = {"a": {"mean": 0.0}, "ab": {"mean": 0.0}, "c": [0.0], "steps": 0.0}
    model = jt.Model(apply, params, state).freeze(lambda path, a: path not in ("ab/bias", "c/1"))
    assert in_training(model)[1] == {"a": {"mean": 0}, "ab": {"mean": 1}, "c": [1], "steps": 1}


def test_a_tied_parameter_is_frozen_by_all_of_its_paths_or_none(tmp_path):
    net = nnx.Dict({name: nnx.Linear(2, 2, rngs=nnx.Rngs(0)) for name in ("decoder", "encoder")})
    net.decoder.kernel, net.whole = net.encoder.kernel, nnx.Sequential(net.encoder, net.decoder)
    model = jt.from_nnx(net, call=lambda net, x, train: net.whole(x))
    with pytest.raises(ValueError, match="'decoder/kernel' and 'encoder/kernel' are one tied"):
        model.freeze(lambda path, array: path.startswith("encoder/"))
    frozen = model.freeze(lambda path, array: path != "decoder/bias")
    assert [leaf.shape for leaf in jax.tree.leaves(frozen.params)] == [(2,)]
    trainer, x = s.regressor().replace(model=frozen), np.ones((4, 2))
    trained = s.fit(trainer, (x, x), run_dir=tmp_path).model
    s.assert_same(jt.load(tmp_path, model).model(x), trained(x))
