import numpy as np
import optax
import pytest

import jaxtrain as jt
from tests import support as s


@pytest.mark.parametrize(("seed", "reduction"), [(0, "mean"), (1, "sum"), (2, "mean"), (3, "sum")])
def test_parts_add_up_to_the_whole_batch(seed, reduction):
    rng = np.random.default_rng(seed)
    rows, parts = [(23, 4), (17, 5), (3, 8), (20, 2)][seed]
    data = s.classes(rows, seed) | {"weight": rng.uniform(size=rows) * (np.arange(rows) > 1)}
    data["edge"] = {"x": rng.normal(size=(7, 4))}
    objective = (
        jt.Objective(jt.losses.cross_entropy(), reduction=reduction)
        .add("l2", jt.penalties.l2(), mu=0.3)
        .add("calm", jt.penalties.spectral_decoupling(), mu=0.2)
        .add("far", jt.penalties.spectral_decoupling(), mu=0.1, on="edge")
    )
    whole = s.classifier(optimizer=optax.sgd(0.1)).replace(objective=objective)
    state, info = s.step_once(whole.replace(accumulate=parts), data)
    expected_state, expected_info = s.step_once(whole, data)
    s.assert_close((state.params, info), (expected_state.params, expected_info), atol=1e-5)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_term_that_reduces_its_own_rows_adds_up_too(reduction):
    data = s.amounts(23) | {"weight": s.weights(23)}
    by_row = s.regressor().replace(objective=jt.Objective(jt.losses.huber(), reduction=reduction))
    reduced = jt.Objective(
        lambda ctx: ctx.reduce(jt.losses.huber().value(ctx)), reduction=reduction
    )
    state, info = s.step_once(by_row.replace(objective=reduced, accumulate=3), data)
    expected_state, expected_info = s.step_once(by_row, data)
    s.assert_close((state.params, info.loss), (expected_state.params, expected_info.loss))


def test_batch_statistics_see_each_part_in_turn():
    data, trainer = s.classes(9), s.classifier(s.noisy(), accumulate=2)
    hidden = np.tanh(data["x"] @ trainer.model.params["in"])
    state, _ = s.step_once(trainer, data)
    s.assert_close(state.model_state["mean"], 0.09 * hidden[:5].mean(0) + 0.1 * hidden[5:].mean(0))


def test_a_term_that_couples_rows_is_refused_by_name():
    objective = s.classifier().objective.add("invariance", jt.penalties.irm(2))
    with pytest.raises(ValueError, match="'invariance' needs the whole batch"):
        s.classifier().replace(objective=objective, accumulate=2)
