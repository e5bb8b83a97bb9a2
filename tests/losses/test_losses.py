import numpy as np
import pytest
from sklearn.metrics import mean_poisson_deviance

import jaxtrain as jt
from tests import support as s

RNG = np.random.default_rng(0)
Z, T, LABELS = RNG.normal(size=(9, 4)) * 2, RNG.normal(size=(9, 4)), RNG.integers(4, size=9)
SHARES, BITS = RNG.dirichlet(np.ones(4), 9), RNG.integers(2, size=(9, 4))
LOG_P, ERROR = s.log_softmax(Z), np.abs(Z - T)


def binary(z, y):
    p = 1 / (1 + np.exp(-z))
    return -(y * np.log(p) + (1 - y) * np.log(1 - p))


@pytest.mark.parametrize(
    ("term", "output", "y", "expected"),
    [
        (jt.losses.cross_entropy(), Z, LABELS, s.cross_entropy(Z, LABELS)),
        (jt.losses.cross_entropy(), Z, np.eye(4)[LABELS], s.cross_entropy(Z, LABELS)),
        (jt.losses.cross_entropy(), Z, SHARES, -(SHARES * LOG_P).sum(1)),
        (
            jt.losses.cross_entropy(0.2),
            Z,
            LABELS,
            -((0.8 * np.eye(4)[LABELS] + 0.05) * LOG_P).sum(1),
        ),
        (
            jt.losses.cross_entropy(),
            Z.reshape(3, 3, 4),
            LABELS.reshape(3, 3),
            s.cross_entropy(Z, LABELS),
        ),
        (jt.losses.binary_cross_entropy(), Z, BITS, binary(Z, BITS)),
        (jt.losses.binary_cross_entropy(), Z[:, :1], BITS[:, 0], binary(Z, BITS)[:, 0]),
        (jt.losses.binary_cross_entropy(0.2), Z, BITS, binary(Z, 0.8 * BITS + 0.1)),
        (jt.losses.squared_error(), Z, T, ERROR**2),
        (jt.losses.squared_error(), Z[:, 0], T[:, :1], ERROR[:, 0] ** 2),
        (jt.losses.huber(2), Z, T, np.where(ERROR <= 2, ERROR**2 / 2, 2 * (ERROR - 1))),
    ],
)
def test_values_and_offsets(term, output, y, expected):
    s.assert_close(s.on_output(term, output, y=y)[0], expected.mean())
    offset = RNG.normal(size=output.shape)
    s.assert_close(s.on_output(term, output - offset, y=y, offset=offset)[0], expected.mean())


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, np.float16])
def test_targets_weights_and_offsets_may_have_any_dtype(dtype):
    terms = {
        "binary": jt.losses.binary_cross_entropy(),
        "bernoulli": jt.losses.bernoulli(),
        "square": jt.losses.squared_error(),
        "poisson": jt.losses.poisson(),
        "mae": jt.metrics.mae(),
    }
    data = {"y": BITS[:, 0], "weight": BITS[:, 1], "offset": BITS[:, 2], "exposure": np.ones(9)}
    data = {key: rows.astype(dtype) for key, rows in data.items()} | {"x": T}
    trainer = s.regressor(metrics=terms)
    y, z = BITS[:, 0], s.logits_of(trainer.model.params, T)[:, 0] + BITS[:, 2]
    rows = {"binary": binary(z, y), "bernoulli": binary(z, y), "mae": np.abs(z - y)}
    rows |= {"square": (z - y) ** 2}
    rows["poisson"] = 2 * (np.exp(z) - y * z - y)
    expected = {name: np.average(rows[name], weights=BITS[:, 1]) for name in terms}
    s.assert_close(s.step_once(trainer, data)[1].metrics, expected)


def test_extreme_logits_stay_finite():
    logits = np.array([[1e4, -1e4, -np.inf], [1e4, -1e4, 0]])
    loss, gradient = s.on_output(jt.losses.cross_entropy(), logits, y=[0, 1])
    s.assert_close((loss, gradient), (1e4, np.array([[0, 0, 0], [0.5, -0.5, 0]])))


@pytest.mark.parametrize("label", [-1, 3])
def test_a_bad_label_in_your_own_loop_is_never_read_as_another_class(label):
    data, trainer = s.classes(), s.classifier()
    state = trainer.init(s.KEY, data)
    data["y"][0] = label
    new, info = s.step_once(trainer, data, state)
    assert not info.finite
    s.assert_same(new.params, state.params)


@pytest.mark.parametrize(
    ("term", "output", "y", "message"),
    [
        (jt.losses.cross_entropy(), Z[:, :1], BITS[:, 0], "binary_cross_entropy"),
        (jt.losses.binary_cross_entropy(), Z, 2 * BITS - 1, "outside 0 to 1"),
        (jt.losses.squared_error(), Z, LABELS, "cross_entropy"),
    ],
)
def test_the_wrong_loss_for_the_data_is_refused(term, output, y, message):
    with pytest.raises(ValueError, match=message):
        s.on_output(term, output, y=y)


def test_poisson_is_the_deviance_of_counts_with_exposure():
    exposure, rate = SHARES[:, 0], np.exp(Z[:, 0])
    value, gradient = s.on_output(jt.losses.poisson(), Z[:, 0], y=LABELS, exposure=exposure)
    s.assert_close(value, mean_poisson_deviance(LABELS, exposure * rate))
    s.assert_close(gradient, 2 * (exposure * rate - LABELS) / 9)
    with pytest.raises(jt.DataError, match="'exposure' at row 0"):
        s.on_output(jt.losses.poisson(), Z[:, 0], y=LABELS, exposure=0 * exposure)
