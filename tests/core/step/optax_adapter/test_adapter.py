"""Any optax optimizer trains as in its documented loop, or is refused."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt
from tests import support as s


def test_clipping_takes_effect():
    trainer = s.regressor(optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(1.0)))
    params = s.fit(trainer, s.amounts(), epochs=1).state.params
    s.assert_close(optax.tree.norm(optax.tree.sub(params, trainer.model.params)), 0.01, rtol=1e-4)


def test_freezing_holds_against_weight_decay():
    frozen = optax.freeze({"w": True, "b": False})
    trainer = s.regressor(optax.chain(jt.optimizers.adam(0.1, weight_decay=0.1), frozen))
    params = s.fit(trainer, s.amounts(), batch_size=10).state.params
    s.assert_same(params["w"], trainer.model.params["w"])
    assert s.differ(params["b"], trainer.model.params["b"])


@pytest.mark.parametrize("accumulate", [1, 2])
def test_adam_then_lbfgs_reaches_the_ridge_solution(accumulate):
    data, trainer = s.amounts(), s.regressor(jt.optimizers.adam(0.01), accumulate=accumulate)
    trainer = trainer.replace(objective=trainer.objective.add("l2", jt.penalties.l2(), mu=0.1))
    state = s.fit(trainer, data).state
    params = s.fit(
        trainer.replace(optimizer=optax.lbfgs()), data, epochs=15, state=state
    ).state.params
    x = np.column_stack([data["x"], np.ones(50)])
    expected = np.linalg.solve(x.T @ x / 50 + 0.1 * np.eye(5), x.T @ data["y"] / 50)
    s.assert_close(np.append(params["w"], params["b"]), expected, atol=1e-3)


# One parameter that goes from 0 towards 10, under the loss (w - 10)^2 / 2.
TEN = {"x": np.zeros((2, 1), np.float32), "y": np.full(2, 10, np.float32)}
UPHILL = optax.chain(optax.contrib.normalize(), optax.sgd(0.5))


def towards_ten(optimizer, **options):
    model = jt.from_function(lambda p, x: p["w"] + x[:, 0], {"w": 0.0, "idle": 1.0})
    objective = jt.Objective(jt.losses.squared_error(), task_weight=0.5)
    return jt.Trainer(model, objective, optimizer, **options)


def free(b1=0.5):
    return optax.contrib.schedule_free_sgd(0.1, b1=b1)


def free_points(steps):
    """The evaluation points of the paper's three sequences."""
    x = z = 0.0
    for t in range(1, steps + 1):
        z -= 0.1 * ((x + z) / 2 - 10)
        x += (z - x) / t
        yield x


def stepped(trainer, steps, data=TEN, **changes):
    state, step = trainer.init(s.KEY, data).replace(**changes), jax.jit(trainer.train_step)
    for _ in range(steps):
        state = step(state, data)[0]
    return state


def weight_after(trainer, steps, **changes):
    return float(trainer.model_at(stepped(trainer, steps, **changes)).params["w"])


def test_a_schedule_free_run_validates_returns_and_loads_its_evaluation_point(tmp_path):
    trainer, points = towards_ten(optax.chain(optax.clip(99.0), free())), list(free_points(5))
    result = s.fit(trainer, TEN, valid=TEN, epochs=5, run_dir=tmp_path / "last")
    s.assert_close(result.history["valid/task"], [(x - 10) ** 2 for x in points])
    s.assert_close(result.model.params, {"idle": 1, "w": points[-1]})
    s.assert_same(jt.load(tmp_path / "last").params, result.model.params)
    s.assert_same(jt.load(tmp_path / "last", trainer.model).model.params, result.model.params)

    # The training point of epoch 2 is nearer to this target than that of epoch 3.
    near = TEN | {"y": np.full(2, points[2], np.float32)}
    options = {"stop": jt.EarlyStopping(patience=9), "run_dir": tmp_path / "best"}
    assert s.fit(trainer, TEN, valid=near, epochs=5, **options).best_epoch == 3
    s.assert_close(jt.load(tmp_path / "best").params["w"], points[2])

    again = s.fit(trainer, TEN, state=result.state, epochs=1)
    s.assert_close(again.model.params["w"], list(free_points(6))[-1])
    for other in optax.sgd(0.1), optax.chain(optax.clip(99.0), free(b1=0.9)):
        taken_on = s.fit(trainer.replace(optimizer=other), TEN, state=result.state, epochs=1)
        s.assert_close(taken_on.model.params["w"], 0.9 * points[-1] + 1)


@pytest.mark.parametrize(
    "wrap",
    [
        optax.flatten,
        functools.partial(optax.selective_transform, freeze_mask={"w": False, "idle": True}),
    ],
)
def test_the_evaluation_point_is_found_behind_a_wrapper(wrap):
    assert weight_after(towards_ten(wrap(free())), 5) == pytest.approx(list(free_points(5))[-1])


def test_a_schedule_free_parameter_that_is_frozen_or_scaled_does_not_drift():
    frozen = optax.chain(free(), optax.freeze({"w": True, "idle": False}))
    assert weight_after(towards_ten(frozen), 3) == 0
    assert weight_after(towards_ten(free()), 1, rate_scale=0.25) == pytest.approx(0.25)


