"""Turn a seed into a set-up, its rows and a relation, and judge the outcome."""

import dataclasses
import dis
import functools
import random
import warnings

import jax
import numpy as np

import jaxtrain as jt
from tests.invariance import setups
from tests.invariance.relations import Relation, batches, spellings, stages, transforms, units
from tests.invariance.runs import Run

RELATIONS = [
    each
    for module in (batches, spellings, units, stages, transforms)
    for each in vars(module).values()
    if isinstance(each, Relation)
]

# So many seeds in a row share their features, and so their compiled programs. Each has its own rows
# and its own relation, and only the first two draw among the relations that compile again.
FAMILY = 24
# A sampler's rows are a part of the program, so the other relations compile again for it.
_KEEPING_A_SAMPLER = (batches.evaluation_batch_size, batches.order_of_rows, stages.two_calls)


@dataclasses.dataclass(frozen=True)
class Case:
    setup: setups.Setup
    relation: Relation
    seed: int

    def __str__(self):
        values = ", ".join(f"{name}={value!r}" for name, value in self.setup.values if value)
        return f"{self.relation.name} with {values}"


@functools.lru_cache(maxsize=1)
def _family(number):
    rng, slow = random.Random(number), [each for each in RELATIONS if each.compiles]
    first = slow[number % len(slow)]
    setup = setups.draw(rng, first.applies)
    second = rng.choice([each for each in slow if each.applies(setup) and each is not first])
    quick = [each for each in RELATIONS if not each.compiles and each.applies(setup)]
    rng.shuffle(quick)
    again = [each for each in quick if setup.data != "sampler" or each in _KEEPING_A_SAMPLER]
    return setup, [first, second, *quick, *again * FAMILY]


def case_of(seed):
    setup, relations = _family(seed // FAMILY)
    return Case(setup, relations[seed % FAMILY], seed)


def refusal_of(case):
    """Return the library's refusal, or None if the result is unchanged. Raise anything else."""
    rng = np.random.default_rng(case.seed)
    try:
        with (
            jax.numpy_dtype_promotion("standard"),  # Keras, Flax and optax mix types and ranks
            jax.numpy_rank_promotion("allow"),
            warnings.catch_warnings(action="ignore", category=jt.TrainingWarning),
        ):
            expected, got = case.relation.compare(Run.draw(case.setup, rng), rng)
    except (ValueError, TypeError) as error:
        if is_refusal(error):
            return error
        raise
    _require_agreement(expected, got, is_rough=bool(case.setup.precision))
    return None


def is_refusal(error):
    """Whether a ``raise`` in jaxtrain began the error. Divergence is no refusal."""
    last = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    frame = last.tb_frame
    return (
        frame.f_globals["__name__"].startswith("jaxtrain.")
        and dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
        and not isinstance(error, jt.NonFiniteError)
    )


def _require_agreement(expected, got, is_rough):
    """In bfloat16, rounding can change a decision, so only the smooth columns are compared."""
    smooth = ("task", "predictions", "loaded", "errors")
    names = [name for name in expected if not is_rough or any(word in name for word in smooth)]
    assert any(np.isfinite(np.float64(expected[name])).all() for name in names)
    for name in names:
        a, b, tolerance = (
            np.float64(got[name]),
            np.float64(expected[name]),
            0.03 if is_rough else 5e-4,
        )
        least = tolerance * max(np.nanmax(np.abs(b), initial=0), 0.01)
        np.testing.assert_allclose(a, b, 0, least, err_msg=name)
