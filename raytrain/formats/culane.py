"""CULane as downloaded, or any folder of images that each have a `.lines.txt` beside them."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import Field

from raytrain.data.labels.lanes import CATEGORIES, CULANE_FRAME, FARTHEST_POINT, Lane, slots_of
from raytrain.data.samples import Dataset
from raytrain.errors import InputError, some
from raytrain.formats.base import ANY_IMAGE_SUFFIX, FolderFormat, child, fields_of, files_in, lines_of, numbers_of, stem
from raytrain.formats.labels.boxes import frame_of
from raytrain.formats.lanes import Scene, drawn_scene, lane_table, slot_names
from raytrain.storage import StoragePath

LINES = ".lines.txt"
_THICKNESS = 16
_USUAL_SLOTS = 4
_PATH = rf"""["']?/?(.+?(?:{ANY_IMAGE_SUFFIX}))["']?"""
_LISTED = re.compile(rf"(?i){_PATH}(?:[\s,;]+{_PATH})?((?:[\s,;]+[01])*)[\s,;]*")


class Entry(NamedTuple):
    """Paths are relative to the dataset's root, whether or not the list starts them with a slash."""

    image: str
    mask: str | None = None
    flags: Sequence[bool] = ()
    where: str = ""


def read_entries(file: StoragePath) -> list[Entry]:
    entries, name = [], str(file)
    for index, (number, line) in enumerate(lines_of(file)):
        if match := _LISTED.fullmatch(line.replace("\\", "/")):
            flags = [flag == "1" for flag in re.findall("[01]", match[3])]
            entries.append(Entry(match[1], match[2], flags, f"{name}, line {number}"))
        elif index or "/" in line:  # else a header
            raise InputError(
                f"{file}, line {number}: expected an image, then maybe a mask and flags, not '{line[:200]}'"
            )
    if not entries:
        raise InputError(f"{file} lists no images")
    return entries


def read_lanes(file: StoragePath) -> list[Lane]:
    """A blank line is no lane."""
    lanes = []
    for where, fields in fields_of(file):
        values = np.array(numbers_of(fields, where))
        if len(values) % 2 or np.abs(values).max() > FARTHEST_POINT:
            raise InputError(f"{where}: expected pairs of x and y, each within {FARTHEST_POINT:,} pixels")
        lanes.append(values.reshape(-1, 2))
    return lanes


def read_categories(root: StoragePath) -> dict[str, int]:
    """The scene category of each test image."""
    categories: dict[str, int] = {}
    for path in files_in(root / "list/test_split", (".txt",)):
        name = stem(path).rpartition("_")[2].lower()
        if name in CATEGORIES and any(lines_of(root.at(path))):
            categories |= {entry.image: CATEGORIES.index(name) for entry in read_entries(root.at(path))}
    return categories


class Culane(FolderFormat):
    slots: Annotated[int, Field(ge=1, le=254)] | None = None
    """How many lanes there can be: by default as many as the list has flags, or else 4."""
    draw_masks: bool | None = None
    """Draw the masks from the points. By default only if the list names none, or their folder is absent."""

    def read(self) -> Dataset:
        root = self.folder()
        usual = (("train_gt", "train"), ("val_gt", "val"))
        lists = self.splits(child(root, "list") or root, (".txt",), usual)
        train, val = (file and read_entries(file) for file in lists)
        if not train:
            labelled = {path[: -len(LINES)] for path in files_in(root, (LINES,))}
            val_images = {entry.image for entry in val or ()}
            train = [Entry(root.relative(path)) for path in files_in(root) if stem(path) in labelled]
            train = [entry for entry in train if entry.image not in val_images]
        if not train:
            raise self.wrong_layout("list/train_gt.txt, or images that each have a .lines.txt")
        slots = self.slots or len(train[0].flags) or _USUAL_SLOTS
        categories = read_categories(root)
        tables = [self._table(root, entries, slots, categories) if entries else None for entries in (train, val)]
        is_guess = not (self.slots or train[0].flags)
        unfit = _too_many_lanes(root, tables[0], slots) if is_guess else []
        return Dataset(root, tables[0], tables[1], classes=slot_names(slots), unfit_keys=unfit)

    def _table(self, root: StoragePath, entries: list[Entry], slots: int, categories: dict[str, int]) -> pa.Table:
        first = entries[0]
        is_placeholder = len(entries) > 1 and len({entry.mask for entry in entries}) == 1  # as some test lists have
        has_masks = bool(first.mask) and not is_placeholder and (root / str(first.mask)).parent.is_folder()
        draws = not has_masks if self.draw_masks is None else self.draw_masks
        files = [(root / f"{stem(entry.image)}{LINES}").path for entry in entries]
        present = root.versions(files)
        missing = [
            file
            for entry, file, exists in zip(entries, files, present, strict=True)
            if not exists and (any(entry.flags) or not entry.flags)
        ]
        if missing:
            raise InputError(f"there is no {some(missing, 3)}. For an image without lanes, add an empty file")
        scenes = []
        for entry, file, exists in zip(entries, files, present, strict=True):
            scene = _scene(root, entry, read_lanes(root.at(file)) if exists else [], slots, draws, is_placeholder)
            scenes.append(dataclasses.replace(scene, category=categories.get(entry.image, -1)))
        return lane_table(scenes)


def _too_many_lanes(root: StoragePath, table: pa.Table, slots: int) -> list[str]:
    """A lane without a slot can never be found, which caps the recall."""
    counts = table["lane_count"].to_numpy()
    if counts.max() <= slots:
        return []
    image = root / table["image"][counts.argmax()].as_py()
    return [f"{image} has {counts.max()} lanes, but a model finds only {slots} by default; set slots under data"]


def _scene(root: StoragePath, entry: Entry, lanes: list[Lane], slots: int, draws: bool, ignores_flags: bool) -> Scene:
    frame = frame_of(root / entry.image) or CULANE_FRAME
    if not draws:
        if not entry.mask or len(entry.flags) != slots:
            raise InputError(f"{entry.where}: expected an image, its mask, and a flag for each of {slots} slots")
        return Scene(entry.image, frame, lanes, entry.mask, entry.flags)
    flagged = [slot for slot, flag in enumerate(entry.flags[:slots], 1) if flag and not ignores_flags]
    lane_slots = flagged if len(flagged) == len(lanes) else slots_of(lanes, slots)
    return drawn_scene(entry.image, frame, lanes, lane_slots, slots, round(_THICKNESS * frame[1] / CULANE_FRAME[1]))
