"""Frozen parameters and donation: large arrays are held once, and what users keep is readable."""

import copy
import functools
import gc
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt
from jaxtrain.devices.placement import Placement
from jaxtrain.driver.stepping import training
from tests import support as s

DATA, WIDE = s.classes(32), (4, 4096)


def apply(params, x):
    return jnp.tanh(x @ params["base"]) @ params["head"]


def network(seed=0):
    rng = np.random.default_rng(seed)
    return jt.from_function(apply, {"base": rng.normal(size=WIDE), "head": np.zeros((4096, 3))})


def frozen(seed=0):
    return network(seed).freeze(lambda path, array: path == "base")


TUNER = s.classifier(frozen(), optax.sgd(1e-3, momentum=0.5), mu=0.1)
OPTIONS = {"batch_size": 16, "valid": DATA, "stop": jt.EarlyStopping()}


def buffers(shape):
    gc.collect()
    arrays = [a for a in jax.live_arrays() if a.shape == shape and not a.is_deleted()]
    return {a.addressable_data(0).unsafe_buffer_pointer() for a in arrays}


def test_frozen_parameters_train_as_constants_would_and_come_back_whole(tmp_path):
    base = np.asarray(TUNER.model.frozen["base"])
    constant = jt.from_function(lambda head, x: jnp.tanh(x @ base) @ head, np.zeros((4096, 3)))
    expected = s.fit(TUNER.replace(model=constant), DATA, **OPTIONS)
    result = s.fit(TUNER, DATA, **OPTIONS)
    s.assert_close(result.model.unwrap(), {"base": base, "head": expected.model.params})
    assert [a.shape for a in jax.tree.leaves(result.state.opt_state)] == [(4096, 3)]
    assert result.model.frozen["base"] is TUNER.model.frozen["base"]
    path = jt.export(result.model, DATA["x"], tmp_path / "model")
    exported = jax.export.deserialize(bytearray(path.read_bytes()))
    s.assert_close(exported.call(DATA["x"]), expected.model(DATA["x"]), atol=1e-5)
    with s.traced_steps(TUNER, DATA, 16) as traced:
        assert not [c for c in traced.jaxpr.consts if np.shape(c) == WIDE]
        assert WIDE not in [out.shape for out in traced.jaxpr.out_avals]
    with pytest.raises(ValueError, match=r"chose no parameter.*'head'"):
        TUNER.model.freeze(lambda path, array: path == "haed")


def test_a_state_goes_on_with_its_base_thawed():
    first, whole = s.fit(TUNER, DATA, **OPTIONS), TUNER.replace(model=network(seed=1))
    result = s.fit(whole, DATA, state=first.state, epochs=0)
    s.assert_same(result.model.params, first.model.unwrap())


