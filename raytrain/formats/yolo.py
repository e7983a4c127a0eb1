"""YOLO's layout: a text file per image with `class x y width height` lines, as fractions of the image's size."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from raytrain.data.samples import Dataset
from raytrain.errors import InputError, some
from raytrain.formats import legacy
from raytrain.formats.base import IMAGE_SUFFIXES, fields_of, files_in, having, numbers_of
from raytrain.formats.finding.folder_names import split_of
from raytrain.formats.finding.images import ImageFinder
from raytrain.formats.finding.pairs import listed_images, photos_among, split_images
from raytrain.formats.labels.boxes import Box, Frame, box_labels
from raytrain.formats.labels.label_files import LabelFiles
from raytrain.formats.labels.remarks import KEYPOINT_LINES, Remarks
from raytrain.formats.yolo_settings import MAX_CLASSES, NAME_LISTS, Settings, listed_names, settings_of
from raytrain.recipe.fields import Fraction
from raytrain.storage import StoragePath

_VISIBILITIES = {0, 1, 2}
_MOST_MISMATCHED, _LARGEST_FRACTION = 0.1, 2
_FEWEST_POLYGONS, _POLYGONS_SEEN = 8, 500


class Yolo(LabelFiles):
    missing_is_background = True

    classes: list[str] | None = None
    """The names, by number. By default those in `data.yaml`, `classes.txt` or `obj.names`, or else the numbers."""
    min_confidence: Fraction = 0.25
    """Where lines end in a confidence, as a model's predictions do, those below this are left out."""

    def read(self) -> Dataset:
        root, remarks = self.folder(), Remarks()
        files = self.all_files(root)
        class_files = legacy.yolo_class_files(root, files) if self.legacy_layout else files
        settings = settings_of(root, class_files)
        names = self.classes or settings.names() or listed_names(root, class_files)
        finder = ImageFinder(root, photos_among(root, having(files, IMAGE_SUFFIXES)))
        if not (finder.images or settings.entries("train")):
            raise self.wrong_layout("images with a text file each, in labels/ or beside them")
        text_files = [path for path in having(files, (".txt",)) if not path.lower().endswith(NAME_LISTS)]
        label_files, orphans = finder.paired(text_files)
        splits = self._splits(settings, finder, label_files, files, remarks)
        label_files |= _labels_of(root, sorted({*splits[0], *splits[1]} - {*finder.images}))
        _account_for(orphans, splits, label_files, remarks)
        splits = [self.labelled(side, label_files, remarks) for side in splits]
        if not splits[1]:
            trained = {*splits[0], *(label_files.get(image, "") for image in splits[0])}
            self.refuse_unused_validation(root, [*having(files, IMAGE_SUFFIXES), *text_files], trained)
        lines = _Lines(names, settings.keypoint_fields(), self.min_confidence, remarks)

        def table(images: Sequence[str]) -> pa.Table:
            def boxes_of(index: int, frame: Frame) -> Iterator[Box]:
                if file := label_files.get(images[index]):
                    yield from lines.boxes(root.at(file), frame)

            return self.table(root, images, boxes_of, remarks)

        tables = [table(images) for images in splits if images]
        if "kpt_shape" not in settings.values:
            lines.refuse_hidden_keypoints()
        if not names:
            names = [str(number) for number in range(max(map(int, box_labels(tables)), default=0) + 1)]
        if len(set(names)) < len(names) or "" in names:
            raise InputError(f"{root}: a class's name is empty or repeated in {', '.join(names)}")
        classes = {name: number for number, name in enumerate(names)}
        return Dataset(root, tables[0], tables[1] if splits[1] else None, classes=classes, **remarks.fields())

    def _splits(
        self,
        settings: Settings,
        finder: ImageFinder,
        label_files: Mapping[str, str],
        files: Sequence[str],
        remarks: Remarks,
    ) -> list[list[str]]:
        """The keys `train` and `val` come first, then the dataset's settings, then the names of folders and lists."""
        if self.legacy_layout:
            return legacy.yolo_splits(self, finder.root, settings)
        lists = sorted(set(having(files, (".txt",))) - set(label_files.values()))
        train = [] if self.train else _stated_split(settings, ("train",), finder, lists, remarks)
        val = [] if self.val else _stated_split(settings, ("val", "valid", "validation"), finder, lists, remarks)
        if val and set(val) == set(train):
            remarks.add("Validation images that are just the training images, and so no split", settings.file, len(val))
            val = []
        if not train:
            train, named_val = split_images(self, finder, label_files, lists)
            val = val or named_val
        elif not val:
            val = split_images(self.model_copy(update={"train": "."}), finder, label_files, lists)[1]
        validated = set(val)
        if val and not (self.train or self.val) and validated < set(train):  # as `images/val` lies in `images`
            remarks.add("Training images that are validation images too, and so only validate", val[0], len(val))
            train = [image for image in train if image not in validated]
        return [train, val]


