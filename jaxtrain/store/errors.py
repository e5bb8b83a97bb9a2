"""How the store refuses and fails."""

from typing import Any


class RunDirectoryError(ValueError):
    """A run directory is damaged, in use, too new, or from another set-up. It is left as it is.

    >>> issubclass(jt.RunDirectoryError, ValueError)
    True
    """


class SaveError(OSError):
    """A write failed, as on a full disk. What was saved before is intact.

    Attributes:
        result: When raised by ``fit``, the run as far as it got.

    >>> issubclass(jt.SaveError, OSError)
    True
    """

    result: Any = None
