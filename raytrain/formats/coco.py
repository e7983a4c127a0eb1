"""COCO's JSON: as downloaded (`annotations/instances_train2017.json`), or one file in each split's folder."""

import json
import posixpath
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from raytrain.data.labels.objects import Role
from raytrain.data.samples import Dataset
from raytrain.errors import InputError, some
from raytrain.formats.base import child, files_in
from raytrain.formats.boxes import Box, BoxFormat, Frame
from raytrain.storage import StoragePath

_OTHER_KINDS = re.compile(r"captions|keypoints|panoptic|stuff|image_info")
_ASPECT_TOLERANCE = 0.02


class Coco(BoxFormat):
    images: str | None = None
    """The folder within `root` that `file_name` counts from. By default it is looked for."""

    def read(self) -> Dataset:
        root = self.folder()
        files = files_in(child(root, "annotations") or root, (".json",))
        files = [path for path in files if not _OTHER_KINDS.search(posixpath.basename(path))]
        if not (files or self.train):
            raise self.wrong_layout("annotations/*.json, or a JSON file in each split's folder")
        train, val = self.splits_by_word(root, files)
        if len(train) != 1 or len(val) > 1:
            raise InputError(
                f"{root} should hold one JSON file to train on, and at most one with `val` in its path, but has "
                f"{some(files) or 'none'}. Name them under the keys train and val"
            )
        table, classes = self._table(root, root.at(train[0]))
        return Dataset(root, table, self._table(root, root.at(val[0]))[0] if val else None, classes=classes)

    def _table(self, root: StoragePath, file: StoragePath) -> tuple[pa.Table, dict[str, int]]:
        content = read_json(file)
        try:
            names = {category["id"]: _class_name(file, category) for category in content["categories"]}
            images = content["images"]
            by_image: dict[Any, list[tuple[str, Any]]] = {image["id"]: [] for image in images}
            if len(by_image) < len(images) or not images:
                raise InputError(f"{file}: images must be listed, each with an id of its own")
            for number, annotation in enumerate(content["annotations"], 1):
                where = f"{file}, annotation {number} (id {annotation.get('id')})"
                if annotation["image_id"] not in by_image:
                    raise InputError(f"{where}: no image has the id {annotation['image_id']!r}")
                by_image[annotation["image_id"]].append((where, annotation))
            paths = image_paths(root, file, [image["file_name"] for image in images], self.images)
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{file} is not COCO's images, annotations and categories: {error!r}") from None

        def boxes_of(index: int, frame: Frame) -> Iterator[Box]:
            scale_x, scale_y = _scales(file, images[index], frame)
            for where, annotation in by_image[images[index]["id"]]:
                category_id = annotation.get("category_id")
                if category_id not in names:
                    raise InputError(f"{where}: unknown class {category_id!r}; the ids are {some([*names])}")
                try:
                    x, y, width, height = map(float, annotation["bbox"])
                    role = Role.REGION if float(annotation.get("iscrowd") or 0) else Role.COUNTED
                except (KeyError, TypeError, ValueError):
                    raise InputError(f"{where}: expected a bbox of x, y, width and height, and iscrowd") from None
                corners = [scale_x * x, scale_y * y, scale_x * (x + width), scale_y * (y + height)]
                area = stated if isinstance(stated := annotation.get("area"), int | float) else 0
                yield Box(where, corners, names[category_id], role, area=scale_x * scale_y * area)

        return self.table(root, paths, boxes_of), {name: _as_int(number) for number, name in names.items()}


def _class_name(file: StoragePath, category: dict[str, Any]) -> str:
    name = "" if category["name"] is None else str(category["name"]).strip()
    if not name:
        raise InputError(f"{file}: the category {category['id']} has no name")
    return name


def _as_int(number: Any) -> Any:
    """Ids may be written as 12.0 or "12"."""
    return int(float(number)) if re.fullmatch(r"\d+(\.0)?", str(number)) else number


def read_json(file: StoragePath) -> Any:
    try:
        return json.loads(file.read_text())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not JSON: {error}") from None


def image_paths(root: StoragePath, file: StoragePath, names: list[str], given: str | None) -> list[str]:
    """The JSON does not say which folder its names are relative to, so the usual ones are tried."""
    names = [name.replace("\\", "/") for name in names]
    split = posixpath.splitext(file.name)[0].rpartition("_")[2]
    usual = [root / split, root / "images" / split, file.parent, file.parent / "images", root / "images", root]
    folders = [root / given] if given else usual
    folder = next((path for path in folders if any((path / name).is_file() for name in names[:20])), None)
    if folder is None:
        raise InputError(f"{file}: {names[0]} is in none of {some(folders, 6)}. Name the folder under the key images")
    return [(folder / name).path for name in names]


def _scales(file: StoragePath, image: dict[str, Any], frame: Frame) -> tuple[float, float]:
    """Boxes are in the pixels that the JSON states, and the files may have been resized since."""
    height, width = float(image.get("height") or frame[0]), float(image.get("width") or frame[1])
    scale_x, scale_y = frame[1] / width, frame[0] / height
    if abs(scale_x / scale_y - 1) > _ASPECT_TOLERANCE:
        raise InputError(
            f"{file}: {image['file_name']} is said to be {width:g} wide and {height:g} high, but upright it is "
            f"{frame[1]} and {frame[0]}. Its boxes may have been drawn without its EXIF rotation"
        )
    return scale_x, scale_y
