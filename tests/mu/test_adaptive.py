"""uncertainty and after_plateau."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt
from tests import support as s

RNG = np.random.default_rng(0)
X = RNG.normal(size=(48, 3)).astype(np.float32)
A, B = (np.float32(X @ [1, -2, 0.5] + noise * RNG.normal(size=48)) for noise in (0.5, 3))
# The second batch of 12 has no label for the term, and the third has none for the task.
DATA = {
    "x": X,
    "a": A,
    "b": B,
    "has_a": np.arange(48) // 12 != 2,
    "has_b": (np.arange(48) // 12 != 1) & (np.arange(48) % 4 > 0),
}
OPTIONS = {"batch_size": 12, "shuffle": False, "epochs": 6}


def two_labels(mu, scale=1.0, **options):
    def error(name, scale):
        return jt.masked(lambda ctx: scale * (ctx.output - ctx.batch[name]) ** 2, f"has_{name}")

    objective = jt.Objective(error("a", 1.0)).add("b", error("b", scale), mu)
    model = jt.from_function(lambda w, x: x @ w, np.zeros(3))
    return jt.Trainer(model, objective, optax.sgd(0.05), **options)


def loss_and_gradient(w, name, rows=slice(None)):
    kept = DATA[f"has_{name}"][rows]
    x, y, count = X[rows][kept], DATA[name][rows][kept], max(kept.sum(), 1)
    return ((x @ w - y) ** 2).sum() / count, 2 * x.T @ (x @ w - y) / count


def uncertainty_by_numpy(smoothing):
    w = np.zeros(3)
    va, vb = (loss_and_gradient(w, name)[0] for name in "ab")
    for step in range(24):
        rows = slice(step % 4 * 12, step % 4 * 12 + 12)
        (a, by_a), (b, by_b) = (loss_and_gradient(w, name, rows) for name in "ab")
        w = w - 0.05 * (by_a + va / vb * by_b)
        if step % 4 != 1:
            vb += (1 - smoothing) * (b - vb)
            va += (1 - smoothing) * (a - va) * (step % 4 != 2)
    return w, va / vb


def scripted(rules, task, term):
    """Each rule's mu in each step, when the task and its term take these values in turn."""
    objective = jt.Objective(lambda ctx: jnp.asarray(task)[ctx.step] + 0 * ctx.params)
    for name, rule in rules.items():
        values = jnp.asarray(term[name] if isinstance(term, dict) else term)
        objective = objective.add(name, lambda ctx, v=values: v[ctx.step] + 0 * ctx.params, rule)
    trainer = jt.Trainer(jt.from_function(lambda p, x: x, 0.0), objective, optax.sgd(0.1))
    row = {"x": np.zeros(1)}

    def step(state, _):
        state, info = trainer.train_step(state, row)
        return state, info.mu

    return jax.lax.scan(step, trainer.init(s.KEY, row), length=len(task))[1]


def test_uncertainty_follows_a_numpy_loop_under_masks_accumulation_and_resuming(tmp_path):
    rule = pickle.loads(pickle.dumps(jt.mu.uncertainty(smoothing=0.7)))
    trainer = two_labels(rule, accumulate=3)
    whole = s.fit(trainer, DATA, **OPTIONS)
    s.assert_close((whole.model.params, whole.state.mu["b"]), uncertainty_by_numpy(0.7), rtol=1e-4)
    s.fit(trainer, DATA, max_steps=10, run_dir=tmp_path, **OPTIONS)
    s.assert_same_run(s.fit(trainer, DATA, run_dir=tmp_path, **OPTIONS), whole)


