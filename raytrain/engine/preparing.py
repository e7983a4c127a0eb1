"""From a recipe to a job. Every mistake that can be found without a cluster is found here."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from raytrain import registry
from raytrain.data.reader import Faults, unreadable
from raytrain.data.samples import Dataset, fingerprint
from raytrain.data.split import Split, cache_bytes
from raytrain.engine.job import Job, TaskData
from raytrain.engine.model import Model
from raytrain.engine.validation import metric_names
from raytrain.engine.warm_start import warm_start
from raytrain.errors import InputError, some, suggest
from raytrain.plan.seeds import key_of
from raytrain.plan.selection import Selection
from raytrain.plan.sharding import group_count, refuse_unshared
from raytrain.recipe.schema import Recipe
from raytrain.recipe.task_spec import TaskSpec
from raytrain.tasks.base import Task

Say = Callable[[str], None]
_RATES = {"adamw": 3e-3, "adam": 3e-3, "sgd": 0.05, "rmsprop": 5e-4}
_WEIGHT_DECAYS = {"adamw": 0.05, "sgd": 1e-4}


def prepare_data(recipe: Recipe, say: Say, known: dict[str, Dataset] | None = None) -> dict[str, TaskData]:
    """`known` remembers the datasets that were read, for the next call."""
    known = {} if known is None else known
    datasets, tasks = {}, {}
    for name, spec in recipe.tasks.items():
        with _naming(f"tasks.{name}"):
            key = spec.data.model_dump_json()
            datasets[name] = known[key] = known.get(key) or spec.data.read()  # type: ignore[attr-defined]
            pa.default_memory_pool().release_unused()  # parsing millions of lines leaves much behind
            tasks[name] = _task(spec, datasets[name])
    budget = int(recipe.cache_gb * 2**30)
    share = min(
        1.0, budget / sum(cache_bytes(len(each.train) + len(each.val), each.decoders()) for each in tasks.values())
    )
    prepared = {}
    for name, spec in recipe.tasks.items():
        with _naming(f"tasks.{name}"):
            data = _with_splits(tasks[name], datasets[name], share, budget)
            if spec.data.skip_unreadable:
                dataset = _without_unreadable(datasets[name], data, say)
                if dataset is not datasets[name]:
                    data = _with_splits(_task(spec, dataset), dataset, share, budget)
            for split in (data.train, data.val):
                _refuse(split.missing())
            prepared[name] = data
    return prepared


def prepare_job(recipe: Recipe, data: dict[str, TaskData], say: Say, resuming: bool = False) -> tuple[Job, Model]:
    """A resume needs no first weights, so it downloads nothing and ignores the warm start."""
    tasks = {name: each.task for name, each in data.items()}
    if recipe.validation.metric not in (known := metric_names(tasks)):
        metric = recipe.validation.metric
        raise InputError(f"validation.metric: no task logs '{metric}'; {suggest(metric, known)}")
    for key, reason in recipe.idle_keys().items():
        say(f"{key} has no effect, because {reason}.")
    with torch.random.fork_rng([]):
        model = Model(recipe, tasks, pretrained=bool(recipe.encoder.pretrained) and not resuming)
    for pattern in recipe.optimizer.multipliers:
        model.matching(pattern, "optimizer.multipliers")
    if not any(model.trainable.values()):
        raise InputError("freeze: the whole model is frozen, which leaves nothing to train")
    if recipe.warm_start and not resuming:
        say(f"Warm start from {recipe.warm_start.source}: {warm_start(model, recipe.warm_start)}")
    elif recipe.warm_start:
        say("This run has a checkpoint, which wins over the warm start.")
    steps = _length(recipe, next(iter(tasks.values())))
    return Job(_with_defaults(recipe, steps, model), steps, data, {} if resuming else model.weights()), model


def refuse_unfit(job: Job, model: Model, workers: int) -> None:
    """Try each task's forward pass at its size and on a group as small as a worker will see."""
    refuse_unshared(job.recipe, workers)
    for name, spec in job.recipe.tasks.items():
        group = spec.batch // group_count(spec, workers)
        model.begin(name, training=True)
        try:
            with torch.no_grad(), torch.random.fork_rng([]):
                model(name, torch.zeros(min(group, 2), 3, *spec.size))
        except (RuntimeError, ValueError, AssertionError) as error:
            advice = "Batch norm needs 2: raise batch or micro_batch" if group == 1 else "Try another size"
            raise InputError(
                f"tasks.{name}: a pass over {group} images of {list(spec.size)} fails: {error}. {advice}"
            ) from error
        finally:
            model.begin(name, training=False)


