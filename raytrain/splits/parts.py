"""Where a task has several datasets, each is checked and split as if the task had it alone."""

import copy
from collections.abc import Callable
from typing import TypeVar

import pyarrow as pa

from raytrain.data.parts import PART, MergedDataset
from raytrain.data.samples import Dataset, split_fingerprint
from raytrain.errors import InputError
from raytrain.tasks.base import Task

T = TypeVar("T")


def parts_of(task: Task, dataset: MergedDataset) -> list[tuple[Task, Dataset]]:
    pairs = []
    for index, part in enumerate(dataset.parts):
        alone = copy.copy(task)
        alone.spec = task.spec.model_copy(update={"data": part.spec})
        pairs.append((alone, dataset.part(index)))
    return pairs


def by_part(task: Task, dataset: MergedDataset, work: Callable[[int, Task, Dataset], T]) -> list[T]:
    """An error names its part."""
    results = []
    for index, (alone, part) in enumerate(parts_of(task, dataset)):
        try:
            results.append(work(index, alone, part))
        except InputError as error:
            raise InputError(f"data.{index}: {error}") from None
    return results


def table_of(task: Task, dataset: Dataset, samples: pa.Table, training: bool) -> pa.Table:
    """The task's table, which still says what part each row is from."""
    table = task.table(dataset, samples, training)
    if not isinstance(dataset, MergedDataset) or PART in table.column_names:
        return table
    if len(table) != len(samples):
        raise InputError(f"{type(task).__name__}.table changes the rows, so it must keep the column '{PART}' itself")
    return table.append_column(PART, samples[PART])


def fingerprint_of(dataset: Dataset, train: pa.Table, val: pa.Table) -> int:
    """It stays the same when one part moves."""
    if isinstance(dataset, MergedDataset):
        indices = range(len(dataset.parts))
        train, val = (pa.concat_tables([dataset.unprefixed(index, side) for index in indices]) for side in (train, val))
    return split_fingerprint(train, val)
