"""Refuse a term that compares groups, on data in which two groups never meet."""

import collections
import contextlib
from collections.abc import Iterable, Iterator

import numpy as np

from jaxtrain.core.batch.rows import Batch, row_count, sample
from jaxtrain.core.model import Model
from jaxtrain.core.terms.scorers import Scorers
from jaxtrain.core.terms.view import row_totals
from jaxtrain.data.feed import Batches, EndlessError
from jaxtrain.setup.term_checks import TermChecks, preprocessed


def refuse_lone_groups(
    scorers: Scorers,
    model: Model,
    parts: Iterator[Batches],
    shuffles: bool,
    title: str,
    names: Iterable[str],
) -> None:
    """Read ``parts`` until each of these terms that compares groups has been seen to act."""
    waiting = {n: least for n in names if (least := scorers[n].compares_groups) is not None}
    labels: dict[str, set[float]] = collections.defaultdict(set)
    with contextlib.suppress(EndlessError):  # thousands of batches are evidence enough
        for rows, size in parts if waiting else ():
            if "group" not in (rows := preprocessed(model, rows)):
                return  # the term itself says that it needs the key
            for name, least in list(waiting.items()):
                numbers = np.flatnonzero(_kept(scorers, name, rows))
                group = np.asarray(rows["group"])[numbers]
                labels[name].update(np.unique(group)[:2].tolist())
                if shuffles or not least:
                    meet = len(labels[name]) > 1 and size >= 2 * least
                else:
                    meet = _share_a_batch(numbers // size, group, least)
                if meet:
                    del waiting[name]
            if not waiting:
                return
    for name, least in waiting.items():
        if len(labels[name]) < 2:
            raise ValueError(
                f"The term {name!r} compares groups, but the rows that it sees of {title} hold "
                f"only one, so it would always be 0. Give each row's group under the key 'group', "
                f"and check that no mask or zero weight leaves the others out."
            )
        raise ValueError(
            f"The term {name!r} compares the groups within a batch, but no batch of {title} holds "
            f"two groups{f' with {least} rows each' * (least > 1)}, so it would always be 0. "
            f"Shuffle the rows, use larger batches, or pass balanced=True. In a stream, mix the "
            f"groups within each batch."
        )


def keeps_groups(checks: TermChecks, rows: Batch) -> bool:
    """Whether the rows show their groups before ``prepare``, as the terms will see them after."""
    names = [n for n, each in checks.scorers.on(None).items() if each.compares_groups is not None]
    views = [view for name in names for view in checks.scorers.masking_views(name)]
    if not names or checks.model.preprocess_fn or any(view.is_masked for view in views):
        return False
    before, after = sample(rows), checks.prepared(rows)
    return all(np.array_equal(before.get(key, 0), after.get(key, 0)) for key in ("group", "weight"))


def _share_a_batch(batch: np.ndarray, group: np.ndarray, least: int) -> bool:
    """Whether some batch has ``least`` rows of each of two groups."""
    labels, codes = np.unique(group, return_inverse=True)
    pairs, sizes = np.unique(batch * len(labels) + codes, return_counts=True)
    return bool((np.bincount(pairs[sizes >= least] // max(1, len(labels))) > 1).any())


def _kept(scorers: Scorers, name: str, rows: Batch) -> np.ndarray:
    kept = np.ones(row_count(rows), bool)
    for weight in (rows.get("weight"), scorers.mask_on(name, rows)):
        if weight is not None:
            kept &= row_totals(np.asarray(weight)) > 0
    return kept
