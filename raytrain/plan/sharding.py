"""How a task's batch is cut into forward groups and shared among workers.

Slot j of a batch belongs to worker j mod W and to forward group j mod G. W divides G, so a group lies on one worker.
"""

from raytrain.errors import InputError, some
from raytrain.recipe.schema import Recipe
from raytrain.recipe.task_spec import TaskSpec


def group_count(spec: TaskSpec, workers: int) -> int:
    return spec.batch // spec.micro_batch if spec.micro_batch else workers


def owned(start: int, stop: int, rank: int, workers: int) -> range:
    """The positions from `start` up to `stop` that belong to a worker."""
    return range(start + (rank - start) % workers, stop, workers)


def whole_batches(count: int, size: int, rank: int, workers: int) -> range:
    """A worker's part of `count` samples, cut between batches, so that those are the same on any number of workers."""
    first, last = (-(-count // size) * each // workers * size for each in (rank, rank + 1))
    return range(first, min(last, count))


def sharing_counts(recipe: Recipe) -> list[int]:
    """The worker counts that can share every task's batch."""
    parts = [spec.batch // (spec.micro_batch or 1) for spec in recipe.tasks.values()]
    return [count for count in range(1, min(parts) + 1) if not any(part % count for part in parts)]


def refuse_unshared(recipe: Recipe, workers: int) -> None:
    for name, spec in recipe.tasks.items():
        unit = spec.micro_batch or 1
        if spec.batch % (unit * workers):
            pieces = f" in micro-batches of {unit}" if spec.micro_batch else ""
            raise InputError(
                f"tasks.{name}.batch: {workers} workers cannot share a batch of {spec.batch}{pieces}. Make it a "
                f"multiple of {unit * workers}, or use a number of workers from: {some(sharing_counts(recipe), 12)}"
            )


def usable_counts(recipe: Recipe, least: int, most: int) -> list[int]:
    """The worker counts in a range that can share every batch. Having none is refused."""
    counts = [count for count in sharing_counts(recipe) if least <= count <= most]
    if not counts:
        refuse_unshared(recipe, least)
    return counts
