"""Keep a second run out of a directory.

Where the operating system has locks, one of them does it. Elsewhere a run holds a lease: a file
that it renews, and that others may remove once it is too old. This needs no atomic operation, only
listings that show every finished write.
"""

import contextlib
import os
import platform
import random
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from jaxtrain.store.errors import RunDirectoryError
from jaxtrain.store.location import Location

RENEW_SECONDS, EXPIRY_SECONDS = 10.0, 40.0


@contextlib.contextmanager
def locked(folder: Location) -> Iterator[Callable[[], None]]:
    """Hold the folder, and give a function that raises if it is held no longer."""
    folder.require_reachable()
    with contextlib.ExitStack() as stack:
        try:
            if system_lock := (folder / "lock").system_lock():
                stack.enter_context(system_lock)
            lease = None if system_lock else stack.enter_context(_Lease(folder).held())
        except BlockingIOError:
            raise RunDirectoryError(
                f"{folder} is locked: another process is using it. Wait for that run to end, or "
                f"use another run_dir."
            ) from None
        except OSError as error:
            raise RunDirectoryError(
                f"{folder} cannot be written to ({error}). Check the permissions and the storage. "
                f"To only read a run, use jt.load."
            ) from error
        yield lease.require if lease else lambda: None


class _Lease:
    """Its file is named ``<owner>.<number of renewals>``."""

    def __init__(self, folder: Location) -> None:
        self._folder, self._claims = folder, folder / ".jaxtrain-lock"
        self._owner, self._renewals, self._renewed = "", 0, 0.0
        self._renewing, self._ended = threading.RLock(), threading.Event()

    @contextlib.contextmanager
    def held(self) -> Iterator["_Lease"]:
        try:
            self._acquire()
            threading.Thread(target=self._keep, name="jaxtrain-lease", daemon=True).start()
            yield self
        finally:
            with self._renewing, contextlib.suppress(OSError):  # then it expires by itself
                self._ended.set()
                for name in self._claims.names():
                    if name.rpartition(".")[0] == self._owner:
                        (self._claims / name).remove()

    def require(self) -> None:
        """After a pause or an outage, find out whether another run has taken over."""
        with self._renewing:
            if time.time() - self._renewed > EXPIRY_SECONDS / 2:
                self._renew()

    def _acquire(self) -> None:
        """Claim, then list. Of two runs that do so at once, at least one sees the other.

        Another's claim may be a dead run's, so watch whether it is renewed or expires.
        """
        first: set[str] = set()
        while True:
            self._owner = f"{platform.node()}-{os.getpid()}-{uuid.uuid4().hex[:8]}"
            own, self._renewed = self._claim(0), time.time()
            own.write(b"jaxtrain")
            others = {name for name in self._claims.names() if name[0] != "."} - {own.name}
            if not others:
                return
            first = first or others
            now = own.modified() or 0
            own.remove()
            if any(not name.endswith(".0") for name in others - first):
                raise BlockingIOError
            for claim in (self._claims / name for name in others):
                if now - (claim.modified() or now) > EXPIRY_SECONDS:
                    claim.remove()
            time.sleep(random.SystemRandom().uniform(0, RENEW_SECONDS / 5))

    def _keep(self) -> None:
        with contextlib.suppress(RunDirectoryError):  # require says so, before the next write
            while not self._ended.wait(RENEW_SECONDS):
                with self._renewing, contextlib.suppress(OSError):
                    if not self._ended.is_set():
                        self._renew()

    def _renew(self) -> None:
        """Write a new claim and then remove the old one, so that another run always sees one."""
        old, began = self._claim(self._renewals), time.time()
        self._claim(self._renewals + 1).write(b"jaxtrain")
        if not old.is_file():
            raise RunDirectoryError(
                f"This run has lost its lock on {self._folder}: it was paused or cut off for over "
                f"{EXPIRY_SECONDS:.0f} seconds, and another run came to take over. It has stopped "
                f"writing. Once no other run is going, repeat the call."
            )
        self._renewals, self._renewed = self._renewals + 1, began
        old.remove()

    def _claim(self, renewals: int) -> Location:
        return self._claims / f"{self._owner}.{renewals}"
