"""Which outputs, targets and rows a term is shown. ``combinators.py`` builds views.

Everything here takes NumPy arrays on the host as well as traced ones, so that a term's check sees
what the term will.
"""

import dataclasses
import functools
import math
import types
from collections.abc import Callable, Mapping, Set
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.batch.rows import Batch, is_whole, row_count
from jaxtrain.core.promotion import standard_promotion, users_call
from jaxtrain.core.pytrees import PyTree, is_float

OfBatch: TypeAlias = str | Callable[[Batch], Any] | None
OfOutput: TypeAlias = str | int | Callable[[PyTree], PyTree] | None

TARGETS = frozenset({"y", "offset", "exposure", "group"})
MASK = "_mask"  # where a masked term's check finds the mask in its batch
NO_TARGET = (
    " Under jt.head(term, name) the target is y[name]. Make 'y' a dict with that name, or pass "
    "target=; to keep 'y' as it is, pass output= in place of the name."
)


@dataclasses.dataclass(frozen=True)
class Head:
    name: str | int | None
    output: OfOutput
    target: OfBatch

    @property
    def offset_keys(self) -> tuple[Any, ...]:
        """The keys under which it looks for its entry of an ``offset``, in that order."""
        return self.output, self.name, self.target

    def of_output(self, output: PyTree) -> PyTree:
        if self.output is None:
            return output
        if callable(self.output):
            return users_call(self.output, output)
        if (entry := _entry(output, self.output)) is None:
            raise ValueError(
                f"jt.head cannot find {self.output!r} in the model's output, which is "
                f"{jax.tree.map(jnp.shape, output)}. Return a dict or a tuple with that entry, or "
                f"pass a function, as in output=lambda out: out[:, 0]."
            )
        return entry

    def of_batch(self, batch: Batch) -> Batch:
        """Return the batch with this head's target as ``y``, or without ``y`` if it has none."""
        batch = batch.copy()
        if self.target is not None:
            try:
                batch["y"] = (
                    users_call(self.target, batch) if callable(self.target) else batch[self.target]
                )
            except KeyError:
                batch["y"] = None
        elif self.name is not None:
            batch["y"] = _entry(batch.get("y"), self.name)
        if "offset" in batch.keys() and isinstance(batch["offset"], Mapping | tuple):  # noqa: SIM118
            entries = (_entry(batch["offset"], key) for key in self.offset_keys)
            batch["offset"] = next((entry for entry in entries if entry is not None), None)
        for key in batch.keys() & {"y", "offset"}:
            if batch[key] is None:
                del batch[key]
        return batch


@dataclasses.dataclass(frozen=True)
class Mask:
    mask: OfBatch
    ignore: float | None


@dataclasses.dataclass(frozen=True)
class View:
    """The outputs, targets and rows that a term or a metric is shown. The default is everything.

    Attributes:
        steps: The heads and masks, outermost first.
        across: The source whose rows join the batch's as a second group.
        source: The source whose rows it is shown, or None for the batch's own.
    """

    steps: tuple[Head | Mask, ...] = ()
    across: str | None = None
    source: str | None = None

    def within(self, step: Head | Mask) -> Self:
        return dataclasses.replace(self, steps=(step, *self.steps))

    @property
    def heads(self) -> tuple[Head, ...]:
        return tuple(step for step in self.steps if isinstance(step, Head))

    @property
    def outputs(self) -> tuple[Any, ...]:
        """The path to the output that the term is shown, in steps that can be compared."""
        return tuple(_comparison_key(head.output) for head in self.heads if head.output is not None)

    @property
    def targets(self) -> tuple[Any, ...]:
        """The path to its target, likewise."""
        chosen = (head.name if head.target is None else head.target for head in self.heads)
        return tuple(_comparison_key(each) for each in chosen if each not in (None, "y"))

    @property
    def ignored(self) -> tuple[float, ...]:
        return tuple(each.ignore for each in self.masks if each.ignore is not None)

    @property
    def target_key(self) -> str:
        """Where the term's ``y`` is in the data, for messages."""
        key = "y"
        for head in self.heads:
            if head.target is not None:
                key = head.target if isinstance(head.target, str) else "the target"
            elif head.name is not None:
                key = f"{key}/{head.name}"
        return key

    @property
    def is_masked(self) -> bool:
        return bool(self.masks)

    @property
    def masks(self) -> tuple[Mask, ...]:
        return tuple(step for step in self.steps if isinstance(step, Mask))

    def of_batch(self, batch: Batch) -> Batch:
        return functools.reduce(lambda rows, head: head.of_batch(rows), self.heads, batch)

    def of_output(self, output: PyTree) -> PyTree:
        return functools.reduce(lambda part, head: head.of_output(part), self.heads, output)

    def mask(self, batch: Batch) -> Any:
        """The weight of each row or position, ``[rows, ...]``, or None if there is no mask."""
        target, joint = self.of_batch(batch), None
        for step in self.steps:
            if isinstance(step, Head):
                batch = step.of_batch(batch)
                continue
            if step.mask is not None:
                given = users_call(step.mask, batch) if callable(step.mask) else batch[step.mask]
                joint = joint_mask(joint, _as_mask(given, batch))
            if step.ignore is not None:
                joint = joint_mask(joint, _as_mask(is_kept(target["y"], step.ignore), batch))
        return joint


