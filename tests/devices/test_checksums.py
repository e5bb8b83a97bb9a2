import shutil
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxtrain as jt
from jaxtrain.devices.checksums import array_checksums
from tests import support as s
from tests.released import runs

FOUR = jax.devices("cpu")[:4]


@pytest.mark.parametrize(
    "spec", [P(), P("a"), P(None, "b"), P("b", None, "a"), P(None, None, ("b", "a")), P("a", "b")]
)
def test_a_checksum_is_zlibs_of_the_whole_array_in_every_layout(spec):
    sharding = jax.NamedSharding(jax.make_mesh((2, 2), ("a", "b"), devices=FOUR), spec)
    values = np.random.default_rng(0).normal(size=(6, 10, 1028))
    arrays = [values.astype(np.float32), values.astype(jnp.bfloat16), values > 0, values[:0] > 0]
    wanted = [zlib.crc32(array.tobytes()) for array in arrays]
    assert array_checksums(jax.device_put(arrays, sharding)) == wanted


@pytest.mark.parametrize("is_released", [False, True])
def test_a_base_that_was_stored_in_shards_is_not_taken_for_its_transpose(is_released, tmp_path):
    run_dir, base = tmp_path / "run", runs.square_base()
    if is_released:
        shutil.copytree(Path(runs.__file__).with_name("format2-sharded"), run_dir)
    else:
        runs.sharded(run_dir=run_dir)
    s.assert_same(jt.load(run_dir, runs.on_base(base.T).model).model.frozen, base)
    with pytest.raises(jt.RunDirectoryError, match="frozen parameters' checksum"):
        runs.sharded(base.T, run_dir=run_dir, epochs=2)
    resumed = runs.sharded(run_dir=run_dir, epochs=2).model
    s.assert_close(resumed.params, 1 - 0.5**2)
    s.assert_same(jt.load(run_dir, runs.on_base(base.T).model).model, resumed)
