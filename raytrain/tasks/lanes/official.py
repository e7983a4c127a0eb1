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
        one, two = (each.bits[top - each.top : max(top, bottom) - each.top] for each in (self, other))
        both = int(np.bitwise_count(one & two).sum())
        return both / max(1, self.area + other.area - both)


def stroke_width(frame: Sequence[int]) -> int:
    return max(1, round(30 * frame[1] / CULANE_FRAME[1]))


def sampled(lane: Lane) -> np.ndarray:
    """A natural cubic spline over the chord length. Repeated points, which have no length, are dropped."""
    points = _without_repeats(lane.astype(float))
    if len(points) < 3:
        return points
    steps = np.diff(points, axis=0)
    lengths = np.hypot(*steps.T)[:, None]
    slopes, pulls = steps / lengths, np.zeros_like(points)
    pulls[1:-1] = 6 * (slopes[1:] - slopes[:-1])
    # The first and last equations say that the ends do not bend.
    beside, diagonal = np.zeros(len(steps)), np.ones(len(points))
    beside[1:-1], diagonal[1:-1] = lengths[1:-1, 0], 2 * (lengths[:-1, 0] + lengths[1:, 0])
    bends = dgtsv(beside, diagonal, beside, pulls)[3]
    linear = slopes - lengths * (2 * bends[:-1] + bends[1:]) / 6
    terms = (points[:-1], linear * lengths, bends[:-1] / 2 * lengths**2, np.diff(bends, axis=0) / 6 * lengths**2)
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
    truths: Sequence[Lane], found: Sequence[Lane], frame: Sequence[int], width: int, limit: float
) -> tuple[int, int, int]:
    """True positives, false positives and false negatives of one image."""
    if not (truths and found):
        return 0, len(found), len(truths)
    true, guessed = ([stroke(lane, frame, width) for lane in lanes] for lanes in (truths, found))
    ious = np.array([[one.iou(other) for other in guessed] for one in true])
    hits = int((ious[linear_sum_assignment(ious, maximize=True)] > limit).sum())
    return hits, len(found) - hits, len(truths) - hits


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
        own, name = counts[categories == index].sum(0).tolist(), CATEGORIES[index]
        scores |= {f"false_positives/{name}": own[1]} if name == "cross" else {f"f1/{name}": f1(*own)}
    return scores


def tusimple_figures(
    truths: Sequence[np.ndarray], found: Sequence[np.ndarray], rows: np.ndarray, milliseconds: float = 0
) -> tuple[float, float, float]:
    """Accuracy, FP and FN of one image. Each lane has an x for each row. FP can be negative, as it is officially."""
    if milliseconds > _SLOWEST_MILLISECONDS or len(found) > len(truths) + 2:
        return 0, 0, 1
    guesses = np.where(np.less(found, 0), -100, found).reshape(len(found), len(rows))
    best = []
    for lane in truths:
        xs, ys = lane[lane >= 0], rows[lane >= 0]
        ys = ys - ys.mean() if len(ys) else ys
        tolerance = 20 * np.hypot(1, ys @ xs / (ys @ ys) if ys.any() else 0)
        best.append((np.abs(guesses - np.where(lane < 0, -100, lane)) < tolerance).mean(1).max(initial=0))
    matched, spare = sum(each >= 0.85 for each in best), len(truths) > 4
    counted = max(min(len(truths), 4), 1)
    accuracy, missed = sum(best) - (min(best) if spare else 0), max(0, len(truths) - matched - spare)
    return accuracy / counted, (len(found) - matched) / len(found) if found else 0, missed / counted


def _without_repeats(points: np.ndarray) -> np.ndarray:
    moved = points[1:] != points[:-1]
    return points.compress(np.append(True, moved[:, 0] | moved[:, 1]), 0)
