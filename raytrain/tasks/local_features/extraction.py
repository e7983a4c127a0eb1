"""Keypoints and descriptors of a whole image."""

import cv2
import numpy as np
import torch

from raytrain.data.labels import keypoints
from raytrain.data.labels.keypoints import REACH
from raytrain.tasks.local_features import keynet
from raytrain.tasks.local_features.head import Head
from raytrain.tasks.local_features.metrics import Found
from raytrain.tasks.local_features.networks import DETECTOR_KERNEL, DETECTOR_SIDE, Detector
from raytrain.tasks.local_features.spec import LocalFeaturesSpec

_LEVELS_PER_OCTAVE, _LEVELS_COMPARED, _WINDOW = 5, 2, 7
_LONGEST_SHORT_SIDE_DOUBLED, _SHORTEST_SIDE = 1600, 26
_KEYNET_STEP, _KEYNET_WINDOW, _KEYNET_BLUR = 2**0.5, 5, 0.6
_EDGE_RATIO = 12.1
_OUTSIDE = -1e9
_PATCHES_PER_BATCH = 128


def scales_of(frame: tuple[int, ...]) -> list[float]:
    first = 0 if min(frame) <= _LONGEST_SHORT_SIDE_DOUBLED else _LEVELS_PER_OCTAVE
    scales = [2 ** (level / _LEVELS_PER_OCTAVE) for level in range(first, 4 * _LEVELS_PER_OCTAVE + 1)]
    return [scale for scale in scales if min(frame) * _zoom(scale) > _SHORTEST_SIDE]


def _zoom(scale: float) -> float:
    return (DETECTOR_SIDE - 1) / 2 / (REACH * scale)


@torch.inference_mode()
def extract(spec: LocalFeaturesSpec, head: Head, image: np.ndarray) -> Found:
    """Keypoints are rows of x, y, scale, angle and response, and each has a descriptor."""
    is_learned = (spec.detector or ("learned" if spec.subtask in ("kp", "joint") else "sift")) == "learned"
    device = next(head.parameters()).device
    if not is_learned:
        points = np.pad(keypoints.sift_keypoints(image), ((0, 0), (0, 1)))
    elif isinstance(head.kp, keynet.KeyNet):
        points = _detect_by_level(head.kp, image, device)
    else:
        points = _detect_in_scale_space(head.kp, image, device)
    inside = keypoints.are_inside(keypoints.patch_maps(points, REACH / 2), np.array(image.shape))
    points = points[inside][: spec.keypoints]
    pyramid = keypoints.Pyramid(image)
    descriptors = [np.zeros((0, 128), np.float32)]
    for start in range(0, len(points), _PATCHES_PER_BATCH):
        batch = points[start : start + _PATCHES_PER_BATCH]
        pixels = pyramid.patches(keypoints.patch_maps(batch, REACH), spec.size[0])
        patches = torch.from_numpy(pixels).to(device).float()[:, None]
        centres = torch.zeros(len(batch), 2, device=device)
        if spec.subtask != "desc":
            batch[:, 3] = torch.atan2(*head.ori(patches, centres).flip(1).T).cpu().numpy()
        elif spec.stored_angle == "upright":
            batch[:, 3] = 0
        rotations = torch.from_numpy(np.column_stack([np.cos(batch[:, 3]), np.sin(batch[:, 3])])).to(patches)
        descriptors.append(head.desc(patches, centres, rotations).cpu().numpy())
    points[:, 3] %= 2 * np.pi
    return Found(points.astype(np.float32), np.concatenate(descriptors), (image.shape[0], image.shape[1]))


def extract_sift(image: np.ndarray, most: int) -> Found:
    """As OpenCV's users get them."""
    points, descriptors = cv2.SIFT.create(most, enable_precise_upscale=True).detectAndCompute(image, None)
    positions = np.array([point.pt for point in points]).reshape(-1, 2)
    return Found(positions, descriptors if points else np.zeros((0, 128)), (image.shape[0], image.shape[1]))


def _detect_by_level(detector: keynet.KeyNet, image: np.ndarray, device: torch.device) -> np.ndarray:
    """The peaks of each level of a pyramid, best first. A corner has no scale, so several levels may find it."""
    by_level, level, zoom = [np.zeros((0, 5))], image.astype(np.float32), 1.0
    while min(level.shape) > REACH * keynet.SCALE:
        scores = detector.dense(torch.from_numpy(level).to(device)[None, None])[0].cpu().numpy()
        ys, xs, around = _neighbourhoods(scores, scores > _highest_neighbour(scores, _KEYNET_WINDOW))
        offsets, is_round = _refined(around)
        places = (np.column_stack([xs, ys]) + offsets + keynet.BORDER) / zoom
        scales = np.full(len(xs), keynet.SCALE / zoom)
        by_level.append(np.column_stack([places, scales, 0 * scales, around[:, 1, 1]])[is_round])
        level, zoom = _next_level(level), zoom / _KEYNET_STEP
    return _best_first(np.concatenate(by_level))


