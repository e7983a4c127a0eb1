"""A folder per class or identity: `root/<label>/*.jpg`, or the same under `root/train` and `root/val`."""

from collections.abc import Collection, Sequence

import pyarrow as pa

from raytrain.data.samples import Dataset
from raytrain.errors import InputError, some
from raytrain.formats.accounting import exclude_value
from raytrain.formats.base import FolderFormat, files_in, is_stray, path_column, text_column
from raytrain.formats.class_folders import why_no_classes
from raytrain.formats.finding.folder_names import role_of, split_in
from raytrain.formats.finding.splits import split_entry
from raytrain.storage import StoragePath


class ImageFolder(FolderFormat):
    def read(self) -> Dataset:
        root = self.folder()
        return self._read(root, root)

    def _read(self, root: StoragePath, parent: StoragePath) -> Dataset:
        if by_class := self._with_splits_in_classes(root, parent):
            return by_class
        train, val = self.splits(parent)
        images = self._images(root, train) if train else []
        # A folder called `train` that holds only images is a class: pictures of trains.
        if train is None or not any("/" in path[len(train.path) + 1 :] for path in images):
            if self.train or (self.val and val):
                raise self.wrong_layout("a training split with a folder of images per label")
            train, val, images = parent, None, self._images(root, parent)
            if wrapper := _wrapper(parent, images, ()):
                return self._read(root, wrapper)
        while wrapper := _wrapper(train, images, ()):
            train = wrapper
        table = self._table(root, train, images)
        doubt = None if self.exact_labels else why_no_classes(train, images)
        val_table = val and self._val_table(root, val, table["label"].unique().to_pylist())
        return Dataset(root, table, val_table, unfit_keys=[doubt] if doubt else [])

    def _with_splits_in_classes(self, root: StoragePath, parent: StoragePath) -> Dataset | None:
        """For `cat/train` and `cat/val`."""
        classes = [] if self.legacy_layout else [entry for entry in parent.folders() if not is_stray(entry.name)]
        if len(classes) < 2 or any(split_in(entry.name) or role_of([entry.name]) for entry in classes):
            return None
        if not all(split_entry(entry, "train") for entry in classes):
            return None
        train, val = self.splits_by_folder(root, self._images(root, parent))
        if any(parent.relative(path).count("/") != 2 for path in train):  # each is a dataset with classes of its own
            return None
        doubt = None if self.exact_labels else why_no_classes(parent, train)
        val_table = self._table(root, parent, val) if val else None
        return Dataset(root, self._table(root, parent, train), val_table, unfit_keys=[doubt] if doubt else [])

    def _val_table(self, root: StoragePath, folder: StoragePath, classes: Collection[str]) -> pa.Table:
        images = self._images(root, folder)
        while wrapper := _wrapper(folder, images, classes):
            folder = wrapper
        if not any("/" in folder.relative(path) for path in images):
            raise InputError(
                f"{folder} has no folder of images for any label. Sort its images into those, or set val: none under "
                "data to hold out some training samples instead"
            )
        return self._table(root, folder, images)

    def _images(self, root: StoragePath, folder: StoragePath) -> Sequence[str]:
        return self.without_excluded(root, files_in(folder))

    def _table(self, root: StoragePath, folder: StoragePath, images: Sequence[str]) -> pa.Table:
        parts = [path[len(folder.path) + 1 :].partition("/") for path in images]
        loose = [name for name, _, rest in parts if not rest]
        if len(loose) == len(images):
            raise self.wrong_layout(f"a folder of images per label in {folder.name}/")
        if loose:
            raise InputError(
                f"{folder} holds images outside any label's folder: {some(loose)}. Move them, or set exclude: "
                f"{exclude_value(root, [(folder / name).path for name in loose])} under data"
            )
        return pa.table({"image": path_column(root, images), "label": text_column([name for name, _, _ in parts])})


def _wrapper(folder: StoragePath, images: Sequence[str], classes: Collection[str]) -> StoragePath | None:
    """The one subfolder that holds all labels' folders. An archive unpacked into its name gives `train/train/cat`."""
    inner = [name.split("/") for name in {path[len(folder.path) + 1 :].rpartition("/")[0] for path in images}]
    names = {parts[0] for parts in inner}
    return folder / names.pop() if len(names) == 1 and names.isdisjoint(classes) and min(map(len, inner)) > 1 else None
