"""Text files with one `path label` per line. Paths are relative to the list's folder."""

from raytrain.data.samples import Dataset
from raytrain.formats.base import FolderFormat
from raytrain.formats.list_file import read_list

_LIST_SUFFIXES = (".txt", ".csv", ".tsv")


class ImageList(FolderFormat):
    def read(self) -> Dataset:
        root = self.folder()
        train, val = self.splits(root, _LIST_SUFFIXES)
        if train is None:
            raise self.wrong_layout("train.txt, or the list's name under the key train")
        return Dataset(root, read_list(root, train, "label"), val and read_list(root, val, "label"))
