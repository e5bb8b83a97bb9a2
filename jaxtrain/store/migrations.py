"""Turn what an older format stored into the present format. No other module knows the old ones.

Format 1 stores each array under its number, and the sums of an unfinished epoch as a list. Formats
1 and 2 name the settings of a run in prose, in ``run.json``. Format 2 adds ``origins``, with
checksums.
"""

import ast
import itertools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxtrain.core.pytrees import named_leaves
from jaxtrain.core.step.optax_adapter.evaluation_point import (
    has_evaluation_point,
    named_evaluation_point,
)

_SETUP_NAMES = {
    "row count": "rows",
    "interludes": "extensions",
    "validation sets": "validation_sets",
    "the step of state=": "start_step",
    "frozen parameters (their checksum)": "frozen_checksum",
    "data shapes": "data_shapes",
    "data keys": "data_keys",
}
_START_NAMES = {
    "the model's starting parameters": "params",
    "the fitted preprocessing": "statistics",
}
_FORMAT_1_LOG = ("applied", "finite", "mu", "sums", "weight")


def upgraded_listing(index: Mapping[str, Any]) -> list[list[Any]]:
    """Return a checkpoint's list of arrays, each with the item that holds it."""
    if index["format"] > 1:
        return index["arrays"]
    return [[*entry, str(number)] for number, entry in enumerate(index["arrays"])]


def upgraded_record(
    record: dict[str, Any], setup: Mapping[str, Any], read: Callable[[str], dict[str, np.ndarray]]
) -> dict[str, Any]:
    """Return the record of a checkpoint of format 1 or 2.

    ``setup`` is from ``run.json``, and ``read`` gives the arrays under a path.
    """
    experiment = {"setup": _setup(setup)}
    if origins := record.get("origins"):
        experiment |= _origins(origins)
        if "weight" in experiment["setup"]["data_keys"]:  # normalize did not yet read the weights
            experiment["start"].pop("statistics", None)
    elif setup["row count"] is not None:
        experiment["given"] = {"mean_weight": float(read("state/mean_weight")[""])}
    changes = [
        {"step": row["step"], "changed": row["changed"]} for row in record.get("changes", ())
    ]
    kept = {name: record[name] for name in ("position", "outcome", "journals")}
    return kept | {"experiment": experiment, "changes": changes}


def evaluated_arrays(
    record: Mapping[str, Any], names: set[str], read: Callable[[str], dict[str, np.ndarray]]
) -> dict[str, np.ndarray]:
    """Work out an optimizer's evaluation point, which the old formats did not store.

    ``names`` are the paths within the optimizer's state.
    """
    if record["outcome"]["model"] != "live" or not has_evaluation_point(dict.fromkeys(names, 0)):
        return {}
    return jax.device_get(named_evaluation_point(read("state/params"), read("state/opt_state")))


def upgraded_array(path: str, like: Any, read: Callable[[str], np.ndarray | None]) -> Any:
    """Return an array that format 1 or 2 held elsewhere or in another type, or else None.

    ``like`` is its value in a first state, and ``read`` gives a stored array if there is one.
    """
    if {"integer_arrays", "mask_means"} & {*path.split("/")}:  # these were not stored
        return like
    stored = read(path.replace("/equinox_state", ""))
    is_half = stored is not None and stored.dtype.name in ("bfloat16", "float16")
    return stored.astype(like.dtype) if stored is not None and is_half else stored


def upgraded_sums(stored: dict[str, Any] | list[float], log: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stored sums of some steps by name. ``log`` has the shapes of a step's log."""
    if isinstance(stored, dict):
        return stored
    numbers, leaves = iter(stored), named_leaves({part: log[part] for part in _FORMAT_1_LOG})
    return {
        name: np.reshape(list(itertools.islice(numbers, a.size)), a.shape)
        for name, a in leaves.items()
    }


def _setup(old: Mapping[str, Any]) -> dict[str, Any]:
    setup: dict[str, Any] = {"extensions": {}, "frozen_checksum": None, "feed": {}, "columns": []}
    setup["source_feeds"] = {name: {"every": 1} for name in old["sources"].values()}
    for name, value in old.items():
        if name == "stop (monitor, mode, smoothing)":
            setup |= zip(("monitor", "mode", "smoothing"), value or [None] * 3, strict=True)
        elif name == "the sampler's (steps, every)":
            setup["feed"] = {"steps": value[0], "every": value[1]}
        elif source := re.fullmatch("every of the source (.*)", name):
            setup["source_feeds"][ast.literal_eval(source[1])] = {"every": value}
        else:
            setup[_SETUP_NAMES.get(name, name)] = value
    for facts in setup["extensions"].values():
        if "opened by" in facts:
            facts["opened_by"] = facts.pop("opened by")
    keys = setup.get("data_keys") or setup.get("data_shapes", ())
    setup["task_weight"] = None if setup["task_weight"] == "a schedule" else setup["task_weight"]
    return setup | {
        "data_keys": list(keys),
        "row_keys": [key for key in ("exposure", "offset") if key in keys],
    }


def _origins(origins: Mapping[str, Any]) -> dict[str, Any]:
    """The digests of the code are left out, since another release traces another program."""
    data: dict[str, Any] = {}
    for name, value in origins["data"].items():
        if match := re.fullmatch(r"""('.*'|".*"|the table) in (the .*)""", name):
            fingerprint = data.setdefault(_dataset(match[2]), {"checksums": {}})
            if match[1] == "the table":
                trees = data.setdefault("extension/trees", {"checksums": {}})
                trees["checksums"][_dataset(match[2])] = value
            else:
                fingerprint["checksums"][ast.literal_eval(match[1])] = value
    settings = {name: value for name, value in origins["settings"].items() if name != "stop.mode"}
    settings["stop.monitor_probe"] = settings.pop("what stop.monitor gives for made-up logs")
    return {
        "data": data,
        "settings": settings,
        "given": origins["given"],
        "start": {
            new: origins["start"][old]
            for old, new in _START_NAMES.items()
            if old in origins["start"]
        },
        "callbacks": {
            ast.literal_eval(name.removeprefix("the callback ")): {
                "every": every,
                "memory": json.loads(memory),
            }
            for name, (every, memory) in origins["callbacks"].items()
        },
    }


def _dataset(title: str) -> str:
    if named := re.fullmatch("the (source|validation set) (.*)", title):
        return f"{'source' if named[1] == 'source' else 'valid'}/{ast.literal_eval(named[2])}"
    return "train" if title == "the training data" else "valid/valid"
