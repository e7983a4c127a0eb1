from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np

from raytrain.data.labels.objects import Objects
from raytrain.errors import InputError, suggest
from raytrain.formats.kitti_object import BENCHMARK, TYPES, Line, Meanings, read_lines
from raytrain.recipe.fields import OneOrMore
from raytrain.scorers.base import FileScorer, Say, by_name, inner
from raytrain.storage import StoragePath
from raytrain.tasks.detection.precision import Detections, detection_scores


class KittiObject(FileScorer):
    classes: Annotated[list[str], OneOrMore] | None = None
    """By default those of Car, Pedestrian and Cyclist that are predicted at all, as in the benchmark's own program."""
    rules: Literal["current", "kittibox"] = "current"
    """KittiBox's older program also counts detections that are too small for a difficulty."""

    def score(self, truth: StoragePath, predictions: StoragePath, say: Say) -> dict[str, float]:
        truths = by_name(inner(truth, "training/label_2", "label_2"), (".txt",))
        pairs = self.paired(truths, by_name(predictions, (".txt",)), predictions, say)
        found = [list(read_lines(file, [16])) if file else [] for _, file in pairs]
        known, kinds = [*TYPES, *(self.classes or ())], {line.kind.lower(): line for lines in found for line in lines}
        for kind in kinds.keys() - {name.lower() for name in known}:
            hint = suggest(kinds[kind].kind, known)
            raise InputError(f"{kinds[kind].where}: unknown class '{kinds[kind].kind}'; {hint} (or add classes=[...])")
        classes = self.classes or [name for name in BENCHMARK if name.lower() in kinds] or list(BENCHMARK)
        meanings, numbers = Meanings(classes, {}, ()), {name.lower(): at for at, name in enumerate(["", *classes])}
        objects = []
        for file, _ in pairs:
            boxes = list(meanings.boxes(file))
            about = np.array([(numbers[box.label.lower()], box.role, box.difficulty) for box in boxes], int)
            objects.append(Objects(np.array([box.corners for box in boxes]).reshape(-1, 4), *about.reshape(-1, 3).T))
        detections = [_detections(lines, numbers) for lines in found]
        return detection_scores(objects, detections, classes, True, self.rules == "current") | {"images": len(pairs)}


def _detections(lines: Sequence[Line], numbers: dict[str, int]) -> Detections:
    table = np.array([(*line.corners, line.numbers[14], numbers.get(line.kind.lower(), 0)) for line in lines])
    table = table.reshape(-1, 6)
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(int))
