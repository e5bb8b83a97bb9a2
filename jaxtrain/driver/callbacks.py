"""Ready-made callbacks. They use nothing that your own cannot."""

import csv
import math
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxtrain.core.arguments import check_choice, check_count, check_number
from jaxtrain.core.model import Model
from jaxtrain.core.state import TrainState
from jaxtrain.core.trainer import Trainer
from jaxtrain.core.trees import PyTree, named_leaves, widen
from jaxtrain.driver.events import Callback, Event
from jaxtrain.driver.load import restore_model
from jaxtrain.driver.progress import format_values
from jaxtrain.store import checkpoint

__all__ = [
    "csv_log",
    "load_snapshots",
    "log_periods",
    "parameter_statistics",
    "reduce_on_plateau",
    "snapshots",
    "tensorboard",
]

Statistics = dict[str, dict[str, float]]


def _to_stderr(line: str) -> None:
    if jax.process_index() == 0:
        print(line, file=sys.stderr, flush=True)


def log_periods(every: int = 100, write: Callable[[str], Any] = _to_stderr) -> Callback:
    """Every so many steps, write the means over the epoch so far and over those steps.

    >>> callbacks = [jt.callbacks.log_periods(500)]
    """

    def on_step(event: Event) -> None:
        running, current = format_values(event.running), format_values(event.period)
        write(f"epoch {event.epoch}  step {event.step}  running: {running}  current: {current}")

    return Callback(on_step=on_step, every=every, name="log_periods")


