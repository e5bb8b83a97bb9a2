"""The images that the example scripts train on."""

import gzip
import sys
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

FASHION = Path("/usr/share/datasets/fashion-mnist")  # where Debian's package puts it

Rows = dict[str, np.ndarray]


def read_images(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    """uint8 images ``[rows, 28, 28]`` and labels, from MNIST-format files: "train" or "t10k"."""
    files = [folder / f"{split}-{kind}-ubyte.gz" for kind in ("images-idx3", "labels-idx1")]
    if not all(file.is_file() for file in files):
        sys.exit(f"{files[0]} is missing. Run: apt-get install dataset-fashion-mnist")
    images, labels = (np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8) for file in files)
    return images[16:].reshape(-1, 28, 28), labels[8:].astype(np.int32)


def turned(images: np.ndarray, degrees: ArrayLike) -> np.ndarray:
    """Flat rows of floats from 0 to 1, turned by one angle or by one for each image."""
    pairs = zip(images.astype(np.float32) / 255, np.broadcast_to(degrees, len(images)), strict=True)
    return np.array([ndimage.rotate(x, by, reshape=False, order=1).ravel() for x, by in pairs])


def coloured(
    images: np.ndarray, labels: np.ndarray, flips: list[float], rng: np.random.Generator
) -> Rows:
    """The Colored MNIST recipe (Arjovsky et al., 2019), with one group for each of ``flips``.

    The target is whether the label is below 5, wrong in a quarter of the rows. The colour, which
    is the channel that holds the image, contradicts the target with its group's probability.
    """
    rows = np.arange(len(images))
    group = rows % len(flips)
    y = (labels < 5) ^ (rng.random(len(rows)) < 0.25)
    colour = y ^ (rng.random(len(rows)) < np.take(flips, group))
    x = np.zeros((len(rows), 2, images[0].size), np.float32)
    x[rows, colour.astype(int)] = images.reshape(len(rows), -1)
    return {"x": x.reshape(len(rows), -1), "y": y, "group": group}


def overlaid(images: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> dict:
    """Each image at the top left of 36 x 36 pixels, under a random other at the bottom right.

    The brighter pixel wins. The picture is then averaged down to a flat row of 18 x 18 floats.
    """
    other = rng.permutation(len(images))
    canvas = np.zeros((len(images), 36, 36), np.uint8)
    canvas[:, :28, :28] = images
    canvas[:, 8:, 8:] = np.maximum(canvas[:, 8:, 8:], images[other])
    x = canvas.reshape(-1, 18, 2, 18, 2).mean((2, 4), dtype=np.float32) / 255
    return {"x": x.reshape(len(x), -1), "y": {"left": labels, "right": labels[other]}}
