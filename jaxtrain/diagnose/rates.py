"""The learning-rate finder."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from jaxtrain.core.arguments import check_count, check_number
from jaxtrain.core.batch.convert import as_batch
from jaxtrain.core.batch.rows import Batch, row_count, sample
from jaxtrain.core.state import TrainState
from jaxtrain.core.step.stages import Stages
from jaxtrain.data.feeds import is_arrays
from jaxtrain.data.order import clamp_batch_size
from jaxtrain.driver.callbacks.events import Callback, Event, Stop
from jaxtrain.driver.fit import fit
from jaxtrain.driver.stepping.nonfinite import NonFiniteError
from jaxtrain.report import charts
from jaxtrain.setup.programs import Programs, runtime_of
from jaxtrain.trainer import Trainer, as_trainer

_DECAY = 0.67
_GRACE_STEPS = 15
_STEPS = (100, 1000)


@dataclasses.dataclass(frozen=True)
class RateSearch:
    """The result of ``jt.find_rate``, which suggests a range of learning rates to try.

    Attributes:
        low: The lower end of the range, which is a quarter of ``high``.
        high: The learning rate at which the loss fell fastest.
        rates: The learning rate of each step of the search.
        losses: The smoothed loss at each of those steps.

    >>> search = jt.find_rate(trainer, data, optax.sgd, key=key)
    >>> search.plot().savefig("rates.png")
    """

    low: float
    high: float
    rates: np.ndarray = dataclasses.field(repr=False)
    losses: np.ndarray = dataclasses.field(repr=False)

    def plot(self) -> Any:
        """Return a Matplotlib figure of loss against rate. It needs the ``report`` extra."""
        axes = charts.new_axes()
        axes.plot(self.rates, self.losses)
        axes.axvspan(self.low, self.high, color="C1", alpha=0.3, linewidth=0)
        axes.set(xscale="log", xlabel="learning rate", ylabel="smoothed loss")
        return axes.figure


def find_rate(
    trainer: Trainer,
    data: Any,
    optimizer: Callable[[optax.Schedule], optax.GradientTransformation],
    *,
    key: jax.Array,
    batch_size: int | None = None,
    least: float = 1e-7,
    most: float = 10.0,
    steps: int | None = None,
    **fit_options: Any,
) -> RateSearch:
    """Find a learning rate by training at a growing rate and seeing where the loss falls fastest.

    The rate grows geometrically from ``least`` to ``most``. The loss is always measured on the same
    sample of the rows or, for a stream or a sampler, on the first batch. The search ends early at a
    non-finite step or, after the first 15 steps, when the smoothed loss reaches four times its best
    value. It returns a ``jt.RateSearch``.

    Args:
        trainer: The trainer whose model and objective are used. Its optimizer is not.
        data: The training data, in any form that ``jt.fit`` takes.
        optimizer: A function that makes an optimizer from a learning-rate schedule, such as
            ``optax.adam`` itself.
        key: The JAX random key from which all randomness in the search is derived.
        batch_size: The number of rows in a batch, or None for all of them.
        least: The learning rate of the first step.
        most: The learning rate of the last step, which must be at least 10 times ``least``.
        steps: The number of steps, which must be at least 15. For arrays the default is one epoch,
            limited to between 100 and 1,000 steps. For a stream or a sampler it is 100, so give a
            smaller number for a generator that has fewer batches.
        **fit_options: Other arguments for ``jt.fit``, such as ``sources``.

    >>> search = jt.find_rate(trainer, data, optax.adam, key=key, batch_size=32)
    >>> search.high == 4 * search.low
    True
    """
    if not callable(optimizer):
        raise TypeError(
            "optimizer must be a function of the learning rate. Pass one such as optax.adam, "
            "without calling it."
        )
    check_number("least", least, least=1e-30)
    check_number("most", most, least=10 * least)
    arrays = as_batch(data) if is_arrays(data) else None
    if steps is None:
        rows = 1 if arrays is None else row_count(arrays)
        steps = int(np.clip(-(-rows // clamp_batch_size(batch_size, rows)), *_STEPS))
    check_count("steps", steps, least=_GRACE_STEPS)
    schedule, losses = optax.exponential_decay(least, steps - 1, most / least), list[float]()
    running, best, first = 0.0, math.inf, None

    probe: Batch = {}  # the same rows and dropout at every step, or their noise would hide the fall

    def watch(event: Event) -> Stop | None:
        nonlocal running, best, first
        if first is None:
            first = event.previous
            rows = event.batch() | ({} if arrays is None else sample(arrays))
            probe.update(placement.arguments(rows))
        with placement.active():
            loss = float(measure(*placement.state((first, event.previous)), probe))
        if not math.isfinite(loss):
            return Stop()
        running = _DECAY * running + (1 - _DECAY) * loss
        losses.append(running / (1 - _DECAY ** (len(losses) + 1)))
        best = min(best, losses[-1])
        return Stop() if len(losses) > _GRACE_STEPS and losses[-1] > best + 3 * abs(best) else None

    trial = as_trainer(trainer).replace(optimizer=optimizer(schedule), on_nonfinite="raise")
    placement = runtime_of(trial, fit_options.get("state"), fit_options.get("devices")).placement
    measure = Programs.of(trial, placement).compiled(_loss)
    options: dict[str, Any] = {"epochs": steps, "max_steps": steps, "progress": False} | fit_options
    options["callbacks"] = [*options.get("callbacks", ()), Callback(on_step=watch)]
    try:
        fit(trial, data, key=key, batch_size=batch_size, **options)
    except NonFiniteError:
        if not losses:
            raise
    rates = np.geomspace(least, most, steps)[: len(losses)]
    high = float(rates[_steepest(np.array(losses), width=max(1, steps // 50))])
    return RateSearch(high / 4, high, rates, np.array(losses))


def _loss(stages: Stages, first: TrainState, now: TrainState, probe: Batch) -> jax.Array:
    return stages.preview(first.replace(params=now.params, model_state=now.model_state), probe).loss


def _steepest(losses: np.ndarray, width: int) -> int:
    """Over some steps on either side. Coming down from a spike is no progress."""
    lowest = np.minimum.accumulate(losses)
    falls = lowest[: -2 * width] - lowest[2 * width :]
    if not (falls > 0).any():
        raise ValueError(
            "The loss did not fall at any learning rate that was tried. Lower least= or raise "
            "most=, and call jt.check to look for mistakes in the trainer and the data."
        )
    return int(falls.argmax()) + width
