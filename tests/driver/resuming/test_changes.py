"""A run directory never answers for another experiment."""

import itertools
import os
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt
from tests import support as s
from tests.support import ONE_ROW, towards_ten

DATA, VALID = s.classes(16) | {"weight": s.weights(16)}, s.classes(16, seed=1)


def build(act=jnp.tanh, lr=0.1, smoothing=0.0, warmup=9, noise=0.1, seed=1, teacher=2):
    """Every function in it is a new object."""
    model = jt.from_function(lambda p, x: s.affine(p, act(x)), s.linear(seed=seed).params)
    objective = jt.Objective(jt.masked(jt.losses.cross_entropy(smoothing), ignore=-1))
    objective = objective.add(
        "l2", jt.penalties.l2(), lambda step: 1.0 * (step > warmup).astype(float)
    )
    objective = objective.add("near", jt.penalties.distillation(s.linear(seed=teacher)))

    def augment(key, batch):
        return batch | {"x": batch["x"] + noise * jax.random.normal(key, batch["x"].shape)}

    return jt.Trainer(model, objective, optax.sgd(lr), augment=augment, accumulate=2)


TRAINER, HALVING = build(), towards_ten(optax.sgd(0.25))


def fit(run_dir, trainer=TRAINER, data=DATA, **options):
    options = {"valid": VALID, "stop": jt.EarlyStopping(patience=5)} | options
    return s.fit(trainer, data, run_dir=run_dir, **options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved")
    fit(path)
    return path


@pytest.fixture
def run_dir(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"trainer": build(lr=0.2)}, "the optimizer or the average"),
        ({"trainer": build(act=jnp.sin)}, "the model"),
        ({"trainer": build(smoothing=0.1)}, "'task'"),
        ({"trainer": build(warmup=1000)}, "a rule for mu"),
        ({"trainer": build(noise=0.2)}, "augment"),
        ({"trainer": build(teacher=3)}, "terms/near/frozen/params/b, terms/near/frozen/params/w"),
        ({"data": DATA | {"y": DATA["y"][::-1]}}, "'y' in the training data"),
        ({"valid": VALID | {"x": -VALID["x"]}}, "'x' in the validation data"),
        ({"stop": jt.EarlyStopping(patience=1)}, r"stop.patience \(from 5 to 1\)"),
    ],
)
def test_an_ended_run_refuses_another_experiment_and_names_just_what_differs(saved, change, named):
    with pytest.raises(jt.RunDirectoryError, match=f"differs from this call in {named}\\. "):
        fit(saved, **change)


def test_a_change_applies_only_if_it_is_allowed_and_is_then_kept_and_reported(run_dir, tmp_path):
    faster = build(lr=0.2)
    with pytest.raises(jt.RunDirectoryError, match=r"the optimizer.*allow_changes=True"):
        fit(run_dir, faster, epochs=3)
    result = fit(run_dir, faster, epochs=3, allow_changes=True)
    by_hand = s.fit(faster, DATA, state=fit(None).state, epochs=1)
    s.assert_close(result.state.params, by_hand.state.params)
    (change,) = jt.load(run_dir).setup["changes"]
    assert (change["step"], result.setup["changes"]) == (2, [change])
    assert change["changed"] in result.report(tmp_path / "report.html").read_text()
    s.assert_same_run(fit(run_dir, faster, epochs=3), result)


@pytest.mark.parametrize("epochs", [2, 3])
def test_other_starting_values_are_refused(run_dir, epochs):
    with pytest.raises(jt.RunDirectoryError, match="the model's starting parameters"):
        fit(run_dir, build(seed=2), epochs=epochs)


@pytest.mark.parametrize("shorter", [{"epochs": 1}, {"max_steps": 1}])
def test_fewer_epochs_than_were_taken_are_refused(saved, shorter):
    with pytest.raises(jt.RunDirectoryError, match="gone beyond"):
        fit(saved, **shorter)


def test_more_patience_and_other_logging_are_the_same_experiment(run_dir, tmp_path):
    seen = []
    logs = [
        jt.callbacks.csv_log(tmp_path / "log.csv"),
        jt.Callback(on_step=lambda e: seen.append(e.step)),
    ]
    more = {"stop": jt.EarlyStopping(patience=9), "checkpoint_every": 7, "gradients": True}
    s.assert_same(fit(run_dir, callbacks=logs, **more).state, fit(None).state)
    assert "changes" not in fit(run_dir, callbacks=logs, epochs=3, **more).setup
    assert seen == [3]


