"""Frozen layers, and the other things that a module settles for itself, beside its library."""

import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import jaxtrain as jt
from tests import support as s

pytestmark = pytest.mark.usefixtures("standard_dtypes")  # for the libraries' batch norms
X = np.array([[9.0], [11.0]], np.float32)


def in_training(model):
    return jax.jit(lambda model: model.forward(X, s.KEY, train=True)[:2])(model)


def in_nnx(frozen, dropout, **options):
    net = nnx.BatchNorm(1, use_running_average=frozen, rngs=nnx.Rngs(0))
    if dropout is not None:
        net = nnx.Sequential(net, nnx.Dropout(0.0, deterministic=not dropout))
    return jt.from_nnx(net, **options)


def in_equinox(frozen, dropout, **options):
    def build():
        norm = eqx.nn.BatchNorm(1, "batch", inference=frozen, mode="batch")
        if dropout is None:
            return norm
        return eqx.nn.Sequential([norm, eqx.nn.Dropout(0.0, inference=not dropout)])

    return jt.from_equinox(*eqx.nn.make_with_state(build)(), **options)


class Normed(linen.Module):
    use_running_average: bool
    deterministic: bool

    @linen.compact
    def __call__(self, x):
        return linen.BatchNorm(self.use_running_average)(x)


def in_linen(frozen, dropout, **options):
    net = linen.BatchNorm(frozen) if dropout is None else Normed(frozen, not dropout)
    return jt.from_linen(net, net.init(s.KEY, X), **options)


@pytest.mark.parametrize("build", [in_nnx, in_linen, in_equinox])
@pytest.mark.parametrize(
    ("dropout", "keep_modes", "stays_frozen"),
    [
        (True, None, True),
        (False, True, True),
        (None, True, True),
        (False, False, False),
        (None, False, False),
    ],
)
def test_a_frozen_batch_norm(build, dropout, keep_modes, stays_frozen):
    model = build(True, dropout, keep_modes=keep_modes)
    output, state = in_training(model)
    assert s.differ(state, model.state) != stays_frozen
    if stays_frozen:
        s.assert_close(output, jax.jit(model)(X))
    else:
        s.assert_close(output, np.array([[-1], [1]]), rtol=1e-4)


@pytest.mark.parametrize("build", [in_nnx, in_linen, in_equinox])
@pytest.mark.parametrize("dropout", [None, False])
def test_a_whole_model_in_evaluation_mode_predicts_but_is_refused_in_training(build, dropout):
    model = build(True, dropout)
    s.assert_same(jax.jit(model)(X), jax.jit(build(True, dropout, keep_modes=True))(X))
    with pytest.raises(ValueError, match=r"keep_modes=True.*keep_modes=False"):
        in_training(model)


def test_dropout_is_switched_on_unless_only_part_of_the_model_is_off():
    def kept(*off):
        parts = [nnx.Dropout(1.0, deterministic=each, rngs=nnx.Rngs(0)) for each in off]
        parts[-1].rate = 1.0 if len(off) == 1 else 0.0
        return bool(in_training(jt.from_nnx(nnx.Sequential(*parts)))[0].all())

    assert [kept(True), kept(True, False)] == [False, True]


def test_an_nnx_layer_is_switched_as_by_view():
    class Noisy(nnx.Module):
        def __init__(self):
            self.noise = 1.0

        def set_view(self, deterministic=None):
            self.noise = 0.0 if deterministic else 1.0

        def __call__(self, x):
            return x + self.noise

    model = jt.from_nnx(Noisy())
    s.assert_close(model(X), nnx.view(Noisy(), deterministic=True)(X))
    s.assert_close(in_training(model)[0], X + 1)


class Tripled(nnx.Param):
    def get_value(self, **options):
        return 3 * super().get_value(**options)


class Scale(nnx.Module):
    def __init__(self, kind, clips=False):
        self.w, self.clips = kind(jnp.ones(())), clips

    def __call__(self, x):
        if self.clips:
            self.w[...] = self.w[...].clip(0, 0.5)
        return self.w.get_value() * x


def test_an_nnx_parameter_that_transforms_its_value_does_so_once():
    model = jt.from_nnx(Scale(Tripled))
    s.assert_close([model(X), model.unwrap()(X)], [3 * X, 3 * X])


def test_an_nnx_parameter_that_the_forward_pass_assigns_is_refused():
    with pytest.raises(ValueError, match="assigns to the parameter 'w'"):
        in_training(jt.from_nnx(Scale(nnx.Param, clips=True)))
    normed = jt.from_nnx(nnx.WeightNorm(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0)))
    lifted = nnx.jit(nnx.remat(lambda net, x: net(x)))
    handed_on = jt.from_nnx(Scale(nnx.Param), call=lambda net, x, train: lifted(net, x))
    jax.eval_shape(lambda: [m.forward(X, s.KEY, train=True) for m in (normed, handed_on)])


@pytest.mark.parametrize("kind", ["hijax", "ref"])
def test_nnx_variables_of_other_kinds_train_and_are_left_unchanged(kind):
    with nnx.var_defaults(**{kind: True}):
        net = Scale(nnx.Param)
        objective = jt.Objective(jt.losses.squared_error())
        result = s.fit(jt.Trainer(jt.from_nnx(net), objective, optax.sgd(0.25)), ([1.0], [5.0]))
    s.assert_close([result.model.unwrap().w[...], net.w[...]], [4, 1])  # 1, 3, 4 on the way to 5


@pytest.mark.parametrize("flag", ["is_train", "enable_dropout"])
def test_other_usual_names_of_the_mode(flag):
    def call(self, x, **mode):
        return x + mode[flag]

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    call.__signature__ = inspect.Signature(
        [inspect.Parameter(n, kind) for n in ("self", "x", flag)]
    )
    model = jt.from_equinox(type("Net", (eqx.Module,), {"__call__": call})())
    outputs = [model.forward(np.zeros(1, np.int32), s.KEY, train=t)[0] for t in (False, True)]
    assert np.ravel(outputs).tolist() == [0, 1]


def test_a_functions_rng_is_a_key_in_training_alone():
    model = jt.from_function(lambda w, x, rng=None: w + x + float(rng is not None), 0.0)
    assert [model.forward(np.zeros(1), s.KEY, train=t)[0] for t in (False, True)] == [0, 1]
    fixed = jt.from_function(lambda w, x, rng=s.KEY: w + x + jax.random.uniform(rng), 0.0)
    assert fixed.forward(np.zeros(1), jax.random.key(1), train=True)[0] == jax.random.uniform(s.KEY)
