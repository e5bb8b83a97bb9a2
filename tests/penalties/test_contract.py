"""What every built-in term promises."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt
from jaxtrain import penalties
from tests import support as s

# Each takes a number, which may be traced.
TERMS = {
    "l1": lambda n: penalties.l1(),
    "l2": lambda n: penalties.l2(),
    "spectral_decoupling": lambda n: penalties.spectral_decoupling(),
    "activation": lambda n: penalties.activation("hidden"),
    "input_gradient": lambda n: penalties.input_gradient(),
    "adversarial": lambda n: penalties.adversarial(n, steps=1, kl=True),
    "distillation": lambda n: penalties.distillation(s.linear(), temperature=n),
    "irm": lambda n: penalties.irm(3),
    "irm split": lambda n: penalties.irm(3, split=True),
    "vrex": lambda n: penalties.vrex(3),
    "group_dro": lambda n: penalties.group_dro(3, eta=n),
    "coral": lambda n: penalties.coral(3, "hidden"),
    "mmd": lambda n: penalties.mmd(3, "hidden", gammas=[n]),
    "fishr": lambda n: penalties.fishr(3, "hidden", ema=n),
    "dann": lambda n: penalties.dann(3, "hidden", hidden=[4], optimizer=jt.optimizers.adam(n)),
    "mldg": lambda n: penalties.mldg(3, inner_lr=n),
    "group_mixup": lambda n: penalties.group_mixup(3, alpha=n),
}
GROUPED = {
    "irm",
    "irm split",
    "vrex",
    "group_dro",
    "coral",
    "mmd",
    "fishr",
    "dann",
    "mldg",
    "group_mixup",
}
NUMBERED = {
    "adversarial",
    "distillation",
    "group_dro",
    "mmd",
    "fishr",
    "dann",
    "mldg",
    "group_mixup",
}
DATA = s.classes(24) | {"group": np.arange(24) % 3, "weight": s.weights(24)}
EVERY_TERM = pytest.mark.parametrize("name", TERMS)


def trainer_of(names, number=0.5, **options):
    objective = jt.Objective(jt.losses.cross_entropy())
    for name in names:
        objective = objective.add(name, TERMS[name](number))
    return jt.Trainer(s.noisy(), objective, optax.sgd(0.125), **options)


@functools.cache
def together():
    trainer = trainer_of(TERMS)
    return trainer, trainer.init(s.KEY, DATA), jax.jit(trainer.train_step)


def step_with(names, data=DATA):
    """One step of the objective that holds all terms, with the others at mu = 0."""
    _, state, step = together()
    return step(state.replace(mu={name: float(name in names) for name in TERMS}), data)


def gradient_with(names):
    moved = optax.tree.sub(together()[1].params, step_with(names)[0].params)
    return np.concatenate([8 * a.ravel() for a in s.plain(moved)])


def test_the_suite_covers_every_term():
    assert {name.split()[0] for name in TERMS} == set(penalties.__all__) - {"membership"}


@EVERY_TERM
def test_alone_under_jit_scan_and_vmap_it_does_what_it_does_among_the_others(name):
    def first_step(number):
        trainer = trainer_of([name], number)

        def step(state, _):  # scan refuses a state whose shapes or types change
            state, info = trainer.train_step(state, DATA)
            return state, (state.params, info.terms[name])

        steps = jax.lax.scan(step, trainer.init(s.KEY, DATA), length=2)[1]
        return jax.tree.map(lambda a: a[0], steps), steps[1][1]

    found, later = jax.jit(jax.vmap(first_step))(jnp.array([0.5, 0.25]))
    state, info = step_with([name])
    s.assert_close(jax.tree.map(lambda a: a[0], found), (state.params, info.terms[name]), rtol=1e-4)
    assert (float(later[0]) != pytest.approx(float(later[1]), rel=1e-5)) == (name in NUMBERED)


def test_a_step_follows_each_terms_mu():
    _, state, step = together()
    none = state.replace(mu=dict.fromkeys(TERMS, 0.0))
    plain, _ = step(none, DATA)
    moved, info = step(none.replace(mu=none.mu | {"l1": 0.5, "l2": -2.0}), DATA)
    for name, start in jax.device_get(state.params).items():
        pull = 0.5 * np.sign(start) - 2 * 2 * start
        s.assert_close(moved.params[name], np.asarray(plain.params[name]) - pull / 8)
    flat = np.concatenate([a.ravel() for a in s.plain(state.params)])
    s.assert_close(
        info.loss, float(info.terms["task"]) + 0.5 * np.abs(flat).sum() - 2 * flat @ flat
    )


def test_any_two_give_the_sum_of_their_gradients():
    task = gradient_with([])
    own = {name: gradient_with([name]) - task for name in TERMS}
    assert min(np.abs(gradient).max() for gradient in own.values()) > 1e-4
    for pair in itertools.combinations(TERMS, 2):
        s.assert_close(gradient_with(pair), task + own[pair[0]] + own[pair[1]], atol=1e-5)


@pytest.mark.parametrize(
    "change",
    [
        {"group": np.arange(24) % 2},
        {"group": np.minimum(np.arange(24), 2)},
        {"group": np.full(24, 2)},
        {"weight": DATA["weight"] * (DATA["group"] > 0)},
        {"weight": DATA["weight"] * (np.arange(24) == 0)},
        {"weight": 0 * DATA["weight"]},
        {"x": 0 * DATA["x"]},
    ],
)
def test_all_stay_finite_with_a_group_absent_or_of_one_row(change):
    state, info = step_with(TERMS, DATA | change)
    assert {name: bool(np.isfinite(v)) for name, v in info.terms.items()} == dict.fromkeys(
        info.terms, True
    )
    assert info.finite
    assert all(np.isfinite(a).all() for a in s.plain(state))


def test_too_many_groups_in_your_own_loop_is_never_a_number():
    info = step_with(TERMS, DATA | {"group": np.arange(24) % 4})[1]
    assert {name for name, value in info.terms.items() if np.isnan(value)} == GROUPED


def test_all_resume_exactly_and_validate_on_a_new_group(tmp_path):
    trainer = together()[0]
    valid = s.classes(12, seed=1) | {"group": ["elsewhere"] * 12}
    options = {"batch_size": 12, "epochs": 3, "valid": valid}
    whole = s.fit(trainer, DATA, **options)
    s.fit(trainer, DATA, max_steps=3, run_dir=tmp_path, **options)
    s.assert_same_run(s.fit(trainer, DATA, run_dir=tmp_path, **options), whole)
    assert np.isfinite(list(whole.history.values())).all()


@EVERY_TERM
def test_accumulation_is_refused_just_for_terms_that_compare_groups(name):
    if name in GROUPED:
        with pytest.raises(ValueError, match=f"{name!r} needs the whole batch"):
            trainer_of([name], accumulate=2)
    else:
        assert trainer_of([name], accumulate=2).accumulate == 2


def wrapped(wrap, names, objective, model):
    for name in names:
        objective = objective.add(name, wrap(TERMS[name](0.5)))
    return jt.Trainer(model, objective, optax.sgd(0.125))


def assert_same_step(found, expected, names):
    s.assert_close(
        (found[0].params, {name: found[1].terms[name] for name in names}),
        (expected[0].params, {name: expected[1].terms[name] for name in names}),
        rtol=1e-4,
        atol=1e-5,
    )


def test_every_term_on_a_head_does_what_it_does_on_the_whole_output():
    model = s.noisy()

    def apply(*arguments):
        output, state, features = model.apply(*arguments)
        return {"other": -output, "main": output}, state, features

    def main(term):
        return jt.head(term, "main")

    trainer = wrapped(
        main, TERMS, jt.Objective(main(jt.losses.cross_entropy())), model.replace(apply=apply)
    )
    found = s.step_once(trainer, DATA | {"y": {"main": DATA["y"], "other": 2 - DATA["y"]}})
    assert_same_step(found, step_with(TERMS), TERMS)


OF_THE_TASK = {"input_gradient", "adversarial", *GROUPED} - {"coral", "mmd", "dann"}


def test_every_term_under_a_mask_does_what_it_does_with_those_rows_at_weight_zero():
    """Those that are built on the task follow its mask unasked. `l1` and `l2` refuse a mask."""
    kept, names = np.arange(24) % 4 > 0, TERMS.keys() - {"l1", "l2"}
    objective = jt.Objective(jt.masked(jt.losses.cross_entropy(), ignore=-1))
    for name in sorted(names):
        term = TERMS[name](0.5)
        objective = objective.add(name, term if name in OF_THE_TASK else jt.masked(term, ignore=-1))
    trainer, state, step = together()
    found = s.step_once(
        trainer.replace(objective=objective), DATA | {"y": np.where(kept, DATA["y"], -1)}
    )
    mus = {name: float(name in names) for name in TERMS}
    state = state.replace(mu=mus, mean_weight=(DATA["weight"] * kept).mean())
    assert_same_step(found, step(state, DATA | {"weight": DATA["weight"] * kept}), names)


def test_every_group_term_across_a_source_does_what_it_does_on_two_groups():
    def apply(params, x):
        hidden = jnp.tanh(x @ params["in"])
        return hidden @ params["out"], {"hidden": hidden}

    def step(wrap, rows):
        model = jt.from_function(apply, s.noisy().params, features=True)
        quiet = jt.Objective(jt.losses.cross_entropy(), task_weight=0.0)
        return s.step_once(wrapped(wrap, sorted(GROUPED), quiet, model), rows)

    data, own = s.classes(24), np.arange(24) < 10
    apart = {k: v[own] for k, v in data.items()} | {"other": {k: v[~own] for k, v in data.items()}}
    found = step(lambda term: jt.across(term, "other"), apart)
    assert_same_step(found, step(lambda term: term, data | {"group": 1 * ~own}), GROUPED)
