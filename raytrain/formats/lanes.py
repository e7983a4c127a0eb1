"""What the lane formats share: the table."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raytrain.data.labels import lanes
from raytrain.data.labels.lanes import Lane
from raytrain.data.samples import array_column
from raytrain.formats.base import file_column


@dataclass(frozen=True)
class Scene:
    image: str | bytes
    frame: tuple[int, int]
    lanes: Sequence[Lane]
    mask: str | bytes
    flags: Sequence[bool]
    category: int = -1
    rows: Sequence[float] = ()
    """TuSimple's `h_samples`."""


def drawn_scene(
    image: str | bytes, frame: tuple[int, int], lines: Sequence[Lane], slots: Sequence[int], count: int, thickness: int
) -> Scene:
    mask = lanes.drawing(lines, slots, frame, max(1, thickness))
    return Scene(image, frame, lines, mask, [slot in slots for slot in range(1, count + 1)])


def lane_table(scenes: Sequence[Scene]) -> pa.Table:
    points = [lanes.numbered(scene.lanes, range(1, len(scene.lanes) + 1)) for scene in scenes]
    offsets = np.cumsum([0, *map(len, points)]).astype(np.int32)
    columns = {
        "image": file_column([scene.image for scene in scenes]),
        "mask": file_column([scene.mask for scene in scenes]),
        "flags": pa.array([scene.flags for scene in scenes], pa.list_(pa.bool_(), len(scenes[0].flags))),
        "frame": pa.array([scene.frame for scene in scenes], pa.list_(pa.int32(), 2)),
        "points": pa.ListArray.from_arrays(offsets, array_column(np.concatenate(points))),
        "lane_count": [len(scene.lanes) for scene in scenes],
        "category": [scene.category for scene in scenes],
        "rows": pa.array([scene.rows for scene in scenes], pa.list_(pa.float32())),
    }
    return pa.table(columns)


def slot_names(count: int) -> dict[str, int]:
    return {f"lane{slot}": slot for slot in range(1, count + 1)}
