import contextlib
import threading
import tracemalloc
import types

import grain
import numpy as np
import optax
import pytest

import jaxtrain as jt
from jaxtrain.data import feeds
from jaxtrain.data.feed import Batches, Feed
from jaxtrain.data.stream_head import StreamHead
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


def ordered(order):
    return [{key: rows[part] for key, rows in DATA.items()} for part in order.reshape(-1, 2)]


def order_of(epoch):
    return np.random.default_rng(epoch).permutation(50)


def by_epoch():
    return Loader(lambda epoch: ordered(order_of(epoch)))


class LikePyTorch:
    def __init__(self, path):
        holder, self.part = self, by_epoch()
        for name in path[:-1]:
            holder = vars(holder).setdefault(name, types.SimpleNamespace())
        setattr(holder, path[-1], self.part)

    def __iter__(self):
        return iter(self.part)


def like_keras(hook):
    import keras

    class Rows(keras.utils.PyDataset):
        num_batches, epoch = 25, 0 if hook == "on_epoch_end" else -1

        def __getitem__(self, number):
            return ordered(order_of(self.epoch))[number]

    setattr(Rows, hook, lambda self: setattr(self, "epoch", self.epoch + 1))
    return Rows()


class LikeTorchdata:
    """Each order follows from the last, and a loaded state serves one pass."""

    def __init__(self):
        self.epoch, self.loaded, self.read = -1, None, 0

    def __iter__(self):
        self.epoch, self.number = self.loaded or (self.epoch + 1, 0)
        self.loaded = None
        return self._batches()

    def _batches(self):
        for batch in ordered(order_of(self.epoch))[self.number :]:
            self.number, self.read = self.number + 1, self.read + 1
            yield batch

    def state_dict(self):
        return {"generator": np.array([self.epoch], np.uint8), 0: (self.number, None)}

    def load_state_dict(self, state):
        self.loaded = int(state["generator"][0]), state[0][0]


class LikeHuggingFace:
    """A state loses the shuffle buffer, is stale until a batch is read, and stays loaded."""

    __module__ = "datasets.iterable_dataset"

    def __init__(self):
        self.epoch, self.state, self.loaded = 0, {"epoch": 0, "taken": 0}, None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        start = self.loaded["taken"] if self.loaded and self.loaded["epoch"] == self.epoch else 0
        for number, batch in list(enumerate(ordered(order_of(self.epoch))))[start:]:
            self.state = {"epoch": self.epoch, "taken": number + 3}
            yield batch

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.loaded = state


@pytest.mark.parametrize(
    "make",
    [
        lambda: LikePyTorch(["sampler"]),
        lambda: LikePyTorch(["batch_sampler", "sampler"]),
        lambda: LikePyTorch(["dataset"]),
        lambda: like_keras("on_epoch_end"),
        lambda: like_keras("on_epoch_begin"),
        LikeTorchdata,
        LikeHuggingFace,
    ],
)
def test_each_librarys_loader_moves_on_and_resumes_exactly(make, tmp_path, monkeypatch):
    """It stops within the first epoch, between epochs and within a later one."""
    monkeypatch.setattr("jaxtrain.data.packing.SAMPLE_ROWS", 34)  # a second block from batch 17
    expected = s.fit(TRAINER, by_epoch(), epochs=4)
    s.assert_same_run(s.fit(TRAINER, make(), epochs=4), expected)
    for steps, loader in zip([20, 50, 70], [make(), make(), make()], strict=True):
        s.fit(TRAINER, loader, epochs=4, max_steps=steps, run_dir=tmp_path)
    s.assert_same_run(s.fit(TRAINER, loader, epochs=4, run_dir=tmp_path), expected)


def test_a_loader_with_a_state_dict_does_not_read_its_epoch_again(tmp_path):
    class Long(LikeTorchdata):
        def _batches(self):
            while self.number < 1500:
                self.number, self.read = self.number + 1, self.read + 1
                yield {key: np.roll(rows, self.number, 0)[:8] for key, rows in DATA.items()}

    s.fit(TRAINER, Long(), epochs=1, max_steps=1450, run_dir=tmp_path)
    resumed = s.fit(TRAINER, loader := Long(), epochs=1, run_dir=tmp_path)
    s.assert_same_run(resumed, s.fit(TRAINER, Long(), epochs=1))
    assert loader.read < 400


def test_keras_hooks_are_called_once_an_epoch_although_the_rows_are_read_beforehand():
    loader, scaled = like_keras("on_epoch_end"), jt.preprocess.normalize()
    s.fit(s.classifier(preprocess=scaled), loader, valid=loader, epochs=3)
    assert loader.epoch == 3


def test_a_loader_whose_state_cannot_be_stored_is_read_again(tmp_path):
    loader = by_epoch()
    loader.state_dict, loader.load_state_dict = lambda: {"file": object()}, None
    s.fit(TRAINER, loader, max_steps=30, run_dir=tmp_path)
    s.assert_same_run(s.fit(TRAINER, loader, run_dir=tmp_path), s.fit(TRAINER, by_epoch()))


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


def test_a_new_kind_of_feed_refuses_the_options_that_it_would_ignore(monkeypatch):
    class Single(Feed):
        accepts = staticmethod(lambda data: data is Single)
        preview = blocks = None

    monkeypatch.setattr(feeds, "KINDS", [Single, *feeds.KINDS])
    with pytest.raises(ValueError, match="makes its own batches"):
        s.fit(TRAINER, Single, batch_size=8)


def test_a_run_that_resumes_at_a_short_batch_validates_in_batches_of_the_same_size(tmp_path):
    data = s.amounts(18)
    batches = [{key: a[n : n + 8] for key, a in data.items()} for n in (0, 8, 16)]
    trainer = s.regressor(metrics={"most": lambda ctx: ctx.batch["y"].max()})
    s.fit(trainer, batches, valid=data, run_dir=tmp_path, max_steps=2)
    found = s.fit(trainer, batches, valid=data, run_dir=tmp_path).history["valid/most"]
    s.assert_close(found, [sum(len(b["y"]) * b["y"].max() for b in batches) / 18] * 2)


def test_a_feed_of_ones_own_is_checked_and_must_end_its_epochs(monkeypatch):
    class Weights(Feed):
        accepts = staticmethod(lambda data: isinstance(data, range))

        def batch(self, weight):
            return {"x": np.zeros(1), "y": np.zeros(1), "weight": np.float32([weight])}

        def preview(self):
            return contextlib.nullcontext(Batches(self.batch(self.data[0]), 1))

        def blocks(self, at=None, check=None):
            yield from (self.block_of(self.batch(n), check, last=n == 3) for n in self.data)

    monkeypatch.setattr("jaxtrain.data.feeds.KINDS", [Weights])
    trainer = s.towards_ten(optax.sgd(0.1))
    assert s.fit(trainer, range(1, 4)).history["step"] == [3, 6]
    for negative in (range(-1, 4), range(1, -2, -2)):
        with pytest.raises(jt.DataError, match="'weight' at row 0 holds -1"):
            s.fit(trainer, negative)
    with pytest.raises(ValueError, match="ended after 2 batches without a last block"):
        s.fit(trainer, range(1, 3))


def test_a_streams_head_keeps_the_keys_under_which_checkpoints_store_it():
    head = StreamHead.of(iter([{"x": np.zeros(2), "y": np.ones(2)}]))
    assert list(head.as_json()) == ["first_batches", "first_rows"]
