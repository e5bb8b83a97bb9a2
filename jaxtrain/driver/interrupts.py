"""Put off Ctrl-C and SIGTERM until the run has been saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Interrupt:
    """A request to save and stop.

    Attributes:
        requested: Whether the run should stop at its next boundary.
        signal: The signal that asked for it, here or in another process, or 0 if none did.
    """

    requested = False
    signal = 0

    def request(self, number: int = 0) -> None:
        self.requested, self.signal = True, self.signal or number


@contextlib.contextmanager
def deferred(enabled: bool) -> Iterator[Interrupt]:
    """Note the first signal, and send it again on leaving. A second one acts at once.

    The signal then has its usual effect, so a script does not go on with a half-trained model.
    """
    interrupt, earlier = Interrupt(), dict[signal.Signals, Any]()

    def restore() -> None:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def handle(number: int, frame: Any) -> None:
        interrupt.request(number)
        restore()

    if enabled and threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:
                earlier[number] = signal.signal(number, handle)
    try:
        yield interrupt
    finally:
        restore()
        if interrupt.signal:
            signal.raise_signal(interrupt.signal)
