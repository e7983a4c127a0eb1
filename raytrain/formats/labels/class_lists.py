"""The files in which tools list the classes of their masks: by position, by value or by colour."""

import posixpath
import re
from collections.abc import Mapping, Sequence

from raytrain.data.decoders import Colour
from raytrain.errors import InputError
from raytrain.formats.base import lines_of
from raytrain.storage import StoragePath

ClassValues = Mapping[str, int | Colour]
_NAME, _COMMA = r"\"?(?P<name>.*?\S)\"?", r"\"?\s*[,;\t]\s*\"?"
_RGB = rf"(?P<r>\d+)(?:{_COMMA}|\s+)(?P<g>\d+)(?:{_COMMA}|\s+)(?P<b>\d+)"
# By file name: the form of a line, and whether a header may come first.
_LINES = {
    "classes.txt": ("(?P<name>.+)", False),
    "class_names.txt": ("(?P<name>.+)", False),  # labelme
    "_classes.csv": (rf"\"?(?P<value>\d+)(?:\.0+)?{_COMMA}{_NAME}[,;]*", True),  # Roboflow
    "labelmap.txt": (rf"(?P<name>[^:]+?)\s*(?::\s*(?:{_RGB})?\s*(?::.*)?)?", False),  # CVAT
    "label_colors.txt": (rf"{_RGB}\s+{_NAME}", False),  # CVAT's Cityscapes and CamVid
    "class_dict.csv": (rf"{_NAME}{_COMMA}{_RGB}\"?[,;]*", True),
}
CLASS_LISTS = tuple(_LINES)


def listed_classes(root: StoragePath, files: Sequence[str], by_colour: bool) -> ClassValues:
    """From the highest such files among `files`. Where a list has colours but the masks do not, its order counts."""
    found = [path for path in files if posixpath.basename(path).lower() in _LINES]
    depth = min((path.count("/") for path in found), default=0)
    lists = {path: _classes(root.at(path), by_colour) for path in found if path.count("/") == depth}
    first = next(iter(lists), "")
    if other := next((path for path in lists if lists[path] != lists[first]), None):
        raise InputError(f"{first} and {other} list different classes. Give the right ones under the key classes")
    return lists.get(first, {})


def _classes(file: StoragePath, by_colour: bool) -> ClassValues:
    pattern, may_have_header = _LINES[file.name.lower()]
    classes: dict[str, int | Colour] = {}
    for number, line in lines_of(file):
        if not (match := re.fullmatch(pattern, line[:1000])):
            if may_have_header and not classes and not re.search(r"[,;\t]\s*\d", line):
                continue
            raise InputError(f"{file}, line {number}: '{line[:200]}' is not a class with its value or colour")
        fields = match.groupdict()
        if (name := fields["name"].strip('"')) in classes:
            raise InputError(f"{file}, line {number}: the name '{name}' is repeated")
        if by_colour and fields.get("r"):
            classes[name] = int(fields["r"]), int(fields["g"]), int(fields["b"])
        else:
            classes[name] = int(fields.get("value") or len(classes))
    return classes
