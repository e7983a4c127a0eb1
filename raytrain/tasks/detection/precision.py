"""COCO's average precision, and what follows from its matches: curves, best thresholds and confusions.

It needs no torch, so that scoring a file starts at once.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raytrain.data.labels.objects import Objects, Role
from raytrain.tasks.detection import matching
from raytrain.tasks.detection.matching import UNMATCHED, Detections, Pairs, selected

COCO_METRICS = ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large", "ar")
COCO_MAX_DETECTIONS = 100
RECALLS = np.linspace(0, 1, 101)
_MIN_IOUS = np.linspace(0.5, 0.95, 10)
_AT_50, _AT_75 = 0, 5
_ANY_SIZE = (0, np.inf)
_SIZES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}


@dataclass(frozen=True)
class Curve:
    """What the detections of a class achieve at one IoU, as the score threshold falls."""

    scores: np.ndarray
    """Descending, and without the detections that are neither right nor wrong."""
    true_positives: np.ndarray
    """Among the detections up to each."""
    objects: int

    def recall(self) -> float:
        return float(self.true_positives.max(initial=0) / self.objects)

    def precisions(self) -> np.ndarray:
        """At each of `RECALLS`, the best precision with at least that recall."""
        precisions = self.true_positives / np.arange(1, len(self.scores) + 1)
        reaching = np.searchsorted(self.true_positives / self.objects, RECALLS)
        return np.asarray(precision_envelope(np.append(precisions, 0))[reaching])

    def average_precision(self) -> float:
        return float(self.precisions().mean())

    def above(self, thresholds: np.ndarray) -> dict[str, np.ndarray]:
        """The precision, recall and F1 of the detections that score above each threshold."""
        kept = np.searchsorted(-self.scores, -thresholds)
        true = np.append(0, self.true_positives)[kept]
        precision = np.where(kept > 0, true / kept.clip(min=1), 1)
        return {"precision": precision, "recall": true / self.objects, "f1": 2 * true / (kept + self.objects)}

    def best_threshold(self) -> float:
        """The one with the highest F1, half-way between two scores. It is undefined if nothing is found."""
        if not self.recall():
            return np.nan
        scores = np.append(0, np.unique(self.scores))
        candidates = (scores[1:] + scores[:-1]) / 2
        return float(candidates[self.above(candidates)["f1"].argmax()])


class CocoEvaluation:
    """A detection in a region, or of a neighbouring kind of object, is neither right nor wrong.

    `max_detections` is how many of an image's detections of one class count, or None for all.
    """

    def __init__(
        self, truths: Sequence[Objects], found: Sequence[Detections], names: Sequence[str], max_detections: int | None
    ) -> None:
        found = [_best_first(detections, max_detections) for detections in found]
        self.names, self._truth, self._found = names, matching.joined(truths), matching.joined(found)
        pairs = matching.overlapping_pairs(truths, found, _MIN_IOUS[_AT_50])
        is_scored = np.isin(self._truth.roles, (Role.COUNTED, Role.NEIGHBOUR, Role.REGION))
        self._pairs = selected(pairs, is_scored[pairs.truths])
        true_classes = self._truth.classes[self._pairs.truths]
        self._is_same_class = (true_classes == self._found.classes[self._pairs.detections]) | (true_classes == 0)

    @functools.cached_property
    def curves(self) -> dict[str, Curve]:
        """At IoU 0.5, of the classes that have objects."""
        return {name: by_iou[_AT_50] for name, by_iou in self._curves(_ANY_SIZE, _MIN_IOUS[:1]).items()}

    def scores(self) -> dict[str, float]:
        """`COCO_METRICS`, as means over the classes that have objects. If those are several, also each one's AP."""
        curves = self._curves(_ANY_SIZE, _MIN_IOUS)
        aps = _average_precisions(curves)
        scores = {"ap": mean_of(aps), "ap50": mean_of(aps[:, _AT_50]), "ap75": mean_of(aps[:, _AT_75])}
        for size, areas in _SIZES.items():
            scores[f"ap_{size}"] = mean_of(_average_precisions(self._curves(areas, _MIN_IOUS)))
        scores["ar"] = mean_of([curve.recall() for by_iou in curves.values() for curve in by_iou])
        if len(curves) > 1:
            scores |= {f"ap/{name}": mean_of(by_iou) for name, by_iou in zip(curves, aps, strict=True)}
            scores |= {f"ap50/{name}": float(by_iou[_AT_50]) for name, by_iou in zip(curves, aps, strict=True)}
        return scores

    def best_thresholds(self) -> dict[str, float]:
        """Of the classes of which something was found."""
        thresholds = {name: curve.best_threshold() for name, curve in self.curves.items()}
        return {name: threshold for name, threshold in thresholds.items() if not np.isnan(threshold)}

    def confusion(self, thresholds: Sequence[float]) -> np.ndarray:
        """True classes (rows) against detected ones, at IoU 0.5 and above each class's threshold. The last row holds
        the detections of nothing, and the last column the objects that were missed."""
        is_kept = self._found.scores > np.array(thresholds)[self._found.classes - 1]
        is_counted, pairs = self._truth.roles == Role.COUNTED, self._pairs
        matches = self._matches(selected(pairs, self._is_same_class & is_kept[pairs.detections]), is_counted)[:, 0]
        # What is left over may be matched across classes.
        is_missed = is_counted & ~np.isin(np.arange(len(is_counted)), matches)
        is_left = is_kept & (matches == UNMATCHED)
        mistaken = self._matches(selected(pairs, is_left[pairs.detections] & is_missed[pairs.truths]), is_counted)
        matches = np.where(is_left, mistaken[:, 0], matches)

        nothing = len(self.names)
        counts = np.zeros((nothing + 1, nothing + 1), int)
        is_judged = is_kept & np.append(is_counted, True)[matches]
        true_rows = np.append(self._truth.classes - 1, nothing)[matches]
        np.add.at(counts, (true_rows[is_judged], self._found.classes[is_judged] - 1), 1)
        objects = np.bincount(self._truth.classes[is_counted] - 1, minlength=nothing)
        counts[:nothing, nothing] = objects - counts[:nothing].sum(1)
        return counts

    def _matches(self, pairs: Pairs, is_counted: np.ndarray, min_ious: np.ndarray = _MIN_IOUS[:1]) -> np.ndarray:
        roles = self._truth.roles
        priorities = 2 * is_counted + (roles == Role.NEIGHBOUR)
        return matching.greedy_matches(pairs, min_ious, priorities, roles == Role.REGION, len(self._found.scores))

    def _curves(self, areas: tuple[float, float], min_ious: np.ndarray) -> dict[str, list[Curve]]:
        """By class and IoU. Objects of other sizes are ignored, and so are unmatched detections of other sizes."""
        truth, found = self._truth, self._found
        true_areas = np.where(truth.areas > 0, truth.areas, matching.box_areas(truth.boxes.astype(float)))
        is_counted = (truth.roles == Role.COUNTED) & _is_within(true_areas, areas)
        matches = self._matches(selected(self._pairs, self._is_same_class), is_counted, min_ious)
        is_true = np.append(is_counted, False)[matches]
        is_false = (matches == UNMATCHED) & _is_within(matching.box_areas(found.boxes.astype(float)), areas)[:, None]

        curves = {}
        for label, objects in zip(*np.unique(truth.classes[is_counted], return_counts=True), strict=True):
            ranked = self._ranked_by_class[label - 1]
            judged = [ranked[is_judged] for is_judged in (is_true[ranked] | is_false[ranked]).T]
            curves[self.names[label - 1]] = [
                Curve(found.scores[kept].astype(float), is_true[kept, level].cumsum(), int(objects))
                for level, kept in enumerate(judged)
            ]
        return curves

    @functools.cached_property
    def _ranked_by_class(self) -> list[np.ndarray]:
        order = np.lexsort((-self._found.scores, self._found.classes))
        return np.split(order, np.searchsorted(self._found.classes[order], np.arange(2, len(self.names) + 1)))


