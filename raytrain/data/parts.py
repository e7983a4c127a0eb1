"""Several datasets as one. Each stays a part that can be taken out again, as it would be alone."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrain.data.samples import Dataset
from raytrain.errors import InputError
from raytrain.recipe.task_spec import DataSpec

PART = "dataset index"
"""The column that says which part a row is from."""
BACKGROUND = "background"
"""The class of a part's masks that may hide any class that the part lacks."""
_FILE_COLUMNS = ("image", "mask")


@dataclass(frozen=True)
class Part:
    name: str
    spec: DataSpec
    header: Dataset
    """As its format read it, after renaming, but without rows."""
    prefix: str
    """Leads from the root of the whole to the part's."""


@dataclass(frozen=True)
class MergedDataset(Dataset):
    """Rows are in the order of the parts. `val` has only the parts that come with such a split."""

    parts: Sequence[Part] = ()

    def part(self, index: int) -> Dataset:
        val = self.val and self.rows_of(index, self.val)
        return dataclasses.replace(self.parts[index].header, train=self.rows_of(index, self.train), val=val or None)

    def rows_of(self, index: int, table: pa.Table) -> pa.Table:
        """With the part's columns, and with paths from its root."""
        header = self.parts[index].header
        columns = {name for side in (header.train, header.val) if side is not None for name in side.column_names}
        return self.unprefixed(index, table).select([name for name in table.column_names if name in columns])

    def unprefixed(self, index: int, table: pa.Table) -> pa.Table:
        """A part's rows of any table that has the column `PART`, with paths from the part's root."""
        table, prefix = table.filter(pc.equal(table[PART], index)), self.parts[index].prefix
        for name in _path_columns(table):
            inside = pc.binary_replace_slice(table[name], 0, len(prefix.encode()), "")
            table = with_column(table, name, pc.if_else(pc.starts_with(table[name], prefix), inside, table[name]))
        return table

    def joined(self, tables: Sequence[pa.Table | None]) -> pa.Table:
        """From a table or None for each part. A column that a part lacks is null in its rows."""
        pieces = []
        for index, (part, given) in enumerate(zip(self.parts, tables, strict=True)):
            table = part.header.train if given is None else given
            for name in _path_columns(table):
                paths = table[name].cast(pa.large_string())
                prefixed = pc.binary_replace_slice(paths, 0, 0, part.prefix)
                table = with_column(table, name, pc.if_else(pc.starts_with(paths, "/"), paths, prefixed))
            pieces.append(table.append_column(PART, pa.array(np.full(len(table), index, np.int32))))
        try:
            return pa.concat_tables(pieces, promote_options="permissive")
        except pa.ArrowException as error:
            raise InputError(f"data: the datasets hold different kinds of value in one column: {error}") from None

    def with_parts(self, datasets: Sequence[Dataset]) -> "MergedDataset":
        train, val = self.joined([data.train for data in datasets]), self.joined([data.val for data in datasets])
        return dataclasses.replace(self, train=train, val=val or None)


def with_column(table: pa.Table, name: str, values: Any) -> pa.Table:
    return table.set_column(table.schema.get_field_index(name), name, values)


def holds_text(column: pa.ChunkedArray) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def _path_columns(table: pa.Table) -> list[str]:
    return [name for name in _FILE_COLUMNS if name in table.column_names and holds_text(table[name])]
