import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain as jt
from tests import support as s

DATA = s.classes(200)


def failing(at, gradient_only=False, **options):
    def term(ctx):
        bad = jnp.isin(ctx.step, jnp.array(at))
        return jnp.sqrt(0 * ctx.output.sum() + jnp.where(bad, 0 if gradient_only else -1, 1))

    trainer = s.classifier(s.noisy(), average=jt.averages.exponential(0.9), **options)
    return trainer.replace(objective=trainer.objective.add("root", term))


@pytest.mark.parametrize("part", ["value", "gradient"])
def test_the_error_names_the_step_and_the_term_and_keeps_the_last_good_state(part):
    trainer = failing([57], gradient_only=part == "gradient")
    with pytest.raises(
        jt.NonFiniteError, match=f"step 57, the {part} of the term 'root'"
    ) as caught:
        s.fit(trainer, DATA, batch_size=5)
    error = caught.value
    assert (error.step, error.term, error.result.history["epoch"]) == (57, "root", [1])
    s.assert_same(error.state, s.fit(trainer, DATA, batch_size=5, max_steps=57).state)


@pytest.mark.parametrize("launder", [optax.zero_nans(), optax.set_to_zero()])
def test_an_optimizer_cannot_hide_a_bad_gradient(launder):
    trainer = failing([57], gradient_only=True, optimizer=optax.chain(launder, optax.sgd(0.1)))
    with pytest.raises(jt.NonFiniteError, match="step 57, the gradient of the term 'root'"):
        s.fit(trainer, DATA, batch_size=5)


def test_a_skipped_step_leaves_parameters_moments_averages_and_statistics_untouched():
    trainer = failing([12], on_nonfinite="skip")
    before, after = (s.fit(trainer, DATA, batch_size=5, max_steps=n).state for n in (12, 13))
    s.assert_same(after, before.replace(step=13))
    history = s.fit(trainer, DATA, batch_size=5).history
    assert history["skipped"] == [1, 0]
    assert np.isfinite(history["train/loss"]).all()


def test_repeated_failures_stop_a_skipping_run():
    trainer = failing([3, 4, 38, 39, 40], on_nonfinite="skip", max_skips=3)
    with pytest.raises(jt.NonFiniteError, match=r"step 40.*3 non-finite steps in a row"):
        s.fit(trainer, DATA, batch_size=5)


def test_an_optimizer_that_overflows_on_the_last_step_is_caught():
    trainer = s.classifier(optimizer=optax.sgd(lambda step: jnp.where(step == 3, jnp.inf, 0.1)))
    with pytest.raises(jt.NonFiniteError, match="step 3, the optimizer") as caught:
        s.fit(trainer, DATA, batch_size=50, epochs=1)
    assert np.isfinite(caught.value.state.params["w"]).all()


@pytest.mark.parametrize(
    ("term", "part"),
    [
        (lambda ctx: jnp.log(ctx.batch["z"]) * ctx.output[:, 0], "value"),
        (lambda ctx: (ctx.output[:, 0] / ctx.batch["z"]).mean(), "value"),
        (lambda ctx: jnp.sqrt(ctx.batch["z"] * ctx.output[:, 0] ** 2), "gradient"),
    ],
)
def test_the_error_names_the_part_and_the_rows(term, part):
    """Batch statistics carry a bad gradient to every row's input, but only two are at fault."""
    data = s.classes(24) | {"z": np.ones(24)}
    bad = next(iter(jt.batches({"x": np.arange(24)}, 24 // 2, key=s.KEY)))["x"][[7, 2]]
    data["z"][bad] = 0
    objective = jt.Objective(jt.losses.cross_entropy()).add("odd", term)
    trainer = s.classifier(s.noisy()).replace(objective=objective)
    with pytest.raises(jt.NonFiniteError, match=f"the {part} of the term 'odd'") as caught:
        s.fit(trainer, data, batch_size=12)
    assert (caught.value.part, caught.value.rows) == (part, sorted(bad))
    assert f"at rows {min(bad)}, {max(bad)} of the training data" in str(caught.value)


def test_a_fault_in_the_parameters_blames_no_row():
    objective = s.regressor().objective.add("odd", lambda ctx: jnp.log(0 * ctx.params["b"][0]))
    with pytest.raises(jt.NonFiniteError, match="no single row causes that") as caught:
        s.fit(s.regressor().replace(objective=objective), s.amounts())
    assert caught.value.rows == []


def test_a_row_that_fails_inside_batch_statistics_is_found_even_without_weight():
    data = s.classes(24) | {"weight": np.arange(24) != 17}
    data["x"] = np.abs(data["x"]) * (np.arange(24) != 17)[:, None]
    trainer = s.classifier(s.noisy(), preprocess=lambda b: b | {"x": jnp.log(b["x"])})
    with pytest.raises(jt.NonFiniteError, match="at row 17 of the training data"):
        s.fit(trainer, data)
