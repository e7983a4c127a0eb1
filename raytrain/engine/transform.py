"""What happens to an input's training batch between its upload and the model."""

from torch import Tensor

from raytrain.data.batch import Batch
from raytrain.data.columns import column_of, task_view
from raytrain.data.mixing import Mix
from raytrain.engine.job import Job
from raytrain.models.multitask import CACHED_FEATURES, MultiTaskModel
from raytrain.plan.samplers import TABLE_ROWS
from raytrain.plan.schedules import value_at


class TrainTransform:
    def __init__(self, job: Job, name: str, model: MultiTaskModel) -> None:
        data = job.inputs[name]
        self.input, self.tasks = data.input, {task: job.tasks[task] for task in job.recipe.tasks_by_input()[name]}
        self._fields = data.train.fields(self.input.geometry)
        self._augment = self.input.train_transform(model.backbone, self._fields, model.device)
        self._last_mixed_step = self.input.spec.augment.mix_until * job.steps
        self.cached_features: Tensor | None = None
        """A frozen encoder's pooled vectors of every training row, which then take the place of pixels."""
        self.cached_columns: Batch = {}
        """The file columns of every training row, if they stay on the device."""

    def __call__(self, batch: Batch, step: int) -> Batch:
        rows = batch[TABLE_ROWS]
        if self.cached_features is None:
            for name, column in self.cached_columns.items():
                batch = batch | {name: column.index_select(0, rows.flatten()).unflatten(0, rows.shape)}
            if self.input.spec.augment.mixes:
                batch = self._mixed(batch, step)
            batch = self._augment(batch, self.settings_at(step)[0])
        else:
            features = self.cached_features[rows.reshape(len(rows), -1)]  # samples x rows x image columns x channels
            batch = batch | {CACHED_FEATURES: features.transpose(1, 2).flatten(0, 2)}
        for name, task in self.tasks.items():
            if task.input is self.input:
                return task.augmented(batch)
            mended = task.augmented(task_view(batch, name))
            batch = batch | {column_of(name, key): mended[key] for key in mended if mended[key] is not batch.get(key)}
        return batch

    def settings_at(self, step: int) -> tuple[float, bool]:
        """All that depends on the step: the resolution, and whether images are mixed."""
        spec = self.input.spec
        return value_at(spec.resolution, step), spec.augment.mixes and step < self._last_mixed_step

    def _mixed(self, by_image: Batch, step: int) -> Batch:
        batch = by_image | {name: by_image[name][:, 0] for name in self._fields if name != "row"}
        if not self.settings_at(step)[1]:
            return batch
        mix = Mix(by_image, may_blend=self.input.spec.augment.mixup > 0)
        batch["image"] = mix.images(by_image["image"])
        batch |= {name: mix.masks(by_image[name]) for name, field in self._fields.items() if field.geometry == "mask"}
        for name, task in self.tasks.items():
            targets = task.mixed(task_view(by_image, name), mix)
            batch |= {key if task.input is self.input else column_of(name, key): targets[key] for key in targets}
        return batch
