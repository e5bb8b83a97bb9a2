"""Everything survives deepcopy and cloudpickle, and pickle if the user's own objects do."""

import copy
import functools
import inspect
import pickle

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import jaxtrain as jt
from tests import support as s

DATA = s.classes(8)


def pickled(value):
    return pickle.loads(pickle.dumps(value))


def clouded(value):
    return pickle.loads(cloudpickle.dumps(value))


def factors(ctx, old):
    return old


FAMILIES = (
    "augment averages callbacks losses metrics mu optimizers penalties preprocess reweighting"
)
NOT_FACTORIES = {"lift_curve", "load_snapshots", "membership"}
# By the name of a required argument. Any other gets 2.
ARGUMENTS = {
    "directory": "unused",
    "features": "hidden",
    "fn": factors,
    "loss": jt.losses.cross_entropy(),
    "metric": jt.metrics.accuracy(),
    "optimizer": jt.optimizers.adam(0.1),
    "path": "unused.csv",
    "source": "other",
    "teacher": s.linear(),
}


@pytest.mark.parametrize("family", FAMILIES.split())
def test_what_every_built_in_factory_makes_can_be_pickled(family):
    module = getattr(jt, family)
    for name in sorted(set(module.__all__) - NOT_FACTORIES):
        required = [
            ARGUMENTS.get(each.name, 2)
            for each in inspect.signature(getattr(module, name)).parameters.values()
            if each.default is each.empty and each.kind is not each.VAR_POSITIONAL
        ]
        made = getattr(module, name)(*required)
        assert type(pickled(made)) is type(made), name


def test_a_loaded_closure_has_its_arguments_and_attributes():
    schedule = jt.mu.warmup(8.0, steps=4)
    assert [way(schedule)(0) for way in (pickled, copy.copy, copy.deepcopy)] == [2, 2, 2]
    masked = jt.Objective(jt.masked(jt.losses.cross_entropy(), ignore=-1))
    with pytest.raises(ValueError, match="mixup would blend"):
        jt.Trainer(s.linear(), masked, optax.sgd(1), augment=pickled(jt.augment.mixup()))


@functools.cache
def used():
    objective = jt.Objective(jt.masked(jt.losses.cross_entropy(0.1), ignore=2))
    objective = objective.add("l2", jt.penalties.l2(), jt.mu.warmup(0.1, 4))
    objective = objective.add("teacher", jt.penalties.distillation(s.linear(seed=3)), 0.5)
    trainer = jt.Trainer(
        s.linear(),
        objective,
        jt.optimizers.sgd(jt.optimizers.step_decay(0.1, 0.5, 1), momentum=0.5),
        metrics={"accuracy": jt.masked(jt.metrics.accuracy(), ignore=2)},
        preprocess=jt.preprocess.normalize(),
        average=jt.averages.equal(),
    )
    return trainer, s.fit(trainer, DATA)


def program(trainer, data):
    return str(jax.make_jaxpr(lambda: trainer.train_step(trainer.init(s.KEY, data), data))())


def test_a_used_trainer_takes_the_same_step_after_pickle():
    trainer, _ = used()
    assert program(pickled(trainer), DATA) == program(trainer, DATA)


@pytest.mark.parametrize("way", [copy.deepcopy, pickled, clouded])
def test_a_result_keeps_its_arrays_and_still_belongs_to_its_trainer(way):
    trainer, result = way(used())
    s.assert_same_run(result, used()[1])
    s.assert_same(result.model(DATA["x"]), used()[1].model(DATA["x"]))
    assert jax.tree.structure(result.model) == jax.tree.structure(trainer.model_at(result.state))
    trainer.replace(model=result.model)  # refused if the preprocessing no longer matches


def test_a_users_closures_need_only_cloudpickle():
    objective = jt.Objective(jt.head(jt.losses.huber(2.0), output=lambda out: out[:, :1]))
    trainer = jt.Trainer(s.linear(), objective, jt.optimizers.lookahead(optax.sgd(0.1)))
    assert program(trainer, s.amounts(8)) == program(clouded(trainer), s.amounts(8))


class Scaled(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = x * self.param("w", linen.initializers.ones, ())
        return linen.Dropout(0.5, rng_collection="noise", deterministic=False)(x)


def in_nnx():
    rngs = nnx.Rngs(0)
    return jt.from_nnx(nnx.Sequential(nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)))


def in_linen():
    return jt.from_linen(Scaled(), {"params": {"w": jnp.float32(2)}})


def in_equinox():
    return jt.from_equinox(*eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, "batch", mode="batch"))


@pytest.mark.usefixtures("standard_dtypes")  # for Equinox's batch norm
@pytest.mark.parametrize("build", [in_nnx, in_linen, in_equinox])
def test_a_used_model_of_each_library(build):
    run = jax.jit(lambda model: model.forward(DATA["x"], s.KEY, train=True))
    model = build()
    model = model.replace(state=run(model)[1])
    for way in (copy.deepcopy, pickled, clouded):
        s.assert_same(run(way(model)), run(model))
        assert type(way(model).unwrap()) is type(model.unwrap())
    assert jax.tree.structure(copy.deepcopy(model)) == jax.tree.structure(model)


def test_errors_keep_their_message_and_all_that_they_carry():
    trainer, result = used()
    broken = result.state.replace(params=jax.tree.map(lambda a: a * np.nan, result.state.params))
    with pytest.raises(jt.NonFiniteError) as diverged:
        s.fit(trainer, DATA, state=broken)
    with pytest.raises(jt.DataError) as refused:
        s.fit(trainer, DATA | {"y": DATA["y"] + 7})
    unsaved = jt.SaveError("The disk is full.")
    unsaved.result = result
    for way in (copy.deepcopy, pickled, clouded):
        errors = [diverged.value, refused.value, unsaved, jt.PeerError("a"), jt.RunDirectoryError()]
        copies = way(errors)
        assert [(type(e), str(e)) for e in copies] == [(type(e), str(e)) for e in errors]
        assert (copies[0].step, copies[0].term, copies[1].key) == (2, "task", "y")
        s.assert_same((copies[0].state, copies[0].result.state), (broken, broken))
        s.assert_same_run(copies[2].result, result)
