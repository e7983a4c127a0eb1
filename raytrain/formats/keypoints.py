"""What the formats of local features share: a table with a row for each observation of a point."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import pyarrow as pa

from raytrain.data.labels.keypoints import BACKGROUND, REACH, UNLIT
from raytrain.data.samples import array_column
from raytrain.errors import InputError
from raytrain.formats.base import FolderFormat, file_column
from raytrain.recipe.fields import Positive

_MAX_BACKGROUND_IOU = 0.1


@dataclass(frozen=True)
class Sightings:
    """Points in one view of one image."""

    image: str | bytes
    frame: tuple[int, int]
    keypoints: np.ndarray
    """In the view's pixels."""
    points: np.ndarray
    """Which point each is, or `BACKGROUND` for a location without one."""
    group: int = 0
    """A group is held out for validation whole."""
    view: np.ndarray = field(default_factory=lambda: np.eye(3))
    """From the view's pixels to the image's."""
    light: Sequence[float] = UNLIT
    cells: np.ndarray | None = None
    """For patches that lie ready in a sheet: their numbers there."""


class KeypointFormat(FolderFormat):
    opens_files: ClassVar[bool] = True

    least_scale: Positive = 2.0
    """Smaller keypoints are left out. A patch is 24 scales wide."""


def keypoint_table(sightings: Sequence[Sightings]) -> pa.Table:
    counts = [len(seen.points) for seen in sightings]
    if not sum(counts):
        raise InputError("no keypoint was found that has room for its patch; use larger photos, or lower least_scale")

    def repeated(values: Iterable[object]) -> np.ndarray:
        return np.array(list(values)).repeat(counts, 0)

    files = file_column([seen.image for seen in sightings])
    cells = [np.full(len(seen.points), -1) if seen.cells is None else seen.cells for seen in sightings]
    columns = {
        "image": files.take(repeated(range(len(sightings)))),
        "frame": array_column(repeated(seen.frame for seen in sightings)),
        "keypoint": array_column(np.concatenate([seen.keypoints for seen in sightings]).astype(float)),
        "point": np.concatenate([seen.points for seen in sightings]).astype(np.int64),
        "group": repeated(seen.group for seen in sightings),
        "view": array_column(repeated(seen.view for seen in sightings)),
        "light": array_column(repeated(seen.light for seen in sightings).astype(float)),
        "cell": np.concatenate(cells),
    }
    return pa.table(columns)


def with_background(
    keypoints: np.ndarray,
    points: np.ndarray,
    detected: np.ndarray,
    frame: tuple[int, int],
    count: int,
    seed: Sequence[int],
) -> tuple[np.ndarray, np.ndarray]:
    """Adds up to `count` locations, at the points' scales, whose central squares hardly overlap a `detected` one's."""
    if not len(keypoints):
        return keypoints, points
    rng = np.random.default_rng(seed)
    tries = 4 * count
    scales = rng.choice(keypoints[:, 2], tries)[:, None]
    margins = 1 + 2**0.5 * REACH * scales
    centres = margins + rng.random((tries, 2)) * (np.array(frame[::-1]) - 1 - 2 * margins)
    radii, other_radii = (REACH / 2 * scales).astype(np.float32), (REACH / 2 * detected[:, 2]).astype(np.float32)
    free = []
    for rows in np.array_split(np.arange(tries), 1 + tries * len(detected) // 500_000):
        gaps = (np.abs(centres[rows, axis, None] - detected[:, axis], dtype=np.float32) for axis in (0, 1))
        radius = radii[rows]
        width, height = ((radius + other_radii - gap).clip(0, 2 * np.minimum(radius, other_radii)) for gap in gaps)
        intersection = width * height
        union = 4 * radius**2 + 4 * other_radii**2 - intersection
        free += rows[(intersection <= _MAX_BACKGROUND_IOU * union).all(1)].tolist()
    added = np.column_stack([centres, scales, np.zeros(tries)])[free[:count]]
    return np.vstack([keypoints, added]), np.append(points, np.full(len(added), BACKGROUND))
