"""A CSV, TSV or Parquet file with a row for each image, and a column for each of its attributes."""

import functools
import re
import unicodedata

import pyarrow as pa
import pyarrow.compute as pc

from raytrain.data.labels.attributes import PLACE, PREFIX
from raytrain.data.samples import Dataset, is_cell
from raytrain.errors import InputError
from raytrain.formats.base import FolderFormat, path_column, text_column
from raytrain.formats.table_file import PARQUET_SUFFIXES, Cells, read_cells
from raytrain.storage import StoragePath

TABLE_SUFFIXES = (".csv", ".tsv", *PARQUET_SUFFIXES)
_UNKNOWN = re.compile(r"(?i:#?n/a|nan|null|<na>)|NA|\?")
_INDEX_HEADING = re.compile(r"unnamed: \d+(\.\d+)?|__index_level_\d+__")


class Table(FolderFormat):
    """`root` is one file, or a folder with `train.csv` and perhaps `val.csv`."""

    image_column: str | None = None
    """The column of images, if it has no usual name such as `image`, `filename` or `path`."""
    images: str | None = None
    """The folder that the paths count from, relative to `root`. By default the table's."""

    def read(self) -> Dataset:
        if (file := StoragePath.parse(self.root)).is_file():
            return Dataset(file.parent, self._table(file.parent, file))
        root = self.folder()
        train, val = self.splits(root, TABLE_SUFFIXES)
        if train is None:
            raise self.wrong_layout("train.csv, train.tsv or train.parquet, or the table's name under the key train")
        return Dataset(root, self._table(root, train), val and self._table(root, val))

    def _table(self, root: StoragePath, file: StoragePath) -> pa.Table:
        cells = read_cells(file, self.image_column)
        attributes = self._attributes(file, cells)
        is_labelled = functools.reduce(pc.or_, (column.is_valid() for column in attributes.values()))
        table = pa.table({"image": cells.columns[cells.image_index], **attributes, PLACE: cells.places})
        table = table.filter(is_labelled)
        if not len(table):
            raise InputError(f"{file} labels no image: it has no rows, or all their attributes are empty")
        folder, paths = root / self.images if self.images else file.parent, []
        for row, written in enumerate(table["image"].to_pylist()):
            if not (path := (written or "").strip().replace("\\", "/")):
                raise InputError(f"{table[PLACE][row]}, column '{cells.headings[cells.image_index]}': it is empty")
            paths.append(((file.parent if is_cell(path) else folder) / path).path)
        return _without_repeats(table.set_column(0, "image", path_column(root, paths)))

    def _attributes(self, file: StoragePath, cells: Cells) -> dict[str, pa.Array]:
        attributes = {}
        for index, (heading, written) in enumerate(zip(cells.headings, cells.columns, strict=True)):
            is_index = _INDEX_HEADING.fullmatch(heading) or (index == 0 and not heading)  # as pandas writes it
            if index == cells.image_index or is_index:
                continue
            column = self._tidied(written)
            if not heading and column.null_count < len(column):
                place = cells.places[pc.index(column.is_valid(), True).as_py()]
                raise InputError(f"{place}, column {index + 1}: it has a value, but no heading")
            if heading and cells.headings.count(heading) > 1:
                raise InputError(f"{file}: the header has the column '{heading}' twice")
            if heading:
                attributes[PREFIX + heading] = column
        if not attributes:
            raise InputError(f"{file} has no column beside the images; separate columns by commas, semicolons or tabs")
        return attributes

    def _tidied(self, column: pa.ChunkedArray) -> pa.Array:
        def tidy(cell: str) -> str | None:
            cell = unicodedata.normalize("NFC", " ".join(cell.split()))
            cell = re.sub(r"^'(?=[=+@-])", "", cell)  # the quote keeps a spreadsheet from running it
            return None if not cell or (_UNKNOWN.fullmatch(cell) and not self.exact_labels) else cell

        encoded = column.combine_chunks().dictionary_encode()
        return text_column([tidy(cell) for cell in encoded.dictionary.to_pylist()]).take(encoded.indices)


def _without_repeats(table: pa.Table) -> pa.Table:
    """An image may be listed again only with the same attributes."""
    images = table["image"].combine_chunks()
    if len(images.unique()) == len(images):
        return table
    first_indices = pc.index_in(images, images)
    firsts = table.take(first_indices)
    for name in table.column_names[1:-1]:
        row = pc.index(pc.equal(table[name].fill_null(""), firsts[name].fill_null("")), False).as_py()
        if row >= 0:
            raise InputError(
                f"{table[PLACE][row]}, column '{name.removeprefix(PREFIX)}': {images[row]} has another value in "
                f"{firsts[PLACE][row]}. Give each image one row, with several tags as a|b"
            )
    return table.take(first_indices.unique())
