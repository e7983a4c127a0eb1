"""BDD100K: boxes in Scalabel's JSON, and masks of the drivable area, the lane markings and the semantic classes."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec
import pyarrow as pa

from raytrain.data.decoders import IGNORE, MaskCoding
from raytrain.data.labels.objects import Role
from raytrain.data.parts import BACKGROUND
from raytrain.data.samples import Dataset
from raytrain.errors import InputError
from raytrain.formats.base import IMAGE_SUFFIXES, having, in_folder
from raytrain.formats.cityscapes import STREET_CLASSES
from raytrain.formats.finding.images import ImageFinder
from raytrain.formats.inventory import head_of
from raytrain.formats.labels.boxes import Box, BoxFormat, box_labels
from raytrain.formats.labels.documents import converted, read_json
from raytrain.formats.labels.masks import MaskFormat
from raytrain.formats.labels.remarks import Remarks
from raytrain.storage import StoragePath

BOX_SIGNATURE = re.compile(r'"box2d"\s*:\s*\{')
MASK_FOLDERS = {
    "drivable": ("drivable/masks", "drivable_maps/labels"),
    "lanes": ("lane/masks",),
    "sem_seg": ("sem_seg/masks",),
}
_NO_PHOTOS = re.compile(r"(?i)/(?:labels|color_labels|colormaps|masks|bitmasks)/")
_OBJECTS = (
    *("pedestrian", "person", "rider", "car", "truck", "bus", "train", "motorcycle", "motor", "bicycle", "bike"),
    *("traffic light", "traffic sign"),
)
_DISTRACTORS = ("other person", "other vehicle", "trailer")
_MARKINGS = (
    *("crosswalk", "double other", "double white", "double yellow", "road curb"),
    *("single other", "single white", "single yellow"),
)
_MARKING_BITS, _BACKGROUND_BIT = 0b111, 0b1000  # the next two are for style and direction


class _Corners(msgspec.Struct, gc=False):
    x1: float
    y1: float
    x2: float
    y2: float


class _Flags(msgspec.Struct, gc=False):
    crowd: bool | None = False
    ignored: bool | None = False


class _Label(msgspec.Struct, gc=False):
    category: str
    box2d: _Corners | None = None
    attributes: _Flags | None = None


class _Objects(msgspec.Struct):
    objects: list[_Label] = []


class _Frame(msgspec.Struct, rename="camel"):
    name: str = ""
    video_name: str | None = None
    labels: list[_Label] | None = None
    frames: list[Any] = []
    """Scalabel's own export has the images here, and the release with a file per image its `_Objects`."""


