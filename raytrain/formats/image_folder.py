"""A folder per class or identity: `root/<label>/*.jpg`, or the same under `root/train` and `root/val`."""

import pyarrow as pa

from raytrain.data.samples import Dataset
from raytrain.errors import InputError, some
from raytrain.formats.base import FolderFormat, files_in, path_column, text_column
from raytrain.storage import StoragePath


class ImageFolder(FolderFormat):
    def read(self) -> Dataset:
        root = self.folder()
        train, val = self.splits(root)
        # A folder called `train` that holds only images is a class: pictures of trains.
        if train is None or not any("/" in path[len(train.path) + 1 :] for path in files_in(train)):
            if self.train or (self.val and val):
                raise self.wrong_layout("a training split with a folder of images per label")
            return Dataset(root, self._table(root, root))
        return Dataset(root, self._table(root, train), val and self._table(root, val))

    def _table(self, root: StoragePath, folder: StoragePath) -> pa.Table:
        images = files_in(folder)
        parts = [path[len(folder.path) + 1 :].partition("/") for path in images]
        loose = [name for name, _, rest in parts if not rest]
        if len(loose) == len(images):
            raise self.wrong_layout(f"a folder of images per label in {folder.name}/")
        if loose:
            raise InputError(f"{folder} holds images outside any label's folder: {some(loose)}. Move or remove them")
        return pa.table({"image": path_column(root, images), "label": text_column([name for name, _, _ in parts])})
