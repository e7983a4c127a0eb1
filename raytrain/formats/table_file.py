"""Reads the cells of one CSV, TSV, JSON Lines or Parquet file as text, under their headings."""

import csv
import functools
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
from raytrain.formats.base import IMAGE_SUFFIXES, text_column
from raytrain.formats.finding.folder_names import split_of
from raytrain.storage import StoragePath, refuse_larger

PARQUET_SUFFIXES = (".parquet", ".pq")
TYPED_SUFFIXES = (".jsonl", *PARQUET_SUFFIXES)
TABLE_SUFFIXES = (".csv", ".tsv", *TYPED_SUFFIXES)
MAX_BYTES, MAX_COLUMNS, MAX_CELLS = 1 << 30, 2000, 200_000_000
_IMAGE_HEADINGS = ("image", "image_path", "file_name", "filename", "file", "filepath", "file_path", "path", "img")
_NAME_HEADINGS = (r"(?:image|img|file|photo|picture)s?[ _-]?(?:id|name|path|file)?s?", r"id|id_code|fname|name")
_INDEX_HEADING = re.compile(r"unnamed: \d+(\.\d+)?|__index_level_\d+__")
_SPLIT_HEADINGS = ("split", "set", "subset", "partition", "data set", "dataset", "phase", "usage")
_SHAPE_HEADING = re.compile(
    r"x[ _-]?min|bbox(?:es)?|boxes|bbox[ _-]\w+|encodedpixels|predictionstring|region_shape_\w+"
)
_BOX_HEADINGS = (
    ("x1", "y1", "x2", "y2"),
    *(
        (*corner, *size)
        for corner in (("x", "y"), ("x_center", "y_center"), ("left", "top"))
        for size in (("w", "h"), ("width", "height"))
    ),
)
_ROWS_PER_CHUNK, _HEAD_BYTES = 20_000, 1 << 20
Rows = Iterator[tuple[int, list[str]]]


@dataclass(frozen=True)
class Cells:
    written: list[str]
    """The headings as the file has them."""
    columns: list[pa.ChunkedArray]
    image_index: int
    places: pa.Array
    """Each row's file and line."""

    @functools.cached_property
    def headings(self) -> list[str]:
        return list(map(column_name, self.written))

    @functools.cached_property
    def split_index(self) -> int | None:
        """Of the column that says which split each row is in."""
        for index in (index for index, heading in enumerate(self.headings) if heading in _SPLIT_HEADINGS):
            if any(map(split_of, self.columns[index].unique().drop_null().to_pylist())):
                return index
        return None

    @functools.cached_property
    def label_indices(self) -> list[int]:
        """Of all other columns, but for an index as pandas writes it."""
        named = (
            index for index, heading in enumerate(self.headings) if heading and not _INDEX_HEADING.fullmatch(heading)
        )
        return [index for index in named if index not in (self.image_index, self.split_index)]


def read_cells(file: StoragePath, image_heading: str | None) -> Cells:
    name = file.name.lower()
    read = _of_parquet if name.endswith(PARQUET_SUFFIXES) else _of_json_lines if name.endswith(".jsonl") else _of_text
    try:
        cells = read(file, image_heading)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"cannot read {file}: {getattr(error, 'strerror', None) or error}") from None
    for index, (heading, column) in enumerate(zip(cells.headings, cells.columns, strict=True)):
        if heading and cells.headings.count(heading) > 1:
            raise InputError(f"{file}: the header has the column '{heading}' twice")
        is_shape = _SHAPE_HEADING.fullmatch(heading) or any(
            heading == first and set(others) <= set(cells.headings) for first, *others in _BOX_HEADINGS
        )
        if is_shape and not (heading == "boxes" and set(column.unique().to_pylist()) <= {"0", "1"}):  # a class
            raise InputError(
                f"{file}: the column '{heading}' is of boxes or masks, which are not read from a table. Export them as "
                "COCO, Pascal VOC or YOLO"
            )
        if index and not heading and (row := pc.index(pc.match_substring_regex(column, r"\S"), True).as_py()) >= 0:
            raise InputError(f"{cells.places[row]}, column {index + 1}: it has a value, but no heading")
    return cells


def _without_preamble(text: str) -> str:
    """Excel's first line, which names the separator, and comments above the header. The lines keep their numbers."""
    return re.sub(r"\A(?:(?:sep=.|#[^,;\t\r\n][^\r\n]*)[\r\n]+)+", lambda top: re.sub(r"[^\r\n]", "", top[0]), text)


def _text_of(file: StoragePath) -> str:
    with file.open() as opened:
        refuse_larger(opened.size(), MAX_BYTES)
    return file.read_text()


