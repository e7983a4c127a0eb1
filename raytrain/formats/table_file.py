"""Reads the cells of one CSV, TSV or Parquet file as text, under their headings."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raytrain.data.labels.attributes import column_name
from raytrain.data.samples import cell_reference
from raytrain.errors import InputError, some
from raytrain.formats.base import text_column
from raytrain.storage import StoragePath, refuse_larger

PARQUET_SUFFIXES = (".parquet", ".pq")
MAX_BYTES, MAX_COLUMNS, MAX_CELLS = 1 << 30, 2000, 200_000_000
_IMAGE_HEADINGS = ("image", "image_path", "file_name", "filename", "file", "filepath", "file_path", "path", "img")
_ROWS_PER_CHUNK, _HEAD_BYTES = 20_000, 1 << 20
Rows = Iterator[tuple[int, list[str]]]


@dataclass(frozen=True)
class Cells:
    headings: list[str]
    columns: list[pa.ChunkedArray]
    image_index: int
    places: pa.Array
    """Each row's file and line."""


def read_cells(file: StoragePath, image_heading: str | None) -> Cells:
    try:
        return (_of_parquet if file.name.lower().endswith(PARQUET_SUFFIXES) else _of_text)(file, image_heading)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"cannot read {file}: {getattr(error, 'strerror', None) or error}") from None


def first_rows(file: StoragePath) -> list[list[str]]:
    """The header and, of a text file, some rows, without the column of images. Empty if there is no such column."""
    try:
        with file.open() as opened:
            if file.name.lower().endswith(PARQUET_SUFFIXES):
                rows = [pq.ParquetFile(opened).schema_arrow.names]
            else:
                text = _without_hint(opened.read(_HEAD_BYTES).decode("utf-8-sig", "replace"))
                rows = [cells for _, cells in itertools.islice(_rows(file, text, _separator(text, None)), 20)]
        image_index = _image_index("", [column_name(heading) for row in rows[:1] for heading in row], None)
    except (InputError, pa.ArrowException, OSError):
        return []
    return [[column_name(cell) for index, cell in enumerate(row) if index != image_index] for row in rows]


def _without_hint(text: str) -> str:
    """Excel's first line, which names the separator."""
    return re.sub(r"\Asep=.(?=[\r\n])", "", text)


def _of_text(file: StoragePath, image_heading: str | None) -> Cells:
    with file.open() as opened:
        refuse_larger(opened.size(), MAX_BYTES)
    text = _without_hint(file.read_text())
    rows = _rows(file, text, _separator(text, image_heading))
    line, headings = next(rows, (1, []))
    headings = list(map(column_name, headings))
    image_index = _image_index(f"{file}, line {line}", headings, image_heading)
    named = max(index for index, heading in enumerate(headings, 1) if heading)
    lines: list[int] = []
    chunks: list[list[pa.Array]] = [[] for _ in range(named)]
    while block := list(itertools.islice(rows, _ROWS_PER_CHUNK)):
        for line, cells in block:
            if len(cells) < named or any(map(str.strip, cells[named:])):
                raise InputError(
                    f"{file}, line {line}: it has {len(cells)} cells, and the header {named}. "
                    "Leave an unknown cell empty, and put one that holds the separator in quotes"
                )
            lines.append(line)
        _refuse_more_cells(file, len(lines) * named)
        for chunk, column in zip(chunks, zip(*(cells[:named] for _, cells in block), strict=True), strict=True):
            chunk.append(text_column(column))
    columns = [pa.chunked_array(chunk, pa.large_string()) for chunk in chunks]
    return Cells(headings[:named], columns, image_index, _places(f"{file}, line ", lines))


def _separator(text: str, image_heading: str | None) -> str:
    """The one that sets the images' heading apart."""
    header = re.match(r"[^\r\n]*", text[:_HEAD_BYTES].lstrip(' \t\r\n,;"'))
    names = "|".join(map(re.escape, [column_name(image_heading)] if image_heading else _IMAGE_HEADINGS))
    line = header[0].lower() if header else ""
    beside = re.search(rf'(?:^|([,;\t]))[ "]*(?:{names})[ "]*(?:([,;\t])|$)', line)
    return (beside and (beside[2] or beside[1])) or max(",;\t", key=line.count)


def _rows(file: StoragePath, text: str, separator: str) -> Rows:
    """Without blank ones, each with the line that it starts on."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{file}, line {line}: {error}; see that its quotes are in pairs") from None


def _of_parquet(file: StoragePath, image_heading: str | None) -> Cells:
    with file.open() as opened:
        parquet = pq.ParquetFile(opened)
        fields, count = list(parquet.schema_arrow), parquet.metadata.num_rows
        headings = [column_name(field.name) for field in fields]
        image_index = _image_index(str(file), headings, image_heading)
        _refuse_more_cells(file, count * len(fields))
        columns = []
        for index, field in enumerate(fields):
            if index == image_index and _holds_bytes(field.type):
                sizes = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
                cells = [(group, row) for group, size in enumerate(sizes) for row in range(size)]
                references = [cell_reference(file.name, field.name, *cell) for cell in cells]
                columns.append(pa.chunked_array([text_column(references)]))
            else:
                columns.append(_as_text(file, field.name, parquet.read([field.name]).column(0)))
    return Cells(headings, columns, image_index, _places(f"{file}, row ", range(1, count + 1)))


def _holds_bytes(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_binary(dtype) or pa.types.is_large_binary(dtype) or pa.types.is_struct(dtype))


def _as_text(file: StoragePath, heading: str, values: pa.ChunkedArray) -> pa.ChunkedArray:
    if _holds_bytes(values.type):
        raise InputError(f"{file}: the column '{heading}' holds {values.type}; remove it, or name it as image_column")
    if pa.types.is_nested(values.type):
        lists = (None if tags is None else [str(tag) for tag in tags] for tags in values.to_pylist())
        return pa.chunked_array([text_column([None if tags is None else json.dumps(tags) for tags in lists])])
    return values.cast(pa.large_string())


def _image_index(where: str, headings: Sequence[str], image_heading: str | None) -> int:
    if len(headings) > MAX_COLUMNS:
        raise InputError(f"{where}: it has {len(headings):,} columns, and the limit is {MAX_COLUMNS:,}")
    wanted = [column_name(image_heading)] if image_heading else _IMAGE_HEADINGS
    if found := [name for name in wanted if name in headings]:
        return headings.index(found[0])
    raise InputError(
        f"{where}: expected a header with the column '{wanted[0]}', found {some(headings, 8)[:200] or 'nothing'}. "
        "The header comes first; image_column names another column of images"
    )


def _refuse_more_cells(file: StoragePath, count: int) -> None:
    if count > MAX_CELLS:
        raise InputError(f"{file} has more than the limit of {MAX_CELLS:,} cells")


def _places(start: str, numbers: Sequence[int]) -> pa.Array:
    return pc.binary_replace_slice(pa.array(numbers, pa.int64()).cast(pa.large_string()), 0, 0, start)
