"""A transform of the batch keeps each target true to its input."""

import jax.numpy as jnp
import numpy as np
import optax

import jaxtrain as jt
from tests.invariance import features as f
from tests.invariance.relations import relation
from tests.invariance.runs import ROWS
from tests.invariance.trainers import prepared

_OUTSIDE = -1.0


def _rows_that_show_their_targets(s, rng):
    """Each pixel holds its row's class as a one-hot vector, its two coordinates, and a 1."""
    label, grid = rng.integers(3, size=ROWS), np.indices((5, 6)).transpose(1, 2, 0)
    parts = np.eye(3)[label][:, None, None], grid, np.ones(1)
    x = np.concatenate([np.broadcast_to(a, (ROWS, 5, 6, a.shape[-1])) for a in parts], -1)
    rows = {"x": x, "y": label, "share": x[:, 0, 0, 0], "where": {"pixel": x[..., 3:5]}}
    return rows | ({"weight": rng.uniform(size=ROWS)} if s.column == "weight" else {})


@relation(lambda s: s.augmentation is not None, compiles=True)
def targets_stay_true(run, rng):
    s, is_first = run.setup, bool(rng.random() < 0.5)

    def errors(ctx):
        """The model returns its input, so this sees what the model saw."""
        seen = jnp.moveaxis(ctx.output, 1, -1) if is_first else ctx.output
        y, where = ctx.batch["y"], ctx.batch["where"]["pixel"]
        y = y if y.ndim == 2 else jnp.eye(3)[y]
        is_inside = seen[..., 5] > 0.999 * seen[..., 5].max()  # a warp fades the edges to 0
        seen = seen / jnp.where(is_inside, seen[..., 5], 1)[..., None]
        slack = 0.51 if s.augmentation in f.WARPS else 0  # a map takes the nearest pixel
        gaps = (
            abs(seen[..., :3] - y[:, None, None]).max(-1),
            abs(seen[..., 0] - ctx.batch["share"][:, None, None]),
            abs(seen[..., 3:5] - where).max(-1) - slack,
        )
        return (is_inside & (jnp.stack(gaps).max(0) > 0.01)).mean((1, 2))

    rows, given = _rows_that_show_their_targets(s, rng), {"maps": {"where/pixel": _OUTSIDE}}
    rows["x"] = np.moveaxis(rows["x"], -1, 1) if is_first else rows["x"]
    trainer = jt.Trainer(
        jt.from_function(lambda w, x: w * x, 1.0),
        jt.Objective(lambda ctx: 0 * ctx.output.sum((1, 2, 3))),
        optax.sgd(0.0),
        metrics={"errors": errors},
        augment=f.AUGMENTATIONS[s.augmentation](3, channels_first=is_first, **given),
        prepare=prepared if s.piece == "prepare" else None,
        preprocess=f.PREPROCESSING[s.preprocessing] if s.preprocessing != "normalize" else None,
        accumulate=int(rng.choice([1, 3])),
    )
    plain = run.but(train=rows, valid=None, head=False, penalty=None, option=None)
    history = plain.fit(trainer).history
    return {"errors": np.zeros(len(history["epoch"]))}, {"errors": history["train/errors"]}