def most_of_one_class(truths: Sequence[Objects]) -> int:
    """In any one image. COCO's limit on detections suits only data in which these are fewer."""
    return max(int(np.bincount(truth.classes[truth.roles == Role.COUNTED], minlength=1).max()) for truth in truths)


def mean_of(values: Sequence[float] | np.ndarray) -> float:
    """Of those that are defined."""
    defined = np.asarray(values)[~np.isnan(values)]
    return float(defined.mean()) if defined.size else np.nan


def precision_envelope(values: np.ndarray) -> np.ndarray:
    return np.maximum.accumulate(values[::-1])[::-1]


def _best_first(detections: Detections, max_per_class: int | None) -> Detections:
    ranked = selected(detections, np.argsort(-detections.scores, kind="stable"))
    is_within_limit = matching.ranks_within(ranked.classes) < (max_per_class or np.inf)
    return selected(ranked, is_within_limit & (ranked.classes > 0))


def _average_precisions(curves: dict[str, list[Curve]]) -> np.ndarray:
    """Classes x IoUs."""
    aps = [curve.average_precision() for by_iou in curves.values() for curve in by_iou]
    return np.array(aps).reshape(-1, len(_MIN_IOUS))


def _is_within(values: np.ndarray, limits: tuple[float, float]) -> np.ndarray:
    return (limits[0] <= values) & (values <= limits[1])
