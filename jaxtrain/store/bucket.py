"""Objects in Google Cloud Storage."""

import contextlib
import datetime
import posixpath
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any, Self

from jaxtrain.store.errors import RunDirectoryError
from jaxtrain.store.location import Location


class Bucket(Location):
    """It uses gcsfs, as ``etils.epath`` does, but with no cache of listings, which goes stale."""

    @classmethod
    def of(cls, url: str) -> Self:
        if not re.fullmatch(r"gs://[\w.-]+(/[^][*?#]*)?", url):
            raise ValueError(
                f"{url!r} must have the form gs://bucket/folder, without any of [ ] * ? #, which "
                f"Orbax and gcsfs read as patterns. Choose another name."
            )
        return cls(PurePosixPath(posixpath.normpath(url.removeprefix("gs://"))))

    def __str__(self) -> str:
        return f"gs://{self.path}"

    def read(self) -> bytes:
        with _client() as client:
            return client.cat_file(str(self))

    def write(self, content: bytes) -> None:
        with _client() as client:
            client.pipe_file(str(self), content)

    def modified(self) -> float | None:
        with _client() as client, contextlib.suppress(FileNotFoundError):
            if (info := client.info(str(self)))["type"] == "file":
                return datetime.datetime.fromisoformat(info["updated"]).timestamp()
        return None

    def names(self) -> list[str]:
        with _client() as client, contextlib.suppress(FileNotFoundError):
            paths = map(PurePosixPath, client.ls(str(self), detail=False))
            return sorted({path.name for path in paths if path.parent == self.path})
        return []

    def remove(self) -> None:
        with _client() as client, contextlib.suppress(FileNotFoundError):
            client.rm(str(self), recursive=True)

    @contextlib.contextmanager
    def for_orbax(self) -> Iterator[str]:
        # These arguments give the very client that Orbax uses, through etils.epath.
        with _client(finalize_on_close=True) as client:
            client.invalidate_cache()
            yield str(self)

    def require_reachable(self) -> None:
        """Orbax would create a bucket whose name is misspelt."""
        try:
            with _client() as client:
                client.info(self.path.parts[0])
        except FileNotFoundError:
            raise RunDirectoryError(
                f"The bucket gs://{self.path.parts[0]} does not exist. Correct its name, or "
                f"create it."
            ) from None
        except OSError:  # one may be allowed to use a folder, but not to look at its bucket
            pass


@contextlib.contextmanager
def _client(**options: Any) -> Iterator[Any]:
    """Give a client from fsspec, which keeps one for each set of options, and raise OSErrors."""
    import fsspec

    try:
        from aiohttp import ClientError
        from gcsfs.retry import HttpError
    except ImportError as error:
        raise ImportError("A gs:// path needs gcsfs. Install it with: pip install gcsfs") from error
    try:
        yield fsspec.filesystem("gcs", **options or {"use_listings_cache": False})
    except (HttpError, ClientError) as error:
        raise OSError(str(error)) from error
