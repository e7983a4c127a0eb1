"""Tasks and inputs with their samples, checked and ready to be read."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from raytrain.data.samples import array_of
from raytrain.data.split import Split
from raytrain.inputs.base import Input
from raytrain.plan.partners import PartnerSampler
from raytrain.plan.samplers import Sampler
from raytrain.plan.seeds import Indices, key_of
from raytrain.splits.leaks import Leaks
from raytrain.tasks.base import LABELLED, Task
from raytrain.tasks.partial_labels import LABELLED_CLASSES


@dataclass(frozen=True)
class InputData:
    """What training draws its batches from."""

    input: Input
    train: Split

    @property
    def epoch_length(self) -> int:
        return self.input.epoch_length(self.train.table)

    def sampler(self, key: int) -> Sampler:
        sampler, augment = self.input.sampler(self.train.table, key), self.input.spec.augment
        return PartnerSampler(sampler, augment, self._label_groups(), key_of(key, "mix")) if augment.mixes else sampler

    def _label_groups(self) -> Indices:
        """Rows that are labelled for the same tasks and classes. A mix of those is labelled all over, or nowhere."""
        table = self.train.table
        flags = [table[name].to_numpy()[:, None] for name in table.column_names if name.endswith(LABELLED)]
        flags += [array_of(table, name) for name in table.column_names if name.endswith(LABELLED_CLASSES)]
        return np.unique(np.hstack(flags), axis=0, return_inverse=True)[1] if flags else np.zeros(len(table), np.int64)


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
    sample_counts: tuple[int, int]
    """To train on and to validate, as `init` counts them too."""
    shared: InputData | None = None
    """Where other tasks have the same input. Training then reads this, and not `train`."""

    def stored(self) -> dict[str, Any]:
        """What a checkpoint holds of the task, as JSON."""
        return self.task.state_dict() | self.record

    @property
    def input_data(self) -> InputData:
        return self.shared or InputData(self.task.input, self.train)

    @property
    def epoch_length(self) -> int:
        return self.task.input.epoch_length(self.train.table)

    def scored_splits(self) -> dict[str, Split]:
        return {"val": self.val} | ({"train_eval": self.train_eval} if self.train_eval else {})
