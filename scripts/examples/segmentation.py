"""Label every pixel of a canvas that holds three Fashion-MNIST items.

    uv run scripts/examples/segmentation.py

Class 0 is the background. The faint pixels at an item's border have the label 255, which every
loss and metric leaves out. Each run reports its last epoch.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from images import FASHION, Rows, read_images

import jaxtrain as jt

SIDE, ITEM, CLASSES, BORDER = 32, 14, 11, 255
CANVASES, EPOCHS, BATCH = 4096, 10, 32


def canvases(folder: Path, split: str, count: int, rng: np.random.Generator) -> Rows:
    """Items at half their size. A later one covers an earlier one."""
    images, kinds = read_images(folder, split)
    x, y = np.zeros((count, SIDE, SIDE, 1), np.float32), np.zeros((count, SIDE, SIDE), np.int32)
    for number in range(3 * count):
        item = images[number].reshape(ITEM, 2, ITEM, 2).mean((1, 3)) / 255
        top, left = rng.integers(SIDE - ITEM + 1, size=2)
        place = number // 3, slice(top, top + ITEM), slice(left, left + ITEM)
        x[place][item > 0.02, 0] = item[item > 0.02]
        y[place][item > 0.02] = np.where(item > 0.15, kinds[number] + 1, BORDER)[item > 0.02]
    return {"x": x, "y": y}


class Network(nnx.Module):
    """A coarse path says which item is near, and a fine one where the ink is."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.down = nnx.Conv(1, 32, (6, 6), strides=4, rngs=rngs)
        self.first, self.second = (nnx.Conv(32, 32, (3, 3), rngs=rngs) for _ in range(2))
        self.coarse = nnx.Linear(32, CLASSES, rngs=rngs)
        self.fine = nnx.Linear(1, CLASSES, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = nnx.relu(self.down(x))
        for layer in (self.first, self.second):
            hidden = hidden + nnx.relu(layer(hidden))
        coarse = jax.image.resize(self.coarse(hidden), (*x.shape[:3], CLASSES), "linear")
        return coarse + self.fine(jnp.tanh(10 * x))


def build(key: jax.Array, dice: float) -> jt.Trainer:
    objective = jt.Objective(jt.masked(jt.losses.cross_entropy(), ignore=BORDER))
    return jt.Trainer(
        jt.from_nnx(Network(nnx.Rngs(key))),
        objective.add("dice", jt.masked(jt.losses.dice(), ignore=BORDER), mu=dice),
        optax.adam(optax.cosine_decay_schedule(2e-2, EPOCHS * CANVASES // BATCH)),
        metrics={
            "iou": jt.masked(jt.metrics.iou(), ignore=BORDER),
            "accuracy": jt.masked(jt.metrics.accuracy(), ignore=BORDER),
        },
        augment=jt.augment.flip(maps={"y": BORDER}),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=FASHION, help="a folder of MNIST-format files")
    parser.add_argument("--seeds", type=int, default=3)
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    study = jt.sweep(
        build,
        canvases(arguments.data, "train", CANVASES, rng),
        over={"dice": [0.0, 1.0]},
        seeds=arguments.seeds,
        key=jax.random.key(0),
        valid=jt.Validation(canvases(arguments.data, "t10k", 1024, rng), every_epochs=EPOCHS),
        epochs=EPOCHS,
        batch_size=BATCH,
        progress=False,
    )
    table = study.table()
    print(f"{'mu of Dice':12}{'mean IoU':>16}{'pixel accuracy':>16}")
    for row, mu in enumerate(table["dice"]):
        cells = (
            f"{table[f'valid/{name} mean'][row]:8.3f} ± {table[f'valid/{name} std'][row]:.3f}"
            for name in ("iou", "accuracy")
        )
        print(f"{mu:<12}{''.join(cells)}")


if __name__ == "__main__":
    main()
