"""Infers a column's kind from its cells. Where they could mean two things, the user is asked."""

import re
import unicodedata
from collections.abc import Callable

import numpy as np

from raytrain.errors import InputError
from raytrain.tasks.attributes.cells import Cells, category_of, flag_of, is_number, tags_of
from raytrain.tasks.attributes.spec import Kind

MAX_INFERRED_VALUES = 100
_ENOUGH_CELLS = 20
_ID_NAME = re.compile(r"(.*[ _.-])?(id|index|idx)")
_AMOUNT = re.compile(r"[-+]?[$€£]? ?\d[\d.,' ]* ?[%$€£]?")


class NoLabels(InputError):
    """A column looks like ids or free text."""


def inferred_kind(cells: Cells, separator: str | None) -> Kind:
    texts, total = cells.texts, int(cells.counts.sum())

    def count(fits: Callable[[str], object]) -> int:
        return int(cells.counts[[bool(fits(text)) for text in texts]].sum())

    flags, numbers = count(lambda text: flag_of(text) is not None), count(is_number)
    if flags == total and not {"0", "-1"} <= set(map(category_of, texts)):
        return "flag"
    if numbers == total and not (flags == total - 1 and total >= _ENOUGH_CELLS):
        _refuse_ids(cells)
        return "number"
    # A few slips among flags or numbers: `flags` and `numbers` raise for the first.
    words = count(lambda text: flag_of(text) is not None and text.lower() not in ("n", "y"))  # letters may be classes
    if 2 * words > total and (flags == total - 1 or 2 * numbers <= total):
        cells.flags()
    if 2 * count(lambda text: is_number(text) or _AMOUNT.fullmatch(text)) >= total:
        cells.numbers()
    if _are_lists(cells, separator):
        _refuse_odd_values(cells, {tag: text for text in texts for tag in tags_of(text, separator)}, "tags")
        return "tags"
    _refuse_odd_values(cells, {category_of(text): text for text in texts}, "category")
    return "category"


def _refuse_ids(cells: Cells) -> None:
    numbers = cells.numbers()
    counts_rows = len(numbers) == cells.counts.sum() >= _ENOUGH_CELLS and np.ptp(numbers) == len(numbers) - 1
    if not (numbers % 1).any() and (counts_rows or _ID_NAME.fullmatch(cells.name)):
        problem = f"looks like an id; {cells.remedy('ignore')}, or number or category"
        raise NoLabels(str(cells.error(cells.texts[0], problem)))


def _are_lists(cells: Cells, separator: str | None) -> bool:
    texts = cells.texts
    if any(re.fullmatch(r"\[.*\]", text) or (separator or "|") in text for text in texts):
        return True
    # Commas and semicolons also occur in names, so a part must show up as a cell of its own.
    punctuated = [text for text in texts if re.search("[,;]", text) and not separator]
    if punctuated and not {tag for text in punctuated for tag in tags_of(text, None)} & set(texts):
        raise cells.error(punctuated[0], f"may be one value or several; {cells.remedy('tags')}, or category or ignore")
    return bool(punctuated)


def _refuse_odd_values(cells: Cells, text_by_value: dict[str, str], kind: Kind) -> None:
    count, total = len(text_by_value), int(cells.counts.sum())
    if count > MAX_INFERRED_VALUES or (total >= _ENOUGH_CELLS and 2 * count > total):
        problem = f"is one of {count:,} values in {total:,} cells, as with ids or free text"
        raise NoLabels(str(cells.error(cells.texts[0], f"{problem}; {cells.remedy('ignore')}, or {kind}")))
    spellings: dict[str, str] = {}
    for value, text in text_by_value.items():
        plain = unicodedata.normalize("NFKC", value)
        other = spellings.setdefault(plain.casefold().rstrip(".") if len(plain) > 1 else plain, value)
        if other != value:
            raise cells.error(text, f"looks like another spelling of '{other}'. Mend it, or {cells.remedy(kind)}")
