"""Average precision by COCO's and by KITTI's rules. It needs no torch, so that scoring a folder starts at once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raytrain.data.labels.objects import DIFFICULTIES, MIN_HEIGHTS, Objects, Role

_RECALL_POINTS = 41


@dataclass(frozen=True)
class Detections:
    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    """From 1."""


@dataclass(frozen=True)
class ClassOverlaps:
    """One image's ground truth and detections of one class."""

    ious: np.ndarray
    """Truths x detections."""
    counted: np.ndarray
    difficulties: np.ndarray
    scores: np.ndarray
    heights: np.ndarray
    in_region: np.ndarray
    """The largest fraction of each detection that lies in one ignored region."""


def overlaps(one: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each pair, the IoU, and the intersection as a fraction of the second box."""
    sides = (np.minimum(one[:, None, 2:], other[:, 2:]) - np.maximum(one[:, None, :2], other[:, :2])).clip(min=0)
    intersection = sides[..., 0] * sides[..., 1]
    area, other_area = ((boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1]) for boxes in (one, other))
    union = area[:, None] + other_area - intersection
    return intersection / np.maximum(union, 1e-9), intersection / np.maximum(other_area, 1e-9)


def detection_scores(
    truths: Sequence[Objects], preds: Sequence[Detections], names: Sequence[str], kitti: bool, small_rule: bool = True
) -> dict[str, float]:
    """Means over the classes that have objects and, where there are several, each class's own metrics."""
    by_class: dict[int, list[ClassOverlaps]] = {}
    for truth, detections in zip(truths, preds, strict=True):
        for label in {*truth.classes.tolist(), *detections.classes.tolist()} - {0}:
            by_class.setdefault(label, []).append(_class_overlaps(truth, detections, label))
    metrics = {}
    for label, images in sorted(by_class.items()):
        if any(image.counted.any() for image in images):
            name = names[label - 1]
            metrics[name] = {"ap50": coco_precision(images, 0.5)}
            if kitti:
                metrics[name] |= _kitti_metrics(images, 0.7 if name.lower() == "car" else 0.5, small_rule)
    means = {}
    for metric in metric_names(kitti):
        values = [scores[metric] for scores in metrics.values() if metric in scores]
        means[metric] = float(np.mean(values)) if values else float("nan")
    per_class = {f"{metric}/{name}": value for name, scores in metrics.items() for metric, value in scores.items()}
    return means | (per_class if len(metrics) > 1 else {})


def metric_names(kitti: bool) -> tuple[str, ...]:
    return ("ap50", *(f"ap{points}_{level}" for points in (40, 11, 41) for level in DIFFICULTIES if kitti))


def _class_overlaps(truth: Objects, detections: Detections, label: int) -> ClassOverlaps:
    is_truth = np.isin(truth.roles, (Role.COUNTED, Role.NEIGHBOUR)) & (truth.classes == label)
    regions = (truth.roles == Role.REGION) & ((truth.classes == 0) | (truth.classes == label))
    of_class = detections.classes == label
    boxes, scores = detections.boxes[of_class].astype(float), detections.scores[of_class]
    ious, covered = overlaps(truth.boxes.astype(float), boxes)
    counted, heights = truth.roles[is_truth] == Role.COUNTED, boxes[:, 3] - boxes[:, 1]
    in_region = covered[regions].max(0, initial=0)
    return ClassOverlaps(ious[is_truth], counted, truth.difficulties[is_truth], scores, heights, in_region)


def coco_precision(images: Sequence[ClassOverlaps], min_iou: float) -> float:
    """The mean over 101 recalls. In order of score, each detection takes the free truth that it overlaps most."""
    scores, hits = [], []
    for image in images:
        is_hit, ious = np.zeros(len(image.scores), bool), image.ious.copy()
        is_ignored = image.in_region >= min_iou
        close = np.flatnonzero((ious >= min_iou).any(0))
        for detection in close[np.argsort(-image.scores[close], kind="stable")]:
            fits = ious[:, detection] >= min_iou
            if fits.any():
                truth = ((ious[:, detection] + image.counted) * fits).argmax()
                is_hit[detection], is_ignored[detection] = image.counted[truth], not image.counted[truth]
                ious[truth] = 0
        scores.append(image.scores[~is_ignored])
        hits.append(is_hit[~is_ignored])
    true_positives = np.concatenate(hits)[np.argsort(-np.concatenate(scores), kind="stable")].cumsum()
    precisions = _precision_envelope(np.append(true_positives / np.arange(1, len(true_positives) + 1), 0))
    recalls = true_positives / sum(image.counted.sum() for image in images)
    return float(precisions[np.searchsorted(recalls, np.linspace(0, 1, 101))].mean())


def _kitti_metrics(images: Sequence[ClassOverlaps], min_iou: float, small_rule: bool) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for level, name in enumerate(DIFFICULTIES):
        precisions = _kitti_curve(images, min_iou, level, MIN_HEIGHTS[level] if small_rule else -np.inf)
        if precisions is not None:
            parts = {40: precisions[1:], 11: precisions[::4], 41: precisions}
            metrics |= {f"ap{points}_{name}": float(part.mean()) for points, part in parts.items()}
    return metrics


def _kitti_curve(images: Sequence[ClassOverlaps], min_iou: float, level: int, min_height: float) -> np.ndarray | None:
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
    return _precision_envelope(precisions)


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


def _precision_envelope(values: np.ndarray) -> np.ndarray:
    return np.maximum.accumulate(values[::-1])[::-1]
