"""The `image_id` of each input in COCO's results: the one that the annotations give its file."""

import collections
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any

from raytrain.errors import InputError
from raytrain.formats.base import files_in
from raytrain.formats.coco import Coco, image_paths, read_json
from raytrain.formats.coco_captions import CocoCaptions
from raytrain.serving.inputs import Input
from raytrain.storage import StoragePath

_OFFICIAL_NAME = re.compile(r"(?:COCO_\w+_)?(\d{12})\.jpg")
_FOLDERS_ABOVE = 3  # as from root/images/val/batch/


def coco_image_ids(inputs: Sequence[Input], *formats: Coco | CocoCaptions) -> dict[str, Any]:
    """By the inputs' names. An input with no id, or with one that another input has too, is left out."""
    images = {given.file.path: given for given in inputs if not given.is_video}
    ids: dict[str, Any] = {}
    files = [given.file for given in images.values()]
    candidates = ((data, *found) for data in formats for found in _annotation_files(files, data))
    for data, root, file in candidates:
        listed = {path: image_id for path, image_id in _listed_ids(root, file, data).items() if path in images}
        ids = listed | ids if len(listed) <= len(ids) else ids | listed  # the file that lists more inputs wins
        if len(listed) == len(images):
            break
    for path in images.keys() - ids.keys():
        if official := _OFFICIAL_NAME.fullmatch(posixpath.basename(path)):
            ids[path] = int(official[1])
    counts = collections.Counter(ids.values())
    return {images[path].name: image_id for path, image_id in ids.items() if counts[image_id] == 1}


def _annotation_files(
    images: Sequence[StoragePath], data: Coco | CocoCaptions
) -> Iterator[tuple[StoragePath, StoragePath]]:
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


def _listed_ids(root: StoragePath, file: StoragePath, data: Coco | CocoCaptions) -> dict[str, int | float | str]:
    """By path. Empty for a file that is not COCO's, or whose images are elsewhere."""
    try:
        images = [image for image in read_json(file)["images"] if isinstance(image["id"], int | float | str)]
        folder = data.images if data.images and (root / data.images).is_folder() else None
        paths = image_paths(root, file, [image["file_name"] for image in images], folder)
    except (InputError, LookupError, TypeError, AttributeError):
        return {}
    return {path: image["id"] for path, image in zip(paths, images, strict=True)}
