"""Early stopping as a pure pair, so that it also runs under ``jit`` and ``vmap``."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.arguments import MAX_COUNT, check_choice, check_count, check_number
from jaxtrain.core.pytrees import Scalar, cast_like, select


class StoppingState(NamedTuple):
    """The state of early stopping. Once ``stopped`` is true, it no longer changes.

    Attributes:
        stopped: Whether training should end.
        best: The best value so far, after smoothing.
        best_epoch: The epoch of that value, counted from 1, or 0 if there is none yet.
        violation: By how much the best epoch exceeded the limits set with ``jt.mu.target``.
        improved: Whether the latest value became the best.
        epoch: The latest epoch seen.
        wait: The number of values seen since the patience was last reset.
        smoothed: The latest smoothed value, which is infinite before the first.
        trigger_epoch: The epoch in which the stopping condition was met and the extra epochs began,
            or 0.

    >>> int(jt.EarlyStopping().init().best_epoch)
    0
    """

    stopped: jax.Array
    best: jax.Array
    best_epoch: jax.Array
    violation: jax.Array
    improved: jax.Array
    epoch: jax.Array
    wait: jax.Array
    smoothed: jax.Array
    trigger_epoch: jax.Array


@dataclasses.dataclass(frozen=True)
class EarlyStopping:
    """Stop training when a value no longer improves, and keep the best model.

    The rule is that of Keras's callback, except that NaN never counts as the best value.
    In ``fit``, epochs in which the schedule of a weight is still warming up are ignored.

    Attributes:
        monitor: A column of the history, or a function of a dict of the columns. The default is
            ``valid/task``, or ``train/task`` without validation data. It is not the total loss,
            because that changes whenever a mu does. If a term has data of its own (``on=``), the
            task alone does not say how good a model is, and you must give a monitor.
        mode: Whether ``"min"`` or ``"max"`` is best. It is required if you give ``monitor``.
        patience: Stop after this many values in a row without improvement. With None, the best
            model is kept but training never stops early.
        min_delta: A value must beat the best by more than this to count as an improvement.
        baseline: An improvement resets the patience only if it also beats this value by
            ``min_delta``.
        start_from_epoch: Ignore this many epochs at the start.
        smoothing: Monitor a moving average that gives the newest value the weight
            ``2 / (smoothing + 1)``.
        threshold: Also stop as soon as the value is at least this good.
        extra_epochs: Instead of stopping at once, train for this many more epochs without
            augmentation.

    >>> stop = jt.EarlyStopping(patience=2)
    >>> s = stop.init()
    >>> for value in [0.9, 0.5, 0.6, 0.7]:
    ...     s = stop.update(s, value)
    >>> bool(s.stopped), int(s.best_epoch)
    (True, 2)
    """

    monitor: str | Callable[[dict[str, float]], float] | None = None
    mode: Literal["min", "max"] | None = None
    patience: int | None = 10
    min_delta: Scalar = 0.0
    baseline: Scalar | None = None
    start_from_epoch: int = 0
    _: dataclasses.KW_ONLY
    smoothing: Scalar = 1
    threshold: Scalar | None = None
    extra_epochs: int = 0

    def __post_init__(self) -> None:
        if self.monitor is not None and self.mode is None:
            raise ValueError(
                f"monitor={self.monitor!r} needs a mode: pass mode='min' if lower is better, or "
                f"mode='max' if higher is."
            )
        if self.mode is not None:
            check_choice("mode", self.mode, ("min", "max"))
        check_number("min_delta", self.min_delta, least=0)
        check_number("smoothing", self.smoothing, least=1)
        for name in ("baseline", "threshold"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name))
        for name, value in vars(self).items():  # hashable, so that the driver compiles it once
            if isinstance(value, jax.Array | np.ndarray) and not isinstance(value, jax.core.Tracer):
                vars(self)[name] = value.item()
        for name in ("patience", "start_from_epoch", "extra_epochs"):
            if not isinstance(getattr(self, name), jax.Array | None):
                check_count(name, getattr(self, name), least=0)

    def init(self) -> StoppingState:
        """Return the initial state, for use in a loop of your own."""
        return first_stopping_state(self, jnp)

    def update(
        self, state: StoppingState, value: Scalar, epoch: int | None = None, violation: Scalar = 0.0
    ) -> StoppingState:
        """Return the state after one more monitored value.

        Args:
            state: The state that ``init`` or the previous ``update`` returned.
            value: The new value of the monitored quantity.
            epoch: The epoch of that value, counted from 1. By default it is the next one.
            violation: By how much that epoch exceeded the limits set with ``jt.mu.target``. A
                smaller violation wins whatever the value, so an epoch that meets its limits beats
                any that does not. Once one has met them, later misses do not count against the
                patience, because a controller overshoots before it settles.
        """
        new = next_stopping_state(self, jnp, state, value, epoch, violation)
        return select(state.stopped, state, cast_like(new, state))


def first_stopping_state(rule: EarlyStopping, xp: Any) -> StoppingState:
    """Return the initial state in ``xp``: ``jax.numpy``, or NumPy, which compiles nothing."""
    no, zero, real = xp.array(False), xp.array(0, np.int32), jnp.result_type(float)
    worst, inf = xp.asarray(_sign(rule) * np.inf, real), xp.asarray(np.inf, real)
    return StoppingState(no, worst, zero, inf, no, zero, zero, inf, zero)


class OnHost:
    """What the rule needs of ``jax.numpy``, for NumPy's scalars: arrays are ten times slower."""

    @staticmethod
    def asarray(value: Any, dtype: np.dtype[Any]) -> Any:
        return value if type(value) is dtype.type else dtype.type(value)

    @staticmethod
    def where(condition: Any, one: Any, other: Any) -> Any:
        return one if condition else other


