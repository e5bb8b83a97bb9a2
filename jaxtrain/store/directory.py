"""The run directory: its layout, its lock, and saving to it in the background.

    run.json           the format version, the set-up and the versions of the libraries
    history.jsonl      one row an epoch
    validations.jsonl  one row a validation
    checkpoints/<n>/   the last two checkpoints, numbered in the order of saving
    frozen/<digest>/   the large arrays that training does not change, stored once

``run.json`` appears once the first checkpoint is whole. So a directory without it holds no
training, and one with it but without a checkpoint is damaged.

Of several processes, only the first looks at what exists, and only it removes anything.
"""

import contextlib
import importlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from jaxtrain.core.pytrees import PyTree
from jaxtrain.devices.hosts import ALONE, Hosts
from jaxtrain.store import checkpoint, items
from jaxtrain.store.checkpoint import FORMAT, Checkpoint, Entry, Repairs
from jaxtrain.store.errors import RunDirectoryError
from jaxtrain.store.files import locate, write_json, writing
from jaxtrain.store.journal import Journal, Row
from jaxtrain.store.lock import locked

TABLES = ("history", "validations")
_KEPT = 2
_FROZEN_REPAIR = (
    "Restore it from a copy, and keep a study's members beside its folder 'frozen'. Or delete what "
    "is left of it and repeat the call that trained the run, which stores those arrays again."
)


