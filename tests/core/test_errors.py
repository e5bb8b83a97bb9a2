"""Each of the eight warnings points at the user's call, also from the threads of a sweep."""

import contextlib
import linecache

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt
from jaxtrain.driver.stepping import training
from tests import support as s
from tests.driver.resuming.test_changes import Loader

TRAINER = s.towards_ten(optax.sgd(0.1))
DATA = {"x": np.zeros(8, np.float32), "y": np.arange(8, dtype=np.float32)}
TRAINING = "**OPTIONS | options)"  # how the calls in `train` end
OPTIONS = {"key": s.KEY, "epochs": 2, "progress": False}


@contextlib.contextmanager
def warns_at(call, message):
    with pytest.warns(jt.TrainingWarning, match=message) as caught:
        yield
    for warning in caught:
        if warning.category is jt.TrainingWarning:
            assert warning.filename == __file__
            assert call in linecache.getline(__file__, warning.lineno)


@pytest.fixture(params=["fit", "threads", "vmap"])
def train(request):
    def train(trainer, data, **options):
        if request.param == "fit":
            jt.fit(trainer, data, **OPTIONS | options)
        else:
            jt.sweep(lambda key: trainer, data, mode=request.param, **OPTIONS | options)

    return train


def test_an_entry_of_the_logs_that_cannot_be_kept(train):
    note = jt.Callback(on_epoch_end=lambda event: event.logs.update(mine="text"))
    with warns_at(TRAINING, "not kept in the history"):
        train(TRAINER, DATA, callbacks=[note])


def test_a_resumed_loader_in_another_order(tmp_path):
    shuffling = Loader(seed=None)
    jt.fit(TRAINER, shuffling, run_dir=tmp_path, max_steps=25, **OPTIONS)
    with warns_at("jt.fit(", "not what it was"):
        jt.fit(TRAINER, shuffling, run_dir=tmp_path, **OPTIONS)


def test_rounding_that_limits_levenberg_marquardt(train):
    """The powers of x are too nearly dependent for float32."""
    x = np.linspace(0, 1, 32)
    model = jt.from_function(lambda w, x: x @ w, np.zeros(12))
    trainer = TRAINER.replace(model=model, optimizer=jt.optimizers.levenberg_marquardt())
    with warns_at(TRAINING, "jax_enable_x64"):
        train(trainer, (np.vander(x, 12), np.sin(9 * x)), epochs=60)


def test_a_step_that_was_finite_when_it_was_repeated(train, monkeypatch):
    run, calls = training.Stepper.run, []

    def flaky(stepper, carry, *arguments):
        calls.append(outcome := run(stepper, carry, *arguments))
        if len(calls) != 2:
            return outcome
        return (carry[0].replace(params=jnp.float32(np.nan)), None), outcome[1]

    monkeypatch.setattr(training.Stepper, "run", flaky)
    monkeypatch.setattr(training, "_RUN_SECONDS", 1e3)
    with warns_at(TRAINING, "was finite when it was repeated"):
        train(TRAINER, DATA, batch_size=1)


def test_a_rule_for_mu_that_is_still_waiting(train):
    objective = TRAINER.objective.add("late", jt.penalties.l2(), jt.mu.after_plateau(1.0))
    with warns_at(TRAINING, "'late' had no effect"):
        train(TRAINER.replace(objective=objective), DATA)


def test_rows_that_no_fold_predicts():
    study = jt.sweep(lambda key: TRAINER, DATA, folds=[([0, 1], [2, 3])], **OPTIONS)
    with warns_at("study.out_of_fold(", "6 of 8 rows are in no fold"):
        study.out_of_fold()


def test_members_that_diverged():
    def build(key, rate):
        return TRAINER.replace(optimizer=optax.sgd(rate))

    with warns_at("jt.sweep(", "1 of 2 members diverged"):
        jt.sweep(build, DATA, over={"rate": [0.1, 1e30]}, **OPTIONS)
