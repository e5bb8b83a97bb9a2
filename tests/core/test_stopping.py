import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtrain as jt
from tests import support as s


def follow(stop, values):
    def update(state, value):
        state = stop.update(state, value)
        return state, state.smoothed

    return jax.lax.scan(update, stop.init(), jnp.array([float(value) for value in values]))


def test_every_keras_case():
    cases = [c for c in s.reference("stopping")["rules"]["keras"]["cases"] if not c["quirk"]]
    assert len(cases) > 15
    for case in cases:
        state, _ = follow(jt.EarlyStopping("value", **case["settings"]), case["values"])
        found = int(state.epoch) if state.stopped else None, int(state.best_epoch)
        assert found == (case["stop_epoch"], case["best_epoch"]), case["name"]


def test_smoothing_matches_deepthought2():
    cases = [c for c in s.reference("stopping")["rules"]["deepthought2"]["cases"] if not c["quirk"]]
    assert cases
    for case in cases:
        stop = jt.EarlyStopping(patience=None, smoothing=case["settings"]["valid_ema"])
        state, smoothed = follow(stop, case["values"][: case["stop_epoch"]])
        np.testing.assert_allclose(smoothed, case["smoothed"], rtol=1e-5, err_msg=case["name"])
        assert state.best_epoch == case["best_epoch"]


@pytest.mark.parametrize(
    ("settings", "values", "last", "best"),
    [
        ({"patience": 2}, ["nan", 3, 2, "nan", 2, 1], 5, 3),
        ({"patience": 2}, ["nan", "nan", 1], 2, 0),
        ({"patience": 2}, [1, 2, 3, 4], 3, 1),
        ({"threshold": 0.5}, [1, 0.6, 0.5, 0.1], 3, 3),
        ({"patience": 1, "extra_epochs": 2}, [2, 3, 1, 4, 0], 4, 3),
    ],
)
def test_cases_worked_by_hand(settings, values, last, best):
    state, _ = follow(jt.EarlyStopping(**settings), values)
    assert (bool(state.stopped), int(state.epoch), int(state.best_epoch)) == (True, last, best)


def test_random_curves_under_vmap_follow_the_plain_rule():
    def plain(values, patience):
        for epoch in range(1, len(values) + 1):
            best = int(np.argmin(values[:epoch])) + 1
            if epoch - best >= patience:
                break
        return epoch, best

    def run(values, patience):
        stop = jt.EarlyStopping(patience=patience)
        return jax.lax.scan(lambda state, v: (stop.update(state, v), None), stop.init(), values)[0]

    rng = np.random.default_rng(0)
    curves, patience = rng.integers(9, size=(200, 12)) * 1.0, rng.integers(1, 6, 200)
    states = jax.device_get(jax.jit(jax.vmap(run))(curves, patience))
    expected = [plain(*pair) for pair in zip(curves, patience, strict=True)]
    assert list(zip(states.epoch, states.best_epoch, strict=True)) == expected


def test_a_monitor_needs_a_mode():
    with pytest.raises(ValueError, match="needs a mode"):
        jt.EarlyStopping("valid/accuracy")
