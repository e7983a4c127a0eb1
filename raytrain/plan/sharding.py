"""How an input's batch is cut into micro-batches and sharded over the ranks.

Slot j of a batch belongs to rank j mod W and to micro-batch j mod G. W divides G, so a micro-batch lies on one rank.
"""

from raytrain.errors import InputError, some
from raytrain.recipe.schema import Recipe
from raytrain.recipe.task_spec import TaskSpec


def micro_batch_count(spec: TaskSpec, workers: int) -> int:
    """Over all ranks."""
    return spec.batch // spec.micro_batch if spec.micro_batch else workers


def positions_of_rank(start: int, stop: int, rank: int, workers: int) -> range:
    return range(start + (rank - start) % workers, stop, workers)


def whole_batches(count: int, size: int, rank: int, workers: int) -> range:
    """A rank's shard of `count` samples, cut between batches, so that those are the same on any number of workers."""
    batches = -(-count // size)
    return range(batches * rank // workers * size, min(batches * (rank + 1) // workers * size, count))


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
                f"{recipe.input_key(name)}.batch: {workers} workers cannot share a batch of {spec.batch}{pieces}. "
                f"Make it a multiple of {unit * workers}, or use a number of workers from: "
                f"{some(sharing_counts(recipe), 12)}"
            )


def usable_counts(recipe: Recipe, least: int, most: int) -> list[int]:
    """The worker counts in a range that can share every batch. Having none is refused."""
    counts = [count for count in sharing_counts(recipe) if least <= count <= most]
    if not counts:
        refuse_unshared(recipe, least)
    return counts
