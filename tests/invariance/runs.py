"""A set-up with its rows, and the numbers that training on them gives."""

import dataclasses
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np

import jaxtrain as jt
from tests.invariance import features as f
from tests.invariance.models import CHANNELS, main_head
from tests.invariance.setups import Setup
from tests.invariance.trainers import prepared, trainer_of

ROWS, EPOCHS = 14, 4

_BY_OUTPUT = jt.reweighting.by_function(lambda ctx, old: 2 + jnp.sin(ctx.features["hidden"][:, 0]))


def random_rows(s, rng, count=ROWS):
    """Rows in which ``y`` is one array."""
    shape = (count, *f.LAYOUTS[s.layout], CHANNELS)
    x = rng.integers(4, size=shape) if s.has_pixels else rng.normal(size=shape)
    shape = (count, *s.positions, *([2] if s.kind in ("labels", "amounts") else []))
    if s.kind in ("classes", "events", "labels"):
        y = rng.integers(3 if s.kind == "classes" else 2, size=shape)
    elif s.kind == "counts":
        y = rng.poisson(1.5, shape) + (s.loss == "gamma") / 2
    else:
        y = rng.normal(2, 1, shape)
    rows = {"x": np.float32(x), "y": np.int32(y) if s.kind == "classes" else np.float32(y)}
    known = rng.random(count if s.mask == "rows" else shape) < 0.75
    if s.mask == "ignore":
        rows["y"][~known] = s.ignored
    elif s.mask:
        rows["known"] = (
            known * np.float32(rng.uniform(1, 5, shape)) if s.mask == "weights" else known
        )
    if s.column:
        rows[s.column] = np.float32(rng.uniform(0.2, 2, count))
    if s.penalty in f.OF_GROUPS:
        rows["group"] = rng.permutation(count).astype(np.int32) % f.GROUPS
    return rows


def taken(rows, index):
    return jax.tree.map(lambda array: array[index], rows)


def joined(*parts):
    return {name: np.concatenate([rows[name] for rows in parts]) for name in parts[0]}


@functools.lru_cache(maxsize=8)  # a new sampler would be compiled again
def _sampler(pickled_rows):
    return jt.Sampler(lambda key: jax.tree.map(jnp.asarray, pickle.loads(pickled_rows)), steps=2)


@dataclasses.dataclass(frozen=True)
class Run:
    setup: Setup
    train: dict
    valid: dict
    source: dict
    form: object = None  # a function that gives each array another form, on its way to jaxtrain

    @classmethod
    def draw(cls, setup, rng):
        train, valid, source = (random_rows(setup, rng) for _ in range(3))
        if setup.data == "sampler":  # whose rows are a part of the program
            train = random_rows(setup, np.random.default_rng(0))
        return cls(setup, train, valid, {"x": source["x"]})

    @property
    def trainer(self):
        return trainer_of(self.setup)

    @property
    def inputs(self):
        """The validation inputs, as the trained model takes them."""
        return (prepared(None, self.valid) if self.setup.piece == "prepare" else self.valid)["x"]

    def but(self, **changes):
        """Change this run's fields, or those of its set-up."""
        own = {name: changes.pop(name) for name in changes.keys() & vars(self).keys()}
        return dataclasses.replace(self, setup=self.setup.but(**changes), **own)

    def changed(self, name, change):
        """Change one array wherever the data has it."""
        sets = {"train": self.train, "valid": self.valid, "source": self.source}
        return self.but(
            **{key: rows | {name: change(rows[name])} for key, rows in sets.items() if name in rows}
        )

    def given(self, rows, form=True):
        """The rows as jaxtrain gets them."""
        s = self.setup
        if form and self.form:
            rows = {name: self.form(array) for name, array in rows.items()}
        rows = {s.name(k) if k == "known" else k: array for k, array in rows.items()}
        if s.head and "y" in rows:
            rows["y"] = {s.name("main"): rows["y"]}
        return jt.whole(rows) if s.data == "whole" and "y" in rows else rows

    def sources(self):
        s = self.setup
        if s.penalty not in ("on a source", "across"):
            return None
        prepare = prepared if s.piece == "prepare" else None
        return {s.name("extra"): jt.Source(self.given(self.source), prepare=prepare)}

    def fit(self, trainer=None, **options):
        s, train = self.setup, self.given(self.train)
        if s.data == "stream":  # alternate rows, so that what is added to the end reaches both
            train = [self.given(taken(self.train, slice(i, None, 2))) for i in (0, 1)]
        if s.data == "sampler":
            train = _sampler(pickle.dumps(self.given(self.train, form=False)))
        defaults = {
            "key": jax.random.key(0),
            "epochs": EPOCHS,
            "valid": self.valid and self.given(self.valid),
            "sources": self.sources(),
            "batch_size": ROWS // 2 + 2 if s.data == "minibatches" else None,
            "keep_on_device": False if s.data == "on the host" else None,
            "stop": jt.EarlyStopping("valid/task", "min") if s.option == "stop" else None,
            "reweight": _BY_OUTPUT if s.option == "reweight" else None,
            "balanced": s.option == "balanced",
            "progress": False,
        }
        return jt.fit(trainer or self.trainer, train, **defaults | options)

    def numbers(self, result=None):
        """The history's terms, metrics and weights, and the trained model's predictions."""
        result = result or self.fit()
        columns = {name: column for name, column in result.history.items() if "/" in name}
        return columns | {"predictions": self.predictions(result.model)}

    def predictions(self, model):
        return np.asarray(main_head(self.setup, model(self.inputs)), np.float32)
