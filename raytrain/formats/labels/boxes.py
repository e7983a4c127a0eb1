"""What the detection formats share: frame sizes, the checking of boxes, and the table."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrain.data.labels.objects import Role
from raytrain.data.samples import picture_size, with_incidental_column
from raytrain.errors import InputError
from raytrain.formats.base import FolderFormat, path_column
from raytrain.formats.labels.remarks import Remarks
from raytrain.storage import StoragePath

MAX_OBJECTS = 5000
_CONCURRENT_REQUESTS = 32
# Tools let a box overhang its image. One that reaches further is more likely in other units, or of another image.
_SLACK_PIXELS, _SLACK_FRACTION = 2, 0.1
_ROUNDING_PIXELS = 0.5
_ASPECT_TOLERANCE = 0.02
Frame = tuple[int, int]
T = TypeVar("T")


class Box(NamedTuple):
    where: str
    """The file and line, for errors."""
    corners: Sequence[float]
    label: str
    role: Role = Role.COUNTED
    difficulty: int = 0

    @classmethod
    def ignored(cls, where: str, corners: Sequence[float]) -> "Box":
        """A region that may hold objects of any class."""
        return cls(where, corners, "", Role.REGION)


@dataclass(frozen=True)
class Boxes:
    """Those of a whole split, in the order of their images."""

    images: np.ndarray
    """The index of each box's image."""
    corners: np.ndarray
    columns: dict[str, pa.Array]
    """`labels`, `roles` and `difficulties`."""
    where: Callable[[int], str]
    areas: np.ndarray | None = None
    """Of the objects' outlines, where the labels state them. COCO's AP by size goes by these."""

    @classmethod
    def of(cls, by_image: Sequence[Sequence[Box]]) -> "Boxes":
        boxes = [box for image_boxes in by_image for box in image_boxes]
        columns = {
            "labels": pa.array([box.label for box in boxes], pa.string()),
            "roles": pa.array([box.role for box in boxes], pa.uint8()),
            "difficulties": pa.array([box.difficulty for box in boxes], pa.uint8()),
        }
        images = np.repeat(np.arange(len(by_image)), [len(image_boxes) for image_boxes in by_image])
        corners = np.array([box.corners for box in boxes], np.float64).reshape(-1, 4)
        return cls(images, corners, columns, lambda index: boxes[index].where)

    def offsets(self, image_count: int) -> np.ndarray:
        return np.searchsorted(self.images, np.arange(image_count + 1)).astype(np.int32)

    def selected(self, is_kept: np.ndarray) -> "Boxes":
        if is_kept.all():
            return self
        rows = np.flatnonzero(is_kept)
        columns = {name: values.take(rows) for name, values in self.columns.items()}
        areas = None if self.areas is None else self.areas[rows]
        return Boxes(self.images[rows], self.corners[rows], columns, lambda index: self.where(rows[index]), areas)


