"""What `raytrain eval --watch` has scored, in `checkpoints/scores.json`. Pruning reads it, to spare the rest."""

import dataclasses
import json
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from raytrain.storage import StoragePath, stored_json

FORMAT = 2
BEAT_SECONDS = 5.0
_SILENCE_OF_A_DEAD_WATCHER = 120.0


@dataclass
class Scores:
    format: int = FORMAT
    of: str = ""
    """Which data and settings they are of."""
    rows: list[dict[str, float]] = field(default_factory=list)
    best_step: int | None = None
    peak_step: int | None = None
    """As in `TrainState`, and only where training leaves validation to the watcher."""

    @property
    def steps(self) -> set[int]:
        return {int(row["step"]) for row in self.rows}


class Scoreboard:
    def __init__(self, checkpoints: StoragePath) -> None:
        self.file, self._pulse = checkpoints / "scores.json", checkpoints / ".watched"

    def read(self) -> Scores:
        if not self.file.is_file():
            return Scores()
        with stored_json(self.file, FORMAT) as stored:
            return Scores(**stored)

    def write(self, scores: Scores) -> None:
        self.file.write(json.dumps(dataclasses.asdict(scores) | {"format": FORMAT}, indent=1).encode())

    def beat(self) -> None:
        self._pulse.write(str(time.time()).encode())

    def leave(self) -> None:
        self._pulse.remove()

    def spared(self, steps: Collection[int], expects_watcher: bool) -> set[int | None]:
        is_watched = time.time() - float(self._pulse.read_if_there() or 0) < _SILENCE_OF_A_DEAD_WATCHER
        if not (expects_watcher or is_watched):
            return set()
        scores = self.read()
        return {scores.best_step, scores.peak_step, *(set(steps) - scores.steps)}