class RunDirectory:
    """Reads a run directory. Writing needs ``with directory.locked():``, and then ``begin``."""

    def __init__(
        self, path: str | os.PathLike[str], hosts: Hosts = ALONE, together: bool = False
    ) -> None:
        """All of ``hosts`` read it. With ``together`` each writes its shards in a save."""
        self._hosts = hosts
        self._savers = hosts if together else ALONE
        self.path = locate(path).absolute()
        items.import_orbax()
        self.journals = {name: Journal(self.path, name) for name in TABLES}
        self._manifest, self._checkpoints = self.path / "run.json", self.path / "checkpoints"
        self._marker = self._checkpoints / ".jaxtrain"  # says whose the files are, before run.json
        self._kept: list[int] = []  # the numbers of the checkpoints, once the run has begun
        self._frozen: tuple[Sequence[Any], dict[int, Entry]] | None = None
        self._require_lock: Callable[[], None] = lambda: None
        self._saver = ThreadPoolExecutor(1, "jaxtrain-save")
        self._pending: Future[None] | None = None

    @contextlib.contextmanager
    def locked(self) -> Iterator["RunDirectory"]:
        if self.path.is_file():
            raise RunDirectoryError(f"run_dir {self.path} is a file. Name a directory.")
        if (self.path / "study.json").is_file():
            raise RunDirectoryError(
                f"{self.path} holds a study, which jt.sweep saved. Give this run another run_dir."
            )
        with locked(self.path) as self._require_lock, self._saver:
            yield self

    def setup(self) -> dict[str, Any] | None:
        """The set-up that the run began with, or None if no run has begun here."""
        manifest = self._hosts.from_first(self._read_manifest)
        return manifest and manifest["setup"]

    def versions(self) -> dict[str, str]:
        """Of the libraries that the run began with."""
        return dict((self._hosts.from_first(self._read_manifest) or {}).get("versions", {}))

    def latest(self) -> Checkpoint:
        """The last checkpoint whose save was completed."""
        numbers = self._hosts.from_first(self._committed)
        repair = "Restore it from a copy, or use another run_dir."
        if not numbers:
            raise RunDirectoryError(
                f"{self.path} is damaged: its checkpoints are gone, or lack their commit marker, "
                f"the file commit_success.txt. {repair}"
            )
        if len(numbers) > 1:
            repair = f"Delete it to resume from the one before, {numbers[-2]}."
        path = self._checkpoints / str(numbers[-1])
        saved = checkpoint.read(path, Repairs(repair, _FROZEN_REPAIR), self._hosts)
        return saved if saved.format == FORMAT else checkpoint.upgraded(saved, self.setup() or {})

    def tables(self, saved: Checkpoint, beyond: bool = False) -> dict[str, list[Row]]:
        """The rows as of a checkpoint; with ``beyond``, also those written since."""
        marks, journals = saved.record["journals"], self.journals.items()
        return self._hosts.from_first(
            lambda: {name: each.read(marks[name], beyond=beyond) for name, each in journals}
        )

    def begin(self, saved: Checkpoint | None) -> None:
        """Clear away what was written after ``saved``, once the run is known to be the same."""
        self._kept = self._hosts.from_first(lambda: self._cleared(saved))

    def flush(self) -> None:
        """Write the rows that wait in the journals."""
        with writing(self.path):
            self._require_lock()
            for journal in self.journals.values():
                journal.flush()

    def save(self, tree: PyTree, frozen: Sequence[Any], record: Mapping[str, Any]) -> None:
        """Start a save and return. ``frozen`` lists the arrays of ``tree`` to store only once."""
        self.wait()
        self.flush()
        marks = {name: journal.mark for name, journal in self.journals.items()}
        record = json.loads(json.dumps({**record, "journals": marks}))
        self._pending = self._saver.submit(self._save, tree, frozen, record)

    def store_frozen(self, frozen: Sequence[Any]) -> dict[int, Entry]:
        """Store the frozen arrays once. Any that a callback replaces go into each checkpoint."""
        if self._frozen is None:
            study = self.path.parent.parent
            is_member = self.path.parent.name == "members" and self._savers.from_first(
                (study / "study.json").is_file
            )
            folders = (study if is_member else self.path) / "frozen", self._checkpoints
            with writing(self.path):
                self._frozen = frozen, checkpoint.write_once(*folders, frozen, self._savers)
        return self._frozen[1]

    def amend_outcome(self, changes: Mapping[str, Any]) -> None:
        """Change how the last checkpoint says that the run ended."""
        self.wait()
        self.flush()
        with writing(self.path):
            checkpoint.amend_outcome(self._checkpoints / str(self._kept[-1]), changes)

    def wait(self, block: bool = True) -> None:
        """Raise the failure of the save in progress, if it has failed."""
        if self._pending is not None and (block or self._pending.done()):
            pending, self._pending = self._pending, None
            pending.result()

    def _read_manifest(self) -> dict[str, Any] | None:
        if not self._manifest.is_file():
            if any(self._numbers()):
                raise RunDirectoryError(
                    f"{self.path} holds checkpoints but no run.json, so it is damaged or is not a "
                    f"jaxtrain run. Restore that file, or use another run_dir."
                )
            self.path.require_reachable()
            return None
        try:
            manifest = json.loads(self._manifest.read())
            checkpoint.check_format(manifest["format"], self.path)
            return manifest | {"setup": dict(manifest["setup"])}
        except RunDirectoryError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise RunDirectoryError(
                f"{self._manifest} is damaged or is not from jaxtrain ({error}). Restore it, or "
                f"use another run_dir."
            ) from error

    def _cleared(self, saved: Checkpoint | None) -> list[int]:
        """Do the work of ``begin``, and return the numbers of the checkpoints that are left."""
        inside = list(self._checkpoints.children())
        folders = [path for path in inside if path.name.isdecimal()]
        drafts = [path for path in inside if items.DRAFT in path.name]
        foreign = [folder for folder in folders if not items.looks_written(folder)]
        if saved is None and self._marker not in inside:
            foreign = [j.file for j in self.journals.values() if j.file.content()]
            foreign += folders + drafts
        if foreign:
            raise RunDirectoryError(
                f"{foreign[0]} is not from a jaxtrain run. Move it, or use another run_dir."
            )
        last = int(saved.path.name) if saved else -1
        with writing(self.path):
            self._require_lock()
            if saved is None:
                self._marker.write(b"")
            for name, journal in self.journals.items():
                journal.rewind(saved.record["journals"][name] if saved else [0, 0])
            for path in drafts + [folder for folder in folders if int(folder.name) > last]:
                items.remove(path)
        return sorted(int(folder.name) for folder in folders if int(folder.name) <= last)

    def _save(self, tree: PyTree, frozen: Sequence[Any], record: Mapping[str, Any]) -> None:
        earlier, number = self._kept, max(self._kept, default=-1) + 1
        with writing(self.path):
            for journal in self.journals.values() if self._savers.leads else ():
                journal.sync()
            path = self._checkpoints / str(number)
            checkpoint.write(path, tree, record, self.store_frozen(frozen), self._savers)
            self._kept = [*earlier, number][-_KEPT:]
            if not self._savers.leads:
                return
            self._require_lock()
            if not earlier:
                head = {"format": FORMAT, "setup": record["experiment"]["setup"]}
                write_json(self._manifest, head | {"versions": versions()})
                self._marker.remove()
            for old in earlier[: 1 - _KEPT]:
                items.remove(self._checkpoints / str(old))

    def _numbers(self) -> list[int]:
        return sorted(int(name) for name in self._checkpoints.names() if name.isdecimal())

    def _committed(self) -> list[int]:
        self._checkpoints.require_reachable()
        return [n for n in self._numbers() if items.is_committed(self._checkpoints / str(n))]


def versions() -> dict[str, str]:
    names = ("jaxtrain", "jax", "optax", "numpy")
    return {name: importlib.import_module(name).__version__ for name in names}