def stored(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    base = np.asarray(TUNER.model.frozen["base"]).tobytes()
    return [path.relative_to(folder).parts[0] for path in files if base in path.read_bytes()]


def test_a_base_is_stored_once_and_another_is_refused(tmp_path):
    s.fit(TUNER, DATA, run_dir=tmp_path, max_steps=3, **OPTIONS)
    result = s.fit(TUNER, DATA, run_dir=tmp_path, **OPTIONS)
    s.assert_same_run(result, s.fit(TUNER, DATA, **OPTIONS))
    assert stored(tmp_path) == ["frozen"]
    for like in (TUNER, frozen(seed=1), network(seed=1)):
        s.assert_same(jt.load(tmp_path, like).model.unwrap(), result.model.unwrap())
    s.assert_same(dict(sorted(jt.load(tmp_path).params.items())), result.model.unwrap())
    with pytest.raises(jt.RunDirectoryError, match="frozen parameters"):
        s.fit(TUNER.replace(model=frozen(seed=1)), DATA, run_dir=tmp_path, **OPTIONS)


@pytest.mark.parametrize("least", [0, 2**24], ids=["donated", "copied"])
def test_a_teacher_and_state_that_never_changes_are_held_and_stored_once(
    least, tmp_path, monkeypatch
):
    monkeypatch.setattr(training, "_DONATED_BYTES", least)

    def run(head, base, x, key, train):
        return apply({"base": base, "head": head}, x), base, {}

    model = jt.Model(run, jnp.zeros((4096, 3)), TUNER.model.frozen["base"])
    objective = TUNER.objective.add("near", jt.penalties.distillation(TUNER.model))
    trainer = TUNER.replace(model=model, objective=objective, accumulate=2)
    before = buffers(WIDE)
    result = s.fit(trainer, DATA, run_dir=tmp_path, **OPTIONS)
    assert buffers(WIDE) <= before
    assert stored(tmp_path) == ["frozen"]
    s.assert_same(jt.load(tmp_path, trainer).model, result.model)


@pytest.mark.parametrize("mode", ["threads", "vmap"])
def test_the_members_of_a_sweep_share_one_base(mode, tmp_path):
    def build(key, mu):
        return s.classifier(frozen(), TUNER.optimizer, mu=mu)

    before, options = buffers(WIDE), {"epochs": 2, "progress": False, "run_dir": tmp_path}
    study = jt.sweep(build, DATA, over={"mu": [0.1, 1.0]}, key=s.KEY, mode=mode, **options)
    assert len(buffers(WIDE) - before) == 1
    assert stored(tmp_path) == ["frozen"]
    s.assert_close(study.members[0].result.model.params, s.fit(TUNER, DATA).model.params)


def test_a_sharded_base_and_head_are_saved_by_shards_and_resume_elsewhere(tmp_path):
    split = {"devices": jax.devices()[:2], "shard_params": True}
    first = s.fit(TUNER, DATA, run_dir=tmp_path, max_steps=3, **OPTIONS, **split)
    assert not first.model.frozen["base"].sharding.is_fully_replicated
    s.assert_same(jt.load(tmp_path, TUNER).model, first.model)
    s.fit(TUNER, DATA, run_dir=tmp_path, max_steps=3, **OPTIONS, **split)
    resumed = s.fit(TUNER, DATA, run_dir=tmp_path, **OPTIONS)
    s.assert_close(resumed.state.params, s.fit(TUNER, DATA, **OPTIONS).state.params)


NOISY = s.classifier(s.noisy(), average=jt.averages.exponential(0.5))


def test_donation_changes_no_result_and_leaves_readable_all_that_is_handed_out(tmp_path, request):
    def run(**options):
        kept = []
        callbacks = [
            jt.Callback(on_step=lambda e: kept.append((e.previous, e.gradients())), every=5),
            jt.Callback(on_epoch_end=kept.append, name="whole event"),
            jt.Callback(on_epoch_begin=lambda e: kept.append(copy.copy(e)), name="copy"),
            jt.Callback(on_epoch_begin=lambda e: kept.append(e.model.params), name="part"),
            jt.Callback(on_epoch_end=lambda e: kept.append(e.state) or e.state, name="returned"),
        ]
        options |= {"state": start, "callbacks": callbacks, "gradients": 3, "epochs": 3}
        result = s.fit(NOISY, DATA, **OPTIONS | {"batch_size": 8}, **options)
        kept = [each.state if isinstance(each, jt.Event) else each for each in kept]
        return kept, start, result.state, result.model, result.history["grad_norm/task"]

    start = NOISY.init(s.KEY, DATA)
    expected = jax.tree.map(np.array, s.plain(run()))
    request.getfixturevalue("donating")
    s.assert_close(run(run_dir=tmp_path / "a", checkpoint_every=2), expected)
    s.fit(NOISY, DATA, run_dir=tmp_path / "b", max_steps=3, **OPTIONS)
    resumed = s.fit(NOISY, DATA, run_dir=tmp_path / "b", **OPTIONS)
    s.assert_same_run(resumed, s.fit(NOISY, DATA, **OPTIONS))


@pytest.mark.usefixtures("donating")
def test_adam_holds_three_arrays_of_each_parameter_and_the_best(tmp_path):
    trainer, counts = s.classifier(network(), jt.optimizers.adam(1e-4)), []
    before = buffers(WIDE)
    count = jt.Callback(on_epoch_begin=lambda event: counts.append(len(buffers(WIDE) - before)))
    stop = jt.EarlyStopping(min_delta=9)  # so that the first epoch stays the best
    for epochs in (3, 4):
        s.fit(trainer, DATA, epochs=epochs, stop=stop, run_dir=tmp_path, callbacks=[count])
    assert counts == [3, 3, 4, 4]


@pytest.mark.parametrize("how", ["raise", "skip"])
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_donated_run_halts_at_the_last_good_state(how, platform, request, monkeypatch, tmp_path):
    def failure(**options):
        with pytest.raises(jt.NonFiniteError) as caught:
            s.fit(trainer.replace(), s.classes(128), batch_size=1, **options)
        return caught.value

    def bad(ctx):
        return jnp.where((ctx.step == 70) | (ctx.step == 71), jnp.nan, 0.0) * ctx.output[:, 0]

    objective = jt.Objective(jt.losses.cross_entropy()).add("bad", bad)
    trainer = jt.Trainer(s.linear(), objective, optax.sgd(0.1), on_nonfinite=how, max_skips=2)
    state, step = trainer.init(s.KEY, DATA), jax.jit(trainer.train_step)
    for batch in list(jt.batches(s.classes(128), 1, key=s.KEY))[:70]:
        state = step(state, batch)[0]
    request.getfixturevalue("donating")
    monkeypatch.setattr(Placement, "platform", platform)
    monkeypatch.setattr(training, "_RUN_SECONDS", 1e3)
    error = failure(run_dir=tmp_path)
    assert (error.step, error.term) == (70 + (how == "skip"), "bad")
    s.assert_close((error.state.params, error.result.model.params), (state.params,) * 2)
    s.assert_close(jt.load(tmp_path).params, state.params)


@pytest.mark.usefixtures("donating")
def test_an_optimizer_that_overflows_a_donated_state_leaves_the_checkpoint_good(tmp_path):
    trainer = s.classifier(optimizer=optax.scale(np.inf))
    for options in ({"epochs": 1}, {"run_dir": tmp_path}, {"run_dir": tmp_path, "epochs": 1}):
        with pytest.raises(jt.NonFiniteError, match="last checkpoint"):
            s.fit(trainer, DATA, **options)
    s.assert_same(jt.load(tmp_path).params, trainer.model.params)


@pytest.mark.usefixtures("donating")
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerator_gets_a_loop_that_updates_in_place(platform, monkeypatch):
    monkeypatch.setattr(Placement, "platform", platform)
    with s.traced_steps(TUNER.replace(), s.classes(64), 1) as traced:
        loops = [e for e in traced.jaxpr.eqns if e.primitive.name in ("scan", "while", "cond")]
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert [e.primitive.name for e in loops] == ["while"]
    arguments = re.search(r"@main\((.*?)\) ->", text)[1].split("%arg")
    donated = [a for a in arguments if "aliasing_output" in a or "buffer_donor" in a]
    assert sum("4096x3" in argument for argument in donated) == 2  # the head and its momentum
    assert not any("4x4096" in argument for argument in donated)


def test_a_replay_that_does_not_meet_its_nan_again_returns_to_full_speed(monkeypatch):
    run, counts = training.Stepper.run, []

    def flaky(stepper, carry, fixed, block, start, count):
        counts.append(count)
        outcome = run(stepper, carry, fixed, block, start, count)
        if len(counts) == 2:
            spoilt = jax.tree.map(lambda a: a * jnp.nan, outcome[0][0].params)
            return (carry[0].replace(params=spoilt), None), outcome[1]
        return outcome

    monkeypatch.setattr(training.Stepper, "run", flaky)
    monkeypatch.setattr(training, "_RUN_SECONDS", 1e3)
    with pytest.warns(jt.TrainingWarning, match="was finite when it was repeated"):
        s.fit(s.classifier(), DATA, batch_size=4)
    assert counts == [1, 7, *[1] * 7, 8]


def test_a_sweep_with_rbg_keys_draws_what_solo_runs_do():
    key, options = jax.random.key(0, impl="rbg"), {"epochs": 1, "progress": False}
    study = jt.sweep(lambda key: NOISY, DATA, seeds=2, key=key, mode="vmap", **options)
    solo = jt.fit(NOISY, DATA, key=study.members[1].key, **options)
    s.assert_close(study.members[1].result.model, solo.model)


def test_check_reports_the_memory_of_a_step_and_what_would_cut_it():
    small, large = (jt.check(TUNER, s.classes(rows), inexact=["task", "l2"]) for rows in (32, 8192))
    head, hidden = 4096 * 3 * 4, 8192 * 4096 * 4
    found = [small.memory[name] for name in ("parameters", "optimizer", "frozen")]
    assert found == [head, head, 4 * 4096 * 4]
    assert small.memory["total"] < hidden / 50 < hidden <= large.memory["temporaries"] < 4 * hidden
    assert "accumulate=" in repr(large)
    assert "accumulate=" not in repr(small)


def test_statistics_and_finite_differences_ask_for_the_highest_precision():
    def no_products(params, x):
        return x[:, :3] * params[None], {"hidden": x * params[0]}

    objective = jt.Objective(jt.losses.cross_entropy()).add("dro", jt.penalties.group_dro(2))
    for name in ("coral", "mmd", "fishr"):
        objective = objective.add(name, getattr(jt.penalties, name)(2, "hidden"))
    trainer = jt.Trainer(
        jt.from_function(no_products, np.ones(3), features=True), objective, optax.sgd(1)
    )
    for rows in (6, 32):  # coral has one form for few rows, and one for many
        with s.traced_steps(
            trainer, s.classes(rows) | {"group": np.arange(rows) % 2}, rows
        ) as traced:
            text = traced.lower(lowering_platforms=("tpu",)).as_text()
        products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
        assert len(products) > 10
        assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)

    def rounding(w, x):
        """A wrong gradient, and operands that are rounded as a TPU's are by default."""
        w = 2 * w - jax.lax.stop_gradient(w)
        if jax.config.jax_default_matmul_precision != "highest":
            w = w + jax.lax.stop_gradient(w.astype(jnp.bfloat16).astype(w.dtype) - w)
        return x @ w

    wrong = s.classifier(jt.from_function(rounding, np.eye(4, 3) + 0.3))
    (finding,) = jt.check(wrong, DATA).findings
    gradient, differences = map(
        float, re.search(r"is (\S+), and they give (\S+)\. ", finding.message).groups()
    )
    assert gradient == pytest.approx(2 * differences, rel=0.01)


