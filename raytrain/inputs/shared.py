"""One input for several tasks."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from raytrain.data.columns import column_of
from raytrain.errors import InputError
from raytrain.inputs.base import Input
from raytrain.plan.mixture import MixtureSampler, Stream
from raytrain.plan.samplers import RandomSampler, Sampler
from raytrain.plan.seeds import Indices, key_of
from raytrain.recipe.schema import Recipe

_SAME_FOR_ALL = ("shape", "eval_rows", "images", "normalizer", "eval_transform", "train_transform")


def refuse_unshareable(input: Input) -> None:
    """A task may bring its sampler, but the pixels must be the same for all."""
    if any(getattr(type(input), name) is not getattr(Input, name) for name in _SAME_FOR_ALL):
        raise InputError(
            f"{input.spec.type} takes clips or patches, or prepares its images its own way, so it cannot share the "
            f"input '{input.spec.input}' with other tasks; remove its key input"
        )


class SharedInput(Input):
    """Its table has a row per image that any of its tasks labels."""

    def __init__(
        self, recipe: Recipe, inputs: Mapping[str, Input], tables: Mapping[str, pa.Table], rows: Mapping[str, Indices]
    ) -> None:
        """By task: its input, its training table, and where that table's rows are in the input's."""
        geometry = {column_of(task, name): kind for task in inputs for name, kind in inputs[task].geometry.items()}
        specs = [input.spec for input in inputs.values()]
        super().__init__(min(specs, key=lambda spec: spec.augment.flip), geometry)  # one task's classes may forbid it
        self.recipe, self.inputs, self.tables, self.rows = recipe, inputs, tables, rows
        self.lead = next((task for task, input in inputs.items() if input.spec.leads_input), None)

    def sampler(self, table: pa.Table, key: int) -> Sampler:
        streams: list[Stream] = []
        for task in [self.lead] if self.lead else self.inputs:
            sampler = self.inputs[task].sampler(self.tables[task], key_of(key, task))
            stream = Stream([task], sampler, self.rows[task])
            if same := next((other for other in streams if _are_alike(stream, other)), None):
                same.tasks.append(task)
            else:
                streams.append(stream)
        return streams[0] if len(streams) == 1 else MixtureSampler(self.recipe, streams, len(table))


def _are_alike(one: Stream, other: Stream) -> bool:
    are_uniform = type(one.sampler) is type(other.sampler) is RandomSampler
    return are_uniform and np.array_equal(np.sort(one.input_rows), np.sort(other.input_rows))
