"""Run `jt.check` on the set-ups of the example scripts. It should find nothing.

uv run scripts/tools/check_examples.py beMTPL97.csv.gz
"""

import argparse
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))  # for the quickstart
sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import coloured_fashion
import equations
import fairness
import fashion_mnist
import jax
import numpy as np
import quickstart
import rotated_fashion
from images import FASHION, read_images
from policies import read_policies

import jaxtrain as jt

KEY = jax.random.key(0)
SetUps = Iterator[tuple[str, tuple[jt.Trainer, Any, dict[str, Any]]]]


def without_files() -> SetUps:
    train, test = quickstart.digits(0)
    yield "quickstart", (quickstart.trainers(KEY)["with IRM"], train, {"valid": test})
    with jax.enable_x64(True):
        for method in ("lm", "balance", "config"):
            options = equations.samplers("helmholtz", 128, 100)
            settings = equations.SETTINGS["helmholtz", method]
            trainer = equations.build("helmholtz", method, KEY, settings)
            yield f"helmholtz {method}", (trainer, options.pop("train"), options)


def with_files(images: Path, policies: Path) -> SetUps:
    x, y = read_images(images, "train")
    train, valid = ((x[rows, ..., None], y[rows]) for rows in np.split(np.arange(len(x)), [55_000]))
    yield (
        "fashion_mnist",
        (fashion_mnist.make_trainer(), train, {"valid": valid, "batch_size": 128}),
    )
    for method in coloured_fashion.METHODS:
        train, _ = coloured_fashion.environments(images, gray=method == "grayscale")
        yield f"coloured {method}", (coloured_fashion.build(KEY, method, 390), train, {})
    rotated = rotated_fashion.rotated(images)
    train = {name: column[rotated["group"] != 75] for name, column in rotated.items()}
    options = {"batch_size": rotated_fashion.BATCH, "balanced": True}
    for method, (_, weights) in rotated_fashion.METHODS.items():
        yield f"rotated {method}", (rotated_fashion.build(KEY, method, weights[-1]), train, options)
    _, data = read_policies(policies)
    yield "fairness", (fairness.build(KEY, True, data, 0.01), data.train, {"valid": data.valid})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policies", type=Path, help="beMTPL97, with a column named split")
    parser.add_argument("--data", type=Path, default=FASHION, help="a folder of MNIST-format files")
    arguments, found = parser.parse_args(), 0
    for set_ups in (without_files(), with_files(arguments.data, arguments.policies)):
        for name, (trainer, data, options) in set_ups:
            began = time.perf_counter()
            checkup = jt.check(trainer, data, **options)
            print(f"{name}, in {time.perf_counter() - began:.1f} s\n{checkup}\n", flush=True)
            found += len(checkup.findings)
    sys.exit(f"{found} findings" if found else 0)


if __name__ == "__main__":
    main()
