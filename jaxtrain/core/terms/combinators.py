"""Show a term or a metric other outputs, targets or rows. All its options stay as they are."""

import dataclasses
import numbers
from typing import Any

from jaxtrain.core.arguments import check_name
from jaxtrain.core.batch.rows import KNOWN_KEYS
from jaxtrain.core.terms.term import Metric, Scorer, TermFn, as_metric, as_term
from jaxtrain.core.terms.view import Head, Mask, OfBatch, OfOutput


def head(
    term: Scorer | TermFn,
    name: str | int | None = None,
    *,
    output: OfOutput = None,
    target: OfBatch = None,
) -> Any:
    """Apply a term or a metric to one head of a model that has several outputs.

    The term sees ``output[name]`` as the model's output and ``y[name]`` as the target. A penalty
    that is computed from the task, such as ``irm``, uses the objective's first loss on the same
    head.

    Args:
        term: The term or metric to apply.
        name: The key or index that selects the head from both the output and ``y``.
        output: Selects the output in another way than ``name`` does. It is a key, an index, or a
            function of the model's whole output.
        target: Selects the target in another way than ``name`` does. It is a key of the batch, or a
            function of the batch.

    >>> kind = jt.head(jt.losses.cross_entropy(), "kind")
    >>> size = jt.head(jt.losses.squared_error(), output=lambda out: out[:, 0], target="size")
    """
    if name is None and output is None and target is None:
        raise TypeError("jt.head needs the head's name, or output= or target=.")
    if not isinstance(name, str | int | None):
        raise TypeError(f"A head's name is a key or an index, got {name!r}. Pass that as output=.")
    _check_selector("output", output, str | int, "the model's output")
    _check_selector("target", target, str, "the batch")
    own = _as_either("jt.head", term)
    step = Head(name, name if output is None else output, target)
    return dataclasses.replace(own, view=own.view.within(step))


def masked(term: Scorer | TermFn, mask: OfBatch = None, *, ignore: float | None = None) -> Any:
    """Restrict a term or a metric to some rows or positions, and average it over those.

    Give ``mask``, ``ignore`` or both.

    Args:
        term: The term or metric to restrict. If it is your own function, it must return one value
            for each entry of the mask, without averaging them.
        mask: The key under which the batch holds the mask, or a function that computes the mask
            from the batch. The mask has shape ``[rows]`` or ``[rows, ...]``, and holds booleans
            that are true for the entries to keep, or weights of 0 or more.
        ignore: A target value, such as -100, 255 or NaN, that marks the entries to leave out.

    >>> tokens = jt.masked(jt.losses.cross_entropy(), ignore=-100)
    >>> padded = jt.masked(lambda ctx: (ctx.output - ctx.batch["y"]) ** 2, "mask")
    """
    if mask is None and ignore is None:
        raise TypeError("jt.masked needs a mask, such as a key of the batch, or ignore=.")
    if isinstance(mask, numbers.Number):
        raise TypeError(f"To leave out the label {mask}, pass ignore={mask}.")
    _check_selector("mask", mask, str, "the batch")
    if not isinstance(ignore, numbers.Real | None):
        raise TypeError(f"ignore must be one number, got {ignore!r}. For several, pass a mask.")
    own = _as_either("jt.masked", term)
    return dataclasses.replace(own, view=own.view.within(Mask(mask, ignore)))


def across(term: Scorer | TermFn, source: str) -> Any:
    """Make a group penalty compare the training batch with a source, as in domain adaptation.

    The term sees the rows, outputs and features of both. The batch's own rows form group 0, and the
    source's rows form group 1.

    Args:
        term: A term or metric that compares two groups.
        source: The name under which the other data set is given to ``fit(sources=)``. That data set
            needs no labels.

    >>> coral = jt.across(jt.penalties.coral(2, "hidden"), "target")
    """
    check_name("source", source, KNOWN_KEYS)
    own = _as_either("jt.across", term)
    if own.view.across:
        raise ValueError(
            "jt.across compares with one source, but this term already has one. Add a separate "
            "term for each source."
        )
    if own.groups == 1 or (own.check and not own.groups):
        raise ValueError(
            "jt.across needs a term that compares two groups, such as jt.penalties.coral(2, "
            "features). To evaluate a term on a source's rows, use objective.add(..., on=source)."
        )
    view = dataclasses.replace(own.view, across=source)
    return dataclasses.replace(own, view=view, couples_rows=True, compares_groups=None)


def on(metric: Scorer | TermFn, source: str) -> Metric:
    """Return a version of ``metric`` that is computed on a source instead of the batch's rows.

    Args:
        metric: The metric to compute. It cannot be one that has ``over_pass``.
        source: The name under which the data set is given to ``fit(sources=)``.

    >>> metrics = {"target accuracy": jt.metrics.on(jt.metrics.accuracy(), "target")}
    """
    check_name("source", source, KNOWN_KEYS)
    own = as_metric("The argument of jt.metrics.on", metric)
    return dataclasses.replace(own, view=dataclasses.replace(own.view, source=source))


def _as_either(what: str, term: Scorer | TermFn) -> Scorer:
    return term if isinstance(term, Metric) else as_term(f"The argument of {what}", term)


def _check_selector(name: str, given: Any, kinds: Any, of: str) -> None:
    if not (given is None or callable(given) or isinstance(given, kinds)):
        raise TypeError(
            f"{name} must be a key or a function of {of}, got {type(given).__name__}. To use an "
            f"array, put it in the data, and pass its key."
        )
