"""What labelling tools share: shapes drawn on images, which become boxes or masks, and tags, which become classes."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from raytrain.data.decoders import IGNORE, MAX_PIXELS, MaskCoding
from raytrain.data.labels.outlines import Outline, Polygons, Runs, packed
from raytrain.data.parts import BACKGROUND
from raytrain.data.samples import Dataset
from raytrain.errors import InputError, some
from raytrain.formats.base import path_column, text_column
from raytrain.formats.class_names import typed_classes
from raytrain.formats.labels.boxes import Box, BoxFormat, Frame, frames_of, scales_to
from raytrain.formats.labels.remarks import Remarks
from raytrain.storage import StoragePath

IGNORED, _BACKGROUNDS = "__ignore__", (BACKGROUND, "_background_")
"""labelme's names for these, which have spread."""
Coordinate = Annotated[float, msgspec.Meta(ge=-MAX_PIXELS, le=MAX_PIXELS)]
_ELLIPSE_CORNERS = 72
_FURTHEST_OUT = 2  # in sides of the image
_SAME_OBJECT_IOU = 0.5


class Shape(NamedTuple):
    where: str
    label: str
    outline: Outline
    is_box: bool = False
    """Drawn as a rectangle, so that it does not say which pixels are the object's."""

    def corners(self) -> np.ndarray:
        points = self.outline.points().astype(np.float64).round(3)
        return np.concatenate([points.min(0), points.max(0)]) if len(points) else np.zeros(4)


@dataclass(frozen=True)
class Drawing:
    """What was drawn on one image."""

    image: str
    where: str
    size: tuple[float, float] = (0, 0)
    """The height and width that the coordinates refer to; 0 for the file's own."""
    shapes: list[Shape] = field(default_factory=list)
    """Later ones lie on top."""
    tags: list[str] = field(default_factory=list)


class DrawnFormat(BoxFormat):
    use_by_task = {"detection": "boxes", "segmentation": "masks", "classification": "tags"}  # noqa: RUF012

    use: Literal["boxes", "masks", "tags"] | None = None
    """Which labels to read: boxes, masks painted from the other shapes, or each image's tag. By default those of the
    task's type."""

    def dataset(
        self, root: StoragePath, splits: Sequence[Sequence[Drawing]], remarks: Remarks, order: Sequence[str] = ()
    ) -> Dataset:
        """`splits` are those for training and validation. `order` is that of the labels, where the tool has one."""
        drawings = [drawing for side in splits for drawing in side]
        kinds = kinds_of(drawings)
        use: str = self.use or (kinds[0] if kinds else "boxes")
        if use not in kinds and not (use == "boxes" and "masks" in kinds):
            found = f"only {' and '.join(kinds)}" if kinds else "no box, outline or tag"
            raise InputError(f"{root} has no labels to make {use} of: the files hold {found}")
        if not splits[0]:
            raise InputError(f"{root} has no labelled images to train on")
        sides, masks, classes = [side for side in splits if side], None, {}
        shapes = [shape for drawing in drawings for shape in drawing.shapes if shape.label != IGNORED]
        labels = {shape.label for shape in shapes if shape.is_box == (use == "boxes")} or {
            shape.label for shape in shapes
        }
        names = typed_classes(root, labels - {*_BACKGROUNDS} if use != "tags" else (), self.exact_labels)
        names.sort(key=lambda name: order.index(name) if name in order else len(order))
        if use == "boxes":
            classes = {name: number for number, name in enumerate(names, 1)}
            tables = [self._boxes(root, side, classes, remarks) for side in sides]
        elif use == "masks":
            masks = drawn_coding(root, names)
            tables = [_masks(root, side, masks, remarks) for side in sides]
        else:
            tables = [self._tags(root, side, remarks) for side in sides]
        return Dataset(root, tables[0], tables[1] if tables[1:] else None, masks, classes, **remarks.fields())

    def _boxes(
        self, root: StoragePath, drawings: Sequence[Drawing], classes: Mapping[str, int], remarks: Remarks
    ) -> pa.Table:
        def boxes_of(index: int, frame: Frame) -> Iterator[Box]:
            drawing = drawings[index]
            scales = scales_to(frame, drawing.size, drawing.where) * 2
            for shape in drawing.shapes:
                if shape.label == IGNORED:
                    yield Box.ignored(shape.where, (shape.corners() * scales).tolist())
                elif shape.label not in classes:
                    remarks.add("Outlines of classes that have no boxes, left out", shape.where)
                elif shape.is_box or not _has_twin(shape, drawing):
                    yield Box(shape.where, (shape.corners() * scales).tolist(), shape.label)

        return self.table(root, [drawing.image for drawing in drawings], boxes_of, remarks)

    def _tags(self, root: StoragePath, drawings: Sequence[Drawing], remarks: Remarks) -> pa.Table:
        if several := next((drawing for drawing in drawings if len(set(drawing.tags)) > 1), None):
            raise InputError(f"{several.where} has the tags {some(several.tags)}, but an image has one class")
        if untagged := [drawing.image for drawing in drawings if not drawing.tags]:
            if not self.skip_unlabelled or len(untagged) == len(drawings):
                raise InputError(
                    f"{some(untagged, 3)} have no tag. To go without, set skip_unlabelled: true under data"
                )
            remarks.unlabelled += untagged
        images, tags = zip(*((drawing.image, drawing.tags[0]) for drawing in drawings if drawing.tags), strict=True)
        return pa.table({"image": path_column(root, images), "label": text_column(tags)})


