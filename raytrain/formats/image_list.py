"""Text files with one `path label` per line. Paths count from the list's folder."""

from raytrain.data.samples import Dataset
from raytrain.formats.base import (
    TRAIN_NAMES,
    VAL_NAMES,
    FolderFormat,
    child,
)
from raytrain.formats.list_file import read_list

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
        return Dataset(root, read_list(root, train, "label"), val and read_list(root, val, "label"))
