"""The library's warning, which points at the line of the user's code that led to it."""

import contextvars
import sys
import traceback
import warnings
from typing import Any, NamedTuple

_PLUMBING = ("jaxtrain", "contextlib", "threading", "concurrent")


class TrainingWarning(UserWarning):
    """A warning about a result that is right, but about which you would want to know something.

    A set-up that would give a wrong result raises an error instead.

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", jt.TrainingWarning)
    """


class Caller(NamedTuple):
    filename: str
    line: int
    module_globals: dict[str, Any]


# Our own threads have no frame of the user's, so they are told who started them.
THREAD_CALLER: contextvars.ContextVar[Caller] = contextvars.ContextVar("caller")


def caller() -> Caller:
    """Return the line from which the user's code called the library."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _PLUMBING:
            return Caller(frame.f_code.co_filename, line, frame.f_globals)
    return THREAD_CALLER.get(Caller("<unknown>", 0, {}))


def warn(message: str) -> None:
    filename, line, names = caller()
    module, shown = names.get("__name__", ""), names.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, TrainingWarning, filename, line, module, shown)
