"""Choose the feed that suits a data set."""

from typing import Any, TypeAlias

import jax

from jaxtrain.core.batch import as_batch, scattered
from jaxtrain.core.checks import DataError
from jaxtrain.core.columns import Columns, matching_columns
from jaxtrain.data.arrays import ArrayFeed
from jaxtrain.data.joint_stream import JointStreamFeed
from jaxtrain.data.site import Site
from jaxtrain.data.stream import StreamFeed, is_stream

Feed: TypeAlias = ArrayFeed | StreamFeed


def open_feed(
    data: Any,
    place: str,
    batch_size: int | None,
    columns: Columns,
    site: Site,
    *,
    missing_targets: bool = False,
    key: jax.Array | None = None,
    max_rows: int | None = None,
    on_device: bool | None = None,
    balanced: bool = False,
) -> Feed:
    """``place`` names the data in messages. Arrays are shuffled by ``key``, if there is one."""
    if is_stream(data):
        kind = StreamFeed if site.hosts.size == 1 else JointStreamFeed
        return kind(data, place, columns, site, missing_targets)
    try:
        with site.placement.inactive():
            rows = site.on_host(as_batch(data), place)
        columns = matching_columns(data, columns)
    except DataError as error:
        raise error.moved(error.row, place) from None
    except (TypeError, ValueError) as error:
        error.add_note(f"This is in {place}.")
        raise
    site.hosts.require_same({f"the columns of {place}": columns}, "Put them in one order.")
    rows, own_rows = site.hosts.pool(rows, place)
    rows = rows if max_rows is None else scattered(rows, max_rows)
    return ArrayFeed(rows, own_rows, place, columns, site, batch_size, key, on_device, balanced)
