"""Everything that a worker needs, prepared and checked once before any worker starts."""

from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor

from raytrain.data.columns import column_of
from raytrain.recipe.schema import Recipe
from raytrain.splits.task_data import InputData, TaskData
from raytrain.tasks.base import LABELLED, Task


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    """With every default filled in."""
    steps: int
    data: dict[str, TaskData]
    initial_weights: dict[str, Tensor]
    """Used only when there is no checkpoint to resume from."""
    caching_features: Collection[str] = ()
    """The inputs that train on a frozen encoder's cached features."""

    @property
    def tasks(self) -> dict[str, Task]:
        return {name: data.task for name, data in self.data.items()}

    @property
    def inputs(self) -> dict[str, InputData]:
        return {name: self.data[tasks[0]].input_data for name, tasks in self.recipe.tasks_by_input().items()}

    @property
    def partly_labelled(self) -> list[str]:
        """The tasks that lack labels for some images of their input."""
        tables = {name: data.input_data.train.table for name, data in self.data.items()}
        return [name for name, table in tables.items() if column_of(name, LABELLED) in table.column_names]
