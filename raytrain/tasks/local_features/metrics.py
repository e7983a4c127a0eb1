"""Metrics of patches, and of matches between two images."""

from dataclasses import dataclass

import cv2
import numpy as np

from raytrain.data.labels.keypoints import projected

_THRESHOLDS, _NEGATIVES_PER_POSITIVE = 1000, 100
MATCH_PIXELS, HOMOGRAPHY_PIXELS = (1, 3, 5, 10), (1, 3, 5)


def fpr95(positives: np.ndarray, negatives: np.ndarray) -> float:
    """The false positive rate at the distance that accepts 95% of the matching pairs."""
    return float((negatives <= np.sort(positives)[int(np.ceil(0.95 * len(positives) - 1e-9)) - 1]).mean())


def descriptor_error(positives: np.ndarray, negatives: np.ndarray) -> float:
    pooled = np.append(positives, negatives)
    thresholds = np.linspace(pooled.min(), pooled.max(), _THRESHOLDS)
    true, false = (np.searchsorted(np.sort(values), thresholds, "right") for values in (positives, negatives))
    return _error(true, true + _NEGATIVES_PER_POSITIVE * false, true / len(positives))


def detector_error(scores: np.ndarray, ious: np.ndarray) -> float:
    """A point is recalled, by how well its two positions agree, when both of its views are retrieved."""
    thresholds = np.linspace(scores.max(), scores.min(), _THRESHOLDS)

    def count_reaching(values: np.ndarray) -> np.ndarray:
        return np.asarray(len(values) - np.searchsorted(np.sort(values), thresholds))

    weaker = scores[:, :2].min(1)
    recalled = np.append(0, ious[np.argsort(-weaker)].cumsum())[count_reaching(weaker)]
    return _error(count_reaching(scores[:, :3].ravel()), count_reaching(scores.ravel()), recalled / len(scores))


def _error(true: np.ndarray, retrieved: np.ndarray, recall: np.ndarray) -> float:
    """One less the area under precision against recall. It starts where nothing is retrieved, at a precision of 1."""
    precision = np.where(retrieved > 0, true / np.maximum(retrieved, 1), 1)
    return float(1 - np.trapezoid(np.append(1, precision), np.append(0, recall)))


@dataclass(frozen=True)
class Found:
    keypoints: np.ndarray
    descriptors: np.ndarray
    frame: tuple[int, int]

    def first(self, count: int) -> "Found":
        return Found(self.keypoints[:count], self.descriptors[:count], self.frame)


def distances(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    squares = (one**2).sum(1)[:, None] - 2 * one @ other.T + (other**2).sum(1)
    return np.asarray(np.sqrt(squares.clip(min=0)))


def mutual_matches(gaps: np.ndarray) -> np.ndarray:
    """Pairs of indices that are each other's nearest."""
    if not gaps.size:
        return np.zeros((0, 2), int)
    pairs = np.column_stack([np.arange(len(gaps)), gaps.argmin(1)])
    return pairs[gaps.argmin(0)[pairs[:, 1]] == pairs[:, 0]]


def pair_metrics(one: Found, other: Found, homography: np.ndarray) -> dict[str, float]:
    """`homography` leads from the first image to the second."""
    sources, targets = one.keypoints[:, :2].astype(float), other.keypoints[:, :2].astype(float)
    gaps = distances(one.descriptors, other.descriptors)
    moved = (projected(sources, homography), projected(targets, np.linalg.inv(homography)))
    visible = [
        ((points >= 0) & (points <= np.array(frame[::-1]) - 1)).all(1)
        for points, frame in zip(moved, (other.frame, one.frame), strict=True)
    ]
    near, matched = list[bool](), []
    directions = zip(moved, (targets, sources), (gaps, gaps.T), (visible, visible[::-1]), strict=True)
    for warped, detected, costs, (rows, columns) in directions:
        errors = distances(warped[rows], detected[columns])
        near += list(np.any(errors <= 3, axis=1))
        nearest = costs[rows][:, columns].argmin(1) if errors.size else None
        matched.append(0 if nearest is None else (errors[np.arange(len(errors)), nearest] <= 3).mean())
    pairs = mutual_matches(gaps)
    errors = np.linalg.norm(moved[0][pairs[:, 0]] - targets[pairs[:, 1]], axis=1)
    corners = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]) * (np.array(one.frame[::-1]) - 1.0)
    fitted = cv2.findHomography(sources[pairs[:, 0]], targets[pairs[:, 1]], cv2.RANSAC)[0] if len(pairs) >= 4 else None
    corner_error = np.inf
    if fitted is not None:
        corner_error = np.linalg.norm(projected(corners, fitted) - projected(corners, homography), axis=1).mean()
    return {
        "repeatability": float(np.mean(near)) if near else 0.0,
        "matching_score": float(np.mean(matched)),
        **{f"mma{pixels}": float((errors <= pixels).sum() / max(1, len(errors))) for pixels in MATCH_PIXELS},
        **{f"homography{pixels}": float(corner_error <= pixels) for pixels in HOMOGRAPHY_PIXELS},
    }
