"""Market-1501, and sets laid out like it: identity and camera are in each file's name."""

import posixpath
import re

import numpy as np
import pyarrow as pa

from raytrain.data.samples import Dataset
from raytrain.errors import InputError
from raytrain.formats.base import HELD_OUT, FolderFormat, child, files_in, path_column, text_column
from raytrain.storage import StoragePath

_NAME = re.compile(r"(-?\d+)_c(\d+)", re.IGNORECASE)
_JUNK, _DISTRACTOR = -1, 0


class Market1501(FolderFormat):
    def read(self) -> Dataset:
        root = child(self.folder(), "market-1501-v15.09.15") or self.folder()
        usual = (["bounding_box_train"], ["bounding_box_test"])
        train, gallery = self.splits(root, usual=usual, aliases={"test": usual[1][0]})
        query = child(root, "query")
        if train is None or (self.val != HELD_OUT and (query is None) != (gallery is None)):
            raise self.wrong_layout("bounding_box_train/, query/ and bounding_box_test/")
        people = _table(root, train, ())
        if query is None or gallery is None:
            return Dataset(root, people)
        # The protocol drops junk from every ranking, and keeps distractors as wrong answers.
        queries, others = _table(root, query, (_JUNK, _DISTRACTOR)), _table(root, gallery, (_JUNK,))
        is_query = np.arange(len(queries) + len(others)) < len(queries)
        test = pa.concat_tables([queries, others]).append_column("is_query", [is_query])
        return Dataset(root, people, test.append_column("in_gallery", [~is_query]))


def _table(root: StoragePath, folder: StoragePath, left_out: tuple[int, ...]) -> pa.Table:
    rows = []
    for path in files_in(folder):
        match = _NAME.match(posixpath.basename(path))
        if match is None:
            raise InputError(f"{folder.at(path)}: expected a name such as 0001_c1s1_001051_00.jpg (identity, camera)")
        if int(match[1]) not in left_out:
            is_false_alarm = not left_out and int(match[1]) in (_JUNK, _DISTRACTOR)
            rows.append((path, "-1" if is_false_alarm else f"{int(match[1]):04d}", int(match[2])))
    if not rows:
        raise InputError(f"{folder} holds no images of people")
    images, labels, cameras = zip(*rows, strict=True)
    return pa.table({"image": path_column(root, images), "label": text_column(labels), "camera": pa.array(cameras)})
