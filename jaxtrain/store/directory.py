"""The run directory: its layout, its lock, and saving to it in the background.

    run.json           the format version, the set-up and the versions of the libraries
    history.jsonl      one row an epoch
    validations.jsonl  one row a validation
    checkpoints/<n>/   the last two checkpoints, numbered in the order of saving
    frozen/<digest>/   the large arrays that training does not change, stored once

``run.json`` appears once the first checkpoint is whole. So a directory without it holds no
training, and one with it but without a checkpoint is damaged.
"""

import contextlib
import errno
import importlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from jaxtrain.core.errors import warn
from jaxtrain.core.pytrees import PyTree
from jaxtrain.store import checkpoint, items
from jaxtrain.store.checkpoint import FORMAT, Checkpoint, Entry
from jaxtrain.store.errors import RunDirectoryError
from jaxtrain.store.files import local_path, write_json, writing
from jaxtrain.store.journal import Journal, Row

TABLES = ("history", "validations")
_KEPT = 2


class RunDirectory:
    """Reads a run directory. Writing needs ``with directory.locked():``."""

    def __init__(self, path: str | os.PathLike[str], together: bool = False) -> None:
        """``together`` says that every process takes part in a save, each with its shards."""
        self._together = together
        self.path = local_path(path).absolute()
        items.import_orbax()
        self.journals = {name: Journal(self.path / f"{name}.jsonl") for name in TABLES}
        self._manifest, self._checkpoints = self.path / "run.json", self.path / "checkpoints"
        self._marker = self._checkpoints / ".jaxtrain"  # says whose the files are, before run.json
        is_member = (
            self.path.parent.name == "members" and (self.path.parents[1] / "study.json").exists()
        )
        self._frozen_folder = (self.path.parents[1] if is_member else self.path) / "frozen"
        self._frozen: tuple[Sequence[Any], dict[int, Entry]] | None = None
        self._saver = ThreadPoolExecutor(1, "jaxtrain-save")
        self._pending: Future[None] | None = None

    @contextlib.contextmanager
    def locked(self) -> Iterator["RunDirectory"]:
        """The operating system frees the lock when its process dies, however it dies."""
        import filelock

        if self.path.is_file():
            raise RunDirectoryError(f"run_dir {self.path} is a file. Name a directory.")
        if (self.path / "study.json").exists():
            raise RunDirectoryError(
                f"{self.path} holds a study, which jt.sweep saved. Give this run another run_dir."
            )
        self.path.mkdir(parents=True, exist_ok=True)
        held: Any = contextlib.nullcontext()
        try:
            lock = filelock.FileLock(self.path / "lock", fallback_to_soft=False)
            held = lock.acquire(blocking=False)
        except filelock.Timeout:
            raise RunDirectoryError(
                f"{self.path} is locked: another process is using it. Wait for that run to end, "
                f"or use another run_dir."
            ) from None
        except OSError as error:  # a plain file for a lock would outlive its owner's machine
            if error.errno != errno.ENOSYS:
                raise
            warn(f"The file system of {self.path} has no locks. Let only one run use it at a time.")
        with held, self._saver:
            yield self

    def setup(self) -> dict[str, Any] | None:
        """The set-up that the run began with, or None if no run has begun here."""
        if not self._manifest.exists():
            if any(self._numbers()):
                raise RunDirectoryError(
                    f"{self.path} holds checkpoints but no run.json, so it is damaged or is not a "
                    f"jaxtrain run. Restore that file, or use another run_dir."
                )
            return None
        try:
            manifest = json.loads(self._manifest.read_bytes())
            checkpoint.check_format(manifest["format"], self.path)
            return dict(manifest["setup"])
        except RunDirectoryError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise RunDirectoryError(
                f"{self._manifest} is damaged or is not from jaxtrain ({error}). Restore it, or "
                f"use another run_dir."
            ) from error

    def versions(self) -> dict[str, str]:
        """Of the libraries that the run began with."""
        return dict(json.loads(self._manifest.read_bytes()).get("versions", {}))

    def latest(self) -> Checkpoint:
        """The last checkpoint whose save was completed."""
        numbers = [n for n in self._numbers() if items.is_committed(self._checkpoints / str(n))]
        repair = "Restore it from a copy, or use another run_dir."
        if not numbers:
            raise RunDirectoryError(
                f"{self.path} is damaged: its checkpoints are gone, or lack their commit marker, "
                f"the file commit_success.txt. {repair}"
            )
        if len(numbers) > 1:
            repair = f"Delete it to resume from the one before, {numbers[-2]}."
        saved = checkpoint.read(self._checkpoints / str(numbers[-1]), repair)
        return saved if saved.format == FORMAT else checkpoint.upgraded(saved, self.setup() or {})

    def tables(self, saved: Checkpoint, beyond: bool = False) -> dict[str, list[Row]]:
        """The rows as of a checkpoint; with ``beyond``, also those written since."""
        marks = saved.record["journals"]
        return {name: each.read(marks[name], beyond=beyond) for name, each in self.journals.items()}

    def begin(self, saved: Checkpoint | None) -> None:
        """Clear away what was written after ``saved``, once the run is known to be the same."""
        folders = [self._checkpoints / str(number) for number in self._numbers()]
        foreign = [folder for folder in folders if not items.looks_written(folder)]
        if saved is None and not self._marker.exists():
            tables = [j.path for j in self.journals.values() if j.path.exists()]
            foreign = [path for path in tables if path.stat().st_size] + folders
            foreign += self._checkpoints.glob(items.DRAFTS)
        if foreign:
            raise RunDirectoryError(
                f"{foreign[0]} is not from a jaxtrain run. Move it, or use another run_dir."
            )
        with writing(self.path):
            self._checkpoints.mkdir(exist_ok=True)
            if saved is None:
                self._marker.touch()
            for name, journal in self.journals.items():
                journal.rewind(saved.record["journals"][name] if saved else [0, 0])
            later = [f for f in folders if saved is None or int(f.name) > int(saved.path.name)]
            for path in [*self._checkpoints.glob(items.DRAFTS), *later]:
                shutil.rmtree(path)

    def save(
        self,
        tree: PyTree,
        frozen: Sequence[Any],
        record: Mapping[str, Any],
        setup: Mapping[str, Any],
    ) -> None:
        """Start a save and return. ``frozen`` lists the arrays of ``tree`` to store only once."""
        self.wait()
        marks = {name: journal.mark() for name, journal in self.journals.items()}
        record = json.loads(json.dumps({**record, "journals": marks}))
        self._pending = self._saver.submit(self._save, tree, frozen, record, setup)

    def wait(self, block: bool = True) -> None:
        """Raise the failure of the save in progress, if it has failed."""
        if self._pending is not None and (block or self._pending.done()):
            pending, self._pending = self._pending, None
            pending.result()

    def _save(
        self,
        tree: PyTree,
        frozen: Sequence[Any],
        record: Mapping[str, Any],
        setup: Mapping[str, Any],
    ) -> None:
        """An array that a callback puts in a frozen one's place goes into each checkpoint."""
        leads, earlier = not self._together or jax.process_index() == 0, self._numbers()
        with writing(self.path):
            for journal in self.journals.values() if leads else ():
                journal.sync()
            if self._frozen is None:
                places = self._frozen_folder, self._checkpoints
                self._frozen = frozen, checkpoint.write_once(*places, list(frozen), self._together)
            path = self._checkpoints / str(max(earlier, default=-1) + 1)
            checkpoint.write(path, tree, record, self._frozen[1], self._together)
            if leads and not self._manifest.exists():
                write_json(
                    self._manifest, {"format": FORMAT, "setup": setup, "versions": versions()}
                )
                self._marker.unlink()
            for number in earlier[: 1 - _KEPT] if leads else ():
                shutil.rmtree(self._checkpoints / str(number))

    def _numbers(self) -> list[int]:
        return sorted(int(p.name) for p in self._checkpoints.glob("*") if p.name.isdecimal())


def versions() -> dict[str, str]:
    names = ("jaxtrain", "jax", "optax", "numpy")
    return {name: importlib.import_module(name).__version__ for name in names}
