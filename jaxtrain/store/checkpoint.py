"""One checkpoint: named arrays with their checksums, and a JSON record.

Its items are ``index``, which lists the arrays and holds the record; ``small``, the bytes of all
small arrays; and each other array under a number, since users' names are no safe paths.
A file ``outcome.json`` beside them, if there is one, says how the run ended after this was saved.
"""

import contextlib
import hashlib
import json
import math
import os
import threading
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.pytrees import PyTree, is_key, is_large, key_as_numbers, named_leaves, shapes_of
from jaxtrain.devices.checksums import array_checksums
from jaxtrain.devices.hosts import ALONE, Hosts, PeerError
from jaxtrain.store import items, migrations
from jaxtrain.store.errors import RunDirectoryError
from jaxtrain.store.files import write_json
from jaxtrain.store.location import Location

FORMAT = 3

_OUTCOME = "outcome.json"
_SHARING = threading.Lock()  # a study's members store one base
# What Orbax and TensorStore say of a file that is missing, cut short or garbled.
_EVIDENCE = ("DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE", "Invalid JSON")
_STALE_SECONDS = 90.0  # by default, NFS believes for up to 60 that a file is missing
_GONE = "A run that is still training removes its old checkpoints, so try again."


class Repairs(NamedTuple):
    """What to advise if a checkpoint is damaged, and if its frozen arrays are damaged or gone."""

    own: str
    frozen: str = "Restore that folder from a copy."


class Entry(NamedTuple):
    """An array in the index."""

    dtype: str
    shape: list[int]
    checksum: int
    item: str
    offset: int | None = None  # within the item ``small``
    is_byte_sum: bool = False  # not a CRC-32, as for what format 2 wrote in shards
    folder: str = "."  # of the checkpoint that holds it, from this one


