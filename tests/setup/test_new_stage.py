"""With `state=`, what is defined as before goes on exactly, and the rest starts afresh."""

import pickle

import jax
import numpy as np
import optax
import pandas as pd
import pytest

import jaxtrain as jt
from tests import support as s
from tests.support import ONE_ROW, towards_ten

pytestmark = pytest.mark.usefixtures("standard_dtypes")


def stage(trainer, state=None, epochs=1, **options):
    return s.fit(trainer, ONE_ROW, state=state, epochs=epochs, **options)


def descended(start, rates):
    return 10 - (10 - start) * np.prod(1 - 2 * np.asarray(rates))


def cosine(peak):
    return peak * (1 + np.cos(np.pi * np.arange(30) / 30)) / 2


@pytest.mark.parametrize("peak", [0.01, 0.02])
def test_a_new_schedule_starts_at_its_beginning(peak):
    first = stage(towards_ten(optax.sgd(optax.cosine_decay_schedule(0.01, 30))), epochs=30)
    second = stage(towards_ten(optax.sgd(optax.cosine_decay_schedule(peak, 30))), first.state, 30)
    s.assert_close(second.model.params, descended(0, [*cosine(0.01), *cosine(peak)]))


def test_the_same_trainer_goes_on_even_at_the_end_of_its_schedule():
    trainer = towards_ten(optax.sgd(optax.cosine_decay_schedule(0.01, 30)))
    with pytest.warns(jt.TrainingWarning, match="fallen to 0 for good.*build the optimizer anew"):
        second = stage(trainer, stage(trainer, epochs=30).state, 5)
    s.assert_close(second.model.params, descended(0, cosine(0.01)))


def test_a_new_injected_rate_is_used():
    first = stage(towards_ten(optax.inject_hyperparams(optax.sgd)(0.25)))
    second = stage(towards_ten(optax.inject_hyperparams(optax.sgd)(0.01)), first.state)
    assert second.model.params == pytest.approx(5.1)


def test_another_key_is_used():
    trainer = towards_ten(optax.sgd(0.1))
    trainer = trainer.replace(
        objective=trainer.objective.add("noise", lambda ctx: jax.random.normal(ctx.key), 0)
    )
    state, other = stage(trainer).state, jax.random.key(5)
    whole = stage(trainer, epochs=2, key=other)
    assert (
        stage(trainer, state, key=other).history["train/noise"] == whole.history["train/noise"][1:]
    )


def counter(start):
    return jt.Term(
        lambda ctx: ctx.memory,
        init=lambda ctx: np.float32(start),
        update=lambda ctx: ctx.memory + 1,
    )


def everything(start=0, steps=8, rate=0.05, decay=0.5, limit=1.0):
    trainer = towards_ten(optax.adam(optax.linear_schedule(rate, 0.01, 20)))
    objective = jt.Objective(jt.losses.squared_error(), jt.mu.warmup(1.0, steps))
    objective = objective.add("count", counter(start), jt.mu.warmup(8.0, steps))
    objective = objective.add("l2", jt.penalties.l2(), jt.mu.target(limit, every=2))
    return trainer.replace(objective=objective, average=jt.averages.exponential(decay))


def test_two_calls_equal_one_though_the_trainer_is_built_anew_or_the_state_is_pickled():
    whole, first = stage(everything(), epochs=6), stage(everything(), epochs=3)
    for state in (first.state, pickle.loads(pickle.dumps(first.state))):
        s.assert_same(stage(everything(), state, 3).state, whole.state)


def test_just_what_is_defined_differently_starts_afresh():
    halve = jt.Callback(on_epoch_end=lambda event: event.state.replace(rate_scale=0.5))
    state = stage(everything(), epochs=3, callbacks=[halve]).state
    term, rule = stage(everything(start=100), state, 2), stage(everything(steps=4), state, 2)
    assert (term.history["train/count"], term.history["mu/count"]) == ([101, 102], [4, 5])
    assert (rule.history["train/count"], rule.history["mu/count"]) == ([4, 5], [2, 4])
    later = stage(everything(steps=4), rule.state, 2)
    assert later.history["mu/count"] == [6, 8]
    optimizer, average = stage(everything(rate=0.2), state), stage(everything(decay=0.9), state)
    assert optimizer.history["learning_rate"] == [pytest.approx(0.2)]
    assert (optimizer.state.average.updates, average.state.average.updates) == (4, 1)
    assert average.history["learning_rate"] == [pytest.approx(0.5 * (0.05 - 3 * 0.002))]


def test_a_new_schedule_for_the_task_starts_at_its_beginning_and_survives_a_resume(tmp_path):
    trainer = towards_ten(optax.sgd(0.1))
    state = stage(trainer, epochs=5).state
    warming = trainer.replace(
        objective=jt.Objective(jt.losses.squared_error(), jt.mu.warmup(1.0, 4))
    )
    stage(warming, state, 1, run_dir=tmp_path)
    result = stage(warming, state, 3, run_dir=tmp_path)
    s.assert_close(result.model.params, descended(0, [0.1] * 5 + [0.025, 0.05, 0.075]))


def test_a_terms_memory_outlasts_other_changes():
    data = s.classes(24) | {"group": np.arange(24) % 2}

    def build(model):
        objective = jt.Objective(jt.losses.cross_entropy()).add(
            "dro", jt.penalties.group_dro(2, 1.0)
        )
        return jt.Trainer(model, objective, optax.sgd(0.1))

    first = s.fit(build(s.linear().freeze(lambda path, _: path == "b")), data, batch_size=12)
    thawed = build(s.linear())
    thawed = thawed.replace(
        objective=thawed.objective.add("l2", jt.penalties.l2()),
        augment=lambda key, batch: batch | {"y": 2 - batch["y"]},
        precision="bfloat16",
    )
    weighted = data | {"weight": s.weights(24)}
    second = s.fit(thawed, weighted, batch_size=8, state=first.state, epochs=0)
    s.assert_same(second.state.terms["dro"], first.state.terms["dro"])


def test_the_statistics_of_one_preprocessing_are_not_taken_for_another():
    def scaled(mean):
        fitted = jt.preprocess.normalize(mean=mean, std=1.0)
        return towards_ten(optax.sgd(0.25)).replace(preprocess=fitted)

    state = scaled(0.0).init(s.KEY, ONE_ROW)
    assert stage(scaled(0.0), state).model.params == 5
    with pytest.raises(ValueError, match="this trainer has none or another"):
        stage(scaled(3.0), state)
    assert stage(scaled(np.zeros(())), state).model.params == 5
    with pytest.raises(ValueError, match="this trainer has none or another"):
        stage(scaled(pd.Series([4.0])), scaled(pd.Series([3.0])).init(s.KEY, ONE_ROW))
    plain = towards_ten(optax.sgd(0.25))
    with pytest.raises(ValueError, match="this trainer has none or another"):
        stage(plain, plain.replace(preprocess=dict).init(s.KEY, ONE_ROW))


def test_a_loader_is_told_the_epochs_of_all_stages():
    class Loader:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            yield ONE_ROW | {"y": np.array([float(self.epoch)])}

    trainer, state = towards_ten(optax.sgd(0.25)), None
    for epochs in 1, 2, 1:
        state = pickle.loads(
            pickle.dumps(s.fit(trainer, Loader(), state=state, epochs=epochs).state)
        )
    assert state.params == 1 / 8 + 2 / 4 + 3 / 2  # each step goes half of the way
