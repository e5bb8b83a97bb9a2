"""Run the terms' and metrics' own checks of a data set, on the host, before any of it is used."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.batch.checks import (
    DataError,
    check_data,
    check_values,
    in_whole_batch,
    located,
    mean_weight_of,
    require_rows,
)
from jaxtrain.core.batch.convert import require_input
from jaxtrain.core.batch.groups import check_groups
from jaxtrain.core.batch.rows import (
    KNOWN_KEYS,
    Batch,
    chunks,
    is_whole,
    joined,
    row_count,
    sample,
    sample_size,
    shape_text,
    take,
)
from jaxtrain.core.batch.whole import holds_whole, separated, unpacked
from jaxtrain.core.model import Model, as_inputs, preprocess_batch
from jaxtrain.core.pytrees import PyTree, Scalar, is_traced, named_leaves, shapes_of
from jaxtrain.core.terms.scorers import Scorers
from jaxtrain.core.terms.term import Scorer, blaming
from jaxtrain.core.terms.view import MASK, NO_TARGET, fill_masked, is_kept, row_totals
from jaxtrain.data.sources import source_title


@dataclasses.dataclass(frozen=True, eq=False)
class TermChecks:
    scorers: Scorers
    model: Model
    predict: Any  # ``model_output``, compiled, so that it is traced once
    train: bool
    prepare: Callable[[Batch], Batch] | None = None  # the trainer's, with a fixed key
    probe_rows: int = 2  # a number of rows that the devices can divide

    trained_on: PyTree = None  # the shapes of the training rows' ``x``, if these are other rows
    show: Callable[[Batch], Batch] = dict  # makes the batch that a check is given
    _outputs: dict[Any, PyTree] = dataclasses.field(default_factory=dict, init=False, repr=False)
    _passed: set[Any] = dataclasses.field(default_factory=set, init=False, repr=False)
    _unchanged: set[Any] = dataclasses.field(default_factory=set, init=False, repr=False)

    def with_training_shapes(self, training_rows: Batch) -> Self:
        """Return checks that also require other rows to fit the model as these rows do."""
        x = None if self.prepare or holds_whole(training_rows) else training_rows["x"]
        return dataclasses.replace(self, trained_on=shapes_of(x, 2))

    def prepared(self, batch: Batch, source: str | None = None) -> Batch:
        """Return the rows that reach the model. Under ``prepare``, that is a sample."""
        if self.prepare and source is None:
            batch = self.prepare(sample(batch))
        require_input(batch)
        return unpacked(batch)

    def preprocessed(self, batch: Batch) -> Batch:
        """Apply ``preprocess``. Where it changed only ``x``, it need not be traced again."""
        changed = batch if tuple(batch) in self._unchanged else preprocessed(self.model, batch)
        if changed is batch:
            self._unchanged.add(tuple(batch))
        return changed

    def rows(self, batch: Batch, title: str, source: str | None = None) -> Batch:
        """Check for the terms and metrics that will see these rows. Give the rows that they see."""
        if is_traced(batch):
            return batch
        if holds_whole(batch) and row_count(batch) > 1:  # several batches of a stream
            # They have the same shapes, so the first stands for all unless their values matter.
            count = None if any(map(_checks_values, self.scorers.on(source).values())) else 1
            shapes = jax.tree.flatten(shapes_of(batch, 1))
            if (layout := (source, shapes[1], *shapes[0])) in self._passed:
                return batch
            for number, each in enumerate(itertools.islice(separated(batch), count)):
                with in_whole_batch(number):
                    self.rows(each, title, source)
            if count:
                self._passed.add(layout)
            return batch
        if self.prepare and source is None and "y" in batch:  # a sample could miss a bad target
            count, size = row_count(batch), sample_size(batch)
            for start in range(0, count, size) if count > size else ():
                with located(title, first := min(start, count - size)):  # parts of one shape
                    self.rows(take(batch, slice(first, first + size)), title)
        batch = self.prepared(batch, source)
        self._check_shape(batch["x"], title)
        batch, scorers = self.preprocessed(batch), self.scorers.on(source)
        with jax.ensure_compile_time_eval():  # a mask is computed even while a caller traces
            self._check_groups(scorers, batch, title)
        checked = {name: s for name, s in scorers.items() if s.check or s.view.is_masked}
        outputs = self._outputs_of(checked, batch, title) if checked else {}
        for name, own in outputs.items():
            for start, chunk in [(0, batch)] if is_whole(batch) else chunks(batch):
                shapes = shapes_of(own, None if is_whole(chunk) else row_count(chunk))
                try:
                    with located(title, start), jax.ensure_compile_time_eval():
                        self._check(name, chunk, shapes)
                except KeyError as error:
                    raise self._missing_key(name, error.args[0], batch, title) from None
        return batch

    def _missing_key(self, name: str, key: str, batch: Batch, title: str) -> ValueError:
        view, known, hint = self.scorers[name].view, sorted(batch), ""
        if view.heads and key == "y":
            hint = NO_TARGET
            if view.target_key.startswith("y/"):
                key, known = view.target_key, sorted(named_leaves(batch))
        if name in self.scorers.metrics:
            hint += " To measure it on other rows, use jt.metrics.on."
        return ValueError(
            f"{name!r} needs the key {key!r}, but {title} has only {known}. Add that key to the "
            f"data.{hint}"
        )

    def _outputs_of(self, scorers: Mapping[str, Scorer], batch: Batch, title: str) -> PyTree:
        """Return the shapes of the output that each scorer sees. Each shape is traced once."""
        x = shapes_of(batch["x"], None if is_whole(batch) else self.probe_rows)
        key = title, *batch.keys(), *scorers, jax.tree.structure(x), *jax.tree.leaves(x)
        if key in self._outputs:
            return self._outputs[key]
        if is_whole(batch):
            output = self.predict.eval_shape(self.model, x)
        else:
            output = self._output(batch["x"], title)
        self._outputs[key] = {
            name: jax.eval_shape(scorer.view.of_output, output) if scorer.view.heads else output
            for name, scorer in scorers.items()
        }
        return self._outputs[key]

    def _check(self, name: str, rows: Batch, output: PyTree) -> None:
        scorer = self.scorers[name]
        view, mask = scorer.view, self.scorers.mask_on(name, rows)
        rows = jax.tree.map(np.asarray, view.of_batch(rows))
        if mask is not None:
            mask = np.asarray(mask)
            problem = f"is in the mask of {name!r}. Use booleans, or finite weights of 0 or more."
            require_rows(np.isfinite(mask) & (mask >= 0), "mask", mask, problem)
        if not (scorer.check and (mask is None or mask.any())):
            return
        rows = rows if mask is None else fill_masked(rows, mask) | {MASK: mask}
        try:
            scorer.check(self.show(rows), output, self.train)
            for ignore in self.scorers.missing_marks(name) if "y" in rows else ():
                problem = (
                    f"marks a missing target for a loss, but {name!r} would score it. Wrap that "
                    f"too, as in jt.masked(term, ignore={ignore}), or with ignore=np.nan to score "
                    f"every target."
                )
                require_rows(is_kept(rows["y"], ignore), "y", rows["y"], problem)
            if self.scorers.keys_allowing_nan(self.scorers[name].view.source)[1:]:
                check_values({k: rows[k] for k in rows.keys() & {"offset", "exposure"}}, KNOWN_KEYS)
        except DataError as error:
            row = max(error.row, 0 if mask is None else int((row_totals(mask) > 0).argmax()))
            key = view.target_key if error.key == "y" else error.key
            raise DataError(key, row, error.value, error.problem, column=error.column) from None

    def _check_groups(self, scorers: Mapping[str, Scorer], batch: Batch, title: str) -> None:
        counts = sorted((s.groups, n) for n, s in scorers.items() if s.groups and not s.view.across)
        unmasked = [pair for pair in counts if not scorers[pair[1]].view.is_masked]
        for most, name in counts if "group" in batch else ():
            if (most, name) not in unmasked[1:]:
                group = {"group": np.asarray(batch["group"])}
                with blaming(name, batch, ()):
                    mask = scorers[name].view.mask(batch)
                if mask is None or (mask := np.asarray(mask)).any():
                    kept = group if mask is None else fill_masked(group, mask)
                    with located(title):
                        check_groups(most, name, kept["group"])

    def sources(self, sources: dict[str, Batch]) -> dict[str, Scalar]:
        """Check each source, and give its mean weight."""
        weights = {}
        for name, rows in sources.items():
            title = source_title(name)
            check_data(rows, title, self.scorers.keys_allowing_nan(name))
            weights[name] = mean_weight_of(self.rows(rows, title, name), title)
        return weights

    def _check_shape(self, x: PyTree, title: str) -> None:
        """Rows may differ from those of training, as sequences do, if the model can take them."""
        if self.trained_on is None or _described(x) == _described(self.trained_on):
            return
        try:
            self.predict.eval_shape(self.model, shapes_of(x, self.probe_rows))
        except Exception as error:
            raise ValueError(
                f"In {title}, 'x' has shape {_described(x)}, but the model is trained on "
                f"{_described(self.trained_on)} and cannot take it. Prepare all data sets in the "
                f"same way, with the same columns in the same order. The model raised: {error}"
            ) from None

    def _output(self, x: PyTree, title: str) -> PyTree:
        """Return the output's shapes, for several rows since a model may squeeze a single one."""
        with model_input(x, title):
            output = self.predict.eval_shape(self.model, shapes_of(x, self.probe_rows))
        if any(leaf.shape[:1] != (self.probe_rows,) for leaf in jax.tree.leaves(output)):
            shapes = jax.tree.map(lambda leaf: leaf.shape, output)
            raise ValueError(
                f"For {self.probe_rows} rows of 'x' the model returned shape {shapes}. It must "
                f"take a batch and return arrays of shape [rows, ...]. If it is a function of one "
                f"example, wrap it in jax.vmap."
            )
        return output