class Checkpoint(NamedTuple):
    """Arrays are read and verified when they are asked for."""

    path: Location
    entries: dict[str, Entry]
    record: dict[str, Any]
    repairs: Repairs
    format: int = FORMAT
    derived: Mapping[str, np.ndarray] = MappingProxyType({})  # by a migration, by their items
    hosts: Hosts = ALONE  # that read it together

    def under(self, prefix: str) -> dict[str, np.ndarray]:
        """The arrays of one subtree, by their paths within it."""
        return self._read(self._entries(prefix), {})

    def names(self, prefix: str) -> set[str]:
        return set(self._entries(prefix))

    def _require_layout(self, prefix: str, template: PyTree) -> None:
        saved = {name: (e.dtype, tuple(e.shape)) for name, e in self._entries(prefix).items()}
        shapes = named_leaves(jax.eval_shape(lambda t: jax.tree.map(key_as_numbers, t), template))
        wanted = {name: (leaf.dtype.name, leaf.shape) for name, leaf in shapes.items()}
        for name in saved | wanted:
            if (then := saved.get(name)) != (now := wanted.get(name)):
                raise RunDirectoryError(
                    f"The set-up has changed: the array '{prefix}/{name}' is {_describe(then)} in "
                    f"the saved run and {_describe(now)} now. Use the same model, optimizer and "
                    f"options as the saved run, or another run_dir."
                )

    def restore(self, prefix: str, template: PyTree) -> PyTree:
        """``template`` with the saved values. Another layout is refused.

        They are on the host, unless the template's are split among devices. A frozen array that
        the template already holds is not read again.
        """
        if self.format < FORMAT:
            return self._upgraded_under(prefix, template).restore(prefix, template)
        self._require_layout(prefix, template)
        entries, leaves = self._entries(prefix), named_leaves(template)
        # A sum of bytes does not tell an array from its transpose.
        apart = {n: leaves[n] for n, e in entries.items() if e.folder != "." and not e.is_byte_sum}
        sums = dict(zip(apart, array_checksums(apart.values()), strict=True))
        held = {name: leaf for name, leaf in apart.items() if sums[name] == entries[name].checksum}
        shardings = {name: leaf.sharding for name, leaf in leaves.items() if _is_split(leaf)}
        arrays = held | self._read({n: e for n, e in entries.items() if n not in held}, shardings)
        values = [
            jax.random.wrap_key_data(jnp.asarray(arrays[name]), impl=jax.random.key_impl(leaf))
            if is_key(leaf)
            else arrays[name]
            for name, leaf in leaves.items()
        ]
        return jax.tree.unflatten(jax.tree.structure(template), values)

    def _upgraded_under(self, prefix: str, template: PyTree) -> "Checkpoint":
        """Give the arrays that an older format had elsewhere their present paths and types."""
        entries, derived = dict(self.entries), dict(self.derived)

        def read(path: str) -> np.ndarray | None:
            return self._read({path: entries.pop(path)}, {})[path] if path in entries else None

        for name, like in named_leaves(template).items():
            like = like if hasattr(like, "dtype") else jnp.asarray(like)
            path = f"{prefix}/{name}".removesuffix("/")
            is_as_stored = path in entries and (
                is_key(like) or entries[path].dtype == shapes_of(like).dtype.name
            )
            array = None if is_as_stored else migrations.upgraded_array(path, like, read)
            if array is not None:
                entries[path], derived[path] = _derived_entry(path, array), array
        return self._replace(entries=entries, derived=derived, format=FORMAT)

    def lacks_frozen(self) -> bool:
        """Whether a folder of frozen arrays that it refers to is gone."""

        def is_gone(folder: str) -> bool:
            self._holder(folder).require_reachable()
            return not items.is_committed(self._holder(folder))

        folders = {entry.folder for entry in self.entries.values()} - {"."}
        return self.hosts.from_first(lambda: any(map(is_gone, folders)))

    def _holder(self, folder: str) -> Location:
        """The run may have been opened through a link, such as one to a study's best member."""
        named, real = self.path / folder, self.path.absolute(follow_links=True) / folder
        return real if real != named and not named.names() and real.names() else named

    def _entries(self, prefix: str) -> dict[str, Entry]:
        return {
            name[len(prefix) + 1 :]: entry
            for name, entry in self.entries.items()
            if f"{name}/".startswith(f"{prefix}/")
        }

    def _read(self, entries: Mapping[str, Entry], shardings: Mapping[str, Any]) -> dict[str, Any]:
        arrays = {
            n: np.empty(e.shape, jnp.dtype(e.dtype)) for n, e in entries.items() if 0 in e.shape
        }
        arrays |= {n: self.derived[e.item] for n, e in entries.items() if e.item in self.derived}
        for folder in sorted({entry.folder for entry in entries.values()}):
            here = {n: e for n, e in entries.items() if e.folder == folder and n not in arrays}
            if not here:
                continue
            path = self._holder(folder)
            wanted = {
                e.item: shardings.get(n) if e.offset is None else None for n, e in here.items()
            }
            with _reading(path, self.repairs, folder != ".", self.hosts):
                _await_commit(path, self.hosts)
                stored = items.read(path, wanted)
                for name, entry in here.items():
                    arrays[name] = _unpacked(stored[entry.item], entry)
                    if _checksum(arrays[name], entry.is_byte_sum) != entry.checksum:
                        raise _Mismatch(f"the array {name!r} fails its checksum")
        return {name: arrays[name] for name in entries}


