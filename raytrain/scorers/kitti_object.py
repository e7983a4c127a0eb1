from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np

from raytrain.data.labels.objects import Objects
from raytrain.errors import InputError, suggest
from raytrain.formats.kitti_object import BENCHMARK, TYPES, Line, Meanings, read_lines
from raytrain.recipe.fields import OneOrMore
from raytrain.scorers.base import FileScorer, Say, by_name, subfolder
from raytrain.storage import StoragePath
from raytrain.tasks.detection.kitti_ap import kitti_scores
from raytrain.tasks.detection.matching import Detections
from raytrain.tasks.detection.precision import CocoEvaluation


class KittiObject(FileScorer):
    classes: Annotated[list[str], OneOrMore] | None = None
    """By default those of Car, Pedestrian and Cyclist that are predicted at all, as in the benchmark's evaluator."""
    rules: Literal["current", "kittibox"] = "current"
    """KittiBox's older evaluator also counts detections that are too small for a difficulty."""

    def score(self, truth: StoragePath, predictions: StoragePath, say: Say) -> dict[str, float]:
        truths = by_name(subfolder(truth, "training/label_2", "label_2"), (".txt",))
        pairs = self.paired(truths, by_name(predictions, (".txt",)), predictions, say)
        predicted = [list(read_lines(file, [16])) if file else [] for _, file in pairs]
        known = [*TYPES, *(self.classes or ())]
        line_by_class = {line.kind.lower(): line for lines in predicted for line in lines}
        for unknown in line_by_class.keys() - {name.lower() for name in known}:
            line = line_by_class[unknown]
            hint = suggest(line.kind, known)
            raise InputError(f"{line.where}: unknown class '{line.kind}'; {hint} (or add classes=[...])")
        classes = self.classes or [name for name in BENCHMARK if name.lower() in line_by_class] or list(BENCHMARK)
        class_ids = {name.lower(): index for index, name in enumerate(["", *classes])}
        meanings, objects = Meanings(classes, {}, ()), []
        for file, _ in pairs:
            boxes = list(meanings.boxes(file))
            corners = np.array([box.corners for box in boxes]).reshape(-1, 4)
            attributes = np.array([(class_ids[box.label.lower()], box.role, box.difficulty) for box in boxes], int)
            labels, roles, difficulties = attributes.reshape(-1, 3).T
            objects.append(Objects(corners, labels, roles, difficulties, areas=np.zeros(len(boxes))))
        detections = [_detections(lines, class_ids) for lines in predicted]
        scores = CocoEvaluation(objects, detections, classes, None).scores()
        return scores | kitti_scores(objects, detections, classes, self.rules == "current") | {"images": len(pairs)}


def _detections(lines: Sequence[Line], class_ids: dict[str, int]) -> Detections:
    rows = [(*line.corners, line.numbers[14], class_ids.get(line.kind.lower(), 0)) for line in lines]
    table = np.array(rows).reshape(-1, 6)
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(int))
