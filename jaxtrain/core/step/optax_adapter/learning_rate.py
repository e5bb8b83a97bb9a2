"""Read and scale the learning rate of an optax optimizer.

optax keeps a rate in the closure of an update function, and has no call that returns or sets it. So
the optimizer is taken apart into its stages. Only what is named here is understood. Whatever else
touches the updates after they are scaled means that no rate is reported.
"""

import copy
import functools
import inspect
import math
import types
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from jaxtrain.core.pytrees import PyTree, Scalar

Stage: TypeAlias = Scalar | None  # a factor on the updates, or None for any other change to them
Groups: TypeAlias = dict[str, list[Stage]]  # by the suffix of a column: "", or "/<label>"

Optimizer: TypeAlias = optax.GradientTransformation
Update: TypeAlias = Callable[..., tuple[PyTree, PyTree]]
# These set the length of a step, as does a ``scale`` by anything but a sign.
_RATES = {"scale_by_schedule", "scale_by_zoom_linesearch", "scale_by_backtracking_linesearch"}
_FROMAGE = ["scale_by_trust_ratio", "add_decayed_weights"]  # around its rate, which sets the decay
# These leave the meaning of a rate before them as it is.
_NEUTRAL = {
    *("identity", "trace", "ema", "add_decayed_weights", "scale_by_param_block_rms"),
    *("zero_nans", "keep_params_nonnegative", "freeze", "_weight_decay"),
}
# These hold one optimizer, whose state is in this field of theirs.
_WRAPPERS = {
    "apply_if_finite": "inner_state",
    "lookahead": "inner",
    "masked": "inner_state",
    "schedule_free": "base_optimizer_state",
}


def learning_rates(
    optimizer: optax.GradientTransformation, old: PyTree, new: PyTree, rate_scale: jax.Array
) -> dict[str, jax.Array]:
    """Return the history's columns for the step that led from the state ``old`` to ``new``."""
    rates = {}
    try:
        groups = _stages(optimizer.update, old, new)
    except (AttributeError, KeyError, TypeError, ValueError):  # as after a change within optax
        groups = {}
    for suffix, stages in groups.items():
        if factors := _final_factors(stages):
            rate = -math.prod(jnp.asarray(f, rate_scale.dtype) for f in factors) * rate_scale
            rates[f"learning_rate{suffix}"] = jnp.where(rate >= 0, jnp.abs(rate), jnp.nan)
    return rates


class _Scale(NamedTuple):
    factor: jax.Array
    grads: PyTree  # from which a mask that is a function chooses
    done: frozenset[jax.tree_util.KeyPath] = frozenset()  # what later, masked stages have scaled

    def after(self, masks: list[Any]) -> "_Scale":
        masks = [m(self.grads) if all(map(callable, jax.tree.leaves(m))) else m for m in masks]
        paths = {path for mask in masks for path, is_on in jax.tree.leaves_with_path(mask) if is_on}
        return self._replace(done=self.done | paths)

    def times(self, tree: PyTree) -> PyTree:
        def scaled(path: jax.tree_util.KeyPath, array: jax.Array) -> jax.Array:
            is_done = any(path[:depth] in self.done for depth in range(len(path) + 1))
            return array if is_done else self.factor.astype(array.dtype) * array

        return jax.tree.map_with_path(scaled, tree)


def with_scaled_rate(optimizer: Optimizer, scale: jax.Array, grads: PyTree) -> Optimizer:
    """Return ``optimizer`` with its learning rate multiplied by ``scale``, and nothing else.

    What follows the rate, such as a projection or Lookahead's jump, sees the smaller step. If no
    stage is known to apply a rate, the whole update is scaled.
    """
    return _scaled(optimizer, _Scale(scale, grads))


def _scaled(optimizer: Optimizer, scale: _Scale) -> Optimizer:
    update = _rescaled(optimizer.update, scale, False) or _rescaled(optimizer.update, scale, True)
    return _with_update(optimizer, update or _times(optimizer.update, scale))


