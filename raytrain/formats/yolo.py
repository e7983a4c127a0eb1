"""YOLO's layout: a text file per image with `class x y width height` lines, as fractions of the image's size."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from raytrain.data.samples import Dataset
from raytrain.errors import InputError
from raytrain.formats.base import child, fields_of, files_in, lines_of, numbers_of, stem
from raytrain.formats.boxes import Box, Frame, LabelFiles
from raytrain.recipe import yaml_text
from raytrain.storage import StoragePath

_MAX_UNNAMED_CLASSES = 10_000


class Yolo(LabelFiles):
    classes: list[str] | None = None
    """The names, by number. By default those in `data.yaml`, `classes.txt` or `obj.names`, or else the numbers."""

    def read(self) -> Dataset:
        root = self.folder()
        settings = _settings(root)
        names = self.classes or _names(root, settings)
        images = child(root, "images")
        train, val = self.splits(images or root, ("", ".txt"))
        if not train and (listed := settings.get("train")):
            train, val = (_listed_path(root, path) for path in (listed, settings.get("val")))
        if not train and val:
            raise InputError(f"{val} has no training split beside it; name one under the key train")
        unlabelled: list[str] = []
        splits = (train or images or root, val)
        tables = [self._table(root, split, names, unlabelled) if split else None for split in splits]
        if not names:
            used = {label for table in tables if table for labels in table["labels"].to_pylist() for label in labels}
            names = [str(number) for number in range(max(map(int, used), default=0) + 1)]
        if len(set(names)) < len(names) or "" in names:
            raise InputError(f"{root}: a class's name is empty or repeated in {', '.join(names)}")
        classes = {name: number for number, name in enumerate(names)}
        return Dataset(root, tables[0], tables[1], classes=classes, unlabelled=unlabelled)

    def _table(self, root: StoragePath, split: StoragePath, names: Sequence[str], unlabelled: list[str]) -> pa.Table:
        if split.is_file():
            images = [(split.parent / line.replace("\\", "/")).path for _, line in lines_of(split)]
        else:
            images = files_in(child(split, "images") or split)
        if not images:
            raise self.wrong_layout("images/ and labels/, split as images/train or train/images if at all")
        known = {path.lower(): path for path in files_in(root, (".txt",))}
        pairs = [(image, _label_file(stem(image), known)) for image in images]
        return self.labelled_table(root, pairs, lambda file, frame: _boxes(file, frame, names), unlabelled)


def _boxes(file: StoragePath, frame: Frame, names: Sequence[str]) -> Iterator[Box]:
    for where, fields in fields_of(file):
        if len(fields) < 5 or len(fields) % 2 == 0:
            raise InputError(f"{where}: expected 5 fields (class x y width height) or a polygon, found {len(fields)}")
        label, *coordinates = numbers_of(fields, where)
        if label % 1 or not 0 <= label < (len(names) or _MAX_UNNAMED_CLASSES):
            raise InputError(f"{where}: unknown class {fields[0]}; they count from 0, and {len(names)} have names")
        xs, ys = coordinates[::2], coordinates[1::2]
        if len(coordinates) == 4:
            (left, right), (top, bottom) = ((centre - side / 2, centre + side / 2) for centre, side in (xs, ys))
        else:
            left, top, right, bottom = min(xs), min(ys), max(xs), max(ys)
        corners = [left * frame[1], top * frame[0], right * frame[1], bottom * frame[0]]
        yield Box(where, corners, names[int(label)] if names else str(int(label)))


def _label_file(image: str, known: dict[str, str]) -> str:
    """Under `labels` in place of the last `images`, or else beside the image."""
    start = image.lower().rfind("/images/")
    candidates = [f"{image}.txt"]
    if start >= 0:
        candidates.insert(0, f"{image[:start]}/labels/{image[start + len('/images/') :]}.txt")
    return next((known[path.lower()] for path in candidates if path.lower() in known), candidates[0])


def _settings(root: StoragePath) -> dict[str, Any]:
    files = [file for file in root.children() if file.name.lower().endswith((".yaml", ".yml")) and file.name[0] != "."]
    contents = (yaml_text.parse(file.read_text(), str(file), as_text=True) for file in files)
    return next((content for content in contents if isinstance(content, dict) and "names" in content), {})


def _names(root: StoragePath, settings: dict[str, Any]) -> list[str]:
    if isinstance(names := settings.get("names"), dict):
        by_number = {str(number): name for number, name in names.items()}
        return [str(by_number.get(str(number), number)) for number in range(len(names))]
    file = child(root, "classes.txt", "obj.names") or child(root / "labels", "classes.txt")
    return [str(name) for name in names or ([line for _, line in lines_of(file)] if file else ())]


def _listed_path(root: StoragePath, path: Any) -> StoragePath | None:
    # Roboflow writes `../train/images` for a folder beside the file.
    return root / str(path).removeprefix("../") if path else None