def test_a_callback_that_steers_is_part_of_the_experiment(run_dir):
    halve = jt.Callback(
        on_epoch_end=lambda event: event.state.replace(rate_scale=0.5), name="halve"
    )
    for callback, epochs in [(halve, 2), (jt.callbacks.reduce_on_plateau(), 3)]:
        with pytest.raises(jt.RunDirectoryError, match="the callback"):
            fit(run_dir, callbacks=[callback], epochs=epochs)
    fit(run_dir, callbacks=[halve], epochs=3)  # nothing shows that it would have acted before
    with pytest.raises(jt.RunDirectoryError, match="the callback 'halve'"):
        fit(run_dir, epochs=4)


def test_the_same_set_up_says_nothing_in_a_new_process_or_on_other_devices(run_dir):
    code = "import sys, warnings; from tests.driver.resuming.test_changes import *\n"
    code += "warnings.simplefilter('error', jt.TrainingWarning); fit(sys.argv[1])"
    env = os.environ | {"PYTHONHASHSEED": "7"}
    subprocess.run([sys.executable, "-c", code, run_dir], cwd=s.ROOT, env=env, check=True)
    assert "changes" not in fit(run_dir, build(), devices=jax.devices()[:2]).setup


def test_branches_loops_and_the_guard_are_the_same_on_other_devices(tmp_path):
    def run(rate=0.25, **options):
        players = (
            jt.Player(optax.sgd(rate), ["task", "l2"], lambda *_: True, every=n) for n in (1, 2)
        )
        objective = HALVING.objective.add("l2", jt.penalties.l2(), jt.mu.balance())
        own = HALVING.replace(objective=objective, optimizer=jt.alternate(*players))
        rows = {"x": np.zeros(2), "y": np.ones(2)}
        return s.fit(own.replace(on_nonfinite="skip"), rows, run_dir=tmp_path, epochs=0, **options)

    run()
    assert "changes" not in run(devices=jax.devices()[:2]).setup
    with pytest.raises(jt.RunDirectoryError, match="the optimizer"):
        run(0.1)


def test_an_injected_rate_applies_when_the_call_changes_it_and_not_otherwise(tmp_path):
    def at(rate, epochs, **options):
        trainer = towards_ten(optax.inject_hyperparams(optax.sgd)(rate))
        return s.fit(trainer, ONE_ROW, run_dir=tmp_path, epochs=epochs, **options).model.params

    def pause(event):
        return event.state.replace(
            opt_state=optax.tree.set(event.state.opt_state, learning_rate=0.0)
        )

    assert at(0.25, 1) == 5
    with pytest.raises(jt.RunDirectoryError, match=r"learning_rate \(from 0.25 to 0.01\)"):
        at(0.01, 2)
    assert at(
        0.01, 2, callbacks=[jt.Callback(on_epoch_end=pause)], allow_changes=True
    ) == pytest.approx(5.1)
    assert at(0.01, 3, callbacks=[jt.Callback(on_epoch_end=pause)]) == pytest.approx(5.1)


def test_rescaled_weights_bring_their_own_mean(tmp_path):
    trainer = towards_ten(optax.sgd(0.25))
    s.fit(trainer, ONE_ROW | {"weight": [1000.0]}, run_dir=tmp_path, epochs=1)
    result = s.fit(
        trainer, ONE_ROW | {"weight": [1.0]}, run_dir=tmp_path, epochs=2, allow_changes=True
    )
    assert result.model.params == 7.5


def test_a_loader_with_rescaled_weights_must_be_given_their_mean(tmp_path):
    class Weighted(Batches):
        def __iter__(self):
            return (ONE_ROW | {"weight": [weight]} for weight in self.ys)

    options = {"run_dir": tmp_path, "allow_changes": True}
    s.fit(HALVING, Weighted([1000.0]), epochs=1, **options)
    with pytest.raises(jt.RunDirectoryError, match="pass mean_weight="):
        s.fit(HALVING, Weighted([1.0]), **options)
    assert s.fit(HALVING, Weighted([1.0]), mean_weight=1.0, **options).model.params == 7.5
    with pytest.raises(jt.RunDirectoryError, match="whether mean_weight= is given"):
        s.fit(HALVING, Weighted([1.0]), run_dir=tmp_path)