def test_uncertainty_ends_at_a_minimum_of_kendalls_loss_and_reports_plain_terms():
    result = s.fit(two_labels(jt.mu.uncertainty(smoothing=0.8)), DATA, epochs=200)
    # At the minimum, the variances are the losses and w solves a weighted least-squares problem.
    w = np.zeros(3)
    for _ in range(50):
        a, b = (loss_and_gradient(w, name)[0] for name in "ab")
        has_a, has_b = DATA["has_a"], DATA["has_b"]
        on_a, on_b = has_a / has_a.sum() / a, has_b / has_b.sum() / b
        w = np.linalg.solve(X.T * (on_a + on_b) @ X, X.T @ (on_a * A + on_b * B))
    last = [result.history[column][-1] for column in ("train/task", "train/b", "mu/b")]
    s.assert_close([result.model.params, *last], [w, a, b, a / b], rtol=1e-4)


@pytest.mark.parametrize("mode", ["threads", "vmap"])
def test_uncertainty_ignores_the_unit_of_a_term_in_a_sweep(mode):
    def build(key, scale, smoothing):
        return two_labels(jt.mu.uncertainty(smoothing=smoothing), scale)

    over = {"scale": [1e-6, 1e6], "smoothing": [0.5, 0.9]}
    study = jt.sweep(build, DATA, over=over, mode=mode, key=s.KEY, progress=False, **OPTIONS)
    assert len(study.members) == 4
    for member in study.members:
        state, point = member.result.state, member.point
        found = state.params, state.mu["b"] * point["scale"]
        s.assert_close(found, uncertainty_by_numpy(point["smoothing"]), rtol=1e-4)


def test_uncertainty_with_terms_that_are_zero_negative_or_tiny():
    terms = {
        "zero": [0.0, 0, 0, 0, 0],
        "late": [0.0, 0, 8, 0, 0],
        "vanishing": [1.0, 0, 0, 0, 0],
        "negative": [-4.0, -4, 4, -12, 0],
        "tiny": [1e-30] * 5,
    }
    found = scripted(
        dict.fromkeys(terms, jt.mu.uncertainty(smoothing=0.5, floor=0.2)), [2.0] * 5, terms
    )
    wanted = {
        "zero": [1, 1, 1, 1, 1],
        "late": [1, 1, 1, 2 / 8, 2 / 4],
        "vanishing": [2, 2, 4, 8, 10],
        "negative": [0.5, 0.5, 0.5, 0.5, 0.25],
        "tiny": [1e15] * 5,
    }
    s.assert_close(found, {name: np.array(mus) for name, mus in wanted.items()})


def test_after_plateau_starts_each_kind_of_rule_when_the_task_levels_off():
    # Means of two steps: 9, 5 (a 0 is no label), 4, 3.8. Only 0.2 is within 5% of the whole fall.
    task = [10.0, 8, 5, 0, 4.5, 3.5, 3.9, 3.7, 2, 1, 0.5, 0.2, 0.1]
    term = [1.0, np.nan, 1, 1, 1, 1, 1, 3, 4, 4, 4, 4, 4]
    halving = jt.Controller(
        lambda signals: (8.0, 0),
        lambda mu, count, signals: (mu + count.astype(mu.dtype), count),
        periodic=lambda mu, count, signals: (mu / 2, count + 1),
        every=1,
    )
    inner = {
        "number": 3,
        "schedule": jt.mu.warmup(4.0, steps=4),
        "relative": jt.mu.relative(10.0),
        "uncertainty": jt.mu.uncertainty(smoothing=0.0),
        "own": halving,
    }
    rules = {name: jt.mu.after_plateau(mu, every=2, tolerance=0.05) for name, mu in inner.items()}
    rules["strict"] = jt.mu.after_plateau(3, every=2, tolerance=0.03)
    wanted = {
        "number": [3] * 5,
        "schedule": [1, 2, 3, 4, 4],
        "relative": [10 * 3.8 / 2] * 5,
        "uncertainty": [3.8 / 2, 2 / 4, 1 / 4, 0.5 / 4, 0.2 / 4],
        "own": [8, 5, 4.5, 5.25, 6.625],
        "strict": [0] * 5,
    }
    wanted = {name: np.array([0] * 8 + mus) for name, mus in wanted.items()}
    s.assert_close(scripted(rules, task, term), wanted)


