"""A folder per class or identity: `root/<label>/*.jpg`, or the same under `root/train` and `root/val`."""

from collections.abc import Collection, Sequence

import pyarrow as pa

from raytrain.data.samples import Dataset
from raytrain.errors import InputError, some
from raytrain.formats.base import FolderFormat, files_in, path_column, text_column
from raytrain.formats.class_folders import why_no_classes
from raytrain.storage import StoragePath


class ImageFolder(FolderFormat):
    def read(self) -> Dataset:
        root = self.folder()
        train, val = self.splits(root)
        images = self._images(root, train) if train else []
        # A folder called `train` that holds only images is a class: pictures of trains.
        if train is None or not any("/" in path[len(train.path) + 1 :] for path in images):
            if self.train or (self.val and val):
                raise self.wrong_layout("a training split with a folder of images per label")
            train, val, images = root, None, self._images(root, root)
        else:
            train = _unwrapped(train, images, ())
        table = self._table(root, train, images)
        doubt = None if self.exact_labels else why_no_classes(train, images)
        if val:
            val_images = self._images(root, val)
            val_table = self._table(root, _unwrapped(val, val_images, table["label"].unique().to_pylist()), val_images)
        return Dataset(root, table, val and val_table, unfit_keys=[doubt] if doubt else [])

    def _images(self, root: StoragePath, folder: StoragePath) -> Sequence[str]:
        return self.without_excluded(root, files_in(folder))

    def _table(self, root: StoragePath, folder: StoragePath, images: Sequence[str]) -> pa.Table:
        parts = [path[len(folder.path) + 1 :].partition("/") for path in images]
        loose = [name for name, _, rest in parts if not rest]
        if len(loose) == len(images):
            raise self.wrong_layout(f"a folder of images per label in {folder.name}/")
        if loose:
            raise InputError(
                f"{folder} holds images outside any label's folder: {some(loose)}. Move them, or name them in exclude"
            )
        return pa.table({"image": path_column(root, images), "label": text_column([name for name, _, _ in parts])})


def _unwrapped(split: StoragePath, images: Sequence[str], classes: Collection[str]) -> StoragePath:
    """An archive that was unpacked into a folder of its name gives `train/train/cat`."""
    paths = [path[len(split.path) + 1 :].split("/") for path in images]
    names = {parts[0] for parts in paths}
    if len(names) != 1 or names <= set(classes) or min(map(len, paths)) < 3:
        return split
    return _unwrapped(split / names.pop(), images, classes)
