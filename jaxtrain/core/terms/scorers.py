"""An objective's terms and a trainer's metrics, together: which rows each of them scores."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxtrain.core.batch.rows import Batch, row_count
from jaxtrain.core.promotion import standard_promotion
from jaxtrain.core.pytrees import PyTree
from jaxtrain.core.terms.context import kept_rows
from jaxtrain.core.terms.objective import Objective, losses_of, teachers_of
from jaxtrain.core.terms.term import Metric, Scorer, Term, blaming
from jaxtrain.core.terms.view import View, joint_mask, row_totals


@dataclasses.dataclass(frozen=True, eq=False)
class Scorers:
    objective: Objective
    metrics: Mapping[str, Metric]

    def __getitem__(self, name: str) -> Scorer:
        return self.all[name]

    @functools.cached_property
    def all(self) -> dict[str, Scorer]:
        return {**self.objective.terms, **self.metrics}

    @property
    def step_metrics(self) -> dict[str, Metric]:
        return {name: metric for name, metric in self.metrics.items() if not metric.over_pass}

    @property
    def pass_metrics(self) -> dict[str, Metric]:
        return {name: metric for name, metric in self.metrics.items() if metric.over_pass}

    @property
    def sources(self) -> tuple[str, ...]:
        views = [each.view for each in self.all.values()]
        names = [name for view in views for name in (view.source, view.across)]
        names += [let.source for let in self.objective.lets.values()]
        return tuple(dict.fromkeys(filter(None, names)))

    @property
    def frozen(self) -> dict[str, PyTree]:
        """The fixed arrays, or None, of everything that has an entry in ``state.terms``."""
        frozen = {
            n: s.frozen for n, s in self.all.items() if isinstance(s, Term) or s.frozen is not None
        }
        return frozen | {name: each.model for name, each in teachers_of(self.objective).items()}

    def on(self, source: str | None) -> dict[str, Scorer]:
        """Those that score this source, or with None the batch's own rows."""
        return {name: each for name, each in self.all.items() if self[name].view.source == source}

    def keys_allowing_nan(self, source: str | None = None) -> tuple[str, ...]:
        """The keys that may hold NaN. Each term's own check refuses one that it would meet."""
        if any(each.view.is_masked for each in self.on(source).values()):
            return ("y", "offset", "exposure", "group")
        return ("y",) if source is None and self.objective.terms["task"].missing_targets else ()

    def task_of(self, name: str) -> str | None:
        """The term that ``ctx.task()`` means: the task, or the first loss on the same head.

        A metric prefers the one that also has its target.
        """
        own, path = self[name].view, self[name].view.outputs
        views = {other: term.view for other, term in losses_of(self.objective).items()}
        for other, view in views.items() if name in self.metrics else ():
            if view.outputs == path and view.targets == own.targets:
                return other
        return next((n for n, view in views.items() if view.outputs[: len(path)] == path), None)

    def losses_beside(self, name: str) -> list[View]:
        """For a loss or a metric that checks its target but has no mask, the views of all losses
        on that target.
        """
        own, losses = self[name], losses_of(self.objective)
        if own.view.is_masked or not (own.check and (name in self.metrics or name in losses)):
            return []
        views = [each.view for each in losses.values() if each.view.targets == own.view.targets]
        return [view for view in views if name in self.metrics or view.source == own.view.source]

    def missing_marks(self, name: str) -> set[float]:
        """Return the target values that it would score, although they mean that there is none.

        One loss may ignore a class or a count that another trains on, but not a negative number.
        """
        views = self.losses_beside(name)
        marks = {mark for view in views for mark in view.ignored if not math.isnan(mark)}
        return {n for n in marks if n < 0 or all(n in view.ignored for view in views)}

    @standard_promotion()
    def mask(self, name: str, batches: Mapping[str | None, Batch], binary: bool = False) -> Any:
        """Return a scorer's mask, which is known from the batches before the model runs."""
        view, batch = self[name].view, batches[self[name].view.source]
        with blaming(name, batch, view.heads):
            own = self.mask_on(name, batch, binary)
        if own is None or not view.across:
            return own
        try:
            other = self.mask_on(name, batches[view.across], binary)
        except KeyError:  # a source without labels is kept whole
            other = jnp.ones((row_count(batches[view.across]), *own.shape[1:]))
        return jnp.concatenate([own, other])

    def mask_on(self, name: str, batch: Batch, binary: bool = False) -> Any:
        """Return a scorer's mask on one batch. With ``binary``, every kept entry counts as 1."""

        def of(view: View) -> Any:
            mask = view.mask(batch)
            return (mask > 0).astype(mask.dtype) if binary and mask is not None else mask

        own, *followed = map(of, self.masking_views(name))
        return joint_mask(own, row_totals(followed[0])) if followed else own

    def masking_views(self, name: str) -> list[View]:
        """Its own view, and that of a masked task which it follows."""
        task = self.task_of(name) if self[name].follows_task else None
        return [self[name].view, *([self[task].view] if task and self[task].view.is_masked else [])]

    @standard_promotion()
    def mask_denominator(
        self, name: str, batches: Mapping[str | None, Batch], mask_means: Mapping[str, jax.Array]
    ) -> jax.Array | None:
        """What a step divides a masked term by, apart from the mean row weight.

        It is the number of entries that are kept, times their mean weight in the whole data set.
        The batch's own total would cancel the weights of a small batch.
        """
        if (mask := self.mask(name, batches, binary=name in mask_means)) is None:
            return None
        return (kept_rows(mask) if self[name].whole_rows else mask).sum() * mask_means.get(name, 1)
