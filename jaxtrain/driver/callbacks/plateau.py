"""Lower the learning rate when a value stops improving."""

import math
from typing import Literal

from jaxtrain.core.arguments import check_choice, check_count, check_number
from jaxtrain.core.factories import factory
from jaxtrain.core.state import TrainState
from jaxtrain.core.terms.objective import term_on_a_source
from jaxtrain.driver.callbacks.events import Callback, Event, Traits


@factory
def reduce_on_plateau(
    monitor: str | None = None,
    mode: Literal["min", "max"] | None = None,
    *,
    factor: float = 0.1,
    patience: int = 10,
    min_delta: float = 0.0,
    min_scale: float = 0.0,
) -> Callback:
    """Make a callback that lowers the learning rate when a value stops improving.

    It lowers ``state.rate_scale``, which multiplies the learning rate of any optimizer, on top of
    that optimizer's own schedule.

    Args:
        monitor: The column of the history to watch. Epochs in which it is NaN are ignored. The
            default is ``valid/task``, but if a term has data of its own, you must name a column.
        mode: Whether ``"min"`` or ``"max"`` is best. It is required unless ``monitor`` ends in
            ``/task``, for which the default is ``"min"``.
        factor: The number, between 0 and 1, by which each reduction multiplies the rate.
        patience: The number of epochs without improvement after which the rate is reduced.
        min_delta: A value must beat the best by more than this to count as an improvement.
        min_scale: The lowest value to which ``state.rate_scale`` may fall.

    >>> callbacks = [jt.callbacks.reduce_on_plateau("valid/accuracy", "max", patience=3)]
    """
    is_default, monitor = monitor is None, monitor or "valid/task"
    mode = mode or ("min" if monitor.endswith("/task") else None)
    check_choice("mode", mode, ("min", "max"))
    check_number("factor", factor, 0, 1)
    check_count("patience", patience)
    check_number("min_delta", min_delta, least=0)
    check_number("min_scale", min_scale, 0, 1)

    def on_train_begin(event: Event) -> None:
        if is_default and (apart := term_on_a_source(event.trainer.objective)):
            raise ValueError(
                f"The term {apart!r} has data of its own, so the task may rise while the model "
                f"improves. Name the column to watch, as in reduce_on_plateau('train/loss', "
                f"'min'), or reduce_on_plateau('valid/task') if that is what counts."
            )
        check_choice("monitor", monitor, [name for name in event.columns if "/" in name])

    def on_epoch_end(event: Event) -> TrainState | None:
        memory, value = event.memory, event.logs[monitor] * (1 if mode == "min" else -1)
        if math.isnan(value):
            return None
        if memory["best"] is None or value < memory["best"] - min_delta:
            memory.update(best=value, wait=0)
            return None
        memory["wait"] = (memory["wait"] + 1) % patience
        if memory["wait"]:
            return None
        return event.state.replace(
            rate_scale=max(min_scale, factor * float(event.state.rate_scale))
        )

    return Callback(
        on_train_begin=on_train_begin,
        on_epoch_end=on_epoch_end,
        memory={
            "best": None,
            "wait": 0,
            "rule": [mode, float(factor), int(patience), float(min_delta), float(min_scale)],
        },
        name=f"reduce_on_plateau {monitor}",
        traits=Traits(monitor=monitor),
    )
