"""Terms and metrics, and how a user's function is called as one."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxtrain.core.arguments import check_count
from jaxtrain.core.batch.rows import Batch, is_whole, row_count
from jaxtrain.core.jaxprs import digest_scope
from jaxtrain.core.promotion import as_float, users_call
from jaxtrain.core.pytrees import PyTree
from jaxtrain.core.terms.context import Context, through_heads
from jaxtrain.core.terms.view import NO_TARGET, View, covers

TermFn: TypeAlias = Callable[[Context], jax.Array]
DataCheck: TypeAlias = Callable[[Batch, PyTree, bool], None]

MAX_GROUPS = 4096  # membership is a dense [groups, rows] array


@dataclasses.dataclass(frozen=True, eq=False)
class Scorer:
    """What terms and metrics share. ``jt.Term`` describes the fields."""

    value: Callable[[Context], PyTree]
    _: dataclasses.KW_ONLY
    frozen: PyTree = None
    check: DataCheck | None = None
    couples_rows: bool = False
    groups: int | None = None
    compares_groups: int | None = None
    follows_task: bool = False
    whole_rows: bool = False
    view: View = dataclasses.field(default=View(), repr=False)

    def __post_init__(self) -> None:
        if self.groups is not None:
            check_count("groups", self.groups, most=MAX_GROUPS)

    def __call__(self, ctx: Context) -> PyTree:
        """Compute the value within another term, which must declare all that this one needs."""
        _require_declared(ctx, self)
        return self.value(through_heads(ctx, self.view.heads))


@dataclasses.dataclass(frozen=True, eq=False)
class Term(Scorer):
    """A term that needs more than a plain function, such as state, parameters or a data check.

    Each function below that takes ``ctx`` receives a ``jt.Context``. The term's arrays are kept in
    the ``jt.TrainState``, so they are saved in checkpoints.

    Attributes:
        value: A function ``value(ctx)`` that returns one value for each row, or a scalar.
        init: A function ``init(ctx)`` that returns the term's first memory, which is any pytree of
            arrays to keep between steps. It is called on a sample of the data.
        update: A function ``update(ctx)`` that returns the next memory. It is called just before
            ``value``, which finds the result in ``ctx.memory`` and is differentiated through it.
            The new memory is kept after a training step, but not after an evaluation.
        init_params: A function ``init_params(ctx)`` that returns the term's own parameters, such as
            those of a discriminator. ``value`` reads them as ``ctx.term_params``.
        optimizer: The optax optimizer that trains those parameters to minimise the term, whatever
            its mu is.
        frozen: Fixed arrays, such as a teacher's weights, that ``value`` reads as ``ctx.frozen``.
            If ``value`` closed over them instead, they would be compiled into the step as
            constants.
        check: A function ``check(batch, output, train)`` that raises an error for bad data, usually
            with ``jt.require_rows``. It is called outside ``jit``, on part of the data at a time.
            ``batch`` holds NumPy arrays, ``output`` holds the shapes and types of the model's
            output, and ``train`` says whether the rows are training data.
        veto: A function ``veto(ctx)`` that returns a boolean scalar. When it is true, the step's
            update is skipped.
        couples_rows: Whether the value depends on the batch as a whole, as a variance over rows
            does. ``Trainer(accumulate=)`` refuses such a term, because it splits the batch.
        groups: The largest number of distinct labels that ``batch["group"]`` may hold, up to 4,096.
            Data with more labels is refused.
        compares_groups: For a term that is 0 unless two groups share a batch, the number of rows
            that each of them needs there, or 0 if they may come in different batches. Data in
            which that never happens is refused.
        follows_task: Whether the value is computed from ``ctx.task()``, and so leaves out the rows
            that the task's mask does.
        whole_rows: Whether ``value`` gives one number for each row, even under a mask of positions.
        view: The outputs, targets and rows that it is shown, as ``jt.head`` and ``jt.masked`` set.
        exact_gradient: Set it to False if the gradient differs from that of the value on purpose,
            as when it is reversed or stopped. ``jt.check`` then does not compare the two.
        reverses_gradient: Whether the model is trained to raise the value, as against a
            discriminator. A controller that keeps a term below a limit is then refused.
        expected: For a task, a function ``expected(ctx)`` that converts the output to the predicted
            mean of ``y``, such as logits to probabilities.
        missing_targets: For a task, whether ``y`` may hold NaN to mark a missing target.
        uses_exposure: For a task, whether it adds ``log(exposure)`` to the output. The built-in
            metrics then do the same.

    >>> drift = jt.Term(
    ...     lambda ctx: ((ctx.params["w"] - ctx.memory) ** 2).sum(),
    ...     init=lambda ctx: ctx.params["w"],
    ... )
    """

    _: dataclasses.KW_ONLY
    init: Callable[[Context], PyTree] | None = None
    update: Callable[[Context], PyTree] | None = None
    init_params: Callable[[Context], PyTree] | None = None
    optimizer: optax.GradientTransformation | None = None
    veto: TermFn | None = None
    exact_gradient: bool = True
    reverses_gradient: bool = False
    expected: TermFn | None = None
    missing_targets: bool = False
    uses_exposure: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.update and not self.init:
            raise ValueError("A Term with update= needs init= to make its first memory.")
        if (self.init_params is None) != (self.optimizer is None):
            raise ValueError("A Term's own parameters need both init_params= and optimizer=.")


@dataclasses.dataclass(frozen=True, eq=False)
class Metric(Scorer):
    """A metric that is more than a weighted mean over rows, or that checks its data.

    Attributes:
        value: A function of a ``jt.Context`` that returns one value for each row, or a scalar. With
            ``finish`` or ``over_pass``, it returns any pytree of arrays of shape ``[rows, ...]``.
        finish: A function that receives the weighted means of ``value`` over an epoch or a data
            set, and returns a number, an array or a dict of these. Each entry becomes a column of
            the history, such as ``valid/iou/0``.
        over_pass: An alternative to ``finish`` for a metric that needs all rows at once, as the AUC
            does. It is called as ``over_pass(values, weight)`` with NumPy arrays for the whole data
            set, so a single step does not report such a metric.
        frozen, check, groups: These and the other arguments mean the same as for ``jt.Term``.

    >>> bias_ratio = jt.Metric(
    ...     lambda ctx: (ctx.output[:, 0], ctx.batch["y"]), finish=lambda mean: mean[0] / mean[1]
    ... )
    """

    _: dataclasses.KW_ONLY
    finish: Callable[[PyTree], Any] | None = None
    over_pass: Callable[[PyTree, np.ndarray], Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.finish and self.over_pass:
            raise ValueError("A Metric takes finish= or over_pass=, not both.")


@dataclasses.dataclass(frozen=True)
class OfSums:
    """The ``value`` of a scalar term that is a function of sums over the rows.

    In evaluation, and as a metric, it is reported from the sums over all batches. ``finish`` is
    then given NumPy arrays, which may have a further last axis.
    """

    sums: Callable[[Context], PyTree]
    finish: Callable[[PyTree], Any]

    def __call__(self, ctx: Context) -> jax.Array:
        return self.finish(self.sums(ctx))


def as_term(name: str, term: Scorer | TermFn) -> Term:
    if isinstance(term, Metric) and not (term.finish or term.over_pass or term.view.source):
        return Term(**_shared_fields(term))
    return term if isinstance(term, Term) else Term(_function_of_context(name, term))


def as_metric(name: str, metric: Scorer | TermFn) -> Metric:
    if not isinstance(metric, Term):
        return metric if isinstance(metric, Metric) else Metric(_function_of_context(name, metric))
    if metric.init or metric.init_params:
        raise ValueError(
            f"The metric {name!r} has state (memory or parameters), which only a term can keep. "
            f"To log it, add it to the objective with mu=0."
        )
    return Metric(**_shared_fields(metric))


def _shared_fields(scorer: Scorer) -> dict[str, Any]:
    return {field.name: getattr(scorer, field.name) for field in dataclasses.fields(Scorer)}


def _function_of_context(name: str, fn: Any) -> TermFn:
    try:
        signature = inspect.signature(fn)
        signature.bind("ctx")
    except TypeError as error:
        raise TypeError(
            f"{name!r} must be a function of one argument, ctx, but got {fn!r}. Call a built-in "
            f"factory, as in jt.losses.cross_entropy(), or wrap a loss(output, y) as lambda ctx: "
            f"loss(ctx.output, ctx.batch['y'])."
        ) from error
    if signature.return_annotation in (Term, Metric):
        raise TypeError(
            f"{name!r} is a factory, which returns the term or metric when it is called. Call it: "
            f"{getattr(fn, '__name__', 'factory')}()."
        )
    return fn


def _require_declared(ctx: Context, inner: Scorer) -> None:
    """Refuse a call within a function that loses an option on which the value depends."""
    if (outer := ctx.scope.scorer) is None:
        return
    options = ["init", "init_params", "frozen", *["couples_rows"] * (ctx.weighting.share < 1)]
    options += ["whole_rows"] * (ctx.mask is not None and ctx.mask.ndim > 1)
    options += ["veto"] * isinstance(outer, Term)
    options += ["uses_exposure"] * (ctx.scope.name == "task" and "exposure" in ctx.batch)
    options += ["finish", "over_pass"] * (not (_has(outer, "finish") or _has(outer, "over_pass")))
    lost = [option for option in options if _has(inner, option) and not _has(outer, option)]
    view = inner.view
    if view.is_masked or view.across or view.source not in (None, outer.view.source):
        lost.append("mask or source")
    if lost:
        raise ValueError(
            f"{ctx.scope.name!r} calls a term or metric inside a function, which loses its "
            f"{lost[0]} and so changes its value. To give a term another output or target, use "
            f"jt.head(term, ...), and to restrict it to some rows, use jt.masked. To sum several "
            f"terms, add each to the objective. If you want just its formula, call term.value(ctx)."
        )


def _has(scorer: Scorer, option: str) -> bool:
    value = getattr(scorer, option, None)
    return value is not None and value is not False


@contextlib.contextmanager
def blaming(name: str, batch: Batch, heads: Collection[Any], more: str = "") -> Iterator[None]:
    """Name the term or metric in any error that its function raises."""
    try:
        yield
    except KeyError as error:
        raise ValueError(
            f"{name!r} needs the key {error}. The data has {sorted(batch)}{more}. Add the key, or "
            f"correct its spelling.{NO_TARGET if heads and error.args == ('y',) else ''}"
        ) from error
    except Exception as error:
        error.add_note(f"Raised while evaluating {name!r}.")
        raise


def call_scorer(name: str, fn: Callable[[Context], PyTree], ctx: Context) -> PyTree:
    features = f" and the model's features are {sorted(ctx.features)}"
    with blaming(name, ctx.batch, ctx.scope.heads, features), digest_scope(f"term/{name}"):
        try:
            return users_call(fn, ctx)
        except KeyError as error:
            if error.args not in [(let,) for let in ctx.scope.lets]:
                raise
            raise ValueError(
                f"{name!r} needs the key {error}, but that let is not computed here. A let needs "
                f"the keys that it reads. It is seen only by later ones and on its own source, and "
                f"not under jt.across or by a loss that jt.head recomputes for a penalty. Add "
                f"those keys, or compute the value within {name!r}."
            ) from error


def rows_or_scalar(name: str, fn: Callable[[Context], PyTree], ctx: Context) -> jax.Array:
    value, rows = call_scorer(name, fn, ctx), row_count(ctx.batch)
    if not (hasattr(value, "shape") or isinstance(value, int | float)):
        raise TypeError(
            f"{name!r} returned {type(value).__name__}. Return an array of shape [rows] or []. For "
            f"a metric that gives several numbers, use jt.Metric(fn, finish=lambda means: means)."
        )
    if ctx.weighting.counts is not None and jnp.ndim(value):
        value = _covered(name, as_float(value), ctx.weighting.counts)
        return value.mean(tuple(range(ctx.weighting.counts.ndim, value.ndim)))
    if is_whole(ctx.batch):
        return as_float(value).mean(tuple(range(1, jnp.ndim(value))))
    if jnp.shape(value) not in ((), (rows,)):
        raise ValueError(
            f"{name!r} returned shape {jnp.shape(value)}, but must return one value for each row, "
            f"with shape ({rows},), or a scalar. Reduce the other axes, as in .mean(axis=-1), and "
            f"check that no ({rows}, 1) array was broadcast against a ({rows},) one. To use only "
            f"some positions, wrap it in jt.masked."
        )
    return as_float(value)


def row_arrays(name: str, fn: Callable[[Context], PyTree], ctx: Context) -> PyTree:
    raw = jax.tree.map(as_float, call_scorer(name, fn, ctx))
    if not is_whole(ctx.batch) and any(
        leaf.shape[:1] != (row_count(ctx.batch),) for leaf in jax.tree.leaves(raw)
    ):
        raise ValueError(
            f"{name!r} returned shapes {jax.tree.map(jnp.shape, raw)}. Here it must return arrays "
            f"of shape [rows, ...], so do not reduce over the rows."
        )
    if (counts := ctx.weighting.counts) is not None:
        return jax.tree.map(lambda leaf: _covered(name, leaf, counts), raw)
    return raw


def _covered(name: str, values: jax.Array, mask: jax.Array) -> jax.Array:
    if not covers(mask, values):
        raise ValueError(
            f"{name!r} returned shape {values.shape}, but its mask has shape {mask.shape}. Return "
            f"one value for each entry of the mask, and leave the mean to jt.masked. If the term "
            f"has one value for each row, give a mask of shape [rows]."
        )
    return values