def kinds_of(drawings: Sequence[Drawing]) -> list[str]:
    are_boxes = {shape.is_box for drawing in drawings for shape in drawing.shapes if shape.label != IGNORED}
    kinds = {"boxes": True in are_boxes, "masks": False in are_boxes, "tags": any(image.tags for image in drawings)}
    return [kind for kind, is_there in kinds.items() if is_there]


def drawn_coding(root: StoragePath, names: Iterable[str]) -> MaskCoding:
    classes = (BACKGROUND, *(name for name in names if name != BACKGROUND))
    if not 2 <= len(classes) <= IGNORE:
        raise InputError(
            f"{root} has {len(classes) - 1} classes, but a mask holds 1 to {IGNORE - 1} and the background"
        )
    return MaskCoding(classes, {**{index: index for index in range(len(classes))}, IGNORE: IGNORE})


def drawn_mask(
    frame: Frame | None, stated: Sequence[float], layers: Sequence[tuple[int, Outline]], where: str
) -> bytes:
    """An image without a frame is named later, with the other unreadable files."""
    if frame is None:
        return packed((1, 1), [])
    scales_to(frame, stated, where)
    height, width = (round(side or own) for side, own in zip(stated, frame, strict=True))
    if not 0 < height * width <= MAX_PIXELS:
        raise InputError(f"{where} is said to have {height * width:,} pixels, and the limit is {MAX_PIXELS:,}")
    rings = b"".join(ring for _, outline in layers if isinstance(outline, Polygons) for ring in outline.rings)
    if not (np.abs(Polygons([rings]).points()) <= _FURTHEST_OUT * max(height, width)).all():
        raise InputError(f"{where} is {width} wide and {height} high, but has an outline that lies far outside")
    return packed((height, width), layers)


def runs(lengths: Sequence[int], place: tuple[int, int, int, int], where: str, by_columns: bool = False) -> Runs:
    if max(place[2] * place[3], *map(abs, place)) > MAX_PIXELS:
        raise InputError(f"{where}: a mask must lie within {MAX_PIXELS:,} pixels")
    try:
        return Runs.of(lengths, place, "F" if by_columns else "C")
    except ValueError as error:
        raise InputError(f"{where}: {error}") from None


def polygon(points: Sequence[Sequence[float]], where: str) -> Polygons:
    if len(points) < 3 or any(len(point) != 2 for point in points):
        raise InputError(f"{where}: a polygon needs three or more points of x and y")
    return Polygons.of([np.ravel(points)])


def rectangle(corners: Sequence[float], degrees: float = 0, pivot: Sequence[float] | None = None) -> Polygons:
    """Turned clockwise about `pivot`, by default its centre."""
    left, top, right, bottom = corners
    points = np.array([[left, top], [right, top], [right, bottom], [left, bottom]], np.float64)
    return _turned(points, degrees, points.mean(0) if pivot is None else np.asarray(pivot))


def ellipse(centre: Sequence[float], radii: Sequence[float], degrees: float = 0) -> Polygons:
    angles = np.linspace(0, 2 * math.pi, _ELLIPSE_CORNERS, endpoint=False)
    return _turned(np.stack([np.cos(angles), np.sin(angles)], 1) * radii + centre, degrees, np.asarray(centre))


def _turned(points: np.ndarray, degrees: float, pivot: np.ndarray) -> Polygons:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return Polygons.of([((points - pivot) @ np.array([[cos, sin], [-sin, cos]]) + pivot).ravel()])


def _masks(root: StoragePath, drawings: Sequence[Drawing], coding: MaskCoding, remarks: Remarks) -> pa.Table:
    values = {name: index for index, name in enumerate(coding.classes)} | dict.fromkeys(_BACKGROUNDS, 0)
    images, masks = [drawing.image for drawing in drawings], []
    for drawing, frame in zip(drawings, frames_of(root, images), strict=True):
        layers: list[tuple[int, Outline]] = []
        for shape in drawing.shapes:
            if shape.label == IGNORED or not shape.is_box:
                layers.append((values.get(shape.label, IGNORE), shape.outline))
            elif shape.label not in values:
                remarks.add("Boxes of classes that have no outlines, left out", shape.where)
            elif not _has_twin(shape, drawing):
                remarks.add("Objects with only a box, whose pixels give no loss", shape.where)
                layers.insert(0, (IGNORE, shape.outline))
        masks.append(drawn_mask(frame, drawing.size, layers, drawing.where))
    return pa.table({"image": path_column(root, images), "mask": pa.array(masks, pa.large_binary())})


def _has_twin(shape: Shape, drawing: Drawing) -> bool:
    """Whether its object was drawn twice, as a box and as an outline."""
    others = [
        other.corners() for other in drawing.shapes if other.label == shape.label and other.is_box != shape.is_box
    ]
    if not others:
        return False
    own, corners = shape.corners(), np.array(others)
    shared = (np.minimum(own[2:], corners[:, 2:]) - np.maximum(own[:2], corners[:, :2])).clip(0).prod(1)
    union = (own[2:] - own[:2]).prod() + (corners[:, 2:] - corners[:, :2]).prod(1) - shared
    return bool((shared > _SAME_OBJECT_IOU * union).any())
