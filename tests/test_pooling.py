import jax
import numpy as np
import pytest
from flax import nnx

import jaxtrain as jt
from tests import support as s


@pytest.mark.parametrize(
    ("shape", "size"), [((2, 6, 4, 3), 2), ((2, 2, 7, 8, 1), (3, 2)), ((3, 9, 2), (4,))]
)
def test_values_and_gradients_are_flaxs_even_with_ties(shape, size):
    x, window = np.random.default_rng(0).integers(-3, 1, shape) * 1.0, (2, 2) if size == 2 else size

    def both(pool):
        output, pull_back = jax.vjp(pool, x)
        return output, pull_back(1.0 + np.arange(output.size, dtype="f").reshape(output.shape))

    ours, theirs = lambda x: jt.max_pool(x, size), lambda x: nnx.max_pool(x, window, window)
    s.assert_same(*(jax.jit(both, static_argnums=0)(pool) for pool in (ours, theirs)))


def test_a_nan_is_not_hidden():
    assert np.isnan(jt.max_pool(np.array([[[1.0], [np.nan], [2.0]]]), (3,)))


def test_an_image_without_its_row_axis_is_refused():
    with pytest.raises(ValueError, match="move the channels last"):
        jt.max_pool(np.zeros((8, 28, 28)))


def test_channels_first_pools_the_last_axes():
    x = np.random.default_rng(0).normal(size=(3, 4, 6))
    s.assert_close(jt.max_pool(x, channels_first=True), x.reshape(3, 2, 2, 3, 2).max((2, 4)))
