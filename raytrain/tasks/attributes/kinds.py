"""Infers a column's kind from its cells. Where they could mean two things, the user is asked."""

import re
from collections.abc import Callable

import numpy as np

from raytrain.tasks.attributes.cells import Cells, category_of, flag_of, is_number, tags_of
from raytrain.tasks.attributes.spec import Kind

MAX_INFERRED_VALUES = 100
_ENOUGH_CELLS = 20
_ID_NAME = re.compile(r"(.*[ _.-])?(id|index|idx)")
_AMOUNT = re.compile(r"[-+]?[$€£]? ?\d[\d.,' ]* ?[%$€£]?")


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
    if _are_lists(cells, separator):
        _refuse_odd_values(cells, {tag: text for text in texts for tag in tags_of(text, separator)}, "tags")
        return "tags"
    # A few slips among flags or numbers: these two name the first. `n` and `y` alone may be any category's letters.
    if 2 * count(lambda text: flag_of(text) is not None and text.lower() not in "ny") > total and (
        flags == total - 1 or not 2 * numbers > total
    ):
        cells.flags()
    if 2 * count(lambda text: is_number(text) or _AMOUNT.fullmatch(text)) >= total:
        cells.numbers()
    _refuse_odd_values(cells, {category_of(text): text for text in texts}, "category")
    return "category"


def _refuse_ids(cells: Cells) -> None:
    numbers = cells.numbers()
    counts_rows = len(numbers) == cells.counts.sum() >= _ENOUGH_CELLS and np.ptp(numbers) == len(numbers) - 1
    if not (numbers % 1).any() and (counts_rows or _ID_NAME.fullmatch(cells.name)):
        raise cells.error(cells.texts[0], f"looks like an id; {cells.remedy('ignore')}, or number or category")


def _are_lists(cells: Cells, separator: str | None) -> bool:
    texts = cells.texts
    if any(re.search(rf"^\[.*\]$|{re.escape(separator) if separator else '[|;]'}", text) for text in texts):
        return True
    # Numbers with a slip among them may have commas too.
    with_comma = [text for text in texts if "," in text and not separator]
    if not with_comma or 2 * sum(bool(_AMOUNT.fullmatch(text)) for text in texts) > len(texts):
        return False
    if {tag for text in with_comma for tag in tags_of(text, None)} & set(texts):
        return True
    raise cells.error(with_comma[0], f"may be one value or several; {cells.remedy('tags')}, or category or ignore")


def _refuse_odd_values(cells: Cells, text_by_value: dict[str, str], kind: Kind) -> None:
    count, total = len(text_by_value), int(cells.counts.sum())
    if count > MAX_INFERRED_VALUES or (total >= _ENOUGH_CELLS and 2 * count > total):
        problem = f"is one of {count:,} values in {total:,} cells, as with ids or free text"
        raise cells.error(cells.texts[0], f"{problem}; {cells.remedy('ignore')}, or {kind}")
    spellings: dict[str, str] = {}
    for value, text in text_by_value.items():
        other = spellings.setdefault(value.casefold() if len(value) > 1 else value, value)
        if other != value:
            raise cells.error(text, f"differs from '{other}' in letter case only. Mend it, or {cells.remedy(kind)}")
