"""`state.rate_scale` scales the learning rate, and nothing else."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxtrain as jt
from tests import support as s

pytestmark = pytest.mark.usefixtures("standard_dtypes", "standard_ranks")


def onto_a_sphere():
    def project(updates, params):
        return jax.tree.map(lambda u, p: (p + u) / jnp.linalg.norm(p + u) - p, updates, params)

    return optax.stateless(project)


def by_rank(params, rank):
    return {name: array.ndim == rank for name, array in params.items()}


OPTIMIZERS = {
    "adamw": lambda lr: optax.adamw(lr, weight_decay=0.5),
    "a schedule": lambda lr: optax.sgd(optax.linear_schedule(lr, 0, 10), momentum=0.5),
    "momentum and decay": lambda lr: jt.optimizers.sgd(lr, 0.9, weight_decay=0.5),
    "lookahead": lambda lr: jt.optimizers.lookahead(optax.sgd(lr), every=2),
    "a projection": lambda lr: optax.chain(optax.scale(2.0), optax.sgd(lr), onto_a_sphere()),
    "named": lambda lr: optax.named_chain(
        ("a", optax.sgd(lr)), ("b", optax.keep_params_nonnegative())
    ),
    "injected": lambda lr: optax.inject_hyperparams(
        lambda lr: optax.chain(optax.sgd(lr), onto_a_sphere())
    )(lr),
    "wrapped": lambda lr: optax.apply_if_finite(optax.chain(optax.adam(lr), onto_a_sphere()), 3),
    "in turns": lambda lr: optax.MultiSteps(optax.chain(optax.sgd(lr), onto_a_sphere()), 2),
    "parts": lambda lr: optax.partition(
        {0: optax.chain(optax.sgd(lr), onto_a_sphere()), 1: optax.adam(lr)}, {"w": 0, "b": 1}
    ),
    "masked in turn": lambda lr: optax.chain(
        optax.masked(optax.chain(optax.sgd(lr), onto_a_sphere()), {"w": True, "b": False}),
        optax.chain(optax.masked(optax.adam(lr), {"w": False, "b": True})),
    ),
    "a factor for some": lambda lr: optax.chain(
        optax.adam(lr),
        optax.masked(optax.scale(0.5), lambda p: jax.tree.map(lambda a: a.ndim > 1, p)),
    ),
    "masked by functions": lambda lr: optax.chain(
        optax.apply_if_finite(optax.masked(optax.adam(lr), lambda p: by_rank(p, 2)), 3),
        optax.apply_if_finite(optax.masked(optax.sgd(lr), lambda p: by_rank(p, 1)), 3),
    ),
    "decay before a schedule": lambda lr: optax.chain(
        jt.optimizers.adam(lr, weight_decay=0.5), optax.scale_by_schedule(lambda step: 0.5)
    ),
    "adafactor": lambda lr: optax.adafactor(lr, weight_decay_rate=0.1),
    "schedule-free": lambda lr: optax.contrib.schedule_free_sgd(lr),
    "sam": lambda lr: optax.contrib.sam(optax.sgd(lr), optax.sgd(0.3)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_quarter_is_the_same_as_an_optimizer_with_a_quarter_of_the_rate(name):
    data, params = s.classes(), s.linear().params
    trainer = jt.Trainer(s.linear(), jt.Objective(jt.losses.cross_entropy()), OPTIMIZERS[name](0.4))
    state, step = trainer.init(s.KEY, data).replace(rate_scale=0.25), jax.jit(trainer.train_step)
    slower = OPTIMIZERS[name](0.1)
    own = slower.init(params)

    @jax.jit
    def by_hand(params, own):
        def loss(params):
            return optax.softmax_cross_entropy_with_integer_labels(
                s.affine(params, data["x"]), data["y"]
            ).mean()

        updates, own = slower.update(jax.grad(loss)(params), own, params)
        return optax.apply_updates(params, updates), own

    for _ in range(4):
        state, (params, own) = step(state, data)[0], by_hand(params, own)
    s.assert_close(state.params, params, atol=1e-5)
    assert s.differ(params, s.linear().params)


def test_the_decay_that_fromage_derives_from_its_rate_ends_with_that_rate():
    trainer = jt.Trainer(s.linear(), jt.Objective(jt.losses.cross_entropy()), optax.fromage(0.5))
    state = trainer.init(s.KEY, s.classes()).replace(rate_scale=0)
    s.assert_close(jax.jit(trainer.train_step)(state, s.classes())[0].params, s.linear().params)
