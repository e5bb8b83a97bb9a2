"""Charts as inline SVG. All Matplotlib calls are here; titles and legends are the page's HTML."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# Tableau's ten, which repeat.
COLOURS = "#1f77b4 #ff7f0e #2ca02c #d62728 #9467bd #8c564b #e377c2 #7f7f7f #bcbd22 #17becf".split()  # noqa: SIM905
_FEW_POINTS = 30


class Curve(NamedTuple):
    epochs: Sequence[float]
    values: Sequence[float]
    colour: str
    style: str = "solid"
    best_epoch: int = 0


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def new_axes() -> Any:
    """Without pyplot, so no window opens and no global figure is kept."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Charts need Matplotlib: pip install matplotlib") from error
    figure = Figure(figsize=(4.6, 2.9))
    figure.subplots_adjust(0.17, 0.17, 0.97, 0.93)
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e8e8e8")
    axes.set_axisbelow(True)
    return axes


def by_epoch(curves: list[Curve], levels: Sequence[float] = (), *, linear: bool = False) -> str:
    """``levels`` are drawn across. The scale is logarithmic if the values span a wide range."""
    axes, everything = new_axes(), [np.array(levels, float)]
    for curve in curves:
        known = np.isfinite(curve.values)
        epochs, values = np.array(curve.epochs)[known], np.array(curve.values)[known]
        marker = "." if len(values) <= _FEW_POINTS else None
        axes.plot(epochs, values, color=curve.colour, linestyle=curve.style, marker=marker, lw=1.3)
        if (best := epochs == curve.best_epoch).any():
            ring = {"markersize": 9, "markerfacecolor": "none", "gid": "best"}
            axes.plot(epochs[best], values[best], "o", color=curve.colour, **ring)
        everything.append(values)
    for level in levels:
        axes.axhline(level, color="black", linewidth=0.9, gid="level")
    if not linear and _is_wide(np.concatenate(everything)):
        axes.set_yscale("log")
    axes.set_xlabel("epoch")
    axes.xaxis.get_major_locator().set_params(integer=True, nbins=6)
    return _svg(axes)


def front(points: np.ndarray, spreads: np.ndarray, unbeaten: list[int]) -> str:
    """``points`` and ``spreads`` are ``[points, (term, task)]``. Numbers are the table's rows."""
    axes = new_axes()
    bars = np.nan_to_num(spreads)
    axes.errorbar(*points.T, bars[:, 1], bars[:, 0], "o", color="#999999", markersize=4, lw=0.8)
    axes.plot(*points[unbeaten].T, "o-", color=COLOURS[0], zorder=3, gid="front")
    for row in unbeaten:
        axes.annotate(str(row + 1), points[row], xytext=(4, 4), textcoords="offset points")
    known = points[np.isfinite(points).all(1)]
    scales = ["log" if _is_wide(column) else "linear" for column in known.T]
    axes.set(xlabel="term", ylabel="task", xscale=scales[0], yscale=scales[1])
    return _svg(axes)


def _is_wide(values: np.ndarray) -> bool:
    return bool(values.size and 0 < values.min() < values.max() / 30)


def _svg(axes: Any) -> str:
    import matplotlib

    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        nothing = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        axes.figure.savefig(text, format="svg", metadata=nothing)
    return text.getvalue()[text.getvalue().index("<svg") :]
