"""The settings of the layer of trees."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxtrain.core.arguments import check_count, check_number

MAX_COLUMNS = 256

_OURS = {
    **dict.fromkeys(["eta", "learning_rate"], "Pass Trees(learning_rate=)."),
    **dict.fromkeys(["num_target", "num_class"], "Pass Trees(columns=)."),
    **dict.fromkeys(["seed", "random_state", "seed_per_iteration"], "The run's key seeds it."),
    **dict.fromkeys(["objective", "eval_metric"], "The trainer has the loss and the metrics."),
    **dict.fromkeys(["n_estimators", "num_boost_round"], "Set epochs, every= and rounds=."),
    **dict.fromkeys(["booster", "process_type"], "Margins are sums of trees that never change."),
    "base_score": "Margins start at 0: use the network's bias, or an offset.",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Trees:
    """How trees are grown. A round adds one tree to each column of the network's input.

    Attributes:
        columns: The width of that input, ``[rows, columns]``.
        learning_rate: The factor on each new tree.
        params: XGBoost's settings for a tree, such as ``max_depth`` and ``min_child_weight``.
        every: Grow on the rows of every so many batches, and on the rest at an epoch's end. None
            is once an epoch, on all rows.
        rounds: How many rounds to grow each time.
        warmup_epochs, warmup_rate: In so many first epochs the network's parameters stay as they
            are, and one round is grown each time, at this learning rate if given.
        rescale: Divide a column's gradients and curvatures by its mean curvature. ``lambda`` and
            ``min_child_weight`` then count average rows, whatever the scale of network and loss.
        curvature: Whether to take Newton steps. If False, a row's curvature is its weight, which
            suits losses that are straight in places.

    >>> trees = jt.boosting.Trees(columns=2, params={"max_depth": 3}, every=50)
    """

    columns: int = 1
    learning_rate: float = 0.1
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    _: dataclasses.KW_ONLY
    every: int | None = None
    rounds: int = 1
    warmup_epochs: int = 0
    warmup_rate: float | None = None
    rescale: bool = True
    curvature: bool = True

    def __post_init__(self) -> None:
        check_count("columns", self.columns, most=MAX_COLUMNS)
        check_number("learning_rate", self.learning_rate, least=0)
        check_count("rounds", self.rounds)
        check_count("warmup_epochs", self.warmup_epochs, least=0)
        if self.every is not None:
            check_count("every", self.every)
        if self.warmup_rate is not None:
            check_number("warmup_rate", self.warmup_rate, least=0)
        vars(self)["params"] = dict(self.params)
        check_number("subsample", self.params.get("subsample", 1), least=0, most=1)
        for name in sorted(self.params.keys() & _OURS.keys()):
            raise ValueError(f"params may not set {name!r}. {_OURS[name]}")
