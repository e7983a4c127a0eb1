"""From a recipe to a job. Every mistake that can be found without a cluster is found here."""

import copy
import math
import statistics
from collections.abc import Mapping
from fractions import Fraction

import numpy as np
import torch

from raytrain.data.augment import DRAWS
from raytrain.data.batch import Batch, Uploader
from raytrain.data.columns import task_view
from raytrain.devices import CPU
from raytrain.engine import feature_cache
from raytrain.engine.job import Job
from raytrain.engine.transform import TrainTransform
from raytrain.errors import InputError, some
from raytrain.evaluation import metrics
from raytrain.models.multitask import MultiTaskModel
from raytrain.models.warm_start import warm_start
from raytrain.plan.samplers import TABLE_ROWS, described
from raytrain.plan.selection import Selection
from raytrain.plan.sharding import micro_batch_count, refuse_unshared, sharing_counts
from raytrain.recipe.fields import passes_in
from raytrain.recipe.schema import Recipe
from raytrain.recipe.updating import RATES, WEIGHT_DECAYS
from raytrain.splits.datasets import Say
from raytrain.splits.task_data import InputData, TaskData
from raytrain.tasks.base import Outputs, Task

# Samples per worker. A loss that compares samples suffers sooner when they are normalised apart.
_MIN_FOR_BATCH_NORM, _MIN_IF_COMPARED = 32, 64


def prepare_job(
    recipe: Recipe, data: dict[str, TaskData], say: Say, resuming: bool = False
) -> tuple[Job, MultiTaskModel]:
    """A resume needs no initial weights, so it downloads nothing and ignores the warm start."""
    tasks = {name: data[name].task for name in data}
    mode = metrics.deciding_direction(recipe.validation.metric, recipe.validation.mode, tasks)
    if not resuming:
        metrics.refuse_undirected_headlines(tasks)
    for key, reason in recipe.idle_keys().items():
        say(f"{key} has no effect, because {reason}.")
    with torch.random.fork_rng([]):
        model = MultiTaskModel(recipe, tasks, pretrained=bool(recipe.encoder.pretrained) and not resuming)
    model.place(CPU).freeze(recipe.freeze)
    for key in ("multipliers", "penalties"):
        for pattern in getattr(recipe.optimizer, key):
            model.matching(pattern, f"optimizer.{key}")
    if not model.trainable_parameters(model.parts):
        raise InputError("freeze: the whole model is frozen, which leaves nothing to train")
    if recipe.warm_start and not resuming:
        say(f"Warm start from {recipe.warm_start.source}: {warm_start(model, recipe.warm_start)}")
    elif recipe.warm_start:
        say("This run has a checkpoint, which wins over the warm start.")
    elif not resuming:
        _refuse_untrained(tasks)
    first_input = next(iter(data.values())).input_data
    steps = recipe.steps or _steps_in(recipe, first_input, recipe.epochs or 0)
    caching = [
        name
        for name, heads in recipe.tasks_by_input().items()
        if feature_cache.applies(recipe, heads, data[heads[0]].input_data, model)
    ]
    resolved = _with_defaults(recipe, steps, model, first_input)
    resolved.validation.mode = mode
    return Job(resolved, steps, data, {} if resuming else model.state_dict(), caching), model


def _refuse_untrained(tasks: Mapping[str, Task]) -> None:
    for name, task in tasks.items():
        if needed := [module for module, is_needed in task.spec.frozen_modules.items() if is_needed]:
            raise InputError(
                f"tasks.{name}: this trains through {' and '.join(needed)} without changing them, so an earlier stage "
                "must have trained them. Train the stages in order, or name weights with warm_start"
            )


