"""The parameters to evaluate, under optimizers that take their gradients somewhere else.

A schedule-free optimizer trains at a blend of its result and a sequence ``z``. Transparent SAM
steps uphill, and keeps the point that it left as ``cache``. Both are found by the names of their
arrays, so that any nesting works, and so does a checkpoint that is read without its code.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxtrain.core.pytrees import PyTree, named_leaves

Named: TypeAlias = Mapping[str, Any]  # JAX or NumPy arrays by their paths

_SCHEDULE_FREE = ("weight_sum", "max_lr", "step_count", "b1")
_SAM = ("steps_since_sync",)


def has_evaluation_point(opt_state: PyTree) -> bool:
    """Whether this optimizer's result can differ from the parameters that it updates."""
    state = named_leaves(opt_state)
    return bool(schedule_free_prefixes(state) or _transparent_sam(state))


def evaluation_point(params: PyTree, opt_state: PyTree) -> PyTree:
    """The optimizer's result so far. For most optimizers that is ``params`` itself."""
    return _like(params, named_evaluation_point(named_leaves(params), named_leaves(opt_state)))


def named_evaluation_point(params: Named, state: Named) -> dict[str, Any]:
    point = _unperturbed(params, state)
    for prefix in schedule_free_prefixes(state):
        for name, z in _as_parameters(_under(state, f"{prefix}z"), params).items():
            b1 = state[f"{prefix}b1"].astype(z.dtype)
            point[name] = ((point[name] - (1 - b1) * z) / b1).astype(z.dtype)
    return point


def hold_frozen_iterates(old: PyTree, new: PyTree, updates: PyTree) -> PyTree:
    """Return the state ``new``, with the old schedule-free ``z`` of each array that did not move.

    ``optax.freeze`` after such an optimizer would otherwise let the evaluation point drift.
    """
    before, after, moves = named_leaves(old), named_leaves(new), named_leaves(updates)
    for prefix in schedule_free_prefixes(after):
        for name, z in _under(after, f"{prefix}z").items():
            if name in moves and z.shape == moves[name].shape:
                path = f"{prefix}z/{name}" if name else f"{prefix}z"
                after[path] = jnp.where(jnp.any(moves[name]), z, before[path])
    return _like(new, after)


def _unperturbed(params: Named, state: Named) -> dict[str, Any]:
    point = dict(params)
    for prefix in _transparent_sam(state):
        is_uphill = state[f"{prefix}steps_since_sync"] != 0
        for name, left in _as_parameters(_under(state, f"{prefix}cache"), params).items():
            point[name] = left.__array_namespace__().where(is_uphill, left, point[name])
    return point


def schedule_free_prefixes(state: Named) -> list[str]:
    return list(_prefixes(state, _SCHEDULE_FREE))


def _transparent_sam(state: Named) -> list[str]:
    return [prefix for prefix in _prefixes(state, _SAM) if _under(state, f"{prefix}cache")]


def _prefixes(state: Named, fields: tuple[str, ...]) -> Iterator[str]:
    """The prefixes of the states with these fields, but for those that only advise another."""
    for path in state:
        prefix, steps = path.removesuffix(fields[0]), path.split("/")
        is_inner = not {"base_optimizer_state", "adv_state"}.isdisjoint(steps)
        if steps[-1] == fields[0] and not is_inner and all(prefix + f in state for f in fields):
            yield prefix


def _under(state: Named, prefix: str) -> dict[str, Any]:
    start = f"{prefix}/"
    return {path[len(start) :]: a for path, a in state.items() if f"{path}/".startswith(start)}


def _as_parameters(copy: Named, params: Named) -> dict[str, Any]:
    """An optimizer's copy of some parameters, as they were before any wrapper rearranged them."""
    ends = list(itertools.accumulate((param.size for param in params.values()), initial=0))
    if copy.keys() == {""} and copy[""].shape == (ends[-1],):  # optax.flatten
        return {
            name: copy[""][start:end].reshape(param.shape).astype(param.dtype)
            for (name, param), start, end in zip(params.items(), ends, ends[1:], strict=False)
        }
    left, restored = dict(copy), {}
    for name, param in params.items():
        real, imaginary = (f"{name}/{part}".removeprefix("/") for part in ("real", "imaginary"))
        if name in left and left[name].shape == param.shape:
            restored[name] = left.pop(name).astype(param.dtype)
        elif real in left and imaginary in left:  # optax.contrib.split_real_and_imaginary
            parts = [left.pop(part).astype(param.dtype) for part in (real, imaginary)]
            restored[name] = parts[0] + 1j * parts[1]
    if left:
        raise ValueError(
            "A wrapper rearranges the parameters before a schedule-free or SAM optimizer sees "
            "them, so the point to evaluate cannot be worked out from its state. Leave that "
            "wrapper out, or put it inside, as in schedule_free(optax.flatten(base), rate)."
        )
    return restored


def _like(tree: PyTree, named: Named) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(tree), list(named.values()))
