"""Linen's random streams and collections."""

import jax
import numpy as np
import pytest
from flax import linen

import jaxtrain as jt
from jaxtrain.core.keys import derive
from tests import support as s

X = np.zeros((2, 1), np.float32)


class Step(linen.Module):
    @linen.compact
    def __call__(self, carry, x):
        return carry, jax.random.key_data(self.make_rng("noise"))


def wrapped(net):
    return jt.from_linen(net, {"params": {}})


def drawn(model, train=True):
    return jax.jit(lambda: model.forward(X, s.KEY, train=train)[0])()


@pytest.mark.parametrize(
    ("split", "train", "distinct"),
    [
        ({"params": False, "noise": True}, True, 3),
        ({"params": False, "noise": True}, False, 3),
        ({"noise": True}, True, 3),
        ({"params": True, "noise": False}, True, 1),
    ],
)
def test_scan_splits_a_stream_by_its_name(split, train, distinct):
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.scan(Step, split_rngs=split, length=3)()(x, None)[1]

    assert len(np.unique(drawn(wrapped(Net()), train), axis=0)) == distinct


def test_every_stream_draws_what_linen_serves_from_a_key_of_its_own():
    names = ["noise", "params", "dropout", "noise"]

    def draws(module):
        return [jax.random.key_data(module.make_rng(name)) for name in names]

    class Draws(linen.Module):
        def __call__(self):
            return draws(self)

    class Net(linen.Module):
        @linen.jit
        def compiled(self):
            return draws(self)

        @linen.compact
        def __call__(self, x):
            inner = [lift(Draws)()() for lift in (linen.remat, linen.jit)]
            return [inner, self.compiled(), draws(self)]

    found = wrapped(Net()).forward(X, s.KEY, train=True)[0]
    s.assert_same(found, Net().apply({}, X, rngs={name: derive(s.KEY, name) for name in names}))


def test_a_stream_that_a_module_asks_after_exists_in_training_only():
    class Net(linen.Module):
        def __call__(self, x):
            return x + float(self.has_rng("noise"))

    model = wrapped(Net())
    assert [model.forward(X, s.KEY, train=train)[0].max() for train in (True, False)] == [1, 0]


def test_perturbations_do_not_fix_the_batch_size():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            return self.perturb("x", x + 1)

    model = jt.from_linen(Net(), {"params": {}, **Net().init(s.KEY, np.zeros((5, 1)))})
    s.assert_close(model(X), X + 1)


def test_float8_scales_are_refused_in_training():
    net = linen.Dense(1, dot_general_cls=linen.Fp8DirectDotGeneralOp)
    with jax.numpy_dtype_promotion("standard"):
        shapes = jax.eval_shape(net.init, s.KEY, X)
    model = jt.from_linen(net, jax.tree.map(lambda a: np.ones(a.shape, a.dtype), shapes))
    with pytest.raises(ValueError, match="float8 layers"):
        model.forward(X, s.KEY, train=True)
