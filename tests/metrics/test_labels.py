"""Which classes and labels a mean is over, against scikit-learn and closed forms."""

import jax
import numpy as np
import pytest
from sklearn import metrics as sk

import jaxtrain as jt
from tests import support as s
from tests.metrics.test_confusion import IDENTITY, measuring

SCORES = {
    "precision": sk.precision_score,
    "recall": sk.recall_score,
    "f1": sk.f1_score,
    "iou": sk.jaccard_score,
}


def masked_metrics(names, ignore):
    return {name: jt.masked(getattr(jt.metrics, name)(), ignore=ignore) for name in names}


@pytest.mark.parametrize("shape", [(8,), (2, 4)], ids=["rows", "positions"])
def test_the_ignored_class_is_left_out_of_macro_averages(shape):
    y, guess = np.array([0, 0, 1, 1, 1, 2, 2, 2]), np.array([0, 1, 1, 1, 0, 2, 2, 2])
    data = np.eye(3)[guess.reshape(shape)], y.reshape(shape)
    found = jt.evaluate(measuring(**masked_metrics(SCORES, 0)), IDENTITY, data, 1)
    s.assert_close([found[name] for name in SCORES], [1, 5 / 6, 0.9, 5 / 6])


@pytest.mark.parametrize(
    "scorer", [jt.metrics.recall, jt.metrics.accuracy, jt.losses.dice, jt.losses.cross_entropy]
)
def test_a_class_cannot_be_ignored_by_its_number_in_one_hot_rows(scorer):
    trainer = measuring(score=jt.masked(scorer(), ignore=0))
    with pytest.raises(ValueError, match=r"ignore=.*one-hot.*Give class numbers"):
        jt.evaluate(trainer, IDENTITY, (np.eye(3), np.eye(3)))


def test_the_classes_of_a_softmax_are_not_scored_as_labels_of_their_own():
    metrics = {"score": jt.masked(jt.metrics.accuracy(), ignore=np.nan)}
    trainer = measuring().replace(
        objective=jt.Objective(jt.losses.cross_entropy()), metrics=metrics
    )
    with pytest.raises(ValueError, match="chooses among classes, but for 'score'"):
        jt.evaluate(trainer, IDENTITY, (np.eye(3), np.eye(3)))


def test_each_of_several_labels_is_scored_alone_unless_they_are_positions():
    rng = np.random.default_rng(0)
    y = 1.0 * (rng.random((60, 4)) < [0.8, 0.3, 0.2, 0])  # the last label never occurs
    x = (rng.normal(size=y.shape) + y + [1, -1, -1, -9]).astype(np.float32)
    known, weight = rng.random(y.shape) < 0.8, s.weights(60)
    trainer = measuring(**masked_metrics([*SCORES, "auc", "gini"], np.nan))
    data = {"x": x, "y": np.where(known, y, np.nan), "weight": weight}

    def scores(kept):
        options = {"sample_weight": (weight[:, None] * kept)[kept]}
        found = [score(y[kept], x[kept] > 0, **options) for score in SCORES.values()]
        auc = sk.roc_auc_score(y[kept], x[kept], **options)
        return [*found, auc, (2 * auc - 1) * (1 - np.average(y[kept], None, *options.values()))]

    each = [scores(known & (np.arange(4) == label)) for label in range(3)]
    found = list(jt.evaluate(trainer, IDENTITY, data, 20).values())[1:]
    s.assert_close(np.array(found), np.mean(each, 0))
    found = list(jt.evaluate(trainer, IDENTITY, data | {"x": x[..., None]}).values())[1:]
    s.assert_close(found, scores(known))


Y = np.array([[0, 1, 1, 2], [2, 2, 0, 1]])


@pytest.mark.parametrize("per_row", [False, True])
def test_dice_is_the_mean_over_the_classes_that_occur(per_row):
    dice = jt.losses.dice(per_row=per_row)

    def loss(term, guess, y, classes):
        return float(s.on_output(term, 12 * np.eye(classes)[guess], y=y)[0])

    assert loss(dice, Y, Y, classes=6) < 1e-3
    assert loss(jt.masked(dice, ignore=0), Y, Y, classes=3) < 1e-3
    # One of the two 1s is taken for the ignored class, or for one that is absent.
    y, guess = Y[:1], np.array([[0, 1, 0, 2]])
    s.assert_close(loss(jt.masked(dice, ignore=0), guess, y, 3), (1 / 3 + 0) / 2, rtol=1e-3)
    s.assert_close(loss(dice, np.array([[0, 1, 5, 2]]), y, 6), (0 + 1 / 3 + 0 + 1) / 4, rtol=1e-3)


def test_dice_of_an_empty_image_is_zero_only_if_nothing_is_predicted():
    dice, logits = jt.losses.dice(1.0), np.full((1, 3, 1), -20.0)
    assert s.on_output(dice, logits, y=np.zeros((1, 3)))[0] == 0
    logits[0, 0] = np.log(3)
    loss, gradient = s.on_output(dice, logits, y=np.zeros((1, 3)))
    s.assert_close([loss, gradient[0, 0, 0]], [1 - 1 / 1.75, 0.75 * 0.25 / 1.75**2])


def test_dice_is_reported_over_the_whole_data_set_at_any_batch_size():
    rng = np.random.default_rng(0)
    x, y, weight = rng.normal(size=(6, 5, 3)), rng.integers(3, size=(6, 5)), s.weights(6)
    y[:, 0] = y[2] = 255
    kept = (weight[:, None] * (y < 3))[..., None]
    p, t = kept * np.exp(s.log_softmax(x)), y[..., None] == np.arange(3)
    expected = 1 - ((2 * (p * t).sum((0, 1)) + 1) / ((p + kept * t).sum((0, 1)) + 1)).mean()
    dice, data = jt.masked(jt.losses.dice(1.0), ignore=255), {"x": x, "y": y, "weight": weight}
    trainer = measuring(dice=dice).replace(objective=jt.Objective(dice))
    history = s.fit(trainer, data, valid=data, batch_size=1, epochs=1).history
    columns = [history[name][0] for name in ("train/dice", "valid/dice", "valid/task")]
    own_loop = jax.jit(trainer.eval_step)(trainer.init(s.KEY, data), data)
    s.assert_close([*columns, own_loop.metrics["dice"], own_loop.loss], [expected] * 5)


def test_sequences_of_several_lengths_are_not_taken_for_labels():
    trainer = measuring(**masked_metrics(["recall"], -1))
    batches = [(np.array([[1.0, -1, 1]]), [[1, 1, -1]]), (np.ones((1, 2)), [[1, 1]])]
    with pytest.raises(ValueError, match=r"the shape \[rows, positions, 1\]"):
        jt.evaluate(trainer, IDENTITY, batches)
    batches = [(x[..., None], y) for x, y in batches]
    assert jt.evaluate(trainer, IDENTITY, batches)["recall"] == 3 / 4
