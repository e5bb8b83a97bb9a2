"""Match targets to a model's output, for the built-in losses and metrics.

Nothing here broadcasts: shapes may differ only by trailing axes of length one.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.batch.checks import LEAVE_OUT, require_rows
from jaxtrain.core.batch.rows import Batch, shape_text
from jaxtrain.core.promotion import as_float, standard_promotion
from jaxtrain.core.pytrees import PyTree, is_float
from jaxtrain.core.terms.context import Context
from jaxtrain.core.terms.view import MASK, View

Shape = tuple[int, ...]

_BY_CLASS = (
    "The mask has an entry for each class, as ignore= gives on one-hot rows, but classes can only "
    "be left out together. Give class numbers, with the ignored value where a label is missing, or "
    "give the loss and its metrics a mask without the last axis."
)


def single(output: PyTree) -> jax.Array:
    """The output, which must be one array."""
    _shape(output)
    return output


def target(batch: Batch) -> Any:
    """``y``, which must be one array."""
    if not hasattr(y := batch["y"], "shape"):
        raise TypeError(
            f"'y' is a {type(y).__name__}, but built-in terms need one array. Choose one with "
            f"jt.head(term, name) or jt.head(term, target=...)."
        )
    return y


@standard_promotion()
def prediction(ctx: Context) -> jax.Array:
    """The model's output plus the batch's ``offset``, if it has one."""
    shape = _shape(ctx.output)
    if "offset" not in ctx.batch:
        return ctx.output
    if not hasattr(offset := ctx.batch["offset"], "shape"):
        raise TypeError(
            f"'offset' has an entry for each head, but {ctx.scope.name!r} is on no head. Choose "
            f"one with jt.head(term, name), or give a single array."
        )
    if _trimmed(offset.shape) == shape[:1]:
        return ctx.output + offset.reshape(-1, *[1] * (len(shape) - 1))
    _require_same("offset", offset.shape, shape)
    return ctx.output + offset.reshape(shape)


def require_logits(ctx: Context) -> None:
    if ctx.output is ctx.scope.probabilities:
        raise ValueError(
            f"The model ends in a sigmoid, a softmax or an exponential, but {ctx.scope.name!r} "
            f"takes logits or log rates. Remove that last activation; jt.expected then gives the "
            f"probabilities or means. To keep the model as it is, undo the activation, as in "
            f"jt.head(term, output=jnp.log), or output=jax.scipy.special.logit for a sigmoid."
        )


def exposure(ctx: Context) -> jax.Array:
    """Each row's exposure, shaped to meet ``paired``; ones if the batch has none."""
    output = _narrow(single(ctx.output))
    each = ctx.batch.get("exposure", jnp.ones(len(output), output.dtype))
    return as_float(each).reshape(-1, *[1] * (output.ndim - 1))


@standard_promotion()
def exposed(ctx: Context) -> jax.Array:
    """The prediction plus the logarithm of the exposure, shaped to meet ``paired``."""
    require_logits(ctx)
    output = _narrow(prediction(ctx))
    return output + jnp.log(exposure(ctx)) if "exposure" in ctx.batch else output


@standard_promotion()
def paired(ctx: Context) -> tuple[jax.Array, jax.Array]:
    """The prediction, and ``y`` in the same shape as floats. ``[rows, 1]`` becomes ``[rows]``."""
    output, y = prediction(ctx), target(ctx.batch)
    _require_same("y", y.shape, output.shape)
    output = _narrow(output)
    return output, y.reshape(output.shape).astype(jnp.result_type(y, output, jnp.float32))


def rank(ctx: Context) -> int:
    """How many axes a term's values have: that of the rows, or those of the mask."""
    return 1 if ctx.mask is None else ctx.mask.ndim


def row_mean(ctx: Context, values: jax.Array) -> jax.Array:
    """One value for each row or, under a mask of positions, for each of those."""
    return values.mean(tuple(range(rank(ctx), values.ndim)))


def is_single_logit(output: PyTree, mask: Any) -> bool:
    """For each row, or for each position of the mask."""
    shape = _shape(output)
    return shape[-1] == 1 or len(shape) == (1 if mask is None else mask.ndim)


def is_yes_or_no(ctx: Context) -> bool:
    """Whether each logit is a decision of its own, as opposed to one of several classes."""
    is_single, shape = is_single_logit(ctx.output, ctx.mask), _shape(ctx.output)
    if not (is_single and shape[1:] and shape[-1] > 1):
        return is_single
    if 0 in ctx.ignored:
        raise ValueError(
            f"{ctx.scope.name!r} has ignore=0, but 'y' has the output's shape, so that would leave "
            f"out every zero of a one-hot row, and not class 0. Give class numbers, as in "
            f"y.argmax(-1). To score only the ones of yes-or-no labels, pass a mask instead."
        )
    loss, own = ctx.scope.loss, ctx.scope.scorer
    if loss and own and loss.check is check_classes and loss.view.heads == own.view.heads:
        raise ValueError(f"The loss chooses among classes, but for {ctx.scope.name!r}: {_BY_CLASS}")
    return True


