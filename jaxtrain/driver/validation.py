"""When, and on what, a run is validated."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxtrain.core.arguments import check_count, check_name
from jaxtrain.core.batch import KNOWN_KEYS, Batch
from jaxtrain.core.model import Model
from jaxtrain.core.state import TrainState
from jaxtrain.core.trainer import Trainer
from jaxtrain.core.trees import PyTree
from jaxtrain.data.feeds import Feed
from jaxtrain.data.stream import is_stream
from jaxtrain.driver.evaluator import Evaluator
from jaxtrain.driver.logs import prefixed


@dataclasses.dataclass(frozen=True, eq=False)
class Validation:
    """Validation data with a schedule, for ``fit(valid=)``. Plain data is validated every epoch.

    Attributes:
        data: A data set, whose columns are ``valid/...``, or a dict of named data sets.
        every_epochs: Validate after every so many epochs, or never if None. Other epochs have
            NaN in the history.
        every_steps: Also validate after every so many steps. Early stopping judges these too.
        before: Also validate the untrained model. Early stopping ignores this.
        keep_predictions: Put each set's raw outputs in ``result.predictions``, and in the
            ``on_epoch_end`` event of each validated epoch.
        batch_size: By default that of training.

    >>> valid = jt.Validation({"valid": data, "shifted": data}, every_epochs=2, before=True)
    >>> result = jt.fit(trainer, data, valid=valid, key=key, epochs=4, progress=False)
    >>> result.validations["epoch"]
    [0, 2, 4]
    """

    data: Any
    _: dataclasses.KW_ONLY
    every_epochs: int | None = 1
    every_steps: int | None = None
    before: bool = False
    keep_predictions: bool = False
    batch_size: int | None = None

    def __post_init__(self) -> None:
        for name in ("every_epochs", "every_steps", "batch_size"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        for name in self.sets:
            check_name("validation set", name, ["train", "mu"])

    @property
    def sets(self) -> dict[str, Any]:
        """The data sets by name."""
        if self.data is None:
            return {}
        named = (
            isinstance(self.data, Mapping)
            and not self.data.keys() & set(KNOWN_KEYS)
            and all(isinstance(v, Mapping | tuple) or is_stream(v) for v in self.data.values())
        )
        return dict(self.data) if named else {"valid": self.data}


class Validator:
    """Carries out a ``Validation``. Making one checks its data, before any training."""

    def __init__(
        self,
        plan: Validation,
        feeds: dict[str, Feed],
        trainer: Trainer,
        state: TrainState,
        sources: dict[str, Batch],
    ) -> None:
        self.plan, self.feeds, model = plan, feeds, trainer.model_at(state)
        self._evaluators = {
            name: Evaluator(trainer, model, feed, sources) for name, feed in feeds.items()
        }
        for evaluator in self._evaluators.values():
            evaluator.prepare(model, state)
        self.keys = {name: set(each.example) for name, each in self._evaluators.items()}

    def is_due_at_step(self, step: int) -> bool:
        every = self.plan.every_steps
        return bool(self._evaluators) and every is not None and step % every == 0

    def is_due_at_epoch(self, epoch: int) -> bool:
        return self.plan.every_epochs is not None and epoch % self.plan.every_epochs == 0

    def measure(self, model: Model, state: TrainState) -> dict[str, float]:
        values: dict[str, float] = {}
        for name, evaluator in self._evaluators.items():
            values |= prefixed(name, evaluator.measure(model, state))
        return values

    def predictions(self, model: Model) -> dict[str, PyTree]:
        kept = self._evaluators if self.plan.keep_predictions else {}
        return {name: evaluator.outputs(model) for name, evaluator in kept.items()}


def place_of(name: str) -> str:
    return "the validation data" if name == "valid" else f"the validation set {name!r}"
