"""The scores of each of a task's datasets, from the same pass as those of all together."""

import itertools
from collections.abc import Iterator

from raytrain.data.batch import Batch, select
from raytrain.data.parts import PART
from raytrain.data.split import Split
from raytrain.tasks.base import Outputs, Tally, Task


def part_tallies(task: Task, outputs: Outputs, batch: Batch, split: Split) -> Iterator[tuple[int, Tally]]:
    """For each stretch of a batch that is from one dataset, its index and its tally. A single dataset has index 0."""
    parts = batch[PART].tolist() if PART in batch else [0] * len(batch["row"])
    stop = 0
    for part, members in itertools.groupby(parts):
        start, stop = stop, stop + len(list(members))
        is_whole = stop - start == len(parts)
        part_outputs, part_batch = (
            given if is_whole else select(given, slice(start, stop)) for given in (outputs, batch)
        )
        tally = task.tally_with_files(part_outputs, part_batch, split)
        tally.rows = {**tally.rows, "row": part_batch["row"]}
        yield part, tally
