"""One small network in each model library. It acts on the last axis of its input."""

import dataclasses
import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxtrain as jt
from tests.invariance.features import LAYOUTS, WIDTHS

CHANNELS, HIDDEN = 3, 2


def _plain(width, names=("first", "bias", "last")):
    def apply(params, x):
        first, bias, last = (params[name] for name in names)
        return jnp.tanh(x @ first + bias) @ last

    rng, shapes = np.random.default_rng(0), [(CHANNELS, HIDDEN), HIDDEN, (HIDDEN, width)]
    arrays = [rng.normal(size=shape) / 2 for shape in shapes]
    return jt.from_function(apply, dict(zip(names, arrays, strict=True)))


def _nnx(width, noisy=False):
    rngs = nnx.Rngs(0)
    extra = [nnx.BatchNorm(HIDDEN, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)] if noisy else []
    first, last = nnx.Linear(CHANNELS, HIDDEN, rngs=rngs), nnx.Linear(HIDDEN, width, rngs=rngs)
    return jt.from_nnx(nnx.Sequential(first, _tanh, *extra, last))


def _linen(width):
    net = nn.Sequential([nn.Dense(HIDDEN), _tanh, nn.Dense(width)])
    return jt.from_linen(net, net.init(jax.random.key(0), jnp.ones((1, CHANNELS))))


class Pointwise(eqx.Module):
    net: eqx.nn.MLP

    def __call__(self, x):
        return jnp.vectorize(self.net, signature="(c)->(k)")(x)


def _equinox(width):
    net = eqx.nn.MLP(CHANNELS, width, HIDDEN, 1, _tanh, key=jax.random.key(0))
    return jt.from_equinox(Pointwise(net))


def _keras(width, rank):
    import keras  # it takes seconds, so only a set-up that needs it waits

    start = keras.initializers.RandomNormal(stddev=0.5, seed=0)
    first = keras.layers.Dense(HIDDEN, "tanh", kernel_initializer=start, kernel_regularizer="l2")
    last = keras.layers.Dense(width, kernel_initializer=start)
    return jt.from_keras(keras.Sequential([keras.Input((*[None] * rank, CHANNELS)), first, last]))


def _tanh(x):
    return jnp.tanh(x)


@functools.cache
def _network(library, width, rank):
    return {
        "nnx": _nnx,
        "linen": _linen,
        "equinox": _equinox,
        "keras": functools.partial(_keras, rank=rank),
        "batch norm and dropout": functools.partial(_nnx, noisy=True),
    }[library](width)


@dataclasses.dataclass(frozen=True)
class Shaped:
    """Give a network the set-up's heads, units and order of classes, and a feature of each row."""

    apply: object
    setup: object

    def __call__(self, params, state, x, key, train):
        s = self.setup
        if s.parameter_unit != 1:
            params = jax.tree.map(lambda a: a / s.parameter_unit, params)
        output, state, features = self.apply(params, state, x, key, train)
        output = output.mean((1, 2)) if s.layout == "image" else output
        features = {**features, "hidden": first_position(output)}
        if s.class_order:
            output = output[..., np.array(s.class_order)]
        if s.target_unit != 1:  # a count's output is the logarithm of its mean
            is_log = s.kind == "counts"
            output = output + np.log(s.target_unit) if is_log else output * s.target_unit
        if s.head:
            output = {s.name("main"): output, s.name("other"): -output}
        return output, state, features


def first_position(output):
    return output.reshape(len(output), -1, output.shape[-1])[:, 0]


def main_head(setup, tree):
    return tree[setup.name("main")] if setup.head else tree


def model_of(s):
    if s.library == "function":
        names = tuple(s.name(name) for name in ("first", "bias", "last"))
        model = _plain(WIDTHS[s.kind], names)
    else:
        model = _network(s.library, WIDTHS[s.kind], len(LAYOUTS[s.layout]))
    dtype = jnp.bfloat16 if s.precision == "bfloat16 parameters" else jnp.float32
    params = jax.tree.map(lambda a: (np.asarray(a) * s.parameter_unit).astype(dtype), model.params)
    model = model.replace(apply=Shaped(model.apply, s), params=jax.device_put(params))
    return model.freeze(_is_hidden_bias) if s.option == "frozen" else model


def _is_hidden_bias(path, array):
    return array.shape == (HIDDEN,)
