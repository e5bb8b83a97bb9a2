"""A folder of named arrays, written and read by Orbax. All Orbax calls are here."""

import contextlib
import importlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxtrain.devices.hosts import ALONE, Hosts
from jaxtrain.store.errors import RunDirectoryError
from jaxtrain.store.location import Location

DRAFT = ".orbax-checkpoint-tmp"  # in the name of a local folder that is still being written
_MARKER = "commit_success.txt"

_ORBAX = threading.Lock()  # it numbers its operations globally, and two at once get mixed up
_IN_FLIGHT_BYTES = 2**26  # what is being written is a copy, so write little at a time


def import_orbax() -> None:
    """Call it before compiling what will be saved, and in every process.

    The import empties JAX's caches. At the first save it would have the step compiled again, and
    on CPUs a program compiled again by one process alone waits for ever in its collectives.
    """
    importlib.import_module("orbax.checkpoint")


def is_committed(path: Location) -> bool:
    """A bucket's folder fills file by file, so its name alone proves nothing."""
    return (path / _MARKER).is_file()


def looks_written(path: Location) -> bool:
    """Whether this is a folder from ``write``, or what a kill has left of one."""
    names = set(path.names())
    return bool(names & {"state", "_CHECKPOINT_METADATA", _MARKER}) if names else not path.is_file()


def remove(path: Location) -> None:
    """The marker goes first, so that what a kill leaves does not count as a checkpoint."""
    is_link = (
        path.absolute(follow_links=True) != path.parent.absolute(follow_links=True) / path.name
    )
    if not is_link:
        (path / _MARKER).remove()
    path.remove()


def write(path: Location, items: Mapping[str, Any], hosts: Hosts) -> None:
    """Each of ``hosts`` calls this, and writes its own shards."""
    import orbax.checkpoint as ocp

    if hosts.size == 1 and jax.process_index():
        raise RunDirectoryError(
            f"Process {jax.process_index()} trains on its own, but under jax.distributed Orbax "
            f"writes whole arrays only from process 0. Pass devices=jax.devices() for one joint "
            f"run, or leave out jax.distributed.initialize() for separate ones."
        )
    arguments = ocp.args.Composite(state=ocp.args.PyTreeSave(dict(items)))
    in_flight = max(_IN_FLIGHT_BYTES, *(2 + item.nbytes for item in items.values()))
    with _checkpointer(hosts, in_flight) as checkpointer, path.for_orbax() as plain:
        # Orbax refuses a folder that any process sees, even in a stale listing.
        checkpointer.save(plain, arguments, **{"force": True} if hosts.size > 1 else {})


def read(path: Location, shardings: Mapping[str, jax.sharding.Sharding | None]) -> dict[str, Any]:
    """The named items: each with its sharding, of which only this process's shards are read."""
    import orbax.checkpoint as ocp

    how = {
        name: ocp.ArrayRestoreArgs(sharding=each) if each else ocp.RestoreArgs(np.ndarray)
        for name, each in shardings.items()
    }
    wanted = ocp.args.PyTreeRestore(dict.fromkeys(how, 0), restore_args=how, partial_restore=True)
    with _checkpointer() as checkpointer, path.for_orbax() as plain:
        return checkpointer.restore(plain, ocp.args.Composite(state=wanted))["state"]


@contextlib.contextmanager
def _checkpointer(hosts: Hosts = ALONE, in_flight: int = _IN_FLIGHT_BYTES) -> Iterator[Any]:
    """Orbax's newer API always waits for every process under ``jax.distributed``."""
    import orbax.checkpoint as ocp

    own = jax.process_index()
    # Once the processes are named, Orbax's barriers are no collectives, and have a time limit.
    active = set(range(hosts.size)) if hosts.size > 1 else {own}
    processes = {"primary_host": min(active), "active_processes": active}
    shared = {"multiprocessing_options": ocp.options.MultiprocessingOptions(**processes)}
    options = {"use_compression": False, "save_concurrent_gb": in_flight / 1e9}
    arrays = ocp.PyTreeCheckpointHandler(**options, **shared)
    handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
    for arguments in (ocp.args.PyTreeSave, ocp.args.PyTreeRestore):
        handlers.add("state", arguments, arrays)
    parts = ocp.CompositeOptions(**shared)
    handler = ocp.CompositeCheckpointHandler(handler_registry=handlers, composite_options=parts)
    handler.save = hosts.sharing_failure(handler.save)  # or the others would wait at a barrier
    with _ORBAX, ocp.Checkpointer(handler, **shared) as checkpointer:
        yield checkpointer
