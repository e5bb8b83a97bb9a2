import numpy as np
import optax
import pytest

import jaxtrain as jt
from tests import support as s


def penalty(term, logits, task=None, **batch):
    """The term's value at these logits, and its gradient by them."""
    model = jt.from_function(lambda params, x: params[x], np.asarray(logits, float))
    objective = jt.Objective(task or jt.losses.cross_entropy(), 0.0).add("penalty", term)
    trainer = jt.Trainer(model, objective, optax.sgd(1.0))
    (loss, _), gradient = s.loss_and_gradient(trainer, {"x": np.arange(len(logits)), **batch})
    return loss, gradient


@pytest.mark.parametrize(
    ("name", "term", "task"),
    [
        ("irm_full_binary", jt.penalties.irm(3), jt.losses.binary_cross_entropy()),
        ("irm_full_multiclass", jt.penalties.irm(3), None),
        ("irm_full_multiclass", jt.penalties.irm(5), None),  # two groups are absent
        ("irm_split_half", jt.penalties.irm(3, split=True), None),
        ("spectral_decoupling", jt.penalties.spectral_decoupling(), None),
    ],
)
def test_values_and_gradients_match_the_reference(name, term, task, x64):
    _, inputs, expected = s.penalty_case(name)
    order = np.arange(18).reshape(3, 6).T.ravel()  # groups interleaved, as shuffling leaves them
    logits, y, group = (np.array(inputs[key])[order] for key in ("logits", "labels", "group"))
    value, gradient = penalty(term, logits, task, y=y, group=group)
    s.assert_matches_reference(value, expected["penalty"])
    s.assert_matches_reference(gradient, np.array(expected["d_penalty_d_logits"])[order])


def test_training_as_in_the_irm_paper_matches_the_reference(x64):
    params, inputs, expected = s.penalty_case("irm_paper_training")

    def divided(mu):
        return jt.mu.anneal(mu / params["weight"], params["anneal_steps"], before=mu)

    objective = (
        jt.Objective(jt.losses.binary_cross_entropy(), task_weight=divided(1.0))
        .add("l2", jt.penalties.l2(), mu=divided(params["l2"]))
        .add("irm", jt.penalties.irm(2))
    )
    model = jt.from_function(s.affine, {"w": np.array(inputs["W"]), "b": np.array(inputs["b"])})
    data = {"x": inputs["x"], "y": inputs["labels"], "group": inputs["group"]}
    result = s.fit(jt.Trainer(model, objective, optax.adam(params["lr"])), data, epochs=5)
    steps = expected["steps"]
    s.assert_matches_reference(result.history["train/loss"], [step["loss"] for step in steps])
    s.assert_matches_reference(result.history["train/irm"], [step["penalty"] for step in steps])
    s.assert_matches_reference(result.model.params["w"], steps[-1]["W"])


def test_split_irm_leaves_out_a_group_of_one_row():
    z, y = np.array([1.0, 2, 3, 4]), np.array([0.0, 1, 1, 0])
    slope = 2 * (z - y) * z
    term, task = jt.penalties.irm(3, split=True), jt.losses.squared_error()
    value, gradient = penalty(term, z, task, y=y, group=[0, 1, 0, 0])
    s.assert_close(value, (slope[0] + slope[3]) / 2 * slope[2])
    assert gradient[1] == 0


def test_irm_weighs_rows():
    z, y, weight = np.array([1.0, 2, 3, 4]), np.array([0.0, 1, 1, 0]), np.array([1, 3, 2, 0])
    slope = 2 * (z - y) * z
    batch = {"y": y, "group": [0, 0, 1, 1], "weight": weight}
    value, _ = penalty(jt.penalties.irm(2), z, jt.losses.squared_error(), **batch)
    s.assert_close(value, (((slope[0] + 3 * slope[1]) / 4) ** 2 + slope[2] ** 2) / 2)


def test_a_group_out_of_range_is_refused():
    with pytest.raises(jt.DataError, match=r"'group' at row 1 holds 2.*groups 0 to 1"):
        penalty(jt.penalties.irm(2), np.eye(2), y=[0, 1], group=[1, 2])


def test_norms_and_selectors():
    params = {"w": np.array([[3.0], [-4], [0], [0]]), "b": np.array([2.0])}

    def measured(term):
        trainer = jt.Trainer(jt.from_function(s.affine, params), jt.Objective(term), optax.sgd(1))
        (loss, _), gradient = s.loss_and_gradient(trainer, s.amounts())
        return float(loss), gradient["w"][:, 0].tolist(), float(gradient["b"][0])

    assert measured(jt.penalties.l2()) == (29, [6, -8, 0, 0], 4)
    assert measured(jt.penalties.l1()) == (9, [1, -1, 0, 0], 1)
    assert measured(jt.penalties.l2(lambda path, array: array.ndim == 2)) == (25, [6, -8, 0, 0], 0)
    assert measured(jt.penalties.l1(lambda path, array: path == "b")) == (2, [0, 0, 0, 0], 1)
    with pytest.raises(ValueError, match=r"chose no parameter.*\['b', 'w'\]"):
        measured(jt.penalties.l2(lambda path, array: path == "kernel"))