def test_more_patience_trains_on_and_new_validation_rows_rescore_the_best(tmp_path):
    def until(patience, y, run_dir=tmp_path, **options):
        stop, valid = jt.EarlyStopping(patience=patience), ONE_ROW | {"y": [y]}
        return s.fit(
            trainer, ONE_ROW, valid=valid, stop=stop, run_dir=run_dir, epochs=99, **options
        )

    trainer = towards_ten(optax.sgd(0.25))  # 5, 7.5, 8.75, ...
    assert until(1, 5.0).history["epoch"] == [1, 2]
    s.assert_same_run(until(3, 5.0), until(3, 5.0, None))
    assert until(4, 9.7, allow_changes=True).model.params == 9.6875


def test_a_stream_of_varying_shapes_resumes_in_silence_and_another_list_is_noticed(tmp_path):
    trainer, batches = towards_ten(optax.sgd(0.1)), [([0.0], [1.0]), ([0.0, 0.0], [2.0, 3.0])]
    for steps in (1, 4):
        s.fit(trainer, batches, run_dir=tmp_path, max_steps=steps)
    with pytest.raises(jt.RunDirectoryError, match="'y' in the training data"):
        s.fit(trainer, [batches[0], ([0.0, 0.0], [2.0, 4.0])], run_dir=tmp_path)
    with pytest.raises(jt.RunDirectoryError, match="the shapes of the batches"):
        s.fit(trainer, [([0.0, 0.0], [1.0, 2.0]), ([0.0], [3.0])], run_dir=tmp_path)


def test_a_run_that_was_cut_short_is_not_blended_with_other_labels(tmp_path):
    trainer, opposite = towards_ten(optax.sgd(0.25)), ONE_ROW | {"y": [-10.0]}
    s.fit(trainer, ONE_ROW, run_dir=tmp_path, max_steps=1)
    with pytest.raises(jt.RunDirectoryError, match="'y' in the training data"):
        s.fit(trainer, opposite, run_dir=tmp_path)
    assert s.fit(trainer, opposite, run_dir=tmp_path, allow_changes=True).model.params == -2.5


def test_what_can_change_with_permission_and_what_cannot(tmp_path):
    def run(mu=0.0, size=2, shape=(), **options):
        trainer = towards_ten(optax.sgd(0.25))
        model = trainer.model.replace(params=np.zeros(shape, np.float32))
        trainer = trainer.replace(
            model=model, objective=trainer.objective.add("l2", jt.penalties.l2(), mu)
        )
        data = {"x": np.zeros(4), "y": np.full(4, 10.0)}
        return s.fit(
            trainer, data, run_dir=tmp_path, batch_size=size, allow_changes=True, **options
        )

    run(max_steps=1)
    with pytest.raises(jt.RunDirectoryError, match=r"batch_size.*within an epoch"):
        run(size=4)
    with pytest.raises(jt.RunDirectoryError, match="shape"):
        run(shape=(1,))
    assert run(mu=1.0, epochs=1).model.params == 5  # where the two gradients cancel
    assert run(mu=1.0, size=4, epochs=2).history["step"] == [2, 3]


class Loader:
    """Unless it has a seed, it shuffles anew in each pass."""

    def __init__(self, sign=1, seed=0):
        self.x, self.sign, self.seed = np.linspace(1, 2, 200), sign, seed

    def __iter__(self):
        x = np.random.default_rng(self.seed).permutation(self.x).reshape(-1, 10)
        return ({"x": rows, "y": self.sign * rows} for rows in x)


@pytest.mark.parametrize("seed", [0, None])
@pytest.mark.parametrize("epochs", [1, 2])
def test_a_loader_is_known_by_its_first_rows_in_any_order(tmp_path, seed, epochs):
    trainer = towards_ten(optax.sgd(0.1))
    s.fit(trainer, Loader(1, seed), run_dir=tmp_path, epochs=1)
    with pytest.raises(jt.RunDirectoryError, match="'y' in the training data"):
        s.fit(trainer, Loader(-1, seed), run_dir=tmp_path, epochs=epochs)
    assert (
        s.fit(trainer, Loader(1, seed), run_dir=tmp_path, epochs=epochs).state.step == 20 * epochs
    )


def test_a_generator_is_known_by_its_first_batches(tmp_path):
    trainer = towards_ten(optax.sgd(0.1))
    s.fit(trainer, iter(Loader()), run_dir=tmp_path, epochs=1, max_steps=5)
    with pytest.raises(jt.RunDirectoryError, match="'y' in the training data"):
        s.fit(trainer, iter(Loader(-1)), run_dir=tmp_path, epochs=1)
    resumed = s.fit(trainer, iter(Loader()), run_dir=tmp_path, epochs=1)
    s.assert_same_run(resumed, s.fit(trainer, Loader(), epochs=1))


