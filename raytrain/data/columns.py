"""Where tasks share an input, its table and its batches hold each task's columns under that task's name."""

from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")
_SEPARATOR = "::"


def column_of(task: str, name: str) -> str:
    return f"{task}{_SEPARATOR}{name}"


def sibling(column: str, name: str) -> str:
    """The column `name` of the same task as `column`."""
    task, separator, _ = column.partition(_SEPARATOR)
    return column_of(task, name) if separator else name


def task_view(columns: Mapping[str, T], task: str) -> dict[str, T]:
    """As the task would see them on an input of its own."""
    prefix = column_of(task, "")
    common = {name: values for name, values in columns.items() if _SEPARATOR not in name}
    return common | {name.removeprefix(prefix): values for name, values in columns.items() if name.startswith(prefix)}
