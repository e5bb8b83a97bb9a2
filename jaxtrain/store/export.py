"""A trained model as a ``jax.export`` file, which runs with JAX alone."""

import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.batch.convert import as_batch
from jaxtrain.core.batch.frames import is_list, matching_columns
from jaxtrain.core.batch.rows import random_subset, take, with_row_axis
from jaxtrain.core.batch.whole import holds_whole
from jaxtrain.core.model import Model
from jaxtrain.core.promotion import standard_promotion
from jaxtrain.core.pytrees import PyTree, is_float, named_leaves
from jaxtrain.devices.mesh_apply import is_about_meshes, unconstrained
from jaxtrain.devices.placement import Placement
from jaxtrain.store.files import locate

MAX_BYTES = 2**31 - 2**26  # a FlatBuffer holds 2 GiB, and the program needs some of that
_TRIAL_ROWS = 8
_TIED = (
    "The model's code is tied to its mesh, so an export could not serve on one device. Leave out "
    "the mesh= of jax.shard_map, and keep arrays that are on the mesh in the model's parameters or "
    "state, not in a closure."
)


def export(
    model: Model,
    x: Any,
    path: str | os.PathLike[str],
    *,
    platforms: Sequence[str] = ("cpu", "cuda", "tpu"),
) -> Path:
    """Write a model, with its preprocessing and weights, to a file that needs only JAX to use.

    It needs the ``export`` extra, and returns the file's path. The file serves on one device, even
    if the model is sharded.

    The exported function takes arrays, and reads their columns by position. If the model was
    trained on a DataFrame, or ``x`` is one, the file's ``fun_name`` holds the column names as JSON.
    The code that serves it can then select
    ``frame[json.loads(served.fun_name)["columns"]["x"]]``. If ``x`` is a dict of frames, the names
    are under ``"x/<key>"``.

    Args:
        model: The ``jt.Model`` to export, such as ``result.model``. Its arrays may take up to 1,984
            MiB.
        x: A few example rows of input. They fix the types and all axes but the first, so the
            exported function accepts any number of rows.
        path: The file to write.
        platforms: The platforms on which the file can be used, as ``jax.export`` names them.

    >>> path = jt.export(model, data["x"], "model.jaxexport")
    >>> jax.export.deserialize(bytearray(path.read_bytes())).call(data["x"][:5]).shape
    (5, 3)
    """
    if not isinstance(model, Model):
        raise TypeError(
            f"Pass a jt.Model such as result.model, not a {type(model).__name__}. For a boosted "
            f"model, export .network, and save the trees with .trees.save_model."
        )
    if (size := sum(getattr(a, "nbytes", 0) for a in jax.tree.leaves(model))) > MAX_BYTES:
        raise ValueError(
            f"The model has {size} bytes, but an export holds at most {MAX_BYTES}. Keep its run "
            f"directory instead, and read the model with jt.load."
        )
    lengths = {(len(a),) if is_list(a) else np.shape(a)[:1] for a in jax.tree.leaves(x, is_list)}
    if len(lengths) > 1 or (isinstance(x, dict) and holds_whole(x)):
        raise ValueError(
            "An export takes any number of rows, so all arrays in x need one length, and cannot be "
            "in jt.whole. Pad each graph to a row, or export for fixed shapes with "
            "jax.export.export(jax.jit(lambda x: model(x)))(x)."
        )
    file = locate(path)
    frames = matching_columns({"x": x}, model.columns)
    columns = {key: names for key, names in frames if key.partition("/")[0] == "x"}
    model = Placement.of(None, model).with_mesh_apply(model)
    with jax.set_mesh(None):
        x = random_subset(jax.device_get(as_batch({"x": x})), _TRIAL_ROWS)["x"]
        try:
            exported = _exported(
                jax.device_put(jax.device_get(model)), jax.device_put(x), platforms
            )
        except ValueError as error:
            if not is_about_meshes(error):
                raise
            raise ValueError(_TIED) from error
    if exported.nr_devices > 1:
        raise ValueError(_TIED)
    # The function's name is the one free text that JAX stores, and gives back without jaxtrain.
    exported = dataclasses.replace(exported, fun_name=json.dumps({"columns": columns}))
    file.write(bytes(exported.serialize()))
    return file.as_path()


def _exported(model: Model, x: PyTree, platforms: Sequence[str]) -> jax.export.Exported:
    _require_rows_apart(model, x)

    def of_row(row: PyTree) -> PyTree:
        # Code such as x.reshape(len(x), -1) cannot take a symbolic number of rows, but vmap can.
        output = unconstrained(model, jax.tree.map(lambda a: a[None], row))
        return jax.tree.map(lambda a: with_row_axis(a, 1)[0], output)

    (rows,) = jax.export.symbolic_shape("rows")
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct((rows, *a.shape[1:]), a.dtype), x)
    return jax.export.export(jax.jit(jax.vmap(of_row)), platforms=platforms)(shapes)


@standard_promotion()
def _require_rows_apart(model: Model, x: PyTree) -> None:
    """Each row must give the same among other rows as among copies of itself."""
    mixed = jax.tree.map(
        lambda a: jnp.concatenate(
            [a, (a[:1] * 0.5).astype(a.dtype), (~a[:1].astype(bool)).astype(a.dtype)]
        ),
        x,
    )
    run, rows = jax.jit(Model.__call__), len(jax.tree.leaves(mixed)[0])
    copies = (take(mixed, np.full(rows, number)) for number in range(rows - 2))
    others = zip(*(jax.tree.leaves(run(model, each)) for each in copies), strict=True)
    for (path, output), same in zip(named_leaves(run(model, mixed)).items(), others, strict=True):
        if output.shape[:1] != (rows,):
            raise ValueError(
                f"For {rows} rows the output {path!r} has shape {output.shape}. Every output of an "
                f"export must have shape [rows, ...], so broadcast this one over the rows."
            )
        own, alone = np.asarray(output, float)[:-2, None], np.asarray(same, float)
        precision = jnp.finfo(output.dtype).eps if is_float(output) else 0
        slack = max(2e-5, 2 * float(precision)) * np.abs(own[np.isfinite(own)]).max(initial=0)
        if not np.allclose(alone, own, rtol=0, atol=slack, equal_nan=True):
            raise ValueError(
                "The model's output for a row depends on the rest of its batch, or on a random "
                "draw, so an export would differ from it. Turn off dropout and batch statistics in "
                "evaluation mode, or call jt.check to find the cause."
            )
