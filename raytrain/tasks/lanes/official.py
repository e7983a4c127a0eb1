"""CULane's and TuSimple's official rules. They need no torch, so that scoring a folder starts at once."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from scipy.linalg.lapack import dgtsv
from scipy.optimize import linear_sum_assignment

from raytrain.data.labels.lanes import CATEGORIES, CULANE_FRAME, Lane

_STEPS_PER_SEGMENT = 50
_POWERS = np.vander(np.arange(_STEPS_PER_SEGMENT) / _STEPS_PER_SEGMENT, 4, increasing=True)
_SLOWEST_MILLISECONDS = 200


@dataclass(frozen=True)
class Stroke:
    """A drawn lane's rows from `top`, at a bit per pixel."""

    top: int
    bits: np.ndarray
    area: int

    def iou(self, other: "Stroke") -> float:
        top, bottom = max(self.top, other.top), min(self.top + len(self.bits), other.top + len(other.bits))
        one, two = (drawn.bits[top - drawn.top : max(top, bottom) - drawn.top] for drawn in (self, other))
        intersection = int(np.bitwise_count(one & two).sum())
        return intersection / max(1, self.area + other.area - intersection)


def stroke_width(frame: Sequence[int]) -> int:
    return max(1, round(30 * frame[1] / CULANE_FRAME[1]))


def sampled(lane: Lane) -> np.ndarray:
    """A natural cubic spline over the chord length. Repeated points, which have no length, are dropped."""
    points = _without_repeats(lane.astype(float))
    if len(points) < 3:
        return points
    steps = np.diff(points, axis=0)
    lengths = np.hypot(*steps.T)[:, None]
    slopes, rhs = steps / lengths, np.zeros_like(points)
    rhs[1:-1] = 6 * (slopes[1:] - slopes[:-1])
    # The first and last equations say that the ends do not bend.
    off_diagonal, diagonal = np.zeros(len(steps)), np.ones(len(points))
    off_diagonal[1:-1], diagonal[1:-1] = lengths[1:-1, 0], 2 * (lengths[:-1, 0] + lengths[1:, 0])
    curvatures = dgtsv(off_diagonal, diagonal, off_diagonal, rhs)[3]
    linear = slopes - lengths * (2 * curvatures[:-1] + curvatures[1:]) / 6
    terms = (
        points[:-1],
        linear * lengths,
        curvatures[:-1] / 2 * lengths**2,
        np.diff(curvatures, axis=0) / 6 * lengths**2,
    )
    return np.vstack([(_POWERS @ np.stack(terms, 1)).reshape(-1, 2), points[-1:]])


def stroke(lane: Lane, frame: Sequence[int], width: int) -> Stroke:
    """Each lane is drawn once, and most of its samples round to the pixel before them and add nothing."""
    canvas = np.zeros((frame[0], frame[1] + -frame[1] % 64), np.uint8)  # rows of whole words
    top = bottom = 0
    if len(lane) >= 2:
        pixels = _without_repeats(np.rint(sampled(lane).astype(np.float32)).astype(np.int32))
        cv2.polylines(canvas[:, : frame[1]], [np.vstack([pixels, pixels[-1:]])], False, 1, width)
        top, bottom = max(0, int(pixels[:, 1].min()) - width), max(0, int(pixels[:, 1].max()) + width)
    bits = np.packbits(canvas[top:bottom], axis=1).view(np.uint64)
    return Stroke(top, bits, int(np.bitwise_count(bits).sum()))


def culane_counts(
    truths: Sequence[Lane], predictions: Sequence[Lane], frame: Sequence[int], width: int, limit: float
) -> tuple[int, int, int]:
    """True positives, false positives and false negatives of one image."""
    if not (truths and predictions):
        return 0, len(predictions), len(truths)
    true, predicted = ([stroke(lane, frame, width) for lane in lanes] for lanes in (truths, predictions))
    ious = np.array([[one.iou(other) for other in predicted] for one in true])
    hits = int((ious[linear_sum_assignment(ious, maximize=True)] > limit).sum())
    return hits, len(predictions) - hits, len(truths) - hits


def culane_scores(counts: np.ndarray, categories: np.ndarray) -> dict[str, float]:
    """From each image's counts and category. Crossroads have no lanes, so they report their false positives."""

    def f1(hits: int, false: int, missed: int) -> float:
        return 2 * hits / max(1, 2 * hits + false + missed)

    hits, false, missed = counts.sum(0).tolist()
    scores = {
        "f1": f1(hits, false, missed),
        "precision": hits / max(1, hits + false),
        "recall": hits / max(1, hits + missed),
    }
    scores |= {"true_positives": hits, "false_positives": false, "false_negatives": missed}
    for index in np.unique(categories[categories >= 0]).tolist():
        sums = counts[categories == index].sum(0).tolist()
        name = CATEGORIES[index]
        scores |= {f"false_positives/{name}": sums[1]} if name == "cross" else {f"f1/{name}": f1(*sums)}
    return scores


def tusimple_metrics(
    truths: Sequence[np.ndarray], predictions: Sequence[np.ndarray], rows: np.ndarray, milliseconds: float = 0
) -> tuple[float, float, float]:
    """Accuracy, FP and FN of one image. Each lane has an x for each row. FP can be negative, as it is officially."""
    if milliseconds > _SLOWEST_MILLISECONDS or len(predictions) > len(truths) + 2:
        return 0, 0, 1
    predicted = np.where(np.less(predictions, 0), -100, predictions).reshape(len(predictions), len(rows))
    best = []
    for lane in truths:
        xs, ys = lane[lane >= 0], rows[lane >= 0]
        ys = ys - ys.mean() if len(ys) else ys
        tolerance = 20 * np.hypot(1, ys @ xs / (ys @ ys) if ys.any() else 0)
        best.append((np.abs(predicted - np.where(lane < 0, -100, lane)) < tolerance).mean(1).max(initial=0))
    matched = sum(fraction >= 0.85 for fraction in best)
    has_extra_lane = len(truths) > 4
    counted = max(min(len(truths), 4), 1)
    accuracy = sum(best) - (min(best) if has_extra_lane else 0)
    missed = max(0, len(truths) - matched - has_extra_lane)
    return accuracy / counted, (len(predictions) - matched) / len(predictions) if predictions else 0, missed / counted


def _without_repeats(points: np.ndarray) -> np.ndarray:
    moved = points[1:] != points[:-1]
    return points.compress(np.append(True, moved[:, 0] | moved[:, 1]), 0)
