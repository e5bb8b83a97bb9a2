"""Find the arrays of a batch on which no term or metric depends, from the traced program."""

import difflib
from collections.abc import Iterator

from jaxtrain.core.batch.rows import KNOWN_KEYS
from jaxtrain.core.pytrees import named_leaves
from jaxtrain.diagnose.findings import Finding
from jaxtrain.diagnose.trial import Trial
from jaxtrain.reweighting import Reweighting
from jaxtrain.setup.term_checks import TermChecks
from jaxtrain.setup.unread import Readers


def unread_arrays(
    trial: Trial, checks: TermChecks, reweight: Reweighting | None
) -> Iterator[Finding]:
    """Baselines share their data with methods that need ``group``, and ``y`` may go unused too."""
    paths, sources = list(named_leaves(trial.batch)), trial.programs.scorers.sources
    readers = Readers(trial.programs, checks, trial.state, trial.batch, reweight)
    read, unread = readers.read_paths(), []
    for path in paths:
        steps = path.split("/")
        key, *inner = steps[steps[0] in sources :]
        whole = path.removesuffix("/".join(["", *inner]))
        is_part = any(other.startswith(f"{whole}/") for other in read)
        is_optional = key in ("weight", "group") or (key in ("x", "y") and not is_part)
        if path in read or is_optional or any(step.startswith("_") for step in steps):
            continue
        # The program lacks the data checks, the fit of the preprocessing and reweight.
        source = steps[0] if steps[0] in sources else None
        if is_part or not readers.is_looked_up(key, source):
            unread.append(path)
    if unread:
        near = {
            path: difflib.get_close_matches(path.lower(), KNOWN_KEYS, 1, 0.75) for path in unread
        }
        hints = "".join(
            f" If {path!r} is meant as {a[0]!r}, rename it." for path, a in near.items() if a
        )
        yield Finding(
            "warning",
            "unread",
            None,
            f"No model, term or metric reads {', '.join(map(repr, unread))}.{hints} Leave out a "
            f"key that you do not need, or begin its name with '_'.",
        )
