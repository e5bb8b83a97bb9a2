"""A model does not hold what its terms have learnt, so nothing is reported from a new state."""

import numpy as np
import optax
import pytest

import jaxtrain as jt
from tests import support as s

DRIFT = jt.Term(lambda ctx: (ctx.output - ctx.memory) ** 2, init=lambda ctx: ctx.params)
TRAINER = s.towards_ten(optax.sgd(0.25))


def test_what_depends_on_a_terms_state_is_reported_only_from_a_state():
    objective = TRAINER.objective.add("drift", DRIFT, mu=0)
    objective = objective.let("slow", jt.teacher(jt.averages.exponential(0.5)))
    metrics = {"slow": lambda ctx: ctx.features["slow"], "mae": jt.metrics.mae()}
    trainer = TRAINER.replace(objective=objective, metrics=metrics)
    result = s.fit(trainer, s.ONE_ROW, epochs=1)
    assert jt.evaluate(trainer, result.state, s.ONE_ROW)["drift"] == 5**2
    assert jt.evaluate(trainer, result.model, s.ONE_ROW) == {"task": 5**2, "mae": 5}
    assert jt.evaluate(trainer, trainer.model, s.ONE_ROW)["drift"] == 0


def test_the_row_losses_of_a_task_with_a_memory_need_a_state():
    trainer = TRAINER.replace(objective=jt.Objective(DRIFT))
    state = trainer.init(s.KEY, s.ONE_ROW).replace(params=np.float32(3))
    assert jt.row_losses(trainer, state, s.ONE_ROW).tolist() == [9]
    with pytest.raises(ValueError, match=r"Pass result\.state"):
        jt.row_losses(trainer, trainer.model_at(state), s.ONE_ROW)


def test_a_mean_that_reads_an_averaged_teacher_needs_a_state():
    task = jt.Term(lambda ctx: (ctx.output - 10) ** 2, expected=lambda ctx: ctx.features["slow"])
    objective = jt.Objective(task).let("slow", jt.teacher(jt.averages.exponential(0.5)))
    trainer = TRAINER.replace(objective=objective)
    result = s.fit(trainer, s.ONE_ROW, epochs=2)  # through 5 to 7.5
    assert 5 < jt.expected(trainer, result.state, s.ONE_ROW).item() < 7.5
    with pytest.raises(ValueError, match=r"Pass result\.state"):
        jt.expected(trainer, result.model, s.ONE_ROW)
