"""What the text of a column's cells means as flags, numbers, categories or tags."""

import contextlib
import json
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from raytrain.data.labels.attributes import PLACE, PREFIX
from raytrain.errors import InputError

_FLAGS = dict.fromkeys(("1", "yes", "y", "true"), True) | dict.fromkeys(("0", "-1", "no", "n", "false"), False)
_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_LARGEST = 1e30  # a float32 holds it, and so does a prediction that overshoots


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def category_of(text: str) -> str:
    """`12.0` is 12, as pandas writes whole numbers beside empty cells."""
    return whole[1] if (whole := re.fullmatch(r"(-?\d+)[.,]0+", text)) else text


def flag_of(text: str) -> bool | None:
    return _FLAGS.get(category_of(text).lower())


def tags_of(text: str, separator: str | None) -> list[str]:
    if text.startswith("[") and text.endswith("]"):
        with contextlib.suppress(ValueError, RecursionError):
            return [str(tag) for tag in json.loads(text)]
        parts = [part.strip(" '\"") for part in re.split(r"[|;,]|' '", text[1:-1])]  # as Python or numpy print it
    else:
        parts = text.split(separator) if separator else re.split(r"[|;,]", text)
    return [] if text.lower() in ("none", "-") else [part.strip() for part in parts if part.strip()]


class Cells:
    """One column of some tables. Each distinct text is parsed once."""

    def __init__(self, name: str, tables: Sequence[pa.Table]) -> None:
        self.name, self._tables = name, tables
        columns = [
            table[PREFIX + name].combine_chunks() if PREFIX + name in table.column_names else pa.nulls(len(table))
            for table in tables
        ]
        encoded = pa.concat_arrays([column.cast(pa.large_string()) for column in columns]).dictionary_encode()
        self.texts: list[str] = encoded.dictionary.to_pylist()
        self.codes: np.ndarray = encoded.indices.fill_null(-1).to_numpy()
        """Each row's index in `texts`, or -1."""
        self.counts = np.bincount(self.codes[self.codes >= 0], minlength=len(self.texts))

    def error(self, text: str, problem: str) -> InputError:
        """About the first cell that holds `text`."""
        row = int(np.argmax(self.codes == self.texts.index(text)))
        for table in self._tables:
            if row < len(table):
                break
            row -= len(table)
        place = (PLACE in table.column_names and table[PLACE][row].as_py()) or f"row {row + 1}"
        return InputError(f"{place}, column '{self.name}': '{text[:80]}' {problem}")

    def remedy(self, kinds: str) -> str:
        return f"set columns: {{{self.name}: {kinds}}}"

    def flags(self) -> list[bool]:
        for text in self.texts:
            if flag_of(text) is None:
                raise self.error(text, f"is neither yes nor no. Mend it, or {self.remedy('category')} or another kind")
        return [bool(flag_of(text)) for text in self.texts]

    def numbers(self) -> np.ndarray:
        for text in self.texts:
            if not is_number(text):
                raise self.error(text, f"is not a plain number. Mend it, or {self.remedy('category')} or another kind")
        if with_comma := [text for text in self.texts if "," in text]:
            if any("." in text for text in self.texts):
                raise self.error(with_comma[0], "has a comma, and other cells a point. Write all as 1234.5")
            if all(map(_THOUSANDS.fullmatch, with_comma)):
                raise self.error(with_comma[0], "may have a decimal comma or one for thousands. Write 1.234 or 1234")
        numbers = np.array([float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-")) for text in self.texts])
        if (is_huge := np.abs(numbers) > _LARGEST).any():
            raise self.error(self.texts[is_huge.argmax()], f"is beyond the limit of {_LARGEST:g}")
        return numbers