class BoxFormat(FolderFormat):
    clip_boxes: bool = False
    """Cut boxes that reach beyond their image by more than a tenth of it too, instead of refusing them."""

    def table(
        self,
        root: StoragePath,
        images: Sequence[str],
        boxes_of: Callable[[int, Frame], Iterable[Box]],
        remarks: Remarks,
    ) -> pa.Table:
        """`boxes_of` is given an image's index and its height and width."""
        frames = frames_of(root, images)
        by_image = each_file(
            root, lambda index: list(boxes_of(index, frame)) if (frame := frames[index]) else [], images
        )
        return self.table_of(root, images, frames, Boxes.of(by_image), remarks)

    def table_of(
        self, root: StoragePath, images: Sequence[str], frames: Sequence[Frame | None], boxes: Boxes, remarks: Remarks
    ) -> pa.Table:
        """An image without a frame has no boxes. It is named later, with the other unreadable files."""
        sizes = np.array([frame or (1, 1) for frame in frames], np.int32).reshape(-1, 2)
        if (counts := np.bincount(boxes.images, minlength=1)).max() > MAX_OBJECTS:
            last = counts[: counts.argmax() + 1].sum() - 1
            raise InputError(f"{boxes.where(last)}: an image may have at most {MAX_OBJECTS:,} objects")
        if 0 < boxes.corners.max(initial=0) <= 1 + _SLACK_FRACTION and sizes.max() > 2 and not self.legacy_layout:
            raise InputError(
                f"{boxes.where(0)}: all boxes lie in the first pixel. They must be in pixels, not fractions"
            )
        boxes = self._inside(boxes, sizes[boxes.images, ::-1], remarks)
        table = pa.table({"image": path_column(root, images), **object_columns(sizes, boxes)})
        if boxes.areas is None or not boxes.areas.any():
            return table
        return with_incidental_column(table, "areas", pa.ListArray.from_arrays(boxes.offsets(len(images)), boxes.areas))

    def _inside(self, boxes: Boxes, sides: np.ndarray, remarks: Remarks) -> Boxes:
        """`sides` are the width and height of each box's image."""
        starts, ends = boxes.corners[:, :2], boxes.corners[:, 2:]

        def shown(index: int) -> str:
            return "{}: the box from ({:g}, {:g}) to ({:g}, {:g})".format(boxes.where(index), *boxes.corners[index])

        if (is_undefined := ~(np.isfinite(boxes.corners).all(1) & (starts <= ends).all(1))).any():
            raise InputError(f"{shown(is_undefined.argmax())} has a negative or undefined size")
        overhang = np.maximum(-starts, ends - sides, dtype=np.float32)
        is_far_out = (overhang > np.maximum(_SLACK_PIXELS, _SLACK_FRACTION * sides)).any(1)
        if is_far_out.any() and not self.clip_boxes:
            width, height = sides[is_far_out.argmax()]
            raise InputError(
                f"{shown(is_far_out.argmax())} lies outside its image, which is {width} wide and {height} high. "
                "Mend it, or set clip_boxes: true under data"
            )
        is_cut = (overhang > _ROUNDING_PIXELS).any(1)
        for corner in (starts, ends):  # in place, since there may be millions
            corner.clip(0, sides, out=corner)
        has_area = (starts[:, 0] < ends[:, 0]) & (starts[:, 1] < ends[:, 1])
        outcomes = {"Boxes cut at their image's edge": is_cut & has_area, "Boxes without area, left out": ~has_area}
        for what, are_such in outcomes.items():
            if are_such.any():
                remarks.add(what, boxes.where(are_such.argmax()), int(are_such.sum()))
        return boxes.selected(has_area)


def each_file(root: StoragePath, work: Callable[[int], T], files: Sequence[object]) -> list[T]:
    """`work` for each index. Threads only pay while they wait for object storage."""
    if root.is_local:
        return [work(index) for index in range(len(files))]
    with ThreadPoolExecutor(_CONCURRENT_REQUESTS) as pool:
        return list(pool.map(work, range(len(files))))


def frame_of(image: StoragePath) -> Frame | None:
    return picture_size(image.parent, image.name)


def frames_of(root: StoragePath, images: Sequence[str]) -> list[Frame | None]:
    return each_file(root, lambda index: picture_size(root, root.relative(images[index])), images)


def scales_to(frame: Frame, stated: Sequence[Any], image: object) -> tuple[float, float]:
    """For x and y. Labels are in the pixels of the stated height and width, but a file may have been resized."""
    height, width = stated[0] or frame[0], stated[1] or frame[1]
    scale_x, scale_y = frame[1] / width, frame[0] / height
    if not (scale_y > 0 and abs(scale_x / scale_y - 1) <= _ASPECT_TOLERANCE):
        raise InputError(
            f"{image} is said to be {width:g} wide and {height:g} high, but upright it is "
            f"{frame[1]} and {frame[0]}. Its labels may have been drawn without its EXIF rotation"
        )
    return scale_x, scale_y


def turned_corners(corners: Any, degrees: Any) -> np.ndarray:
    """The upright boxes around boxes that were turned about their centres."""
    corners, radians = np.asarray(corners, np.float64), np.radians(degrees)[..., None]
    centres, halves = (corners[..., :2] + corners[..., 2:]) / 2, (corners[..., 2:] - corners[..., :2]) / 2
    halves = (np.abs(np.cos(radians)) * halves + np.abs(np.sin(radians)) * halves[..., ::-1]).round(9)
    return np.concatenate([centres - halves, centres + halves], -1)


def box_labels(tables: Iterable[pa.Table]) -> set[str]:
    return {name for table in tables for name in pc.list_flatten(table["labels"]).unique().to_pylist() if name}


def object_columns(frames: Any, boxes: Boxes) -> dict[str, pa.Array]:
    ends = boxes.offsets(len(frames))
    by_box = {"boxes": pa.FixedSizeListArray.from_arrays(boxes.corners.ravel(), 4), **boxes.columns}
    return {
        "frame": pa.FixedSizeListArray.from_arrays(np.asarray(frames, np.int32).ravel(), 2),
        **{name: pa.ListArray.from_arrays(ends, values) for name, values in by_box.items()},
    }
