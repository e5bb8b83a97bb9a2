"""What a run gives back."""

import dataclasses
import enum
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Generic, TypeAlias, TypeVar

from jaxtrain.core.pytrees import PyTree
from jaxtrain.core.state import TrainState
from jaxtrain.driver.limits import TargetReport
from jaxtrain.report import page, tables

Table: TypeAlias = dict[str, list[float]]
M = TypeVar("M")


class StopReason(enum.StrEnum):
    """The reason why a run ended. Each member equals its own name as a lower-case string.

    Attributes:
        EPOCHS: The run completed all of its epochs.
        EARLY_STOPPING: The rule given as ``stop`` ended the run.
        MAX_STEPS: The run reached ``max_steps``.
        MAX_SECONDS: The call reached ``max_seconds``.
        CALLBACK: A callback returned a ``jt.Stop``.
        INTERRUPTED: The process received Ctrl-C or SIGTERM. This appears in the run directory,
            and in a result only if your own handler of the signal lets the program go on.
        ERROR: An exception ended the run. This appears in the run directory, and in the ``result``
            of a ``jt.NonFiniteError`` or a ``jt.SaveError``.

    >>> jt.StopReason.EARLY_STOPPING == "early_stopping"
    True
    """

    EPOCHS = enum.auto()
    EARLY_STOPPING = enum.auto()
    MAX_STEPS = enum.auto()
    MAX_SECONDS = enum.auto()
    CALLBACK = enum.auto()
    INTERRUPTED = enum.auto()
    ERROR = enum.auto()  # in the result that an exception carries, and in the run directory


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Result(Generic[M]):
    """The trained model and the record of its training, as ``jt.fit`` returns them.

    Attributes:
        model: The trained ``jt.Model``. With ``fit(stop=)`` it is the best model, however the run
            ended, and otherwise it is the last.
        state: The last ``jt.TrainState``, from which ``fit(state=)`` can continue.
        history: A dict of equally long lists with one entry for each epoch, which
            ``pandas.DataFrame`` accepts. Its ``learning_rate`` is that of the epoch's last step,
            multiplied by ``state.rate_scale``. That column is left out for an optimizer whose rate
            cannot be read with certainty.
        validations: A dict of the same form, with one entry for each validation.
        best_epoch: The epoch of ``model``, counted from 1, or 0 if no best model was chosen.
        best_step: The step of ``model``, as in ``validations``, or None if no best model was
            chosen.
        stop_reason: A ``jt.StopReason`` that says why the run ended.
        stop_message: The reason given to ``jt.Stop``, or the message of the error that ended the
            run.
        predictions: The outputs of ``model`` on each validation set, if you asked for them with
            ``jt.Validation(keep_predictions=True)``. An interrupted run has none.
        targets: A ``jt.TargetReport`` for each term whose mu is set by ``jt.mu.target``. It
            describes the epoch of ``model``.
        setup: The settings of the call, such as its key, batch size and terms, as ``run.json``
            stores them. If anything was changed when the run resumed, ``setup["changes"]`` lists
            it.

    >>> jt.fit(trainer, data, key=key, epochs=2, progress=False)
    Result(stop_reason='epochs', epochs=2, steps=2, best_epoch=0)
    """

    model: M
    state: TrainState
    history: Table
    validations: Table
    best_epoch: int
    stop_reason: StopReason
    stop_message: str
    predictions: dict[str, PyTree]
    targets: dict[str, TargetReport]
    setup: dict[str, Any] = dataclasses.field(default_factory=dict)
    best_step: int | None = None

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Write a self-contained HTML page about the run to the file ``path``, and return that.

        It needs the ``report`` extra. ``path`` may be a ``gs://`` URL.
        """
        return page.write(path, page.of_runs({Path(path).stem: self}))

    def _repr_html_(self) -> str:
        return tables.of_run(self)

    def __repr__(self) -> str:
        missed = [name for name, report in self.targets.items() if not report.met]
        return (
            f"Result(stop_reason='{self.stop_reason}', epochs={len(self.history['epoch'])}, "
            f"steps={int(self.state.step)}, best_epoch={self.best_epoch}"
            + (f", missed_targets={missed})" if missed else ")")
        )


def as_table(columns: Iterable[str], rows: list[dict[str, float]]) -> Table:
    return {name: [row.get(name, math.nan) for row in rows] for name in columns}
