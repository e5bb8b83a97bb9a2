"""Show a run's progress on standard error: a bar for a person, a few lines for a log."""

import sys
import time
from collections.abc import Mapping
from typing import Any

from jaxtrain.data.position import Position

_FIRST_LINES = 100  # each of so many epochs has a line, and later ones at most one a second


class Progress:
    def __init__(self, enabled: bool, epochs: int, max_steps: int | None) -> None:
        self._enabled, self._epochs, self._max_steps = enabled, epochs, max_steps
        self._interactive = enabled and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        self._bar: Any = None
        self._lines, self._shown_at = 0, 0.0
        self._unshown: Mapping[str, float] | None = None

    def steps(self, position: Position, batch: int, per_epoch: int | None) -> None:
        """``batch`` steps of the latest epoch are over."""
        done, epoch = position.steps, position.epoch
        if not self._interactive:
            return
        if self._bar is None:  # only now, so that compilation does not distort the time left
            from tqdm import tqdm

            self._bar = tqdm(initial=done, unit="step", dynamic_ncols=True, miniters=0)
        ends = [
            self._max_steps,
            per_epoch and done - batch + (self._epochs - epoch + 1) * per_epoch,
        ]
        self._bar.total = min((end for end in ends if end), default=None)
        self._bar.set_description_str(f"epoch {epoch}/{self._epochs}", refresh=False)
        self._bar.update(done - self._bar.n)

    def epoch(self, row: Mapping[str, float]) -> None:
        self._unshown = row if self._enabled else None
        if self._lines < _FIRST_LINES or time.perf_counter() - self._shown_at >= 1:
            self._show()

    def note(self, line: str) -> None:
        if self._enabled:
            self.close()
            print(line, file=sys.stderr, flush=True)

    def close(self) -> None:
        self._show()
        if self._bar is not None:
            self._bar.close()

    def _show(self) -> None:
        if (row := self._unshown) is None:
            return
        self._unshown, self._lines, self._shown_at = None, self._lines + 1, time.perf_counter()
        row = {name: value for name, value in row.items() if not name.startswith("learning_rate/")}
        if self._bar is not None:
            # A bar has little room: validation first, and no weights.
            names = sorted((n for n in row if "/" in n), key=lambda n: n.startswith("train/"))
            shown = {name: row[name] for name in names if not name.startswith("mu/")}
            self._bar.set_postfix_str(format_values(shown, digits=3), refresh=False)
        else:
            values = format_values({name: value for name, value in row.items() if "/" in name})
            self.note(f"epoch {row['epoch']}/{self._epochs}  {row['seconds']:.2f}s  {values}")


def format_values(values: Mapping[str, float], digits: int = 4) -> str:
    return "  ".join(f"{name}={value:.{digits}g}" for name, value in values.items())
