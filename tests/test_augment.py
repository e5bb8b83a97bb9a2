import jax
import numpy as np
import optax
import pytest
from scipy import ndimage, stats

import jaxtrain as jt
from tests import support as s

IMAGE = np.random.default_rng(0).uniform(size=(9, 11, 2)).astype(np.float32)
# Two channels that hold each pixel's place, so that a warp shows where it sampled.
PLACES = np.moveaxis(np.indices((21, 21), np.float32) - 10, 0, -1)


def copies(augment, image, count=200):
    return np.asarray(jax.jit(augment)(s.KEY, {"x": np.stack([image] * count)})["x"])


def test_flip_mirrors_about_half_of_the_rows():
    found = copies(jt.augment.flip(), IMAGE)
    flipped, kept = ((found == image).all((1, 2, 3)) for image in (IMAGE[:, ::-1], IMAGE))
    assert (flipped ^ kept).all()
    assert 0.4 < flipped.mean() < 0.6


def test_shift_makes_every_move_with_mirrored_edges():
    padded = np.pad(IMAGE, [(2, 2), (2, 2), (0, 0)], "symmetric")
    moves = {padded[i : i + 9, j : j + 11].tobytes() for i in range(5) for j in range(5)}
    assert {image.tobytes() for image in copies(jt.augment.shift(2), IMAGE, 400)} == moves


def test_rotate_agrees_with_scipy_and_spans_its_range():
    image = np.dstack([PLACES, np.random.default_rng(0).uniform(size=(21, 21))])
    found = copies(jt.augment.rotate(30), image)
    angles = np.degrees(np.arctan2(found[:, 11, 10, 1], found[:, 11, 10, 0]))
    assert -30 <= angles.min() < -27 < 27 < angles.max() <= 30
    expected = ndimage.rotate(image, -angles[0], reshape=False, order=1, mode="grid-constant")
    s.assert_close(found[0], expected, atol=1e-3)


def test_scale_stretches_each_axis_by_its_own_factor():
    factors = 1 / copies(jt.augment.scale(0.2), PLACES)[:, 11, 11]
    assert 0.8 <= factors.min() < 0.82 < 1.18 < factors.max() <= 1.2
    assert abs(np.corrcoef(factors.T)[0, 1]) < 0.2


def test_elastic_displacements_have_the_spread_of_blurred_noise():
    moves = (copies(jt.augment.elastic(0.5, 2.0), PLACES, 1000) - PLACES)[:, 10, 10:12, 0]
    # Uniform noise has variance 1/3, and a Gaussian blur divides it by 4 pi sigma^2.
    assert moves.std() == pytest.approx(0.5 * 21 / np.sqrt(3 * 4 * np.pi * 4), rel=0.08)
    assert np.corrcoef(moves.T)[0, 1] == pytest.approx(np.exp(-1 / 16), abs=0.02)


@pytest.mark.parametrize("alpha", [0.2, 1.0, 8.0])
def test_shares_follow_the_beta_distribution(alpha):
    places = np.array([0.001, 0.1, 0.3, 0.45, 0.6, 0.95])
    below = np.asarray(jt.augment.symmetric_beta(s.KEY, alpha, 4_000_000))[:, None] < places
    s.assert_close(below.mean(0), stats.beta.cdf(places, alpha, alpha), atol=0.001)


def test_mixup_blends_inputs_and_labels_alike():
    batch = {"x": np.eye(300, dtype=np.float32), "y": np.arange(300)}
    mixed = jax.jit(jt.augment.mixup(0.4, classes=300))(s.KEY, batch)
    s.assert_close(mixed["x"], mixed["y"])
    draws = np.random.default_rng(0).beta(0.4, 0.4, 100_000)
    assert np.diag(mixed["x"]).min() >= 0.5
    assert np.diag(mixed["x"]).mean() == pytest.approx(
        np.maximum(draws, 1 - draws).mean(), abs=0.03
    )


def test_mixup_draws_partners_by_weight_and_keeps_targets_true():
    kind = np.arange(3000) % 3
    batch = {"x": np.eye(3, dtype=np.float32)[kind], "y": kind, "weight": np.array([0, 1, 3])[kind]}
    mixup = jax.jit(jt.augment.mixup(50.0, classes=3))
    mixed = jax.device_get(mixup(s.KEY, batch))
    s.assert_close((mixed["y"], mixed["weight"]), (mixed["x"], batch["weight"]))
    assert not mixed["x"][kind > 0, 0].any()
    assert (mixed["x"][kind == 0] > 0).mean(0)[1:] == pytest.approx([0.25, 0.75], abs=0.04)
    rows = {"x": np.arange(64.0), "y": kind[:64]}
    s.assert_same(mixup(s.KEY, rows | {"weight": np.full(64, 2.0)})["x"], mixup(s.KEY, rows)["x"])


