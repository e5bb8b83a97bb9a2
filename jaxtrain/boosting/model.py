"""A network together with the trees that feed it."""

import dataclasses
import functools
from typing import Any, Self

from jaxtrain.boosting import forest
from jaxtrain.core.model import Model
from jaxtrain.driver.evaluation.predict import Pipeline


@dataclasses.dataclass(frozen=True, eq=False)
class BoostedModel(Pipeline):
    """Boosted trees together with the network on top of them.

    Call it on raw rows, or give it to ``jt.predict``, ``jt.evaluate``, ``jt.expected`` or
    ``jt.row_losses``.

    Attributes:
        network: The ``jt.Model`` whose input is the trees' raw scores, which are called margins.
        encode: A function ``encode(x)`` that returns the margins of raw rows, with the shape
            ``[rows, columns]``.
        trees: The ``xgboost.Booster``. In an array, it expects each category as an index into that
            column's training labels, which are in the booster's attribute ``jaxtrain_schema``.

    >>> identity = jt.from_function(lambda params, margins: margins, {})
    >>> boosted = jt.boosting.fit(
    ...     trainer.replace(model=identity, objective=jt.Objective(jt.losses.cross_entropy())),
    ...     data, trees=jt.boosting.Trees(columns=3), key=key, epochs=2, progress=False,
    ... ).model
    >>> boosted(data["x"]).shape, boosted.trees.num_boosted_rounds()
    ((64, 3), 2)
    """

    trees: Any = dataclasses.field(repr=False)

    @classmethod
    def of(cls, network: Model, trees: Any) -> Self:
        return cls(network, functools.partial(forest.margins_of, trees), trees)
