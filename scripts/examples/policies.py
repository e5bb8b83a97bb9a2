"""The motor policies that the insurance scripts train on, and the models that they share.

beMTPL97 is from the CASdatasets R package, by Christophe Dutang and Arthur Charpentier.
"""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from networks import mlp

import jaxtrain as jt

FACTORS = ["coverage", "ageph", "sex", "bm", "power", "agec", "fuel", "use", "fleet", "long", "lat"]
Rows = dict[str, Any]


class Splits(NamedTuple):
    train: Rows
    valid: Rows
    test: Rows

    @property
    def log_rate(self) -> float:
        return float(np.log(self.train["y"].sum() / self.train["exposure"].sum()))


def all_policies(path: Path) -> tuple[Rows, Rows]:
    """With ``x`` as the raw frame, for trees, and with its categories as columns of 0 and 1."""
    table = pd.read_csv(path)
    raw = table[FACTORS].astype(dict.fromkeys(["coverage", "sex", "fuel", "use"], "category"))
    rest = {"y": table.nclaims.to_numpy(), "exposure": table.expo.to_numpy()}
    coded = pd.get_dummies(raw, drop_first=True, dtype=float)
    return {"x": raw} | rest, {"x": coded} | rest


def divided(data: Rows, *parts: np.ndarray) -> Splits:
    """``parts`` are the numbers of the training, the validation and the test rows."""
    return Splits(*({k: v.take(rows, axis=0) for k, v in data.items()} for rows in parts))


def read_policies(path: Path) -> tuple[Splits, Splits]:
    """By the file's column ``split``: the raw frame, and standardised numbers."""
    (raw, coded), split = all_policies(path), pd.read_csv(path, usecols=["split"]).split
    parts = [np.flatnonzero(split == name) for name in Splits._fields]
    seen = coded["x"].iloc[parts[0]]
    coded["x"] = ((coded["x"] - seen.mean()) / seen.std()).to_numpy(np.float32)
    male = {"_male": (raw["x"].sex == "male").to_numpy()}
    return divided(raw | male, *parts), divided(coded | male, *parts)


def rate_network(key: jax.Array, inputs: int, start: float, hidden: list[int]) -> jt.Model:
    """A network whose output is ``start`` at first, whatever its input."""
    model = mlp(key, [inputs, *hidden, 1])
    *layers, (w, b) = model.params
    return model.replace(params=[*layers, (0 * w, b + start)])


def network_over_trees(key: jax.Array, columns: int, start: float) -> jt.Model:
    """Their mean plus a small tanh layer. That layer also sets the columns apart."""

    def apply(params: dict[str, jax.Array], margins: jax.Array) -> jax.Array:
        hidden = jnp.tanh(margins @ params["in"] + params["shift"])
        return margins.mean(1) + hidden @ params["out"] + params["bias"]

    keys = jax.random.split(key, 3)
    params = {
        "in": 2 * jax.random.normal(keys[0], (columns, 8)),
        "shift": 0.5 * jax.random.normal(keys[1], (8,)),
        "out": 0.05 * jax.random.normal(keys[2], (8,)),
    }
    params["bias"] = start - jnp.tanh(params["shift"]) @ params["out"]
    return jt.from_function(apply, params)
