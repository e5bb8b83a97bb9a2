"""Callbacks that write what a run measures to a terminal or a file."""

import csv
import io
import math
import os
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxtrain.core.factories import factory
from jaxtrain.core.pytrees import PyTree, named_leaves, widen
from jaxtrain.driver.callbacks.events import Callback, Event, Traits
from jaxtrain.driver.progress import format_values
from jaxtrain.store.files import locate, writing
from jaxtrain.store.local import Local

Magnitudes = dict[str, dict[str, float]]


def _to_stderr(line: str) -> None:
    if jax.process_index() == 0:
        print(line, file=sys.stderr, flush=True)


@factory
def log_periods(every: int = 100, write: Callable[[str], Any] = _to_stderr) -> Callback:
    """Make a callback that prints the mean loss, terms and metrics at regular intervals.

    Each line shows the means over the epoch so far, and those over the steps since the last line.

    Args:
        every: The number of steps between lines.
        write: A function that receives each line. The default prints it to standard error.

    >>> callbacks = [jt.callbacks.log_periods(500)]
    """

    def on_step(event: Event) -> None:
        running, current = format_values(event.running), format_values(event.period)
        write(f"epoch {event.epoch}  step {event.step}  running: {running}  current: {current}")

    return Callback(
        on_step=on_step,
        every=every,
        name="log_periods",
        traits=Traits(needs_previous_state=False, observes=True),
    )


@factory
def parameter_statistics(
    every: int = 100, report: Callable[[int, Magnitudes], Any] | None = None
) -> Callback:
    """Make a callback that reports the magnitude of each parameter array and of its gradient.

    The statistics are ``value_mean``, ``value_max``, ``gradient_mean`` and ``gradient_max``. They
    are taken over the absolute values of the parameter after a step, and of that step's gradient.

    Args:
        every: The number of steps between reports.
        report: A function ``report(step, statistics)``, where ``statistics`` maps the path of each
            parameter to a dict of its four numbers. The default prints them to standard error.

    >>> callbacks = [jt.callbacks.parameter_statistics(1000)]
    """

    def on_step(event: Event) -> None:
        sizes = jax.device_get(_sizes(event.state.params, event.gradients()))
        statistics = {path: {k: float(v) for k, v in row.items()} for path, row in sizes.items()}
        if report is not None:
            report(event.step, statistics)
            return
        for path, row in statistics.items():
            _to_stderr(f"step {event.step}  {path}  {format_values(row)}")

    return Callback(
        on_step=on_step, every=every, name="parameter_statistics", traits=Traits(observes=True)
    )


@jax.jit
def _sizes(params: PyTree, grads: PyTree) -> dict[str, dict[str, jax.Array]]:
    sizes: dict[str, dict[str, jax.Array]] = {}
    for kind, tree in {"value": params, "gradient": grads}.items():
        for path, array in named_leaves(widen(tree)).items():
            row = sizes.setdefault(path, {})
            row[f"{kind}_mean"] = jnp.abs(array).mean()
            row[f"{kind}_max"] = jnp.abs(array).max(initial=0)
    return sizes


@factory
def csv_log(path: str | os.PathLike[str]) -> Callback:
    """Make a callback that appends each finished epoch's row of the history to a CSV file.

    No row is ever removed, and a resumed run does not repeat a row that it wrote before it was
    interrupted. Columns that other callbacks add to ``event.logs`` are written too.

    Args:
        path: The file to append to, which is created if necessary. Several runs may use the same
            file if they have the same columns.

    >>> callbacks = [jt.callbacks.csv_log("runs/history.csv")]
    """
    if not isinstance(local := locate(path), Local):
        raise ValueError(
            f"{local} is a URL, and csv_log appends each row, which a bucket cannot. Log to a "
            f"local file, or read the history with jt.load(run_dir)."
        )
    file, written = local.path, list[dict[str, str]]()
    last: dict[str, int] = {}  # the step of the last row written, and its place in the file

    def append(cells: list[Any], event: Event) -> None:
        with writing(local), file.open("a", newline="", encoding="utf-8") as stream:
            csv.writer(stream).writerow(cells)
        event.memory["bytes"] = file.stat().st_size

    def untimed(row: Iterable[tuple[str, Any]]) -> dict[str, str]:
        cells = {name: str(cell) for name, cell in row if name not in ("seconds", "train_seconds")}
        return {name: cell for name, cell in cells.items() if cell != "nan"}

    def on_train_begin(event: Event) -> None:
        last.clear()
        header = list(map(_heading, event.columns))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
        content = file.read_bytes()
        stored = next(_rows_of(content), None)
        if stored is None:
            append(header, event)
        elif not _is_same_table(stored, header, event.resumed):
            raise ValueError(f"{file} has the columns {stored}, not {header}. Log to a new file.")
        mark = event.memory.setdefault("bytes", len(content))
        if stored and not content.endswith(b"\n"):  # a line that a kill cut short
            append([], event)
        rows = _rows_of(content[mark:]) if event.resumed else ()
        written[:] = [untimed(zip(stored or header, row, strict=False)) for row in rows]

    def on_epoch_end(event: Event) -> None:
        row = {_heading(name): event.logs[name] for name in event.columns}
        with writing(local):
            file.touch()
            if (last.get("step"), last.get("end")) == (event.step, file.stat().st_size):
                os.truncate(file, last.pop("start"))  # the row has gained a column
            if untimed(row.items()) not in written:
                header, start = _widened(file, list(row)), file.stat().st_size
                append([row.get(name, math.nan) for name in header], event)
                last.update(step=event.step, start=start, end=file.stat().st_size)

    return Callback(
        on_train_begin=on_train_begin,
        on_epoch_end=on_epoch_end,
        name=f"csv_log {file.name}",
        writes=True,
        traits=Traits(writes_history=True),
    )


