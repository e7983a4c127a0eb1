"""The tasks of a recipe, before they have seen their data."""

from raytrain import registry
from raytrain.recipe.schema import Recipe
from raytrain.tasks.base import Task


def build_tasks(recipe: Recipe) -> dict[str, Task]:
    tasks: dict[str, Task] = {name: registry.task_class(spec.type)(spec) for name, spec in recipe.tasks.items()}
    for names in recipe.tasks_by_input().values():
        if any(tasks[name].geometry for name in names):  # then all of them score whole images
            for name in names:
                tasks[name].input.centre_crop = None
    return tasks
