"""Callbacks: what they are, and what they are told."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from jaxtrain.core.arguments import check_count
from jaxtrain.core.batch.rows import Batch
from jaxtrain.core.closures import contents_of
from jaxtrain.core.immutable import cached
from jaxtrain.core.model import Model
from jaxtrain.core.pytrees import PyTree
from jaxtrain.core.state import TrainState
from jaxtrain.core.step.stages import Stages
from jaxtrain.devices.placement import Placement
from jaxtrain.setup.programs import Programs
from jaxtrain.trainer import Trainer

HOOKS = ("on_train_begin", "on_epoch_begin", "on_step", "on_epoch_end", "on_train_end")


@dataclasses.dataclass(frozen=True)
class Stop:
    """The value that a callback returns to end the run.

    Attributes:
        reason: A message that becomes ``result.stop_message``.

    >>> good_enough = jt.Callback(
    ...     on_epoch_end=lambda event: jt.Stop("done") if event.logs["train/task"] < 0.1 else None
    ... )
    """

    reason: str = ""


class _OnDemand:
    """A field that may be given as a function, which is called when the field is first read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, event: Any, value: Any) -> None:
        vars(event)[self._name] = value

    def __get__(self, event: Any, owner: type) -> TrainState:
        if event is None:
            raise AttributeError(self._name)  # to a dataclass, this says that there is no default
        if callable(value := vars(event)[self._name]):
            value = vars(event)[self._name] = value()
        return value


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Event:
    """The argument that a callback's functions receive. You may keep it and read it later.

    Attributes:
        state: The current ``jt.TrainState``, including any changes made by earlier callbacks.
        epoch: The current epoch, counted from 1. In ``on_train_begin`` and ``on_train_end``, it is
            the last epoch that has begun, or 0 if none has.
        step: The number of steps taken, which is ``state.step`` as a Python int.
        logs: A dict of floats, named like the columns of the history. In ``on_step`` it describes
            the step just taken, and in ``on_epoch_end`` and ``on_train_end`` it is the latest row
            of the history. If ``on_epoch_end`` adds a number under a new name, that becomes a
            column of the history, and later callbacks in the list see it too.
        memory: A dict that belongs to this callback and is saved in checkpoints. Change it in
            place.
        trainer: The trainer in use.
        columns: The names of the history's columns.
        resumed: Whether the run was resumed from a checkpoint.
        running: In ``on_step``, the means of the loss, terms and metrics over the epoch so far.
        period: In ``on_step``, the same means over the steps since this callback's last
            ``on_step``.
        previous: In ``on_step``, the state before the step just taken.
        predictions: In ``on_epoch_end``, the model's outputs on each validation set, if the epoch
            was validated with ``jt.Validation(keep_predictions=True)``.

    >>> events = []
    >>> watch = jt.Callback(on_step=events.append, every=2)
    >>> _ = jt.fit(trainer, data, key=key, epochs=4, callbacks=[watch], progress=False)
    >>> [event.step for event in events]
    [2, 4]
    """

    state: _OnDemand = _OnDemand()  # a TrainState, which costs a copy or a gather only if read
    epoch: int
    step: int
    logs: dict[str, float]
    trainer: Trainer
    columns: tuple[str, ...]
    resumed: bool
    memory: dict[str, Any] = dataclasses.field(default_factory=dict)
    running: dict[str, float] = dataclasses.field(default_factory=dict)
    period: dict[str, float] = dataclasses.field(default_factory=dict)
    predictions: dict[str, PyTree] = dataclasses.field(default_factory=dict)
    previous: TrainState | None = None
    _batch_fn: Callable[[], Batch] | None = None
    _programs: Programs | None = None
    _model_fn: Callable[[], Model] | None = None

    @property
    def model(self) -> Model:
        """The current model, as ``trainer.model_at(state)`` returns it."""
        if self._model_fn and callable(vars(self)["state"]):
            return self._model_fn()
        return self.trainer.model_at(self.state)

    def batch(self) -> Batch:
        """Return the batch of the step just taken, before augmentation. Call it in ``on_step``."""
        if self._batch_fn is None:
            raise ValueError(
                "Only an on_step event has a batch and gradients. Call this from "
                "jt.Callback(on_step=...)."
            )
        with self._placement.active():
            return self._placement.for_callback(self._batch_fn())

    def gradients(self) -> PyTree:
        """Recompute and return the gradient of the step just taken. Call it in ``on_step``."""
        return self._computed(_gradients, self.previous, self.batch())

    def undo(self) -> TrainState:
        """Return the state as it would be if the step just taken had been skipped.

        Call it in ``on_step``, and return the result from there to discard that step's update.
        """
        if self.previous is None:
            raise ValueError(
                "Only an on_step event has a step to undo. Call this from jt.Callback(on_step=...)."
            )
        return self._computed(Stages.skip, self.previous)

    def __getstate__(self) -> dict[str, Any]:
        """A copy outlives the call, so it must hold the state itself."""
        return vars(self) | {"state": self.state, "_model_fn": None}

    @property
    def _placement(self) -> Placement:
        return self._programs.placement if self._programs else Placement()

    def _computed(self, fn: Callable[..., Any], *arguments: PyTree) -> Any:
        placement = self._placement
        program = (self._programs or Programs.of(self.trainer, placement)).compiled(fn)
        with placement.active():
            return placement.for_callback(program(*placement.state(arguments)))

    def __repr__(self) -> str:
        return f"Event(epoch={self.epoch}, step={self.step}, logs={self.logs})"


