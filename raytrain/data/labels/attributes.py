"""How a sample table holds attributes: as text, one column each, and null where unknown."""

import pyarrow as pa

PREFIX = "attribute:"
PLACE = "place"
"""An optional column: the file and line of each row, for errors."""
NO_TAGS = "[]"
"""An empty list of tags, since an empty cell is unknown."""


def attribute_names(table: pa.Table) -> list[str]:
    return [column.removeprefix(PREFIX) for column in table.column_names if column.startswith(PREFIX)]


def column_name(written: str) -> str:
    """The same for every spacing and letter case of a heading."""
    return " ".join(written.split()).lower()