def fill_caches(data: Mapping[str, TaskData], everything: bool = False) -> None:
    """Decode the splits that fit the cache, or `everything`, and refuse the files that cannot be read."""
    for name, each in data.items():
        with _naming(f"tasks.{name}"):
            found = [
                split.scan(len(split)) for split in (each.train, each.val) if everything or split.capacity == len(split)
            ]
            _refuse(dict(enumerate(why for faults in found for why in faults.values())))


@contextlib.contextmanager
def _naming(key: str) -> Iterator[None]:
    try:
        yield
    except (InputError, OSError) as error:
        raise InputError(f"{key}: {error}") from None


def _refuse(faults: Faults) -> None:
    if faults:
        raise unreadable(faults)


def _task(spec: TaskSpec, dataset: Dataset) -> Task:
    kind = registry.task_class(spec.type)
    if lacking := [column for column in kind.columns if column not in dataset.train.column_names]:
        raise InputError(f"{spec.type} needs each sample's {some(lacking)}, which the format {spec.data.format} lacks")
    if not len(dataset.train):
        raise InputError("there are no readable samples to train on")
    task: Task = kind(spec, dataset)
    return task


def _with_splits(task: Task, dataset: Dataset, cached_share: float, budget: int) -> TaskData:
    train, val = (Split(dataset.root, table, task.decoders(), cached_share, budget) for table in (task.train, task.val))
    task.train, task.val = train.table, val.table
    return TaskData(task, train, val, key_of(fingerprint(train.table), fingerprint(val.table)))


def _without_unreadable(dataset: Dataset, data: TaskData, say: Say) -> Dataset:
    """Unreadable samples leave before the plan is made, so that skipping them cannot depend on timing."""
    for split in (data.train, data.val):
        if faults := split.scan(len(split)):
            say("\n  ".join([f"Skipping {len(faults)} unreadable files:", *faults.values()]))
            bad = split.table["image"].take(np.array(list(faults))).combine_chunks()
            train, val = (
                each and each.filter(pc.invert(pc.is_in(each["image"], bad))) for each in (dataset.train, dataset.val)
            )
            dataset = dataclasses.replace(dataset, train=train, val=val)
    return dataset


def _length(recipe: Recipe, first: Task) -> int:
    selection = Selection(recipe)
    return recipe.steps or selection.steps_until(math.ceil((recipe.epochs or 0) * len(first.train) / first.spec.batch))


def _with_defaults(recipe: Recipe, steps: int, model: Model) -> Recipe:
    """Fill in the defaults that depend on the length or the encoder."""
    recipe = recipe.model_copy(deep=True)
    optimizer, every = recipe.optimizer, recipe.every
    if optimizer.lr is None:
        has_batch_norm = any(isinstance(each, torch.nn.BatchNorm2d) for each in model.encoder.network.modules())
        optimizer.lr = _RATES[optimizer.type] / (1 if has_batch_norm else 10)
    if optimizer.weight_decay is None:
        optimizer.weight_decay = _WEIGHT_DECAYS.get(optimizer.type, 0.0)
    every.validation = every.validation or max(200, steps // 10)
    every.checkpoint = every.checkpoint or every.validation
    return recipe
