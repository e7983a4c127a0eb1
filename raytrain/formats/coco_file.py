"""Reads one of COCO's JSON files. They can be of a gigabyte, so annotations become arrays, some thousands at a time."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import numpy as np

from raytrain.data.labels.outlines import Outline, Polygons
from raytrain.errors import InputError, some
from raytrain.formats.labels.documents import read_json
from raytrain.formats.labels.drawn import rectangle, runs
from raytrain.storage import StoragePath

Id = int | float | str
_CHUNK = 20_000


class Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str
    height: float | None = None
    width: float | None = None

    def size(self) -> tuple[float, float]:
        return self.height or 0, self.width or 0


class Category(msgspec.Struct):
    id: Id
    name: Id | None
    supercategory: Any = None


class _Content(msgspec.Struct):
    images: list[Image]
    annotations: list[msgspec.Raw]
    categories: list[Category]


class _Attributes(msgspec.Struct, gc=False):
    rotation: float | None = None


class Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id | None = None
    attributes: _Attributes | list[Any] | str | None = None

    def degrees(self) -> float:
        """CVAT gives a turned box unturned, with its angle."""
        return self.attributes.rotation or 0 if isinstance(self.attributes, _Attributes) else 0


class BoxAnnotation(Annotation, gc=False, kw_only=True):
    bbox: tuple[float, float, float, float]
    iscrowd: float | bool | None = 0
    area: float | str | list[Any] | None = 0


class _Rle(msgspec.Struct):
    size: tuple[int, int]
    counts: list[int] | str


class MaskAnnotation(Annotation, gc=False):
    segmentation: list[list[float] | float] | _Rle | None = None
    bbox: list[float] | None = None

    def outline(self, image: Image, where: str) -> Outline | None:
        if isinstance(rle := self.segmentation, _Rle):
            if all(image.size()) and rle.size != image.size():
                raise InputError(f"{where}: its RLE has the size {list(rle.size)}, which is not its image's")
            lengths = _run_lengths(rle.counts, where) if isinstance(rle.counts, str) else rle.counts
            return runs(lengths, (0, 0, rle.size[1], rle.size[0]), where, by_columns=True)
        listed: list[Any] = rle or []
        rings = listed if all(isinstance(ring, list) for ring in listed) else [listed]  # some leave out a level
        if any(len(ring) % 2 or (ring is listed and list in map(type, ring)) for ring in rings):
            raise InputError(f"{where}: a polygon should be a list of x and y in turn")
        rings = [ring for ring in rings if len(ring) >= 6]
        return Polygons.of(rings) if rings else None

    def box(self, where: str) -> Outline:
        if not self.bbox or len(self.bbox) != 4:
            raise InputError(f"{where} has neither a segmentation nor a bbox")
        x, y, width, height = self.bbox
        return rectangle([x, y, x + width, y + height], self.degrees())


AnnotationT = TypeVar("AnnotationT", bound=Annotation)


@dataclass(frozen=True)
class CocoFile:
    file: StoragePath
    images: list[Image]
    categories: list[Category]
    annotations: list[msgspec.Raw]

    @classmethod
    def read(cls, file: StoragePath) -> "CocoFile":
        content = read_json(file, _Content, "COCO's images, annotations and categories")
        if len({image.id for image in content.images}) < len(content.images) or not content.images:
            raise InputError(f"{file}: images must be listed, each with an id of its own")
        names: dict[Id, str] = {}
        for category in content.categories:
            category.name = "" if category.name is None else str(category.name).strip()
            if not category.name:
                raise InputError(f"{file}: the category {category.id} has no name")
            if (other := names.setdefault(category.id, category.name)) != category.name:
                raise InputError(f"{file}: the categories '{other}' and '{category.name}' have the same id")
        return cls(file, content.images, content.categories, content.annotations)

    def where(self, index: int) -> str:
        annotation = json.loads(bytes(self.annotations[index]).decode(errors="replace"), parse_int=str)
        return (
            f"{self.file}, annotation {index + 1} (id {annotation.get('id') if isinstance(annotation, dict) else None})"
        )

    def chunks(
        self, kind: type[AnnotationT], expected: str
    ) -> Iterator[tuple[list[AnnotationT], np.ndarray, np.ndarray]]:
        """Annotations, with the indices of their images and of their categories."""
        decoder = msgspec.json.Decoder(list[kind], strict=False)  # type: ignore[valid-type]
        images, categories = (_indices([item.id for item in items]) for items in (self.images, self.categories))
        for start in range(0, len(self.annotations), _CHUNK):
            try:
                chunk: list[Any] = decoder.decode(b"[" + b",".join(self.annotations[start : start + _CHUNK]) + b"]")
            except ValueError as error:
                place = re.search(r"`\$\[(\d+)\]", str(error))
                where = self.where(start + int(place[1])) if place else self.file
                raise InputError(f"{where}: expected {expected}. {re.sub(r'[$].[0-9]+.', '$', str(error))}") from None
            image_indices = np.array([images.get(annotation.image_id, -1) for annotation in chunk], np.int32)
            class_indices = np.array([categories.get(annotation.category_id, -1) for annotation in chunk], np.int32)
            if image_indices[index := int(image_indices.argmin())] < 0:
                raise InputError(f"{self.where(start + index)}: no image has the id {chunk[index].image_id!r}")
            if class_indices[index := int(class_indices.argmin())] < 0:
                known = some([category.id for category in self.categories])
                raise InputError(
                    f"{self.where(start + index)}: unknown class {chunk[index].category_id!r}; the ids are {known}"
                )
            yield chunk, image_indices, class_indices


def _indices(ids: Sequence[Id]) -> dict[Id | None, int]:
    """An id may be 12 in one place and "12" in another."""
    respelt = (int(id_) if isinstance(id_, str) and id_.isdecimal() and len(id_) < 20 else str(id_) for id_ in ids)
    return {id_: index for spellings in (respelt, ids) for index, id_ in enumerate(spellings)}


def _run_lengths(text: str, where: str) -> list[int]:
    """COCO's compressed form: five bits to a character, the lowest first, and from the fourth length on the
    difference to the one before last. pycocotools reads these without checking that they fill the image."""
    lengths: list[int] = []
    value = shift = 0
    for code in (ord(character) - ord("0") for character in text):
        if not (0 <= code < 64 and shift < 64):
            raise InputError(f"{where}: its counts are not COCO's compressed RLE")
        value, shift = value | (code & 0b11111) << shift, shift + 5
        if not code & 0b100000:
            value -= 1 << shift if code & 0b10000 else 0
            lengths.append(value + lengths[-2] if len(lengths) > 2 else value)
            value = shift = 0
    return lengths
