"""Writing and following `metrics.jsonl`."""

import json
import os
from collections.abc import Mapping

from raytrain.storage import StoragePath

Row = dict[str, float]


class MetricsWriter:
    def __init__(self, file: StoragePath, last_step: int) -> None:
        """Continue the file after `last_step`: later rows belong to steps that will be trained again."""
        self.file = file
        content = file.read_if_there()
        end = content.rfind(b"\n") + 1
        while end:
            start = content.rfind(b"\n", 0, end - 1) + 1
            row = _parsed(content[start:end])
            if row and row["step"] <= last_step:
                break
            end = start
        # An object cannot be appended to, so its content is kept here, and `make_durable` uploads it whole.
        self._content = bytearray(b"" if file.is_local else content[:end])
        if file.is_local:
            with open(file.path, "ab") as opened:
                opened.truncate(end)
        else:
            self.make_durable()

    def append(self, row: Mapping[str, float]) -> None:
        line = json.dumps(row).encode() + b"\n"
        if self.file.is_local:
            with open(self.file.path, "ab") as opened:
                opened.write(line)
        else:
            self._content += line

    def make_durable(self) -> None:
        if self.file.is_local:
            with open(self.file.path, "ab") as opened:
                os.fsync(opened.fileno())
        else:
            self.file.write(bytes(self._content))


class MetricsTail:
    """Returns each step's row once, in order, even though a restart cuts the file back and writes steps again.

    With `repeats`, it returns all rows anew after such a cut.
    """

    def __init__(self, file: StoragePath, after_step: int = 0, repeats: bool = False) -> None:
        self.file, self.last_step, self.repeats = file, after_step, repeats
        self._start, self._last_line = 0, b""

    def new_rows(self) -> list[Row]:
        content = self.file.read_if_there(self._start)
        if not content.startswith(self._last_line):
            self._start, self._last_line = 0, b""
            content = self.file.read_if_there()
            self.last_step = 0 if self.repeats else self.last_step
        lines = content[: content.rfind(b"\n") + 1].splitlines(keepends=True)
        if lines:
            self._start = self._start + sum(map(len, lines[:-1]))
            self._last_line = lines[-1]
        rows = [row for row in map(_parsed, lines) if row and row["step"] > self.last_step]
        self.last_step = int(rows[-1]["step"]) if rows else self.last_step
        return rows


def read_rows(file: StoragePath) -> list[Row]:
    return MetricsTail(file).new_rows()


def _parsed(line: bytes) -> Row | None:
    try:
        return dict(json.loads(line))
    except ValueError:  # a power cut can leave anything in the lines after the last checkpoint
        return None
