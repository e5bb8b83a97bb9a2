"""Call a run's callbacks, and keep their memories."""

import copy
import functools
import weakref
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, cast

import jax

from jaxtrain.core.arguments import MAX_COUNT
from jaxtrain.core.errors import warn
from jaxtrain.core.pytrees import conform
from jaxtrain.core.state import TrainState
from jaxtrain.devices.runtime import Runtime
from jaxtrain.driver.callbacks.events import Callback, Event, Stop
from jaxtrain.driver.history import History
from jaxtrain.driver.stepping.boundaries import Boundary
from jaxtrain.driver.stepping.logs import Layout, add_rows, prefixed
from jaxtrain.driver.stepping.training import Chunk
from jaxtrain.store.journal import Row
from jaxtrain.trainer import Trainer


class Callbacks:
    """Methods that call hooks give back the boundary, with any state that a hook returned."""

    def __init__(
        self,
        named: Mapping[str, Callback],
        runtime: Runtime,
        layout: Layout,
        history: History,
        record: Mapping[str, Any],
    ) -> None:
        """``record`` is from a checkpoint, or empty."""
        self._named, self._runtime, self._layout, self._history = named, runtime, layout, history
        self.resumed, self.stop_message = bool(record), record.get("stop_message")
        self._acted = set(record.get("acted", ()))  # those that have changed the state or stopped
        self._warn = functools.cache(warn)  # each message once
        memories, periods = record.get("memories", {}), record.get("periods", {})
        self._memories = {
            name: memories.get(name, copy.deepcopy(dict(each.memory)))
            for name, each in named.items()
        }
        self._periods = {  # the sums since each one's last on_step
            name: layout.restored(periods.get(name)) for name, each in named.items() if each.on_step
        }

    def begin(self, now: Boundary) -> Boundary:
        if not self.resumed:
            return self.call("on_train_begin", now)
        # The checkpoint already holds what this hook did to the run, the first time.
        kept = copy.deepcopy(self._memories), self.stop_message
        self.call("on_train_begin", now)
        self._memories, self.stop_message = kept
        return now

    @property
    def need_each_epoch(self) -> bool:
        return any(c.on_epoch_begin or c.on_step or c.on_epoch_end for c in self._named.values())

    def steps_until_due(self, step: int) -> int:
        """Return the longest chunk. A step with an event runs alone, for ``event.previous``."""
        periods = (self._named[name].every for name in self._periods)
        return min((max(1, every - step % every - 1) for every in periods), default=MAX_COUNT)

    def needs_previous_state(self, step: int) -> bool:
        """Whether an event after the next step may be asked for the state before it."""
        due = (self._named[name] for name in self._periods)
        return any(c.traits.needs_previous_state and (step + 1) % c.every == 0 for c in due)

    def after_steps(self, now: Boundary, chunk: Chunk, running: Callable[[], Row]) -> Boundary:
        self._periods = {name: add_rows(t, chunk.applied) for name, t in self._periods.items()}
        for name in [name for name in self._periods if now.step % self._named[name].every == 0]:
            total, self._periods[name] = self._periods[name], None
            logs = prefixed("train", self._layout.means(chunk.last_row))
            logs |= prefixed("mu", self._layout.numbers(chunk.last_row, "mu"))
            logs |= self._layout.numbers(chunk.last_row, "optimizer")
            period = prefixed("train", self._layout.means(total))
            previous = self._runtime.placement.for_callback(chunk.previous)
            details: dict[str, Any] = {"previous": previous, "_batch_fn": chunk.batch_fn}
            details |= {"running": running(), "period": period}
            now = self._call(name, "on_step", now, logs, **details)
        return now

    def call(self, hook: str, now: Boundary, logs: Row | None = None, **details: Any) -> Boundary:
        for name, callback in self._named.items():
            if getattr(callback, hook):
                now = self._call(name, hook, now, logs or {}, **details)
        return now

    def write_validation(self, values: Row, step: int) -> None:
        for each in self._named.values() if values and self._runtime.hosts.leads else ():
            if each.traits.write_validation:
                each.traits.write_validation(values, step)

    def warn_if_never_due(self) -> None:
        """Call it if a run was validated by steps, and ends before its first epoch does."""
        for name, each in self._named.items():
            if each.traits.monitor or each.traits.saves_model:
                warn(
                    f"The callback {name!r} did nothing, because it acts at the end of an epoch "
                    f"and none has ended. To give an endless stream epochs, pass an object whose "
                    f"__iter__ returns itertools.islice(iterator, steps)."
                )

    def end_epoch(self, now: Boundary, amend: Callable[[Row], None], **details: Any) -> Boundary:
        """Call ``on_epoch_end``, and give ``amend`` the columns that each call adds to its logs.

        A built-in callback that has already written the row is then called again.
        """
        due = [name for name, callback in self._named.items() if callback.on_epoch_end]
        writers: list[str] = []
        for name in due:
            added: Row = {}
            now = self._call(name, "on_epoch_end", now, self._history.latest(), added, **details)
            if added:
                amend(added)
                for writer in writers:
                    self._call(writer, "on_epoch_end", now, self._history.latest(), **details)
            writers += [name] * self._named[name].traits.writes_history
        return now

    def record(self) -> dict[str, Any]:
        for name, memory in self._memories.items():
            if not _survives_json(memory):
                raise TypeError(
                    f"The memory of the callback {name!r} cannot be checkpointed: {memory!r}. Use "
                    f"only numbers, strings, lists, and dicts with string keys. Convert an array "
                    f"with float(a) or a.tolist()."
                )
        periods = {name: self._layout.stored(total) for name, total in self._periods.items()}
        return {
            "memories": self._memories,
            "periods": periods,
            "stop_message": self.stop_message,
            "acted": sorted(self._acted),
        }

    def _call(
        self,
        name: str,
        hook: str,
        now: Boundary,
        logs: Row,
        added: Row | None = None,
        **details: Any,
    ) -> Boundary:
        """``added`` receives the columns that the hook puts into its ``logs``, if it may."""
        runtime, callback = self._runtime, self._named[name]
        runtime.hosts.exchange()
        alone = callback.writes and runtime.hosts.size > 1
        if alone and not runtime.hosts.leads:
            while part := runtime.hosts.exchange("")[0]:
                runtime.gathered(getattr(now, part))
            return now

        @functools.cache
        def handed_out(part: str) -> Any:
            if not alone:
                return runtime.placement.for_callback(now.protected(getattr(now, part)))
            with runtime.placement.active():
                runtime.hosts.exchange(part)  # the others wait to help with this
                return runtime.gathered(now.protected(getattr(now, part)))

        shown = dict(logs)
        event = Event(
            state=functools.partial(handed_out, "state"),
            epoch=now.position.epoch,
            step=now.step,
            logs=shown,
            memory=self._memories[name],
            trainer=cast(Trainer, now.programs.trainer),
            columns=self._history.columns["history"],
            resumed=self.resumed,
            _programs=now.programs,
            _model_fn=functools.partial(handed_out, "model"),
            **details,
        )
        what, watched = f"{hook} of {name!r}", weakref.ref(event)
        with runtime.placement.inactive(None if alone else runtime.placement.ambient):
            answer = getattr(callback, hook)(event)
            del event
            if kept := watched():
                vars(kept).update(kept.__getstate__())  # an event that is kept stays readable
            if isinstance(answer, TrainState):
                if alone:
                    raise ValueError(
                        f"{name!r} has writes=True, so it may not return a state, because only the "
                        f"first process calls it. Change the state in a separate callback."
                    )
                answer = conform(answer, handed_out("state"), f"The state returned by {what}")
        if alone:
            runtime.hosts.exchange()
        self._collect(what, logs, shown, None if alone else added)
        if answer is not None and hook != "on_train_end":
            self._acted.add(name)
        if isinstance(answer, TrainState):
            # An array that comes back as it went must stay the same object, to be stored only once.
            trios = zip(
                *map(jax.tree.leaves, (answer, handed_out("state"), now.state)), strict=True
            )
            leaves = [own if new is seen else new for new, seen, own in trios]
            state = jax.tree.unflatten(jax.tree.structure(now.state), leaves)
            state = runtime.placement.state(state, like=now.state)
            return now._replace(state=state, step=int(answer.step))
        if not isinstance(answer, Stop | None):
            raise TypeError(
                f"{what} returned {answer!r}. Return None, jt.Stop(reason), or a state such as "
                f"event.state.replace(...)."
            )
        if answer and self.stop_message is None and hook != "on_train_end":
            self.stop_message = str(answer.reason)
        return now

    def _collect(self, what: str, logs: Row, shown: dict[Any, Any], added: Row | None) -> None:
        for column, value in shown.items():
            if column in logs and value is logs[column]:
                continue
            if added is None:
                reason = "Only on_epoch_end can add a column, and every process must call it"
            elif column in self._history.own_columns:
                reason = "That column is one of fit's own, so choose another name"
            elif not (isinstance(column, str) and column.strip() and column.isprintable()):
                reason = "A column's name must be printable text"
            elif (number := _as_number(value)) is None:
                reason = "A column holds one number for each epoch"
            else:
                added[column] = number
                continue
            self._warn(
                f"{what} put {column!r} into event.logs, but it is not kept in the history. "
                f"{reason}. For other values, use event.memory or a copy of event.logs."
            )


def _as_number(value: Any) -> float | None:
    is_array = getattr(value, "size", None) == 1 and value.dtype.kind in "biufV"
    return float(value.item()) if is_array else float(value) if isinstance(value, Real) else None


def _survives_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _survives_json(item) for key, item in value.items())
    if isinstance(value, list):
        return all(map(_survives_json, value))
    return value is None or isinstance(value, int | float | str)
