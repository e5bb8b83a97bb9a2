"""Rows of their own for the terms that were added with ``on=``."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxtrain.core.arguments import accepts, check_count
from jaxtrain.core.batch.checks import check_data
from jaxtrain.core.batch.convert import as_batch
from jaxtrain.core.batch.frames import (
    Columns,
    check_categories,
    column_names,
    frames_of,
    matching_columns,
    naming_columns,
)
from jaxtrain.core.batch.rows import Batch, random_subset, row_count, take
from jaxtrain.core.keys import derive, host_generator
from jaxtrain.core.promotion import as_float
from jaxtrain.core.sampler import Sampler
from jaxtrain.core.step.batch import Augment, changed_by, require_steady
from jaxtrain.core.step.lookups import Lookups
from jaxtrain.core.terms.scorers import Scorers
from jaxtrain.data.draw import Draw, Drawer
from jaxtrain.data.feed import Fingerprint, checksums_by_key
from jaxtrain.devices.runtime import Runtime

_EVALUATED_ROWS = 4096


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """An extra data set for ``fit(sources=)`` that is used in batches of its own size.

    The rows are shuffled once. The steps then cycle through them, and each cycle starts at a new
    random row. If you give plain arrays as a source instead, every step uses all of their rows.

    Attributes:
        data: A dict of arrays with equal numbers of rows, or a tuple ``(x, y)``.
        batch_size: The number of these rows that each step uses, or None for all of them.
        prepare: A function ``prepare(key, batch)`` that makes the batch that the model and the
            terms see, as ``Trainer(prepare=)`` does for the training data.

    >>> sources = {"unlabelled": jt.Source({"x": np.zeros((1000, 2))}, batch_size=100)}
    """

    data: Any
    batch_size: int | None = None
    _: dataclasses.KW_ONLY
    prepare: Augment | None = None

    def __post_init__(self) -> None:
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size)
        if self.prepare is not None and not accepts(self.prepare, 2):
            raise TypeError(
                f"prepare must be a function (key, batch) -> batch, got {self.prepare!r}."
            )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SourceFeed:
    """A source in the form that a compiled step draws from.

    Attributes:
        rows: All of them. With a ``sampler``, they are one fixed draw.
    """

    name: str = dataclasses.field(metadata={"static": True})
    rows: Batch | None
    batch_size: int | None = dataclasses.field(default=None, metadata={"static": True})
    sampler: Draw | None = None
    prepare: Augment | None = dataclasses.field(default=None, metadata={"static": True})

    def checked_rows(self) -> Batch:
        """Return the rows that are checked: all of them, or under ``prepare`` a prepared sample."""
        rows = as_batch(self.rows)
        if self.prepare is None:
            return rows
        rows = random_subset(rows, _EVALUATED_ROWS) if self.batch_size else rows
        bare = dataclasses.replace(self, rows=None)  # run eagerly, each operation would be compiled
        return jax.jit(SourceFeed.prepared)(bare, _fixed_key(self.name), rows)

    def prepared(self, key: jax.Array, rows: Batch) -> Batch:
        if self.prepare is None:
            return rows
        if "x" in rows:  # as the trainer's prepare gets it, so that x - 128 cannot wrap
            x = jax.tree.map(lambda a: as_float(a) if a.dtype == "uint8" else a, rows["x"])
            rows = rows | {"x": x}
        return changed_by("prepare", self.prepare, key, rows)

    def read(self) -> set[str | None]:
        """Return the keys that ``prepare`` looks up."""
        seen = set[str | None]()
        if prepare := self.prepare:
            noting = dataclasses.replace(self, prepare=lambda k, b: prepare(k, Lookups(b, seen)))
            jax.eval_shape(noting.prepared, _fixed_key(self.name), self.rows)
        return seen

    def fingerprint(self) -> Fingerprint:
        """Return the rows' checksums. A sampler needs none, as its function is in the step."""
        return {"checksums": {} if self.sampler else checksums_by_key([as_batch(self.rows)])}

    def settings(self) -> dict[str, Any]:
        return {"every": self.sampler.every if self.sampler else 1}

    def for_evaluation(self, least: int) -> Batch:
        """Return the one batch that is evaluated: all rows, or a sample of a batched source."""
        rows = self.checked_rows()
        return random_subset(rows, max(self.batch_size, least)) if self.batch_size else rows

    def batch(self, key: jax.Array, step: jax.Array) -> Batch:
        """Return the rows of one step, for a source that has no sampler."""
        assert self.rows is not None
        rows, size = row_count(self.rows), self.batch_size
        own_key = jax.random.fold_in(derive(key, "step"), step)
        if size is None:
            return self.prepared(own_key, self.rows)
        cycle, number = jnp.divmod(step, -(-rows // size))
        entry = jax.random.randint(jax.random.fold_in(key, cycle), (), -rows, 0)
        chosen = take(self.rows, (entry + number * size + jnp.arange(size)) % rows)
        return self.prepared(own_key, chosen)

    def ready(self, key: jax.Array, name: str, runtime: Runtime) -> "SourceFeed":
        """On the device, and shuffled if steps take it in parts. Call it after the checks."""
        rows = None if self.sampler else self.rows
        if rows is not None and self.batch_size is not None:
            rows = take(rows, host_generator(key, f"source/{name}", 0).permutation(row_count(rows)))
        return dataclasses.replace(self, rows=runtime.placement.replicated(rows))


OpenSource: TypeAlias = SourceFeed | Sampler


def open_sources(
    sources: Mapping[str, Any] | None, needed: Collection[str], runtime: Runtime, columns: Columns
) -> dict[str, OpenSource]:
    """Convert the sources that are arrays. Samplers wait for the model, in ``drawn_sources``."""
    sources = sources or {}
    if set(sources) != set(needed):
        raise ValueError(
            f"sources= names {sorted(sources)}, but the terms and metrics need the sources "
            f"{sorted(needed)}. Give exactly those sources, each as arrays, a jt.Source or a "
            f"jt.Sampler."
        )
    opened = {}
    for name in needed:
        opened[name], columns = _opened(name, sources[name], runtime, columns)
    return opened


def drawn_sources(sources: Mapping[str, OpenSource], drawer: Drawer) -> dict[str, SourceFeed]:
    """Give each sampler the fixed draw on which it is checked and evaluated."""

    def drawn(name: str, sampler: Sampler) -> SourceFeed:
        draw = drawer.prepared(sampler, source_title(name))
        return SourceFeed(name, drawer(draw, _fixed_key(name)), sampler=draw)

    return {name: drawn(name, s) if isinstance(s, Sampler) else s for name, s in sources.items()}


def redrawn_rows(sources: Mapping[str, SourceFeed], drawer: Drawer) -> dict[str, Batch]:
    """Return the fixed draws of the sources that depend on the model, for the drawer's model."""
    draws = {name: s.sampler for name, s in sources.items() if s.sampler and s.sampler.takes_model}
    return {name: drawer(draw, _fixed_key(name)) for name, draw in draws.items()}


def source_title(name: str) -> str:
    return f"the source {name!r}"


def evaluation_rows(sources: dict[str, SourceFeed], scorers: Scorers) -> dict[str, Batch]:
    """Return each source's rows to evaluate. One that only ``jt.across`` reads keeps its size."""
    return {
        name: source.for_evaluation(_EVALUATED_ROWS if scorers.on(name) else 1)
        for name, source in sources.items()
    }


def _opened(
    name: str, source: Any, runtime: Runtime, columns: Columns
) -> tuple[OpenSource, Columns]:
    """Also return ``columns`` with those that the source adds, which later sources must match."""
    title = source_title(name)
    if callable(source) or isinstance(source, Sampler):
        return Sampler(source) if callable(source) else source, columns
    data, size = (source.data, source.batch_size) if isinstance(source, Source) else (source, None)
    rows, _ = runtime.hosts.pool(runtime.on_host(as_batch(data), title), title)
    if frames_of(data):
        columns = _check_frames(data, rows, title, columns)
    prepare = source.prepare if isinstance(source, Source) else None
    feed = SourceFeed(name, rows, size if size and size < row_count(rows) else None, None, prepare)
    if prepare:
        require_steady(feed.prepared, _fixed_key(name), rows)
    return feed, columns


def _check_frames(data: Any, rows: Batch, title: str, columns: Columns) -> Columns:
    """Check a source's data frames now, because the later checks see no column names."""
    with naming_columns(data, title):
        check_data({"x": rows.get("x", rows)}, title)
    check_categories(data)
    known = {key: set(names) for key, names in columns}
    shared = {  # a source may have other targets, but not the same ones in another order
        key: frame
        for key, frame in frames_of(data).items()
        if key.partition("/")[0] == "x" or {*map(str, column_names(frame))} == known.get(key)
    }
    try:
        return matching_columns(shared, columns)
    except ValueError as error:
        raise ValueError(f"Columns are read by position, but in {title}, {error}") from None


def _fixed_key(name: str) -> jax.Array:
    """Return the key with which a source is drawn and prepared for evaluation."""
    return derive(jax.random.key(0), f"source/{name}")
