"""Where each column lies in the head's outputs, and in a batch's targets."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from raytrain.tasks.attributes.columns import GROUP_OF, Column

Value = bool | str | float | list[str]


class Layout:
    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = columns
        self.groups = {
            group: list(members) for group, members in itertools.groupby(columns, lambda column: GROUP_OF[column.kind])
        }
        self.output_spans = dict(_spans(columns, [len(column.outputs) for column in columns]))
        self.target_spans: dict[str, slice] = {}
        """In the column's group."""
        for group, members in self.groups.items():
            widths = [len(column.outputs) if group == "flags" else 1 for column in members]
            self.target_spans |= dict(_spans(members, widths))

    def width(self, group: str) -> int:
        return sum(len(column.outputs) for column in self.groups.get(group, ()))

    def targets_of(self, column: Column, batch: Any) -> tuple[np.ndarray, np.ndarray]:
        """Of a batch or of one sample: the column's targets, a number in its own units, and whether they are known."""
        group, span = GROUP_OF[column.kind], self.target_spans[column.name]
        targets, weights = (np.asarray(batch[key][..., span]) for key in (group, f"{group}_weights"))
        if column.kind == "number":
            targets = targets.astype(np.float64) * column.std + column.mean
        return targets, weights[..., 0] > 0

    def truths(self, sample: Any) -> dict[str, Value]:
        """Of the known cells."""
        found = ((column, *self.targets_of(column, sample)) for column in self.columns)
        return {column.name: _value(column, targets) for column, targets, is_known in found if is_known}

    def guesses(self, values: np.ndarray) -> dict[str, Value]:
        """From one sample's probabilities and then its numbers."""
        return {
            column.name: _value(column, decided(column, values[self.output_spans[column.name]]))
            for column in self.columns
        }


def decided(column: Column, values: np.ndarray) -> np.ndarray:
    """A column's probabilities or numbers, in the form of its targets."""
    if column.kind == "category":
        return np.asarray(values.argmax(-1, keepdims=True))
    return values if column.kind == "number" else values > 0.5


def in_words(value: Value) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return "|".join(value) or "none"
    return value if isinstance(value, str) else f"{value:.4g}"


def _value(column: Column, targets: np.ndarray) -> Value:
    if column.kind == "tags":
        return list(itertools.compress(column.values, targets))
    if column.kind == "category":
        return column.values[int(targets[0])]
    return bool(targets[0]) if column.kind == "flag" else float(targets[0])


def _spans(columns: Sequence[Column], widths: Sequence[int]) -> Iterator[tuple[str, slice]]:
    for column, width, end in zip(columns, widths, itertools.accumulate(widths), strict=True):
        yield column.name, slice(end - width, end)
