"""What happens to a task's batch between its upload and the model."""

from raytrain.data.augment import Augmenter
from raytrain.data.device import Batch
from raytrain.engine.model import Model
from raytrain.plan.schedules import value_at
from raytrain.tasks.base import Task


class Inputs:
    def __init__(self, task: Task, model: Model) -> None:
        self.task, self._normalize = task, task.normalizer(model.encoder)
        self._augment = Augmenter(task.spec, task.geometry, self._normalize, model.device)

    def augmented(self, batch: Batch, step: int) -> Batch:
        return self.task.augmented(self._augment(batch, value_at(self.task.spec.resolution, step)))

    def plain(self, batch: Batch) -> Batch:
        return batch | {"image": self._normalize(batch["image"])}
