"""What the formats of local features share: a table with a row for each sighting of a point."""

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

_MOST_BACKGROUND_IOU = 0.1


@dataclass(frozen=True)
class Sightings:
    """Points in one view of one image."""

    image: str | bytes
    frame: tuple[int, int]
    keypoints: np.ndarray
    """In the view's pixels."""
    points: np.ndarray
    """Which point each is, or `BACKGROUND` for a place without one."""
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
    counts = [len(each.points) for each in sightings]
    if not sum(counts):
        raise InputError("no keypoint was found that has room for its patch; use larger photos, or lower least_scale")

    def repeated(values: Iterable[object]) -> np.ndarray:
        return np.array(list(values)).repeat(counts, 0)

    files = file_column([each.image for each in sightings])
    columns = {
        "image": files.take(repeated(range(len(sightings)))),
        "frame": array_column(repeated(each.frame for each in sightings)),
        "keypoint": array_column(np.concatenate([each.keypoints for each in sightings]).astype(float)),
        "point": np.concatenate([each.points for each in sightings]).astype(np.int64),
        "group": repeated(each.group for each in sightings),
        "view": array_column(repeated(each.view for each in sightings)),
        "light": array_column(repeated(each.light for each in sightings).astype(float)),
        "cell": np.concatenate(
            [np.full(len(each.points), -1) if each.cells is None else each.cells for each in sightings]
        ),
    }
    return pa.table(columns)


def with_background(
    keypoints: np.ndarray,
    points: np.ndarray,
    every: np.ndarray,
    frame: tuple[int, int],
    count: int,
    seed: Sequence[int],
) -> tuple[np.ndarray, np.ndarray]:
    """Adds up to `count` places, at the points' scales, whose middle squares hardly overlap `every` keypoint's."""
    if not len(keypoints):
        return keypoints, points
    chance, tries = np.random.default_rng(seed), 4 * count
    scales = chance.choice(keypoints[:, 2], tries)[:, None]
    margins = 1 + 2**0.5 * REACH * scales
    places = margins + chance.random((tries, 2)) * (np.array(frame[::-1]) - 1 - 2 * margins)
    own, others, free = (REACH / 2 * scales).astype(np.float32), (REACH / 2 * every[:, 2]).astype(np.float32), []
    for rows in np.array_split(np.arange(tries), 1 + tries * len(every) // 500_000):
        gaps = (np.abs(places[rows, axis, None] - every[:, axis], dtype=np.float32) for axis in (0, 1))
        across, down = ((own[rows] + others - gap).clip(0, 2 * np.minimum(own[rows], others)) for gap in gaps)
        both = across * down
        free += rows[(both <= _MOST_BACKGROUND_IOU * (4 * own[rows] ** 2 + 4 * others**2 - both)).all(1)].tolist()
    added = np.column_stack([places, scales, np.zeros(tries)])[free[:count]]
    return np.vstack([keypoints, added]), np.append(points, np.full(len(added), BACKGROUND))
