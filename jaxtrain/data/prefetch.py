"""Read an iterator ahead, in a thread."""

import contextlib
import queue
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

from jaxtrain.devices.threads import with_own_settings

T = TypeVar("T")

_END = object()
_WAIT_SECONDS = 0.25
_JOIN_SECONDS = 5.0  # a loader that hangs must not hang its caller's exit too


def prefetch(
    produce: Callable[[threading.Event], Iterator[T]], goes_on: Callable[[bool], bool] = bool
) -> Generator[T, None, None]:
    """Yield what ``produce(closed)`` yields, at most two items ahead. Its exception is re-raised.

    ``closed`` is set once nobody is listening, so that a slow producer can give up early. While
    waiting for an item, it asks ``goes_on(has_come)`` a few times a second, until that is true.
    """
    items: queue.Queue[tuple[Any, BaseException | None]] = queue.Queue(maxsize=1)
    closed = threading.Event()

    def work() -> None:
        error = None
        try:
            for item in produce(closed):
                if not closed.is_set():
                    items.put((item, None))
                if closed.is_set():
                    return
        except BaseException as raised:
            error = raised
        if not closed.is_set():
            items.put((_END, error))

    def waited() -> tuple[Any, BaseException | None]:
        arrived = None
        while True:
            with contextlib.suppress(queue.Empty):
                arrived = arrived or items.get(timeout=_WAIT_SECONDS)
            if goes_on(arrived is not None) and arrived:
                return arrived

    thread = threading.Thread(target=with_own_settings(work), name="jaxtrain-prefetch", daemon=True)
    thread.start()
    try:
        while True:
            item, error = waited()
            if error is not None:
                raise error
            if item is _END:
                return
            yield item
    finally:
        closed.set()
        if items.full():
            items.get()  # frees a producer that is waiting to put
        thread.join(_JOIN_SECONDS)
