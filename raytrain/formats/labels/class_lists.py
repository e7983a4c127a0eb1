"""The files in which tools list the classes of their masks: by position, by value or by colour."""

import csv
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

from raytrain.data.decoders import Colour
from raytrain.errors import InputError
from raytrain.formats.base import lines_of, numbers_of
from raytrain.formats.finding.folder_names import words_of
from raytrain.storage import StoragePath

ClassValues = Mapping[str, int | Colour]
_RGB = r"(?P<r>\d+)[\s,]+(?P<g>\d+)[\s,]+(?P<b>\d+)"
_LINES = {
    "classes.txt": "(?P<name>.+)",
    "class_names.txt": "(?P<name>.+)",  # labelme's
    "labelmap.txt": rf"(?P<name>[^:]+)(?::\s*(?:{_RGB})?\s*(?::.*)?)?",  # CVAT's
    "label_colors.txt": rf"{_RGB}\s+(?P<name>.+)",  # CVAT's, for Cityscapes and CamVid
}
_HEADINGS = {
    "_classes.csv": {"class": "name", "pixel value": "value"},  # Roboflow's
    "class_dict.csv": {"name": "name", "r": "r", "g": "g", "b": "b"},
}
CLASS_LISTS = (*_LINES, *_HEADINGS)


def listed_classes(
    root: StoragePath, files: Sequence[str], masks: Sequence[StoragePath], by_colour: bool
) -> ClassValues:
    """From the highest such files above the masks. Where a list has colours but the masks do not, its order counts."""
    found = [path for path in files if path.rpartition("/")[2].lower() in CLASS_LISTS]
    found = [path for path in found if any(mask.path.startswith(f"{posixpath.dirname(path)}/") for mask in masks)]
    depth = min((path.count("/") for path in found), default=0)
    lists = {path: _classes(root.at(path), by_colour) for path in found if path.count("/") == depth}
    first = next(iter(lists), "")
    if other := next((path for path in lists if lists[path] != lists[first]), None):
        raise InputError(f"{first} and {other} list different classes. Give the right ones under the key classes")
    return lists.get(first, {})


def _classes(file: StoragePath, by_colour: bool) -> ClassValues:
    classes: dict[str, int | Colour] = {}
    for where, fields in _table_rows(file) if file.name.lower() in _HEADINGS else _text_rows(file):
        if not (name := fields["name"].strip()) or name in classes:
            raise InputError(f"{where}: the name '{name}' is empty or repeated")
        keys = "rgb" if by_colour and fields.get("r") is not None else ["value"]
        numbers = numbers_of([fields.get(key, str(len(classes))) for key in keys], where)
        if any(number % 1 or number < 0 for number in numbers):
            raise InputError(f"{where}: a mask's values are whole numbers from 0")
        classes[name] = cast(Colour, tuple(map(int, numbers))) if keys == "rgb" else int(numbers[0])
    if not classes:
        raise InputError(f"{file} lists no classes. Restore it, or name it under exclude")
    return classes


def _text_rows(file: StoragePath) -> Iterator[tuple[str, dict[str, str]]]:
    for number, line in lines_of(file):
        if not (match := re.fullmatch(_LINES[file.name.lower()], line)):
            raise InputError(f"{file}, line {number}: '{line[:200]}' is not a class with its colour")
        yield f"{file}, line {number}", match.groupdict()


def _table_rows(file: StoragePath) -> Iterator[tuple[str, dict[str, str]]]:
    keys, lines = _HEADINGS[file.name.lower()], lines_of(file)
    for _, line in lines:  # a title may come before the header
        separator = max(",;\t|", key=line.count)
        headings = [" ".join(words_of(cell)) for cell in _cells(line, separator)]
        if keys.keys() <= set(headings):
            break
    else:
        raise InputError(f"{file} should have a header with the columns {', '.join(keys)}")
    for number, line in lines:
        cells = dict(zip(headings, _cells(line, separator), strict=False))
        yield f"{file}, line {number}", {key: cells.get(heading, "") for heading, key in keys.items()}


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True))
