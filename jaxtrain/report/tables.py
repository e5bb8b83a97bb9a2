"""Tables, for the page and for notebooks. They need no plotting library.

A run is a ``Result`` or a ``SavedRun``.
"""

import html
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_NOTEBOOK_ROWS = 10
_REASONS = {
    None: "still running, or killed",
    "epochs": "finished its epochs",
    "early_stopping": "stopped early",
    "max_steps": "reached max_steps",
    "max_seconds": "ran out of time",
    "callback": "stopped by a callback",
    "interrupted": "was interrupted",
    "error": "failed",
}


def table(columns: Mapping[str, Sequence[Any]]) -> str:
    def row(tag: str, cells: Iterable[Any]) -> str:
        return "<tr>" + "".join(f"<{tag}>{text(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(row("td", cells) for cells in zip(*columns.values(), strict=True))
    return (
        f'<div style="overflow-x: auto"><table><thead>{row("th", columns)}</thead>'
        f"<tbody>{body}</tbody></table></div>"
    )


def of_rows(rows: Sequence[Mapping[str, Any]]) -> str:
    names = dict.fromkeys(name for row in rows for name in row)
    return table({name: [row.get(name, "") for row in rows] for name in names})


def text(value: Any) -> str:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.4g}"
    return html.escape(str(value)).replace("$", "<span>$</span>")  # a notebook reads $ as maths


def chosen_row(run: Any) -> dict[str, float]:
    """The history's row for the epoch of the run's model, with that very model's validation."""

    def row(table: Mapping[str, list[float]], at: int) -> dict[str, float]:
        return {name: column[at] for name, column in table.items() if column}

    epochs, steps = run.history["epoch"], run.validations["step"]
    chosen = row(run.history, epochs.index(run.best_epoch) if run.best_epoch in epochs else -1)
    return chosen | (
        row(run.validations, steps.index(run.best_step)) if run.best_step in steps else {}
    )


def ending(run: Any) -> str:
    reason = _REASONS[run.stop_reason]
    if run.stop_reason == "early_stopping":
        reason += f", by {run.setup['monitor']}"
    return f"{reason}: {run.stop_message}" if run.stop_message else reason


def limits(run: Any) -> dict[str, float]:
    return {name: mu["target"] for name, mu in run.setup.get("mu", {}).items() if "target" in mu}


def summary(run: Any) -> dict[str, Any]:
    row, history = chosen_row(run), run.history
    tasks = [f"{name}/task" for name in ["train", *run.setup.get("validation_sets", [])]]
    watched = [run.setup["monitor"]] if run.setup.get("monitor") else []
    return {
        "ending": ending(run),
        "epochs": len(history["epoch"]),
        "best epoch": run.best_epoch or "the last",
        "seconds": float(sum(history["seconds"])),
        **{name: _latest(run, row, name) for name in [*tasks, *watched]},
        **{
            f"{name}, against its limit": f"{row.get(f'train/{name}', math.nan):.4g} / {limit:.4g}"
            for name, limit in limits(run).items()
        },
    }


def _latest(run: Any, row: dict[str, float], name: str) -> float | str:
    """The row's value or, if its epoch had no validation, the one before."""
    pairs = zip(run.history["epoch"], run.history.get(name, []), strict=False)
    known = [(e, value) for e, value in pairs if e <= row["epoch"] and not math.isnan(value)]
    epoch, value = known[-1] if known else (row.get("epoch"), math.nan)
    return value if epoch == row.get("epoch") else f"{value:.4g}, in epoch {epoch}"


def of_run(run: Any) -> str:
    """The summary, and the last epochs with the best."""
    epochs = run.history["epoch"]
    rows = [
        n for n, e in enumerate(epochs) if n >= len(epochs) - _NOTEBOOK_ROWS or e == run.best_epoch
    ]
    shown = {
        n: [c[row] for row in rows] for n, c in run.history.items() if "/" in n or n == "epoch"
    }
    return of_rows([summary(run)]) + table(shown)


def of_study(study: Any) -> str:
    """One numbered row a point, with the first validation set's columns, or else training's."""
    full, prefix = study.table(), f"{study.sets[0]}/"
    shown = {"#": list(range(1, len(full["seeds"]) + 1))}
    shown |= {name: full[name] for name in list(full)[: list(full).index("failed") + 1]}
    for name in (n.removesuffix(" mean") for n in full if n.endswith(" mean")):
        if name == "epoch" or name.startswith(prefix):
            pairs = zip(full[f"{name} mean"], full[f"{name} std"], strict=True)
            shown[name] = [f"{m:.4g} ± {s:.2g}" if math.isfinite(s) else m for m, s in pairs]  # type: ignore[misc]
    return table(shown)
