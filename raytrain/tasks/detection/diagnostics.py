"""What `check`, the report and `eval --out` show of a detector beside its scores."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow.compute as pc
import torch
from torch import Tensor

from raytrain.data.labels.objects import Role
from raytrain.data.split import Split
from raytrain.tasks import tables
from raytrain.tasks.base import Chart, Diagnostics, Look, Tally
from raytrain.tasks.detection.precision import RECALLS, CocoEvaluation

_THRESHOLDS = np.linspace(0, 1, 101)
_CLASSES_PER_CHART, _MAX_CLASSES_CHARTED = 6, 18


class BoxDiagnostics(Diagnostics):
    def class_counts(self, split: Split) -> dict[str, int]:
        classes, roles = (pc.list_flatten(split.table[name]).to_numpy() for name in ("classes", "roles"))
        return tables.counted(classes[roles == Role.COUNTED] - 1, self.classes)

    def empty_rows(self, split: Split) -> np.ndarray:
        roles = split.table["roles"].combine_chunks()
        rows = pc.list_parent_indices(roles).to_numpy()[roles.flatten().to_numpy() == Role.COUNTED]
        return np.asarray(np.bincount(rows, minlength=len(split)) == 0)

    def confusion(self, tally: Tally) -> tuple[Sequence[str], Tensor]:
        evaluation = self._evaluation(tally)
        thresholds = self.task.Reporter(self.task).thresholds(evaluation.best_thresholds())
        return [*self.classes, "(nothing)"], torch.from_numpy(evaluation.confusion(list(thresholds.values())))

    def charts(self, tally: Tally) -> Iterator[Chart]:
        """Of the classes with the most objects."""
        curves = self._evaluation(tally).curves
        names = sorted(curves, key=lambda name: -curves[name].objects)[:_MAX_CLASSES_CHARTED]
        for start in range(0, len(names), _CLASSES_PER_CHART):
            group = names[start : start + _CLASSES_PER_CHART]
            precisions = {name: curves[name].precisions() for name in group}
            f1 = {name: curves[name].above(_THRESHOLDS)["f1"] for name in group}
            yield Chart("precision at IoU 0.5", "recall", RECALLS, precisions)
            yield Chart("F1 at IoU 0.5", "score threshold", _THRESHOLDS, f1)

    def files(self, tally: Tally, look: Look) -> Iterator[tuple[str, bytes]]:
        rows: list[Sequence[object]] = [("class", "threshold", "precision", "recall", "f1")]
        for name, curve in self._evaluation(tally).curves.items():
            points = np.column_stack([_THRESHOLDS, *curve.above(_THRESHOLDS).values()])
            rows += [(name, *point) for point in points.round(4).tolist()]
        yield "curves.csv", _csv(rows)
        names, counts = self.confusion(tally)
        by_truth = ((name, *row) for name, row in zip(names, counts.tolist(), strict=True))
        yield "confusion.csv", _csv([("true class", *names), *by_truth])

    def _evaluation(self, tally: Tally) -> CocoEvaluation:
        return tally.derived(self.task.evaluation)


def _csv(rows: Iterable[Sequence[object]]) -> bytes:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return text.getvalue().encode()