def harmless_counts(job: Job, model: MultiTaskModel) -> list[int]:
    """The worker counts that share every batch, and leave each worker's batch norm enough samples."""
    limits = [
        max(1, task.spec.batch // (_MIN_IF_COMPARED if task.gathered else _MIN_FOR_BATCH_NORM))
        for name, task in job.tasks.items()
        if not task.spec.micro_batch and model.trains_batch_norm(name)
    ]
    most = min(limits, default=math.inf)
    return [count for count in sharing_counts(job.recipe) if count <= most]


def blank_batch(data: InputData, count: int) -> Batch:
    """The first training samples, with black pixels, so that no file is read."""
    sampler = data.sampler(0)
    return Uploader(CPU)(data.train.blank(described(sampler, np.arange(count)))) | {"draws": torch.zeros(count, DRAWS)}


@torch.no_grad()
def refuse_unfit(job: Job, model: MultiTaskModel, workers: int) -> None:
    """Try each input's forward pass at its sizes, and on a micro-batch as small as a worker will see."""
    refuse_unshared(job.recipe, workers)
    for name, tasks in job.recipe.tasks_by_input().items():
        spec, transform = job.recipe.tasks[tasks[0]], TrainTransform(job, name, model)
        micro_batch = spec.batch // micro_batch_count(spec, workers)
        blank = blank_batch(job.inputs[name], min(micro_batch, 2))
        try:
            with torch.random.fork_rng([]):
                for step in spec.resolution if isinstance(spec.resolution, dict) else [0]:
                    batch = transform(blank, step)
                    outputs = model.train().use_norm_stats(tasks)(batch, tasks)
                if spec.crop or spec.resolution != 1:
                    model.eval()(transform.input.eval_transform(model.backbone, CPU)(blank), tasks)
                for task in tasks:
                    _refuse_missing_target(task, job.tasks[task], outputs[task], task_view(batch, task))
        except (RuntimeError, ValueError, AssertionError) as error:
            advice = "Try another size, crop or resolution"
            if micro_batch == 1:
                advice = "Batch norm needs 2: raise batch or micro_batch"
            raise InputError(
                f"{job.recipe.input_key(tasks[0])}: a pass over {micro_batch} images of {list(spec.size)} fails: "
                f"{error}. {advice}"
            ) from error


def _refuse_missing_target(name: str, task: Task, outputs: Outputs, batch: Batch) -> None:
    try:
        copy.copy(task).losses(outputs, batch)
    except KeyError as error:
        columns = [key for key in batch if key not in ("draws", TABLE_ROWS)]
        raise InputError(
            f"tasks.{name}: its losses ask for {error}, but the batch has {some(columns, 20)} and the head gives "
            f"{some(list(outputs), 20)}. Only files and numbers reach a batch: turn text into numbers in its `table`"
        ) from error
    except Exception:  # blank samples may upset a sound loss in other ways
        return


def _steps_in(recipe: Recipe, first_input: InputData, epochs: float | Fraction) -> int:
    batches = epochs * first_input.epoch_length / first_input.input.spec.batch
    return Selection(recipe).steps_until(math.ceil(batches))


def _with_defaults(recipe: Recipe, steps: int, model: MultiTaskModel, first_input: InputData) -> Recipe:
    """Fill in the defaults that depend on the length or the encoder."""
    recipe = recipe.model_copy(deep=True)
    shared, every = recipe.optimizer, recipe.every
    has_batch_norm = any(isinstance(layer, torch.nn.BatchNorm2d) for layer in model.encoder.modules())
    lr_divisor = 10 if model.trainable_parameters(["encoder"]) and not has_batch_norm else 1
    if shared.lr is None:
        of_types = statistics.geometric_mean(task.defaults.lr for task in recipe.tasks.values())
        shared.lr = (float(f"{of_types:.2g}") if shared.type in ("adamw", "adam") else RATES[shared.type]) / lr_divisor
    for optimizer in (task.optimizer for task in recipe.tasks.values()):
        if optimizer and optimizer.type and optimizer.type != shared.type:  # one type's defaults do not suit another
            optimizer.lr = RATES[optimizer.type] / lr_divisor if optimizer.lr is None else optimizer.lr
            if optimizer.weight_decay is None:
                given = shared.weight_decay
                optimizer.weight_decay = WEIGHT_DECAYS[optimizer.type] if given is None else given
    if shared.weight_decay is None:
        shared.weight_decay = WEIGHT_DECAYS[shared.type]
    for key, cadence in every:
        if isinstance(cadence, str):
            setattr(every, key, _steps_in(recipe, first_input, passes_in(cadence)))
    every.validation = every.validation or max(200, steps // 10)
    every.checkpoint = every.checkpoint or every.validation
    return recipe