def _rescaled(update: Update, scale: _Scale, takes_sign: bool) -> Update | None:
    """Copy ``update`` with its last rate scaled. With ``takes_sign``, a factor of -1 is a rate."""

    def inner(optimizer: Any) -> Any:
        changed = _rescaled(optimizer.update, scale, takes_sign)
        return changed and _with_update(optimizer, changed)

    if isinstance(owner := getattr(update, "__self__", None), optax.MultiSteps):
        twin = copy.copy(owner)
        vars(twin).update(
            (k, _scaled(v, scale)) for k, v in vars(owner).items() if v is owner.inner_opt
        )
        return twin.update
    maker, held = _opened(update)
    if maker in _RATES or (maker == "scale" and (takes_sign or not _is_sign(held["step_size"]))):
        return _times(update, scale)
    if maker == "inject_hyperparams":
        make = held["inner_factory"]
        return _closing_over(update, inner_factory=lambda **given: _scaled(make(**given), scale))
    if maker == "partition":
        return _closing_over(
            update,
            transforms={k: _scaled(v, scale) for k, v in held["transforms"].items()},
        )
    if maker in ("chain", "named_chain"):
        return _rescaled_chain(update, scale, takes_sign)
    wrapped = {k: v for k, v in held.items() if _is_optimizer(v) and k != "adv_optimizer"}
    changed = {name: inner(each) for name, each in wrapped.items()}
    return _closing_over(update, **changed) if len(changed) == 1 and all(changed.values()) else None


def _rescaled_chain(update: Update, scale: _Scale, takes_sign: bool) -> Update | None:
    """Go back from the last stage, until each array has had one rate scaled."""
    stages, has_rate = _chained(update), False
    makers = [_opened(_bare(stage))[0] for stage in stages]
    if makers[::2] == _FROMAGE:
        return _times(update, scale)
    for at, stage in reversed(list(enumerate(stages))):
        if makers[at] == "_weight_decay":  # it follows the rate, and is in its units
            stages[at] = functools.partial(_of_scaled_params, stage, scale)
        elif new := _rescaled(stage, scale, takes_sign or bool(scale.done)):
            stages[at], has_rate = new, True
            if not (masks := _masks_of(stage, scale)):
                break
            scale = scale.after(masks)
    return _with_stages(update, stages) if has_rate else None


def _with_stages(chain: Update, stages: list[Update]) -> Update:
    maker, held = _opened(chain)
    if maker == "chain":
        return _closing_over(chain, update_fns=stages)
    pairs = zip(held["transforms"], stages, strict=True)
    return _closing_over(chain, transforms=[(n, _with_update(tx, new)) for (n, tx), new in pairs])


def _bare(update: Update) -> Update:
    maker, held = _opened(update)
    return held["tx"].update if maker == "with_extra_args_support" else update


def _chained(update: Update) -> list[Update]:
    """Return the stages of a chain, or nothing for another kind of update."""
    maker, held = _opened(update)
    if maker == "named_chain":
        return [optimizer.update for _, optimizer in held["transforms"]]
    return list(held["update_fns"]) if maker == "chain" else []


def _masks_of(update: Update, scale: _Scale) -> list[Any]:
    """Return the masks to which all of its rates are confined, or nothing if one is for all."""
    maker, held = _opened(update := _bare(update))
    if maker == "masked":
        return [held["mask"]]
    inner = _chained(update) or [each.update for each in held.values() if _is_optimizer(each)]
    masks = [_masks_of(own, scale) for own in inner if _rescaled(own, scale, False)]
    return [mask for each in masks for mask in each] if all(masks) else []


def _is_optimizer(value: Any) -> bool:
    return isinstance(value, optax.GradientTransformation | optax.MultiSteps)


def _with_update(optimizer: Any, update: Update) -> Optimizer:
    kind = type(optimizer) if isinstance(optimizer, tuple) else optax.GradientTransformation
    return kind(optimizer.init, update)  # type: ignore[call-arg]


def _times(update: Update, scale: _Scale) -> Update:
    def scaled(*arguments: Any, **keywords: Any) -> tuple[PyTree, PyTree]:
        updates, state = update(*arguments, **keywords)
        return scale.times(updates), state

    return scaled


