"""Parquet files with a column of images (paths, bytes, or Hugging Face's image struct) and a column of labels."""

import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raytrain.data.samples import Dataset
from raytrain.errors import InputError, some, suggest
from raytrain.formats.base import IF_VALIDATION, FolderFormat, files_in, path_column, text_column
from raytrain.formats.table_file import PARQUET_SUFFIXES, cell_references, holds_bytes
from raytrain.storage import StoragePath

_NO_LABEL = -1


class Parquet(FolderFormat):
    """`root` is one file or a folder. Files with `val`, `valid` or `validation` in their path validate."""

    image_column: str = "image"
    """Holds image bytes, or paths that count from the Parquet file's folder. If absent, Hugging Face's `Image`."""
    label_column: str = "label"
    """Holds names or whole numbers. If absent, Hugging Face's `ClassLabel`."""
    class_names: bool = True
    """Read a `ClassLabel` as Hugging Face does: its numbers stand for the names in the schema, and -1 for no label."""

    def read(self) -> Dataset:
        root = StoragePath.parse(self.root)
        if root.is_file():
            root, splits = root.parent, ([root.path], list[str]())
        else:
            splits = self.splits_by_word(root, self.without_excluded(root, files_in(self.folder(), PARQUET_SUFFIXES)))
        if not splits[0]:
            raise self.wrong_layout(".parquet files to train on")
        unlabelled: list[str] = []
        train, val = (self._labelled(root, paths, unlabelled) if paths else None for paths in splits)
        return Dataset(root, train, val, unlabelled=unlabelled)

    def _labelled(self, root: StoragePath, paths: Sequence[str], unlabelled: list[str]) -> pa.Table:
        table = pa.concat_tables([self._table(root, root.at(path)) for path in paths])
        if not table["label"].null_count:
            return table
        if table["label"].null_count == len(table):
            raise InputError(f"{root.at(paths[0])} labels no image: all its labels are {_NO_LABEL}. {IF_VALIDATION}")
        unlabelled += table["image"].filter(table["label"].is_null()).to_pylist()
        return table.drop_null()

    def _table(self, root: StoragePath, file: StoragePath) -> pa.Table:
        try:
            with file.open() as opened:
                parquet = pq.ParquetFile(opened)
                return pa.table({"image": self._images(root, file, parquet), "label": self._labels(file, parquet)})
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"cannot read {file}: {error}") from None

    def _images(self, root: StoragePath, file: StoragePath, parquet: pq.ParquetFile) -> pa.Array:
        column = self._column(file, parquet.schema_arrow, "image_column", "Image")
        if _lacks_bytes(parquet, column):
            paths = pc.struct_field(parquet.read([column]).column(0), "path")
        elif holds_bytes(parquet.schema_arrow.field(column).type):
            return cell_references(root.relative(file.path), column, parquet)
        else:
            paths = parquet.read([column]).column(0)
        written = _filled(file, column, paths).cast(pa.large_string()).to_pylist()
        return path_column(root, [(file.parent / path.replace("\\", "/")).path for path in written])

    def _labels(self, file: StoragePath, parquet: pq.ParquetFile) -> pa.ChunkedArray:
        """Null where a `ClassLabel` has none."""
        column = self._column(file, parquet.schema_arrow, "label_column", "ClassLabel")
        labels = parquet.read([column]).column(0)
        names = hub_features(parquet.schema_arrow, "ClassLabel").get(column, {}).get("names")
        if not (self.class_names and isinstance(names, list) and pa.types.is_integer(labels.type)):
            return _filled(file, column, labels).cast(pa.large_string())
        numbers = labels.cast(pa.int64()).fill_null(_NO_LABEL)
        is_unknown = pc.or_(pc.less(numbers, _NO_LABEL), pc.greater_equal(numbers, len(names)))
        if (row := pc.index(is_unknown, True).as_py()) >= 0:
            raise InputError(
                f"{file}, row {row + 1}: '{column}' is {numbers[row]}, but {len(names)} classes have names"
            )
        return text_column([None, *map(str, names)]).take(pc.subtract(numbers, _NO_LABEL))

    def _column(self, file: StoragePath, schema: pa.Schema, key: str, feature: str) -> str:
        wanted = getattr(self, key)
        found = (
            [wanted] if wanted in schema.names else [name for name in schema.names if name.lower() == wanted.lower()]
        )
        if not found and wanted == Parquet.model_fields[key].default:
            found = list(hub_features(schema, feature))
        if not found:
            raise InputError(f"{file} has no column '{wanted}'. Set {key}; {suggest(wanted, schema.names)}")
        if len(found) > 1:
            raise InputError(
                f"{file}: any of {some(found)} could be meant. Set {key}: {found[0]} under data, or another"
            )
        return found[0]


def hub_features(schema: pa.Schema, kind: str) -> dict[str, dict[str, Any]]:
    """The columns that Hugging Face's metadata gives this type."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"].items()
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
        return {}
    described = {name: feature for name, feature in features if isinstance(feature, dict) and name in schema.names}
    return {name: feature for name, feature in described.items() if feature.get("_type") == kind}


def _lacks_bytes(parquet: pq.ParquetFile, column: str) -> bool:
    """Hugging Face's struct holds only a path for an image that was not embedded."""
    if not parquet.num_row_groups:
        return False
    group = parquet.metadata.row_group(0)
    parts = {part.path_in_schema: part for part in map(group.column, range(group.num_columns))}
    content = parts.get(f"{column}.bytes")
    is_all_null = content and content.statistics and content.statistics.null_count == group.num_rows
    return f"{column}.path" in parts and bool(is_all_null or not content or content.physical_type != "BYTE_ARRAY")


def _filled(file: StoragePath, column: str, values: pa.ChunkedArray) -> pa.ChunkedArray:
    empty = pc.index(pc.is_null(values, nan_is_null=True), True).as_py()
    if empty >= 0:
        raise InputError(f"{file}, row {empty + 1}: '{column}' is empty")
    return values
