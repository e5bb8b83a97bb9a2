"""A study's directory: ``study.json``, and a run directory for each member under ``members``."""

import hashlib
import json
from pathlib import Path
from typing import Any

from jaxtrain.driver.load import load_history
from jaxtrain.store.checkpoint import check_format
from jaxtrain.store.errors import RunDirectoryError
from jaxtrain.store.files import write_json
from jaxtrain.store.location import Location
from jaxtrain.study.results import Member, Study

NAME = "study.json"
# Of this file; the members have their own. A study without folds has format 1. In format 2, a fold
# has inner rows only on request, and they are drawn at random. A study keeps its format.
FORMAT = 3


def member_path(directory: Location, member: Member) -> Location:
    """Name a run by its point, seed and fold, so that a study may grow or be reordered."""
    point = {k: float(v) if type(v) is int else v for k, v in member.point.items()}
    try:
        text = json.dumps(point, sort_keys=True)
    except TypeError:
        raise TypeError(
            f"With run_dir, each run's directory is named after its settings, so {member.point} "
            f"may hold only numbers, text and lists. Sweep over a name, and look the object up in "
            f"build."
        ) from None
    digest = hashlib.blake2s(text.encode(), digest_size=8).hexdigest()
    fold = "" if member.fold is None else f"-fold{member.fold}"
    return directory / "members" / f"{digest}-{member.seed}{fold}"


def has_runs(directory: Location) -> bool:
    """Whether it holds a study of which some member has been saved."""
    runs = (directory / "members").children()
    return (directory / NAME).is_file() and any((run / "run.json").is_file() for run in runs)


def format_of(directory: Location) -> int:
    """Return the format of the study that a call would continue, or else the present one."""
    return _opened(directory)["format"] if has_runs(directory) else FORMAT


def begin(directory: Location, members: list[Member]) -> None:
    """Check the call against a stored study, whose list stays until no member can refuse it."""
    directory.require_reachable()
    if (directory / "run.json").is_file():
        raise RunDirectoryError(f"{directory} holds a single run. Give the study another run_dir.")
    if has_runs(directory):
        _require_same_folds(directory, _opened(directory).get("folds", []), _checksums(members))
    else:
        write(directory, members)


def write(directory: Location, members: list[Member]) -> None:
    paths, folds = [member_path(directory, member).name for member in members], _checksums(members)
    listed = [
        {"point": m.point, "seed": m.seed, "path": path, "error": m.error and str(m.error)}
        | ({"fold": m.fold} if folds else {})
        for m, path in zip(members, paths, strict=True)
    ]
    head = {"format": format_of(directory), "folds": folds} if folds else {"format": 1}
    write_json(directory / NAME, head | {"members": listed})


def read(directory: Location) -> Study:
    """Each result is a ``SavedRun`` without its parameters, and each error its message."""
    members = []
    for entry in _opened(directory)["members"]:
        path = directory / "members" / Path(entry["path"]).name
        result = load_history(path) if (path / "run.json").is_file() else None
        point, seed, fold = entry["point"], entry["seed"], entry.get("fold")
        members.append(Member(point, seed, None, result, entry["error"], fold=fold))
    return Study(members)


def _checksums(members: list[Member]) -> list[int]:
    return [split.checksum() for split in dict.fromkeys(m.split for m in members) if split]


def _require_same_folds(directory: Location, then: list[int], now: list[int]) -> None:
    """Refuse other folds, on which a saved model would be scored on its own training rows."""
    if then == now:
        return
    change = f"has {len(then) or 'no'} folds, and this call has {len(now) or 'none'}"
    if len(then) == len(now):
        change = "had other rows in its folds"
    raise RunDirectoryError(
        f"The study in {directory} {change}. Pass the same data, folds, inner and key as then, or "
        f"use another run_dir. A splitter that shuffles needs a fixed random_state."
    )


def _opened(directory: Location) -> dict[str, Any]:
    try:
        manifest = json.loads((directory / NAME).read())
        version, members = int(manifest["format"]), list(manifest["members"])
    except (ValueError, KeyError, TypeError) as error:
        raise RunDirectoryError(
            f"{directory / NAME} is damaged ({error}). Delete it and repeat the sweep: the runs "
            f"that it has saved are kept."
        ) from error
    check_format(version, directory, FORMAT)
    return manifest | {"format": version, "members": members}
