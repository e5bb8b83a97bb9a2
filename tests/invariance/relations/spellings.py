"""Other forms of the same data, and other names for the same things."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import xarray as xr

from tests.invariance import features as f
from tests.invariance.relations import relation


def _table(column, table):
    """A form that has only columns and tables, and leaves larger arrays as they are."""

    def form(array):
        if array.ndim == 2:
            return table({f"c{number}": each for number, each in enumerate(array.T)})
        return column(array) if array.ndim == 1 else array

    return form


def _wide(array):
    return array.astype({"f": np.float64, "i": np.int64}.get(array.dtype.kind, array.dtype))


FORMS = {
    "lists": np.ndarray.tolist,
    "a list of rows": list,
    "64 bits": _wide,
    "JAX": jnp.asarray,
    "Fortran order": np.asfortranarray,
    "a reversed view": lambda array: array[::-1].copy()[::-1],
    "the other byte order": lambda array: array.astype(array.dtype.newbyteorder()),
    "a masked array": np.ma.masked_invalid,
    "pandas": _table(pd.Series, pd.DataFrame),
    "nullable pandas": _table(
        lambda a: pd.Series(a).convert_dtypes(convert_integer=a.dtype.kind == "i"),
        lambda a: pd.DataFrame(a).convert_dtypes(convert_integer=False),
    ),
    "polars": _table(pl.Series, pl.DataFrame),
    "Arrow": _table(pa.array, pa.table),
    "xarray": xr.DataArray,
}


@relation(compiles=False)
def form_of_the_data(run, rng):
    return run.numbers(), run.but(form=FORMS[rng.choice(list(FORMS))]).numbers()


@relation(compiles=True)
def form_of_the_labels(run, rng):
    s, forms = run.setup, []

    def with_y(change, **changes):
        forms.append(run.changed("y", change).but(**changes))

    if s.kind not in ("amounts", "labels"):
        with_y(lambda y: y[..., None])
    if s.mask == "ignore":
        with_y(lambda y: np.where(y == s.ignored, np.nan, y), ignored=np.nan)
    if s.kind == "classes":
        with_y(np.float32)
        with_y(np.int8)
    if s.kind == "classes" and s.mask != "ignore" and s.augmentation not in f.WARPS:
        with_y(lambda y: np.eye(3, dtype=rng.choice(["f", "i", "?"]))[y])
    if s.kind in ("events", "labels") and s.augmentation != "mixup":
        with_y(np.int8 if s.mask == "ignore" else np.bool)
    if s.mask in ("positions", "rows"):
        forms.append(run.changed("known", np.uint8))
    if s.has_pixels:
        forms.append(run.changed("x", np.uint8))
    return run.numbers(), rng.choice(forms or [run.changed("y", np.float64)]).numbers()


@relation(lambda s: s.penalty in f.OF_GROUPS, compiles=False)
def names_of_groups(run, rng):
    names = [[-7, 0, 2**31 - 1], [5, 6, 900]]
    # A draw among the groups, or a discriminator's output, goes with their order.
    if run.setup.penalty not in ("mldg", "group_mixup", "dann") and run.setup.option != "balanced":
        names += [[9, -1, 4]]
        if run.setup.data != "sampler":
            names += [["north", "east", "south"], [2**40, 3, -(2**35)]]
    chosen = np.array(names[rng.integers(len(names))])
    return run.numbers(), run.changed("group", lambda group: chosen[group]).numbers()


# A warp fills in one class, and dropout can leave a tie, which the lower class wins.
@relation(
    lambda s: s.kind == "classes" and s.augmentation not in f.WARPS and "dropout" not in s.library,
    compiles=True,
)
def names_of_classes(run, rng):
    order = (2, 0, 1)  # the new class 0 is the old class 2
    new = np.argsort(order).astype(np.int32)
    got = run.changed("y", lambda y: np.where(y < 0, y, new[y])).but(class_order=order).numbers()
    got["predictions"] = np.asarray(got["predictions"])[..., new]
    for split in ("train", "valid") if "recall" in run.setup.metrics else ():
        got |= {f"{split}/recall/{old}": got[f"{split}/recall/{new[old]}"] for old in range(3)}
    return run.numbers(), got


# A source's random key derives from its name.
@relation(lambda s: not (s.is_random and s.penalty in ("on a source", "across")), compiles=True)
def names_of_keys_heads_and_parameters(run, rng):
    return run.numbers(), run.but(renamed=True).numbers()