@standard_promotion()
def joint_mask(a: Any, b: Any) -> Any:
    """The product of two masks, which line up by their first axes."""
    if a is None or b is None:
        return b if a is None else a
    a, b = sorted((a, b), key=np.ndim)
    if not covers(a, b):
        raise ValueError(
            f"Two masks of one term have shapes {a.shape} and {b.shape}. Make one shape equal to "
            f"the leading axes of the other."
        )
    return expand_like(a, b) * b


def covers(mask: Any, array: Any) -> bool:
    return array.shape[: mask.ndim] == mask.shape


def expand_like(mask: Any, array: Any) -> Any:
    """``mask`` with as many axes as ``array``."""
    return mask.reshape(*mask.shape, *[1] * (array.ndim - mask.ndim))


def row_totals(mask: Any) -> Any:
    return mask.reshape(len(mask), -1).sum(1)


def fill_masked(
    batch: Batch, mask: Any, only: tuple[float, ...] | None = None, keys: Set[str] = TARGETS
) -> Batch:
    """Replace each masked entry under these keys by a copy of one that is kept.

    So a term meets only values that passed its check. Masking its result would not do: the
    gradient through a NaN is NaN, even times 0. With ``only``, other finite values are left alone.
    """

    def fill(array: Any) -> Any:
        xp: Any = np if _on_host(mask, array) else jnp
        shared = min(mask.ndim, array.ndim)
        kept = mask.reshape(*mask.shape[:shared], -1).sum(-1) > 0
        if not covers(kept, array):
            return array
        first = array.reshape(kept.size, *array.shape[shared:])[kept.argmax()]
        first = xp.where(kept.any(), first, xp.ones_like(first))
        kept = expand_like(kept, array)
        if only is not None:
            kept |= xp.array([xp.isfinite(array), *(is_kept(array, n) for n in only)]).all(0)
        return xp.where(kept, array, xp.broadcast_to(first, array.shape))

    return batch | {key: jax.tree.map(fill, batch[key]) for key in batch.keys() & keys}


def _comparison_key(selector: OfOutput | OfBatch) -> Any:
    """Return a value that is equal for functions with the same code and captured values."""
    if not isinstance(selector, types.FunctionType):
        return selector
    code, cells = selector.__code__, selector.__closure__ or ()
    held = [*(selector.__defaults__ or ()), *(cell.cell_contents for cell in cells)]
    values = [each if isinstance(each, int | str | slice) else id(each) for each in held]
    names = code.co_names, code.co_names and id(selector.__globals__)
    return code.co_code, code.co_consts, names, values, selector.__kwdefaults__ and selector


def _entry(container: Any, name: Any) -> Any:
    if isinstance(container, Mapping):
        return container.get(name)
    if isinstance(container, tuple | list) and isinstance(name, int):
        return container[name] if -len(container) <= name < len(container) else None
    return getattr(container, name) if name in getattr(container, "_fields", ()) else None


@standard_promotion()
def is_kept(y: Any, ignore: float) -> Any:
    if not hasattr(y, "shape"):
        raise ValueError(
            "ignore= reads the target, but 'y' holds several targets. Choose one, as in "
            "jt.head(jt.masked(term, ignore=-1), name)."
        )
    if math.isnan(ignore):
        return y == y
    if _on_host(y):
        return y.astype(np.float64) != (y.dtype.type(ignore) if is_float(y) else ignore)
    return (y if is_float(y) else y.astype(int)) != ignore


def _as_mask(given: Any, batch: Batch) -> Any:
    rows, shape = row_count(batch), getattr(given, "shape", ())
    if not shape or (shape[0] != rows and not is_whole(batch)):
        raise ValueError(
            f"The mask has shape {jax.tree.map(jnp.shape, given)}, but must be one array of shape "
            f"[rows] or [rows, ...], with {rows} rows."
        )
    while given.ndim > 1 and given.shape[-1] == 1:
        given = given[..., 0]
    is_wide = is_float(given) and given.dtype.itemsize >= 4
    return given if is_wide else given.astype(np.float32)


def _on_host(*arrays: Any) -> bool:
    return all(isinstance(array, np.ndarray) for array in arrays)
