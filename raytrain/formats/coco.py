"""COCO's JSON: as downloaded (`annotations/instances_train2017.json`), or one file in each split's folder."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from raytrain.data.decoders import IGNORE
from raytrain.data.labels.objects import Role
from raytrain.data.labels.outlines import Outline
from raytrain.data.samples import Dataset
from raytrain.errors import InputError, some
from raytrain.formats.base import IMAGE_SUFFIXES, FolderFormat, child, files_in, having, in_folder, path_column
from raytrain.formats.coco_file import Annotation, BoxAnnotation, CocoFile, MaskAnnotation
from raytrain.formats.finding.images import ImageFinder
from raytrain.formats.inventory import head_of
from raytrain.formats.labels.boxes import Boxes, BoxFormat, frames_of, scales_to, turned_corners
from raytrain.formats.labels.drawn import drawn_coding, drawn_mask
from raytrain.formats.labels.remarks import TURNED_BOXES, Remarks
from raytrain.storage import StoragePath

SIGNATURE = re.compile(r'(?s)\A\s*\{.*?"(?:images|annotations|categories)"\s*:\s*\[')
_OTHER_KINDS = re.compile(r"captions|keypoints|panoptic|stuff|image_info")


class CocoLayout(FolderFormat):
    images: str | None = None
    """The folder within `root` that `file_name` counts from. By default it is looked for."""

    def finder(self, root: StoragePath, files: Sequence[str]) -> ImageFinder:
        if not self.images:
            return ImageFinder(root, having(files, IMAGE_SUFFIXES))
        if not (root / self.images).is_folder():
            raise InputError(f"images: {root / self.images} is not a folder")
        return ImageFinder(root / self.images, self.without_excluded(root, files_in(root / self.images)))


class Coco(CocoLayout, BoxFormat):
    use_by_task = {"detection": "boxes", "segmentation": "masks"}  # noqa: RUF012

    use: Literal["boxes", "masks"] | None = None
    """Which labels to read: `bbox`, or masks painted from `segmentation`. By default those of the task's type."""
    keep_group_category: bool | None = None
    """Make a class of the category that Roboflow adds to group the others, though it has no objects."""

    def read(self) -> Dataset:
        root, remarks = self.folder(), Remarks()
        files = self.all_files(root)
        train, val = self._files(root, having(files, (".json",)))
        finder, coco = self.finder(root, files), CocoFile.read(train)
        classes = self._classes(coco)
        masks = drawn_coding(root, classes) if self.use == "masks" else None

        def table(coco: CocoFile) -> pa.Table:
            images = finder.all_named([image.file_name for image in coco.images], coco.file, self.skip_unreadable)
            if not val:
                self.refuse_unused_validation(root, finder.images, images)
            if masks:
                return _masks(root, coco, images, {name: value for value, name in enumerate(masks.classes)}, remarks)
            return self._boxes(root, coco, images, remarks)

        train_table = table(coco)
        del coco  # it holds the whole file
        val_table = table(CocoFile.read(val)) if val else None
        return Dataset(root, train_table, val_table, masks, {} if masks else classes, **remarks.fields())

    def _files(self, root: StoragePath, files: Sequence[str]) -> tuple[StoragePath, StoragePath | None]:
        if self.legacy_layout and (folder := child(root, "annotations")):
            files = files_in(folder, (".json",))
        of_instances = [path for path in files if not _OTHER_KINDS.search(posixpath.basename(path))]
        files = of_instances or [path for path in files if "keypoints" in posixpath.basename(path)]
        if not (files or self.train):
            raise self.wrong_layout("annotations/*.json, or a JSON file in each split's folder")

        def likeliest(side: list[str]) -> list[str]:
            side = in_folder(root, side, "annotations") or side
            return [path for path in side if SIGNATURE.search(head_of(root.at(path)))] or side

        train, val = map(likeliest, self.splits_by_word(root, files))
        if len(train) != 1 or len(val) > 1:
            raise InputError(
                f"{root} should hold one JSON file to train on, and at most one with `val` in its path, but has "
                f"{some(files) or 'none'}. Name them under the keys train and val"
            )
        return root.at(train[0]), root.at(val[0]) if val else None

    def _classes(self, coco: CocoFile) -> dict[str, int]:
        parents = {category.supercategory for category in coco.categories if isinstance(category.supercategory, str)}
        groups = {
            index
            for index, category in enumerate(coco.categories)
            if category.supercategory == "none" and category.name in parents and not self.keep_group_category
        }
        for _, _, class_indices in coco.chunks(Annotation, "an image_id and a category_id") if groups else ():
            groups -= set(np.unique(class_indices).tolist())
        kept = [category for index, category in enumerate(coco.categories) if index not in groups]
        return {str(category.name): _as_int(category.id) for category in kept}

    def _boxes(self, root: StoragePath, coco: CocoFile, images: Sequence[str], remarks: Remarks) -> pa.Table:
        frames, count = frames_of(root, images), len(coco.annotations)
        scales = np.array(
            [
                scales_to(frame, image.size(), f"{coco.file}: {image.file_name}") if frame else (0, 0)
                for image, frame in zip(coco.images, frames, strict=True)
            ]
        )
        owners, labels, is_crowd = np.empty(count, np.int32), np.empty(count, np.int32), np.empty(count, bool)
        corners, areas, rows = np.empty((count, 4)), np.empty(count), slice(0, 0)
        for chunk, image_indices, class_indices in coco.chunks(BoxAnnotation, "a bbox of x, y, width and height"):
            rows = slice(rows.stop, rows.stop + len(chunk))
            owners[rows], labels[rows] = image_indices, class_indices
            is_crowd[rows] = [bool(annotation.iscrowd) for annotation in chunk]
            areas[rows] = [area if isinstance(area := annotation.area, float) else 0 for annotation in chunk]
            areas[rows] *= scales[image_indices].prod(1)
            degrees = np.array(
                [annotation.attributes is not None and annotation.degrees() for annotation in chunk], float
            )
            if len(turned := np.flatnonzero(degrees)):
                remarks.add(TURNED_BOXES, coco.where(rows.start + turned[0]), len(turned))
            corners[rows] = _corners(chunk, degrees) * np.tile(scales[image_indices], 2)
        order = np.argsort(owners, kind="stable")
        order = order[scales[owners[order], 0] > 0]
        corners, areas, owners = corners[order], areas[order], owners[order]
        columns = {
            "labels": pa.array([category.name for category in coco.categories], pa.string()).take(labels[order]),
            "roles": pa.array(np.where(is_crowd[order], np.uint8(Role.REGION), np.uint8(Role.COUNTED))),
            "difficulties": pa.array(np.zeros(len(order), np.uint8)),
        }
        boxes = Boxes(owners, corners, columns, lambda index: coco.where(order[index]), areas)
        return self.table_of(root, images, frames, boxes, remarks)


