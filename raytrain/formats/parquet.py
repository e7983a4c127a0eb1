"""Parquet files with a column of images (paths, bytes, or Hugging Face's image struct) and a column of labels."""

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raytrain.data.samples import Dataset, cell_reference
from raytrain.errors import InputError, suggest
from raytrain.formats.base import FolderFormat, files_in, path_column, text_column
from raytrain.storage import StoragePath


class Parquet(FolderFormat):
    """`root` is one file or a folder. Files with `val`, `valid` or `validation` in their path validate."""

    image_column: str = "image"
    """Holds image bytes, or paths that count from the Parquet file's folder."""
    label_column: str = "label"
    """Holds names or whole numbers."""

    def read(self) -> Dataset:
        root = StoragePath.parse(self.root)
        if root.is_file():
            return Dataset(root.parent, self._table(root.parent, root))
        splits = self.splits_by_word(root, files_in(self.folder(), (".parquet", ".pq")))
        train, val = ([self._table(root, root.at(path)) for path in paths] for paths in splits)
        if not train:
            raise self.wrong_layout(".parquet files to train on")
        return Dataset(root, pa.concat_tables(train), pa.concat_tables(val) if val else None)

    def _table(self, root: StoragePath, file: StoragePath) -> pa.Table:
        try:
            with file.open() as opened:
                parquet = pq.ParquetFile(opened)
                return pa.table({"image": self._images(root, file, parquet), "label": self._labels(file, parquet)})
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"cannot read {file}: {error}") from None

    def _images(self, root: StoragePath, file: StoragePath, parquet: pq.ParquetFile) -> pa.Array:
        column = _column_name(file, parquet, self.image_column, "image_column")
        dtype = parquet.schema_arrow.field(column).type
        if pa.types.is_binary(dtype) or pa.types.is_large_binary(dtype) or pa.types.is_struct(dtype):
            sizes = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
            cells = [(group, row) for group, size in enumerate(sizes) for row in range(size)]
            return text_column([cell_reference(root.relative(file.path), column, *cell) for cell in cells])
        paths = _filled(file, parquet, column).cast(pa.large_string()).to_pylist()
        return path_column(root, [(file.parent / path.replace("\\", "/")).path for path in paths])

    def _labels(self, file: StoragePath, parquet: pq.ParquetFile) -> pa.ChunkedArray:
        labels = _filled(file, parquet, _column_name(file, parquet, self.label_column, "label_column"))
        return labels.cast(pa.large_string())


def _column_name(file: StoragePath, parquet: pq.ParquetFile, wanted: str, key: str) -> str:
    names = parquet.schema_arrow.names
    column = wanted if wanted in names else next((name for name in names if name.lower() == wanted.lower()), None)
    if column is None:
        raise InputError(f"{file} has no column '{wanted}'. Set {key}; {suggest(wanted, names)}")
    return column


def _filled(file: StoragePath, parquet: pq.ParquetFile, column: str) -> pa.ChunkedArray:
    values = parquet.read([column]).column(0)
    empty = pc.index(pc.is_null(values, nan_is_null=True), True).as_py()
    if empty >= 0:
        raise InputError(f"{file}, row {empty + 1}: '{column}' is empty")
    return values
