"""The page's charts: which columns of which runs go together."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.report import charts
from jaxtrain.report.charts import Curve, colour
from jaxtrain.report.tables import limits, text

_STYLES = ("solid", "dotted", "dashdot")  # of validation sets; training is dashed
_MOST_ENTRIES = 12  # charts of one metric


class Shown(NamedTuple):
    label: str
    run: Any
    colour: str


def all_sections(shown: list[Shown]) -> Iterator[str]:
    runs = [each.run for each in shown]
    terms, metrics, sets = (names(runs, key) for key in ("terms", "metrics", "validation_sets"))
    styles = {"train": "dashed"} | {name: _STYLES[n % 3] for n, name in enumerate(sets)}
    styles["train"] = "dashed" if sets else "solid"
    keys = [(name, "#444444", style) for name, style in styles.items()]
    if len(shown) > 1:
        keys += [(label, hue, "solid") for label, hue in {e.label: e.colour for e in shown}.items()]
    note = "A ring marks the best epoch, and a black line a target."

    def figure(name: str) -> str:
        curves = [
            _curve(each, f"{prefix}/{name}", style)._replace(best_epoch=each.run.best_epoch)
            for each in shown
            for prefix, style in styles.items()
        ]
        levels = sorted({limits(run)[name] for run in runs if name in limits(run)})
        return _figure(name, charts.by_epoch(curves, levels))

    entries = [name for metric in metrics for name in _entries(runs, metric)[:_MOST_ENTRIES]]
    yield _section("Task, terms and metrics", map(figure, [*terms, *entries]), legend(keys) + note)
    weights = [_plain(f"mu of {name}", shown, f"mu/{name}") for name in terms[1:]]
    if any("grad_share/task" in run.history for run in runs):
        note = "A negative cosine means that the term pulls against the task."
        yield _section("Weights and gradients", [*weights, *_gradients(shown, terms)], note)
    elif weights:
        note = "For each term's share of the gradient, pass <code>gradients=True</code> to fit."
        yield _section("Weights", weights, note)
    note = "The first epoch includes compilation."
    curves = [Curve(each.run.history["epoch"], _pace(each.run), each.colour) for each in shown]
    yield _section(
        "Throughput", [_figure("training steps a second", charts.by_epoch(curves))], note
    )


def trade_offs(terms: dict[str, tuple[np.ndarray, np.ndarray, list[int]]], on: str) -> str:
    figures = (_figure(f"{on}/task against {on}/{n}", charts.front(*v)) for n, v in terms.items())
    note = "The line joins those that no other beats in both. Numbers are rows of the first table."
    return _section("Trade-off front", figures, note) if terms else ""


def legend(keys: list[tuple[str, str, str]]) -> str:
    dashes = {"solid": "none", "dashed": "5 3", "dotted": "1.5 2.5", "dashdot": "7 2 1.5 2"}
    return "".join(
        f'<span class="key"><svg width="26" height="8"><path d="M0 4H26" stroke="{hue}" '
        f'stroke-width="2" stroke-dasharray="{dashes[style]}"/></svg> {text(label)}</span>'
        for label, hue, style in keys
    )


def _entries(runs: list[Any], metric: str) -> list[str]:
    """The metric's own name, or those of its entries if it gives several numbers."""
    columns = dict.fromkeys(name.removeprefix("train/") for run in runs for name in run.history)
    return [metric] if metric in columns else [n for n in columns if n.startswith(f"{metric}/")]


def _gradients(shown: list[Shown], terms: list[str]) -> Iterator[str]:
    kinds = {
        "share": "share of the weighted gradients",
        "cosine": "cosine with the task's gradient",
    }
    for kind, title in kinds.items():
        chosen, levels = (terms, []) if kind == "share" else (terms[1:], [0])
        if len(shown) > 1:
            for name in chosen:
                curves = [_curve(each, f"grad_{kind}/{name}") for each in shown]
                yield _figure(f"{name}: {title}", charts.by_epoch(curves, levels, linear=True))
        elif chosen:
            keys = [(name, colour(terms.index(name)), "solid") for name in chosen]
            curves = [_curve(shown[0], f"grad_{kind}/{n}")._replace(colour=c) for n, c, _ in keys]
            yield _figure(title, charts.by_epoch(curves, levels, linear=True) + legend(keys))


def _pace(run: Any) -> list[float]:
    steps = np.diff([run.setup.get("start_step") or 0, *run.history["step"]])
    pairs = zip(steps, run.history["train_seconds"], strict=True)
    return [count / seconds if seconds else math.nan for count, seconds in pairs]


def names(runs: Iterable[Any], key: str) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in run.setup.get(key, [])))


def _curve(shown: Shown, column: str, style: str = "solid") -> Curve:
    epochs = shown.run.history["epoch"]
    values = shown.run.history.get(column, [math.nan] * len(epochs))
    return Curve(epochs, values, shown.colour, style)


def _plain(title: str, shown: list[Shown], column: str) -> str:
    return _figure(title, charts.by_epoch([_curve(each, column) for each in shown]))


def _figure(title: str, content: str) -> str:
    return f"<figure><figcaption>{text(title)}</figcaption>{content}</figure>"


def _section(title: str, figures: Any, note: str = "") -> str:
    return f'<h2>{title}</h2><p>{note}</p><div class="charts">{"".join(figures)}</div>'