@pytest.mark.usefixtures("standard_dtypes")
def test_a_parameter_is_not_taken_for_a_setting_of_the_same_name(tmp_path):
    def run(start, **options):
        model = jt.from_function(lambda p, x: p["b1"] + 0 * x, {"b1": start})
        trainer = towards_ten(optax.contrib.schedule_free_sgd(0.1, b1=0.5)).replace(model=model)
        return s.fit(trainer, ONE_ROW, **options)

    run(0.0, run_dir=tmp_path, epochs=2)
    result = run(3.0, run_dir=tmp_path, epochs=5, allow_changes=True)
    x = z = 0.0
    for t in range(1, 6):  # the paper's sequences, from the first call's start
        z -= 0.2 * ((x + z) / 2 - 10)
        x += (z - x) / t
    s.assert_close(result.model.params["b1"], x)
    assert jt.load(tmp_path).params["b1"] == result.model.params["b1"]


def test_under_other_libraries_a_finished_run_is_returned_only_if_it_repeats(run_dir, monkeypatch):
    monkeypatch.setattr(optax, "__version__", "9.9")
    monkeypatch.setattr(
        "jaxtrain.core.digests._setting", lambda value: ""
    )  # as if traced otherwise
    s.assert_same(fit(run_dir).state, fit(None).state)
    with pytest.raises(jt.RunDirectoryError, match="cannot be shown to be the same"):
        fit(run_dir, build(lr=0.2))
    assert fit(run_dir, epochs=3).state.step == 3


def test_under_other_libraries_a_run_goes_on_and_scores_its_best_model_again(tmp_path, monkeypatch):
    def run(start, shift, epochs):
        trainer = HALVING.replace(
            model=HALVING.model.replace(params=start), metrics={"own": lambda c: shift - c.output}
        )
        stop = jt.EarlyStopping("valid/own", "min", patience=1)
        return s.fit(trainer, ONE_ROW, valid=ONE_ROW, stop=stop, epochs=epochs, run_dir=tmp_path)

    run(0.0, 0.0, epochs=1)
    monkeypatch.setattr(optax, "__version__", "9.9")  # which rounds and scores in another way
    assert [run(1e-7, 100.0, epochs).best_epoch for epochs in (3, 4)] == [3, 4]


def test_changes_outside_the_step_or_deep_within_it_are_noticed(tmp_path):
    def run(rate=0.1, shift=0.0, stiffness=1.0, valid=ONE_ROW):
        def apply(w, x, train):
            solved = jax.scipy.sparse.linalg.cg(lambda v: stiffness * v, w)[0]
            return solved + 0 * x + (0 if train else shift)

        trainer = towards_ten(optax.rprop(rate)).replace(model=jt.from_function(apply, 1.0))
        s.fit(trainer, ONE_ROW, valid=valid, run_dir=tmp_path)

    run()
    for change, named in [
        ({"rate": 0.2}, "the optimizer's starting state"),
        ({"shift": 1.0}, "what evaluation computes"),
        ({"stiffness": 2.0}, "the model"),
        ({"valid": ONE_ROW | {"weight": [2.0]}}, "the keys of the validation data"),
    ]:
        with pytest.raises(jt.RunDirectoryError, match=f"in {named}\\. "):
            run(**change)


def steering(scale=1.0, stop_below=0.0, seen=None):
    def on_epoch_end(event):
        if seen is not None:
            seen.append(event.epoch)
        is_there = event.logs["train/task"] < stop_below
        return jt.Stop() if is_there else event.state.replace(rate_scale=scale)

    return {"callbacks": [jt.Callback(on_epoch_end=on_epoch_end)]}


class StoppingAt:
    def __init__(self, epoch):
        self.epoch = epoch

    def __call__(self, event):
        return self.decide(event)

    def decide(self, event):
        return jt.Stop() if event.epoch >= self.epoch else None


def scoring(**fields):
    return {"trainer": HALVING.replace(metrics={"m": jt.Metric(lambda c: c.output, **fields)})}


