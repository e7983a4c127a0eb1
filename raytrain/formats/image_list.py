"""Text files with one `path label` per line. Paths count from the list's folder."""

import csv
import re
from collections.abc import Iterator

import pyarrow as pa

from raytrain.data.samples import Dataset
from raytrain.errors import InputError
from raytrain.formats.base import (
    IMAGE_SUFFIXES,
    TRAIN_NAMES,
    VAL_NAMES,
    FolderFormat,
    child,
    lines_of,
    text_column,
)
from raytrain.storage import Place

# The path ends at its suffix, so paths and labels may both hold spaces, whatever separates them.
_SUFFIX = "|".join(re.escape(suffix) for suffix in IMAGE_SUFFIXES)
_LINE = re.compile(rf"""["']?(?P<path>.+?(?:{_SUFFIX}))["']?(?P<gap>\s*[,;|]\s*|\s+|$)(?P<label>.*)""", re.IGNORECASE)
_LIST_SUFFIXES = (".txt", ".csv", ".tsv")


class ImageList(FolderFormat):
    train: str | None = None
    """The training list, within `root`. By default `train.txt`, `.csv` or `.tsv`."""
    val: str | None = None
    """The validation list. By default `val.txt`, `.csv` or `.tsv`, if there is one."""

    def read(self) -> Dataset:
        root = self.folder()
        train, val = (
            root / given if given else child(root, *(name + suffix for name in names for suffix in _LIST_SUFFIXES))
            for given, names in ((self.train, TRAIN_NAMES), (self.val, VAL_NAMES))
        )
        if train is None:
            raise self.wrong_layout("train.txt, or the list's name under the key train")
        return Dataset(root, read_list(train, "label"), val and read_list(val, "label"))


def read_list(file: Place, second: str) -> pa.Table:
    """The columns `image` and `second`."""
    rows = list(_rows(file, second))
    if not rows:
        raise InputError(f"{file} lists no images; write one `image {second}` per line")
    images, labels = zip(*rows, strict=True)
    return pa.table({"image": text_column(images), second: text_column(labels)})


def _rows(file: Place, second: str) -> Iterator[tuple[str, str]]:
    folder = file.parent
    for index, (number, line) in enumerate(lines_of(file)):
        match = _LINE.fullmatch(line)
        if match is None and index == 0 and not re.search(r"[/\\]|\.\w", line):  # a header
            continue
        if match is None:
            raise InputError(f"{file}, line {number}: expected an image's path and then its {second}, not '{line}'")
        separator = match["gap"].strip() or "\t"
        labels = [field.strip() for field in next(csv.reader([match["label"]], delimiter=separator)) if field.strip()]
        if len(labels) != 1:
            raise InputError(f"{file}, line {number}: expected one {second} after the image in '{line}'")
        yield (folder / match["path"].replace("\\", "/")).path, labels[0]
