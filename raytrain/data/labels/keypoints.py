"""Keypoints as rows of x, y, scale and angle, and the patches around them.

Pixel centres are whole numbers. Angles are in radians, from x towards y. A patch reaches 12 scales from its centre.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any

import cv2
import numpy as np

from raytrain.data.decoders import PartsDecoder, Pixels, open_rgb

REACH = 12
BACKGROUND = -1
SHEET_CELL, SHEET_COLUMNS = 64, 16
UNLIT = (1.0, 0.0, 0.0, 0.0)
"""A view's lighting is a contrast, a brightness, and the sigmas of noise and of blur."""


def grey(content: bytes) -> Pixels:
    return np.asarray(open_rgb(content).convert("L"))


def sift_keypoints(image: Pixels) -> np.ndarray:
    """One per location, the strongest first."""
    detected = _sift().detect(image)
    rows = np.array([(*point.pt, point.size / 2, math.radians(point.angle), -point.response) for point in detected])
    rows = rows.reshape(-1, 5)
    rows = rows[np.lexsort(rows.T)]
    _, strongest = np.unique(rows[:, :2].round(), axis=0, return_index=True)
    return rows[np.sort(strongest), :4]


def sift_descriptors(image: Pixels, keypoints: np.ndarray) -> np.ndarray:
    """Each is taken from the level of SIFT's pyramid that suits its scale, as for the points that SIFT finds itself."""
    points = as_opencv(keypoints)
    for point in points:
        level = max(-2, round(3 * math.log2(point.size / 3.2)))
        octave = min((level - 1) // 3, int(math.log2(min(image.shape))) - 3)
        point.octave = (octave & 255) | (min(3, level - 3 * octave) << 8)
    return np.asarray(_sift().compute(image, points)[1]) if points else np.zeros((0, 128), np.float32)


def as_opencv(keypoints: np.ndarray) -> list[cv2.KeyPoint]:
    """A fifth column is the response."""
    return [
        cv2.KeyPoint(x, y, 2 * scale, math.degrees(angle) % 360, *rest)
        for x, y, scale, angle, *rest in keypoints.tolist()
    ]


def _sift() -> Any:
    return cv2.SIFT.create(enable_precise_upscale=True)


def projected(points: np.ndarray, homography: np.ndarray) -> np.ndarray:
    """... x 2 points through one 3 x 3 matrix, or through one each."""
    moved = (homography[..., :2] * points[..., None, :]).sum(-1) + homography[..., 2]
    return np.asarray(moved[..., :2] / moved[..., 2:])


def carried(keypoints: np.ndarray, homography: np.ndarray) -> np.ndarray:
    """The scale follows the root of the local Jacobian's determinant, and the angle its nearest rotation."""
    points = projected(keypoints[:, :2], homography)
    depths = keypoints[:, :2] @ homography[2, :2] + homography[2, 2]
    jacobians = (homography[:2, :2] - points[:, :, None] * homography[2, :2]) / depths[:, None, None]
    (a, b), (c, d) = jacobians.transpose(1, 2, 0)
    scales = keypoints[:, 2] * np.sqrt(np.abs(a * d - b * c))
    angles = keypoints[:, 3] + np.arctan2(c - b, a + d)
    return np.column_stack([points, scales, angles])


def patch_maps(keypoints: np.ndarray, reach: float) -> np.ndarray:
    """For each keypoint, the matrix from its upright patch's coordinates, -1 to 1, to the image's."""
    maps = np.zeros((len(keypoints), 3, 3))
    maps[:, 0, 0] = maps[:, 1, 1] = reach * keypoints[:, 2]
    maps[:, :2, 2], maps[:, 2, 2] = keypoints[:, :2], 1
    return maps


def are_inside(maps: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """Whether each patch keeps a pixel from its image's border."""
    corners = projected(np.array([[-1.0, -1], [-1, 1], [1, -1], [1, 1]]), maps[:, None])
    return np.asarray(((corners >= 1) & (corners <= frames[..., None, ::-1] - 2)).all((1, 2)))


class Pyramid:
    """An image at halving sizes, so that a large patch is not cut from single pixels."""

    def __init__(self, image: Pixels) -> None:
        self._levels = [image]

    def patches(self, matrices: np.ndarray, side: int) -> Pixels:
        to_patch = np.array([[2 / (side - 1), 0, -1], [0, 2 / (side - 1), -1], [0, 0, 1]])
        steps = 2 / (side - 1) * np.sqrt(np.abs(np.linalg.det(matrices) / matrices[:, 2, 2] ** 3))
        levels = np.floor(np.log2(steps.clip(min=1e-9)) + 0.25).clip(0, 12).astype(int)
        while len(self._levels) <= levels.max():
            self._levels.append(cv2.pyrDown(self._levels[-1]))
        to_levels = 0.5 ** (levels[:, None, None] * np.array([[1], [1], [0]])) * matrices @ to_patch
        flags, patches = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, np.empty((len(levels), side, side), np.uint8)
        for level, matrix, patch in zip(levels, to_levels, patches, strict=True):
            cv2.warpPerspective(self._levels[level], matrix, (side, side), patch, flags, cv2.BORDER_REPLICATE)
        return patches


@dataclass(frozen=True)
class PatchDecoder(PartsDecoder):
    side: int
    context = ("map", "light", "cell")

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.side, self.side)

    def parts(self, file: IO[bytes], contexts: Sequence[tuple[Any, ...]], out: Pixels) -> None:
        image = grey(file.read())
        whole = Pyramid(image)
        for index, (matrix, light, cell) in enumerate(contexts):
            pyramid = whole if cell < 0 else Pyramid(_cell(image, cell))
            out[index] = _lit(pyramid.patches(np.reshape(matrix, (1, 3, 3)), self.side)[0], light, matrix)


def _cell(sheet: Pixels, cell: int) -> Pixels:
    top, left = (SHEET_CELL * index for index in divmod(cell, SHEET_COLUMNS))
    if sheet.shape != (SHEET_CELL * SHEET_COLUMNS,) * 2:
        raise ValueError(f"a sheet of patches is 1024 x 1024, not {sheet.shape[0]} x {sheet.shape[1]}")
    return sheet[top : top + SHEET_CELL, left : left + SHEET_CELL]


def _lit(patch: Pixels, light: Sequence[float], seed: Sequence[float]) -> Pixels:
    if tuple(light) == UNLIT:
        return patch
    contrast, brightness, noise, blur = light
    values = cv2.GaussianBlur(patch, (0, 0), blur * len(patch)) if blur * len(patch) > 0.3 else patch
    rng = np.random.default_rng(np.array(seed).view(np.uint64))
    grain = rng.standard_normal(patch.shape, np.float32) * np.float32(noise)
    offset = np.float32(128 * (1 - contrast) + brightness + 0.5)
    return np.asarray((np.float32(contrast) * values + offset + grain).clip(0, 255), np.uint8)
