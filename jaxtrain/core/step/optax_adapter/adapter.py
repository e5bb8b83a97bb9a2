"""An optax optimizer as a ``Solver``."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import optax

from jaxtrain.core.pytrees import PyTree, conform, named_leaves, path_name
from jaxtrain.core.state import TrainState
from jaxtrain.core.step.optax_adapter.calls import (
    contains_state,
    extra_arguments,
    first_opt_state,
    has_line_search,
    optimizer_update,
    stand_in_update,
)
from jaxtrain.core.step.optax_adapter.evaluation_point import (
    evaluation_point,
    has_evaluation_point,
    hold_frozen_iterates,
    schedule_free_prefixes,
)
from jaxtrain.core.step.optax_adapter.learning_rate import learning_rates, with_scaled_rate
from jaxtrain.core.step.solver import Needs, Solver, Step

_INJECTED = optax.InjectHyperparamsState | optax.InjectStatefulHyperparamsState


@dataclasses.dataclass(frozen=True, eq=False)
class OptaxSolver(Solver):
    optimizer: optax.GradientTransformation

    def init(self, params: PyTree) -> PyTree:
        return self._first_state(params)

    def step(self, step: Step, grads: PyTree, value: jax.Array) -> tuple[PyTree, PyTree]:
        state = step.state
        arguments = state.params, state.opt_state, grads, value, state.rate_scale
        with contextlib.suppress(_CallsLoss):
            return self._without_loss(*arguments)
        return _stepped(self.optimizer, step.value, step.gradient, *arguments)

    def needs(self, opt_state: PyTree) -> Needs:
        if contains_state(opt_state, optax.ScaleByLBFGSState):
            return Needs("L-BFGS", all_rows=True, true_gradient=True, fixed_loss=True)
        if has_line_search(opt_state):
            return Needs("A line search", true_gradient=True)
        return Needs()

    def evaluation_params(self, params: PyTree, opt_state: PyTree) -> PyTree:
        return evaluation_point(params, opt_state) if has_evaluation_point(opt_state) else params

    def columns(self, old: TrainState, new: TrainState) -> dict[str, jax.Array]:
        rates = learning_rates(self.optimizer, old.opt_state, new.opt_state, old.rate_scale)
        return rates | _damping(new)

    def setting_paths(self, opt_state: PyTree) -> list[str]:
        """Those of injected hyperparameters, and of a schedule-free optimizer's ``b1``."""
        paths = named_leaves(opt_state)
        by_path = jax.tree.unflatten(jax.tree.structure(opt_state), paths)
        return [*_injected(by_path), *(f"{prefix}b1" for prefix in schedule_free_prefixes(paths))]

    def fingerprint(self, params: PyTree, opt_state: PyTree) -> PyTree:
        first, one = self.init(params), jnp.ones(())
        with contextlib.suppress(_CallsLoss):
            return first, self._without_loss(params, opt_state, params, one, one)
        return first, stand_in_update(self.optimizer, params, opt_state)

    def is_spent(self, state: TrainState) -> bool | jax.Array:
        """Whether the learning rate is 0 now, and still is far in the future."""

        def far(path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
            is_count = path_name(path[-1:]) == "count" and leaf.dtype == jnp.int32
            return leaf + 2**30 if is_count else leaf

        def rates(old: PyTree) -> list[jax.Array]:
            new = stand_in_update(self.optimizer, state.params, old)[1]
            return list(learning_rates(self.optimizer, old, new, jnp.ones(())).values())

        both = rates(state.opt_state) + rates(jax.tree.map_with_path(far, state.opt_state))
        return bool(both) and ~jnp.array([rate != 0 for rate in both]).any()

    @functools.cached_property
    def _first_state(self) -> Callable[[PyTree], PyTree]:
        return jax.jit(functools.partial(first_opt_state, self.optimizer), inline=True)

    @functools.cached_property
    def _without_loss(self) -> Callable[..., tuple[PyTree, PyTree]]:
        """The step of an optimizer that never calls the loss. One trace serves all its uses."""
        step = functools.partial(_stepped, self.optimizer, _no_loss, _no_loss)
        return jax.jit(step, inline=True)


class _CallsLoss(Exception):
    """The optimizer evaluates the loss itself, as a line search and SAM do."""


def _no_loss(params: PyTree) -> NoReturn:
    raise _CallsLoss


def _stepped(
    optimizer: optax.GradientTransformation,
    value_at: Callable[[PyTree], jax.Array],
    grads_at: Callable[[PyTree], PyTree],
    params: PyTree,
    old: PyTree,
    grads: PyTree,
    value: jax.Array,
    scale: jax.Array,
) -> tuple[PyTree, PyTree]:
    extra = extra_arguments(params, value, grads, value_at, grads_at)
    updates, new = optimizer_update(
        with_scaled_rate(optimizer, scale, grads), grads, old, params, extra
    )
    new = hold_frozen_iterates(old, conform(new, old, "The optimizer's state"), updates)
    return optax.apply_updates(params, updates), new


def as_solver(optimizer: Any) -> Solver:
    return optimizer if isinstance(optimizer, Solver) else OptaxSolver(optimizer)


def _injected(opt_state: PyTree) -> Iterator[Any]:
    for node in jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, _INJECTED)):
        if isinstance(node, _INJECTED):
            yield from jax.tree.leaves(node.hyperparams)
            yield from _injected(node.inner_state)


def _damping(state: TrainState) -> dict[str, jax.Array]:
    """Return the column for an optimizer's ``damping``, but not for a parameter of that name."""

    def layout(tree: PyTree) -> Any:
        return jax.tree.structure(tree, is_leaf=lambda node: isinstance(node, optax.MaskedNode))

    params = layout(state.params)
    leaves = jax.tree.leaves_with_path(state.opt_state, is_leaf=lambda n: layout(n) == params)
    dampings = [
        leaf
        for path, leaf in leaves
        if jax.tree_util.keystr(path[-1:], simple=True) == "damping"
        if getattr(leaf, "shape", None) == ()
    ]
    return {"damping": dampings[0].astype(state.rate_scale.dtype)} if len(dampings) == 1 else {}
