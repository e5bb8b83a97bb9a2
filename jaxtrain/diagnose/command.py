"""The command line: ``jaxtrain report RUN_DIR...``."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator, Sequence

from jaxtrain.driver.load import load_history
from jaxtrain.report import page
from jaxtrain.store.files import locate
from jaxtrain.store.location import Location
from jaxtrain.study import manifest

_DEPTH = 3  # how many folders down runs are looked for


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("jaxtrain")
    report = parser.add_subparsers(required=True).add_parser(
        "report",
        help="write one HTML page about runs or a study",
        description="Write one self-contained HTML page about runs, finished or not, or a study",
    )
    report.add_argument(
        "directories",
        nargs="+",
        metavar="RUN_DIR",
        help="a run, a study, or a folder that holds runs, local or under gs://",
    )
    report.add_argument(
        "-o", "--output", default="report.html", help="the page to write (report.html)"
    )
    given = parser.parse_args(arguments)
    # This reads files only, and must not take an accelerator's memory from a run in progress.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        print(page.write(given.output, _page([locate(path) for path in given.directories])))
    except (ValueError, OSError, ImportError) as error:
        parser.exit(1, f"jaxtrain: {error}\n")


def _page(named: list[Location]) -> str:
    folders = list(dict.fromkeys(path for each in named for path in _found_in(each)))
    studies = [path for path in folders if _is_study(path)]
    runs = [path for path in folders if path not in studies]
    if len(folders) == len(studies) == 1:
        return page.of_study(manifest.read(studies[0]))
    if studies and (not runs or set(studies) & set(named)):
        raise ValueError(
            f"Each study needs a page of its own, so name only one of these: "
            f"{', '.join(map(str, studies))}"
        )
    for study in studies:
        print(
            f"jaxtrain: {study} is a study, and is left out. To report on it, give it as the only "
            f"directory.",
            file=sys.stderr,
        )
    page.check_run_count(len(runs))
    names = [path.absolute(follow_links=True).name for path in runs]
    names = names if len(set(names)) == len(names) else list(map(str, runs))
    return page.of_runs(dict(zip(names, map(load_history, runs), strict=True)))


def _found_in(folder: Location) -> list[Location]:
    """The runs and studies under a folder. If there are none, loading it will say so."""
    return list(_search(folder, _DEPTH)) or [folder]


def _search(folder: Location, depth: int) -> Iterator[Location]:
    if (folder / "run.json").is_file() or _is_study(folder):
        yield folder
    elif depth:
        for inner in (path for path in folder.children() if path.name[0] != "."):
            with contextlib.suppress(PermissionError):
                yield from _search(inner, depth - 1)


def _is_study(folder: Location) -> bool:
    return (folder / manifest.NAME).is_file()
