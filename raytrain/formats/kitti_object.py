"""The KITTI object benchmark: `training/image_2` and `training/label_2`, with or without lists."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

import pyarrow as pa
from pydantic import Field

from raytrain.data.labels.objects import MIN_HEIGHTS, Role
from raytrain.data.samples import Dataset
from raytrain.errors import InputError, suggest
from raytrain.formats.base import ANY_IMAGE_SUFFIX, child, fields_of, files_in, lines_of, numbers_of, stem
from raytrain.formats.labels.boxes import Box
from raytrain.formats.labels.label_files import LabelFiles
from raytrain.formats.labels.remarks import Remarks
from raytrain.recipe.fields import Count, OneOrMore
from raytrain.storage import StoragePath

BENCHMARK = ("Car", "Pedestrian", "Cyclist")
NEIGHBOURS = {"Van": "Car", "Person_sitting": "Pedestrian"}
TYPES = (*BENCHMARK, *NEIGHBOURS, "Truck", "Tram", "Misc", "DontCare")
_MAX_OCCLUSION, _MAX_TRUNCATION = (0, 1, 2), (0.15, 0.3, 0.5)
_LISTED = re.compile(rf"""(?i)["']?(.+?(?:{ANY_IMAGE_SUFFIX}))["']?(?:[\s,;]+["']?(.+?\.txt)["']?)?[\s,;]*""")


@dataclass(frozen=True)
class Line:
    where: str
    kind: str
    numbers: list[float]
    """The 14 after the type, and then the score of a prediction."""

    @property
    def corners(self) -> list[float]:
        return self.numbers[3:7]

    @property
    def difficulty(self) -> int:
        truncation, occlusion, _, _, top, _, bottom = self.numbers[:7]
        limits = zip(MIN_HEIGHTS, _MAX_OCCLUSION, _MAX_TRUNCATION, strict=True)
        return sum(bottom - top < height or occlusion > hidden or truncation > cut for height, hidden, cut in limits)


def read_lines(file: StoragePath, fields: Sequence[int] = (15, 16)) -> Iterator[Line]:
    for where, (kind, *rest) in fields_of(file):
        if 1 + len(rest) not in fields:
            raise InputError(
                f"{where}: expected {fields[0]} fields (type, truncation, occlusion, alpha, x1 y1 x2 y2, 7 of the 3-D "
                f"box{', score' * (fields[0] == 16)}), found {1 + len(rest)}"
            )
        yield Line(where, kind, numbers_of(rest, where))


class Meanings:
    """What each type in the label files stands for. Letter case does not matter."""

    def __init__(self, classes: Sequence[str], also: Mapping[str, str], background: Sequence[str]) -> None:
        meanings: dict[str, tuple[str, Role] | None] = dict.fromkeys([*TYPES, *background])
        spelled = {name.lower(): name for name in classes}
        for role, pairs in ((Role.UNSCORED, also), (Role.NEIGHBOUR, NEIGHBOURS)):
            meanings |= {kind: (spelled[name.lower()], role) for kind, name in pairs.items() if name.lower() in spelled}
        meanings |= {"DontCare": ("", Role.REGION)}
        self._known = list(meanings | dict.fromkeys(classes))
        self._meanings = {kind.lower(): meaning for kind, meaning in meanings.items()}
        self._meanings |= {name.lower(): (name, Role.COUNTED) for name in classes}
        self.seen: set[str] = set()
        """The types in the files that were read."""

    def boxes(self, file: StoragePath) -> Iterator[Box]:
        for line in read_lines(file):
            if line.kind.lower() not in self._meanings:
                raise InputError(
                    f"{line.where}: unknown class '{line.kind}'; {suggest(line.kind, self._known)} "
                    "(your own go under the data's classes or background)"
                )
            self.seen.add(line.kind)
            if meaning := self._meanings[line.kind.lower()]:
                yield Box(line.where, line.corners, *meaning, line.difficulty)


