"""Which images of a shared input have which labels."""

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from raytrain.engine.job import Job


@dataclass(frozen=True)
class LabelCounts:
    labelled: int
    """For a pair of tasks: by both."""
    empty: int
    """Those among them that are labelled as showing nothing; for a pair, by either."""
    unlabelled: int


def label_counts(job: "Job") -> dict[str, dict[tuple[str, ...], LabelCounts]]:
    by_input = job.recipe.tasks_by_input().items()
    return {name: _of_input(job, name, tasks) for name, tasks in by_input if len(tasks) > 1}


def _of_input(job: "Job", name: str, tasks: list[str]) -> dict[tuple[str, ...], LabelCounts]:
    data = job.inputs[name]
    is_labelled, is_empty = np.zeros((2, len(tasks), len(data.train)), bool)
    for index, task in enumerate(job.data[task] for task in tasks):
        rows = data.input.rows[tasks[index]]  # type: ignore[attr-defined]
        is_labelled[index, rows] = True
        is_empty[index, rows] = task.task.Diagnostics(task.task).empty_rows(task.train)
    counts = {}
    for group in (*itertools.combinations(range(len(tasks)), 1), *itertools.combinations(range(len(tasks)), 2)):
        labelled = is_labelled[list(group)].all(0)
        empty = labelled & is_empty[list(group)].any(0)
        counts[tuple(tasks[index] for index in group)] = LabelCounts(
            int(labelled.sum()), int(empty.sum()), int((~labelled).sum())
        )
    return counts
