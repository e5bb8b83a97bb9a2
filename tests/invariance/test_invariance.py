"""A result does not depend on what should not matter. `scripts/tools/invariance.py` runs wide."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxtrain as jt
from tests import support as s
from tests.invariance.cases import RELATIONS, case_of, is_refusal, refusal_of
from tests.invariance.covering import CASES
from tests.invariance.features import FEATURES
from tests.invariance.setups import conflicts


def test_the_cases_have_every_relation_and_every_value():
    assert {case.relation for case in CASES} == set(RELATIONS)
    for name in FEATURES.keys() - {"penalty", "option"}:
        assert {getattr(case.setup, name) for case in CASES} == set(FEATURES[name])


def test_the_listed_and_the_drawn_cases_are_sound():
    drawn = [case_of(seed) for seed in range(100)]
    assert drawn[0] == case_of(0)
    for case in CASES + drawn:
        assert case.relation.applies(case.setup), str(case)
        assert not any(conflicts(case.setup)), str(case)


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.setup.loss}-{case.relation.name}")
def test_the_result_is_unchanged(case):
    """A wide run allows a few refusals. These set-ups are all sound, so none may be refused."""
    assert refusal_of(case) is None, str(case)


@pytest.mark.parametrize(
    ("apply", "x", "expected"),
    [
        (lambda w, x: w * x, [np.nan], True),
        (lambda w, x: jnp.ones(2) @ jnp.ones(3), [1.0], False),  # JAX's error
    ],
)
def test_only_the_librarys_own_error_is_a_refusal(apply, x, expected):
    trainer = s.regressor().replace(model=jt.from_function(apply, 1.0))
    with pytest.raises((ValueError, TypeError)) as caught:
        s.fit(trainer, (x, [0.0]))
    assert is_refusal(caught.value) == expected
