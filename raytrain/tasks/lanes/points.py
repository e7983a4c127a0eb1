"""From a lane's map of probabilities to its points."""

import cv2
import numpy as np

from raytrain.data.labels.lanes import CULANE_FRAME, TUSIMPLE_FRAME, Lane
from raytrain.tasks.lanes.spec import LanesSpec

GAP = 20 / CULANE_FRAME[0]
ABSENT = -2
_MAX_TUSIMPLE_LANES, _TUSIMPLE_SLOTS = 5, 6


def smoothed(spec: LanesSpec, probabilities: np.ndarray) -> np.ndarray:
    """Each lane's map as uint8, from the probabilities of the background and all lanes."""
    side = spec.smoothing or 1 + 2 * round(4 * probabilities.shape[2] / 800)
    maps = map(np.ascontiguousarray, probabilities[1:])
    blurred = [cv2.blur(lane_map, (side, side), borderType=cv2.BORDER_CONSTANT) for lane_map in maps]
    return (255 * np.nan_to_num(np.stack(blurred))).astype(np.uint8)


def culane_rows(height: int, frame_height: int, count: int) -> np.ndarray:
    """The map's rows, from 0, of the points from the bottom up."""
    rows = height - np.arange(count) * GAP * height + _past_published(frame_height / height, 590 / 288)
    return (_rounded(rows) - 1).clip(0, height - 1)


def _past_published(cell: float, published: float) -> float:
    """The published rule takes a cell's far edge, which is within a pixel of its middle only at the published size.

    This is how far that edge lies beyond where it does there, in cells of `cell` pixels.
    """
    return (1 - published / cell) / 2


def culane_lanes(
    spec: LanesSpec, maps: np.ndarray, exists: np.ndarray, frame: tuple[int, int], count: int
) -> dict[int, Lane]:
    """By slot, from 1."""
    height, width = maps.shape[1:]
    rows = maps[:, culane_rows(height, frame[0], count)]
    ys = frame[0] - 1 - _rounded(np.arange(count) * GAP * frame[0])
    lanes = {}
    for slot in np.flatnonzero(exists > 0.5).tolist():
        columns = rows[slot].argmax(1) + 1 - _past_published(frame[1] / width, 1640 / 800)
        xs = _rounded(columns * frame[1] / width) - 1
        kept = rows[slot].max(1) / 255 > spec.threshold
        if kept.sum() >= 2:
            lanes[slot + 1] = np.column_stack([xs, ys])[kept].astype(np.float32)
    return lanes


def tusimple_rows(frame: tuple[int, int]) -> np.ndarray:
    """The test set's `h_samples`."""
    return _rounded(np.arange(160, 720, 10) * frame[0] / TUSIMPLE_FRAME[0])


def tusimple_lanes(
    spec: LanesSpec, maps: np.ndarray, exists: np.ndarray, frame: tuple[int, int], ys: np.ndarray
) -> dict[int, np.ndarray]:
    """By slot, from 1: an x, or `ABSENT`, for each of `ys`."""
    height, width = maps.shape[1:]
    rows = maps[:, (ys * height / frame[0]).astype(int).clip(0, height - 1)]
    xs = np.where(rows.max(2) / 255 > spec.threshold, ((rows.argmax(2) + 0.5) * frame[1] / width).astype(int), ABSENT)
    slots = [slot for slot in np.argsort(-exists).tolist() if exists[slot] > 0.5 and (xs[slot] >= 0).sum() >= 2]
    max_lanes = _MAX_TUSIMPLE_LANES if len(exists) <= _TUSIMPLE_SLOTS else None  # more slots are for other roads
    return {slot + 1: xs[slot] for slot in sorted(slots[:max_lanes])}


def as_points(xs: np.ndarray, ys: np.ndarray) -> Lane:
    return np.column_stack([xs, ys])[xs >= 0][::-1].astype(np.float32)


def _rounded(values: np.ndarray) -> np.ndarray:
    """Halves go up."""
    return np.floor(values + 0.5 + 1e-9).astype(int)
