"""What happens to an input's training batch between its upload and the model."""

from torch import Tensor

from raytrain.data.batch import Batch
from raytrain.data.columns import column_of, task_view
from raytrain.engine.job import Job
from raytrain.models.multitask import CACHED_FEATURES, MultiTaskModel
from raytrain.plan.samplers import TABLE_ROWS
from raytrain.plan.schedules import value_at


class TrainTransform:
    def __init__(self, job: Job, name: str, model: MultiTaskModel) -> None:
        data = job.inputs[name]
        self.input, self.tasks = data.input, {task: job.tasks[task] for task in job.recipe.tasks_by_input()[name]}
        fields = data.train.fields(self.input.geometry)
        self._augment = self.input.train_transform(model.backbone, fields, model.device)
        self.cached_features: Tensor | None = None
        """A frozen encoder's pooled vectors of every training row, which then take the place of pixels."""
        self.cached_columns: Batch = {}
        """The file columns of every training row, if they stay on the device."""

    def __call__(self, batch: Batch, step: int) -> Batch:
        rows = batch[TABLE_ROWS]
        if self.cached_features is None:
            for name, column in self.cached_columns.items():
                batch = batch | {name: column.index_select(0, rows.flatten()).unflatten(0, rows.shape)}
            batch = self._augment(batch, value_at(self.input.spec.resolution, step))
        else:
            features = self.cached_features[rows.reshape(len(rows), -1)]  # samples x rows x image columns x channels
            batch = batch | {CACHED_FEATURES: features.transpose(1, 2).flatten(0, 2)}
        for name, task in self.tasks.items():
            if task.input is self.input:
                return task.augmented(batch)
            mended = task.augmented(task_view(batch, name))
            batch = batch | {column_of(name, key): mended[key] for key in mended if mended[key] is not batch.get(key)}
        return batch
