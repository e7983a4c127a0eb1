"""A plain folder of photos. SIFT finds points in each, and random homographies and lighting give further views."""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
import pyarrow as pa
from pydantic import Field

from raytrain.data.labels import keypoints
from raytrain.data.labels.keypoints import REACH, UNLIT
from raytrain.data.samples import Dataset
from raytrain.formats.base import each_readable, files_in, path_column
from raytrain.formats.keypoints import KeypointFormat, Sightings, keypoint_table, with_background
from raytrain.recipe.fields import Amount, Count, Fraction, Positive, Section
from raytrain.storage import StoragePath


class Views(Section):
    points: Annotated[Count, Field(le=100_000)] = 200
    """The most that are taken from a photo, the strongest first."""
    views: Annotated[int, Field(ge=2, le=64)] = 4
    """How often each photo is seen: once as it is, and otherwise changed."""
    rotate: Amount = 40.0
    """The largest rotation of a view, in degrees."""
    tilt: Annotated[float, Field(ge=1, le=4)] = 1.7
    """The most that a view is stretched in one direction against the other."""
    lighting: Fraction = 1.0
    """Scales the changes of contrast (up to 50%), brightness (50 levels), noise (10 levels) and blur."""
    least_scale: Positive = 1.6
    """Smaller keypoints are left out. A patch is 24 scales wide."""

    def sightings(self, image: str | bytes, content: bytes, number: int, seed: int) -> list[Sightings]:
        pixels = keypoints.grey(content)
        frame = (pixels.shape[0], pixels.shape[1])
        min_side = math.ceil(2 * REACH * 2**0.5 * self.least_scale) + 3
        if min(frame) < min_side:
            size = f"{frame[1]}x{frame[0]}"
            raise ValueError(f"{size} is too small for a patch, which needs {min_side} pixels; or lower least_scale")
        detected = keypoints.sift_keypoints(pixels)
        fits = keypoints.are_inside(keypoints.patch_maps(detected, REACH * 2**0.5), np.array(frame))
        kept = detected[fits & (detected[:, 2] >= self.least_scale)][: self.points]
        points = number * self.points + np.arange(len(kept))
        plain = with_background(kept, points, detected, frame, len(kept), [seed, number])
        views = [Sightings(image, frame, *plain, number)]
        rng = np.random.default_rng([seed, number, 1])
        for _ in range(self.views - 1):
            homography = self._homography(rng, frame)
            jitter = rng.uniform((-0.5, -50, 0, -0.01), (0.5, 50, 10, 0.02)).clip((-1, -255, 0, 0))
            light = np.add(UNLIT, self.lighting * jitter)
            warped = keypoints.carried(kept, homography)
            views.append(Sightings(image, frame, warped, points, number, np.linalg.inv(homography), light))
        return views

    def _homography(self, rng: np.random.Generator, frame: tuple[int, int]) -> np.ndarray:
        def rotation(angle: float) -> np.ndarray:
            return np.array([[math.cos(angle), -math.sin(angle), 0], [math.sin(angle), math.cos(angle), 0], [0, 0, 1]])

        stretch = self.tilt ** (rng.random() / 2)
        direction = rng.uniform(0, math.pi)
        matrix = rotation(direction + math.radians(self.rotate) * rng.uniform(-1, 1))
        matrix = matrix @ np.diag([stretch, 1 / stretch, rng.uniform(0.8, 1.25)]) @ rotation(-direction)
        matrix[2, :2] = rng.uniform(-0.2, 0.2, 2) / max(frame)
        return np.asarray(matrix @ [[1, 0, -frame[1] / 2], [0, 1, -frame[0] / 2], [0, 0, 1]])


class Photos(Views, KeypointFormat):
    def survey(self) -> Dataset:
        root = self.folder()
        train, val = (pa.table({"image": path_column(root, paths)}) for paths in self._paths(root))
        return Dataset(root, train, val or None)

    def _paths(self, root: StoragePath) -> tuple[Sequence[str], Sequence[str]]:
        train, val = self.splits(root)
        val_paths = files_in(val) if val else []
        paths = [path for path in files_in(train or root) if not (val and path.startswith(f"{val.path}/"))]
        if not (kept := self.without_excluded(root, paths)):
            raise self.wrong_layout("photos")
        return kept, self.without_excluded(root, val_paths)

    def read(self) -> Dataset:
        root = self.folder()
        paths, val_paths = self._paths(root)
        files, unreadable = [root.at(path) for path in (*paths, *val_paths)], list[str]()

        def read(number: int) -> list[Sightings]:
            file = files[number]
            return self.sightings(root.relative(file.path), file.read_within(), number, self.split_seed)

        views = [view for photo in each_readable(read, files, unreadable) for view in photo]
        self.refuse_unreadable(unreadable, views)
        train_table = keypoint_table([view for view in views if view.group < len(paths)])
        val_views = [view for view in views if view.group >= len(paths)]
        return Dataset(root, train_table, keypoint_table(val_views) if val_views else None, unreadable=unreadable)
