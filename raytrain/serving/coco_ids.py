"""The `image_id` of each input in COCO's results: the one that the annotations give its file."""

import collections
import posixpath
import re
from collections.abc import Iterator, Sequence, Set
from typing import Any

import msgspec

from raytrain.errors import InputError
from raytrain.formats.base import files_in, stem
from raytrain.formats.coco import CocoLayout
from raytrain.formats.coco_captions import CocoCaptions
from raytrain.formats.coco_file import Id, Image
from raytrain.formats.labels.documents import read_json
from raytrain.serving.inputs import Input
from raytrain.storage import StoragePath

_OFFICIAL_NAME = re.compile(r"(?:COCO_\w+_)?(\d{12})\.jpg")
_FOLDERS_ABOVE = 3  # as from root/images/val/batch/


class _Images(msgspec.Struct):
    images: list[Image]


def coco_image_ids(inputs: Sequence[Input], *formats: CocoLayout) -> dict[str, Any]:
    """By the inputs' names. An input with no id, or with one that another input has too, is left out."""
    images = {given.file.path: given for given in inputs if not given.is_video}
    ids: dict[str, Any] = {}
    files = [given.file for given in images.values()]
    stems = set(map(_stem, images))
    candidates = ((data, *found) for data in formats for found in _annotation_files(files, data))
    for data, root, file in candidates:
        listed = {path: image_id for path, image_id in _listed_ids(root, file, data, stems).items() if path in images}
        ids = listed | ids if len(listed) <= len(ids) else ids | listed  # the file that lists more inputs wins
        if len(listed) == len(images):
            break
    for path in images.keys() - ids.keys():
        if official := _OFFICIAL_NAME.fullmatch(posixpath.basename(path)):
            ids[path] = int(official[1])
    counts = collections.Counter(ids.values())
    return {images[path].name: image_id for path, image_id in ids.items() if counts[image_id] == 1}


def _annotation_files(images: Sequence[StoragePath], data: CocoLayout) -> Iterator[tuple[StoragePath, StoragePath]]:
    """JSON files with their dataset's root. Besides the recipe's root, the folders above the images are tried, since
    an export has none and a dataset may have moved."""
    roots = {image.parent: None for image in images}
    for _ in range(_FOLDERS_ABOVE):
        roots |= dict.fromkeys(root.parent for root in roots if root.is_local or "/" in root.path)
    root_of = {file: root for root in roots for file in [*_json_files(root), *_json_files(root / "annotations")]}
    root = StoragePath.parse(data.root)
    if any(image.uri.startswith(f"{root.head}{root.path}/") for image in images):
        root_of |= dict.fromkeys(map(root.at, files_in(root, (".json",))), root)
    # The task's own kind of annotations first, and then the small before the large: a split before the whole.
    is_captions = isinstance(data, CocoCaptions)
    for file in sorted(root_of, key=lambda file: (("caption" in file.name.lower()) != is_captions, _size(file))):
        yield root_of[file], file


def _json_files(folder: StoragePath) -> list[StoragePath]:
    try:
        return [file for file in folder.children() if file.name.lower().endswith(".json")]
    except (OSError, UnicodeError):  # a folder above the inputs need not be the user's
        return []


def _size(file: StoragePath) -> int:
    try:
        with file.open() as opened:
            return int(opened.size())
    except OSError:
        return 0


def _listed_ids(root: StoragePath, file: StoragePath, data: CocoLayout, stems: Set[str]) -> dict[str, Id]:
    """By path. Empty for a file that is not COCO's, or that names no image with one of `stems`."""
    try:
        images = read_json(file, _Images).images
        if not any(_stem(image.file_name) in stems for image in images):
            return {}  # before listing `root`, which may be any folder above the inputs
        if data.images and not (root / data.images).is_folder():
            data = data.model_copy(update={"images": None})
        finder = data.finder(root, files_in(root))
        paths = finder.all_named([image.file_name for image in images], file, keep_missing=True)
    except (InputError, OSError):
        return {}
    return {path: image.id for path, image in zip(paths, images, strict=True)}


def _stem(path: str) -> str:
    return stem(posixpath.basename(path.replace("\\", "/"))).lower()
