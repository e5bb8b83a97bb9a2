"""Put off Ctrl-C and SIGTERM until the run has been saved."""

import contextlib
import ctypes
import itertools
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax

_POLLS = itertools.count(1)  # the steps, as JAX's preemption service counts them


class Interrupt:
    """A request to save and stop.

    Attributes:
        requested: Whether the run should stop at its next boundary.
        signal: The signal that asked for it, here or in another process, or 0 if none did.
        asks_jax: Whether SIGTERM goes to JAX's preemption service, which must be polled.
    """

    requested = False
    signal = 0
    asks_jax = False

    def request(self, number: int = 0) -> None:
        self.requested = True
        self.signal = self.signal or number

    def poll(self) -> int:
        """Return ``signal``, after asking JAX if it has had one."""
        if self.asks_jax:
            from jax.experimental import multihost_utils

            if multihost_utils.reached_preemption_sync_point(next(_POLLS)):
                self.request(signal.SIGTERM)
        return self.signal

    def is_agreed(self, signals: Sequence[int]) -> bool:
        """Return whether to stop, given what ``poll`` has returned in each process."""
        if any(signals):
            self.request(max(signals))
        return any(signals) or (self.requested and not self.signal)


@contextlib.contextmanager
def deferred(enabled: bool, is_joint: bool = False) -> Iterator[Interrupt]:
    """Note the first signal, and send it again on leaving. A second one acts at once.

    The signal then has its usual effect, so a script does not go on with a half-trained model.
    A run of all processes, ``is_joint``, leaves SIGTERM to the handler of ``jax.distributed``. One
    of a single process cannot, since that service waits for every process to take a further step.
    """
    interrupt, earlier = Interrupt(), dict[signal.Signals, Any]()
    enabled &= threading.current_thread() is threading.main_thread()
    native = (
        _NativeHandler()
        if enabled and jax.distributed.is_initialized() and os.name == "posix"
        else None
    )
    interrupt.asks_jax = is_joint and native is not None and native.is_jaxs()

    def restore() -> None:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def handle(number: int, frame: Any) -> None:
        interrupt.request(number)
        restore()

    for number in [signal.SIGINT] + [signal.SIGTERM] * (not interrupt.asks_jax) if enabled else ():
        if signal.getsignal(number) != signal.SIG_IGN:
            earlier[number] = signal.signal(number, handle)
    try:
        yield interrupt
    finally:
        if interrupt.asks_jax and interrupt.signal == signal.SIGTERM:
            earlier[signal.SIGTERM] = signal.SIG_DFL  # JAX's handler would let the script go on
        restore()
        try:
            if interrupt.signal:
                signal.raise_signal(interrupt.signal)
        finally:
            if native and signal.SIGTERM in earlier:
                native.put_back()


class _NativeHandler:
    """SIGTERM's handler as the system has it. Python neither sees nor restores one set from C++."""

    def __init__(self) -> None:
        self._sigaction = ctypes.CDLL(None).sigaction
        self._saved = (ctypes.c_void_p * 64)()  # a struct sigaction, which begins with the handler
        self._sigaction(signal.SIGTERM, None, self._saved)

    def is_jaxs(self) -> bool:
        is_unseen = bool(self._saved[0]) and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        return is_unseen and jax.config.values["jax_enable_preemption_service"]

    def put_back(self) -> None:
        self._sigaction(signal.SIGTERM, self._saved, None)
