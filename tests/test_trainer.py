"""A trainer is a plain value: it holds nothing that was compiled, and nothing holds on to it."""

import copy
import dataclasses
import gc
import pickle
import weakref

import pytest

import jaxtrain as jt
from jaxtrain.devices.placement import Placement
from jaxtrain.setup.programs import Programs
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
    def scaled(stages, x, factor):
        return factor * stages.loss.microbatches * x

    trainer = s.regressor(accumulate=3)
    s.fit(trainer, DATA)
    handle = Programs.of(trainer, Placement()).compiled(scaled, factor=2)
    assert Programs.of(trainer, Placement()).compiled(scaled, factor=2) is handle
    objective = weakref.ref(trainer.objective)
    del trainer
    gc.collect()
    assert handle(1) == 6
    del handle
    gc.collect()
    gc.collect()
    assert objective() is None
