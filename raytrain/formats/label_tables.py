"""What the formats with a row for each image share: which files are the tables, their splits, and their images."""

import posixpath
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrain.data.labels.attributes import PLACE
from raytrain.data.parts import with_column
from raytrain.data.samples import Dataset, is_cell
from raytrain.errors import InputError, some
from raytrain.formats.base import HELD_OUT, FolderFormat, files_in, path_column, text_column
from raytrain.formats.finding.folder_names import split_in, split_of
from raytrain.formats.finding.images import ImageFinder
from raytrain.formats.finding.splits import by_split, refuse_several, split_entry
from raytrain.formats.inventory import Inventory, name_of
from raytrain.formats.list_file import read_list
from raytrain.formats.table_file import PARQUET_SUFFIXES, Cells
from raytrain.storage import StoragePath

_SPLIT, _PATHS_TRIED = "split", 20


class LabelTables(FolderFormat):
    suffixes: ClassVar[tuple[str, ...]]
    expected: ClassVar[str]
    passing_columns: ClassVar[tuple[str, ...]] = (_SPLIT,)
    """Those that serve only while it reads."""

    image_column: str | None = None
    """The column of images, if it has no usual name such as `image`, `filename`, `path` or `id`."""
    images: str | None = None
    """The folder that the paths count from, relative to `root`. By default the table's, or wherever the images are."""

    def rows(self, root: StoragePath, file: StoragePath) -> tuple[pa.Table, Sequence[str]]:
        """One file's samples, and the images that it gives no label."""
        raise NotImplementedError

    def read(self) -> Dataset:
        root, train_files, val_files = self.files()
        unlabelled: list[str] = []

        def joined(files: Sequence[StoragePath]) -> pa.Table:
            tables, without_labels = zip(*(self.rows(root, file) for file in files), strict=True)
            unlabelled.extend(image for images in without_labels for image in images)
            return pa.concat_tables(tables, promote_options="default")

        train, val = joined(train_files), joined(val_files) if val_files else None
        if val is None and len(train_files) == 1:
            train, val = self._split_rows(root, train_files[0], train)
        train, val = (table and self._without_passing_columns(table) for table in (train, val))
        unfit = [] if val or self.legacy_layout else self._unlisted_validation(root, train)
        return Dataset(root, train, val, unlabelled=unlabelled, unfit_keys=unfit)

    def files(self) -> tuple[StoragePath, list[StoragePath], list[StoragePath]]:
        """The root, and the tables to train and to validate on."""
        if (file := StoragePath.parse(self.root)).is_file():
            return file.parent, [file], []
        root = self.folder()
        if self.train or self.legacy_layout or split_entry(root, "train", self.suffixes):
            train, val = (self._tables_at(root, split) if split else [] for split in self.splits(root, self.suffixes))
        elif len(tables := self._tables_in(root, root)) == 1 and by_split(root, tables, by_file_name=True).get(None):
            train, val = tables, []
        else:
            train, val = self.splits_by_word(root, tables) if tables else ([], [])
        if not train:
            raise self.wrong_layout(f"{self.expected}, or the table's name under the key train")
        for split, paths in (("train", train), ("val", val)):
            texts = [path for path in paths if not path.lower().endswith(PARQUET_SUFFIXES)]  # those come in shards
            for folder in set(map(posixpath.dirname, texts)):
                refuse_several([path for path in texts if posixpath.dirname(path) == folder], split)
        return root, list(map(root.at, train)), list(map(root.at, val))

    def labelled_rows(
        self, root: StoragePath, file: StoragePath, cells: Cells, labels: dict[str, pa.Array]
    ) -> tuple[pa.Table, list[str]]:
        """For `rows`. A row whose `labels` are all null has none."""
        names = [(name or "").strip().replace("\\", "/") for name in cells.columns[cells.image_index].to_pylist()]
        is_labelled = np.any([column.is_valid().to_numpy(zero_copy_only=False) for column in labels.values()], axis=0)
        if not is_labelled.any():
            raise InputError(f"{file} labels no image: it has no rows, or all their labels are empty")
        columns = {"image": text_column(names), **labels, PLACE: cells.places}
        columns |= {} if cells.split_index is None else {_SPLIT: cells.columns[cells.split_index]}
        table = pa.table(columns).filter(is_labelled)
        if (row := pc.index(table["image"], "").as_py()) >= 0:
            raise InputError(f"{table[PLACE][row]}, column '{cells.headings[cells.image_index]}': it is empty")
        unlabelled = [name for name, has_label in zip(names, is_labelled, strict=True) if name and not has_label]
        table = with_column(table, "image", self._paths(root, file, table["image"].to_pylist()))
        return _without_repeats(table, list(labels)), unlabelled

    def listed_rows(self, root: StoragePath, file: StoragePath, column: str) -> pa.Table:
        """For `rows`, of a file with `path label` lines."""
        table = read_list(root, file, column)
        if not self.images and self._are_there(root, table["image"][:_PATHS_TRIED].to_pylist()):
            return table
        prefix = f"{root.relative(file.parent.path)}/"
        names = [path.removeprefix(prefix) for path in table["image"].to_pylist()]
        return with_column(table, "image", self._paths(root, file, names))

    def _without_passing_columns(self, table: pa.Table) -> pa.Table:
        return table.select([name for name in table.column_names if name not in self.passing_columns])

    def _paths(self, root: StoragePath, file: StoragePath, names: Sequence[str]) -> pa.Array:
        folder = root / self.images if self.images and not is_cell(names[0]) else file.parent
        paths = [posixpath.normpath(posixpath.join(folder.path, name)) for name in names]
        return path_column(root, paths if self._are_there(root, paths) else self._found(root, file, names, paths))

    def _are_there(self, root: StoragePath, paths: Sequence[str]) -> bool:
        """By the first few, so that a list of millions is not compared with a listing."""
        return all(is_cell(path) or ("\0" not in path and (root / path).is_file()) for path in paths[:_PATHS_TRIED])

    def _found(self, root: StoragePath, file: StoragePath, names: Sequence[str], literal: Sequence[str]) -> list[str]:
        """The images that `file` names. Those that are nowhere are reported later, with the unreadable ones."""
        images = self.without_excluded(root, files_in(root / self.images if self.images else root))
        # Kaggle numbers its test images anew.
        if split_in(self.val or "") != "test" and not any("/" in name for name in names):
            tests = set(by_split(root, images).get("test", ()))
            others = {name_of(path) for path in images if path not in tests} if tests else ()
            images = [path for path in images if path not in tests or name_of(path) not in others]
        return ImageFinder(root, images).all_named(names, file, keep_missing=True) if images else list(literal)

    def _tables_in(self, root: StoragePath, folder: StoragePath) -> list[str]:
        return Inventory(root, self.without_excluded(root, files_in(folder, ("",)))).tables(self.suffixes)

    def _tables_at(self, root: StoragePath, split: StoragePath) -> list[str]:
        if not (tables := self._tables_in(root, split) if split.is_folder() else [split.path]):
            raise InputError(f"{split} holds no table that names its images")
        return tables

    def _split_rows(self, root: StoragePath, file: StoragePath, table: pa.Table) -> tuple[pa.Table, pa.Table | None]:
        """One table for all splits tells them by a column, or by the folders of its images."""
        is_all = not split_in(posixpath.splitext(root.relative(file.path))[0]) and not self.train
        if _SPLIT in table.column_names:
            splits = [_split_name(value or "") for value in table[_SPLIT].to_pylist()]
        elif is_all:
            paths = [f"{root.path}/{path}" for path in table["image"].to_pylist()]
            groups = by_split(root, paths)
            split_by_path = {path: split or "train" for split, members in groups.items() for path in members}
            splits = [split_by_path[path] if "train" in groups else "train" for path in paths]
        else:
            return table, None
        wanted, names = _split_name(self.val or "val"), dict.fromkeys(splits)
        if self.val not in (None, HELD_OUT) and wanted not in names:
            raise InputError(f"{file} has no split '{self.val}', only {some(list(names))}")
        if odd := [name for name in names if name not in ("train", "val", "test", wanted)]:
            raise InputError(
                f"{table[PLACE][splits.index(odd[0])]}: the split '{odd[0]}' is none of train, val and test. Mend it, "
                f"or set val: {odd[0]} under data"
            )
        if "train" not in names:
            raise InputError(f"{file} labels no image to train on, only those of {some(list(names))}")
        return table.filter(np.equal(splits, "train")), table.filter(np.equal(splits, wanted)) or None

    def _unlisted_validation(self, root: StoragePath, train: pa.Table) -> list[str]:
        folder = None if self.val or StoragePath.parse(self.root).is_file() else split_entry(root, "val")
        if not folder or pc.any(pc.starts_with(train["image"], f"{folder.name}/")).as_py():
            return []
        remedy = "Add a table for them, or set val: none under data to hold out some training samples instead"
        has_images = self.without_excluded(root, files_in(folder))
        return [f"no table labels the images in {folder}. {remedy}"] if has_images else []


def _split_name(written: str) -> str:
    return split_of(written) or written.strip().lower()


def _without_repeats(table: pa.Table, labels: Sequence[str]) -> pa.Table:
    """An image may be listed again only with the same labels. In another split it stays, to be reported as a leak."""
    images = table["image"].combine_chunks()
    if len(images.unique()) == len(images):
        return table
    firsts = table.take(pc.index_in(images, images))
    for name in labels:
        row = pc.index(pc.equal(table[name].fill_null(""), firsts[name].fill_null("")), False).as_py()
        if row >= 0:
            raise InputError(
                f"{table[PLACE][row]}, column '{name.split(':', 1)[-1]}': {images[row]} has another value in "
                f"{firsts[PLACE][row]}. Give each image one row, with several tags as a|b"
            )
    return table if _SPLIT in table.column_names else table.take(pc.index_in(images, images).unique())
