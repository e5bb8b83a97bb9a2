import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt
from tests import support as s


@pytest.mark.parametrize("name", ["sum", "sum_ratio", "mean", "mean_ratio", "sum_zero_ratio"])
def test_composite_loss_matches_the_reference(name, x64):
    params, inputs, expected = s.penalty_case(f"composite_{name}")
    terms = [
        jt.penalties.spectral_decoupling(),
        lambda ctx: (jax.nn.softmax(ctx.output) ** 2).sum(-1),
        lambda ctx: jnp.zeros(len(ctx.output)),
    ]
    objective = jt.Objective(jt.losses.cross_entropy(), params["task_mult"], params["agg"])
    for number, mu in enumerate(params["mu"]):
        mu = jt.mu.relative(mu) if params["normalize"] else mu
        objective = objective.add(f"term{number}", terms[number], mu)
    model = jt.from_function(s.affine, {"w": np.array(inputs["W"]), "b": np.array(inputs["b"])})
    trainer = jt.Trainer(model, objective, optax.sgd(1.0))
    probes = inputs.get("probe_batches", [inputs])
    probe = tuple(np.concatenate([batch[key] for batch in probes]) for key in ("x", "labels"))
    data = np.array(inputs["x"]), np.array(inputs["labels"])

    state = trainer.init(s.KEY, probe)
    new, info = s.step_once(trainer, data, state)

    s.assert_matches_reference(info.loss, expected["loss"])
    s.assert_matches_reference(state.params["w"] - new.params["w"], expected["d_loss_d_W"])
    s.assert_matches_reference(state.params["b"] - new.params["b"], expected["d_loss_d_b"])


def test_adding_leaves_the_first_objective_alone():
    first = jt.Objective(jt.losses.squared_error())
    second = first.add("l2", jt.penalties.l2())
    assert (list(first.terms), list(second.terms)) == (["task"], ["task", "l2"])


@pytest.mark.parametrize("name", ["task", "loss", "l2"])
def test_names_are_unique(name):
    trainer = s.classifier()
    with pytest.raises(ValueError, match="reserved or already used"):
        trainer.objective.add(name, jt.penalties.l1())
    with pytest.raises(ValueError, match="reserved or already used"):
        trainer.replace(metrics={name: jt.metrics.accuracy()})


@pytest.mark.parametrize(
    ("term", "message"),
    [
        (lambda ctx: ctx.output, r"'odd' returned shape \(50, 1\)"),
        (lambda ctx: ctx.output[:3, 0], r"'odd' returned shape \(3,\)"),
        (lambda ctx: None, "'odd' returned NoneType"),
        (lambda ctx: ((ctx.output - ctx.batch["y"]) ** 2).mean(), "'odd' combines shapes"),
        (lambda ctx: (ctx.apply(ctx.batch["x"]) - ctx.batch["y"]).mean(), "'odd' combines"),
        (lambda ctx: (ctx.output * jnp.ones(1) - ctx.batch["y"]).mean(), "'odd' combines"),
        (lambda ctx: ctx.batch["age"], "'odd' needs the key 'age'"),
    ],
)
@pytest.mark.usefixtures("standard_ranks")  # where JAX itself would let these through
def test_a_bad_term_is_named_before_training(term, message):
    trainer = s.regressor()
    trainer = trainer.replace(objective=trainer.objective.add("odd", term))
    for _ in range(2):  # as in a notebook, where JAX's caches are warm the second time
        with pytest.raises((ValueError, TypeError), match=message):
            trainer.init(s.KEY, s.amounts())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jt.Objective(optax.losses.softmax_cross_entropy), "one argument, ctx"),
        (lambda: jt.Objective(jt.losses.huber(), reduction="avg"), "mean.*sum"),
        (lambda: s.classifier(mu=float("nan")), "mu of 'l2' must be finite"),
        (lambda: s.classifier(model=s.affine), "jt.from_function"),
        (lambda: s.classifier(optimizer=optax.adam), r"optax.adam\(1e-3\)"),
        (lambda: s.classifier(precision="float16"), "bfloat16"),
        (lambda: s.classifier().init(3, s.classes()), r"jax.random.key\(3\)"),
        (lambda: jt.penalties.l2(1e-4), "mu="),
    ],
)
def test_a_bad_piece_is_refused_with_its_repair(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@pytest.mark.parametrize("factory", [jt.losses.cross_entropy, jt.losses.huber, jt.penalties.l2])
def test_a_factory_that_was_not_called_is_explained(factory):
    with pytest.raises(TypeError, match=rf"{factory.__name__}\(\)"):
        jt.Objective(factory)
