"""TuSimple's lanes: JSON lines of `raw_file`, `h_samples` and `lanes`. It has no masks, so they are drawn."""

import dataclasses
import gzip
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pyarrow as pa
from pydantic import Field

from raytrain.data.labels.lanes import FARTHEST_POINT, TUSIMPLE_FRAME, slots_of
from raytrain.data.samples import Dataset
from raytrain.errors import InputError
from raytrain.formats.base import HELD_OUT, FolderFormat, child, is_stray
from raytrain.formats.labels.boxes import frame_of
from raytrain.formats.lanes import drawn_scene, lane_table, slot_names
from raytrain.storage import StoragePath, refuse_larger

_THICKNESS, _MIN_DRAWN_POINTS = 15, 4
_VAL_FILE = "label_data_0531.json"
_MAX_UNPACKED_BYTES = 1 << 30


@dataclass(frozen=True)
class Record:
    where: str
    file: str
    lanes: list[np.ndarray]
    """An x for each row; a negative one means that the lane is absent there."""
    rows: np.ndarray | None
    milliseconds: float


def read_records(file: StoragePath, needs_rows: bool = True) -> Iterator[Record]:
    for number, line in enumerate(_text(file).splitlines(), 1):
        where = f"{file}, line {number}"
        if not line.strip():
            continue
        try:
            keys = json.loads(line)
            lanes = [np.array(lane, float).reshape(len(lane)) for lane in keys["lanes"]]
            rows = np.array(keys["h_samples"], float).ravel() if needs_rows or "h_samples" in keys else None
            name = keys["raw_file"].replace("\\", "/").lstrip("/")
            record = Record(where, name, lanes, rows, float(np.max(keys.get("run_time", 0))))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            expected = "one JSON object with raw_file, h_samples and lanes"
            raise InputError(f"{where}: expected {expected}: {error!r}") from None
        coordinates = lanes if rows is None else [*lanes, rows]
        if not all((np.abs(values) <= FARTHEST_POINT).all() for values in coordinates):
            raise InputError(f"{where}: every number must be within {FARTHEST_POINT:,} pixels")
        if needs_rows and any(len(lane) != len(keys["h_samples"]) for lane in lanes):
            raise InputError(f"{where}: each lane needs one x for each of the {len(keys['h_samples'])} h_samples")
        yield record


def _text(file: StoragePath) -> str:
    if not file.name.endswith(".gz"):
        return file.read_text()
    try:
        with gzip.open(file.open(), "rt", encoding="utf-8-sig") as opened:
            text = str(opened.read(_MAX_UNPACKED_BYTES + 1))
        refuse_larger(len(text), _MAX_UNPACKED_BYTES)
        return text
    except (OSError, EOFError, ValueError) as error:
        raise InputError(f"cannot read {file}: {error}") from None


class Tusimple(FolderFormat):
    """`label_data_0531.json` validates, and `val: test` takes `test_label.json`. Every other JSON file trains."""

    slots: Annotated[int, Field(ge=1, le=254)] = 6
    """How many lanes there can be."""

    def read(self) -> Dataset:
        root = self.folder()
        inner = child(root, "train_set") or root
        files = [file for file in inner.children() if file.name.lower().endswith(".json") and not is_stray(file.name)]
        val = child(inner, _VAL_FILE, "val.json") if self.val is None else self._named(root, inner, self.val)
        others = [file for file in files if file != val and not file.name.lower().startswith("test")]
        named_train = self._named(root, inner, self.train) if self.train else None
        train = [named_train] if named_train else others
        if not train:
            raise self.wrong_layout("label_data_*.json beside clips/")
        val_base = child(root, "test_set") if val and val.name.lower().startswith("test") else None
        tables = self._table(root, train, None), val and self._table(root, [val], val_base)
        return Dataset(root, *tables, classes=slot_names(self.slots))

    def _named(self, root: StoragePath, inner: StoragePath, name: str) -> StoragePath | None:
        names = ("test_label.json",) if name == "test" else (name, f"{name}.json")
        candidates = [folder / file_name for folder in (inner, root, root / "test_set") for file_name in names]
        file = next((path for path in candidates if path.is_file()), None)
        if file is None and name != HELD_OUT:
            raise InputError(f"{root} has no split '{name}': there is no {names[-1]}")
        return file

    def _table(self, root: StoragePath, files: list[StoragePath], base: StoragePath | None) -> pa.Table:
        scenes = []
        for file in files:
            for record in read_records(file):
                assert record.rows is not None
                image = (base or file.parent) / record.file
                frame = frame_of(image) or TUSIMPLE_FRAME
                lanes = [np.column_stack([lane, record.rows])[lane >= 0] for lane in record.lanes]
                assigned = zip(lanes, slots_of(lanes, self.slots), strict=True)
                slots = [slot if len(lane) >= _MIN_DRAWN_POINTS else 0 for lane, slot in assigned]
                thickness = round(_THICKNESS * frame[1] / TUSIMPLE_FRAME[1])
                scene = drawn_scene(root.relative(image.path), frame, lanes, slots, self.slots, thickness)
                scenes.append(dataclasses.replace(scene, rows=record.rows.tolist()))
        if not scenes:
            raise InputError(f"{files[0]} lists no images")
        return lane_table(scenes)
