"""A class for each image, in `path label` lines or in a table with a header, such as Kaggle's and Roboflow's."""

import dataclasses
from collections.abc import Sequence

import pyarrow as pa

from raytrain.data.labels.attributes import PLACE
from raytrain.data.samples import Dataset
from raytrain.errors import some
from raytrain.formats.finding.folder_names import split_of
from raytrain.formats.label_column import class_labels
from raytrain.formats.label_tables import LabelTables
from raytrain.formats.list_file import is_plain_list
from raytrain.formats.table_file import TABLE_SUFFIXES, read_cells
from raytrain.storage import StoragePath


class ImageList(LabelTables):
    suffixes = (".txt", *TABLE_SUFFIXES)
    expected = "train.txt, train.csv or another table that names the images"
    passing_columns = (*LabelTables.passing_columns, PLACE)

    label_column: str | None = None
    """By default `label`, `class` or the like, the only other column, or a column of 0 and 1 for each class."""

    def read(self) -> Dataset:
        dataset = super().read()
        labels = dataset.train["label"].unique()
        if self.exact_labels or not 1 < len(labels) <= 3 or not all(map(split_of, labels.to_pylist())):
            return dataset
        doubt = (
            f"the labels in {dataset.root} are {some(labels.to_pylist())}, which are names of splits. Name their table "
            "in exclude or, if they are classes, set exact_labels: true under data"
        )
        return dataclasses.replace(dataset, unfit_keys=[*dataset.unfit_keys, doubt])

    def rows(self, root: StoragePath, file: StoragePath) -> tuple[pa.Table, Sequence[str]]:
        if not (self.image_column or self.label_column) and is_plain_list(file):
            return self.listed_rows(root, file, "label"), ()
        cells = read_cells(file, self.image_column)
        return self.labelled_rows(root, file, cells, {"label": class_labels(file, cells, self.label_column)})