def test_mixup_blends_every_target_or_refuses_it():
    mixup, x = jt.augment.mixup(2.0), s.amounts()["x"]
    still = {"group": np.arange(50), "_id": np.arange(50)}
    batch = {"x": x, "y": {"a": x[:, 0], "b": x[:, 1:]}, "teacher": 2 * x} | still
    mixed = jax.device_get(jax.jit(mixup)(s.KEY, batch))
    assert s.differ(mixed["x"], x)
    s.assert_close((np.c_[*mixed["y"].values()], mixed["teacher"] / 2), (mixed["x"], mixed["x"]))
    s.assert_close({key: mixed[key] for key in still}, still)
    for name, change in {
        "coarse": {"coarse": np.arange(50)},
        "y/a": {"y": {"a": np.arange(50)}},
        "x/ids": {"x": {"ids": np.arange(50), "amounts": x}},
    }.items():
        with pytest.raises(ValueError, match=f"cannot blend '{name}', which is int"):
            jax.eval_shape(mixup, s.KEY, batch | change)
    with pytest.raises(ValueError, match=r"jt\.whole has none"):
        s.fit(s.regressor(augment=mixup), jt.whole(s.amounts()))
    by_group = jt.Objective(jt.losses.cross_entropy()).add("irm", jt.penalties.irm(2))
    with pytest.raises(ValueError, match="different groups, which 'irm'"):
        s.classifier(augment=mixup).replace(objective=by_group)


@pytest.mark.parametrize("dtype", [int, float])
def test_mixup_makes_a_label_map_one_hot(dtype):
    y = np.random.default_rng(0).integers(3, size=(8, 4, 5))
    batch = {"x": np.eye(3)[y], "y": y.astype(dtype)}
    mixed = jax.jit(jt.augment.mixup(2.0, classes=3))(s.KEY, batch)
    s.assert_close(mixed["y"], mixed["x"])


def test_a_chain_runs_in_training_only_and_before_preprocessing():
    seen = {"mean": lambda ctx: ctx.output.mean(-1)}
    model = jt.from_function(lambda p, x: p * 0 + x.reshape(len(x), -1), 0.0)
    add = lambda key, batch: batch | {"x": batch["x"] + 1}  # noqa: E731
    trainer = s.classifier(
        model,
        metrics=seen,
        augment=jt.augment.chain(
            jt.augment.flip(), add, jt.augment.shift(1), jt.augment.mixup(classes=9)
        ),
        preprocess=lambda batch: batch | {"x": batch["x"] / 4},
    )
    data = np.full((6, 3, 3), 255, np.uint8), np.arange(6)
    history = s.fit(trainer, data, valid=data).history
    s.assert_close((history["train/mean"], history["valid/mean"]), ([64, 64], [63.75, 63.75]))


@pytest.mark.parametrize(
    "shape", [(784,), (3, 32, 32), (13, 64, 64), (200, 64, 48), (32, 8, 8), (8, 8, 8)]
)
def test_images_that_may_have_another_layout_are_refused(shape):
    with pytest.raises(ValueError, match="channels last"):
        jt.augment.flip()(s.KEY, {"x": np.zeros((5, *shape))})


@pytest.mark.parametrize("shape", [(28, 28), (1, 50, 1), (48, 64, 3), (64, 64, 13)])
def test_images_that_plainly_end_in_channels_need_no_declaration(shape):
    assert jax.eval_shape(jt.augment.flip(), s.KEY, {"x": np.zeros((5, *shape))})["x"].shape[0] == 5


@pytest.mark.parametrize("name", ["flip", "shift", "scale", "rotate", "elastic"])
def test_channels_first_moves_images_and_maps_as_channels_last_does(name):
    rng = np.random.default_rng(0)
    last = {"x": rng.normal(size=(4, 14, 16, 13)), "y": rng.integers(9, size=(4, 14, 16))}
    last["depth"] = rng.normal(size=(4, 14, 16, 2))

    def moved(batch, channels_first):
        maps = {"y": -1, "depth": 0.0}
        return jax.jit(getattr(jt.augment, name)(maps=maps, channels_first=channels_first))(
            s.KEY, batch
        )

    def first(batch, keys):
        return batch | {key: np.moveaxis(batch[key], -1, 1) for key in keys}

    expected = moved(last, False)
    assert s.differ(expected["y"], last["y"])
    s.assert_close(moved(first(last, ["x", "depth"]), True), first(expected, ["x", "depth"]))
    s.assert_close(moved(first(last, ["depth"]), False), first(expected, ["depth"]))


def test_shift_moves_no_value_to_another_band():
    bands = np.broadcast_to(np.arange(13.0)[:, None, None], (13, 16, 16))
    s.assert_close(copies(jt.augment.shift(channels_first=True), bands, 8), np.stack([bands] * 8))


