"""The sampler of a shared input: every batch takes a steady share from each task's stream of images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raytrain.plan.mining import candidate_count
from raytrain.plan.samplers import Sampler
from raytrain.plan.seeds import Indices
from raytrain.plan.selection import Selection
from raytrain.recipe.schema import Recipe

_GOLDEN_RATIO = 0.6180339887498949
_FIRST_BATCHES_PLANNED = 1024


@dataclass(frozen=True)
class Stream:
    """A task's sampler, in the rows of the input's table. Tasks with the same images have one stream together."""

    tasks: list[str]
    sampler: Sampler
    input_rows: Indices

    @property
    def unit(self) -> int:
        return self.sampler.unit

    @property
    def item_count(self) -> int:
        return self.sampler.item_count

    def rows(self, positions: Indices) -> Indices:
        return self.input_rows[self.sampler.rows(positions)]

    def items(self, positions: Indices) -> Indices:
        return self.sampler.items(positions)


class MixtureSampler:
    """The shares are the selection weights. A stream's slots lie side by side, so the ranks get alike shards."""

    unit = 1

    def __init__(self, recipe: Recipe, streams: Sequence[Stream], image_count: int) -> None:
        self.streams, self.item_count, self.selection = streams, image_count, Selection(recipe)
        self.batch = recipe.tasks[streams[0].tasks[0]].batch
        self._batches_by_step = self._batches_taken(recipe)
        self._drawn_before = np.zeros((0, len(streams)), np.int64)
        """Batches x streams: how many samples each stream gave to all earlier batches."""

    def rows(self, positions: Indices) -> Indices:
        batches, slots = np.divmod(positions, self.batch)
        drawn_before = self._planned(int(batches.max(initial=0)) + 2)
        counts = drawn_before[batches + 1] - drawn_before[batches]
        first_slots = counts.cumsum(1) - counts
        rows = np.empty_like(positions)
        for index, stream in enumerate(self.streams):
            offsets = slots - first_slots[:, index]
            if (is_drawn := (offsets >= 0) & (offsets < counts[:, index])).any():
                rows[is_drawn] = stream.rows(drawn_before[batches[is_drawn], index] + offsets[is_drawn])
        return rows

    items = rows

    def _planned(self, batches: int) -> Indices:
        planned = self._drawn_before
        if len(planned) < batches:  # threads that do this at once get the same numbers
            counts = self._counts(np.arange(max(_FIRST_BATCHES_PLANNED, 2 * batches)))
            planned = self._drawn_before = counts.cumsum(0) - counts
        return planned

    def _counts(self, batches: Indices) -> Indices:
        """Each is its share of the batch, rounded up or down so that the mean over batches is exact."""
        by_task = self.selection.image_weights(np.searchsorted(self._batches_by_step, batches, "right"))
        weights = np.stack([sum(by_task[task] for task in stream.tasks) for stream in self.streams], 1)
        ends = np.where(weights.any(1, keepdims=True), weights, 1).cumsum(1)
        last_slots = np.floor(ends / ends[:, -1:] * self.batch + (batches * _GOLDEN_RATIO % 1)[:, None])
        return np.diff(last_slots.clip(max=self.batch).astype(np.int64), axis=1, prepend=0)

    def _batches_taken(self, recipe: Recipe) -> np.ndarray:
        """By the end of each step, for as long as a weight may change. Mining takes more than one per step."""
        tasks = [task for stream in self.streams for task in stream.tasks]
        last_point, mining = self.selection.last_point, recipe.tasks[tasks[0]].mining
        steps = np.arange(min(last_point, recipe.steps or last_point))
        taken = self.selection.selects_any(tasks, steps).astype(float)
        if mining.schedule != "none":
            taken *= [candidate_count(mining, self.batch, step) / self.batch for step in steps.tolist()]
        return taken.cumsum()
