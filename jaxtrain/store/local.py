"""Files on a local or mounted file system."""

import contextlib
import errno
import glob
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from jaxtrain.store.errors import RunDirectoryError
from jaxtrain.store.location import Location

# What flock raises on a file system without locks. The last is Linux's internal ENOTSUPP.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, 524)


class Local(Location):
    path: Path
    appends_in_place = True

    def read(self) -> bytes:
        return self.path.read_bytes()

    def write(self, content: bytes) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            draft.write_bytes(content)
            Local(draft).sync()
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)

    def modified(self) -> float | None:
        try:
            status = self.path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return None if stat.S_ISDIR(status.st_mode) else status.st_mtime

    def names(self) -> list[str]:
        try:
            return sorted(os.listdir(self.path))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def remove(self) -> None:
        """What a link points to is left alone."""
        if self.path.is_dir() and not self.path.is_symlink():
            shutil.rmtree(self.path)
        else:
            self.path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def for_orbax(self) -> Iterator[Path]:
        """Orbax takes a path for a glob pattern, and so loses a save under ``mlp_[64]``."""
        path = self.path.absolute()
        path.parent.mkdir(parents=True, exist_ok=True)
        if glob.escape(str(path)) == str(path):
            yield path
            return
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "link").symlink_to(path.parent)
            yield Path(folder, "link", path.name)

    def require_reachable(self) -> None:
        for path in (self.path, *self.path.parents):
            if path.is_symlink() and not path.exists():
                raise RunDirectoryError(
                    f"{path} is a link to {path.readlink()}, which does not exist. Mount or "
                    f"restore that folder, or point the link to where it is now."
                )

    def append(self, content: bytes, size: int) -> bool:
        with self.path.open("ab") as file:
            if is_expected := file.tell() == size:
                file.write(content)
        return is_expected

    def truncate(self, size: int) -> None:
        with self.path.open("ab") as file:
            file.truncate(size)

    def sync(self) -> None:
        with self.path.open("ab") as file:
            os.fsync(file.fileno())

    def system_lock(self) -> contextlib.AbstractContextManager[Any] | None:
        import filelock

        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:  # filelock's own fallback, a plain file, would outlive its owner's machine
            return filelock.FileLock(self.path, fallback_to_soft=False).acquire(blocking=False)
        except filelock.Timeout:
            raise BlockingIOError from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
        return None

    def absolute(self, follow_links: bool = False) -> Self:
        return type(self)(self.path.resolve() if follow_links else self.path.absolute())

    def as_path(self) -> Path:
        return self.path
