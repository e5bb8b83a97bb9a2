"""Turn the paths that users name into locations, and failed writes into one kind of error."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxtrain.store.bucket import Bucket
from jaxtrain.store.errors import RunDirectoryError, SaveError
from jaxtrain.store.local import Local
from jaxtrain.store.location import Location


def locate(path: str | os.PathLike[str]) -> Location:
    """Return a local path with ``~`` expanded, or a place in a bucket. It touches neither."""
    text = os.fspath(path)
    if text.startswith("gs://"):
        return Bucket.of(text)
    if text.startswith("gs:/"):
        raise ValueError(
            f"{text!r} is a URL from which pathlib has dropped a slash. Pass a string, as in "
            f"'gs://{text[4:]}'."
        )
    if text.startswith("s3:/"):
        raise ValueError(
            f"{text!r} is a URL in S3, where Orbax cannot commit a checkpoint: it would rename a "
            f"folder, which S3 does not do atomically. Use gs://, or a local folder that you copy."
        )
    if re.match(r"[A-Za-z][\w+.-]+:/", text) or "://" in text:
        raise ValueError(
            f"{text!r} is a URL, and jaxtrain writes only to gs:// and to local or mounted paths. "
            f"Write to a local folder, and copy that."
        )
    return Local(Path(text).expanduser())


def write_json(file: Location, value: Any) -> None:
    file.write(json.dumps(value, indent=1).encode())


@contextlib.contextmanager
def writing(path: Location) -> Iterator[None]:
    """Turn the failure of a write under ``path`` into a ``SaveError``."""
    try:
        yield
    except (RunDirectoryError, SaveError):
        raise
    except (OSError, ValueError, RuntimeError) as error:  # TensorStore raises the last two
        cause = str(error).partition("\n")[0][:300]
        raise SaveError(
            f"Could not write to {path} ({cause}). Earlier checkpoints are intact: check the free "
            f"space and the permissions, and repeat the call. This error's .result holds the run "
            f"so far."
        ) from error