def _of_scaled_params(
    update: Update, scale: _Scale, updates: PyTree, state: PyTree, params: PyTree, **extra: Any
) -> tuple[PyTree, PyTree]:
    return update(updates, state, scale.times(params), **extra)


def _closing_over(update: Update, **values: Any) -> Update:
    """Copy a function, with other values for some of the variables that it closes over."""
    function = inspect.unwrap(update, stop=inspect.isfunction)
    pairs = zip(function.__code__.co_freevars, function.__closure__, strict=True)
    cells = tuple(types.CellType(values[name]) if name in values else cell for name, cell in pairs)
    twin = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, cells
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _is_sign(factor: Any) -> bool:
    return isinstance(factor, int | float) and abs(factor) == 1


def _final_factors(stages: list[Stage]) -> list[Scalar]:
    """All of the factors, if nothing else comes between or after them."""
    factors = [stage for stage in stages if stage is not None]
    if not factors or any(stage is None for stage in stages[-len(factors) :]):
        return []
    only_flips = all(map(_is_sign, factors))
    hides_its_rate = only_flips and len(factors) < len(stages)  # as rprop does
    return [] if hides_its_rate or any(jnp.ndim(f) for f in factors) else factors


def _stages(update: Callable[..., Any], old: PyTree, new: PyTree) -> Groups:
    """``old`` and ``new`` are this transformation's states around the step."""
    if isinstance(owner := getattr(update, "__self__", None), optax.MultiSteps):
        return _stages(owner.inner_opt.update, old.inner_opt_state, new.inner_opt_state)
    maker, held = _opened(update)
    if maker == "scale":
        return {"": [held["step_size"]]}
    if maker == "scale_by_schedule":
        return {"": [held["step_size_fn"](old.count)]}
    if maker == "reduce_on_plateau":
        return {"": [new.scale]}
    if maker == "with_extra_args_support":
        return _stages(held["tx"].update, old, new)
    if maker == "chain":
        return functools.reduce(_in_turn, map(_stages, held["update_fns"], old, new))
    if maker == "named_chain":
        parts = (_stages(tx.update, old[name], new[name]) for name, tx in held["transforms"])
        return functools.reduce(_in_turn, parts)
    if maker == "inject_hyperparams":
        inner = held["inner_factory"](**held["other_hps"], **new.hyperparams)
        return _stages(inner.update, old.inner_state, new.inner_state)
    if maker == "partition":
        return {
            f"/{label}{suffix}": stages
            for label, tx in held["transforms"].items()
            for states in [(s.inner_states[label].inner_state for s in (old, new))]
            for suffix, stages in _stages(tx.update, *states).items()
        }
    if maker == "conditionally_mask":
        is_on = held["should_transform_fn"](old.step)
        groups = _stages(held["inner"].update, old.inner_state, new.inner_state)
        return {k: [*v, is_on] if _final_factors(v) else [None] for k, v in groups.items()}
    if maker in _WRAPPERS:
        (inner,) = (v for v in held.values() if isinstance(v, optax.GradientTransformation))
        groups = _stages(inner.update, *(getattr(s, _WRAPPERS[maker]) for s in (old, new)))
        if maker != "masked":
            return groups
        only_freezes = _opened(inner.update)[0] == "set_to_zero"
        return {"": [] if only_freezes or not any(groups.values()) else [None]}
    return {"": [] if maker in _NEUTRAL else [None]}


def _opened(update: Callable[..., Any]) -> tuple[str, dict[str, Any]]:
    """The library function that made ``update``, and the variables that it closes over."""
    update = inspect.unwrap(update, stop=inspect.isfunction)  # a user's wrapper may change it
    if not (inspect.isfunction(update) and update.__module__.startswith(("optax.", "jaxtrain."))):
        return "", {}
    maker, held = update.__qualname__.partition(".")[0], inspect.getclosurevars(update).nonlocals
    return maker, dict(held)


def _in_turn(first: Groups, then: Groups) -> Groups:
    if "" not in first and "" not in then:  # two partitions, whose groups may overlap in any way
        return {"": [None]}
    return {a + b: [*early, *late] for a, early in first.items() for b, late in then.items()}
