"""The studies stored beside this file. Never record them again.

``format1`` is from the release. ``format2`` is from the first version with folds, and ``format3``
from version 0.2.0.
"""

from pathlib import Path

import jax
import numpy as np
import optax

import jaxtrain as jt

HERE = Path(__file__).parent
FOLDS = {"folds": [([2, 3], [0, 1]), ([0, 1], [2, 3])]}
STUDIES = {"format1": {}, "format2": FOLDS, "format3": FOLDS}


def build(key, lr):
    model = jt.from_function(lambda p, x: p + x, 0.0)
    return jt.Trainer(model, jt.Objective(jt.losses.squared_error()), optax.sgd(lr))


def sweep(name, folder, epochs, build=build, **changes):
    data = np.zeros(4), np.array([1.0, 3.0, 5.0, 7.0])
    options = {"over": {"lr": [0.1]}, "key": jax.random.key(0), "epochs": epochs, "progress": False}
    return jt.sweep(build, data, run_dir=folder / name, **options | STUDIES[name] | changes)