class Bdd100k(BoxFormat, MaskFormat):
    use_by_task = {"detection": "boxes"}  # noqa: RUF012

    use: Literal["boxes", "drivable", "lanes", "sem_seg"] | None = None
    """Which labels to read. By default boxes for detection, and otherwise the one kind of mask that is there."""

    def read(self) -> Dataset:
        root = self.folder()
        files = self.all_files(root)
        pictures = having(files, IMAGE_SUFFIXES)
        masks = {use: found for use, names in MASK_FOLDERS.items() if (found := in_folder(root, pictures, *names))}
        if len(masks) > 1 and not self.use:
            raise InputError(f"{root} has masks of {' and '.join(masks)}. Choose one with use under data")
        use: str = self.use or min(masks, default="boxes")
        photos = [path for path in pictures if not _NO_PHOTOS.search(path, len(root.path))]
        # The two sets of images overlap. Semantic masks are of the small one, and all else is of the large one.
        finder = ImageFinder(root, in_folder(root, photos, "10k" if use == "sem_seg" else "100k") or photos)
        labels = masks.get(use, []) if use != "boxes" else _box_files(root, having(files, (".json",)))
        if not (photos and labels):
            raise self.wrong_layout("images/, and labels/ with det_20/*.json, drivable/masks/ or lane/masks/")
        if use == "boxes":
            return self._boxes(finder, labels)
        return self.masked(
            finder, labels, files, standard=_coding(use, is_of_2018="/drivable_maps/" in labels[0].lower())
        )

    def _boxes(self, finder: ImageFinder, files: Sequence[str]) -> Dataset:
        root, remarks = finder.root, Remarks()
        splits = self.splits_by_word(root, files)
        if not splits[0]:
            raise InputError(f"{root} has no labels to train on beside {files[0]}. Name them with train")
        tables = [self._table(finder, side, remarks) for side in splits if side]
        if not splits[1]:
            self.refuse_unused_validation(
                root, finder.images, {(root / path).path for path in tables[0]["image"].to_pylist()}
            )
        names = sorted(
            box_labels(tables), key=lambda name: (_OBJECTS.index(name) if name in _OBJECTS else len(_OBJECTS), name)
        )
        classes = {name: number for number, name in enumerate(names, 1)}
        return Dataset(root, tables[0], tables[1] if splits[1] else None, classes=classes, **remarks.fields())

    def _table(self, finder: ImageFinder, files: Sequence[str], remarks: Remarks) -> pa.Table:
        labelled: dict[str, tuple[str, _Frame]] = {}
        for file in map(finder.root.at, files):
            frames = _frames(file)
            names = [posixpath.join(frame.video_name or "", frame.name) for frame in frames]
            for image, frame in zip(finder.all_named(names, file, self.skip_unreadable), frames, strict=True):
                if image in labelled:
                    raise InputError(f"{labelled[image][0]} and {file} both label {image}. Name one under exclude")
                labelled[image] = str(file), frame
        if not labelled:
            raise InputError(f"{files[0]} lists no images")
        images = list(labelled)
        return self.table(finder.root, images, lambda index, _: _objects(*labelled[images[index]]), remarks)


def _box_files(root: StoragePath, json_files: Sequence[str]) -> list[str]:
    """The labels of 2020 replace those of 2018. Files beside one with boxes are of its kind, though they have none."""
    json_files = in_folder(root, json_files, "det_20") or json_files
    folders: set[str] = set()
    for path in json_files:
        if posixpath.dirname(path) not in folders and BOX_SIGNATURE.search(head_of(root.at(path))):
            folders.add(posixpath.dirname(path))
    return [path for path in json_files if posixpath.dirname(path) in folders]


def _frames(file: StoragePath) -> list[_Frame]:
    content = read_json(file, list[_Frame] | _Frame, "BDD100K's list of images with their labels")
    if isinstance(content, list):
        return content
    if not content.name:
        return [converted(frame, _Frame, str(file)) for frame in content.frames]
    objects = [label for frame in content.frames[:1] for label in converted(frame, _Objects, str(file)).objects]
    return [_Frame(content.name, content.video_name, content.labels or objects)]


def _objects(file: str, frame: _Frame) -> Iterator[Box]:
    for number, label in enumerate(frame.labels or (), 1):
        if box := label.box2d:
            where, flags = f"{file}, image {frame.name}, label {number}", label.attributes or _Flags()
            corners = [box.x1, box.y1, box.x2, box.y2]
            if not (name := label.category.strip()):
                raise InputError(f"{where} has no category")
            if name in _DISTRACTORS:
                yield Box.ignored(where, corners)
            else:
                yield Box(where, corners, name, Role.REGION if flags.crowd or flags.ignored else Role.COUNTED)


def _coding(use: str, is_of_2018: bool) -> MaskCoding:
    meanings: dict[Any, int]
    if use == "sem_seg":
        return MaskCoding(tuple(STREET_CLASSES), {value: value for value in (*range(len(STREET_CLASSES)), IGNORE)})
    if use == "drivable":
        meanings = {value: index for index, value in enumerate((0, 1, 2) if is_of_2018 else (2, 0, 1))}
        return MaskCoding((BACKGROUND, "direct", "alternative"), meanings | {IGNORE: IGNORE})
    meanings = {value: 0 if value & _BACKGROUND_BIT else 1 + (value & _MARKING_BITS) for value in (IGNORE, *range(64))}
    return MaskCoding((BACKGROUND, *_MARKINGS), meanings)
