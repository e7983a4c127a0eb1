"""Average precision by the rules of KITTI's benchmark."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raytrain.data.labels.objects import DIFFICULTIES, MIN_HEIGHTS, Objects, Role
from raytrain.tasks.detection.matching import Detections, overlaps
from raytrain.tasks.detection.precision import mean_of, precision_envelope

KITTI_METRICS = tuple(f"ap{points}_{level}" for points in (40, 11, 41) for level in DIFFICULTIES)
_RECALL_POINTS = 41


@dataclass(frozen=True)
class _ClassOverlaps:
    """One image's ground truth and detections of one class."""

    ious: np.ndarray
    """Truths x detections."""
    counted: np.ndarray
    difficulties: np.ndarray
    scores: np.ndarray
    heights: np.ndarray
    in_region: np.ndarray
    """The largest fraction of each detection that lies in one ignored region."""


def kitti_scores(
    truths: Sequence[Objects], found: Sequence[Detections], names: Sequence[str], small_rule: bool = True
) -> dict[str, float]:
    """Means over the classes that have objects and, where there are several, each class's own metrics."""
    by_label: dict[int, list[_ClassOverlaps]] = {}
    for truth, detections in zip(truths, found, strict=True):
        for label in {*truth.classes.tolist(), *detections.classes.tolist()} - {0}:
            by_label.setdefault(label, []).append(_class_overlaps(truth, detections, label))
    by_class = {}
    for label, images in sorted(by_label.items()):
        if any(image.counted.any() for image in images):
            name = names[label - 1]
            by_class[name] = _class_metrics(images, 0.7 if name.lower() == "car" else 0.5, small_rule)
    means = {metric: mean_of([scores.get(metric, np.nan) for scores in by_class.values()]) for metric in KITTI_METRICS}
    per_class = {f"{metric}/{name}": value for name, scores in by_class.items() for metric, value in scores.items()}
    return means | (per_class if len(by_class) > 1 else {})


def _class_overlaps(truth: Objects, detections: Detections, label: int) -> _ClassOverlaps:
    is_truth = np.isin(truth.roles, (Role.COUNTED, Role.NEIGHBOUR)) & (truth.classes == label)
    regions = (truth.roles == Role.REGION) & ((truth.classes == 0) | (truth.classes == label))
    of_class = detections.classes == label
    boxes, scores = detections.boxes[of_class].astype(float), detections.scores[of_class]
    ious, covered = overlaps(truth.boxes.astype(float), boxes)
    counted, heights = truth.roles[is_truth] == Role.COUNTED, boxes[:, 3] - boxes[:, 1]
    in_region = covered[regions].max(0, initial=0)
    return _ClassOverlaps(ious[is_truth], counted, truth.difficulties[is_truth], scores, heights, in_region)


def _class_metrics(images: Sequence[_ClassOverlaps], min_iou: float, small_rule: bool) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for level, name in enumerate(DIFFICULTIES):
        precisions = _curve(images, min_iou, level, MIN_HEIGHTS[level] if small_rule else -np.inf)
        if precisions is not None:
            parts = {40: precisions[1:], 11: precisions[::4], 41: precisions}
            metrics |= {f"ap{points}_{name}": float(part.mean()) for points, part in parts.items()}
    return metrics


def _curve(images: Sequence[_ClassOverlaps], min_iou: float, level: int, min_height: float) -> np.ndarray | None:
    """The precisions at 41 recalls.

    The rules match anew at each threshold. An image's matching changes only at the scores of its detections that fit
    a truth, so it is matched once at each of those, and the changes are added up over the images.
    """
    total, matched_scores, changes = 0, [], []
    for image in images:
        valid = (image.counted & (image.difficulties <= level)).tolist()
        is_small = np.trunc(image.heights) < min_height
        total += sum(valid)
        may_be_false = ~is_small & (image.in_region <= min_iou)
        changes += [(score, 0, 1) for score in image.scores[may_be_false].tolist()]
        scores, small = image.scores.tolist(), is_small.tolist()
        fitting = [{int(index): row[index] for index in np.flatnonzero(row > min_iou)} for row in image.ious]
        by_score = _match([sorted(ious, key=lambda index: -scores[index]) for ious in fitting])
        matched_scores += [scores[index] for index, truth in by_score.items() if valid[truth] and not small[index]]
        by_iou = [sorted(ious, key=lambda index: 0 if small[index] else -ious[index]) for ious in fitting]
        previous = (0, 0)
        for score in sorted({scores[index] for ious in fitting for index in ious}, reverse=True):
            pairs = _match([[index for index in ious if scores[index] >= score] for ious in by_iou])
            true = sum(valid[truth] and not small[index] for index, truth in pairs.items())
            excused = int(may_be_false[list(pairs)].sum())
            changes.append((score, true - previous[0], previous[1] - excused))
            previous = (true, excused)
    if not total:
        return None
    precisions, table = np.zeros(_RECALL_POINTS), np.array(changes).reshape(-1, 3)
    for point, threshold in enumerate(_thresholds(sorted(matched_scores, reverse=True), total)[:_RECALL_POINTS]):
        true, false = table[table[:, 0] >= threshold, 1:].sum(0)
        precisions[point] = true / max(1, true + false)
    return precision_envelope(precisions)


def _match(preferences: Sequence[Sequence[int]]) -> dict[int, int]:
    """Greedy matching: each truth takes the first free one of its detections. Returns the truth of each taken one."""
    taken: dict[int, int] = {}
    for truth, candidates in enumerate(preferences):
        free = next((index for index in candidates if index not in taken), None)
        if free is not None:
            taken[free] = truth
    return taken


def _thresholds(scores: Sequence[float], total: int) -> list[float]:
    """The scores whose recalls are nearest to 0, 1/40, 2/40 and so on."""
    chosen, recall = [], 0.0
    for index, score in enumerate(scores):
        if index == len(scores) - 1 or (index + 2) / total - recall >= recall - (index + 1) / total:
            chosen.append(score)
            recall += 1 / (_RECALL_POINTS - 1)
    return chosen
