import re
from typing import Literal

import numpy as np

from raytrain.data.decoders import UNREADABLE, open_rgb
from raytrain.data.media.rendering import AS_STORED
from raytrain.errors import InputError
from raytrain.formats.base import IMAGE_SUFFIXES, fields_of, numbers_of
from raytrain.host import on_all_cores
from raytrain.scorers.base import FileScorer, Say, by_name, subfolder
from raytrain.storage import StoragePath
from raytrain.tasks.segmentation.road_scores import LEVELS, kitti_scores

_CELL_METRES, _LEFT, _FAR, _ROWS, _COLUMNS = 0.05, -10, 46, 800, 400


class KittiRoad(FileScorer):
    view: Literal["camera", "birds_eye"] = "camera"
    """The benchmark scores in bird's-eye view, which needs `calib/` beside the masks' folder."""

    def score(self, truth: StoragePath, predictions: StoragePath, say: Say) -> dict[str, float]:
        masks = subfolder(truth, "data_road/training/gt_image_2", "training/gt_image_2", "gt_image_2")
        pairs = self.paired(_road_files(masks), _road_files(predictions), predictions, say)
        histogram = np.sum(on_all_cores(lambda pair: self._histogram(*pair), pairs), axis=0)
        return kitti_scores(histogram) | {"images": len(pairs)}

    def _histogram(self, mask_file: StoragePath, file: StoragePath | None) -> np.ndarray:
        mask = _pixels(mask_file)
        predicted = _pixels(file) if file else np.zeros_like(mask)
        if predicted.shape != mask.shape:
            raise InputError(f"{file} is {list(predicted.shape[:2])}, but its mask is {list(mask.shape[:2])}")
        if (predicted[..., 0] != predicted[..., 2]).any():
            raise InputError(f"{file} is in colour; expected a grey picture of the road's probability")
        is_labelled, is_road = mask[..., 0] > 0, mask[..., 2] > 0
        bins = np.where(is_labelled, is_road * LEVELS + predicted[..., 0], 2 * LEVELS)
        if self.view == "birds_eye":
            name = re.sub(r"(?i)_road_(.*)\.\w+$", r"_\1.txt", mask_file.name)
            bins = bins[_birds_eye_pixels(mask_file.parent.parent / "calib" / name, *bins.shape)]
        return np.bincount(bins.ravel(), minlength=2 * LEVELS)[: 2 * LEVELS].reshape(2, LEVELS)


def _road_files(folder: StoragePath) -> dict[str, StoragePath]:
    named = by_name(folder, IMAGE_SUFFIXES)
    return {name.replace("_road_", "_"): file for name, file in named.items() if "_lane_" not in name}


def _pixels(file: StoragePath) -> np.ndarray:
    try:
        return np.asarray(open_rgb(file.read_within(), rendering=AS_STORED))
    except UNREADABLE as error:
        raise InputError(f"{file}: {error}") from None


def _birds_eye_pixels(calibration: StoragePath, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The row and column of the pixel that shows each cell of the ground, for the cells in view."""
    lines = {name.rstrip(":"): numbers_of(rest, where) for where, (name, *rest) in fields_of(calibration)}
    try:
        camera, rectify, to_road = np.reshape(lines["P2"], (3, 4)), np.eye(4), np.eye(4)
        rectify[:3, :3] = np.reshape(lines["R0_rect"], (3, 3))
        to_road[:3] = np.reshape(lines["Tr_cam_to_road"], (3, 4))
        projection = camera @ rectify @ np.linalg.inv(to_road)
    except (KeyError, ValueError) as error:
        raise InputError(f"{calibration}: expected P2, R0_rect and Tr_cam_to_road: {error!r}") from None
    rows, columns = np.mgrid[:_ROWS, :_COLUMNS].reshape(2, -1) + 0.5
    ground = np.stack([_LEFT + _CELL_METRES * columns, 0 * rows, _FAR - _CELL_METRES * rows, np.ones_like(rows)])
    u, v, depth = projection @ ground
    u, v = u / depth, v / depth
    in_view = (u >= 1) & (v >= 1) & (u <= width) & (v <= height)
    return v[in_view].astype(int) - 1, u[in_view].astype(int) - 1