def is_multi_label(ctx: Context) -> bool:
    """Whether the output is ``[rows, labels]``, as a mask of that same shape says."""
    return rank(ctx) == len(_shape(ctx.output)) == 2


def predicted_class(ctx: Context) -> jax.Array:
    """The class with the largest logit as a boolean one-hot array, unless that class is ignored."""
    logits = prediction(ctx)
    is_scored = ~np.isin(np.arange(logits.shape[-1]), ctx.ignored)
    return label_mask(logits.argmax(-1), logits) & jnp.broadcast_to(is_scored, logits.shape)


def binary_decisions(ctx: Context) -> tuple[jax.Array, jax.Array]:
    """Where the model says yes, and where ``y`` does."""
    require_logits(ctx)
    logits, y = paired(ctx)
    return (exposed(ctx) if ctx.uses_exposure else logits) > 0, y > 0.5


def class_numbers(ctx: Context) -> jax.Array:
    y, shape = ctx.batch["y"], _shape(ctx.output)
    return y.reshape(shape[:-1]) if holds_labels(y.shape, shape) else y.argmax(-1)


def divergence(ctx: Context, reference: jax.Array, logits: jax.Array) -> jax.Array:
    """KL(reference || logits) for each row. A logit of its own label stands for two classes."""
    require_logits(ctx)
    if is_single_logit(logits, ctx.mask) or loss_checks_by(ctx, check_binary):
        reference, logits = (jnp.stack([0 * z, z], axis=-1) for z in (reference, logits))
    log_p, log_q = jax.nn.log_softmax(reference), jax.nn.log_softmax(logits)
    possible = log_p != -jnp.inf  # a class that the reference rules out adds nothing
    gap = jnp.where(possible, log_p, 0) - jnp.where(possible, log_q, 0)
    return row_mean(ctx, (jnp.exp(log_p) * gap).sum(-1))


def loss_on_output(ctx: Context) -> Any:
    """Return the loss that is on just the output that ``ctx`` shows, if there is one."""
    loss, shown = ctx.scope.loss, View(tuple(head for head, _ in ctx.scope.heads))
    return loss if loss and loss.view.outputs == shown.outputs else None


def loss_checks_by(ctx: Context, *checks: Any) -> bool:
    """Whether that loss has one of these data checks, which say what kind its target is."""
    return bool(loss := loss_on_output(ctx)) and loss.check in checks


def holds_labels(y: Shape, logits: Shape) -> bool:
    """Whether ``y`` holds class numbers, as opposed to one-hot or soft rows."""
    if len(logits) < 2 or logits[-1] < 2:
        raise ValueError(
            f"Classes need an output of shape [rows, classes] with two or more classes, but the "
            f"model's is {shape_text(logits)}. For a single logit use "
            f"jt.losses.binary_cross_entropy()."
        )
    if y == logits:
        return False
    if _trimmed(y) != _trimmed(logits[:-1]):
        raise ValueError(
            f"'y' has shape {shape_text(y)} and the model's output {shape_text(logits)}. Give "
            f"class numbers of shape {shape_text(logits[:-1])}, or one-hot rows of the output's "
            f"shape. If the classes come first in the output, move them last, as in "
            f"jt.head(term, output=lambda out: jnp.moveaxis(out, 1, -1))."
        )
    return True


def label_mask(y: jax.Array, logits: jax.Array) -> jax.Array:
    """Class numbers as a boolean one-hot array. A label out of range matches no class."""
    labels = y.reshape(*logits.shape[:-1], 1).astype(y.dtype if is_float(y) else jnp.int32)
    return labels == jax.lax.broadcasted_iota(labels.dtype, logits.shape, logits.ndim - 1)


def own_logits(y: jax.Array, logits: jax.Array) -> jax.Array:
    """The logit of each label; NaN for a label out of range."""
    y = y.reshape(*logits.shape[:-1], 1)
    numbers = y.astype(jnp.int32)
    is_class = (numbers >= 0) & (numbers < logits.shape[-1]) & (numbers.astype(y.dtype) == y)
    taken = jnp.take_along_axis(logits, jnp.where(is_class, numbers, 0), -1, "promise_in_bounds")
    return jnp.where(is_class, taken, jnp.nan)[..., 0]