@dataclass(frozen=True)
class _Lines:
    names: Sequence[str]
    keypoint_fields: int
    min_confidence: float
    remarks: Remarks
    polygons: list[tuple[str, list[float]]] = field(default_factory=list)
    """The first few lines that were read so."""

    def refuse_hidden_keypoints(self) -> None:
        """If a line is a box and keypoints, these lie in the box, but its width and height are no point near them."""
        if len(self.polygons) < _FEWEST_POLYGONS or len({len(numbers) for _, numbers in self.polygons}) > 1:
            return
        points = np.array([numbers for _, numbers in self.polygons]).reshape(len(self.polygons), -1, 2)
        is_inside = (np.abs(points - points[:, :1]) <= 0.6 * points[:, 1:2]).all(2) | ~points.any(2)
        if is_inside[:, 2:].all(1).mean() > 0.9 and is_inside[:, 1].mean() < 0.7:
            raise InputError(
                f"{self.polygons[0][0]}: the lines look like boxes with keypoints, but could be polygons. Say which in "
                f"data.yaml: kpt_shape: [{points.shape[1] - 2}, 2], or [0, 2] for polygons"
            )

    def boxes(self, file: StoragePath, frame: Frame) -> Iterator[Box]:
        for where, fields in fields_of(file):
            if len(fields) < 5:
                raise InputError(f"{where}: expected 5 fields (class x y width height) or more, found {len(fields)}")
            label, *numbers = numbers_of(fields, where)
            if label % 1 or not 0 <= label < (len(self.names) or MAX_CLASSES):
                raise InputError(
                    f"{where}: unknown class {fields[0]}; they count from 0, and {len(self.names)} have names"
                )
            coordinates, confidence = self._parted(numbers, where)
            if confidence is not None:
                if not 0 <= confidence <= 1:
                    raise InputError(f"{where}: the last field, {fields[-1]}, should be a confidence from 0 to 1")
                is_low = confidence < self.min_confidence
                outcome = f"below min_confidence, {self.min_confidence:g}, left out" if is_low else "taken as labels"
                self.remarks.add(f"Boxes with a confidence, {outcome}", where)
                if is_low:
                    continue
            if sorted(coordinates)[-2] > _LARGEST_FRACTION:
                raise InputError(f"{where}: the numbers look like pixels, but must be fractions of the image's size")
            xs, ys = coordinates[::2], coordinates[1::2]
            if len(coordinates) == 4:
                (left, right), (top, bottom) = ((centre - side / 2, centre + side / 2) for centre, side in (xs, ys))
            else:
                left, top, right, bottom = min(xs), min(ys), max(xs), max(ys)
            corners = [left * frame[1], top * frame[0], right * frame[1], bottom * frame[0]]
            yield Box(where, corners, self.names[int(label)] if self.names else str(int(label)))

    def _parted(self, numbers: list[float], where: str) -> tuple[list[float], float | None]:
        """The box's or the polygon's coordinates, and the confidence if there is one."""
        if len(numbers) <= 5:
            length = 4
        elif self.keypoint_fields:
            length = 4 + self.keypoint_fields
            if len(numbers) not in (length, length + 1):
                raise InputError(
                    f"{where}: by kpt_shape a line has {1 + length} fields, but this has {1 + len(numbers)}"
                )
        elif len(numbers) % 3 == 1 and {*numbers[6::3]} <= _VISIBILITIES and (len(numbers) % 2 or _are_flags(numbers)):
            length = len(numbers)
        else:
            self.remarks.add("Lines read as polygons; for keypoints, give data.yaml a kpt_shape", where)
            length = len(numbers) // 2 * 2
            if len(self.polygons) < _POLYGONS_SEEN:
                self.polygons.append((where, numbers[:length]))
            return numbers[:length], numbers[-1] if len(numbers) % 2 else None
        if length > 4:
            self.remarks.add(KEYPOINT_LINES, where)
        return numbers[:4], numbers[length] if len(numbers) > length else None


