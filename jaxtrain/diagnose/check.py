"""``check``: try a set-up for the mistakes that train quietly."""

import contextlib
import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxtrain.core import inspection, start
from jaxtrain.core.arguments import check_choice
from jaxtrain.core.batch import Batch, row_count, scattered, take
from jaxtrain.core.keys import as_key
from jaxtrain.core.state import TrainState
from jaxtrain.core.trainer import Trainer, as_trainer
from jaxtrain.data.arrays import ArrayFeed
from jaxtrain.data.feeds import Feed, open_feed
from jaxtrain.data.site import Site
from jaxtrain.data.sources import as_supplies
from jaxtrain.diagnose import behaviour, datasets, differences, paths, pulls
from jaxtrain.diagnose.findings import Checkup, Finding
from jaxtrain.diagnose.subject import Subject
from jaxtrain.driver import setup
from jaxtrain.driver.fit import fit
from jaxtrain.driver.position import Position
from jaxtrain.driver.validation import Validation, place_of

_ROWS = 256
_LEVELS = ("error", "warning", "note")


def check(
    trainer: Trainer,
    data: Any,
    *,
    valid: Any = None,
    batch_size: int | None = None,
    balanced: bool = False,
    sources: Mapping[str, Any] | None = None,
    state: TrainState | None = None,
    key: jax.Array | None = None,
    inexact: Collection[str] = (),
    **fit_options: Any,
) -> Checkup:
    """Measure each term on a batch of up to 256 rows, and look for mistakes. It trains nothing.

    Pass the arguments that you will pass to ``fit``; those not named here are ignored. Data that
    ``fit`` would refuse is an error among the findings. Of a stream it reads the first batches, so
    a generator loses those. ``inexact`` names terms, and parameters or layers by their path, whose
    gradient is not the true one on purpose.

    >>> jt.check(trainer, data, batch_size=16).findings
    []
    """
    trainer, key = as_trainer(trainer), jax.random.key(0) if key is None else as_key(key)
    for name in fit_options:
        check_choice("An argument", name, inspect.signature(fit).parameters)
    if isinstance(data, Mapping):  # as trainer.init takes them
        sources = {
            **(sources or {}),
            **{n: data[n] for n in trainer.objective.sources if n in data},
        }
        data = {name: rows for name, rows in data.items() if name not in trainer.objective.sources}
    with contextlib.ExitStack() as stack:

        def opened(rows: Any, place: str, **order: Any) -> Feed:
            missing = trainer.objective.missing_targets
            feed = open_feed(rows, place, batch_size, (), Site(), missing_targets=missing, **order)
            return stack.enter_context(contextlib.closing(feed))

        try:
            feed = opened(data, setup.TRAINING, key=key, balanced=balanced)
            subject = _subject(trainer, feed, sources, state, key)
            sets = (valid if isinstance(valid, Validation) else Validation(valid)).sets
            found = list(_of_data(subject, feed, [opened(v, place_of(n)) for n, v in sets.items()]))
            table = pulls.measured(subject)
        except (TypeError, ValueError) as error:
            notes = [
                note for note in getattr(error, "__notes__", []) if "JAX_TRACEBACK" not in note
            ]
            message = " ".join([str(error), *notes])
            return Checkup([Finding("error", "refused", None, message)], {})

    programs = paths.backward_programs(subject)
    reached = paths.reach(subject, programs)
    found += [
        *paths.without_a_path(subject, reached),
        *pulls.unsound(table, reached),
        *pulls.drowning(subject, table),
        *paths.untrained(subject, reached),
        *differences.disagreements(
            subject, reached, [inexact] if isinstance(inexact, str) else inexact
        ),
        *behaviour.rows_and_keys(subject),
        *behaviour.squashed_output(subject),
        *paths.slow_pooling(programs),
    ]
    shown = ("value", "mu", "share", "cosine")
    terms = {name: {kind: row[kind] for kind in shown} for name, row in table.items()}
    return Checkup(sorted(found, key=lambda finding: _LEVELS.index(finding.level)), terms)


def _subject(
    trainer: Trainer, feed: Feed, sources: Any, previous: TrainState | None, key: jax.Array
) -> Subject:
    supplies = as_supplies(sources, trainer.objective.sources, Site())
    source_rows = {name: supply.whole() for name, supply in supplies.items()}
    state, batch = setup.first_state(trainer, key, feed, source_rows, Position(), previous, None)
    if isinstance(feed, ArrayFeed):
        order = feed.order(0)
        counts = (
            np.asarray(feed.data["weight"])[order] > 0 if "weight" in feed.data else slice(None)
        )
        order = order[counts][: feed.batch_size]
        batch = take(feed.data, scattered({"x": order}, _ROWS)["x"])
    parts = {name: scattered(start.sample(rows), _ROWS) for name, rows in source_rows.items()}
    return Subject(trainer, state, scattered(start.sample(batch), _ROWS) | parts)


def _of_data(subject: Subject, feed: Feed, valid: list[Feed]) -> Iterator[Finding]:
    trainer, train = subject.trainer, _rows(feed)
    if "group" in train:
        if isinstance(feed, ArrayFeed):
            order, size = feed.order(0), feed.batch_size
        else:
            order, size = np.arange(row_count(train)), feed.peek().batch_size
        batches = order[: len(order) // size * size].reshape(-1, size)
        yield from datasets.thin_groups(trainer.objective, np.asarray(train["group"]), batches)
    for each in valid:
        rows, model = _rows(each), trainer.model_at(subject.state)
        inspection.check_data(rows, each.place, trainer.objective.missing_targets)
        inspection.check_for_terms(trainer, model, rows, each.place, train=False)
        yield from datasets.shared_rows(train, rows, each.place)


def _rows(feed: Feed) -> Batch:
    return feed.data if isinstance(feed, ArrayFeed) else feed.peek().rows
