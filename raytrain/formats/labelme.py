"""labelme's files, which AnyLabeling writes too: a JSON file of shapes for each image."""

import base64
import math
import re
from collections.abc import Iterator

import msgspec
import numpy as np

from raytrain.data.decoders import UNREADABLE, open_mask
from raytrain.data.labels.outlines import Outline, Polygons, Runs
from raytrain.data.samples import Dataset
from raytrain.errors import InputError
from raytrain.formats.base import IMAGE_SUFFIXES, having
from raytrain.formats.finding.images import ImageFinder
from raytrain.formats.finding.pairs import photos_among
from raytrain.formats.inventory import head_of
from raytrain.formats.labels.boxes import each_file
from raytrain.formats.labels.documents import read_json
from raytrain.formats.labels.drawn import Coordinate, Drawing, DrawnFormat, Shape, ellipse, polygon, rectangle
from raytrain.formats.labels.label_files import LabelFiles
from raytrain.formats.labels.remarks import Remarks
from raytrain.storage import StoragePath

SIGNATURE = re.compile(r'"(?:shapes|imagePath|imageData)"\s*:')
_BOXES = ("rectangle", "rotation", "oriented_rectangle")
_WITHOUT_AREA = ("point", "points", "line", "linestrip", "cuboid")


class _Shape(msgspec.Struct):
    label: str | int
    points: list[tuple[Coordinate, Coordinate]]
    shape_type: str | None = None
    group_id: int | str | None = None
    mask: str | None = None


class _File(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    flags: dict[str, bool] | None = None
    image_path: str | None = None
    image_height: float | None = None
    image_width: float | None = None


class Labelme(LabelFiles, DrawnFormat):
    def read(self) -> Dataset:
        root, remarks = self.folder(), Remarks()
        files = self.all_files(root)
        json_files, finder = (
            having(files, (".json",)),
            ImageFinder(root, photos_among(root, having(files, IMAGE_SUFFIXES))),
        )
        own = [path for path in json_files if finder.of_label(path) or SIGNATURE.search(head_of(root.at(path)))]
        if not (own and finder.images):
            raise self.wrong_layout("images with one of labelme's JSON files each")
        file_of, splits = self.labelled_splits(
            finder, own, having(files, (".txt",)), remarks, lambda path: _read(root.at(path)).image_path or ""
        )

        def drawings(images: list[str]) -> list[Drawing]:
            return each_file(
                root, lambda index: _drawing(root, images[index], file_of.get(images[index]), remarks), images
            )

        return self.dataset(root, [drawings(images) for images in splits], remarks)


def _read(file: StoragePath) -> _File:
    content: _File = read_json(file, _File, "labelme's JSON")
    return content


def _drawing(root: StoragePath, image: str, path: str | None, remarks: Remarks) -> Drawing:
    if path is None:
        return Drawing(image, image)
    file = root.at(path)
    content = _read(file)
    size = content.image_height or 0, content.image_width or 0
    tags = [name for name, is_set in (content.flags or {}).items() if is_set]
    return Drawing(image, f"{file}: its image", size, list(_objects(content, file, remarks)), tags)


def _objects(content: _File, file: StoragePath, remarks: Remarks) -> Iterator[Shape]:
    """Polygons of one label and group are the pieces of one object."""
    groups: dict[tuple[str, object], Polygons] = {}
    for number, shape in enumerate(content.shapes, 1):
        where, label = f"{file}, shape {number}", str(shape.label).strip()
        kind = (shape.shape_type or "polygon").strip().lower()
        if not label:
            raise InputError(f"{where} has no label")
        if (outline := _outline(shape, kind, where)) is None:
            remarks.add(f"Shapes of the kind {kind}, left out", where)
        elif kind != "polygon" or shape.group_id is None or not isinstance(outline, Polygons):
            yield Shape(where, label, outline, kind in _BOXES)
        elif (whole := groups.setdefault((label, shape.group_id), outline)) is outline:
            yield Shape(where, label, outline)
        else:
            whole.rings += outline.rings


def _outline(shape: _Shape, kind: str, where: str) -> Outline | None:
    if kind in ("polygon", "quadrilateral") or (kind in _BOXES and len(shape.points) == 4):
        return polygon(shape.points, where)
    if kind in _WITHOUT_AREA:
        return None
    if kind not in (*_BOXES, "circle", "mask"):
        raise InputError(f"{where}: '{kind[:40]}' is no shape_type that is known")
    if len(shape.points) != 2:
        raise InputError(f"{where}: a {kind} needs two points, not {len(shape.points)}")
    first, second = shape.points
    if kind == "circle":
        return ellipse(first, [math.dist(first, second)] * 2)
    if kind != "mask":
        return rectangle([*first, *second])
    try:
        pixels = np.asarray(open_mask(base64.b64decode(shape.mask or ""), by_colour=False))
    except UNREADABLE as error:
        raise InputError(f"{where}: its mask is no PNG file in base64: {error}") from None
    return Runs.of_pixels(pixels > 0, *map(int, first))
