import numpy as np
import optax
import pandas as pd
import pytest

import jaxtrain as jt
from tests import support as s

DATA, NUMBERS = s.classes(48), np.arange(48) % 3
OBJECTIVE = jt.Objective(jt.losses.cross_entropy()).add("vrex", jt.penalties.vrex(3))
TRAINER = jt.Trainer(
    s.linear(), OBJECTIVE.add("dro", jt.penalties.group_dro(3, 0.5)), optax.sgd(0.1)
)
NAMES = np.array(["photo", "sketch", "café"])[NUMBERS]


def history(group, stream=False):
    data = DATA | {"group": group}
    if stream:
        data = [{key: value[at : at + 8] for key, value in data.items()} for at in range(0, 48, 8)]
    options = {"batch_size": None if stream else 8, "shuffle": False}
    return s.untimed(s.fit(TRAINER, data, valid=data, **options).history)


@pytest.mark.parametrize(
    "group",
    [
        NAMES,
        NAMES.tolist(),
        pd.Series(NAMES, dtype="category"),
        pd.DataFrame({"site": NAMES}),
        np.array([-7, 2**31 - 1, 2020])[NUMBERS],
        np.array([2**40, 2**40 + 1, 5])[NUMBERS],
        15.0 * NUMBERS,
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_any_labels_train_as_numbers_do(group, stream):
    s.assert_close(history(group, stream), history(NUMBERS, stream))


@pytest.mark.parametrize(
    ("group", "message"),
    [
        (np.where(np.arange(48) == 7, "Photo", NAMES), r"row 7.*there are 4.*groups=3"),
        ([*NAMES[:47], None], "row 47 holds None.*fill in"),
        (NUMBERS / 2, "row 1 holds 0.5.*integers or text"),
        (None, "needs the key 'group'"),
    ],
)
def test_bad_labels_are_refused(group, message):
    with pytest.raises(ValueError, match=message):
        history(group)


@pytest.mark.parametrize("seed", range(5))
def test_balanced_batches_draw_evenly_from_groups_and_within_them(seed):
    rng = np.random.default_rng(seed)
    group, size = rng.choice(4, 203, p=[0.7, 0.2, 0.05, 0.05]), rng.integers(4, 30)
    data = {"x": np.arange(203), "group": group}
    batches = [b["x"] for b in jt.batches(data, size, key=s.KEY, step=seed, balanced=True)]
    assert max(np.ptp(np.bincount(group[rows], minlength=4)) for rows in batches) <= 1
    uses = np.bincount(np.concatenate(batches), minlength=203)
    assert uses.sum() == 203
    assert max(np.ptp(uses[group == number]) for number in range(4)) <= 1


@pytest.mark.parametrize("batch_size", [12, None])
def test_fit_takes_balanced_batches_and_resumes_them(batch_size, tmp_path):
    data, counts = DATA | {"group": ["rare"] * 3 + ["common"] * 45}, []
    watch = jt.Callback(
        on_step=lambda e: counts.append(np.unique(e.batch()["group"], return_counts=True)[1])
    )
    options = {"batch_size": batch_size, "balanced": True}
    whole = s.fit(TRAINER, data, callbacks=[watch], **options)
    assert np.unique(counts).tolist() == [(batch_size or 48) // 2]
    s.fit(TRAINER, data, max_steps=1, run_dir=tmp_path, **options)
    s.assert_same_run(s.fit(TRAINER, data, run_dir=tmp_path, **options), whole)


@pytest.mark.parametrize(
    ("term", "rows", "message"),
    [
        (jt.penalties.mmd(3, lambda ctx: ctx.output), 20_000, "at most 16384.*batch_size"),
        (jt.penalties.coral(3, lambda ctx: ctx.output.repeat(4000, 1)), 40_000, "Pool the"),
        (jt.penalties.adversarial(0.1, bounds=(0, 1)), 6, "outside the attack's bounds"),
        (jt.penalties.coral(3, "hidden"), 6, r"needs the key 'hidden'.*features are \[\]"),
        (jt.penalties.coral(3, lambda ctx: ctx.output.T), 6, r"features has shape \(3, 6\)"),
    ],
)
def test_limits_and_bad_features_are_refused(term, rows, message):
    trainer = TRAINER.replace(objective=OBJECTIVE.add("term", term))
    with pytest.raises(ValueError, match=message):
        s.fit(trainer, s.classes(rows) | {"group": np.arange(rows) % 3})


def test_validation_rows_stored_by_group_meet_in_batches():
    data = s.classes(600) | {"group": np.arange(600) // 200}
    data["x"][:200] *= 9
    whole, batched = (jt.evaluate(TRAINER, TRAINER.model, data, size) for size in (None, 200))
    assert batched["vrex"] == pytest.approx(whole["vrex"], rel=0.2)


def test_relative_measures_a_group_penalty_at_the_batch_size():
    data = s.classes(2048) | {"group": np.arange(2048) % 3}
    coral = jt.penalties.coral(3, lambda ctx: ctx.output)
    objective = jt.Objective(jt.losses.cross_entropy()).add("coral", coral, jt.mu.relative(0.1))
    history = s.fit(jt.Trainer(s.linear(), objective, optax.sgd(0.0)), data, batch_size=32).history
    share = history["train/loss"][0] / history["train/task"][0] - 1
    assert 0.05 < share < 0.2


def test_a_stream_with_too_many_groups_in_all_is_told_so():
    stream = [DATA | {"group": NUMBERS}, s.classes(3) | {"group": [1, 2, 3]}]
    with pytest.raises(ValueError, match="more than groups=3"):
        s.fit(TRAINER, stream)


def test_a_limit_on_a_term_whose_gradient_is_reversed_is_refused():
    dann = jt.across(jt.penalties.dann(2, "hidden"), "other")
    with pytest.raises(ValueError, match="a larger mu raises its value"):
        s.classifier().objective.add("dann", dann, jt.mu.target(0.3))
