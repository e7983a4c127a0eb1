"""A task with its samples, checked and ready to be read."""

from dataclasses import dataclass
from typing import Any

from raytrain.data.split import Split
from raytrain.splits.leaks import Leaks
from raytrain.tasks.base import Task


@dataclass(frozen=True)
class TaskData:
    task: Task
    train: Split
    val: Split
    train_eval: Split | None
    """The training samples that are scored too."""
    record: dict[str, Any]
    """Of the samples and their split. Positions in the plan mean the same samples only while it is the same."""
    leaks: Leaks

    def stored(self) -> dict[str, Any]:
        """What a checkpoint holds of the task, as JSON."""
        return self.task.state_dict() | self.record

    @property
    def epoch_length(self) -> int:
        return self.task.input.epoch_length(self.train.table)

    def splits(self) -> dict[str, Split]:
        return {name: split for name, split in vars(self).items() if isinstance(split, Split)}
