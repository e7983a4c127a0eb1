"""A CSV, TSV or Parquet file with a row for each image, and a column for each of its attributes."""

import re
import unicodedata
from collections.abc import Sequence

import pyarrow as pa

from raytrain.data.labels.attributes import PREFIX
from raytrain.errors import InputError
from raytrain.formats.base import text_column
from raytrain.formats.label_tables import LabelTables
from raytrain.formats.list_file import has_header
from raytrain.formats.table_file import TABLE_SUFFIXES, read_cells
from raytrain.storage import StoragePath

_UNKNOWN = re.compile(r"(?i:#?n/a|nan|null|<na>)|NA|\?")


class Table(LabelTables):
    """`root` is one file, or a folder with `train.csv` and perhaps `val.csv`, or a table in each split's folder."""

    suffixes = (*TABLE_SUFFIXES, ".txt")
    expected = "train.csv, train.parquet or another table that names the images"

    def rows(self, root: StoragePath, file: StoragePath) -> tuple[pa.Table, Sequence[str]]:
        if not has_header(file):
            table = self.listed_rows(root, file, "label")
            return pa.table({"image": table["image"], f"{PREFIX}label": self._tidied(table["label"])}), ()
        cells = read_cells(file, self.image_column)
        attributes = {PREFIX + cells.headings[at]: self._tidied(cells.columns[at]) for at in cells.label_indices}
        if not attributes:
            raise InputError(f"{file} has no column beside the images; separate columns by commas, semicolons or tabs")
        return self.labelled_rows(root, file, cells, attributes)

    def _tidied(self, column: pa.ChunkedArray) -> pa.Array:
        def tidy(cell: str) -> str | None:
            cell = unicodedata.normalize("NFC", " ".join(cell.split()))
            cell = re.sub(r"^'(?=[=+@-])", "", cell)  # the quote keeps a spreadsheet from running it
            return None if not cell or (_UNKNOWN.fullmatch(cell) and not self.exact_labels) else cell

        encoded = column.combine_chunks().dictionary_encode()
        return text_column([tidy(cell) for cell in encoded.dictionary.to_pylist()]).take(encoded.indices)
