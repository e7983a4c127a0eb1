"""From a recipe to a job. Every mistake that can be found without a cluster is found here."""

import math
from collections.abc import Mapping
from fractions import Fraction

import numpy as np
import torch

from raytrain.data.augment import DRAWS
from raytrain.data.batch import Uploader
from raytrain.engine.feature_cache import reuses_features
from raytrain.engine.job import Job, TaskData
from raytrain.errors import InputError
from raytrain.evaluation import metrics
from raytrain.inputs.preprocessing import Inputs
from raytrain.models.multitask import Model
from raytrain.models.warm_start import warm_start
from raytrain.plan.samplers import described
from raytrain.plan.selection import Selection
from raytrain.plan.sharding import group_count, refuse_unshared, sharing_counts
from raytrain.recipe.fields import passes_in
from raytrain.recipe.schema import Recipe
from raytrain.recipe.updating import RATES, WEIGHT_DECAYS
from raytrain.splits.datasets import Say
from raytrain.tasks.base import Task

# Samples per worker. A loss that compares samples suffers sooner when they are normalised apart.
_LEAST_FOR_BATCH_NORM, _LEAST_IF_COMPARED = 32, 64


def prepare_job(recipe: Recipe, data: dict[str, TaskData], say: Say, resuming: bool = False) -> tuple[Job, Model]:
    """A resume needs no first weights, so it downloads nothing and ignores the warm start."""
    tasks = {name: each.task for name, each in data.items()}
    mode = metrics.deciding_direction(recipe.validation.metric, recipe.validation.mode, tasks)
    if not resuming:
        metrics.refuse_undirected_headlines(tasks)
    for key, reason in recipe.idle_keys().items():
        say(f"{key} has no effect, because {reason}.")
    with torch.random.fork_rng([]):
        model = Model(recipe, tasks, pretrained=bool(recipe.encoder.pretrained) and not resuming)
    for key in ("multipliers", "penalties"):
        for pattern in getattr(recipe.optimizer, key):
            model.matching(pattern, f"optimizer.{key}")
    if not any(model.trainable.values()):
        raise InputError("freeze: the whole model is frozen, which leaves nothing to train")
    if recipe.warm_start and not resuming:
        say(f"Warm start from {recipe.warm_start.source}: {warm_start(model, recipe.warm_start)}")
    elif recipe.warm_start:
        say("This run has a checkpoint, which wins over the warm start.")
    elif not resuming:
        _refuse_untrained(tasks)
    first = next(iter(data.values()))
    steps = recipe.steps or _steps_in(recipe, first, recipe.epochs or 0)
    reusing = [name for name, each in data.items() if reuses_features(recipe, name, each, model)]
    resolved = _with_defaults(recipe, steps, model, first)
    resolved.validation.mode = mode
    return Job(resolved, steps, data, {} if resuming else model.weights(), reusing), model


def _refuse_untrained(tasks: Mapping[str, Task]) -> None:
    for name, task in tasks.items():
        if needed := [module for module, is_needed in task.frozen().items() if is_needed]:
            raise InputError(
                f"tasks.{name}: this trains through {' and '.join(needed)} without changing them, so an earlier stage "
                "must have trained them. Train the stages in order, or name weights with warm_start"
            )


def harmless_counts(job: Job, model: Model) -> list[int]:
    """The worker counts that share every batch, and leave each worker's batch norm enough samples."""
    limits = [
        max(1, task.spec.batch // (_LEAST_IF_COMPARED if task.gathered else _LEAST_FOR_BATCH_NORM))
        for name, task in job.tasks.items()
        if not task.spec.micro_batch and model.trains_batch_norm(name)
    ]
    most = min(limits, default=math.inf)
    return [count for count in sharing_counts(job.recipe) if count <= most]


def refuse_unfit(job: Job, model: Model, workers: int) -> None:
    """Try each task's forward pass at its size and on a group as small as a worker will see."""
    refuse_unshared(job.recipe, workers)
    for name, spec in job.recipe.tasks.items():
        group = spec.batch // group_count(spec, workers)
        task, split, count = job.tasks[name], job.data[name].train, min(group, 2)
        inputs, block = Inputs(task, model), split.blank(described(task.order(split.table, 0), np.arange(count)))
        batch = Uploader(model.device)(block) | {"draws": torch.zeros(count, DRAWS)}
        model.begin(name, training=True)
        try:
            with torch.no_grad(), torch.random.fork_rng([]):
                for step in spec.resolution if isinstance(spec.resolution, dict) else [0]:
                    model(name, inputs.augmented(batch, step))
                if spec.crop or spec.resolution != 1:
                    model.begin(name, training=False)
                    model(name, inputs.plain(batch))
        except (RuntimeError, ValueError, AssertionError) as error:
            advice = (
                "Batch norm needs 2: raise batch or micro_batch"
                if group == 1
                else "Try another size, crop or resolution"
            )
            raise InputError(
                f"tasks.{name}: a pass over {group} images of {list(spec.size)} fails: {error}. {advice}"
            ) from error
        finally:
            model.begin(name, training=False)


def _steps_in(recipe: Recipe, first: TaskData, passes: float | Fraction) -> int:
    """The steps of so many passes over the first task's data."""
    batches = passes * first.epoch_length / first.task.spec.batch
    return Selection(recipe).steps_until(math.ceil(batches))


def _with_defaults(recipe: Recipe, steps: int, model: Model, first: TaskData) -> Recipe:
    """Fill in the defaults that depend on the length or the encoder."""
    recipe = recipe.model_copy(deep=True)
    optimizer, every = recipe.optimizer, recipe.every
    trained = model.parts["encoder"] if model.trainable["encoder"] else None  # heads alone take the higher rate
    has_batch_norm = not trained or any(isinstance(each, torch.nn.BatchNorm2d) for each in trained.modules())
    divisor = 1 if has_batch_norm else 10
    optimizer.lr = RATES[optimizer.type] / divisor if optimizer.lr is None else optimizer.lr
    for own in (task.optimizer for task in recipe.tasks.values()):
        if own and own.type and own.type != optimizer.type:  # one rule's rate and decay do not suit another
            own.lr = RATES[own.type] / divisor if own.lr is None else own.lr
            if own.weight_decay is None:
                own.weight_decay = WEIGHT_DECAYS[own.type] if optimizer.weight_decay is None else optimizer.weight_decay
    if optimizer.weight_decay is None:
        optimizer.weight_decay = WEIGHT_DECAYS[optimizer.type]
    for key, cadence in every:
        if isinstance(cadence, str):
            setattr(every, key, _steps_in(recipe, first, passes_in(cadence)))
    every.validation = every.validation or max(200, steps // 10)
    every.checkpoint = every.checkpoint or every.validation
    return recipe
