"""When a run saves, and what it saves."""

import dataclasses
import json
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxtrain.core.pytrees import PyTree, is_large, key_as_numbers
from jaxtrain.devices.runtime import Runtime
from jaxtrain.driver.evaluation.stopper import Stopper
from jaxtrain.driver.extensions.base import Extension
from jaxtrain.driver.resuming.experiment import Experiment
from jaxtrain.driver.resuming.resume import Resumed
from jaxtrain.driver.stepping.boundaries import Boundary
from jaxtrain.store.checkpoint import Checkpoint
from jaxtrain.store.directory import RunDirectory
from jaxtrain.store.files import writing
from jaxtrain.store.journal import Row

EXTENSIONS = "interludes"  # their name in the format
_SHOW_SECONDS = 1.0


class Checkpoints:
    """Keeps a run in a run directory. The first process locks it, and decides what it holds."""

    def __init__(
        self, directory: RunDirectory, runtime: Runtime, steps: int | None, seconds: float
    ) -> None:
        self._runtime, self._writes, self._only_reads = runtime, runtime.hosts.leads, False
        self.directory, self.every_steps, self._every_seconds = directory, steps, seconds
        self._experiment: Callable[[], Experiment] = dict
        self._changes: list[dict[str, Any]] = []
        self._last_record, self._last_time = "", time.perf_counter()
        self._lacks_frozen, self._shown = False, 0.0

    def latest(self) -> Checkpoint | None:
        return self.directory.latest() if self.directory.setup() is not None else None

    def begin(
        self, saved: Checkpoint | None, experiment: Callable[[], Experiment], start: Resumed
    ) -> dict[str, list[Row]]:
        """Return the saved tables. Nothing is written before this, so a refusal loses nothing."""
        self._experiment, self._changes = experiment, start.changes
        self._only_reads = start.only_reads
        self._writes &= not start.only_reads
        self._last_record = _untimed(saved.record) if saved and not start.applies_changes else ""
        tables = self.directory.tables(saved) if saved else {}
        self._lacks_frozen = saved is not None and saved.lacks_frozen()
        if not start.only_reads:
            self.directory.begin(saved)
        return tables

    def append(self, table: str, row: Row) -> None:
        if self._writes:
            self.directory.journals[table].waiting.append(row)

    def replace_last(self, table: str, row: Row) -> None:
        if self._writes:
            with writing(self.directory.path):
                self.directory.journals[table].replace_last(row)
            self.show_rows()

    def show_rows(self) -> None:
        """Let readers see the latest rows. In a bucket, those wait for the next save."""
        if self.directory.path.appends_in_place:
            self.directory.flush()
        self._shown = time.perf_counter()

    def note_error(self, message: str) -> None:
        """The run has failed where it cannot be saved, so its last checkpoint stands."""
        if self._writes:
            self.directory.amend_outcome({"stop_reason": "error", "error": message})

    def is_due(self, step: int) -> bool:
        self.directory.wait(block=False)
        if time.perf_counter() - self._shown >= _SHOW_SECONDS:
            self.show_rows()
        on_step = self.every_steps is not None and step % self.every_steps == 0
        late = time.perf_counter() - self._last_time >= self._every_seconds
        return any(self._runtime.hosts.exchange(on_step or late))

    def save(
        self,
        now: Boundary,
        stopper: Stopper,
        extensions: Sequence[Extension],
        more: dict[str, Any],
        outcome: dict[str, Any],
    ) -> None:
        """``more`` holds the JSON values of the run's other parts."""
        if self._lacks_frozen and (self._runtime.hosts.leads or self._runtime.splits_among_hosts):
            self.directory.store_frozen(_frozen(now))  # also for a run that has nothing to save
        if self._only_reads:
            return
        notes = {each.name: each.notes for each in extensions if each.notes}
        own = dataclasses.asdict(now.position) | {"notes": notes, "best_step": stopper.best_step}
        record: dict[str, Any] = {"position": own | more, "outcome": outcome}
        record |= {"experiment": self._experiment(), "changes": self._changes}
        tree = {"state": now.state, "stopping": stopper.state, "best": stopper.best}
        if outcome["model"] == "evaluated":
            tree["evaluated"] = now.model.params
        # A finished run that is called again has nothing new.
        if self._runtime.hosts.exchange(_untimed(record) != self._last_record)[0]:
            self._write(now, tree | {EXTENSIONS: {e.name: e.arrays() for e in extensions}}, record)
        self._last_record, self._last_time = _untimed(record), time.perf_counter()

    def _write(self, now: Boundary, tree: PyTree, record: dict[str, Any]) -> None:
        """Save in the background, unless that would take a copy of a large state or of shards."""
        training, runtime = now.training, self._runtime
        frozen = _frozen(now)
        is_split = bool(runtime.placement.split)
        waits = runtime.splits_among_hosts or (
            training.donates and (is_split or runtime.placement.platform == "cpu")
        )
        if not waits and (training.donates or runtime.hosts.size > 1):
            tree = _on_host(tree, frozen)
        if self._writes or runtime.splits_among_hosts:
            self.directory.save(tree, frozen, record)
            self.directory.wait(block=waits)


def _frozen(now: Boundary) -> list[jax.Array]:
    constant = now.training.constant_arrays(now.state)
    return list({id(array): array for array in constant if is_large(array)}.values())


def _on_host(tree: PyTree, frozen: list[jax.Array]) -> PyTree:
    """An array that appears twice is fetched once, and frozen ones are left where they are."""
    fetched: dict[int, Any] = {id(leaf): leaf for leaf in frozen}
    for leaf in jax.tree.leaves(tree):
        if id(leaf) not in fetched:
            fetched[id(leaf)] = np.array(key_as_numbers(leaf))
    return jax.tree.map(lambda leaf: fetched[id(leaf)], tree)


def _untimed(record: dict[str, Any]) -> str:
    position = record["position"] | {"seconds": None, "train_seconds": None}
    return json.dumps([position, record["outcome"]], sort_keys=True)
