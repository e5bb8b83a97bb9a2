"""When a run saves, what it saves, and how it is taken up again."""

import dataclasses
import json
import time
from typing import Any

import jax

from jaxtrain.core.model import Model
from jaxtrain.core.state import TrainState
from jaxtrain.driver import events
from jaxtrain.driver.position import Position
from jaxtrain.driver.selection import Selection
from jaxtrain.store.directory import RunDirectory
from jaxtrain.store.errors import RunDirectoryError
from jaxtrain.store.journal import Row


class Checkpoints:
    """Keeps a run in a locked run directory."""

    def __init__(
        self, directory: RunDirectory, setup: dict[str, Any], steps: int | None, seconds: float
    ) -> None:
        self.directory, self.every_steps, self._every_seconds = directory, steps, seconds
        self._setup: dict[str, Any] = {}
        self._saved_setup = directory.setup()
        self.require(setup)
        self._saved = None if self._saved_setup is None else directory.latest()
        self.resumed = self._saved is not None
        self.position = Position(**self._saved.record["position"]) if self._saved else Position()
        self._last_record = self._saved and {
            k: self._saved.record[k] for k in ("position", "outcome")
        }
        self._last_time = time.perf_counter()

    def require(self, setup: dict[str, Any]) -> None:
        """Add facts to the set-up, and refuse any that differ from the saved run's."""
        self._setup |= json.loads(json.dumps(setup))
        for name in setup.keys() & (self._saved_setup or {}).keys():
            then, now = (self._saved_setup or {})[name], self._setup[name]
            if then != now:
                raise RunDirectoryError(
                    f"The set-up has changed: the run in {self.directory.path} has {name} = "
                    f"{then}, but this call has {now}. Change it back, or use another run_dir "
                    f"(with state= or jt.load to carry on from this run)."
                )

    def restore(
        self, state: TrainState, selection: Selection, model: Model
    ) -> tuple[TrainState, Selection, dict[str, list[Row]]]:
        """The saved run in the form of a new one. Only once all of it fits is anything written."""
        saved, self._saved = self._saved, None
        tables: dict[str, list[Row]] = {name: [] for name in self.directory.journals}
        if saved is not None:
            state = saved.restore("state", state)
            stopping = jax.device_get(saved.restore("stopping", selection.state))
            selection = dataclasses.replace(selection, state=stopping)
            if selection.best_epoch:
                selection = dataclasses.replace(selection, best=saved.restore("best", model))
            for name, journal in self.directory.journals.items():
                tables[name] = journal.read(saved.record["journals"][name])
        self.directory.begin(saved)
        return state, selection, tables

    def append(self, table: str, row: Row) -> None:
        with self.directory.writing():
            self.directory.journals[table].append(row)

    def is_due(self, step: int) -> bool:
        self.directory.wait(block=False)
        on_step = self.every_steps is not None and step % self.every_steps == 0
        return on_step or time.perf_counter() - self._last_time >= self._every_seconds

    def save(self, state: TrainState, selection: Selection, outcome: dict[str, Any]) -> None:
        """``outcome`` tells ``jt.load`` how the run ended and which model is its result."""
        events.check_memories(self.position.memories)
        record = {"position": dataclasses.asdict(self.position), "outcome": outcome}
        if _untimed(record) != _untimed(self._last_record):  # else a finished run, called again
            tree = {"state": state, "stopping": selection.state, "best": selection.best}
            self.directory.save(tree, record, self._setup)
        self._last_record, self._last_time = record, time.perf_counter()


def _untimed(record: dict[str, Any] | None) -> str:
    position = record and record["position"] | {"seconds": None, "train_seconds": None}
    return json.dumps([position, record and record["outcome"]], sort_keys=True)
