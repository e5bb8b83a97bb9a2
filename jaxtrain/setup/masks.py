"""Measure the terms' masks over whole data sets: their mean weight, and whether they keep any."""

import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxtrain.core.batch.rows import Batch, chunks, is_whole
from jaxtrain.core.batch.whole import separated
from jaxtrain.core.promotion import standard_promotion
from jaxtrain.core.pytrees import Scalar, is_traced
from jaxtrain.core.terms.context import kept_rows
from jaxtrain.core.terms.objective import active_terms
from jaxtrain.core.terms.scorers import Scorers
from jaxtrain.core.terms.view import joint_mask
from jaxtrain.data.feed import EndlessError
from jaxtrain.setup.term_checks import TermChecks

Monitor: TypeAlias = str | Callable[[dict[str, float]], float] | None


@standard_promotion()
def mask_means(
    checks: TermChecks,
    parts: Iterable[Batch],
    source: str | None,
    earlier: Mapping[str, Any],
    is_weighted: bool,
) -> dict[str, Scalar]:
    """Return the mean weight of the entries that each term's mask keeps, over that of the rows.

    Without row weights, a stream whose first batches hold only 0 and 1 is read no further. One
    without an end keeps the ``earlier`` means of the run that it continues, or else has those of
    what was read.
    """
    scorers, names = checks.scorers, []
    for name, term in scorers.objective.terms.items():
        masks = [each.mask for view in scorers.masking_views(name) for each in view.masks]
        may_weigh = not term.whole_rows and any(mask is not None for mask in masks)
        if term.view.source == source and masks and (is_weighted or may_weigh):
            names.append(name)
    totals, counts = dict.fromkeys(names, 0.0), dict.fromkeys(names, 0.0)
    all_weights = all_rows = 0.0
    try:
        for part in parts if names else ():
            for rows in _as_terms_see(checks, [part], source):
                weight = rows.get("weight") if is_weighted else None
                if weight is not None:
                    all_weights, all_rows = all_weights + _total(weight), all_rows + len(weight)
                for name in names:
                    with jax.ensure_compile_time_eval():
                        totals[name] += _total(joint_mask(weight, _counts(scorers, name, rows)))
                        counts[name] += _total(_counts(scorers, name, rows, binary=True))
            if is_traced(totals) or (totals == counts and all(counts.values()) and not is_weighted):
                break
        earlier = {}
    except EndlessError:
        pass
    row_mean = _mean(all_weights, all_rows)
    return {name: earlier.get(name, _mean(totals[name], counts[name] * row_mean)) for name in names}


def _counts(scorers: Scorers, name: str, rows: Batch, binary: bool = False) -> Any:
    mask = scorers.mask_on(name, rows, binary)
    return kept_rows(mask) if scorers[name].whole_rows else mask


def refuse_empty_terms(
    checks: TermChecks, parts: Iterable[Batch], title: str, source: str | None = None
) -> None:
    """Refuse training rows of which a term that is switched on keeps nothing."""
    names = list(active_terms(checks.scorers.objective, source))
    for name in _keeping_nothing(checks, names, parts, source):
        raise ValueError(
            f"The term {name!r} leaves out every entry of {title}, so it would always be 0. Check "
            f"its targets, its mask and the row weights. If it has nothing to learn from here, "
            f"remove it or give it a weight of 0."
        )


def refuse_empty_monitors(
    checks: TermChecks,
    parts: Iterable[Batch],
    title: str,
    prefix: str,
    monitors: Collection[Monitor],
) -> None:
    """Refuse rows of which a monitored column keeps nothing. ``prefix`` begins their columns."""
    for name in _keeping_nothing(checks, monitored(checks.scorers, prefix, monitors), parts, None):
        raise ValueError(
            f"'{prefix}/{name}' is monitored, but {name!r} leaves out every entry of {title}, so "
            f"it could not tell one model from another. Check the targets, the mask and the row "
            f"weights, or monitor another column."
        )


def monitored(scorers: Scorers, prefix: str, monitors: Collection[Monitor]) -> list[str]:
    """Return the terms and metrics whose columns under ``prefix`` some monitor needs."""
    return [
        name
        for name in scorers.on(None)
        if any(_needs(monitor, f"{prefix}/{name}") for monitor in monitors if monitor)
    ]


def _keeping_nothing(
    checks: TermChecks, names: list[str], parts: Iterable[Batch], source: str | None
) -> list[str]:
    """Return the names whose masks keep no entry. An endless stream cannot show that."""
    scorers = checks.scorers
    names = [n for n in names if scorers[n].view.is_masked or _skips_nan(scorers, n)]
    try:
        for rows in _as_terms_see(checks, parts, source) if names else ():
            if not (names := [name for name in names if not _keeps_any(scorers, name, rows)]):
                break
    except EndlessError:
        return []
    return names


def _skips_nan(scorers: Scorers, name: str) -> bool:
    return getattr(scorers[name], "missing_targets", False)


def _keeps_any(scorers: Scorers, name: str, rows: Batch) -> bool:
    targets = jax.tree.leaves(scorers[name].view.of_batch(rows).get("y"))
    if _skips_nan(scorers, name) and targets and all(np.isnan(y).all() for y in targets):
        return False
    weight = joint_mask(rows.get("weight"), scorers.mask_on(name, rows))
    return weight is None or bool(weight.any())


def _needs(monitor: Monitor, column: str) -> bool:
    """Whether a monitor is NaN when this column, and any under it, is."""

    class Logs(dict[str, float]):
        def __missing__(self, key: str) -> float:
            return math.nan if f"{key}/".startswith(f"{column}/") else 0.5

    with contextlib.suppress(Exception):  # early stopping reports a faulty function
        return math.isnan((monitor if callable(monitor) else operator.itemgetter(monitor))(Logs()))
    return False


def _as_terms_see(
    checks: TermChecks, parts: Iterable[Batch], source: str | None
) -> Iterator[Batch]:
    for part in itertools.chain.from_iterable(map(separated, parts)):
        part = checks.preprocessed(checks.prepared(part, source))
        yield from [part] if is_whole(part) or is_traced(part) else (c for _, c in chunks(part))


def _total(mask: Any) -> Any:
    """An entry that is no weight is passed over here, and refused when its batch is checked."""
    if is_traced(mask):
        return mask.sum()
    mask = np.asarray(mask)
    return float(mask.sum(dtype=np.float64, where=mask > 0))


def _mean(total: Any, count: Any) -> Any:
    """It is 1 if nothing is kept. The arguments may be traced."""
    return (total + (count == 0)) / (count + (count == 0))
