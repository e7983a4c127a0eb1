"""What a model knows of each column, and how its cells become targets."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from raytrain.data.labels.attributes import attribute_names, column_name
from raytrain.errors import InputError, some, suggest
from raytrain.tasks.attributes.cells import Cells, category_of, tags_of
from raytrain.tasks.attributes.kinds import inferred_kind
from raytrain.tasks.attributes.spec import AttributesSpec, Kind

MAX_OUTPUTS, MAX_TARGETS = 10_000, 500_000_000
GROUP_OF: dict[Kind, str] = {"flag": "flags", "tags": "flags", "category": "categories", "number": "numbers"}
"""The columns of a group are computed together. The head's outputs are in this order."""
_MAX_RARITY = 1000


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    values: list[str] = field(default_factory=list)
    """Of a category, or the tags."""
    shares: list[float] = field(default_factory=list)
    """For each output but a number's: of the training cells, the share in which it is true."""
    mean: float = 0.0
    std: float = 1.0

    @property
    def outputs(self) -> list[str]:
        return [f"{self.name}={value}" for value in self.values] or [self.name]

    def targets(self, cells: Cells, separator: str | None) -> np.ndarray:
        """Rows x outputs for flags and tags; else rows x 1, with a category's index or a number. 0 where unknown."""
        by_text: np.ndarray
        if self.kind in ("flag", "number"):
            by_text = np.array(cells.flags() if self.kind == "flag" else cells.numbers())[:, None]
        else:
            is_tags, index_of = self.kind == "tags", {value: index for index, value in enumerate(self.values)}
            by_text = np.zeros((len(cells.texts), len(self.values) if is_tags else 1), bool if is_tags else np.int64)
            for code, text in enumerate(cells.texts):
                for value in _values_in(text, self.kind, separator):
                    if value not in index_of:
                        raise cells.error(text, f"is new to the model; {suggest(value, self.values)}")
                    by_text[code, index_of[value] if is_tags else 0] = True if is_tags else index_of[value]
        return np.concatenate([by_text, np.zeros((1, by_text.shape[1]), by_text.dtype)])[cells.codes]

    def class_weights(self, balance: float) -> np.ndarray:
        """For no and yes x outputs, or a category's values x 1. Over the training cells they average 1."""
        shares = np.array(self.shares)
        shares = shares[:, None] if self.kind == "category" else np.stack([1 - shares, shares])
        weights = shares.clip(min=1 / _MAX_RARITY) ** -balance
        return np.asarray(weights / (weights * shares).sum(0))

    def calibration(self, balance: float) -> tuple[np.ndarray, np.ndarray]:
        """The scale and the offset that give a number its units back, and a logit what the class weights took."""
        if self.kind == "number":
            return np.array([self.std]), np.array([self.mean])
        logs = np.log(self.class_weights(balance))
        offsets = -logs[:, 0] if self.kind == "category" else logs[0] - logs[1]
        return np.ones_like(offsets), offsets


def learned_columns(spec: AttributesSpec, train: pa.Table, val: pa.Table | None) -> list[Column]:
    """Kinds and values come from both splits, so that they do not depend on which rows were held out."""
    given, tables = {column_name(name): kind for name, kind in spec.columns.items()}, [train, *([val] if val else [])]
    columns = []
    for name in attribute_names(train):
        kind, trained = given.get(name), Cells(name, [train])
        if kind == "ignore" or not trained.texts:
            continue
        cells = Cells(name, tables)
        kind = kind or inferred_kind(cells, spec.tag_separator)
        columns.append(Column(name, kind, _values(cells, kind, spec.tag_separator)))
    if not columns:
        raise InputError(f"there is no column of attributes to learn; the data has {some(train.column_names, 8)}")
    outputs = sum(len(column.outputs) for column in columns)
    if outputs > MAX_OUTPUTS or outputs * len(train) > MAX_TARGETS:
        widest = max(columns, key=lambda column: len(column.values))
        raise InputError(
            f"the columns need {outputs:,} outputs for {len(train):,} rows, and the limits are {MAX_OUTPUTS:,} outputs "
            f"and {MAX_TARGETS:,} for all rows; ignore a column such as '{widest.name}'"
        )
    columns.sort(key=lambda column: list(GROUP_OF).index(column.kind))
    return [_with_statistics(column, spec, train) for column in columns]


def negated_names(spec: AttributesSpec) -> set[str]:
    return set(map(column_name, spec.mirror_negates))


def _values_in(text: str, kind: Kind, separator: str | None) -> Sequence[str]:
    return tags_of(text, separator) if kind == "tags" else [category_of(text)]


def _values(cells: Cells, kind: Kind, separator: str | None) -> list[str]:
    if kind in ("flag", "number"):
        return []
    values = {value for text in cells.texts for value in _values_in(text, kind, separator)}
    if len(values) < (2 if kind == "category" else 1):
        raise cells.error(
            cells.texts[0], f"is its only value, and empty cells are unknown. Fill them, or {cells.remedy('ignore')}"
        )
    return sorted(values, key=lambda value: (not value.isdecimal(), len(value) if value.isdecimal() else 0, value))


def _with_statistics(column: Column, spec: AttributesSpec, train: pa.Table) -> Column:
    cells = Cells(column.name, [train])
    known = column.targets(cells, spec.tag_separator)[cells.codes >= 0]
    if column.kind == "number":
        mean = 0.0 if column.name in negated_names(spec) else float(known.mean())
        std = float(np.sqrt(np.square(known - mean).mean()))
        return replace(column, mean=mean, std=std if std > 1e-9 * abs(mean) else abs(mean) or 1.0)
    counts = np.bincount(known[:, 0], minlength=len(column.values)) if column.kind == "category" else known.sum(0)
    return replace(column, shares=(counts / len(known)).tolist())
