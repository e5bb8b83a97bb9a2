"""A term that compares groups is refused where two never meet, and only there."""

import contextlib

import numpy as np
import pytest

import jaxtrain as jt
from tests import support as s
from tests.setup.test_unread import DATA, ONES, PLAIN

TERMS = {
    "vrex": jt.penalties.vrex(2),
    "irm": jt.penalties.irm(2),
    "coral": jt.penalties.coral(2, lambda ctx: ctx.output[:, None]),
}
TRAINERS = {n: PLAIN.replace(objective=PLAIN.objective.add(n, term)) for n, term in TERMS.items()}
SORTED = DATA | {"group": np.repeat([3, 9], 4), "weight": ONES}


@pytest.mark.parametrize(
    ("change", "options", "refused"),
    [
        ({}, {"balanced": True}, []),
        ({"group": np.full(8, 3)}, {}, ["vrex", "coral"]),
        ({"weight": np.repeat(np.float32([1, 0]), 4)}, {}, ["vrex", "coral"]),
        ({}, {"shuffle": False}, ["vrex", "coral"]),
        ({"group": np.array([3, 3, 3, 9] * 2)}, {"shuffle": False}, ["coral"]),
    ],
)
def test_a_term_whose_groups_never_meet_is_refused(change, options, refused):
    for name, trainer in TRAINERS.items():
        refusal = pytest.raises(ValueError, match=f"'{name}' compares.*always be 0")
        with refusal if name in refused else contextlib.nullcontext():
            s.fit(trainer, SORTED | change, batch_size=4, epochs=0, **options)


def test_so_is_a_stream_of_one_group_to_a_batch():
    with pytest.raises(ValueError, match=r"no batch.*mix the groups within each batch"):
        s.fit(TRAINERS["vrex"], list(jt.batches(SORTED, 4)))