def write(
    path: Location,
    tree: PyTree,
    record: Mapping[str, Any],
    frozen: Mapping[int, Entry] | None = None,
    hosts: Hosts = ALONE,
) -> list[Entry]:
    """Write a checkpoint, read its index back, and return its entries.

    ``frozen`` is from ``write_once``. All of ``hosts`` call this, and write their own shards.
    """
    known = dict(frozen or {})
    stored = dict[str, Any]()
    small = bytearray()
    listing = []
    for name, leaf in (leaves := named_leaves(tree)).items():
        if id(leaf) not in known:  # the best model may be the live one
            # Orbax copies a NumPy array first, but takes no JAX array of one process of several.
            split = _is_split(leaf)
            as_it_is = split or (jax.process_count() == 1 and is_large(leaf))
            array = key_as_numbers(leaf) if as_it_is else np.asarray(key_as_numbers(leaf))
            entry = Entry(array.dtype.name, list(array.shape), _checksum(array), "small")
            if split or is_large(array):
                known[id(leaf)] = entry._replace(item=str(len(stored)))
                stored[str(len(stored))] = array
            else:
                known[id(leaf)] = entry._replace(offset=len(small))
                small += array.tobytes()
        listing.append([name, *known[id(leaf)]])
    text = json.dumps({"format": FORMAT, "arrays": listing, "record": record}).encode()
    stored["index"] = np.frombuffer(zlib.crc32(text).to_bytes(4, "little") + text, np.uint8)
    stored |= {"small": np.frombuffer(small, np.uint8)} if small else {}
    hosts.from_first(path.require_reachable)
    items.write(path, stored, hosts)
    hosts.from_first(lambda: _read_back(path))
    return [known[id(leaf)] for leaf in leaves.values()]


def write_once(
    folder: Location, beside: Location, arrays: Sequence[Any], hosts: Hosts = ALONE
) -> dict[int, Entry]:
    """Store arrays in ``folder`` under a name made from their values, unless they are there.

    It gives their entries by ``id``, for the checkpoints in ``beside``. Keep the arrays alive.
    """
    if not arrays:
        return {}
    contents = [(a.dtype.name, a.shape, _checksum(a)) for a in arrays]
    path = folder / hashlib.blake2s(repr(contents).encode(), digest_size=8).hexdigest()

    def listing() -> list[list[Any]] | None:
        """Clear away what is unfinished or damaged, since the arrays are at hand."""
        try:
            return migrations.upgraded_listing(_index(path, Repairs(""), is_frozen=True))
        except RunDirectoryError as error:
            if not _shows_damage(error.__cause__):
                raise
        items.remove(path)
        return None

    with _SHARING:
        known = hosts.from_first(listing)
        entries = [Entry(*e) for _, *e in known] if known else write(path, arrays, {}, hosts=hosts)
    relative = Path(os.path.relpath(path.path, (beside / "any").path)).as_posix()
    return {id(a): e._replace(folder=relative) for a, e in zip(arrays, entries, strict=True)}


def read(path: Location, repairs: Repairs, hosts: Hosts = ALONE) -> Checkpoint:
    """All of ``hosts`` call this, and get the index as the first of them reads it."""

    def amended() -> dict[str, Any]:
        index = _index(path, repairs)
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):  # it is not essential
            index["record"]["outcome"] |= json.loads((path / _OUTCOME).read())
        return index

    index = hosts.from_first(amended)
    entries = {name: Entry(*rest) for name, *rest in migrations.upgraded_listing(index)}
    return Checkpoint(path, entries, index["record"], repairs, index["format"], hosts=hosts)


def upgraded(saved: Checkpoint, setup: Mapping[str, Any]) -> Checkpoint:
    """Return a run's checkpoint of an older format as the present one would have it."""
    record = migrations.upgraded_record(saved.record, setup, saved.under)
    arrays = migrations.evaluated_arrays(record, saved.names("state/opt_state"), saved.under)
    derived = {f"evaluated/{name}".removesuffix("/"): array for name, array in arrays.items()}
    entries = {name: _derived_entry(name, array) for name, array in derived.items()}
    record["outcome"] |= {"model": "evaluated"} if derived else {}
    return saved._replace(record=record, entries=saved.entries | entries, derived=derived)


def amend_outcome(path: Location, changes: Mapping[str, Any]) -> None:
    """Change how a checkpoint says that its run ended, without writing its arrays again."""
    write_json(path / _OUTCOME, changes)


def check_format(version: int, path: Location, newest: int = FORMAT) -> None:
    if version > newest:
        raise RunDirectoryError(
            f"{path} has format version {version}, newer than the {newest} that this jaxtrain "
            f"reads. Upgrade jaxtrain."
        )


class _Mismatch(Exception):
    """Evidence of damage that we found ourselves."""


