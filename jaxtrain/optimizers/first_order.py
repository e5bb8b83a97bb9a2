"""Optimizers that are composed from optax, and Lookahead."""

import functools
import re
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from jaxtrain.core.arguments import check_number
from jaxtrain.core.factories import factory
from jaxtrain.core.promotion import users_call
from jaxtrain.core.pytrees import PyTree, Scalar, path_name, select
from jaxtrain.core.terms.controller import Schedule

Rate: TypeAlias = Scalar | Schedule
Optimizer: TypeAlias = optax.GradientTransformation


@factory
def sgd(
    lr: Rate,
    momentum: Scalar = 0.0,
    nesterov: bool = False,
    *,
    weight_decay: Scalar = 0.0,
    mask: PyTree = None,
) -> Optimizer:
    """v = momentum * v - lr * g; x += v, or x += momentum * v - lr * g with ``nesterov``.

    The rate is inside the velocity, so this differs from ``optax.sgd`` once the rate changes.

    >>> optimizer = jt.optimizers.sgd(0.1, momentum=0.9, weight_decay=1e-4)
    """
    check_number("momentum", momentum, 0, 1)
    steps = optax.scale_by_learning_rate(lr)
    if not _is_zero(momentum):
        steps = optax.chain(steps, optax.trace(momentum, nesterov))
    return _decayed(steps, lr, weight_decay, mask)


@factory
def rmsprop(lr: Rate, *, weight_decay: Scalar = 0.0, mask: PyTree = None) -> Optimizer:
    """s = 0.9 s + 0.1 g^2; x -= lr * g / (sqrt(s) + 1e-8).

    >>> optimizer = jt.optimizers.rmsprop(1e-3)
    """
    return _decayed(optax.rmsprop(lr, eps_in_sqrt=False), lr, weight_decay, mask)


@factory
def adam(lr: Rate, *, weight_decay: Scalar = 0.0, mask: PyTree = None) -> Optimizer:
    """Adam with bias correction, betas of 0.9 and 0.999, and an epsilon of 1e-8.

    >>> optimizer = jt.optimizers.adam(1e-3, weight_decay=1e-2)
    """
    return _decayed(plain_adam(lr), lr, weight_decay, mask)


def plain_adam(lr: Rate, b1: float = 0.9, b2: float = 0.999) -> Optimizer:
    """``optax.adam`` in its state and bits. Strict promotion refuses that one's ``b1 ** count``."""
    moments = optax.scale_by_adam(b1, b2)

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        updates, new = moments.update(grads, state._replace(count=state.count.astype(float)))
        return updates, new._replace(count=optax.safe_increment(state.count))

    scale = optax.GradientTransformation(moments.init, update)
    return optax.chain(scale, optax.scale_by_learning_rate(lr))


@factory
def amsgrad(lr: Rate, *, weight_decay: Scalar = 0.0, mask: PyTree = None) -> Optimizer:
    """Adam's moments without bias correction, divided by the largest second moment so far.

    >>> optimizer = jt.optimizers.amsgrad(1e-3)
    """
    steps = optax.amsgrad(lr, bias_correction_mu=False, bias_correction_nu=False)
    return _decayed(steps, lr, weight_decay, mask)


@factory
def step_decay(lr: Scalar, factor: Scalar, every: Scalar) -> Schedule:
    """lr * factor ** (step // every). For epochs, multiply ``every`` by the steps in one.

    >>> float(jt.optimizers.step_decay(1.0, 0.5, every=10)(25))
    0.25
    """
    check_number("lr", lr, least=0)
    check_number("factor", factor, least=0)
    check_number("every", every, least=1)

    def schedule(step: jax.Array) -> jax.Array:
        periods = jnp.floor_divide(step, every)
        return lr * jnp.power(1.0 * factor, periods)

    return schedule


class LookaheadState(NamedTuple):
    inner: PyTree
    slow: PyTree
    steps: jax.Array


@factory
def lookahead(optimizer: Optimizer, every: Scalar = 5, rate: Scalar = 0.5) -> Optimizer:
    """Every so many updates, slow += rate * (fast - slow), and the fast weights restart there.

    Unlike ``optax.lookahead``, it keeps the slow weights in its state, so the parameters keep
    their structure. The model holds the fast weights.

    >>> optimizer = jt.optimizers.lookahead(optax.adam(1e-3), every=5)
    """
    check_number("every", every, least=1)
    check_number("rate", rate, 0, 1)
    inner = optax.with_extra_args_support(optimizer)

    def init(params: PyTree) -> LookaheadState:
        return LookaheadState(
            users_call(inner.init, params), jax.tree.map(jnp.copy, params), jnp.int32(0)
        )

    def update(
        grads: PyTree, state: LookaheadState, params: PyTree, **extra: Any
    ) -> tuple[PyTree, LookaheadState]:
        updates, inner_state = users_call(inner.update, grads, state.inner, params, **extra)
        fast = optax.apply_updates(params, updates)
        slow = jax.tree.map(lambda old, new: old + rate * (new - old), state.slow, fast)
        due = jnp.mod(state.steps + 1, jnp.asarray(every, jnp.int32)) == 0
        updates = select(due, optax.tree.sub(slow, params), updates)
        return updates, LookaheadState(inner_state, select(due, slow, state.slow), state.steps + 1)

    return optax.GradientTransformationExtraArgs(init, update)


def _is_zero(value: Scalar) -> bool:
    return not isinstance(value, jax.Array) and value == 0


def _decayed(steps: Optimizer, lr: Rate, weight_decay: Scalar, mask: PyTree) -> Optimizer:
    if not callable(lr):
        check_number("lr", lr, least=0)
    check_number("weight_decay", weight_decay, least=0)
    if _is_zero(weight_decay):
        return steps
    if mask is None:
        mask = functools.partial(jax.tree.map_with_path, _is_weight_matrix)

    def shrink(step: jax.Array) -> Scalar:
        return -weight_decay * (users_call(lr, step) if callable(lr) else lr)

    return optax.chain(steps, _weight_decay(optax.add_decayed_weights(shrink, mask)))


def _is_weight_matrix(path: jax.tree_util.KeyPath, array: jax.Array) -> bool:
    """A bias can have several axes: one for each head or stacked layer, or some to broadcast."""
    name = path_name(path).lower().removesuffix("/value")  # which a Flax box adds
    words = set(re.findall("[a-z]+", name.rpartition("/")[2]))
    broadcasts = set(array.shape[1:]) == {1} and array.ndim > 2 and not words & {"weight", "kernel"}
    is_held = re.search(r"bias(es)?(/\d+)*$", name)  # in a list
    return array.ndim >= 2 and not (broadcasts or is_held or words & {"bias", "biases"})


def _weight_decay(decay: Optimizer) -> Optimizer:
    """Mark a decay that is in the units of the rate, so that ``state.rate_scale`` scales it."""
    return optax.GradientTransformation(decay.init, lambda *given: decay.update(*given))