@jax.custom_jvp
def negative_log_p(y: jax.Array, logits: jax.Array) -> jax.Array:
    """The cross-entropy of class numbers, with a gradient that is one pass over the logits."""
    return jax.nn.logsumexp(logits, -1) - own_logits(y, logits)


@negative_log_p.defjvp
def _slope(
    primals: tuple[jax.Array, ...], tangents: tuple[Any, ...]
) -> tuple[jax.Array, jax.Array]:
    y, logits = primals
    total = jax.nn.logsumexp(primals[1], -1)
    p = jnp.exp(logits - total[..., None])
    slope = jnp.where(label_mask(y, logits), p - 1, p)
    return total - own_logits(y, logits), (slope * tangents[1]).sum(-1)


def check_paired(batch: Batch, output: PyTree, train: bool) -> None:
    y = target(batch)
    _require_same("y", y.shape, _shape(output))
    _require_finite(y)


def check_binary(batch: Batch, output: PyTree, train: bool) -> None:
    check_paired(batch, output, train)
    y = batch["y"]
    problem = "is outside 0 to 1. Code the two classes as 0 and 1, for example with y > 0."
    _require_labels((y >= 0) & (y <= 1), y, problem)


def check_counts(batch: Batch, output: PyTree, train: bool) -> None:
    check_paired(batch, output, train)
    _require_labels(
        batch["y"] >= 0, batch["y"], "is a negative count. Correct it, or drop the row."
    )
    check_exposure(batch, output, train)


def check_exposure(batch: Batch, output: PyTree, train: bool) -> None:
    if "exposure" in batch:
        problem = "is not a positive exposure. Drop the row."
        least = np.finfo(jax.dtypes.canonicalize_dtype(float)).tiny
        require_rows(batch["exposure"] >= np.float64(least), "exposure", batch["exposure"], problem)


def check_classes(batch: Batch, output: PyTree, train: bool) -> None:
    y, classes = target(batch), _shape(output)[-1]
    _require_finite(y)
    if holds_labels(y.shape, output.shape):
        if y.dtype.kind not in "biu":
            problem = "is a fractional label. Use whole class numbers, or [rows, classes] shares."
            require_rows(y == np.round(y), "y", y, problem)
        problem = (
            f"is out of range for the model's {classes} classes. Number them from 0 to "
            f"{classes - 1}, or widen the model's output."
        )
        _require_labels((y >= 0) & (y < classes), y, problem)
    elif MASK in batch and batch[MASK].shape == y.shape:
        raise ValueError(_BY_CLASS)
    else:
        require_rows(y >= 0, "y", y, "is a negative class probability. Use shares from 0 to 1.")
        totals = y.sum(-1, dtype=np.float64)
        problem = (
            "is the sum of its class probabilities and should be 1. Divide by it; for several "
            "labels in a row, use binary_cross_entropy() and binary_accuracy(), and wrap other "
            "metrics in jt.masked(metric, ignore=np.nan)."
        )
        require_rows(np.abs(totals - 1) <= 0.02, "y", totals, problem)


def check_classes_or_binary(batch: Batch, output: PyTree, train: bool) -> None:
    check = check_binary if is_single_logit(output, batch.get(MASK)) else check_classes
    check(batch, output, train)


def _require_finite(y: np.ndarray) -> None:
    problem = "is missing or infinite. Fill it in, or drop the row."
    require_rows(np.isfinite(y), "y", y, problem + LEAVE_OUT.format("np.nan"))


def _require_labels(ok: np.ndarray, y: np.ndarray, problem: str) -> None:
    if not ok.all():
        require_rows(ok, "y", y, problem + LEAVE_OUT.format(f"{float(y[~ok][0]):g}"))


def _narrow(output: jax.Array) -> jax.Array:
    """XLA's CPU back end can be eight times slower on a last axis of length one."""
    return output.reshape(_trimmed(output.shape))


def _shape(output: PyTree) -> Shape:
    if not hasattr(output, "shape"):
        raise TypeError(
            f"The model returned a {type(output).__name__}, but built-in terms need one array. "
            f"Choose one with jt.head(term, name), or return the rest as features."
        )
    return output.shape


def _trimmed(shape: Shape) -> Shape:
    return _trimmed(shape[:-1]) if len(shape) > 1 and shape[-1] == 1 else shape


def _require_same(key: str, shape: Shape, output: Shape) -> None:
    if _trimmed(shape) != _trimmed(output):
        raise ValueError(
            f"{key!r} has shape {shape_text(shape)} and the model's output {shape_text(output)}. "
            f"Give one value for each output; for class numbers, use jt.losses.cross_entropy()."
        )