def _next_level(image: np.ndarray) -> np.ndarray:
    """Its pixel (0, 0) stays where it is."""
    size = [int((side - 1) / _KEYNET_STEP) + 1 for side in image.shape[::-1]]
    blurred = cv2.GaussianBlur(image, (0, 0), _KEYNET_BLUR)
    return cv2.warpAffine(blurred, np.eye(2, 3) / _KEYNET_STEP, size, borderMode=cv2.BORDER_REPLICATE)


def _detect_in_scale_space(detector: Detector, image: np.ndarray, device: torch.device) -> np.ndarray:
    scales, maps, border = scales_of(image.shape), [], DETECTOR_KERNEL // 2
    for zoom in map(_zoom, scales):
        size = [round(side * zoom) for side in image.shape[::-1]]
        interpolation = cv2.INTER_AREA if zoom < 1 else cv2.INTER_LINEAR
        resized = cv2.resize(image.astype(np.float32), size, interpolation=interpolation)
        scores = detector.dense(torch.from_numpy(resized).to(device)).float().cpu().numpy()
        maps.append(cv2.resize(np.pad(scores, border, constant_values=_OUTSIDE), image.shape[::-1]))
    return peaks(maps, scales)


def peaks(maps: list[np.ndarray], scales: list[float]) -> np.ndarray:
    """NMS over position and scale: the strict maxima that lie on no edge, to sub-pixel accuracy, best first."""
    window = np.ones((_WINDOW, _WINDOW), np.uint8)
    highest = [cv2.dilate(scores, window) for scores in maps]
    by_level = [np.zeros((0, 5))]
    for level in range(_LEVELS_COMPARED, len(maps) - _LEVELS_COMPARED):
        others = highest[level - _LEVELS_COMPARED : level] + highest[level + 1 : level + _LEVELS_COMPARED + 1]
        is_peak = maps[level] > np.maximum.reduce([_highest_neighbour(maps[level], _WINDOW), *others])
        ys, xs, around = _neighbourhoods(maps[level], is_peak)
        middle, below, above = around[:, 1, 1], maps[level - 1][ys, xs], maps[level + 1][ys, xs]
        offsets, is_round = _refined(around)
        kept = is_round & (np.minimum(around.min((1, 2)), above) > _OUTSIDE / 1e6)
        with np.errstate(all="ignore"):
            scale_offset = ((below - above) / 2 / (below + above - 2 * middle)).clip(-0.5, 0.5)
        scale = scales[level] * 2 ** (scale_offset / _LEVELS_PER_OCTAVE)
        by_level.append(np.column_stack([np.column_stack([xs, ys]) + offsets, scale, 0 * scale, middle])[kept])
    return _best_first(np.concatenate(by_level))


def _highest_neighbour(scores: np.ndarray, side: int) -> np.ndarray:
    window = np.ones((side, side), np.uint8)
    window[side // 2, side // 2] = 0
    return cv2.dilate(scores, window)


def _neighbourhoods(scores: np.ndarray, is_peak: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows and columns of the peaks, and the 3 x 3 scores around each."""
    ys, xs = (indices + 1 for indices in np.nonzero(is_peak[1:-1, 1:-1]))
    steps = np.arange(-1, 2)
    return ys, xs, scores[ys[:, None, None] + steps[:, None], xs[:, None, None] + steps].astype(float)


def _refined(around: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From a quadratic through each neighbourhood: the x and y of its top, and whether it is no ridge along an edge."""
    middle = around[:, 1, 1]
    dx, dy = (around[:, 1, 2] - around[:, 1, 0]) / 2, (around[:, 2, 1] - around[:, 0, 1]) / 2
    xx, yy = around[:, 1, 2] + around[:, 1, 0] - 2 * middle, around[:, 2, 1] + around[:, 0, 1] - 2 * middle
    xy = (around[:, 2, 2] + around[:, 0, 0] - around[:, 0, 2] - around[:, 2, 0]) / 4
    det = xx * yy - xy**2
    with np.errstate(all="ignore"):
        offsets = np.column_stack([xy * dy - yy * dx, xy * dx - xx * dy]) / det[:, None]
    return offsets.clip(-0.5, 0.5), (xx + yy) ** 2 < _EDGE_RATIO * det


def _best_first(points: np.ndarray) -> np.ndarray:
    return points[np.argsort(-points[:, 4], kind="stable")]