def halving(run_dir, trainer=HALVING, **options):
    return s.fit(trainer, ONE_ROW, run_dir=run_dir, **{"epochs": 3} | options)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda n: steering(scale=1 / n), "the callback"),
        (lambda n: steering(stop_below=20 * n), "the callback"),
        (lambda n: {"callbacks": [jt.Callback(on_epoch_end=StoppingAt(n))]}, "the callback"),
        (lambda n: {"callbacks": [jt.Callback(on_step=StoppingAt(6 - 2 * n))]}, "the callback"),
        (lambda n: scoring(finish=lambda mean: n * mean), "the metric 'm'"),
        (lambda n: scoring(over_pass=lambda values, _: n * values.mean()), "the metric 'm'"),
        (lambda n: {"reweight": jt.reweighting.by_function(lambda _, f: f / n)}, "reweight"),
    ],
)
def test_functions_outside_the_step_are_part_of_the_experiment(tmp_path, call, named):
    first = halving(tmp_path, **call(1))
    assert halving(tmp_path, **call(1)).history["seconds"] == first.history["seconds"]
    with pytest.raises(jt.RunDirectoryError, match=named):
        halving(tmp_path, **call(2))


def test_what_a_run_starts_from_is_part_of_the_experiment(tmp_path):
    def run(start=0.0, scale=1.0, rate_scale=1.0):
        term = jt.Term(lambda ctx: ctx.memory, init=lambda ctx: np.float32(start))
        fitted = jt.Preprocess(lambda data: {"scale": np.float32(scale)}, lambda _, batch: batch)
        trainer = HALVING.replace(objective=HALVING.objective.add("t", term), preprocess=fitted)
        state = first.replace(rate_scale=rate_scale)
        return s.fit(trainer, Batches([10.0]), state=state, run_dir=tmp_path, epochs=1)

    first = halving(None, epochs=1).state
    assert run().model.params == 7.5
    for name, named in {"start": "init", "scale": "init", "rate_scale": "rate_scale"}.items():
        with pytest.raises(jt.RunDirectoryError, match=f"in the {named}"):
            run(**{name: 2.0})


def test_more_patience_cannot_take_back_the_extra_epochs(tmp_path):
    def run(patience, epochs):
        stop, valid = jt.EarlyStopping(patience=patience, extra_epochs=1), ONE_ROW | {"y": [5.0]}
        return halving(tmp_path, stop=stop, valid=valid, epochs=epochs).history["epoch"]

    assert (run(1, 1), run(2, 9)) == ([1], [1, 2, 3, 4])
    with pytest.raises(jt.RunDirectoryError, match=r"stop\.patience"):
        run(3, 9)


def test_a_training_loss_on_other_rows_does_not_stay_the_best(tmp_path):
    options = {"run_dir": tmp_path, "stop": jt.EarlyStopping(), "allow_changes": True}
    options["reweight"] = jt.reweighting.by_function(lambda _, factors: factors)
    s.fit(HALVING, ONE_ROW, **options)
    result = s.fit(HALVING, {"x": [0.0, 0.0], "y": [-10.0, -10.0]}, epochs=3, **options)
    assert (result.best_epoch, result.model.params) == (3, (7.5 - 10) / 2)


def test_what_a_callback_collects_is_no_setting_of_it(tmp_path):
    seen = []
    for epochs in (2, 3, 3):
        assert "changes" not in halving(tmp_path, epochs=epochs, **steering(seen=seen)).setup
    assert seen == [1, 2, 3]


def test_a_steering_callback_that_is_added_or_changed_is_listed(tmp_path):
    halving(tmp_path, epochs=1)
    halving(tmp_path, epochs=2, **steering(scale=0.5))
    result = halving(tmp_path, epochs=4, **steering(scale=0.0))
    assert result.model.params == 7.5 + 2.5 / 4
    assert [change["step"] for change in result.setup["changes"]] == [1, 2]


def test_early_stopping_can_be_added_and_removed(tmp_path):
    options = {"valid": ONE_ROW | {"y": [8.0]}, "epochs": 9}
    halving(tmp_path, **options | {"epochs": 1})
    with pytest.raises(jt.RunDirectoryError, match=r"stop= \(from None to valid/task\)\. "):
        halving(tmp_path, stop=jt.EarlyStopping(patience=1), **options)
    result = halving(tmp_path, stop=jt.EarlyStopping(patience=1), allow_changes=True, **options)
    assert (result.model.params, result.state.params) == (7.5, 8.75)
    s.assert_close(halving(tmp_path, allow_changes=True, **options).model.params, 10 - 10 / 2**9)