@pytest.mark.parametrize("shape", [(1, 8, 6), (4, 3), (16, 12, 3), (48,), (144,), (5, 2)])
def test_a_target_that_may_depend_on_position_is_not_left_behind(shape):
    """A map with its channel first, of another size or flattened, and some key points."""
    x, y = np.zeros((2, 8, 6, 3)), np.zeros((2, *shape))
    with pytest.raises(ValueError, match=r"'y' has .*maps="):
        jax.eval_shape(jt.augment.flip(), s.KEY, {"x": x, "y": y})
    jax.eval_shape(jt.augment.flip(maps={}), s.KEY, {"x": x, "y": y})
    jax.eval_shape(jt.augment.flip(), s.KEY, {"x": x, "y": {"_a": y, "b": np.zeros((2, 10, 1))}})


def test_a_term_can_read_a_key_that_augment_adds():
    trainer = s.classifier(augment=lambda key, batch: batch | {"view": batch["x"] + 2})
    gap = lambda ctx: (ctx.batch["view"] - ctx.batch["x"]).mean() if ctx.train else 0.0  # noqa: E731
    history = s.fit(trainer.replace(metrics={"gap": gap}), s.classes(), valid=s.classes()).history
    s.assert_close((history["train/gap"], history["valid/gap"]), [2, 2, 0, 0])


@pytest.mark.parametrize("name", ["flip", "shift", "scale", "rotate", "elastic"])
def test_maps_move_with_the_image_which_gets_the_same_draws(name):
    """The image holds each pixel's place and a 1, so it shows where each pixel came from."""
    image = np.dstack([PLACES + 10, np.ones((21, 21), np.float32)])
    label = np.arange(21 * 21, dtype=np.int16).reshape(21, 21)
    batch = {"x": image, "y": {"kind": label, "size": 1.0}, "mask": label >= 0}
    batch = jax.tree.map(lambda a: np.stack([a] * 20), batch)
    augment = getattr(jt.augment, name)
    found = jax.device_get(jax.jit(augment(maps={"y/kind": -1, "mask": False}))(s.KEY, batch))
    s.assert_close(found["x"], copies(augment(), image, 20))
    inside, outside, kind = found["x"][..., 2] > 0.9999, found["x"][..., 2] == 0, found["y"]["kind"]
    assert np.abs(np.stack(np.divmod(kind, 21), -1) - found["x"][..., :2])[inside].max() < 0.51
    assert (kind != label).any()
    assert (kind[outside] == -1).all()
    assert outside.any() == (name not in ("flip", "shift"))
    s.assert_same((found["mask"], kind[0, 0, 0].dtype.itemsize), (kind >= 0, 2))


def test_a_map_that_is_left_behind_or_cannot_hold_its_fill_is_refused():
    batch = {"x": np.zeros((2, 5, 6, 1)), "y": np.zeros((2, 5, 6), np.uint8)}
    with pytest.raises(ValueError, match=r"'y' has the image's height and width.*maps="):
        jax.eval_shape(jt.augment.flip(), s.KEY, batch)
    jax.eval_shape(jt.augment.flip(maps={}), s.KEY, batch)
    jax.eval_shape(jt.augment.flip(), s.KEY, {"x": batch["x"], "_y": batch["y"]})
    with pytest.raises(ValueError, match="uint8, which cannot hold the fill -100"):
        jax.eval_shape(jt.augment.rotate(maps={"y": -100}), s.KEY, batch)
    with pytest.raises(ValueError, match="A key in maps"):
        jax.eval_shape(jt.augment.rotate(maps={"mask": 0}), s.KEY, batch)


def test_a_perfect_model_of_a_label_map_is_never_scored_against_an_unflipped_one():
    y = np.broadcast_to(np.arange(6) // 3, (16, 4, 6))
    data = {"x": np.eye(2)[y], "y": y}
    perfect = jt.from_function(lambda w, x: w * x, 3.0)
    trainer = jt.Trainer(perfect, jt.Objective(jt.losses.cross_entropy()), optax.sgd(0.0))
    with pytest.raises(ValueError, match="maps="):
        s.fit(trainer.replace(augment=jt.augment.flip()), data)
    result = s.fit(trainer.replace(augment=jt.augment.flip(maps={"y": 0})), data)
    s.assert_close(result.history["train/task"], 2 * [np.log1p(np.exp(-3))])


def test_mixup_blends_a_map_of_class_numbers_as_it_does_the_input_and_asks_what_integers_are():
    y = np.random.default_rng(0).integers(3, size=(6, 4, 5))
    mixed = jt.augment.mixup(classes=3)(s.KEY, {"x": np.eye(3, dtype=np.float32)[y], "y": y})
    s.assert_close(mixed["y"], mixed["x"])
    assert s.differ(mixed["y"], np.eye(3)[y])
    with pytest.raises(ValueError, match="cannot tell whether the integers"):
        jt.augment.mixup()(s.KEY, {"x": np.zeros(6), "y": y[:, 0, 0]})
