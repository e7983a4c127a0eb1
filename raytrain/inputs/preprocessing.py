"""What happens to a task's batch between its upload and the model."""

from torch import Tensor

from raytrain.data.batch import Batch
from raytrain.models.multitask import FEATURES, Model
from raytrain.plan.schedules import value_at
from raytrain.tasks.base import Task


class Inputs:
    def __init__(self, task: Task, model: Model) -> None:
        self.task, self._normalize = task, task.normalizer(model.encoder).to(model.device)
        self._augment = task.augmenter(self._normalize, model.device)
        self.features: Tensor | None = None
        """A frozen encoder's features of every training row, which then take the place of pixels."""
        self.pixels: Batch = {}
        """The file columns of every training row, if they stay on the device."""

    def augmented(self, batch: Batch, step: int) -> Batch:
        if self.features is not None:
            stored = self.features[batch.get("members", batch["row"][:, None])]  # samples x members x images x channels
            return self.task.augmented(batch | {FEATURES: stored.transpose(1, 2).flatten(0, 2)})
        rows = batch.get("members", batch["row"])
        batch = batch | {name: _taken(each, rows) for name, each in self.pixels.items()}
        resolution = value_at(self.task.spec.resolution, step)
        return self.task.augmented(self._augment(self.task.gathered_input(batch), resolution))

    def plain(self, batch: Batch) -> Batch:
        batch = self.task.gathered_input(batch)
        return batch | {"image": self._normalize(batch["image"])}


def _taken(pixels: Tensor, rows: Tensor) -> Tensor:
    return pixels.index_select(0, rows.flatten()).unflatten(0, rows.shape)
