"""Where 0.1.0 looked for splits and labels. Its runs have `legacy_layout`, and so go on with the samples they had."""

import re
from collections.abc import Sequence

from raytrain.data.samples import Dataset
from raytrain.errors import InputError
from raytrain.formats.base import FolderFormat, child, files_in, lines_of
from raytrain.formats.labels.remarks import KEYPOINT_LINES, SOFT_MASKS, TURNED_BOXES
from raytrain.formats.yolo_settings import Settings
from raytrain.storage import StoragePath

_IMAGE_FOLDERS = ("images", "image", "imgs", "img")
_MASK_FOLDERS = ("masks", "mask", "labels", "annotations")
_CLASS_FILES = re.compile(r"(?i)[^/]+\.ya?ml|obj\.names|(?:labels/)?classes\.txt")
_MISREAD = {
    KEYPOINT_LINES: "0.1.0 took lines with keypoints for polygons, and so trained on wrong boxes",
    TURNED_BOXES: "0.1.0 passed over the rotation of boxes, and so trained on wrong ones",
    SOFT_MASKS: "0.1.0 made a class of each grey in the masks' soft edges",
}


def misreading(dataset: Dataset) -> str | None:
    """Why a run of 0.1.0 had other labels than these, where its own were plainly wrong."""
    return next((why for start, why in _MISREAD.items() for note in dataset.notes if note.startswith(start)), None)


def yolo_class_files(root: StoragePath, files: Sequence[str]) -> list[str]:
    return [path for path in files if _CLASS_FILES.fullmatch(root.relative(path))]


def images_and_masks(spec: FolderFormat, root: StoragePath) -> tuple[list[list[str]], list[str]]:
    """The images of each split, and all masks: in `train/images`, in `images/train`, or without a split."""

    def pair_in(parent: StoragePath | None) -> list[StoragePath | None]:
        return [parent and child(parent, *names) for names in (_IMAGE_FOLDERS, _MASK_FOLDERS)]

    def pictures(folder: StoragePath | None) -> list[str]:
        return list(spec.without_excluded(root, files_in(folder))) if folder else []

    images, masks = pair_in(root)
    if images and masks:
        pairs = [list(pair) for pair in zip(spec.splits(images), spec.splits(masks), strict=True)]
        pairs = pairs if all(pairs[0]) else [[images, masks], [None, None]]
    else:
        pairs = [pair_in(split) for split in spec.splits(root)]
    splits = [pictures(pair[0]) if all(pair) else [] for pair in pairs]
    return splits, sorted({path for pair in pairs if all(pair) for path in pictures(pair[1])})


def yolo_splits(spec: FolderFormat, root: StoragePath, settings: Settings) -> list[list[str]]:
    """The usual folders and lists come before those that the settings name."""

    def images_of(split: StoragePath) -> list[str]:
        if split.is_file():
            return [(split.parent / line.replace("\\", "/")).path for _, line in lines_of(split)]
        return list(spec.without_excluded(root, files_in(child(split, "images") or split)))

    parent = child(root, "images") or root
    train, val = spec.splits(parent, ("", ".txt"))
    if not train and settings.entries("train"):
        stated = (settings.entries(key) for key in ("train", "val"))
        train, val = (root / entries[0].removeprefix("../") if entries else None for entries in stated)
    if not train and val:
        raise InputError(f"{val} has no training split beside it. Name one with train")
    return [images_of(train or parent), images_of(val) if val else []]
