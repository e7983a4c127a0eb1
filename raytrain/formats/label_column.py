"""Which of a table's columns gives each image its class, and whether its values are classes at all."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrain.data.labels.attributes import column_name
from raytrain.errors import InputError, some, suggest
from raytrain.formats.base import IMAGE_SUFFIXES, text_column
from raytrain.formats.table_file import Cells
from raytrain.storage import StoragePath

_LABEL_HEADINGS = (
    *("label", "class", "category", "class_name", "classname", "label_name", "labels", "class_id", "category_id"),
    "choice",  # Label Studio's
)
_NAMES_CLASSES = re.compile(r"class|categor|species|identity|(?:\b|_)id\b")
_FRACTION = re.compile(r"-?\d*[.,]0*[1-9]\d*|-?\d(?:\.\d+)?e-\d+")
_WHOLE = re.compile(r"(-?\d{1,18})(?:[.,]0*)?")
_TAGS = re.compile(r".+\|.+|\[.*\]")
_ONES, _ZEROS = ("1", "1.0", "1,0", "1.00", "true"), ("0", "0.0", "0,0", "0.00", "false")
_NO_CLASS = ("unlabeled", "unlabelled")  # Roboflow's column for the images that have none
_MAX_NUMBERED_CLASSES, _FEWEST_TELLING_VALUES = 20, 10


def class_labels(file: StoragePath, cells: Cells, heading: str | None) -> pa.Array:
    """Null where a row has none."""
    if heading and column_name(heading) not in cells.headings:
        raise InputError(f"{file} has no column '{heading}' for label_column; {suggest(heading, cells.headings)}")
    if (index := cells.headings.index(column_name(heading)) if heading else label_index(cells)) is not None:
        labels = pc.utf8_trim_whitespace(cells.columns[index].combine_chunks())
        return pc.if_else(pc.equal(labels, ""), None, labels)
    if (one_hot := _one_hot_labels(cells, _flag_indices(cells))) is not None:
        return one_hot
    if not (others := [cells.written[index] for index in cells.label_indices]):
        raise InputError(f"{file} has no column beside the images")
    raise InputError(
        f"{file}: any of the columns {some(others, 8)} could hold the class, and they are not 0 and 1 with a single 1 "
        f"in each row. Set label_column: {others[0]} under data, or learn them all with the type attributes"
    )


def label_index(cells: Cells) -> int | None:
    by_heading = {cells.headings[index].replace(" ", "_"): index for index in cells.label_indices}
    if named := [by_heading[heading] for heading in _LABEL_HEADINGS if heading in by_heading]:
        return named[0]
    filled = _filled_indices(cells)
    return filled[0] if len(filled) == 1 else None


def _filled_indices(cells: Cells) -> list[int]:
    return [at for at in cells.label_indices if pc.any(pc.match_substring_regex(cells.columns[at], r"\S")).as_py()]


def holds_classes(cells: Cells) -> bool:
    """Otherwise it holds attributes: several columns, tags, or numbers to regress."""
    if (index := label_index(cells)) is None:
        flags = _flag_indices(cells)
        return not cells.label_indices or (
            flags == _filled_indices(cells) and _one_hot_labels(cells, flags) is not None
        )
    return are_classes(cells.headings[index], cells.columns[index])


def are_classes(heading: str, column: pa.ChunkedArray) -> bool:
    texts = [text for value in column.unique().drop_null().to_pylist() if (text := value.strip())]
    are_paths = all(text.lower().endswith(IMAGE_SUFFIXES) for text in texts)
    if are_paths or any(map(_TAGS.fullmatch, texts)) or are_spaced_tags(heading, texts):
        return False
    if _NAMES_CLASSES.search(heading):
        return True
    numbers = {int(match[1]) for text in texts if (match := _WHOLE.fullmatch(text))}
    fractions = sum(bool(_FRACTION.fullmatch(text)) for text in texts)
    if 2 * (len(numbers) + fractions) <= len(texts):
        return len(texts) < _FEWEST_TELLING_VALUES or len(texts) < len(column)  # each value once is free text
    if fractions:
        return False
    if len(numbers) >= _FEWEST_TELLING_VALUES and 3 * len(numbers) > 2 * len(column):
        return False
    is_numbering = min(numbers) in (0, 1) and max(numbers) < 1.1 * len(numbers)
    return len(numbers) <= _MAX_NUMBERED_CLASSES or (is_numbering and heading in (*_LABEL_HEADINGS, "target"))


def are_spaced_tags(heading: str, texts: list[str]) -> bool:
    """As Kaggle's `haze primary`. A class may have spaces too, so the heading must be a plural, and words recur."""
    words = [word for text in texts for word in text.split()]
    return heading in ("tags", "labels", "attribute_ids") and len(set(words)) < min(len(words), len(texts) + 1)


def _is_among(column: pa.ChunkedArray, texts: Sequence[str]) -> np.ndarray:
    return np.asarray(pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(column)), text_column(texts)).to_numpy())


def _flag_indices(cells: Cells) -> list[int]:
    return [at for at in cells.label_indices if _is_among(cells.columns[at], (*_ONES, *_ZEROS)).all()]


def _one_hot_labels(cells: Cells, indices: Sequence[int]) -> pa.Array | None:
    if len(indices) < 2:
        return None
    ones = np.stack([_is_among(cells.columns[index], _ONES) for index in indices], axis=1)
    if (ones.sum(axis=1) != 1).any():
        return None
    names = [None if cells.headings[index] in _NO_CLASS else cells.written[index] for index in indices]
    return text_column(names).take(ones.argmax(axis=1))
