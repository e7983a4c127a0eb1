"""Takes a few steps that are thrown away, to see what a run will be given and what it will cost."""

import contextlib
import copy
import dataclasses
import os
import resource
import sys
import time
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from raytrain.data.batch import Batch, Uploader
from raytrain.data.prefetcher import read_here
from raytrain.devices import tuned
from raytrain.distributed.context import DistributedContext
from raytrain.engine.job import Job
from raytrain.engine.streams import Stream
from raytrain.engine.trainer import Trainer
from raytrain.inputs.preprocessing import Inputs
from raytrain.models.multitask import Model
from raytrain.plan.selection import Selection
from raytrain.plan.sharding import group_count
from raytrain.recipe.task_spec import TaskSpec
from raytrain.tasks.base import Task
from raytrain.tasks.sketching import sketch

_SKETCHED, _STEPS_SURVEYED = 12, 1000
_RUNS = {"cpu": 2, "cuda": 4}  # the last is timed; those before choose kernels
_SECONDS_OF_A_LONG_STEP = 5


@dataclass(frozen=True)
class Estimate:
    device: str
    memory: int
    """Bytes that a worker holds at its peak."""
    seconds: float | None
    """Of all steps, without start-up and validation. None if a step would not fit this machine."""


def first_batch(job: Job, model: Model, name: str, count: int) -> Batch:
    """The first samples that training will see, as the model will."""
    stream = Stream(name, job.data[name], job.recipe.seed, DistributedContext(model.device), read_here, 0, 1)
    with contextlib.closing(stream.feed):
        return Inputs(job.tasks[name], model).augmented(Uploader(model.device)(stream.take(count)), 0)


def sketches(job: Job, model: Model) -> dict[str, Image.Image]:
    drawn = {
        name: sketch(task, first_batch(job, model, name, _SKETCHED), model.encoder) for name, task in job.tasks.items()
    }
    return {name: each for name, each in drawn.items() if each}


def estimate(job: Job, model: Model, workers: int, device: torch.device) -> Estimate:
    recipe = job.recipe.model_copy(deep=True, update={"profile": False})
    recipe.gpu.compile, tasks = False, {}
    for name, spec in recipe.tasks.items():
        spec.micro_batch = spec.batch // group_count(spec, workers) if workers > 1 else spec.micro_batch
        tasks[name] = dataclasses.replace(job.data[name], task=_with_spec(job.tasks[name], spec))
    needed = max(
        _kept_per_sample(job, model, name) * (spec.micro_batch or spec.batch) for name, spec in recipe.tasks.items()
    )
    if needed > _memory_of(device) / 2:
        return Estimate(device.type, needed, None)
    job = dataclasses.replace(job, recipe=recipe, data=tasks, first_weights=model.weights())
    with tuned(device), contextlib.closing(Trainer(job, DistributedContext(device), read_here, None)) as trainer:
        steps = np.linspace(0, job.steps - 1, _STEPS_SURVEYED).astype(int)
        kinds = np.unique(Selection(recipe).table(steps), axis=0, return_inverse=True)[1].ravel()
        alike = [steps[kinds == kind] for kind in np.unique(kinds)]
        mean = sum(len(each) * _timed(trainer, int(each[len(each) // 2])) for each in alike) / len(steps)
    if device.type == "cuda":
        return Estimate(device.type, torch.cuda.max_memory_reserved(device), mean * job.steps / workers)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Estimate(device.type, peak, mean * job.steps)  # workers on one machine share its cores


def _with_spec(task: Task, spec: TaskSpec) -> Task:
    changed = copy.copy(task)
    changed.spec = spec
    return changed


def _kept_per_sample(job: Job, model: Model, name: str) -> int:
    """The bytes that a backward pass needs, from a forward pass of two samples."""
    kept: dict[int, int] = {}
    weights = {each.data_ptr() for each in model.weights().values()}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    model.begin(name, training=True)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), torch.random.fork_rng([]):
        model(name, first_batch(job, model, name, 2))
    return sum(size for place, size in kept.items() if place not in weights) // 2


def _memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _timed(trainer: Trainer, step: int) -> float:
    for _ in range(_RUNS[trainer.dist.device.type]):
        started = time.perf_counter()
        trainer.step(step)
        trainer.meters.read()  # waits for the device
        if (seconds := time.perf_counter() - started) > _SECONDS_OF_A_LONG_STEP and trainer.dist.device.type == "cpu":
            break
    return seconds