def test_after_plateau_resets_the_optimizer_once_resumes_and_sweeps(tmp_path):
    def build(key, tolerance):
        rule = jt.mu.resetting(jt.mu.after_plateau(0.5, every=4, tolerance=tolerance))
        objective = jt.Objective(lambda ctx: (ctx.params - 1) ** 2 + 1)
        objective = objective.add("size", lambda ctx: ctx.params**2, rule)
        model = jt.from_function(lambda p, x: x, 0.0)
        return jt.Trainer(model, objective, optax.sgd(0.02, momentum=0.5))

    def by_numpy(tolerance):
        p, speed, mus, tasks = 0.0, 0.0, [0.0], []
        for step in range(1, 41):
            tasks.append((p - 1) ** 2 + 1)
            speed = 0.5 * speed + 2 * (p - 1) + 2 * mus[-1] * p
            p -= 0.02 * speed
            mus.append(mus[-1])
            if step % 4 == 0 and step > 4 and not mus[-1]:
                before, now = np.reshape(tasks[-8:], (2, 4)).mean(1)
                if before - now <= tolerance * (2 - now):
                    mus[-1], speed = 0.5, 0.0
        return p, np.array(mus[:-1])

    data, options = {"x": np.zeros(1)}, {"epochs": 40, "key": s.KEY, "progress": False}
    study = jt.sweep(build, data, over={"tolerance": [0.02, 0.2]}, mode="vmap", **options)
    found = [(m.result.state.params, np.array(m.result.history["mu/size"])) for m in study.members]
    s.assert_close(found, [by_numpy(0.02), by_numpy(0.2)])
    assert 0 < found[0][1].sum() < found[1][1].sum()

    trainer = build(s.KEY, 0.2)
    with pytest.warns(jt.TrainingWarning, match="still waiting"):
        jt.fit(trainer, data, max_steps=6, run_dir=tmp_path, **options)
    resumed = jt.fit(trainer, data, run_dir=tmp_path, **options)
    s.assert_close((resumed.state.params, np.array(resumed.history["mu/size"])), by_numpy(0.2))


def test_uncertainty_refuses_a_term_that_is_negative_over_an_epoch():
    objective = jt.Objective(jt.losses.cross_entropy())
    objective = objective.add("below", lambda ctx: -1.0, jt.mu.uncertainty())
    with pytest.raises(ValueError, match=r"'below' was negative in epoch 1.*jt.mu.balance"):
        s.fit(jt.Trainer(s.linear(), objective, optax.sgd(0.1)), s.classes())


def test_after_plateau_hands_over_to_target_with_its_limit():
    objective = jt.Objective(lambda ctx: ((ctx.params - np.array([3.0, 4.0])) ** 2).sum())
    rule = pickle.loads(pickle.dumps(jt.mu.after_plateau(jt.mu.target(1.0), every=70)))
    objective = objective.add("size", lambda ctx: (ctx.params**2).sum(), rule)
    model = jt.from_function(lambda p, x: x, np.zeros(2))
    trainer = jt.Trainer(model, objective, optax.sgd(0.05))
    result = s.fit(trainer, {"x": np.zeros(100)}, batch_size=1, epochs=20)
    assert result.history["mu/size"][:3] == [0, 0, 0]  # the windows are rounded up to 100 steps
    assert result.history["mu/size"][3] > 0
    assert result.state.mu["size"] == pytest.approx(4, rel=0.02)  # |(3, 4)| - 1
    assert result.targets["size"].met


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jt.mu.uncertainty(smoothing=1.5), "smoothing"),
        (lambda: jt.mu.uncertainty(floor=0), "floor"),
        (lambda: jt.mu.after_plateau(1.0, every=0), "every"),
        (lambda: jt.mu.after_plateau(1.0, tolerance=-1), "tolerance"),
        (lambda: jt.mu.after_plateau(jt.mu.after_plateau(1.0)), "only once"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        make()