def _checks_values(scorer: Scorer) -> bool:
    """A mask that comes only from ``ignore=`` cannot hold a bad value."""
    has_mask = any(each.mask is not None for each in scorer.view.masks)
    return bool(scorer.check or scorer.groups or has_mask)


@contextlib.contextmanager
def model_input(x: PyTree, title: str) -> Iterator[None]:
    """Say which rows a model failed on, where those of its training are not known."""
    try:
        yield
    except Exception as error:
        error.add_note(
            f"The model raised this on {title}, where 'x' has shape {_described(x)}. Check that "
            f"it was built for rows of that shape."
        )
        raise


def _described(x: PyTree) -> str:
    shapes = {name: shape_text(leaf.shape) for name, leaf in named_leaves(x).items()}
    return ", ".join(f"{name}: {shape}" if name else shape for name, shape in shapes.items())


def model_output(owner: Any, model: Model, x: PyTree) -> PyTree:
    return model(x)


def preprocessed(model: Model, batch: Batch) -> Batch:
    """Return the batch with the changes that ``preprocess`` makes to keys other than ``x``."""
    if model.preprocess_fn is None or is_traced(model.statistics):
        return batch

    def changes(rows: Batch) -> Batch:
        rows = jax.tree.map(jnp.asarray, rows) | {"x": as_inputs(model, rows["x"])}
        items = preprocess_batch(model, rows).items()
        return {key: new for key, new in items if key != "x" and new is not rows.get(key)}

    if not jax.eval_shape(changes, shapes_of(batch, None if is_whole(batch) else 2)):
        return batch
    with jax.ensure_compile_time_eval():
        if is_whole(batch):
            return batch | jax.device_get(changes(batch))
        parts = [jax.device_get(changes(chunk)) for _, chunk in chunks(batch)]
    return batch | joined(parts)