class KittiObject(LabelFiles):
    """A list has an image's path or its bare name on each line, and may have its label file's path after that."""

    classes: Annotated[list[str], OneOrMore] = Field(default_factory=lambda: list(BENCHMARK), min_length=1)
    """The types to detect. Vans are trained as cars, and sitting people as pedestrians, unless they are listed."""
    also: dict[str, str] = Field(default_factory=dict)
    """Other types that are trained as one of the classes, such as `{Truck: Car}`."""
    background: Annotated[list[str], OneOrMore] = Field(default_factory=list)
    """Types of your own that are not to be detected."""
    labels: str | None = None
    """The folder of label files within `root`. By default `training/label_2`."""
    first: Count | None = None
    """Train on only this many images from the top of the list."""

    def read(self) -> Dataset:
        root = self.folder()
        if unknown := [name for name in self.also.values() if name not in self.classes]:
            raise InputError(f"also: '{unknown[0]}' is not one of the classes; {suggest(unknown[0], self.classes)}")
        inner = child(root, "training") or root
        images, labels = child(inner, "image_2", "images"), child(inner, "label_2", "labels")
        labels = root / self.labels if self.labels else labels or inner / "label_2"
        train, val = self.splits(child(root, "imagesets") or root, (".txt",))
        paths = files_in(images) if images else []
        if not (train or paths):
            raise self.wrong_layout("training/image_2/ and training/label_2/")
        by_name = {stem(posixpath.basename(path)): path for path in paths}
        val_pairs = _listed(val, by_name) if val else {}
        pairs = _listed(train, by_name) if train else {path: None for path in paths if path not in val_pairs}
        train_pairs = dict(list(pairs.items())[: self.first])
        meanings = Meanings(self.classes, self.also, self.background)
        remarks = Remarks()
        splits = (train_pairs, val_pairs)
        tables = [self._table(root, split, labels, meanings, remarks) if split else None for split in splits]
        if tables[0] is None:
            raise InputError(f"{val} lists every image, which leaves none to train on")
        classes = {name: index for index, name in enumerate(self.classes)}
        unfit = self._unseen_types(labels, meanings.seen)
        return Dataset(root, tables[0], tables[1], classes=classes, unfit_keys=unfit, **remarks.fields())

    def _unseen_types(self, folder: StoragePath, seen: set[str]) -> list[str]:
        """A misspelt class would make background of the real one. KITTI's own types may be absent from a subset."""
        known = {kind.lower() for kind in (*TYPES, *seen)}
        return [
            f"{key}: no label file in {folder} has the type '{name}'; {suggest(name, seen)}"
            for key, names in (("classes", self.classes), ("also", self.also))
            for name in names
            if name.lower() not in known
        ]

    def _table(
        self,
        root: StoragePath,
        pairs: Mapping[str, str | None],
        folder: StoragePath,
        meanings: Meanings,
        remarks: Remarks,
    ) -> pa.Table:
        labels = [label or (folder / f"{stem(posixpath.basename(image))}.txt").path for image, label in pairs.items()]
        found = zip(pairs, labels, root.versions(labels), strict=True)
        files = {image: label for image, label, version in found if version}
        images = self.labelled(list(pairs), files, remarks)
        boxes = [meanings.boxes(root.at(files[image])) if image in files else () for image in images]
        return self.table(root, images, lambda index, _: boxes[index], remarks)


def _listed(file: StoragePath, by_name: Mapping[str, str]) -> dict[str, str | None]:
    pairs: dict[str, str | None] = {}
    for index, (number, line) in enumerate(lines_of(file)):
        if match := _LISTED.fullmatch(line.replace("\\", "/")):
            pairs[(file.parent / match[1]).path] = match[2] and (file.parent / match[2]).path
        elif line in by_name:
            pairs[by_name[line]] = None
        elif index or re.search(r"[\d/]", line):  # else a header
            raise InputError(f"{file}, line {number}: '{line[:200]}' is neither an image's path nor its name")
    if not pairs:
        raise InputError(f"{file} lists no images")
    return pairs
