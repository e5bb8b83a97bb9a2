"""Keep early stopping off the rows that score a fold, so that its score is honest."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jaxtrain.core.stopping import EarlyStopping
from jaxtrain.driver.callbacks.events import Callback


def on_inner_rows(stop: Any) -> Any:
    """The same rule, reading ``inner/...`` wherever it would read ``valid/...``."""
    if not isinstance(stop, EarlyStopping) or stop.monitor is None:
        return stop  # with an inner set, fit's default monitor reads that
    if callable(stop.monitor):
        return dataclasses.replace(stop, monitor=_OnInner(stop.monitor))
    return dataclasses.replace(stop, monitor=_inner(stop.monitor))


def reads_validation(stop: Any) -> bool:
    """Whether early stopping could choose by a fold's rows, and so needs rows of its own."""
    if not isinstance(stop, EarlyStopping):
        return False
    monitor = stop.monitor or "valid/task"
    return callable(monitor) or monitor.startswith(("valid/", "inner/"))


def refuse_steering_by_the_fold(callbacks: Mapping[str, Callback]) -> None:
    for name, callback in callbacks.items():
        if (callback.traits.monitor or "").startswith("valid/"):
            raise ValueError(
                f"The callback {name!r} steers training by the rows that score each fold, so the "
                f"table would look better than new data. Pass inner=0.1 to sweep, and give the "
                f"callback a monitor such as 'inner/task'."
            )


@dataclasses.dataclass(frozen=True)
class _OnInner:
    monitor: Callable[[dict[str, float]], float]

    def __call__(self, logs: dict[str, float]) -> float:
        return self.monitor({name: logs[_inner(name)] for name in logs})


def _inner(column: str) -> str:
    return column.replace("valid/", "inner/", 1) if column.startswith("valid/") else column
