"""What a sweep gives back."""

import dataclasses
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from jaxtrain.core.arguments import check_choice
from jaxtrain.core.batch.rows import take
from jaxtrain.core.errors import warn
from jaxtrain.core.model import Model
from jaxtrain.core.pytrees import PyTree
from jaxtrain.core.step.lookups import Lookups
from jaxtrain.core.stopping import EarlyStopping
from jaxtrain.core.terms.objective import term_on_a_source
from jaxtrain.driver import limits
from jaxtrain.driver.evaluation.predict import predict
from jaxtrain.driver.result import StopReason
from jaxtrain.report import page, tables
from jaxtrain.study.family import MODEL_ARRAYS
from jaxtrain.study.points import Point, describe
from jaxtrain.study.ranking import require_comparable
from jaxtrain.study.splits import Split
from jaxtrain.trainer import Trainer

_NOT_RESULTS = {"step", "seconds", "train_seconds", "skipped", "learning_rate", "damping"}


@dataclasses.dataclass(frozen=True, eq=False)
class Member:
    """One run of a study.

    Attributes:
        point: Its values from ``over`` and ``static``.
        seed: The number of its seed, from 0.
        key: The key that ``build`` and ``fit`` got. All points and folds share each seed's key.
        result: What ``fit`` returned. It ends at the failure if the run diverged, and is None if
            the run never began.
        error: The ``jt.NonFiniteError`` if it diverged, and otherwise None.
        trainer: The trainer that ``build`` made, as ``jt.evaluate`` needs it.
        fold: The number of its fold, from 0, or None in a study without folds.
        split: What ``rows`` is computed from.

    >>> study = jt.sweep(lambda key: trainer, data, seeds=2, key=key, epochs=1, progress=False)
    >>> [(member.seed, member.finished) for member in study.members]
    [(0, True), (1, True)]
    """

    point: Point
    seed: int
    key: Any = dataclasses.field(repr=False)
    result: Any = None
    error: Any = None
    trainer: Any = dataclasses.field(default=None, repr=False)
    fold: int | None = None
    split: Split | None = dataclasses.field(default=None, repr=False)

    @property
    def rows(self) -> dict[str, np.ndarray]:
        """The row numbers of its fold, under ``"train"``, ``"valid"`` and perhaps ``"inner"``."""
        if self.split is None:
            raise ValueError("This member trained on all rows: its sweep was not given folds=.")
        return self.split.rows()

    @property
    def finished(self) -> bool:
        """Whether it ran to an end, and so counts in the study's table."""
        unfinished = (None, StopReason.ERROR, StopReason.INTERRUPTED)
        return not self.error and bool(self.result) and self.result.stop_reason not in unfinished

    @property
    def values(self) -> dict[str, float]:
        """The losses and metrics in the epoch that its model is from, by history column."""
        return tables.chosen_row(self.result)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Study:
    """What ``sweep`` returns. Its ``members`` are the runs, ordered by point, seed and fold.

    A point is one combination of the values in ``over`` and ``static``.

    >>> def build(key, mu):
    ...     penalised = jt.Objective(jt.losses.cross_entropy()).add("l2", jt.penalties.l2(), mu)
    ...     return trainer.replace(objective=penalised)
    >>> study = jt.sweep(
    ...     build, data, valid=data, over={"mu": [0, 9]}, seeds=2, key=key, epochs=9, progress=False
    ... )
    >>> study.best(), study.table()["seeds"], study.predict(data["x"]).shape
    ({'mu': 0}, [2, 2], (64, 3))
    """

    members: list[Member]
    _x: PyTree = None  # the inputs that the folds divide
    _stop: EarlyStopping | None = None  # as the call gave it

    def table(self) -> dict[str, list[Any]]:
        """A dict of columns with one row for each point, as ``pandas.DataFrame`` takes.

        After the point's values, ``seeds`` counts the members that finished and ``failed`` those
        that did not. Then ``<column> mean`` and ``<column> std`` summarise each history column
        over the members that finished, each at the epoch of its model. The divisor is n - 1.

        With folds, each fold's seeds are averaged first, and the mean and the deviation are over
        the folds, which count equally. ``folds`` counts those in which a member finished, and
        ``seeds`` the fewest that finished in a fold. A point that lacks a fold has NaN, since a
        mean without that fold would not compare with the others.
        """
        groups = list(self.groups.values())
        rows = [[[m.values for m in fold if m.finished] for fold in _by_fold(g)] for g in groups]
        table: dict[str, list[Any]] = {
            name: [group[0].point[name] for group in groups] for name in self.members[0].point
        }
        if self._has_folds:
            table["folds"] = [sum(map(bool, folds)) for folds in rows]
        table["seeds"] = [min(map(len, folds)) for folds in rows]
        table["failed"] = [sum(not member.finished for member in group) for group in groups]
        names = (name for folds in rows for fold in folds for row in fold for name in row)
        for name in dict.fromkeys(n for n in names if n.partition("/")[0] not in _NOT_RESULTS):
            with np.errstate(invalid="ignore"):
                values = [
                    [[row.get(name, math.nan) for row in fold] for fold in folds] for folds in rows
                ]
                samples = [list(map(_mean, f)) if self._has_folds else f[0] for f in values]
                table[f"{name} mean"] = list(map(_mean, samples))
                spreads = [float(np.std(v, ddof=1)) if v[1:] else math.nan for v in samples]
            table[f"{name} std"] = spreads
        return table

    def best(self, monitor: str | None = None, mode: Literal["min", "max"] | None = None) -> Point:
        """The point with the best mean of the history column ``monitor``, over seeds and folds.

        The default is what early stopping watched on validation data, or else ``valid/task``. With
        an inner split, that is read on the folds' own rows. If a term has data of its own
        (``on=``), the task alone does not say which model is best, and you must give a monitor. A
        score that is not the same function at every point, such as a loss whose power is swept, is
        refused.

        A point with a failed member loses to any point without one. Next, as in early stopping, a
        point whose members meet the limits of ``jt.mu.target`` beats any other, and among those
        that miss them, the closest is best.
        """
        table, groups = self.table(), list(self.groups.values())
        if monitor is None:
            watched, own_mode = self._default_monitor()
            mode = mode or own_mode
        else:
            watched = monitor
            mode = mode or ("min" if monitor.endswith("/task") else None)
        check_choice("mode", mode, ("min", "max"))
        means = self._computed(watched) if callable(watched) else self._means(table, watched)
        sign = 1 if mode == "min" else -1
        ranks = [
            (table["failed"][row] > 0, _violation(group), sign * means[row], row)
            for row, group in enumerate(groups)
            if not math.isnan(means[row])
        ]
        if not ranks:
            repair = "Choose another monitor."
            if not any(table["seeds"]):
                repair = "Each lacks a fold: see the members' .error, or repeat a stopped sweep."
            raise ValueError(f"{watched!r} is NaN at every point. {repair}")
        return dict(groups[min(ranks)[-1]][0].point)

    def front(self, term: str, on: str | None = None) -> dict[str, list[Any]]:
        """The Pareto front: the rows of ``table`` that no other beats in both task and ``term``.

        They are sorted by that term. ``on`` says where both are measured: ``"train"``, or the name
        of a validation set. The default is the first validation set, if there is one.
        """
        table = self.table()
        on = on or self.sets[0]
        values, tasks = (self._means(table, f"{on}/{name}") for name in (term, "task"))
        kept = page.unbeaten(zip(values, tasks, strict=True))
        return {name: [column[row] for row in kept] for name, column in table.items()}

    def predict(
        self,
        x: Any,
        point: Point | None = None,
        *,
        transform: Callable[[PyTree], PyTree] = lambda output: output,
        batch_size: int | None = 1024,
    ) -> PyTree:
        """The output ``[rows, ...]`` for new rows, averaged over the models of one point.

        The default is the best point. ``transform`` is applied before the mean, so
        ``jax.nn.softmax`` averages probabilities and not logits.
        """
        members = self._members_at(point)
        if not (models := _models([member for member in members if member.finished])):
            raise ValueError(
                f"No member at {members[0].point} finished. See their .error, or choose another."
            )
        outputs = [transform(predict(model, x, batch_size)) for model in models]
        return jax.tree.map(lambda *arrays: np.mean(arrays, axis=0), *outputs)

    def out_of_fold(
        self,
        point: Point | None = None,
        *,
        transform: Callable[[PyTree], PyTree] = lambda output: output,
        batch_size: int | None = 1024,
    ) -> PyTree:
        """The output ``[rows, ...]`` for every row in order, from a model that did not train on it.

        The default is the best point. A row gets the mean over the seeds, and over all folds that
        validate on it; ``transform`` is applied before the mean. A row that no fold validates on,
        as the first of a time series, gets NaN.

        >>> study = jt.sweep(lambda key: trainer, data, folds=2, key=key, epochs=1, progress=False)
        >>> [member.fold for member in study.members], study.out_of_fold().shape
        ([0, 1], (64, 3))
        """
        if not self._has_folds:
            raise ValueError("This study has no folds. Pass folds= to sweep, such as folds=5.")
        if any(trainer.prepare for trainer in self._trainers.values()):
            raise ValueError(
                "out_of_fold runs the models on the rows as they are, but with prepare= they take "
                "prepared inputs. Prepare each member's rows['valid'], and call jt.predict."
            )
        folds = _by_fold(self._members_at(point))
        for fold in folds:
            if not any(member.finished for member in fold):
                raise ValueError(
                    f"No member of fold {fold[0].fold} finished at {fold[0].point}, so its rows "
                    f"have no model. See their .error, or choose another point."
                )
        members = [member for fold in folds for member in fold if member.finished]
        counts, sums = np.zeros(len(jax.tree.leaves(self._x)[0])), None
        for member, model in zip(members, _models(members), strict=True):
            rows = member.rows["valid"]
            output = transform(predict(model, take(self._x, rows), batch_size))
            if sums is None:
                sums = jax.tree.map(lambda a: _zeros(len(counts), a), output)
            for total, part in zip(*map(jax.tree.leaves, (sums, output)), strict=True):
                np.add.at(total, rows, np.asarray(part, total.dtype))
            np.add.at(counts, rows, 1)
        if missing := int((counts == 0).sum()):
            warn(f"{missing} of {len(counts)} rows are in no fold's validation rows, and get NaN.")
        counts[counts == 0] = np.nan
        return jax.tree.map(lambda total: (total.T / counts).T.astype(total.dtype), sums)

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Write one self-contained HTML page. It needs the ``report`` extra."""
        return page.write(path, page.of_study(self))

    @property
    def sets(self) -> list[str]:
        """The names of the validation sets, and last ``"train"``."""
        results = (member.result for member in self.members if member.result)
        return [*next((result.setup["validation_sets"] for result in results), []), "train"]

    def __repr__(self) -> str:
        failed = sum(not member.finished for member in self.members)
        return f"Study(points={len(self.groups)}, members={len(self.members)}, {failed=})"

    def _repr_html_(self) -> str:
        return tables.of_study(self)

    @property
    def groups(self) -> dict[str, list[Member]]:
        """Each point's members, under text such as ``"mu=0.1"``, in the order of ``table``."""
        groups: dict[str, list[Member]] = {}
        for member in self.members:
            groups.setdefault(describe(member.point), []).append(member)
        return groups

    @property
    def _has_folds(self) -> bool:
        return self.members[0].fold is not None

    def _members_at(self, point: Point | None) -> list[Member]:
        groups = list(self.groups.values())
        if point is None:
            point = self.best() if groups[1:] else groups[0][0].point
        check_choice("point", point, [group[0].point for group in groups])
        return [member for member in self.members if member.point == point]

    def _default_monitor(self) -> tuple[Any, Any]:
        stop, objectives = self._stop, [each.objective for each in self._trainers.values()]
        if stop and callable(stop.monitor):
            return stop.monitor, stop.mode
        if self.sets == ["train"]:
            raise ValueError("This study had no valid= data. Pass some, or name a monitor.")
        if stop and isinstance(stop.monitor, str) and not stop.monitor.startswith("train/"):
            return self._on_folds(stop.monitor), stop.mode
        for name in filter(None, map(term_on_a_source, objectives)):
            raise ValueError(
                f"The term {name!r} has data of its own, so the task alone does not say which "
                f"point is best: one that ignores that term may have the lowest task. Name a "
                f"column, as in study.best('{self.sets[0]}/task') if that is what counts."
            )
        return f"{self.sets[0]}/task", "min"

    def _on_folds(self, column: str) -> str:
        return re.sub("^inner/", "valid/", column) if self._has_folds else column

    def _computed(self, monitor: Callable[[dict[str, float]], float]) -> list[float]:
        """Return each point's mean of a function of the columns, as ``table`` would."""
        read = set[str | None]()

        def value(member: Member) -> float:
            row = member.values
            return monitor(Lookups({name: row[self._on_folds(name)] for name in row}, read))

        folds = map(_by_fold, self.groups.values())
        means = [_mean([_mean([value(m) for m in f if m.finished]) for f in own]) for own in folds]
        for column in sorted(filter(None, read)):
            require_comparable(column, self._trainers)
        return means

    @property
    def _trainers(self) -> dict[str, Trainer]:
        """One for each point, from the same seed."""
        return {point: own[0].trainer for point, own in self.groups.items() if own[0].trainer}

    def _means(self, table: dict[str, list[Any]], column: str) -> list[float]:
        if not any(member.finished for member in self.members):
            raise ValueError("No member of this study finished. See their .error.")
        names = [name.removesuffix(" mean") for name in table if name.endswith(" mean")]
        check_choice("The column", column, names)
        require_comparable(column, self._trainers)
        return table[f"{column} mean"]


def _by_fold(members: list[Member]) -> list[list[Member]]:
    """Without folds, all members are in one list."""
    folds: dict[int | None, list[Member]] = {}
    for member in members:
        folds.setdefault(member.fold, []).append(member)
    return list(folds.values())


def _models(members: list[Member]) -> list[Model]:
    """Return the members' models. A seed's folds share their functions, to compile only once."""
    first: dict[int, Model] = {}
    return [
        first.setdefault(member.seed, member.result.model).replace(
            **{name: getattr(member.result.model, name) for name in MODEL_ARRAYS}
        )
        for member in members
    ]


def _violation(members: list[Member]) -> float:
    return _mean([limits.violation(m.result.targets) for m in members if m.finished])


def _mean(values: list[float]) -> float:
    return float(np.mean(values)) if values else math.nan


def _zeros(rows: int, like: Any) -> np.ndarray:
    return np.zeros((rows, *like.shape[1:]), np.promote_types(like.dtype, np.float32))
