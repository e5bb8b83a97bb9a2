"""Check a data set against a trainer, on the host, before any of it is used."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.batch import KNOWN_KEYS, Batch, row_count, take
from jaxtrain.core.checks import DataError, check_values
from jaxtrain.core.groups import check_groups
from jaxtrain.core.model import Model
from jaxtrain.core.term import Metric, Term
from jaxtrain.core.trees import PyTree, Scalar

if TYPE_CHECKING:
    from jaxtrain.core.trainer import Trainer

_CHUNK_NUMBERS = 2**20  # bounds the temporaries of a pass over data of any size


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def numbers_per_row(batch: PyTree) -> int:
    return max(1, sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(batch)))


def chunks(batch: Batch) -> Iterator[tuple[int, Batch]]:
    """Consecutive slices as NumPy arrays, each with the number of its first row."""
    batch = jax.tree.map(np.asarray, batch)
    size = max(1, _CHUNK_NUMBERS // numbers_per_row(batch))
    for start in range(0, row_count(batch), size):
        yield start, take(batch, slice(start, start + size))


def check_data(batch: Batch, place: str, missing_targets: bool = False) -> None:
    """The checks of a whole data set that need no model."""
    if row_count(batch) == 0:
        raise ValueError(f"In {place}, 'x' has no rows. Pass at least one; is a filter too strict?")
    if is_traced(batch):
        return
    finite = tuple(key for key in KNOWN_KEYS if not (missing_targets and key == "y"))
    for start, chunk in chunks(batch):
        try:
            check_values(chunk, finite)
        except DataError as error:
            raise error.moved(start + error.row, place) from None


def check_some_weight(total: float, place: str) -> None:
    if not total > np.finfo(jax.dtypes.canonicalize_dtype(float)).tiny:
        raise ValueError(
            f"In {place}, 'weight' is zero in all rows, so no row would count. Give some rows a "
            f"positive weight, or leave the key out."
        )


def mean_weight(batch: Batch, place: str) -> Scalar:
    if "weight" not in batch:
        return 1.0
    if is_traced(batch["weight"]):
        return (batch["weight"] * 1.0).mean()
    mean = float(np.asarray(batch["weight"]).mean(dtype=np.float64))
    check_some_weight(mean, place)
    return mean


def check_for_terms(
    trainer: Trainer, model: Model, batch: Batch, place: str, train: bool, source: str | None = None
) -> Batch:
    """Run the checks of the terms and metrics that will see these rows. Give the rows they see."""
    objective = trainer.objective
    users: dict[str, Term | Metric] = {
        name: term for name, term in objective.terms.items() if objective.on.get(name) == source
    }
    if source is None:
        users |= trainer.metrics
    if is_traced(batch):
        return batch
    batch = _preprocessed(model, batch)
    counts = [(user.groups, name) for name, user in users.items() if user.groups]
    if counts and "group" in batch:
        try:
            check_groups(*min(counts), np.asarray(batch["group"]))
        except DataError as error:
            raise error.moved(error.row, place) from None
    checks = {name: user.check for name, user in users.items() if user.check}
    if not checks:
        return batch
    # Two rows, so that a model which squeezes its output keeps its row axis.
    output = trainer.compiled(_predict).eval_shape(model, _shapes(batch["x"], 2))
    if any(leaf.shape[:1] != (2,) for leaf in jax.tree.leaves(output)):
        shapes = jax.tree.map(lambda leaf: leaf.shape, output)
        raise ValueError(
            f"For 2 rows of 'x' the model returned shape {shapes}. It must take a batch and "
            f"return [rows, ...]; wrap a function of one example in jax.vmap."
        )
    for start, chunk in chunks(batch):
        shapes = _shapes(output, row_count(chunk))
        for name, check in checks.items():
            try:
                check(chunk, shapes, train)
            except DataError as error:
                raise error.moved(start + error.row, place) from None
            except KeyError as error:
                raise ValueError(
                    f"{name!r} needs the key {error}, but {place} has only {sorted(batch)}. Add it."
                ) from None
    return batch


def _preprocessed(model: Model, batch: Batch) -> Batch:
    """With the changes, if any, that ``preprocess`` makes to keys other than ``x``."""
    if model.preprocess_fn is None or is_traced(model.statistics):
        return batch

    def changes(rows: Batch) -> Batch:
        rows = jax.tree.map(jnp.asarray, rows) | {"x": model.inputs(rows["x"])}
        found = model.preprocess(rows).items()
        return {key: new for key, new in found if key != "x" and new is not rows.get(key)}

    if not jax.eval_shape(changes, _shapes(batch, 2)):
        return batch
    with jax.ensure_compile_time_eval():
        parts = [jax.device_get(changes(chunk)) for _, chunk in chunks(batch)]
    return batch | jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def _shapes(tree: PyTree, rows: int) -> PyTree:
    narrow = jax.dtypes.canonicalize_dtype
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct((rows, *a.shape[1:]), narrow(a.dtype)), tree)


def _predict(trainer: Trainer, model: Model, x: PyTree) -> PyTree:
    return model(x)
