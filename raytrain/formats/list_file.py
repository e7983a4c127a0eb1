"""Text files with an image and one more field on each line, read with pyarrow: millions of lines take seconds."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from raytrain.errors import InputError
from raytrain.formats.base import ANY_IMAGE_SUFFIX, csv_fields, text_column
from raytrain.formats.inventory import head_of
from raytrain.formats.table_file import TYPED_SUFFIXES
from raytrain.host import on_all_cores
from raytrain.storage import MAX_TEXT_BYTES, StoragePath, refuse_larger

# The path ends at its suffix, so paths and labels may both hold spaces, whatever separates them.
_PATH_AND_REST = rf"""(?i)^["']?(?:\./)?(?P<path>.+?(?:{ANY_IMAGE_SUFFIX}))["']?(?P<rest>[\s,;|].*)$"""
# Only a number may come before a space, since a path alone may hold spaces too.
_LABEL_AND_PATH = rf"""(?i)^(?:([^,;|\t]+?)\s*[,;|\t]|(\d+) )\s*(.+(?:{ANY_IMAGE_SUFFIX})["']?)$"""
_BLANK_OR_COMMENT = r"^(?:[\s,;]*$|#)"


def read_list(root: StoragePath, file: StoragePath, second: str) -> pa.Table:
    """The columns `image` and `second`. Paths are relative to the file's folder, and in the table to `root`."""
    folder = root.relative(file.parent.path)
    chunks, first_numbers = _lines(file), [1]
    is_label_first = second == "label" and _is_label_first(file)
    for chunk in chunks:
        first_numbers.append(first_numbers[-1] + len(chunk))

    def parse(index: int) -> pa.Table:
        lines = pc.utf8_trim_whitespace(chunks[index])
        chunks[index] = None  # frees its memory
        numbers = np.flatnonzero(~pc.match_substring_regex(lines, _BLANK_OR_COMMENT).to_numpy(zero_copy_only=False))
        if index == 0 and len(numbers) and not re.search(r"[/\\]|\.\w", lines[numbers[0]].as_py()):  # a header
            numbers = numbers[1:]
        entries = pc.replace_substring(lines.take(numbers), "\\", "/")
        if is_label_first:
            entries = pc.replace_substring_regex(entries, _LABEL_AND_PATH, "\\3\t\\1\\2")
        parts = pc.extract_regex(entries, _PATH_AND_REST)
        rests = pc.dictionary_encode(pc.struct_field(parts, "rest"))
        fields = text_column([_single_field(rest) for rest in rests.dictionary.to_pylist()]).take(rests.indices)
        if fields.null_count:
            bad = int(numbers[pc.index(fields.is_null(), True).as_py()])
            where = f"{file}, line {first_numbers[index] + bad}"
            line = lines[bad].as_py()
            raise InputError(f"{where}: expected an image's path and then one {second}, not '{line[:200]}'")
        paths = pc.struct_field(parts, "path")
        if folder != ".":
            paths = pc.if_else(pc.starts_with(paths, "/"), paths, pc.binary_replace_slice(paths, 0, 0, f"{folder}/"))
        return pa.table({"image": paths.cast(pa.large_string()), second: fields})

    tables = on_all_cores(parse, range(len(chunks)))
    if not sum(map(len, tables)):
        raise InputError(f"{file} lists no images; write one `image {second}` per line")
    return pa.concat_tables(tables).combine_chunks()  # so that splitting it makes one copy, and not two


def has_header(file: StoragePath) -> bool:
    first_lines = _first_lines(file)[:1]
    return _is_typed(file) or not any(re.search(rf"(?i)(?:{ANY_IMAGE_SUFFIX})\b", line) for line in first_lines)


def is_plain_list(file: StoragePath) -> bool:
    """Whether it is for `read_list`. Otherwise a header must say what its columns are."""
    if _is_typed(file):
        return False
    if not has_header(file) or len(lines := _first_lines(file)) < 2:
        return True
    headings, parts = re.split(r"\s*[,;\t|]\s*", lines[0].rstrip(",;|")), re.match(_PATH_AND_REST, lines[1])
    return len(headings) <= 2 and all(headings) and bool(parts and _single_field(parts["rest"]))


def _is_label_first(file: StoragePath) -> bool:
    line = next(iter(_first_lines(file)), "")
    return bool(re.match(_LABEL_AND_PATH, line)) and not re.match(_PATH_AND_REST, line)


def _is_typed(file: StoragePath) -> bool:
    return file.name.lower().endswith(TYPED_SUFFIXES)


def _first_lines(file: StoragePath) -> list[str]:
    return [line for line in map(str.strip, head_of(file).splitlines()) if not re.match(_BLANK_OR_COMMENT, line)]


def _lines(file: StoragePath) -> list[pa.Array]:
    """In chunks. The CSV reader, with a separator that no text holds, deals with line ends and byte-order marks."""
    try:
        with file.open() as opened:
            refuse_larger(opened.size(), MAX_TEXT_BYTES)
            table = pyarrow.csv.read_csv(
                opened,
                pyarrow.csv.ReadOptions(column_names=["line"], block_size=4 << 20),
                pyarrow.csv.ParseOptions(delimiter="\x1f", quote_char=False, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(column_types={"line": pa.string()}),
            )
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"cannot read {file} as lines of UTF-8 text: {error}") from None
    return list(table["line"].chunks)


def _single_field(rest: str) -> str | None:
    """The one field after a path, whose separator `rest` starts with."""
    rest = rest.strip()
    separator, rest = (rest[0], rest[1:]) if rest[0] in ",;|" else ("\t", rest.rstrip(",;"))
    if separator == "\t" and re.match(r"\d+[,;]", rest):  # a second separator
        return None
    fields = csv_fields(rest.removesuffix('"') if rest.count('"') == 1 else rest, separator)  # a quoted line ends so
    return fields[0] if len(fields) == 1 else None