def _corners(annotations: Sequence[BoxAnnotation], degrees: np.ndarray) -> np.ndarray:
    corners = np.array([annotation.bbox for annotation in annotations], np.float64)
    corners[:, 2:] += corners[:, :2]
    corners[degrees != 0] = turned_corners(corners[degrees != 0], degrees[degrees != 0])
    return corners


def _masks(
    root: StoragePath, coco: CocoFile, images: Sequence[str], values: Mapping[str, int], remarks: Remarks
) -> pa.Table:
    """COCO has no order of layers, so small objects lie on large ones, as a tie does on a person."""
    layers: list[list[tuple[float, int, Outline]]] = [[] for _ in images]
    file, number, outlined = str(coco.file), 0, 0
    for chunk, image_indices, class_indices in coco.chunks(MaskAnnotation, "polygons or RLE under segmentation"):
        for annotation, owner, label in zip(chunk, image_indices.tolist(), class_indices.tolist(), strict=True):
            number += 1
            where, name = f"{file}, annotation {number}", str(coco.categories[label].name)
            if name not in values:
                raise InputError(f"{where}: the training split has no class '{name}'")
            if outline := annotation.outline(coco.images[owner], where):
                outlined += 1
                layers[owner].append((_extent(annotation, outline), values[name], outline))
            else:
                remarks.add("Objects with only a box, whose pixels give no loss", where)
                layers[owner].append((np.inf, IGNORE, annotation.box(where)))
    if not outlined:
        raise InputError(f"{file} has no segmentation, only boxes. Use the task type detection")
    masks = []
    for image, frame, found in zip(coco.images, frames_of(root, images), layers, strict=True):
        ordered = [layer[1:] for layer in sorted(found, key=lambda layer: -layer[0])]
        masks.append(drawn_mask(frame, image.size(), ordered, f"{file}: {image.file_name}"))
        found.clear()
    return pa.table({"image": path_column(root, images), "mask": pa.array(masks, pa.large_binary())})


def _extent(annotation: MaskAnnotation, outline: Outline) -> float:
    if annotation.bbox and len(annotation.bbox) == 4:
        return annotation.bbox[2] * annotation.bbox[3]
    return float(np.ptp(points, axis=0).prod()) if len(points := outline.points()) else 0


def _as_int(number: Any) -> Any:
    """Ids may be written as 12.0 or "12"."""
    return int(float(number)) if re.fullmatch(r"\d+(\.0)?", str(number)) else number