def test_averages_and_batch_statistics_are_of_the_evaluation_point():
    def apply(params, state, x, key, train):
        return params["w"] + x[:, 0], {"seen": params["w"]} if train else state, {}

    trainer, points = towards_ten(free(), average=jt.averages.equal()), list(free_points(4))
    trainer = trainer.replace(model=jt.Model(apply, {"w": jnp.zeros(())}, {"seen": jnp.zeros(())}))
    state = stepped(trainer, 4)
    s.assert_close(state.model_state["seen"], points[2])
    s.assert_close(trainer.model_at(state).params["w"], np.mean(points))


def test_a_reset_starts_from_the_evaluation_point():
    trainer = towards_ten(free())
    resets = jt.Controller(
        init=lambda signals: (0.0, None),
        update=lambda mu, memory, signals: (mu + 1, None),
        resets_optimizer=lambda old, new: new == 3,
    )
    objective = trainer.objective.add("nothing", lambda ctx: 0 * ctx.params["w"], resets)
    found = weight_after(trainer.replace(objective=objective), 3)
    assert found == pytest.approx(list(free_points(3))[-1])


@pytest.mark.usefixtures("standard_dtypes")  # for transparent SAM
@pytest.mark.parametrize(("opaque", "steps"), [(True, 2), (False, 5)])
def test_sam_descends_by_the_gradient_half_a_unit_uphill(opaque, steps):
    sam = optax.contrib.sam(optax.sgd(0.2), UPHILL, opaque_mode=opaque)
    trainer = towards_ten(optax.chain(optax.zero_nans(), sam))
    # Two updates of w += 0.1 * (10 - (w - 0.5)). The fifth transparent step only goes uphill.
    assert weight_after(trainer, steps, rate_scale=0.5) == pytest.approx(1.05 + 0.945)


@pytest.mark.usefixtures("standard_dtypes")  # for sophia
def test_sophia_divides_by_the_curvature_of_the_parameters_that_it_has():
    options = {"b1": 0.0, "b2": 0.0, "gamma": 1.0, "weight_decay": 0.0, "clip_threshold": 20.0}
    sophia, mask = optax.contrib.sophia(0.1, **options), {"w": False, "idle": True}
    trainer = towards_ten(optax.selective_transform(sophia, freeze_mask=mask))
    assert weight_after(trainer, 2) == pytest.approx(2 + 0.8)  # clipped, then with a curvature of 1


def test_a_monitor_keeps_its_measurements():
    optimizer = optax.chain(optax.monitor({"norm": optax.tree.norm}), optax.sgd(0.1))
    assert optax.tree.get(stepped(towards_ten(optimizer), 2).opt_state, "norm") == pytest.approx(9)


def test_an_optimizer_gets_just_the_arguments_that_it_names():
    def update(grads, state, params, *, value, grad, value_fn):
        return jax.tree.map(lambda g: -g * value / value_fn(params), grad), state

    optimizer = optax.GradientTransformationExtraArgs(lambda params: (), update)
    assert weight_after(towards_ten(optimizer), 1) == pytest.approx(10)


@pytest.mark.usefixtures("standard_dtypes")
@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.lookahead(optax.sgd(0.1), 2, 0.5), r"Use jt\.optimizers\.lookahead"),
        (optax.contrib.dpsgd(0.1, 1.0, 1.0, 0), "one gradient for each row"),
        (optax.contrib.sam(optax.polyak_sgd(), UPHILL), "need just the gradient"),
        (optax.masked(optax.flatten(free()), {"w": True, "idle": False}), "put it inside"),
        (optax.masked(optax.lbfgs(), {"w": True, "idle": False}), r"chain\(optax\.freeze"),
    ],
)
def test_an_optimizer_that_cannot_work_is_refused_with_the_repair(optimizer, message):
    trainer = towards_ten(optimizer)

    def train():
        return trainer.model_at(trainer.train_step(trainer.init(s.KEY, TEN), TEN)[0])

    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(train)


def test_check_names_each_kind_of_loss_that_changes_under_lbfgs():
    def objections(trainer, data=TEN, **options):
        findings = jt.check(trainer, data, epochs=2, **options).findings
        return [each.message for each in findings if each.kind in ("changing_loss", "refused")]

    def with_term(term, **options):
        return plain.replace(objective=plain.objective.add("more", term, **{"mu": 1.0} | options))

    def output(ctx):
        return ctx.output

    plain = towards_ten(optax.lbfgs(1.0, memory_size=1, linesearch=None))
    sourced = with_term(output, on="edge")
    assert not objections(plain)
    assert not objections(plain, [TEN])
    assert not objections(sourced, sources={"edge": lambda key: TEN})
    drawn = {"edge": lambda key: {"x": jax.random.normal(key, (2, 1))}}
    for cause, found in [
        ("without batch_size", objections(plain, batch_size=1)),
        ("augment=", objections(plain.replace(augment=lambda key, batch: batch))),
        ("source 'edge'", objections(sourced, sources=drawn)),
        ("source 'edge'", objections(sourced, sources={"edge": jt.Source(TEN, 1)})),
        ("mu of 'more'", objections(with_term(output, mu=lambda step: jnp.float32(step)))),
        ("dropout", objections(with_term(lambda ctx: s.dropped(ctx.key, ctx.output, 0.5)))),
    ]:
        assert len(found) == 1
        assert cause in found[0]