def next_stopping_state(
    rule: EarlyStopping,
    xp: Any,
    state: StoppingState,
    value: Scalar,
    epoch: int | None,
    violation: Scalar,
) -> StoppingState:
    """Advance a state that has not stopped. ``xp`` is ``jax.numpy`` or ``OnHost``."""
    violation = xp.asarray(violation, state.best.dtype)
    now = xp.asarray(state.epoch + 1 if epoch is None else epoch, state.epoch.dtype)
    value = xp.asarray(value, state.best.dtype)
    share, sign = 2 / (rule.smoothing + 1), _sign(rule)
    begun = abs(state.smoothed) < np.inf
    blend = share * value + (1 - share) * xp.where(begun, state.smoothed, 0)
    value = xp.where(begun, blend, value)

    def beats(other: Scalar) -> jax.Array:
        return sign * value + rule.min_delta < sign * other

    watching = now > rule.start_from_epoch
    nearer = (state.best_epoch == 0) | (violation < state.violation)
    better = (violation == state.violation) & beats(state.best)
    improved = watching & (value == value) & (nearer | better)
    resets = improved if rule.baseline is None else improved & beats(rule.baseline)
    overshot = (state.violation == 0) & (violation > 0)
    wait = xp.where(
        resets, 0 * state.wait, xp.where(watching & ~overshot, state.wait + 1, state.wait)
    )
    fires = ~improved & (wait >= (MAX_COUNT if rule.patience is None else rule.patience))
    if rule.threshold is not None:
        fires = fires | (violation == 0) & (sign * value <= sign * rule.threshold)
    trigger = xp.asarray(state.trigger_epoch, now.dtype)
    trigger = xp.where(watching & fires & (trigger == 0), now, trigger)
    return StoppingState(
        stopped=(trigger > 0) & (now >= trigger + rule.extra_epochs),
        best=xp.where(improved, value, state.best),
        best_epoch=xp.where(improved, now, state.best_epoch),
        violation=xp.where(improved, violation, state.violation),
        improved=improved,
        epoch=now,
        wait=wait,
        smoothed=xp.where(abs(value) < np.inf, value, state.smoothed),
        trigger_epoch=trigger,
    )


def _sign(rule: EarlyStopping) -> int:
    return -1 if rule.mode == "max" else 1