def _heading(name: str) -> str:
    """A leading quote keeps a spreadsheet from reading a name as a formula."""
    return f"'{name}" if name.lstrip()[0] in "=+-@" else name


def _is_same_table(stored: list[str], header: list[str], resumed: bool) -> bool:
    """Either may have more columns at its end: the learning rate, or those that callbacks add."""
    shared = min(len(stored), len(header))
    is_history = "train/task" in stored
    return is_history and (
        stored[:shared] == header[:shared] or (resumed and {*header} <= {*stored})
    )


def _widened(file: Path, names: list[str]) -> list[str]:
    """The file's columns, once it has all of these. Its earlier rows have NaN in new ones."""
    file.touch()
    with file.open("rb") as stream:
        header = next(_rows_of(stream.readline()), [])
    if not (more := [name for name in names if name not in header]):
        return header
    rows, text = list(_rows_of(file.read_bytes()))[1:], io.StringIO(newline="")
    csv.writer(text).writerows([header + more, *(row + ["nan"] * len(more) for row in rows)])
    Local(file.resolve()).write(text.getvalue().encode())
    return header + more


def _rows_of(content: bytes) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(content.decode("utf-8-sig", "replace"), newline=""))


@factory
def tensorboard(directory: str | os.PathLike[str], every: int | None = None) -> Callback:
    """Make a callback that writes the history and each validation to TensorBoard, by step.

    It needs the ``tensorboard`` extra.

    Args:
        directory: The directory for TensorBoard's event files.
        every: If given, the callback also writes the means over each interval of this many steps,
            with names that begin with ``period/``.

    >>> callbacks = [jt.callbacks.tensorboard("runs/board", every=100)]
    """
    try:
        from tensorboardX import FileWriter
        from tensorboardX.proto import event_pb2, summary_pb2
    except ImportError as error:
        raise ImportError(
            "tensorboard() needs tensorboardX. Install it with: pip install tensorboardX"
        ) from error
    writers: list[FileWriter] = []
    steps: dict[str, int] = {}  # at which each tag was last written
    folder = str(directory if "://" in str(directory) else locate(directory))  # it takes URLs

    def close(event: Event) -> None:
        while writers:
            writers.pop().close()

    def on_train_begin(event: Event) -> None:
        close(event)
        steps.clear()
        # tensorboardX names a file by the second, and overwrites one of the same name.
        own = event.memory.setdefault("run", uuid.uuid4().hex[:8])
        writers.append(FileWriter(folder, filename_suffix=f".{uuid.uuid4().hex[:8]}.{own}"))
        files = list(Path(folder).glob("*tfevents*"))
        if event.resumed and files and all(file.suffix == f".{own}" for file in files):
            # This hides what a killed run wrote after its checkpoint, as it would any other run's.
            restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
            writers[0].add_event(event_pb2.Event(session_log=restart), event.step + 1)

    def write(values: dict[str, float], step: int, prefix: str = "") -> None:
        for name, value in values.items():
            if name != "step" and math.isfinite(value) and steps.get(prefix + name) != step:
                steps[prefix + name] = step
                # add_scalar would rewrite the tag, and so merge acc@1 with acc 1.
                point = summary_pb2.Summary.Value(tag=prefix + name, simple_value=value)
                writers[0].add_summary(summary_pb2.Summary(value=[point]), step)
        writers[0].flush()  # an error would end the run without on_train_end

    return Callback(
        on_train_begin=on_train_begin,
        on_step=(lambda event: write(event.period, event.step, "period/")) if every else None,
        on_epoch_end=lambda event: write(event.logs, event.step),
        on_train_end=close,
        every=1 if every is None else every,
        name="tensorboard",
        writes=True,
        traits=Traits(needs_previous_state=False, writes_history=True, write_validation=write),
    )
