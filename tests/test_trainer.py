"""A trainer is a plain value: it holds nothing that was compiled, and nothing holds on to it."""

import copy
import dataclasses
import gc
import pickle
import weakref

import jax
import numpy as np
import optax
import pytest

import jaxtrain as jt
from jaxtrain.core.step.stages import Stages
from tests import support as s

DATA = s.amounts(16)


def first_output(ctx):
    return ctx.output[:, 0]


def test_a_used_trainer_has_only_its_fields_and_can_be_copied():
    trainer = s.regressor()
    result = s.fit(trainer, DATA)
    assert list(vars(trainer)) == [field.name for field in dataclasses.fields(trainer)]
    s.assert_same_run(s.fit(copy.deepcopy(trainer), DATA), result)
    with pytest.raises(TypeError, match="read-only"):
        trainer.objective.terms["more"] = first_output
    assert list(pickle.loads(pickle.dumps(jt.Objective(first_output))).terms) == ["task"]


def test_programs_live_as_long_as_their_trainer_or_their_handle():
    def scaled(trainer, x, factor):
        return factor * trainer.max_skips * x

    trainer = s.regressor(max_skips=3)
    s.fit(trainer, DATA)
    handle = trainer.compiled(scaled, factor=2)
    assert trainer.compiled(scaled, factor=2) is handle
    objective = weakref.ref(trainer.objective)
    del trainer
    gc.collect()
    assert handle(1) == 6
    del handle
    gc.collect()
    gc.collect()
    assert objective() is None


def test_one_stage_is_replaced_without_the_others():
    trainer = s.regressor(optax.sgd(0.5))
    stages, state = Stages.of(trainer), trainer.init(s.KEY, DATA)

    def signs(state, batch, key):
        grads, found = stages.gradient(state, batch, key)
        return jax.tree.map(jax.numpy.sign, grads), found

    new, _ = jax.jit(dataclasses.replace(stages, gradient=signs).train)(state, DATA)
    errors = s.logits_of(state.params, DATA["x"])[:, 0] - DATA["y"]
    expected = np.asarray(state.params["w"])[:, 0] - 0.5 * np.sign(errors @ DATA["x"])
    s.assert_close(new.params["w"][:, 0], expected)
