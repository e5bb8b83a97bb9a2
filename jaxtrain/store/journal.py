"""A table kept as JSON lines, which only grows. A checkpoint notes how much of it counts.

Where a file cannot be appended to, the table is cut into parts, so that a write costs the same
however long the table is. The first is ``<name>.jsonl``. Each further one is named after the number
of bytes before it, so a reader needs no listing and can miss no row in between.
"""

import json
import math
import zlib
from typing import Any

from jaxtrain.store.errors import RunDirectoryError
from jaxtrain.store.location import Location

Row = dict[str, float]

_PART_BYTES = 2**16


class Journal:
    """Rows gather in ``waiting``, and ``flush`` writes them together."""

    def __init__(self, folder: Location, name: str) -> None:
        self._folder, self._name = folder, name
        self.file, self.waiting = self._part(0), list[Row]()
        self.mark = self._before_last = [0, 0]  # the length and the checksum of what is written
        self._start, self._last = 0, self.file  # the last part

    def read(self, mark: list[int], *, beyond: bool = False) -> list[Row]:
        """The rows up to ``mark``; with ``beyond``, also the whole lines written since."""
        length, checksum = mark
        content = b"".join(self._parts().values())
        if len(content) < length or zlib.crc32(content[:length]) != checksum:
            raise RunDirectoryError(
                f"{self.file} is damaged: it is not what the checkpoint recorded. Restore it from "
                f"a copy, or use another run_dir."
            )
        rows = [_decode(line) for line in content[:length].splitlines()]
        for line in content[length:].splitlines() if beyond else ():
            try:
                rows.append(_decode(line))
            except ValueError:  # cut short by a kill, or still being written
                break
        return rows

    def rewind(self, mark: list[int]) -> None:
        """Drop the rows after ``mark``: the run is about to make them again."""
        starts = list(self._parts()) or [0]
        while starts[-1] >= max(mark[0], 1):  # the last first, so that a kill leaves no gap
            self._part(starts.pop()).remove()
        self.mark, self._start, self._last = mark, starts[-1], self._part(starts[-1])
        self._last.truncate(mark[0] - self._start)

    def flush(self) -> None:
        if not self.waiting:
            return
        lines = _lines(self.waiting)
        length, checksum = self.mark
        if length - self._start >= _PART_BYTES and not self.file.appends_in_place:
            self._start, self._last = length, self._part(length)
        self._append(lines)
        cut = lines.rfind(b"\n", 0, -1) + 1
        self._before_last = [length + cut, zlib.crc32(lines[:cut], checksum)]
        self.mark = [length + len(lines), zlib.crc32(lines[cut:], self._before_last[1])]
        self.waiting = []

    def replace_last(self, row: Row) -> None:
        """Replace the last row, which must have been added since the last checkpoint."""
        if not self.waiting:
            self._append(b"")  # so as to cut off nobody else's lines
            self._last.truncate(self._before_last[0] - self._start)
            self.mark = self._before_last
        self.waiting[-1:] = [row]

    def sync(self) -> None:
        self._last.sync()

    def _append(self, lines: bytes) -> None:
        if not self._last.append(lines, self.mark[0] - self._start):
            raise RunDirectoryError(
                f"Something else has written to {self._last}, which belongs to the run. Move the "
                f"added lines to another file, make the other writer use that file, and repeat the "
                f"call."
            )

    def _part(self, start: int) -> Location:
        return self._folder / (
            f"{self._name}_{start:012}.jsonl" if start else f"{self._name}.jsonl"
        )

    def _parts(self) -> dict[int, bytes]:
        parts, start = {}, 0
        while content := self._part(start).content():
            parts[start], start = content, start + len(content)
        return parts


def _lines(rows: list[Row]) -> bytes:
    """Encode all rows in one call, which takes half the time of a call for each."""
    try:
        text = json.dumps(rows, allow_nan=False, separators=("\n", ": "))
    except ValueError:
        return _lines([{name: _encode(value) for name, value in row.items()} for row in rows])
    # A line break now comes before each row and each name, and JSON has none within a name.
    return (text[1:-1].replace('\n"', ', "') + "\n" * bool(rows)).encode()


def _encode(value: float) -> Any:
    """Strict JSON has no NaN or infinity: they become null, "inf" and "-inf"."""
    if math.isnan(value):
        return None
    return value if math.isfinite(value) else str(value)


def _decode(line: bytes) -> Row:
    return {
        name: math.nan if value is None else float(value) if isinstance(value, str) else value
        for name, value in json.loads(line).items()
    }