@pytest.mark.usefixtures("standard_dtypes")
def test_an_optimizer_or_a_rule_of_another_kind_starts_afresh(tmp_path):
    def run(optimizer, mu, epochs, **options):
        objective = HALVING.objective.add("flat", lambda ctx: 1 + 0 * ctx.output, mu)
        trainer = HALVING.replace(optimizer=optimizer, objective=objective)
        return halving(tmp_path, trainer, epochs=epochs, valid=ONE_ROW, **options)

    run(optax.sgd(0.25), 1.0, 1)
    with pytest.raises(jt.RunDirectoryError, match=r"the optimizer.*allow_changes=True"):
        run(optax.adam(0.5), 1.0, 2)
    result = run(optax.adam(0.5), jt.mu.relative(2.0), 2, allow_changes=True)
    s.assert_close(result.model.params, 5.5, 1e-4)  # Adam's first step is as long as its rate
    assert result.history["mu/flat"] == [1, 200]
    assert run(optax.adam(0.5), jt.mu.relative(2.0), 3).setup["changes"] == result.setup["changes"]


def test_what_had_no_effect_is_not_listed_and_does_not_become_the_experiment(tmp_path):
    halving(tmp_path, epochs=1)
    faster, other = towards_ten(optax.sgd(0.5)), HALVING.model.replace(params=np.ones(()))
    assert "changes" not in halving(tmp_path, faster, epochs=1, allow_changes=True).setup
    result = halving(tmp_path, HALVING.replace(model=other), epochs=2, allow_changes=True)
    assert (result.model.params, "changes" in result.setup) == (7.5, False)
    with pytest.raises(jt.RunDirectoryError, match="starting parameters"):
        halving(tmp_path, HALVING.replace(model=other), epochs=2)
    assert halving(tmp_path).model.params == 8.75


class Batches:
    def __init__(self, ys):
        self.ys = ys

    def __iter__(self):
        return (([0.0], [y]) for y in self.ys)


class SizedBatches(Batches):
    def __len__(self):
        return len(self.ys)


@pytest.mark.parametrize("kind", [Batches, lambda ys: iter(Batches(ys))], ids=["loader", "once"])
@pytest.mark.parametrize("max_steps", [None, 15])
def test_a_finished_run_is_returned_only_for_a_stream_that_is_the_same_throughout(
    tmp_path, kind, max_steps
):
    def run(ys):
        return s.fit(HALVING, kind(ys), run_dir=tmp_path, epochs=1, max_steps=max_steps)

    ys = [1.0] * 20
    for _ in range(2):
        s.assert_close(run(ys).model.params, 1 - 0.5 ** (max_steps or 20))
    for other in ([*ys[:12], -1.0, *ys[13:]], *[ys[:-1], 2 * ys] * (max_steps is None)):
        with pytest.raises(jt.RunDirectoryError, match="the later batches of the training data"):
            run(other)


def test_an_unfinished_run_refuses_a_loader_of_another_length(tmp_path):
    s.fit(HALVING, SizedBatches([1.0] * 10), run_dir=tmp_path, epochs=1)
    with pytest.raises(jt.RunDirectoryError, match=r"length of the training data \(from 10 to 11"):
        s.fit(HALVING, SizedBatches([1.0] * 11), run_dir=tmp_path, epochs=2)


def test_loaders_that_shuffle_and_drop_rows_are_the_same_experiment(tmp_path):
    class Dropping(Loader):
        def __iter__(self):
            return itertools.islice(super().__iter__(), 19)

    def run():
        return s.fit(HALVING, Dropping(1, None), valid=Loader(1, None), run_dir=tmp_path)

    s.assert_same(run().state, run().state)


def test_a_logger_is_no_change_whatever_its_variables_are_called_or_hold(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxtrain.driver.resuming.resume._MOST_REPLAY_SECONDS", 0)
    previous, names = 0, np.array(["a"], np.dtypes.StringDType())

    def log(event):
        nonlocal previous
        previous += len(names)

    halving(tmp_path)
    assert halving(tmp_path, callbacks=[jt.Callback(on_epoch_end=log)]).model.params == 8.75


def test_a_finished_run_knows_its_validation_rows_in_another_number_of_batches(tmp_path):
    class Buckets:
        def __init__(self, last):
            self.parts = np.split(np.arange(20.0), [*range(1, 10), *last])

        def __iter__(self):
            return ({"x": 0 * y, "y": y} for y in self.parts)

    first = halving(tmp_path, valid=Buckets([15]))
    for last in ([], [12, 14, 16]):
        assert halving(tmp_path, valid=Buckets(last)).history == first.history
