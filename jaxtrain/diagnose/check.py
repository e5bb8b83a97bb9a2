"""``check``: try a set-up for the mistakes that train quietly."""

import contextlib
import inspect
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxtrain.core.arguments import check_choice
from jaxtrain.core.batch.rows import Batch, random_subset, row_count, sample, take
from jaxtrain.core.keys import as_key
from jaxtrain.core.state import TrainState
from jaxtrain.data.feed import Feed
from jaxtrain.data.position import START
from jaxtrain.diagnose import behaviour, datasets, differences, magnitudes, memory, paths
from jaxtrain.diagnose.changing_loss import changing_loss
from jaxtrain.diagnose.findings import Checkup, Finding
from jaxtrain.diagnose.trial import Trial
from jaxtrain.driver.evaluation.stopper import Stopper
from jaxtrain.driver.fit import fit
from jaxtrain.driver.options import Options
from jaxtrain.driver.phases import extensions_of
from jaxtrain.driver.plan import plan_run
from jaxtrain.setup.datasets import Datasets, open_data
from jaxtrain.setup.programs import Programs, runtime_of
from jaxtrain.setup.start import Start
from jaxtrain.trainer import Trainer, as_trainer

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
    """Look for mistakes in a trainer and its data without training, and return a ``jt.Checkup``.

    It measures each term and its gradient on one batch of up to 256 rows. Give it the arguments
    that you will give to ``jt.fit``. If ``fit`` would refuse the call, that is reported as a
    finding instead of being raised.

    Args:
        trainer: The trainer to check.
        data: The training data. Of a stream, only the first few batches are read, and a generator
            loses those.
        valid: The validation data, which is also searched for copies of training rows.
        batch_size: The number of rows in a training batch, or None for all of them.
        balanced: Whether each batch is filled equally from every group, as in ``fit``.
        sources: The extra data sets that terms and metrics need, as in ``fit``.
        state: A training state at which to check, instead of the initial one.
        key: The random key. The default is ``jax.random.key(0)``.
        inexact: The names of terms, and the paths of parameters or layers, whose gradient differs
            from the true one on purpose. They are not compared with finite differences.
        **fit_options: Other arguments of ``fit``. ``stop`` and those that concern the data are
            taken into account, and the rest are ignored.

    >>> jt.check(trainer, data, batch_size=16).findings
    []
    """
    trainer = as_trainer(trainer)
    key = jax.random.key(0) if key is None else as_key(key)
    for name in fit_options:
        check_choice("An argument", name, inspect.signature(fit).parameters)
    runtime = runtime_of(trainer, state)
    programs = Programs.of(trainer, runtime.placement)
    if isinstance(data, Mapping):  # sources may be among the data, as trainer.init takes them
        inside = {name: data[name] for name in programs.scorers.sources if name in data}
        data = {name: rows for name, rows in data.items() if name not in inside}
        sources = {**(sources or {}), **inside}
    given = {name: fit_options[name] for name in fit_options.keys() - {"devices", "shard_params"}}
    given.setdefault("epochs", 2)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(runtime.placement.active())
            options = Options(
                key=key,
                valid=valid,
                batch_size=batch_size,
                balanced=balanced,
                sources=sources,
                state=runtime.placement.state(state),
                **given,
            )
            stopper = Stopper(options, trainer.objective)
            sets = open_data(programs, data, options, runtime, stack)
            plan = plan_run(programs, sets, options, stopper, extensions_of(trainer, options, ()))
            sizes = memory.of_a_step(plan.training, plan.start.state, sets.example)
            trial = Trial(programs, plan.start.state, _trial_batch(sets, plan.start))
            findings = [*_of_data(trainer, sets), *changing_loss(plan)]
            table = magnitudes.measured(trial)
        except (TypeError, ValueError) as error:
            notes = [
                note for note in getattr(error, "__notes__", []) if "JAX_TRACEBACK" not in note
            ]
            message = " ".join([str(error), *notes])
            return Checkup([Finding("error", "refused", None, message)], {})

    with runtime.placement.active():
        backward = paths.backward_programs(trial)
        reached = paths.reach(trial, backward)
        inexact = [inexact] if isinstance(inexact, str) else inexact
        findings += [
            *paths.without_a_path(trial, reached),
            *magnitudes.unsound(table, reached),
            *magnitudes.drowning(trial, table),
            *_tried("which parameters move", lambda: paths.untrained(trial, reached)),
            *_tried("the gradients", lambda: differences.disagreements(trial, reached, inexact)),
            *_tried("whether rows affect each other", lambda: behaviour.rows_and_keys(trial)),
            *_tried("how 'group' is read", lambda: behaviour.group_codes(trial)),
            *_tried("how 'weight' is read", lambda: behaviour.weights_applied_twice(trial)),
            *datasets.unread_arrays(trial, plan.start.checks, options.reweight),
            *datasets.metrics_unlike_the_loss(trial, plan.start.checks),
            *_tried("the model's output", lambda: behaviour.squashed_output(trial)),
            *paths.ignored_conditions(trial, options.stop),
            *paths.slow_pooling(backward),
            *memory.too_much(sizes),
        ]
    shown = ("value", "mu", "share", "cosine")
    terms = {name: {kind: row[kind] for kind in shown} for name, row in table.items()}
    return Checkup(sorted(findings, key=lambda finding: _LEVELS.index(finding.level)), terms, sizes)


def _tried(what: str, test: Callable[[], Iterable[Finding]]) -> list[Finding]:
    """Run a test that changes the rows or the parameters, which a sound model may refuse.

    A differential equation's solver does, if the rows are its times and are no longer in order.
    """
    try:
        return list(test())
    except Exception as error:
        cause = f"{type(error).__name__}: {textwrap.shorten(str(error), 200)}"
        message = (
            f"The check could not test {what}, because the model or a term fails on the "
            f"altered rows or parameters of that test ({cause})."
        )
        return [Finding("note", "not_tested", None, message)]


def _trial_batch(sets: Datasets, start: Start) -> Batch:
    """Return some rows of the first training batch that have weight, with some of each source."""
    with sets.train.preview() as (rows, size):
        order = _order(sets.train, rows)
    if "weight" in rows and (weighted := order[np.asarray(rows["weight"])[order] > 0]).size:
        order = weighted
    batch = take(rows, random_subset({"x": order[:size]}, _ROWS)["x"])
    return sample(batch) | {
        name: random_subset(sample(s.checked_rows()), _ROWS) for name, s in start.sources.items()
    }


def _order(feed: Feed, rows: Batch) -> np.ndarray:
    numbers = feed.row_numbers(START)
    return np.arange(row_count(rows)) if numbers is None else numbers


def _of_data(trainer: Trainer, sets: Datasets) -> Iterator[Finding]:
    with sets.train.preview() as (train, size):
        order = _order(sets.train, train)
    if "group" in train:
        batches = order[: len(order) // size * size].reshape(-1, size)
        yield from datasets.thin_groups(trainer.objective, np.asarray(train["group"]), batches)
    for feed in sets.valid.values() if "x" in train else ():  # prepare may make it
        with feed.preview() as (rows, _):
            yield from datasets.shared_rows(train, rows, feed.title)
            yield from datasets.single_columns(train, rows, feed.title)
