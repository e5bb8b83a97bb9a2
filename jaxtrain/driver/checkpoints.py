"""When a run saves, what it saves, and how it is taken up again."""

import dataclasses
import json
import time
from typing import Any, TypeVar

import jax

from jaxtrain.core.model import Model
from jaxtrain.core.state import TrainState
from jaxtrain.core.trees import PyTree
from jaxtrain.data.site import Site
from jaxtrain.driver import events
from jaxtrain.driver.position import Position
from jaxtrain.driver.selection import Selection
from jaxtrain.store.checkpoint import Checkpoint
from jaxtrain.store.directory import RunDirectory
from jaxtrain.store.errors import RunDirectoryError
from jaxtrain.store.journal import Row

T = TypeVar("T")


class Checkpoints:
    """Keeps a run in a run directory. Every process reads it; the first locks and writes it."""

    def __init__(
        self,
        directory: RunDirectory,
        site: Site,
        setup: dict[str, Any],
        steps: int | None,
        seconds: float,
    ) -> None:
        self._site, self._writes = site, site.hosts.leads
        self.directory, self.every_steps, self._every_seconds = directory, steps, seconds
        self._setup: dict[str, Any] = {}
        self._saved_setup = directory.setup()
        if self._saved_setup is not None:
            self._saved_setup.setdefault("interludes", {})
        self.require(setup)
        self._saved = None if self._saved_setup is None else directory.latest()
        self.resumed = self._saved is not None
        self.position = Position(**self._saved.record["position"]) if self._saved else Position()
        self._last_record = self._saved and {
            k: self._saved.record[k] for k in ("position", "outcome")
        }
        self._last_time = time.perf_counter()
        site.hosts.require_same(
            {f"the step saved in {directory.path.name}": self._saved and self.position.steps},
            "Put run_dir on a file system that they share.",
        )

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
    ) -> tuple[TrainState, Selection, dict[str, list[Row]], Checkpoint | None]:
        """The saved run in the form of a new one. Only once all of it fits is anything written."""
        saved, self._saved = self._saved, None

        def restored(prefix: str, like: T) -> T:
            assert saved is not None
            tree = saved.restore(prefix, like)
            return placement.state(tree) if placement.mesh else jax.device_put(tree)

        placement = self._site.placement
        tables: dict[str, list[Row]] = {name: [] for name in self.directory.journals}
        if saved is not None:
            state = restored("state", state)
            stopping = saved.restore("stopping", selection.state)
            selection = dataclasses.replace(
                selection, state=stopping, best_step=self.position.best_step
            )
            if selection.best_epoch:
                selection = dataclasses.replace(selection, best=restored("best", model))
            for name, journal in self.directory.journals.items():
                tables[name] = journal.read(saved.record["journals"][name])
        self._site.hosts.exchange()
        if self._writes:
            self.directory.begin(saved)
        return state, selection, tables, saved

    def append(self, table: str, row: Row) -> None:
        if self._writes:
            with self.directory.writing():
                self.directory.journals[table].append(row)

    def is_due(self, step: int) -> bool:
        self.directory.wait(block=False)
        on_step = self.every_steps is not None and step % self.every_steps == 0
        late = time.perf_counter() - self._last_time >= self._every_seconds
        return any(self._site.hosts.exchange(on_step or late))

    @property
    def needs_all_hosts(self) -> bool:
        """Whether the first process lacks some of the state."""
        return self._site.hosts.size > 1 and bool(self._site.placement.split)

    def save(
        self, state: TrainState, selection: Selection, kept: PyTree, outcome: dict[str, Any]
    ) -> None:
        """``outcome`` tells ``jt.load`` how the run ended and which model is its result."""
        events.check_memories(self.position.memories)
        record = {"position": dataclasses.asdict(self.position), "outcome": outcome}
        tree = {"state": state, "stopping": selection.state, "best": selection.best}
        tree = self._site.gathered(tree)
        # A finished run that is called again has nothing new.
        if self._writes and _untimed(record) != _untimed(self._last_record):
            self.directory.save(tree | {"interludes": kept}, record, self._setup)
        self._last_record, self._last_time = record, time.perf_counter()


def _untimed(record: dict[str, Any] | None) -> str:
    position = record and record["position"] | {"seconds": None, "train_seconds": None}
    return json.dumps([position, record and record["outcome"]], sort_keys=True)
