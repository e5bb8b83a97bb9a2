import threading
import tracemalloc

import grain
import numpy as np
import pytest

import jaxtrain as jt
from tests import support as s

DATA, TRAINER = s.classes(), s.classifier(s.noisy())
BATCHES = list(jt.batches(DATA, 8))


class Loader:
    def __init__(self, make):
        self.make, self.epoch = make, None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(self.make(self.epoch))


def in_one_buffer(epoch):
    x, y = np.empty((8, 4), np.float32), np.empty(8, np.int64)
    for batch in BATCHES:
        rows = len(batch["y"])
        x[:rows], y[:rows] = batch["x"], batch["y"]
        yield [x[:rows], y[:rows]]


@pytest.mark.parametrize(
    "stream",
    [
        BATCHES,
        Loader(in_one_buffer),
        [(DATA["x"][:0], DATA["y"][:0]), *BATCHES, (DATA["x"][:0], DATA["y"][:0])],
        grain.MapDataset.range(50).map(lambda i: {k: v[i] for k, v in DATA.items()}).batch(8),
    ],
)
def test_a_stream_trains_and_validates_as_arrays_do(stream):
    found = s.fit(TRAINER, stream, valid=stream)
    expected = s.fit(TRAINER, DATA, valid=DATA, batch_size=8, shuffle=False)
    s.assert_close(
        (found.state, s.untimed(found.history)), (expected.state, s.untimed(expected.history))
    )


def test_a_generator_loses_no_batch_and_cannot_serve_two_epochs():
    s.assert_same_run(s.fit(TRAINER, iter(BATCHES), epochs=1), s.fit(TRAINER, BATCHES, epochs=1))
    with pytest.raises(ValueError, match=r"epoch 2.*empty.*generator"):
        s.fit(TRAINER, iter(BATCHES))


def test_an_endless_stream_stops_at_max_steps_and_leaves_no_thread():
    endless = iter(lambda: BATCHES[0], None)
    assert s.fit(TRAINER, endless, epochs=1, max_steps=700).state.step == 700
    assert not [thread for thread in threading.enumerate() if "prefetch" in thread.name]


def test_a_loaders_exception_reaches_the_caller_and_its_work_is_saved(tmp_path):
    def failing(epoch):
        yield from BATCHES[:3]
        raise ConnectionError("the disk went away")

    with pytest.raises(ConnectionError, match="went away"):
        s.fit(TRAINER, Loader(failing), run_dir=tmp_path)
    assert jt.load(tmp_path).step == 3
    s.assert_same_run(s.fit(TRAINER, BATCHES, run_dir=tmp_path), s.fit(TRAINER, BATCHES))


@pytest.mark.parametrize("place", [1, 300])
@pytest.mark.parametrize(("key", "value"), [("x", np.nan), ("y", -1)])
def test_a_bad_row_is_located(place, key, value):
    bad = {name: rows.copy() for name, rows in BATCHES[0].items()}
    bad[key][5] = value
    with pytest.raises(jt.DataError, match=f"batch {place} of the training data, '{key}' at row 5"):
        s.fit(TRAINER, [BATCHES[0]] * place + [bad, BATCHES[0]])


def test_a_list_of_arrays_is_not_taken_for_a_stream_in_silence():
    with pytest.raises(TypeError, match="whole arrays, put them in a tuple"):
        s.fit(TRAINER, [DATA["x"], DATA["y"]])
    with pytest.raises(ValueError, match="makes its own batches"):
        s.fit(TRAINER, BATCHES, batch_size=8)


def test_weights_of_a_stream_are_scaled_by_their_mean_unless_told():
    heavy = [batch | {"weight": np.full(len(batch["y"]), 4.0)} for batch in BATCHES]
    assert s.fit(TRAINER, heavy).state.mean_weight == 4
    assert s.fit(TRAINER, heavy, mean_weight=1).state.mean_weight == 1
    s.assert_close(
        s.fit(TRAINER, heavy, mean_weight=4).state.params, s.fit(TRAINER, BATCHES).state.params
    )


def test_a_stream_seeded_by_its_epoch_resumes_exactly(tmp_path):
    loader = Loader(lambda epoch: jt.batches(DATA, 8, key=s.KEY, step=epoch))
    s.fit(TRAINER, loader, epochs=3, max_steps=10, run_dir=tmp_path)
    s.assert_same_run(
        s.fit(TRAINER, loader, epochs=3, run_dir=tmp_path), s.fit(TRAINER, loader, epochs=3)
    )


def test_a_stream_that_changed_its_order_warns_on_resuming(tmp_path):
    s.fit(TRAINER, BATCHES, max_steps=3, run_dir=tmp_path)
    with pytest.warns(jt.TrainingWarning, match="not what it was"):
        s.fit(TRAINER, Loader(lambda epoch: iter(BATCHES[1:])), run_dir=tmp_path)


def test_grain_resumes_exactly_without_reading_from_the_start(tmp_path):
    read = []

    def row(number, rng):
        read.append(number)
        return {"x": DATA["x"][number % 50] + rng.normal(size=4), "y": DATA["y"][number % 50]}

    rows = grain.MapDataset.range(2400).shuffle(seed=1).random_map(row, seed=2)
    loader = rows.batch(4).to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    whole = s.fit(TRAINER, loader, epochs=1)
    s.fit(TRAINER, loader, epochs=1, max_steps=550, run_dir=tmp_path)
    read.clear()
    s.assert_same_run(s.fit(TRAINER, loader, epochs=1, run_dir=tmp_path), whole)
    assert len(read) < 1400


def test_a_memory_map_trains_like_an_array_without_being_loaded(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (40_000, 1024))
    x[:, 0], y = np.linspace(-1, 1, len(x)), np.arange(len(x)) % 3
    trainer = s.classifier(s.linear(inputs=1024), preprocess=jt.preprocess.normalize())
    expected = s.fit(trainer, (np.array(x), y), batch_size=500, epochs=1)
    tracemalloc.start()
    found = s.fit(trainer, (x, y), batch_size=500, epochs=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    s.assert_close(found.state, expected.state)
    assert peak < x.nbytes / 2
