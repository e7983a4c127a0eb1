"""Everything that a worker needs, prepared and checked once before any worker starts."""

from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor

from raytrain.inputs.base import Input
from raytrain.recipe.schema import Recipe
from raytrain.splits.task_data import TaskData
from raytrain.tasks.base import Task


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

    def tasks_by_input(self, selected: Collection[str] | None = None) -> dict[str, list[str]]:
        """The heads that each input feeds, or those `selected`. An input has its first task's name and samples."""
        names: dict[Input, str] = {}
        heads: dict[str, list[str]] = {}
        for name, data in self.data.items():
            input_name = names.setdefault(data.task.input, name)
            if selected is None or name in selected:
                heads.setdefault(input_name, []).append(name)
        return heads