def _of_text(file: StoragePath, image_heading: str | None) -> Cells:
    text = _without_preamble(_text_of(file))
    rows = _rows(file, text, _separator(text, image_heading))
    line, written = next(rows, (1, []))
    headings, first = [" ".join(heading.split()) for heading in written], list(itertools.islice(rows, 1))
    image_index = _image_index(f"{file}, line {line}", headings, image_heading, first[0][1] if first else ())
    rows = itertools.chain(first, rows)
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
    return (beside and (beside[2] or beside[1])) or max(",;\t" if re.search("[,;\t]", line) else "| ", key=line.count)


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


def _of_json_lines(file: StoragePath, image_heading: str | None) -> Cells:
    records: dict[int, dict[str, str | None]] = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", _text_of(file)), 1):
        try:
            if line.strip():
                records[number] = {key: _json_text(key, value) for key, value in json.loads(line).items()}
        except (ValueError, AttributeError, RecursionError) as error:
            problem = "expected {" if isinstance(error, AttributeError) else error
            raise InputError(f"{file}, line {number}: {problem}; write one flat JSON object on each line") from None
    headings = list(dict.fromkeys(key for record in records.values() for key in record))
    first = [value or "" for record in itertools.islice(records.values(), 1) for value in record.values()]
    image_index = _image_index(str(file), headings, image_heading, first)
    _refuse_more_cells(file, len(records) * len(headings))
    columns = [pa.chunked_array([text_column([record.get(key) for record in records.values()])]) for key in headings]
    return Cells(headings, columns, image_index, _places(f"{file}, line ", list(records)))


def _json_text(key: str, value: object) -> str | None:
    if any(isinstance(inner, dict | list) for inner in (value if isinstance(value, list) else [value])):
        raise ValueError(f"'{key}' holds nested values, such as boxes, which are not read from a table")
    return None if value is None else (value if isinstance(value, str) else json.dumps(value)).encode().decode()


def _of_parquet(file: StoragePath, image_heading: str | None) -> Cells:
    with file.open() as opened:
        parquet = pq.ParquetFile(opened)
        fields, count = list(parquet.schema_arrow), parquet.metadata.num_rows
        headings = [field.name for field in fields]
        image_index = _image_index(str(file), headings, image_heading, ())
        _refuse_more_cells(file, count * len(fields))
        columns = []
        for index, field in enumerate(fields):
            if index == image_index and holds_bytes(field.type):
                columns.append(pa.chunked_array([cell_references(file.name, field.name, parquet)]))
            else:
                columns.append(_as_text(file, field.name, parquet.read([field.name]).column(0)))
    return Cells(headings, columns, image_index, _places(f"{file}, row ", range(1, count + 1)))


def cell_references(path: str, column: str, parquet: pq.ParquetFile) -> pa.Array:
    sizes = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
    cells = ((group, row) for group, size in enumerate(sizes) for row in range(size))
    return text_column([cell_reference(path, column, *cell) for cell in cells])


def holds_bytes(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_binary(dtype) or pa.types.is_large_binary(dtype) or pa.types.is_struct(dtype))


def _as_text(file: StoragePath, heading: str, values: pa.ChunkedArray) -> pa.ChunkedArray:
    if holds_bytes(values.type):
        raise InputError(f"{file}: the column '{heading}' holds {values.type}; remove it, or name it as image_column")
    if pa.types.is_nested(values.type):
        lists = (None if tags is None else [str(tag) for tag in tags] for tags in values.to_pylist())
        return pa.chunked_array([text_column([None if tags is None else json.dumps(tags) for tags in lists])])
    return values.cast(pa.large_string())


def _image_index(where: str, written: Sequence[str], image_heading: str | None, first_row: Sequence[str]) -> int:
    """By a usual heading, or else by a first cell with an image's suffix, or else by a heading such as `id`."""
    if len(written) > MAX_COLUMNS:
        raise InputError(f"{where}: it has {len(written):,} columns, and the limit is {MAX_COLUMNS:,}")
    headings = list(map(column_name, written))
    wanted = [column_name(image_heading)] if image_heading else _IMAGE_HEADINGS
    indices = [headings.index(name) for name in wanted if name in headings]
    if not (image_heading or any(heading.endswith(IMAGE_SUFFIXES) for heading in headings)):
        cells = enumerate(zip(headings, first_row, strict=False))
        indices += [at for at, (heading, cell) in cells if heading and cell.strip().lower().endswith(IMAGE_SUFFIXES)]
        indices += [at for form in _NAME_HEADINGS for at, heading in enumerate(headings) if re.fullmatch(form, heading)]
    if indices:
        return indices[0]
    raise InputError(
        f"{where}: expected a header with the column '{wanted[0]}', found {some(headings, 8)[:200] or 'nothing'}. "
        "The header comes first; image_column names another column of images"
    )


def _refuse_more_cells(file: StoragePath, count: int) -> None:
    if count > MAX_CELLS:
        raise InputError(f"{file} has more than the limit of {MAX_CELLS:,} cells")


def _places(start: str, numbers: Sequence[int]) -> pa.Array:
    return pc.binary_replace_slice(pa.array(numbers, pa.int64()).cast(pa.large_string()), 0, 0, start)