Hook: TypeAlias = Callable[[Event], TrainState | Stop | None]


class Traits(NamedTuple):
    """What a built-in callback declares about itself.

    Attributes:
        needs_previous_state: Whether ``on_step`` may read ``event.previous``, which costs a copy.
        writes_history: Whether it writes each epoch's row, and must see columns added later.
        observes: Whether it is known never to change the run.
        monitor: The column by which it steers the run, if any.
        saves_model: Whether it saves ``event.model``.
        write_validation: A function of the values and the step of a validation within an epoch.
    """

    needs_previous_state: bool = True
    writes_history: bool = False
    observes: bool = False
    monitor: str | None = None
    saves_model: bool = False
    write_validation: Callable[[dict[str, float], int], None] | None = None


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Callback:
    """Functions that ``jt.fit`` calls between steps, outside compiled code.

    Each function receives a ``jt.Event``. It returns None, a ``jt.TrainState`` with which to
    continue, or a ``jt.Stop`` to end the run. Callbacks are called in the order of their list, and
    the later ones are still called when an earlier one stops the run.

    Attributes:
        on_train_begin: Called before the first step. It is called again when a run resumes, but
            what it returns then, and any change that it makes to its memory, is discarded.
        on_epoch_begin: Called before the first step of each epoch.
        on_step: Called after each step at which ``state.step`` is a multiple of ``every``.
        on_epoch_end: Called after each complete epoch and its validation.
        on_train_end: Called when training ends, unless it ends with an exception. The run has been
            saved by then, so a state that it returns goes only into the result.
        every: The number of steps between calls of ``on_step``.
        memory: The initial value of ``event.memory``. It is saved in checkpoints as JSON, so it may
            hold only numbers, strings, None, lists, and dicts with string keys.
        name: The name under which the memory is saved and found again when the run resumes. The
            default is the name of the callback's first function.
        writes: Set it to True if the callback only writes files or logs. In a multi-process run,
            only the first process then calls it.

    >>> halve = jt.Callback(
    ...     on_epoch_end=lambda event: event.state.replace(mu={"l2": event.state.mu["l2"] / 2})
    ... )
    """

    on_train_begin: Hook | None = None
    on_epoch_begin: Hook | None = None
    on_step: Hook | None = None
    on_epoch_end: Hook | None = None
    on_train_end: Hook | None = None
    every: int = 1
    memory: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    name: str | None = None
    writes: bool = False
    traits: Traits = dataclasses.field(default=Traits(), repr=False)

    def __post_init__(self) -> None:
        check_count("every", self.every)
        if self.every != 1 and self.on_step is None:
            raise ValueError(
                "every= counts steps for on_step, which this callback does not have. To act every "
                "n epochs, test event.epoch % n in on_epoch_end."
            )
        for hook in HOOKS:
            if not (getattr(self, hook) is None or callable(getattr(self, hook))):
                raise TypeError(f"{hook} must be a function of one argument, the event.")
        if not isinstance(self.memory, Mapping):
            raise TypeError(f"memory must be a dict, got {self.memory!r}.")


def by_name(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """Key callbacks by names that survive a restart, and the adding or removing of others."""
    if isinstance(callbacks, Callback):
        callbacks = [callbacks]
    named: dict[str, Callback] = {}
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise TypeError(
                f"Expected a jt.Callback(on_epoch_end=...), got {callback!r}. Early stopping goes "
                f"in stop=jt.EarlyStopping(...)."
            )
        first = next((fn for hook in HOOKS if (fn := getattr(callback, hook))), None)
        name = callback.name or str(getattr(first, "__qualname__", type(first).__name__))
        while name in named:
            name += "'"
        named[name] = callback
    return named


def _gradients(stages: Stages, state: TrainState, batch: Batch) -> PyTree:
    return stages.gradient(state, *stages.batch(state, batch))[0]


def acting_hooks(callback: Callback) -> dict[str, Any]:
    """Return the hooks that can affect a run, which is over by ``on_train_end``."""
    return {hook: getattr(callback, hook) for hook in HOOKS if hook != "on_train_end"}


def may_steer(callback: Callback) -> bool:
    """Whether a callback could change a run. For that, its code must name a state or ``Stop``."""
    if callback.writes or callback.traits.observes:
        return False
    return bool(words_of(callback) & {"Stop", "TrainState", "state", "previous", "undo"})


def words_of(callback: Callback) -> set[str]:
    """Return the names that a callback's code uses, with those of the code that it refers to."""

    def words(own: Callback) -> set[str]:
        names = contents_of(acting_hooks(own)).words
        for hook in filter(None, acting_hooks(own).values()):  # it may be in an installed package
            function = inspect.unwrap(getattr(hook, "func", hook))
            function = function if inspect.isroutine(function) else type(function).__call__
            names.update(getattr(getattr(function, "__code__", None), "co_names", ()))
        return names

    return cached(callback, "words", words)