def _index(path: Location, repairs: Repairs, is_frozen: bool = False) -> dict[str, Any]:
    with _reading(path, repairs, is_frozen):
        _await_commit(path, ALONE)
        raw = items.read(path, {"index": None})["index"].tobytes()
        if zlib.crc32(raw[4:]).to_bytes(4, "little") != raw[:4]:
            raise _Mismatch("its index fails its checksum")
    index = json.loads(raw[4:])
    check_format(index["format"], path)
    return index


def _read_back(path: Location) -> None:
    try:
        _index(path, Repairs(""))
    except RunDirectoryError as error:
        with contextlib.suppress(OSError):
            items.remove(path)
        raise OSError(
            f"what was written cannot be read back: {error.__cause__ or error}"
        ) from error


def _await_commit(path: Location, hosts: Hosts) -> None:
    """The first process says whether the folder is whole. The others wait until they see it too."""
    if not hosts.from_first(lambda: items.is_committed(path)):
        raise _Mismatch("it has no commit marker")
    deadline = time.monotonic() + _STALE_SECONDS
    while not hosts.leads and not items.is_committed(path):
        if time.monotonic() > deadline:
            raise TimeoutError(f"it did not appear there within {_STALE_SECONDS:.0f} seconds")
        time.sleep(0.2)


@contextlib.contextmanager
def _reading(
    path: Location, repairs: Repairs, is_frozen: bool, hosts: Hosts = ALONE
) -> Iterator[None]:
    """Call it damage only on evidence, and in the first process: the advice is to delete."""
    try:
        yield
    except (MemoryError, PeerError):
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0][:200]
        if not hosts.leads:
            message = (
                f"could not be read by process {hosts.rank} ({cause}). Unless process 0 finds it "
                f"damaged, keep it: put run_dir on storage that all processes share, and try again."
            )
        elif not _shows_damage(error):
            message = (
                f"could not be read ({cause}). Nothing shows that it is damaged, so keep it: "
                f"check the permissions and the storage, and try again."
            )
        elif path.names():
            message = f"is damaged ({cause}). {repairs.frozen if is_frozen else repairs.own}"
        else:
            path.require_reachable()
            message = f"is gone. {repairs.frozen if is_frozen else _GONE}"
        what = "folder of frozen arrays" if is_frozen else "checkpoint"
        raise RunDirectoryError(f"The {what} {path} {message}") from error


def _shows_damage(error: BaseException | None) -> bool:
    if error is None:
        return False
    kinds = _Mismatch | FileNotFoundError | json.JSONDecodeError | UnicodeDecodeError
    is_said = any(words in str(error) for words in _EVIDENCE)
    return isinstance(error, kinds) or is_said or _shows_damage(error.__cause__)


def _unpacked(item: Any, entry: Entry) -> Any:
    if entry.offset is None:
        return item
    count, dtype = math.prod(entry.shape), jnp.dtype(entry.dtype)
    return np.frombuffer(item, dtype, count, entry.offset).reshape(entry.shape).copy()


def _is_split(leaf: Any) -> bool:
    """Whether it is written and read in shards."""
    if not isinstance(leaf, jax.Array) or leaf.sharding.is_fully_replicated:
        return False
    return jax.process_count() == 1 or not leaf.sharding.is_fully_addressable


def _checksum(array: Any, is_byte_sum: bool = False) -> int:
    if not is_byte_sum:
        return array_checksums([array])[0]
    hosts, parts = ALONE, [array]
    if _is_split(array):
        hosts = Hosts(jax.process_count(), jax.process_index())
        parts = [shard.data for shard in array.addressable_shards if shard.replica_id == 0]
    own = sum(int(np.ascontiguousarray(part).view(np.uint8).sum(dtype=np.uint64)) for part in parts)
    return sum(hosts.exchange(own)) % 2**32


def _derived_entry(path: str, array: np.ndarray) -> Entry:
    return Entry(array.dtype.name, list(array.shape), 0, path)


def _describe(layout: tuple[str, tuple[int, ...]] | None) -> str:
    return "absent" if layout is None else "{} of shape {}".format(*layout)
