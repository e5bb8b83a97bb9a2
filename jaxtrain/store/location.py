"""What jaxtrain needs of a place that stores files.

A kind of storage is a subclass with seven short methods, and a line in ``files.locate``.
"""

import abc
import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any, ClassVar, Self


@dataclasses.dataclass(frozen=True)
class Location(abc.ABC):
    """A file or a folder. A folder exists for as long as it holds a file, and is never renamed.

    Attributes:
        appends_in_place: Whether ``append`` is cheap. If not, it rewrites the file.
    """

    path: PurePath

    appends_in_place: ClassVar[bool] = False

    @abc.abstractmethod
    def read(self) -> bytes:
        """Return the file's content, or raise ``FileNotFoundError``."""

    @abc.abstractmethod
    def write(self, content: bytes) -> None:
        """Replace the file. A reader finds the old content or the new, never a part."""

    @abc.abstractmethod
    def modified(self) -> float | None:
        """Return when the file was written, by the storage's clock, or None if there is no file."""

    @abc.abstractmethod
    def names(self) -> list[str]:
        """Return the sorted names in the folder as they are now, or none if there is no folder."""

    @abc.abstractmethod
    def remove(self) -> None:
        """Remove the file or the whole folder, if there is one."""

    @abc.abstractmethod
    def for_orbax(self) -> contextlib.AbstractContextManager[Any]:
        """Give the path under which Orbax can write or read this folder."""

    @abc.abstractmethod
    def require_reachable(self) -> None:
        """Raise a ``RunDirectoryError`` if the way here leads through something that is gone."""

    def append(self, content: bytes, size: int) -> bool:
        """Add to the file if it has ``size`` bytes, and return whether it had."""
        if is_expected := len(old := self.content()) == size:
            self.write(old + content)
        return is_expected

    def truncate(self, size: int) -> None:
        """Keep the first bytes of the file, which is created if necessary."""
        self.write(self.content()[:size])

    def sync(self) -> None:  # noqa: B027
        """Make what was appended survive a loss of power."""

    def system_lock(self) -> contextlib.AbstractContextManager[Any] | None:
        """Take a lock that ends with this process, or return None if the storage has none.

        It raises ``BlockingIOError`` if another process has the lock.
        """
        return None

    def absolute(self, follow_links: bool = False) -> Self:
        return self

    def as_path(self) -> Path:
        """Return it for a user. A URL becomes an ``etils.epath.Path``, which acts like a Path."""
        from etils import epath

        return epath.Path(str(self))

    def content(self) -> bytes:
        """Return the file's content, which is empty if there is no file."""
        try:
            return self.read()
        except FileNotFoundError:
            return b""

    def is_file(self) -> bool:
        return self.modified() is not None

    def children(self) -> Iterator[Self]:
        return (self / name for name in self.names())

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> Self:
        return type(self)(self.path.parent)

    def __truediv__(self, relative: str) -> Self:
        path = self.path
        for name in relative.split("/"):
            path = path.parent if name == ".." else path / name
        return type(self)(path)

    def __str__(self) -> str:
        return str(self.path)

    def __fspath__(self) -> str:
        return str(self)
