"""How the rows are ordered, divided and padded."""

import jax
import numpy as np

import jaxtrain as jt
from tests.invariance import features as f
from tests.invariance.relations import relation, without
from tests.invariance.runs import ROWS, joined, random_rows, taken


def _has_rows(s):
    return s.data != "whole"


def _with_rows(run, change, in_training=True):
    """Compare with other rows. A random draw for each row depends on the row's place."""
    s, other = run.setup, run.but(valid=change(run.valid))
    # A rule measures a term that compares rows on batches that it draws from a stream's rows.
    is_drawn = s.data == "minibatches" or (s.data == "stream" and s.couples_rows and s.measures)
    if in_training and not (s.is_random or is_drawn):
        other = other.but(train=change(run.train))
    # Validation takes batches as large as training's, and a scalar term is defined on a batch.
    is_batched = s.data in ("minibatches", "stream", "sampler") and s.couples_rows
    by_place = ("valid/penalty", "valid/loss") if is_batched or s.penalty in f.RANDOM else ()
    return without(run.numbers(), *by_place), run.numbers(other.fit())


@relation(_has_rows, compiles=False)
def evaluation_batch_size(run, rng):
    s, result, size = run.setup, run.fit(), int(rng.choice([1, 5]))
    data, sources = run.given(run.valid), run.sources()
    values = jt.evaluate(run.trainer, result.state, data, size, sources=sources)
    got = {f"valid/{name}": value for name, value in values.items()}
    expected = {name: result.history[name][-1] for name in got}
    expected["predictions"] = run.predictions(result.model)
    got["predictions"] = run.predictions(lambda x: jt.predict(result.model, x, size))
    is_of_a_batch = s.penalty in f.OF_GROUPS | f.RANDOM | {"across"}
    return without(expected, *["penalty"] * is_of_a_batch), got


@relation(compiles=False)
def order_of_rows(run, rng):
    order = 2 * rng.permutation(ROWS // 2).repeat(2) + np.arange(ROWS) % 2  # within a stream's two
    return _with_rows(run, lambda rows: taken(rows, order), run.setup.data != "sampler")


@relation(
    lambda s: not (s.couples_rows or s.penalty in f.RANDOM or "dropout" in s.library), compiles=True
)
def accumulate(run, rng):
    return run.numbers(), run.but(accumulate=int(rng.choice([2, 3]))).numbers()


@relation(compiles=True)
def devices(run, rng):
    options = {"devices": jax.devices()[: rng.choice([2, 4])], "shard_params": rng.random() < 0.5}
    return run.numbers(), run.numbers(run.fit(**options))


@relation(lambda s: s.layout == "sequence" and s.mask not in (None, "rows"), compiles=True)
def padding(run, rng):
    s = run.setup

    def padded(rows):
        more = random_rows(s, rng)
        more |= {"y": np.full_like(more["y"], s.ignored), "known": np.zeros(more["y"].shape, bool)}
        longer = [name for name in ("x", "y", "known") if name in rows]
        return rows | {name: np.hstack([rows[name], more[name][:, :2]]) for name in longer}

    # These read all positions, and have no mask.
    is_unmasked = s.penalty in ("spectral_decoupling", "distillation")
    expected, got = _with_rows(run, padded, not (is_unmasked or s.preprocessing == "normalize"))
    return without(expected, *("valid/penalty", "valid/loss") * is_unmasked), got


def _may_grow(s):
    """A sum grows with the rows, and a step divides by the entries that its own batch keeps."""
    return s.option != "sum" and not (s.mask and s.data == "stream")


def _weighted(rows):
    return {"weight": np.ones(len(rows["x"]), np.float32)} | rows


@relation(_has_rows, compiles=True)
def rows_of_weight_0(run, rng):
    def padded(rows):
        more = random_rows(run.setup, rng, 4)
        return joined(_weighted(rows), more | {"x": 3 * more["x"], "weight": np.zeros(4, "f")})

    return _with_rows(run, padded, _may_grow(run.setup))


# The covariance of CORAL is unbiased, and so counts the rows.
@relation(lambda s: s.column == "weight" and s.penalty != "coral", compiles=True)
def weight_2_or_a_repeated_row(run, rng):
    def repeated(rows):
        halved = rows | {"weight": np.where(np.arange(ROWS) < 4, 0.5, 1) * rows["weight"]}
        return joined(halved, taken(halved, slice(4)))

    expected, got = _with_rows(run, repeated, _may_grow(run.setup))
    return without(expected, "lift"), got  # by its definition, the last row taken counts whole
