"""What a YOLO dataset says of itself: in Ultralytics' `data.yaml`, or in Darknet's `obj.data` and `obj.names`."""

import itertools
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from raytrain.errors import InputError
from raytrain.formats.base import having, lines_of, stem
from raytrain.formats.finding.folder_names import split_in
from raytrain.recipe import yaml_text
from raytrain.storage import StoragePath

MAX_CLASSES = 10_000
NAME_LISTS = ("classes.txt", ".names", "_darknet.labels")
_USUAL_NAMES = ("data", "dataset")


@dataclass(frozen=True)
class Settings:
    file: StoragePath
    values: dict[str, Any] = field(default_factory=dict)

    def names(self) -> list[str]:
        names = self.values.get("names")
        if isinstance(names, dict):
            if not all(number.isdecimal() and int(number[:9]) < MAX_CLASSES for number in names):
                raise InputError(f"{self.file}: names should be a list, or be numbered from 0")
            by_number = {int(number): name for number, name in names.items()}
            names = [by_number.get(number, number) for number in range(max(by_number, default=-1) + 1)]
        return [str(name) for name in names] if isinstance(names, list) else []

    def keypoint_fields(self) -> int:
        shape = self.values.get("kpt_shape") or ["0", "2"]
        if not (isinstance(shape, list) and len(shape) == 2 and str(shape[0]).isdecimal() and shape[1] in ("2", "3")):
            raise InputError(f"{self.file}: kpt_shape should be the count of keypoints and 2 or 3, such as [17, 3]")
        return int(shape[0]) * int(shape[1])

    def entries(self, *keys: str) -> list[str]:
        """The folders and lists of a split, as they are written."""
        given: Any = next((self.values[key] for key in keys if self.values.get(key)), [])
        return [str(entry) for entry in (given if isinstance(given, list) else [given]) if entry not in ("null", "~")]

    def place_of(self, entry: str, root: StoragePath, places: set[str]) -> StoragePath | None:
        """Among `places`, the dataset's folders and files. Paths are often those of another machine."""
        written = posixpath.join(*(str(path).replace("\\", "/") for path in (self.values.get("path", ""), entry)))
        parts = [part for part in written.split("/") if part not in ("", ".", "..")]
        # Without its split's name, `valid/images` would be any folder of images.
        last_start = max((index for index, part in enumerate(parts) if split_in(part)), default=len(parts) - 1)
        if (exact := self.file.parent / written).path in places:
            return exact
        for start in range(last_start + 1):
            ending = "/".join(["", *parts[start:]]).lower()
            matches = sorted(place for place in places if place[len(root.path) :].lower().endswith(ending))
            matches = [place for place in matches if place.lower() == self.file.parent.path.lower() + ending] or matches
            if len(matches) > 1:
                raise InputError(f"{self.file}: {entry} could be {matches[0]} or {matches[1]}. Mend the path")
            if matches:
                return root.at(matches[0])
        return exact if exact.is_folder() or exact.is_file() else None


def settings_of(root: StoragePath, files: Sequence[str]) -> Settings:
    """From the highest file that has them."""
    by_depth = sorted(having(files, (".yaml", ".yml", ".data")), key=_depth)
    for _, level in itertools.groupby(by_depth, _depth):
        found = [Settings(file, _values(file)) for file in map(root.at, level)]
        found = [settings for settings in found if "names" in settings.values or {"train", "nc"} <= {*settings.values}]
        found = [settings for settings in found if not settings.file.name.endswith(".data")] or found
        found = [settings for settings in found if stem(settings.file.name).lower() in _USUAL_NAMES] or found
        if other := next((settings for settings in found if settings.values != found[0].values), None):
            raise InputError(f"{found[0].file} and {other.file} each describe the dataset. Name one under exclude")
        if found:
            return found[0]
    return Settings(root)


def listed_names(root: StoragePath, files: Sequence[str]) -> list[str]:
    """labelImg leaves a `classes.txt` in every folder."""
    found = [path for path in having(files, NAME_LISTS) if posixpath.basename(path).lower() != "_classes.txt"]
    depth = min(map(_depth, found), default=0)
    lists = {path: [line for _, line in lines_of(root.at(path))] for path in found if _depth(path) == depth}
    longest = max(lists, key=lambda path: len(lists[path]), default="")
    if other := next((path for path, names in lists.items() if names != lists[longest][: len(names)]), None):
        raise InputError(f"{longest} and {other} list different classes. Give the right ones under the key classes")
    return lists.get(longest, [])


def _depth(path: str) -> int:
    return path.count("/")


def _values(file: StoragePath) -> dict[str, Any]:
    if file.name.lower().endswith(".data"):
        pairs = (line.partition("=") for _, line in lines_of(file))
        return {key.strip(): value.strip() for key, _, value in pairs}
    content = yaml_text.parse(file.read_text(), str(file), as_text=True)
    if content is None and stem(file.name).lower() in _USUAL_NAMES:
        raise InputError(f"{file} is empty. Restore it, or remove it")
    return content if isinstance(content, dict) else {}
