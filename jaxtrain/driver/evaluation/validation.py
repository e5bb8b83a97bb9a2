"""Carry out a run's ``Validation``."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxtrain.core.model import Model
from jaxtrain.core.pytrees import PyTree
from jaxtrain.core.state import TrainState
from jaxtrain.driver.evaluation.evaluator import Evaluator
from jaxtrain.driver.evaluation.predict import outputs
from jaxtrain.driver.result import Table
from jaxtrain.driver.stepping.epochs import Evaluation
from jaxtrain.driver.stepping.logs import add_rows, prefixed
from jaxtrain.setup.datasets import Datasets
from jaxtrain.setup.programs import Programs
from jaxtrain.setup.start import Start
from jaxtrain.setup.validation import Validation


class Validator:
    """Making one traces the evaluation, so that a fault in it shows before any training."""

    def __init__(
        self,
        plan: Validation,
        data: Datasets,
        programs: Programs,
        start: Start,
        last_epoch: int | None,
    ) -> None:
        """``last_epoch`` is validated even if the plan would leave it out."""
        self._last_epoch = last_epoch
        self.plan, model = plan, programs.stages.model_at(start.state)
        if plan.keep_predictions and programs.trainer.prepare:
            raise ValueError(
                "keep_predictions runs the model on the validation data as it is, but with "
                "prepare= the model takes prepared inputs. Call jt.predict on those instead."
            )
        checks = programs.checks(model, train=False).with_training_shapes(data.example)
        self._evaluators = {
            name: Evaluator(programs, checks, feed, start.sources)
            for name, feed in data.valid.items()
        }
        for evaluator in self._evaluators.values():
            evaluator.prepare(model, start.state)

    def is_due_at_step(self, step: int) -> bool:
        every = self.plan.every_steps
        return bool(self._evaluators) and every is not None and step % every == 0

    def is_due_at_epoch(self, epoch: int) -> bool:
        every = self.plan.every_epochs
        is_due = epoch == self._last_epoch or (every is not None and epoch % every == 0)
        return bool(self._evaluators) and is_due

    def measure(
        self, model: Model, state: TrainState, pause: Callable[[], Any] | None = None
    ) -> dict[str, float]:
        values: dict[str, float] = {}
        for name, evaluator in self._evaluators.items():
            values |= prefixed(name, evaluator.measure(model, state, pause))
        return values

    def is_quick(self, pace: int) -> bool:
        """Whether each set takes one dispatch. ``pace`` stands in for a set that is not timed."""
        return all((e.feed.steps or 0) <= (e.pace or pace) for e in self._evaluators.values())

    def on_device(self) -> list[Evaluation] | None:
        """Return all the passes of a validation, if none needs anything of the host."""
        each = [evaluator.on_device() for evaluator in self._evaluators.values()]
        return None if None in each else [one for own in each for one in own or ()]

    def table(self, logs: Sequence[np.ndarray]) -> Table:
        """Return the columns for several epochs, from the logs of the passes of ``on_device``."""
        totals, table = (add_rows(None, each.swapaxes(0, 1)) for each in logs), Table()
        for name, evaluator in self._evaluators.items():
            own = list(itertools.islice(totals, 1 + bool(evaluator.sources)))
            table |= prefixed(name, evaluator.table(own))
        return table

    def predictions(
        self, model: Model, pause: Callable[[], Any] | None = None
    ) -> dict[str, PyTree]:
        kept = self._evaluators if self.plan.keep_predictions else {}
        return {name: outputs(model, evaluator.feed, pause) for name, evaluator in kept.items()}
