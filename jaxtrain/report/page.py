"""One self-contained page, about runs or about a study. It holds no script and fetches nothing."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.report import sections, tables
from jaxtrain.report.charts import COLOURS, colour
from jaxtrain.report.sections import Shown
from jaxtrain.store.directory import versions
from jaxtrain.store.files import locate

MAX_RUNS = 200
_MEMBERS_DRAWN = 10
_FACTS = ("key", "rows", "batch_size", "precision", "accumulate")
_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>jaxtrain report</title><style>
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff;
  max-width: 78rem; margin: 1.5rem auto; padding: 0 1rem; }
h1 { font-size: 1.4rem; overflow-wrap: anywhere; } h2 { font-size: 1.1rem; margin: 1.4rem 0 0; }
p { color: #555; margin: 0.3rem 0 0.6rem; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 0.25rem 0.9rem 0.25rem 0; text-align: left; border-bottom: 1px solid #ddd; }
.charts { display: grid; gap: 0.6rem;
  grid-template-columns: repeat(auto-fill, minmax(18rem, 1fr)); }
figure { margin: 0; } figure > svg { width: 100%; height: auto; }
figcaption { font-weight: 600; overflow-wrap: anywhere; }
.key { margin-right: 1rem; overflow-wrap: anywhere; }
</style>"""


def write(path: str | os.PathLike[str], page: str) -> Path:
    file = locate(path)
    if file.path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"The report is a web page, but {file} is not. End its name with .html.")
    file.require_reachable()
    file.write(page.encode(errors="replace"))
    return file.as_path()


def check_run_count(runs: int) -> None:
    if runs > MAX_RUNS:
        raise ValueError(f"A page takes at most {MAX_RUNS} runs, not {runs}. Name fewer.")


def of_runs(runs: Mapping[str, Any]) -> str:
    shown = [Shown(name, run, colour(n)) for n, (name, run) in enumerate(runs.items())]
    rows = [{"#": n + 1, "run": e.label} | tables.summary(e.run) for n, e in enumerate(shown)]
    chosen = [tables.chosen_row(run) for run in runs.values()]
    terms, sets = (sections.names(runs.values(), key) for key in ("terms", "validation_sets"))
    on = [*sets, "train"][0]

    def pairs(term: str) -> tuple[np.ndarray, np.ndarray]:
        names = f"{on}/{term}", f"{on}/task"
        points = np.array([[row.get(name, math.nan) for name in names] for row in chosen])
        return points, np.zeros_like(points)

    fronts = _fronts({term: pairs(term) for term in terms[1:]}, on)
    title = shown[0].label if len(shown) == 1 else f"{len(shown)} runs"
    top = tables.of_rows(rows if rows[1:] else [tables.summary(shown[0].run)])
    return _page(title, [top, fronts, *sections.all_sections(shown)], shown)


def of_study(study: Any) -> str:
    table, on, groups = study.table(), study.sets[0], study.groups
    members = [member for member in study.members if member.result]
    if not members:
        raise ValueError("No member of this study has begun. Try again once one has.")

    def pairs(term: str) -> tuple[np.ndarray, ...]:
        names, nothing = (f"{on}/{term}", f"{on}/task"), [math.nan] * len(groups)
        return tuple(
            np.transpose([table.get(f"{name} {kind}", nothing) for name in names])
            for kind in ("mean", "std")
        )

    terms = dict.fromkeys(term for m in members for term in m.result.setup["terms"][1:])
    ranked = np.argsort(table.get(f"{on}/task mean", np.zeros(len(groups))), kind="stable")
    drawn = [list(groups.items())[row] for row in sorted(ranked[: len(COLOURS)])]
    shown = [
        Shown(label or "all runs", member.result, colour(n))
        for n, (label, group) in enumerate(drawn)
        for member in [member for member in group if member.result][:_MEMBERS_DRAWN]
    ]
    note = (
        f"<p>{_averaging(members[0])} The curves show up to {_MEMBERS_DRAWN} runs for each of the "
        f"{len(drawn)} settings with the lowest task loss.</p>"
    )
    rows = [
        {"point": label, "seed": member.seed}
        | ({} if member.fold is None else {"fold": member.fold})
        | _ending(member)
        for label, group in groups.items()
        for member in group
    ]
    parts = [tables.of_study(study), note, _fronts({t: pairs(t) for t in terms}, on)]
    parts += [*sections.all_sections(shown), "<h2>Members</h2>", tables.of_rows(rows)]
    seeds = {(member.seed, member.fold): member.result for member in members}
    by_seed = [
        Shown(f"seed {seed}" + ("" if fold is None else f", fold {fold}"), seeds[seed, fold], "")
        for seed, fold in sorted(seeds)
    ]
    return _page(f"A study of {len(study.members)} runs", parts, by_seed)


def unbeaten(points: Iterable[Sequence[float]]) -> list[int]:
    """The places of the pairs that no other beats in both values, by the first value."""
    kept, least = [], math.inf
    finite = [(tuple(pair), n) for n, pair in enumerate(points) if np.isfinite(pair).all()]
    for (_, second), index in sorted(finite):
        if second < least:
            kept.append(index)
            least = second
    return kept


def _fronts(pairs: Mapping[str, tuple[np.ndarray, ...]], on: str) -> str:
    drawn = {
        term: (points, spreads, unbeaten(points))
        for term, (points, spreads) in pairs.items()
        if np.isfinite(points).all(1).sum() > 1
    }
    return sections.trade_offs(drawn, on)


def _averaging(member: Any) -> str:
    if member.fold is None:
        return "Mean ± standard deviation over the seeds that finished, each at its model's epoch."
    note = "Mean ± standard deviation over the folds, after averaging each fold's seeds."
    setup = member.result.setup
    monitor = setup["monitor"] or ""
    has_inner = "inner" in setup["validation_sets"]
    if monitor.startswith("valid/") or (monitor.startswith("stop/") and not has_inner):
        note += (
            " <b>Early stopping chose each model on the rows that score its fold, so these figures "
            "look better than new data would.</b> Pass <code>inner=</code> to sweep to avoid that."
        )
    return note


def _ending(member: Any) -> dict[str, Any]:
    row = tables.summary(member.result) if member.result else {"ending": "has not begun"}
    return row | {"ending": f"diverged. {member.error}"} if member.error else row


def _page(title: str, parts: list[str], shown: list[Shown]) -> str:
    facts = [
        {"run": each.label}
        | {name: each.run.setup[name] for name in _FACTS if each.run.setup.get(name)}
        | (getattr(each.run, "versions", None) or versions())
        for each in shown
    ]
    changes = [
        {"run": each.label} | change
        for each in shown
        for change in each.run.setup.get("changes", ())
    ]
    parts = [*parts, "<h2>Changes on resuming</h2>", tables.of_rows(changes)] if changes else parts
    body = "\n".join([*parts, "<h2>Keys and versions</h2>", tables.of_rows(facts)])
    return f"{_HEAD}\n<h1>{tables.text(title)}</h1>\n{body}\n</html>\n"
