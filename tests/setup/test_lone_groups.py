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


def test_prepare_hides_lone_groups_only_if_it_changes_them():
    def fit(prepare):
        trainer = TRAINERS["vrex"].replace(prepare=prepare)
        return s.fit(trainer, SORTED | {"y": np.arange(8.0)}, batch_size=4, shuffle=False, epochs=1)

    with pytest.raises(ValueError, match="no batch of the training data holds two groups"):
        fit(lambda key, batch: batch | {"x": 2 * batch["x"]})
    regrouped = fit(lambda key, batch: batch | {"group": np.arange(len(batch["x"])) % 2})
    assert regrouped.history["train/vrex"][0] > 0


def test_a_monitored_penalty_needs_groups_that_meet_in_validation():
    valid = [{key: rows[n : n + 4] for key, rows in SORTED.items()} for n in (0, 4)]
    s.fit(TRAINERS["vrex"], SORTED, valid=valid, stop=jt.EarlyStopping())
    stop = jt.EarlyStopping("valid/vrex", "min")
    s.fit(TRAINERS["vrex"], SORTED, valid=SORTED, stop=stop)
    with pytest.raises(ValueError, match="no batch of the validation data holds two groups"):
        s.fit(TRAINERS["vrex"], SORTED, valid=valid, stop=stop)
