"""Findings about the data: thin groups, leaks into validation, and arrays that nothing reads."""

import difflib
import itertools
import math
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from jaxtrain.core.batch.rows import KNOWN_KEYS, Batch, chunks
from jaxtrain.core.pytrees import PyTree, named_leaves
from jaxtrain.core.step.stages import with_objective
from jaxtrain.core.terms.objective import Objective
from jaxtrain.diagnose.findings import Finding
from jaxtrain.diagnose.trial import Trial
from jaxtrain.reweighting import Reweighting
from jaxtrain.setup.programs import Programs
from jaxtrain.setup.term_checks import TermChecks
from jaxtrain.setup.unread import Readers

_MOST_BATCHES = 500
_MOST_LACKING = 0.2  # the share of batches that may lack a group


def thin_groups(
    objective: Objective, group: np.ndarray, batches: Iterable[np.ndarray]
) -> Iterator[Finding]:
    """``batches`` holds each batch's row numbers."""
    labels, numbers = np.unique(group, return_inverse=True)
    counts = [
        np.bincount(numbers[rows], minlength=len(labels))
        for rows in itertools.islice(batches, _MOST_BATCHES)
    ]
    lacking = np.mean([count.min() < 2 for count in counts])
    for name, term in objective.terms.items():
        if not term.groups or term.view.source or term.view.across:
            continue
        if len(labels) == 1:
            cause = "the data has only one. Give each row's group under the key 'group'"
        elif lacking > _MOST_LACKING:
            cause = (
                f"{lacking:.0%} of the batches of {counts[0].sum()} rows hold fewer than two rows "
                f"of some group, which makes it noisy or leaves that group out. Use larger "
                f"batches, or fit(balanced=True) with at least {4 * len(labels)} rows. If the data "
                f"is a stream, shuffle it"
            )
        else:
            continue
        yield Finding(
            "warning", "thin_groups", name, f"The term {name!r} compares groups, but {cause}."
        )


def shared_rows(train: Batch, valid: Batch, title: str) -> Iterator[Finding]:
    """Report validation rows that are also training rows, if more than chance would explain."""
    keys = [key for key in ("x", "y") if key in train and key in valid]
    ours, theirs = (_fingerprints({key: rows[key] for key in keys}) for rows in (train, valid))
    shared = np.flatnonzero(np.isin(theirs, ours))
    repeats = _repeats(ours)
    by_chance = 0 if repeats > 0.2 and _was_resampled(train["x"]) else len(theirs) * repeats
    if len(shared) > by_chance + 4 * by_chance**0.5:
        yield Finding(
            "warning",
            "shared_rows",
            None,
            f"{len(shared)} of the {len(theirs)} rows of {title} are also training rows, the first "
            f"being row {shared[0]}, so validation will look too good. Split before you repeat or "
            f"resample rows, and drop these from one of the two data sets.",
        )


def _repeats(fingerprints: np.ndarray) -> float:
    """The share of rows that have a twin."""
    counts = np.unique(fingerprints, return_counts=True)[1]
    return counts[counts > 1].sum() / len(fingerprints)


def _was_resampled(x: PyTree) -> bool:
    """Rows that repeat for being coarse still do once each column is shuffled by itself."""
    rng, rows = np.random.default_rng(0), next(chunks({"x": x}))[1]
    shuffled = jax.tree.map(lambda a: rng.permuted(a, axis=0), rows)
    return 20 * _repeats(_fingerprints(shuffled)) < _repeats(_fingerprints(rows))


def _fingerprints(batch: Batch) -> np.ndarray:
    """64 bits a row, the same whatever type holds its values."""
    parts = []
    for _, chunk in chunks(batch):
        columns = [a.reshape(len(a), -1) for a in jax.tree.leaves(chunk)]
        words = (np.hstack(columns, dtype=np.float32, casting="unsafe") + np.float32(0)).view("u4")
        factors = np.random.default_rng(0).integers(2**64, size=words.shape[1], dtype=np.uint64)
        parts.append(words.astype(np.uint64) @ factors)
    return np.concatenate(parts)


def single_columns(train: Batch, valid: Batch, title: str) -> Iterator[Finding]:
    """A model that takes one column in the place of several has most likely broadcast it."""
    widths = {name: math.prod(a.shape[1:]) for name, a in named_leaves({"x": train["x"]}).items()}
    for name, array in named_leaves({"x": valid["x"]}).items():
        if math.prod(array.shape[1:]) == 1 < widths.get(name, 1):
            yield Finding(
                "warning",
                "single_column",
                None,
                f"In {title}, {name!r} has one number for each row, but the training data has "
                f"{widths[name]}. The model probably broadcasts that number to all columns. Give "
                f"both the same columns.",
            )


def metrics_unlike_the_loss(trial: Trial, checks: TermChecks) -> Iterator[Finding]:
    """Report a mask that only the loss has, and an exposure or offset that only metrics read."""
    trainer, scorers = trial.programs.trainer, trial.programs.scorers
    for name in scorers.metrics:
        # The data checks have looked for ignore= values, but an augmentation may add some.
        masks = [view.masks for view in scorers.losses_beside(name)]
        if masks and all(any(m.mask is not None or trainer.augment for m in own) for own in masks):
            message = (
                f"The metric {name!r} scores the entries that the loss's mask leaves out. If those "
                f"are padding, wrap it in jt.masked with the same mask."
            )
            yield Finding("warning", "unmasked_metric", name, message)
    keys = sorted(trial.batch.keys() & {"exposure", "offset"}) if scorers.metrics else []
    programs = Programs(with_objective(trainer, trainer.objective), trial.programs.placement)
    read = Readers(programs, checks, trial.state, trial.batch).read_paths() if keys else []
    for key in keys:
        if not any(path.partition("/")[0] == key for path in read):
            message = f"No term reads {key!r}, so it has no effect on training. Use it in the loss."
            yield Finding("warning", "unread", None, message)


def unread_arrays(
    trial: Trial, checks: TermChecks, reweight: Reweighting | None
) -> Iterator[Finding]:
    """Report arrays that no term depends on. ``group`` and ``y`` often go unused on purpose."""
    paths, sources = list(named_leaves(trial.batch)), trial.programs.scorers.sources
    readers = Readers(trial.programs, checks, trial.state, trial.batch, reweight)
    read, unread = readers.read_paths(), []
    for path in paths:
        steps = path.split("/")
        key, *inner = steps[steps[0] in sources :]
        whole = path.removesuffix("/".join(["", *inner]))
        is_part = any(other.startswith(f"{whole}/") for other in read)
        is_optional = key in ("weight", "group") or (key in ("x", "y") and not is_part)
        if path in read or is_optional or any(step.startswith("_") for step in steps):
            continue
        # The program lacks the data checks, the fit of the preprocessing and reweight.
        source = steps[0] if steps[0] in sources else None
        if is_part or not readers.is_looked_up(key, source):
            unread.append(path)
    if unread:
        near = {
            path: difflib.get_close_matches(path.lower(), KNOWN_KEYS, 1, 0.75) for path in unread
        }
        hints = "".join(
            f" If {path!r} is meant as {a[0]!r}, rename it." for path, a in near.items() if a
        )
        yield Finding(
            "warning",
            "unread",
            None,
            f"No model, term or metric reads {', '.join(map(repr, unread))}.{hints} Leave out a "
            f"key that you do not need, or begin its name with '_'.",
        )