def parameter_statistics(
    every: int = 100, report: Callable[[int, Statistics], Any] | None = None
) -> Callback:
    """Every so many steps, size up each parameter after the update and its gradient before it.

    ``report(step, statistics)`` gets ``value_mean``, ``value_max``, ``gradient_mean`` and
    ``gradient_max`` of the absolute values, by parameter path. By default they are printed.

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

    return Callback(on_step=on_step, every=every, name="parameter_statistics")


@jax.jit
def _sizes(params: PyTree, grads: PyTree) -> dict[str, dict[str, jax.Array]]:
    sizes: dict[str, dict[str, jax.Array]] = {}
    for kind, tree in {"value": params, "gradient": grads}.items():
        for path, array in named_leaves(widen(tree)).items():
            row = sizes.setdefault(path, {})
            row[f"{kind}_mean"] = jnp.abs(array).mean()
            row[f"{kind}_max"] = jnp.abs(array).max(initial=0)
    return sizes


def reduce_on_plateau(
    monitor: str = "valid/task",
    mode: Literal["min", "max"] | None = None,
    *,
    factor: float = 0.1,
    patience: int = 10,
    min_delta: float = 0.0,
    min_scale: float = 0.0,
) -> Callback:
    """Multiply ``state.rate_scale`` by ``factor`` after ``patience`` epochs without improvement.

    That scales the updates of any optimizer, on top of its own schedule, down to ``min_scale``.
    Any ``monitor`` but a task needs a ``mode``. Epochs in which it is NaN are passed over. It does
    not suit ``lookahead``, whose jump back it would scale too.

    >>> callbacks = [jt.callbacks.reduce_on_plateau("valid/accuracy", "max", patience=3)]
    """
    mode = mode or ("min" if monitor.endswith("/task") else None)
    check_choice("mode", mode, ("min", "max"))
    check_number("factor", factor, 0, 1)
    check_count("patience", patience)
    check_number("min_delta", min_delta, least=0)
    check_number("min_scale", min_scale, 0, 1)

    def on_train_begin(event: Event) -> None:
        check_choice("monitor", monitor, [name for name in event.columns if "/" in name])

    def on_epoch_end(event: Event) -> TrainState | None:
        memory, value = event.memory, event.logs[monitor] * (1 if mode == "min" else -1)
        if math.isnan(value):
            return None
        if memory["best"] is None or value < memory["best"] - min_delta:
            memory.update(best=value, wait=0)
            return None
        memory["wait"] = (memory["wait"] + 1) % patience
        if memory["wait"]:
            return None
        return event.state.replace(
            rate_scale=max(min_scale, factor * float(event.state.rate_scale))
        )

    return Callback(
        on_train_begin=on_train_begin,
        on_epoch_end=on_epoch_end,
        memory={"best": None, "wait": 0},
        name=f"reduce_on_plateau {monitor}",
    )


def snapshots(
    directory: str | os.PathLike[str], every_epochs: int = 1, keep: int | None = None
) -> Callback:
    """Save the model every so many epochs, keeping the newest ``keep``. See ``load_snapshots``.

    >>> callbacks = [jt.callbacks.snapshots("runs/cycles", every_epochs=10, keep=5)]
    """
    check_count("every_epochs", every_epochs)
    if keep is not None:
        check_count("keep", keep)
    checkpoint.import_orbax()

    def on_train_begin(event: Event) -> None:
        if _snapshot_paths(directory) and not event.resumed:
            raise ValueError(f"{directory} holds another run's snapshots. Choose a new directory.")

    def on_epoch_end(event: Event) -> None:
        if event.epoch % every_epochs:
            return
        path, model = Path(directory) / f"epoch-{event.epoch}", event.model
        if not path.exists():  # else a resumed run has come to it for the second time
            facts = {"preprocess": model.preprocess_fn is not None, "columns": model.columns}
            checkpoint.write(path, model, facts)
        for old in list(_snapshot_paths(directory).values())[:-keep] if keep else ():
            shutil.rmtree(old)

    return Callback(
        on_train_begin=on_train_begin, on_epoch_end=on_epoch_end, name="snapshots", writes=True
    )


def load_snapshots(directory: str | os.PathLike[str], like: Trainer | Model) -> dict[int, Model]:
    """The models that ``snapshots`` saved, by epoch.

    >>> callbacks = [jt.callbacks.snapshots("runs/ensemble", keep=2)]
    >>> _ = jt.fit(trainer, data, key=key, epochs=3, callbacks=callbacks, progress=False)
    >>> list(jt.callbacks.load_snapshots("runs/ensemble", trainer))
    [2, 3]
    """
    models = {}
    for epoch, path in _snapshot_paths(directory).items():
        saved = checkpoint.read(path, "Delete it to load the others.")
        places = ("params", "state", "statistics")
        models[epoch] = restore_model(saved, places, like, saved.record)
    if not models:
        raise ValueError(f"{directory} holds no snapshots. Pass the directory given to snapshots.")
    return models


def _snapshot_paths(directory: str | os.PathLike[str]) -> dict[int, Path]:
    found = {path.name.removeprefix("epoch-"): path for path in Path(directory).glob("epoch-*")}
    return dict(sorted((int(epoch), path) for epoch, path in found.items() if epoch.isdecimal()))


def csv_log(path: str | os.PathLike[str]) -> Callback:
    """Append each finished epoch's history row to a CSV file. A resumed run repeats no row.

    >>> callbacks = [jt.callbacks.csv_log("runs/history.csv")]
    """
    file = Path(path)

    def append(cells: list[Any], event: Event) -> None:
        with file.open("a", newline="", encoding="utf-8") as stream:
            csv.writer(stream).writerow(cells)
        event.memory["bytes"] = file.stat().st_size

    def on_train_begin(event: Event) -> None:
        # A leading quote keeps a spreadsheet from reading a name as a formula.
        header = [f"'{name}" if name.lstrip()[0] in "=+-@" else name for name in event.columns]
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
        with file.open(newline="", encoding="utf-8") as stream:
            found = next(csv.reader(stream), None)
        if found is None:
            append(header, event)
        elif found != header:
            raise ValueError(f"{file} has the columns {found}, not {header}. Log to a new file.")
        size = file.stat().st_size
        event.memory["bytes"] = min(size, event.memory.get("bytes", size))
        os.truncate(file, event.memory["bytes"])

    def on_epoch_end(event: Event) -> None:
        append([event.logs[name] for name in event.columns], event)

    return Callback(
        on_train_begin=on_train_begin,
        on_epoch_end=on_epoch_end,
        name=f"csv_log {file.name}",
        writes=True,
    )


def tensorboard(directory: str | os.PathLike[str], every: int | None = None) -> Callback:
    """Write each history row, against the step, for TensorBoard. Needs the ``tensorboard`` extra.

    With ``every``, also write the means of every so many steps, under ``period/``.

    >>> callbacks = [jt.callbacks.tensorboard("runs/board", every=100)]
    """
    try:
        from tensorboardX import SummaryWriter
    except ImportError as error:
        raise ImportError("tensorboard() needs tensorboardX: pip install tensorboardX") from error
    writers: list[SummaryWriter] = []

    def close(event: Event) -> None:
        while writers:
            writers.pop().close()

    def on_train_begin(event: Event) -> None:
        close(event)
        purge_step = event.step + 1 if event.resumed else None  # hides what a killed run wrote
        writers.append(SummaryWriter(str(directory), purge_step=purge_step, flush_secs=10))

    def write(values: dict[str, float], step: int, prefix: str = "") -> None:
        for name, value in values.items():
            if name != "step" and math.isfinite(value):
                writers[0].add_scalar(prefix + name, value, step)

    return Callback(
        on_train_begin=on_train_begin,
        on_step=(lambda event: write(event.period, event.step, "period/")) if every else None,
        on_epoch_end=lambda event: write(event.logs, event.step),
        on_train_end=close,
        every=1 if every is None else every,
        name="tensorboard",
        writes=True,
    )
