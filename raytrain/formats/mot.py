"""MOTChallenge ground truth: sequences with `img1/` and `gt/gt.txt`. Each box is cut out as a picture of its track."""

import posixpath
import re
from collections.abc import Iterator

import pyarrow as pa
from pydantic import Field

from raytrain.data.samples import Dataset, crop_reference
from raytrain.errors import InputError, some
from raytrain.formats.base import FolderFormat, child, fields_of, files_in, numbers_of, stem, text_column
from raytrain.formats.labels.boxes import frame_of
from raytrain.recipe.fields import Count, Fraction
from raytrain.storage import StoragePath

_DETECTOR = re.compile(r"-(DPM|FRCNN|SDP)$")  # MOT17 holds each sequence three times
_NO_PERSON = (8, 9, 10, 11)  # distractors and occluders
_OFFICIAL_CLASSES = range(1, 14)  # these may be absent from a subset
_MIN_SIDE = 2


class Mot(FolderFormat):
    classes: list[int] = Field(default_factory=lambda: [1])
    """The classes whose tracks are identities; 1 is pedestrians. Distractors and occluders are false alarms."""
    visibility: Fraction = 0.5
    """Leave out boxes of which less is visible."""
    every: Count = 5
    """Use one frame in this many, since neighbours are nearly the same."""

    def read(self) -> Dataset:
        root = self.folder()
        train, val = self.splits(root)
        seen: set[float] = set()
        tables = self._table(root, train or root, seen), val and self._table(root, val, seen)
        unfit = [
            f"classes: no gt.txt in {root} has the class {kind}; choose from: {some(sorted(map(int, seen)), 30)}"
            for kind in self.classes
            if kind not in seen and kind not in _OFFICIAL_CLASSES
        ]
        return Dataset(root, *tables, unfit_keys=unfit)

    def _table(self, root: StoragePath, folder: StoragePath, seen: set[float]) -> pa.Table:
        """Adds the classes that it meets to `seen`."""
        sequences = {_DETECTOR.sub("", path.name): path for path in [folder, *folder.folders()] if child(path, "img1")}
        rows = [row for name, sequence in sequences.items() for row in self._crops(root, sequence, name, seen)]
        if not rows:
            raise self.wrong_layout(f"sequences with img1/ and gt/gt.txt that has boxes of the classes {self.classes}")
        images, labels = zip(*(row[1:] for row in sorted(rows)), strict=True)  # by frame, so each is decoded once
        return pa.table({"image": text_column(images), "label": text_column(labels)})

    def _crops(
        self, root: StoragePath, sequence: StoragePath, name: str, seen: set[float]
    ) -> Iterator[tuple[str, str, str]]:
        frames = frames_of(sequence)
        height, width = frame_of(sequence.at(frames[min(frames)])) or (1 << 30, 1 << 30)
        for frame, (_, track, x, y, box_width, box_height, *rest) in read_rows(sequence / "gt/gt.txt", frames):
            # MOT15 has -1 or a position in the world where later years have the class and the visibility.
            is_considered, kind, visible = rest if len(rest) == 3 else ((*rest, 1)[0], -1, -1)
            seen.add(kind)
            is_identity = is_considered and (kind < 0 or kind in self.classes)
            left, top = max(0, round(x - 1)), max(0, round(y - 1))
            right, bottom = min(width, round(x - 1 + box_width)), min(height, round(y - 1 + box_height))
            is_usable = not 0 <= visible < self.visibility and min(right - left, bottom - top) >= _MIN_SIDE
            if (is_identity or kind in _NO_PERSON) and is_usable and (frame - 1) % self.every == 0:
                label = f"{name}/{track:.0f}" if is_identity else "-1"
                yield frames[frame], crop_reference(root.relative(frames[frame]), (left, top, right, bottom)), label


def frames_of(sequence: StoragePath) -> dict[int, str]:
    """Each frame's file, by its number."""
    names = {path: stem(posixpath.basename(path)) for path in files_in(child(sequence, "img1") or sequence / "img1")}
    frames = {int(name): path for path, name in names.items() if name.isdecimal()}
    if not frames:
        raise InputError(f"{sequence} has no frames such as img1/000001.jpg")
    return frames


def read_rows(file: StoragePath, frames: dict[int, str]) -> Iterator[tuple[int, list[float]]]:
    """The frame's number and all the numbers of each line."""
    for index, (where, fields) in enumerate(fields_of(file)):
        if index == 0 and fields[0].strip('"<>').lower().startswith("frame"):  # a header
            continue
        row = numbers_of(fields, where)
        if len(row) < 6:
            raise InputError(f"{where}: expected at least 6 fields (frame, id, x, y, width, height), found {len(row)}")
        if row[0] not in frames:
            raise InputError(f"{where}: img1/ has no frame {fields[0]}")
        if min(row[4:6]) < 0:
            raise InputError(f"{where}: the box has a negative size")
        yield int(row[0]), row