def test_an_optimizers_own_still_array_resumes_with_or_without_donation(tmp_path, request):
    def update(grads, first, params):
        return jax.tree.map(lambda g, a, b: 0.1 * (a - b) - 1e-3 * g, grads, first, params), first

    trainer = s.classifier(network(), optax.GradientTransformation(lambda params: params, update))
    s.fit(trainer, DATA, run_dir=tmp_path, epochs=1)
    expected = s.fit(trainer, DATA)
    request.getfixturevalue("donating")
    s.assert_close(s.fit(trainer, DATA, run_dir=tmp_path).state, expected.state)


def test_a_controller_starts_from_no_more_rows_than_memory_allows():
    model = jt.from_function(lambda w, x: x[..., None] * w[None, None], np.ones(50_000))
    objective = jt.Objective(jt.losses.cross_entropy())
    objective = objective.add("sd", jt.penalties.spectral_decoupling(), jt.mu.target(1.0))
    data = {"x": np.ones((2048, 512), np.float32), "y": np.zeros((2048, 512), np.int32)}
    init = functools.partial(jt.Trainer(model, objective, optax.sgd(1)).init, batch_size=4)
    needs = jax.jit(init).lower(s.KEY, data).compile().memory_analysis().temp_size_in_bytes
    logits_of_a_batch = 4 * 512 * 50_000 * 4
    assert logits_of_a_batch <= needs < 10 * logits_of_a_batch