def _are_flags(numbers: Sequence[float]) -> bool:
    """A corner of a polygon may lie at 0 or 1, but not at 2, and hardly every third coordinate does."""
    return 2 in numbers[6::3] or len(numbers[6::3]) > 2


def _stated_split(
    settings: Settings, keys: Sequence[str], finder: ImageFinder, lists: Sequence[str], remarks: Remarks
) -> list[str]:
    root, entries = finder.root, settings.entries(*keys)
    places = set(lists)
    for folder in {posixpath.dirname(image) for image in finder.images} if entries else ():
        while len(folder) >= len(root.path) and folder not in places:
            places.add(folder)
            folder = posixpath.dirname(folder)
    found = {entry: settings.place_of(entry, root, places) for entry in entries}
    if missing := [entry for entry, place in found.items() if not place]:
        if len(missing) < len(found):
            raise InputError(f"{settings.file}: {keys[0]} names {some(missing)}, which is nowhere in {root}")
        remarks.add(f"Paths under {keys[0]} in {settings.file.name} that are not there", some(missing), len(missing))
    images: list[str] = []
    for place in filter(None, found.values()):
        if place.is_file():
            images += listed_images(place, finder)
        elif inside := [image for image in finder.images if image.startswith(f"{place.path}/")] or files_in(place):
            images += inside
        else:
            raise InputError(f"{settings.file}: {place} holds no images. Add them, or set {keys[0]} under data")
    return list(dict.fromkeys(images))


def _labels_of(root: StoragePath, outside: Sequence[str]) -> dict[str, str]:
    """For images that only a list or the settings lead to: under `labels` in place of `images`, or beside them."""
    folders = {posixpath.dirname(image) for image in outside}
    folders |= {"/labels/".join(f"{folder}/".rsplit("/images/", 1)).rstrip("/") for folder in folders}
    files = sorted({path for folder in folders for path in files_in(root.at(folder), (".txt",))})
    return ImageFinder(root, outside).paired(files)[0]


def _account_for(
    orphans: Sequence[str], splits: Sequence[Sequence[str]], label_files: Mapping[str, str], remarks: Remarks
) -> None:
    """Many label files without an image, beside as many images without one, hint at names that differ."""
    images = [image for side in splits for image in side]
    folders = {posixpath.dirname(label_files[image]) for image in images if image in label_files}
    names = {path: posixpath.basename(path)[:-4] for path in orphans if posixpath.dirname(path) in folders}
    lost = [path for path, name in names.items() if not (split_of(name) or name.lower().startswith("readme"))]
    bare = [image for image in images if image not in label_files]
    if min(len(lost), len(bare)) > _MOST_MISMATCHED * len(images):
        raise InputError(
            f"there is no image for {some(lost, 3)}, and no label file for {some(bare, 3)}. "
            "Give them the same names, or name those label files under exclude"
        )
    if lost:
        remarks.add("Label files without an image, left out", lost[0], len(lost))
