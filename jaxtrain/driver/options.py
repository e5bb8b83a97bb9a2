"""The options of ``fit``, checked. Its docstring says what they mean."""

import dataclasses
import math
import os
import re
from collections.abc import Sequence

from jaxtrain.core.arguments import check_count, check_number
from jaxtrain.core.stopping import EarlyStopping
from jaxtrain.driver.callbacks.events import HOOKS, Callback, by_name
from jaxtrain.setup.datasets import SetupOptions
from jaxtrain.setup.validation import validation_sets


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Options(SetupOptions):
    epochs: int
    stop: EarlyStopping | None = None
    callbacks: Sequence[Callback] = ()
    gradients: bool | int = False
    run_dir: str | os.PathLike[str] | None = None
    checkpoint_every: int | None = None
    checkpoint_seconds: float = 60.0
    progress: bool = True
    allow_changes: bool = False
    stop_on: str = "valid"  # the validation set that early stopping watches by default
    validates_last_epoch: bool = False  # whatever ``valid.every_epochs`` is

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("epochs", self.epochs, least=0, most=2**63)
        if self.checkpoint_seconds not in (None, math.inf):
            check_number("checkpoint_seconds", self.checkpoint_seconds, 0)
        if not isinstance(self.gradients, bool):
            check_count("gradients", self.gradients)
        if self.checkpoint_every is not None:
            check_count("checkpoint_every", self.checkpoint_every)
            if self.run_dir is None:
                raise ValueError("checkpoint_every needs a run_dir to save to.")

    def last_epoch(self, steps: int | None) -> int:
        """Return the epoch in which the run ends, if each has so many steps."""
        if not (steps and self.max_steps):
            return self.epochs
        return min(self.epochs, math.ceil(self.max_steps / steps))

    def schedule(self) -> dict[str, str]:
        """All that decides what happens when, on which several processes must agree."""
        plan, named = self.valid, by_name(self.callbacks).values()
        names = "epochs", "max_steps", "max_rows", "checkpoint_every", "gradients", "stop"
        timing = [value for name, value in vars(plan).items() if name != "data"]
        facts = {n: getattr(self, n) for n in (*names, "allow_changes", "keep_on_device")} | {
            "whether there is a run_dir": self.run_dir is not None,
            "callbacks": [[c.every, c.writes, *(h for h in HOOKS if getattr(c, h))] for c in named],
            "valid": [list(validation_sets(plan)), *timing],
        }
        return {name: re.sub(" at 0x\\w+", "", str(value)) for name, value in facts.items()}
