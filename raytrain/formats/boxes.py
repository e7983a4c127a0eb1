"""What the detection formats share: frame sizes, the checking of boxes, and the table."""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pyarrow as pa

from raytrain.data.labels.objects import Role
from raytrain.data.samples import picture_size, with_incidental_column
from raytrain.errors import InputError, some
from raytrain.formats.base import FolderFormat, path_column
from raytrain.storage import StoragePath

MAX_OBJECTS = 5000
_CONCURRENT_REQUESTS = 32
_SLACK_PIXELS, _SLACK_FRACTION = 2, 0.01  # labelling tools round outwards
Frame = tuple[int, int]


class Box(NamedTuple):
    where: str
    """The file and line, for errors."""
    corners: Sequence[float]
    label: str
    role: Role = Role.COUNTED
    difficulty: int = 0
    area: float = 0.0
    """Of the object's outline, where the labels state it. COCO's AP by size goes by it."""


class BoxFormat(FolderFormat):
    clip_boxes: bool = False
    """Cut boxes that reach beyond their image, instead of refusing them."""

    def table(
        self, root: StoragePath, images: Sequence[str], boxes_of: Callable[[int, Frame], Iterable[Box]]
    ) -> pa.Table:
        """`boxes_of` is given an image's index and its height and width."""

        def read(index: int) -> tuple[Frame, list[Box]]:
            frame = frame_of(root.at(images[index]))
            if frame is None:  # it is named later, with the other unreadable files
                return (1, 1), []
            boxes = [self._checked(box, frame) for box in boxes_of(index, frame)]
            if len(boxes) > MAX_OBJECTS:
                raise InputError(f"{boxes[-1].where}: an image may have at most {MAX_OBJECTS:,} objects")
            return frame, [box for box in boxes if box.corners[0] < box.corners[2] and box.corners[1] < box.corners[3]]

        with ThreadPoolExecutor(1 if root.is_local else _CONCURRENT_REQUESTS) as pool:
            frames, objects = zip(*pool.map(read, range(len(images))), strict=True)
        table = pa.table({"image": path_column(root, images), **object_columns(frames, objects)})
        areas = [[box.area for box in boxes] for boxes in objects]
        return with_incidental_column(table, "areas", pa.array(areas)) if any(map(any, areas)) else table

    def _checked(self, box: Box, frame: Frame) -> Box:
        left, top, right, bottom = box.corners
        height, width = frame
        shown = f"{box.where}: the box from ({left:g}, {top:g}) to ({right:g}, {bottom:g})"
        if not (all(map(math.isfinite, box.corners)) and left <= right and top <= bottom):
            raise InputError(f"{shown} has a negative or undefined size")
        if max(-left, -top, right - width, bottom - height) <= 0:
            return box
        slack_x, slack_y = (max(_SLACK_PIXELS, _SLACK_FRACTION * side) for side in (width, height))
        if not self.clip_boxes and (max(-left, right - width) > slack_x or max(-top, bottom - height) > slack_y):
            raise InputError(
                f"{shown} lies outside its image, which is {width} wide and {height} high. "
                "Mend it, or set clip_boxes: true under data"
            )
        limits = zip(box.corners, (width, height, width, height), strict=True)
        return box._replace(corners=[min(max(coordinate, 0), side) for coordinate, side in limits])


class LabelFiles(BoxFormat):
    """A text file per image."""

    unlabelled_is_empty: bool = False
    """Take an image without a label file to show no objects, so that all of it is trained as background."""

    def labelled_table(
        self,
        root: StoragePath,
        pairs: Sequence[tuple[str, str]],
        read_boxes: Callable[[StoragePath, Frame], Iterable[Box]],
        unlabelled: list[str],
    ) -> pa.Table:
        """Of images and their label files. The images that are left out for lack of one are added to `unlabelled`."""
        label_files = dict(pairs)
        versions = root.versions(list(label_files.values()))
        missing = dict.fromkeys(image for image, version in zip(label_files, versions, strict=True) if version is None)
        if missing and not ((self.unlabelled_is_empty or self.skip_unlabelled) and len(missing) < len(label_files)):
            raise InputError(
                f"there is no label file for {some([f'{image} ({label_files[image]})' for image in missing], 3)}. "
                "If those images are not labelled, set skip_unlabelled: true under data. If they are known to show no "
                "objects, add empty files, or set unlabelled_is_empty: true"
            )
        images = [image for image, _ in pairs if self.unlabelled_is_empty or image not in missing]
        unlabelled += () if self.unlabelled_is_empty else missing

        def boxes_of(index: int, frame: Frame) -> Iterable[Box]:
            return () if images[index] in missing else read_boxes(root.at(label_files[images[index]]), frame)

        return self.table(root, images, boxes_of)


def frame_of(image: StoragePath) -> Frame | None:
    return picture_size(image.parent, image.name)


def object_columns(frames: Sequence[Frame], objects: Sequence[Sequence[Box]]) -> dict[str, pa.Array]:
    def column(field: str, dtype: pa.DataType) -> pa.Array:
        return pa.array([[getattr(box, field) for box in boxes] for boxes in objects], pa.list_(dtype))

    return {
        "frame": pa.array(frames, pa.list_(pa.int32(), 2)),
        "boxes": column("corners", pa.list_(pa.float64(), 4)),
        "labels": column("label", pa.string()),
        "roles": column("role", pa.uint8()),
        "difficulties": column("difficulty", pa.uint8()),
    }
