"""Call an optax optimizer with whatever it takes, and refuse those that a step cannot serve."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxtrain.core.pytrees import PyTree

_REFUSED = {
    optax.LookaheadState: (
        "optax.lookahead needs the parameters to be a pair of fast and slow ones, which a model's "
        "are not. Use jt.optimizers.lookahead(optimizer, every=sync_period, rate=slow_step_size)."
    ),
    optax.contrib.DifferentiallyPrivateAggregateState: (
        "dpsgd and differentially_private_aggregate need one gradient for each row, but a step "
        "computes one for the whole batch, so the training would not be private. Write that loop "
        "by hand, with jax.vmap(jax.grad(loss))."
    ),
}


def contains_state(opt_state: PyTree, kind: type) -> bool:
    """Whether an optimizer with this kind of state is anywhere within."""
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, kind))
    return any(isinstance(node, kind) for node in nodes)


def has_line_search(opt_state: PyTree) -> bool:
    kinds = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState
    return any(contains_state(opt_state, kind) for kind in kinds)


def first_opt_state(optimizer: optax.GradientTransformation, params: PyTree) -> PyTree:
    opt_state = optimizer.init(params)
    for kind, message in _REFUSED.items():
        if contains_state(opt_state, kind):
            raise ValueError(message)
    if not contains_state(opt_state, optax.MonitorState):
        return opt_state

    # optax.monitor adds its measurements in the first update, but a loop's state cannot grow.
    known = dict(jax.tree.leaves_with_path(opt_state))
    grown = jax.eval_shape(lambda: stand_in_update(optimizer, params, opt_state)[1])
    return jax.tree.map_with_path(
        lambda path, leaf: known[path] if path in known else jnp.zeros(leaf.shape, leaf.dtype),
        grown,
    )


def stand_in_update(
    optimizer: optax.GradientTransformation, params: PyTree, opt_state: PyTree
) -> tuple[PyTree, PyTree]:
    """Update with a stand-in for the loss, to see what the optimizer itself does."""
    extra = extra_arguments(params, jnp.zeros(()), params, optax.tree.norm, lambda same: same)
    return optimizer_update(optimizer, params, opt_state, params, extra)


def extra_arguments(
    params: PyTree,
    value: jax.Array,
    grads: PyTree,
    value_at: Callable[[PyTree], jax.Array],
    grads_at: Callable[[PyTree], PyTree],
) -> dict[str, Any]:
    """The loss under every name by which one of optax's optimizers asks for it.

    An optimizer inside ``optax.partition`` knows only some parameters. The rest stay as they are.
    """

    def whole(some: PyTree) -> PyTree:
        if not contains_state(some, optax.MaskedNode):
            return some
        return jax.tree.map(
            lambda a, b: b if _is_masked_out(a) else a, some, params, is_leaf=_is_masked_out
        )

    def value_fn(params: PyTree) -> jax.Array:
        return value_at(whole(params))

    def grad_fn(some: PyTree, _: int) -> PyTree:
        gradient = grads_at(whole(some))
        return jax.tree.map(
            lambda a, b: a if _is_masked_out(a) else b, some, gradient, is_leaf=_is_masked_out
        )

    functions = {"value_fn": value_fn, "obj_fn": value_fn, "grad_fn": grad_fn}
    return {"value": value, "grad": grads, **functions}


def optimizer_update(
    optimizer: optax.GradientTransformation,
    grads: PyTree,
    opt_state: PyTree,
    params: PyTree,
    offered: dict[str, Any],
) -> tuple[PyTree, PyTree]:
    """``optimizer.update``, with as many of the ``offered`` arguments as it accepts.

    SAM and the line searches reject those that they do not know, and a chain or wrapper hides
    their signatures. So the only way to find out is to call it.
    """
    update, extra = optax.with_extra_args_support(optimizer).update, dict(offered)
    while True:
        try:
            updates, new = update(grads, opt_state, params, **extra)
            break
        except (TypeError, ValueError, AttributeError) as error:
            rejected = [name for name in extra if f"'{name}'" in str(error)]
            if not rejected or "unexpected keyword" not in str(error).lower():
                _explain(error, opt_state, offered)
                raise
            extra = {name: value for name, value in extra.items() if name not in rejected}
    if operator.ne(jax.tree.structure(updates), jax.tree.structure(params)):
        raise ValueError(
            f"The optimizer's updates are a {jax.tree.structure(updates)}, but the parameters are "
            f"a {jax.tree.structure(params)}. Return one update for each parameter."
        )
    return updates, new


def _explain(error: Exception, opt_state: PyTree, offered: dict[str, Any]) -> None:
    """Raise a better error in place of this one, where the cause is known."""
    if isinstance(error, TypeError) and "required keyword-only argument" in str(error):
        repair = (
            "A training step supplies value, grad, value_fn, obj_fn and grad_fn. Bind any other "
            "argument with functools.partial. optax.contrib.sam accepts only grad_fn and forwards "
            "none of the others, so combine it only with optimizers that need just the gradient."
            if offered
            else "A term's own optimizer is given only the gradient, so use one such as Adam."
        )
        message = f"The optimizer needs an argument that did not reach it ({error}). {repair}"
        raise TypeError(message) from error
    if has_line_search(opt_state):
        error.add_note(
            "A line search must see the parameters as the model has them, so it cannot be inside "
            "partition, selective_transform, masked or flatten. To freeze some parameters, use "
            "optax.chain(optax.freeze(mask), optax.lbfgs())."
        )


def _is_masked_out(node: PyTree) -> bool:
    return isinstance(node, optax.MaskedNode)
