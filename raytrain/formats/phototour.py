"""UBC PhotoTour: a folder per scene, with sheets of 64 x 64 patches, `info.txt` and lists of pairs."""

import numpy as np
import pyarrow as pa

from raytrain.data.labels.keypoints import REACH, SHEET_CELL, SHEET_COLUMNS
from raytrain.data.samples import Dataset
from raytrain.errors import InputError
from raytrain.formats.base import FolderFormat, child, fields_of, files_in, numbers_of
from raytrain.formats.keypoints import Sightings, keypoint_table
from raytrain.storage import StoragePath

_PER_SHEET = SHEET_COLUMNS**2
_PAIRS = "m50_100000_100000_0.txt"
_POINTS_PER_GROUP = 64


class Phototour(FolderFormat):
    """`root` is one scene, or holds several that `train` and `val` name. A patch is the middle half of a full one."""

    def read(self) -> Dataset:
        root = self.folder()
        train, val = self.splits(root)
        if not child(train or root, "info.txt"):
            raise self.wrong_layout("sheets of patches with info.txt, or a scene's folder under the key train")
        train_table = _patches(root, train or root)
        return Dataset(root, train_table, val and _with_pairs(_patches(root, val), child(val, _PAIRS)))


def _patches(root: StoragePath, scene: StoragePath) -> pa.Table:
    info = child(scene, "info.txt") or scene / "info.txt"
    sheets = files_in(scene, (".bmp", ".png"))
    points = np.array([numbers_of(fields[:1], where)[0] for where, fields in fields_of(info)], np.int64)
    if not (len(sheets) - 1) * _PER_SHEET < len(points) <= len(sheets) * _PER_SHEET:
        raise InputError(f"{info} lists {len(points):,} patches, which {len(sheets)} sheets of {_PER_SHEET} do not fit")
    centre, sightings = (SHEET_CELL - 1) / 2, []
    for index, sheet in enumerate(sheets):
        point_ids = points[index * _PER_SHEET :][:_PER_SHEET]
        keypoints = np.tile([centre, centre, 2 * centre / REACH, 0], (len(point_ids), 1))
        cells = np.arange(len(point_ids))
        sightings.append(Sightings(root.relative(sheet), (SHEET_CELL, SHEET_CELL), keypoints, point_ids, cells=cells))
    table = keypoint_table(sightings)
    return table.set_column(table.schema.get_field_index("group"), "group", [points // _POINTS_PER_GROUP])


def _with_pairs(table: pa.Table, file: StoragePath | None) -> pa.Table:
    """The official pairs, as quadruples: two patches that match and two that do not."""
    if file is None:
        return table
    pairs: dict[bool, list[tuple[int, int]]] = {True: [], False: []}
    for where, fields in fields_of(file):
        numbers = [int(number) for number in numbers_of(fields, where)]
        if len(numbers) < 5 or not 0 <= min(numbers[0], numbers[3]) <= max(numbers[0], numbers[3]) < len(table):
            raise InputError(f"{where}: expected a patch below {len(table):,} and its point in fields 1, 2 and 4, 5")
        pairs[numbers[1] == numbers[4]].append((numbers[0], numbers[3]))
    matching, others = pairs[True], pairs[False]
    if len(matching) != len(others):
        raise InputError(
            f"{file} should list as many matching pairs as others, not {len(matching):,} and {len(others):,}"
        )
    rows = np.hstack([matching, others]).ravel()
    by_sheet = np.argsort(rows, kind="stable")  # so that each sheet is decoded once
    return table.take(rows[by_sheet]).append_column("slot", [by_sheet])
