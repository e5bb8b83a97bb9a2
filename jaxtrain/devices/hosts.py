"""The processes that take part in a run, and the little that they tell each other.

Every message goes through ``exchange``. A process that fails sends its error in place of its next
message, so the others fail too instead of waiting. For that, an exchange must come between any
work that can fail in one process alone and the next computation that needs them all.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxtrain.core.batch.rows import Batch, row_count
from jaxtrain.core.pytrees import checksum, named_leaves, total_bytes

T = TypeVar("T")

MAX_POOLED_BYTES = 2**32
_SHORT = 256  # bytes of a message that need only one collective


class PeerError(RuntimeError):
    """Another process of a multi-process run failed. The message quotes that process's error.

    >>> issubclass(jt.PeerError, RuntimeError)
    True
    """


class Hosts(NamedTuple):
    """The number of processes in a run, and which one this is. A single one sends nothing."""

    size: int = 1
    rank: int = 0

    @classmethod
    def of(cls, mesh: jax.sharding.Mesh | None) -> "Hosts":
        if mesh is None or (not mesh.is_multi_process and mesh.local_devices):
            return cls()
        if len({device.process_index for device in mesh.devices.flat}) < jax.process_count():
            raise ValueError(
                "devices must come from every process, as jax.devices() do, or only from this "
                "one, as jax.local_devices() do."
            )
        return cls(jax.process_count(), jax.process_index())

    @property
    def leads(self) -> bool:
        """Whether this process writes the run's files and shows its progress."""
        return self.rank == 0

    def exchange(self, value: T = None) -> list[T]:  # type: ignore[assignment]
        """Every process's ``value``, which is JSON, in their order. It also waits for them all."""
        if self.size == 1:
            return [value]
        messages = _all_messages({"value": value})
        for rank, message in enumerate(messages):
            if "error" in message:
                raise PeerError(f"Process {rank} failed with {message['error']}")
        return [message["value"] for message in messages]

    def from_first(self, decide: Callable[[], T]) -> T:
        """Return the JSON value of ``decide``, which only the first process calls.

        Shared folders cache what they have seen, so processes that each looked could disagree.
        """
        if self.size == 1:
            return decide()
        from jax.experimental import multihost_utils

        text = json.dumps(decide()).encode() if self.leads else b""
        length = self.exchange(len(text))[0]
        padded = text.ljust(max(_SHORT, 2 ** length.bit_length()))  # few shapes, few compilations
        with jax.set_mesh(None):  # not an exchange, which would hold a copy for each process
            sent = multihost_utils.broadcast_one_to_all(np.frombuffer(padded, np.uint8))
        return json.loads(np.asarray(sent, np.uint8).tobytes())

    def require_same(self, facts: dict[str, Any], repair: str) -> None:
        first, *others = self.exchange(facts)
        for rank, other in enumerate(others, start=1):
            for name in first | other:
                if first.get(name) != other.get(name):
                    raise ValueError(
                        f"The processes differ in {name}: process 0 has {first.get(name)} and "
                        f"process {rank} has {other.get(name)}. {repair}"
                    )

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        try:
            yield
            self.exchange()
        except BaseException as error:
            if self.size > 1 and not _is_known_to_all(error):
                with contextlib.suppress(jax.errors.JaxRuntimeError):
                    _all_messages({"error": f"{type(error).__name__}: {error}"[:2000]})
            raise

    def sharing_failure(self, fn: Callable[..., None]) -> Callable[..., None]:
        """Make ``fn`` fail in all processes if it fails in one, so that none waits at a barrier."""

        def shared(*arguments: Any, **options: Any) -> None:
            try:
                with self.failing_together():
                    fn(*arguments, **options)
            except Exception as error:
                if _is_known_to_all(error):
                    raise
                raise PeerError(f"Process {self.rank} failed with {error}") from error

        return shared if self.size > 1 else fn

    def pool(self, batch: Batch, title: str) -> tuple[Batch, slice]:
        """The rows of all processes in their order, and where this one's are among them.

        If they all hold the very same rows, those count once.
        """
        if self.size == 1:
            return batch, slice(None)
        batch = jax.tree.map(np.ascontiguousarray, batch)
        layout = {key: [a.dtype.name, *a.shape[1:]] for key, a in named_leaves(batch).items()}
        self.require_same(
            {f"the arrays of {title}": layout}, "Give them the same types and widths."
        )
        own = [row_count(batch), total_bytes(batch), checksum(batch)]
        rows, sizes, sums = zip(*self.exchange(own), strict=True)
        if len(set(zip(rows, sums, strict=True))) == 1:
            return batch, slice(None)
        if self.size * max(sizes) > MAX_POOLED_BYTES:
            raise ValueError(
                f"Every process keeps a copy of the arrays of all processes, and those of {title} "
                f"come to more than {MAX_POOLED_BYTES // 2**30} GiB. Pass each process's batches "
                f"as a stream."
            )

        def pooled(leaf: np.ndarray) -> np.ndarray:
            padded = np.pad(leaf, [(0, max(rows) - len(leaf))] + [(0, 0)] * (leaf.ndim - 1))
            return np.concatenate([a[:n] for a, n in zip(stacked(padded), rows, strict=True)])

        start = sum(rows[: self.rank])
        return jax.tree.map(pooled, batch), slice(start, start + rows[self.rank])


ALONE = Hosts()


def stacked(array: np.ndarray) -> np.ndarray:
    """Gather ``[processes, ...]``. It is sent as bytes, since JAX would narrow 64-bit numbers."""
    from jax.experimental import multihost_utils

    with jax.set_mesh(None):
        raw = multihost_utils.process_allgather(np.frombuffer(array.tobytes(), np.uint8))
    return raw.view(array.dtype).reshape(len(raw), *array.shape)


def _is_known_to_all(error: BaseException) -> bool:
    """Whether it is a broken connection, or another process's error or a consequence of one."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, PeerError):
        cause = cause.__cause__
    return cause is not None or isinstance(error, jax.errors.JaxRuntimeError)


def _all_messages(message: dict[str, Any]) -> list[dict[str, Any]]:
    text = json.dumps(message).encode()
    text = b"%010d" % len(text) + text
    heads = stacked(np.frombuffer(text[:_SHORT].ljust(_SHORT), np.uint8))
    longest = 10 + max(int(head[:10].tobytes()) for head in heads)
    texts = heads if longest <= _SHORT else stacked(np.frombuffer(text.ljust(longest), np.uint8))
    return [json.loads(text[10:].tobytes()) for text in texts]
