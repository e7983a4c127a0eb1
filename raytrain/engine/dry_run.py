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

from raytrain.data.batch import Batch, Uploader, select
from raytrain.data.columns import task_view
from raytrain.data.prefetcher import read_here
from raytrain.devices import tuned
from raytrain.distributed.context import DistributedContext
from raytrain.engine.job import Job
from raytrain.engine.preflight import blank_batch
from raytrain.engine.streams import SampleStream
from raytrain.engine.trainer import Trainer
from raytrain.engine.transform import TrainTransform
from raytrain.models.multitask import MultiTaskModel
from raytrain.plan.selection import Selection
from raytrain.plan.sharding import micro_batch_count
from raytrain.tasks.base import LABELLED

_STEPS_SURVEYED = 1000
_RUNS = {"cpu": 2, "cuda": 4}  # the last is timed; those before choose kernels
_SECONDS_OF_A_LONG_STEP = 5


@dataclass(frozen=True)
class Estimate:
    device: str
    memory: int
    """Bytes that a worker holds at its peak."""
    seconds: float | None
    """Of all steps, without start-up and validation. None if a step would not fit this machine."""


def first_batches(job: Job, model: MultiTaskModel, count: int) -> dict[str, Batch]:
    """By task: the first labelled samples that training will see, as the model will."""
    batches, dist = {}, DistributedContext(model.device)
    for name, tasks in job.recipe.tasks_by_input().items():
        stream = SampleStream(name, job.inputs[name], job.recipe.seed, dist, read_here, 0, 1)
        with contextlib.closing(stream.prefetcher):
            batch = TrainTransform(job, name, model)(Uploader(model.device)(stream.take(count * len(tasks))), 0)
        for task in tasks:
            view = task_view(batch, task)
            if len(tasks) > 1:
                is_labelled = view.get(LABELLED, torch.ones(len(view["row"])))
                view = select(view, is_labelled.nonzero()[:count, 0])
            batches[task] = view
    return batches


def estimate(job: Job, model: MultiTaskModel, workers: int, device: torch.device) -> Estimate:
    job = _on_one_worker(job, workers)
    needed = max(_activation_bytes(job, model, name, tasks) for name, tasks in job.recipe.tasks_by_input().items())
    if needed > _memory_of(device) / 2:
        return Estimate(device.type, needed, None)
    job = dataclasses.replace(job, initial_weights=model.state_dict())
    steps = np.linspace(0, job.steps - 1, _STEPS_SURVEYED).astype(int)
    selections = np.unique(Selection(job.recipe).table(steps), axis=0, return_inverse=True)[1].ravel()
    by_selection = [steps[selections == selection] for selection in np.unique(selections)]
    with tuned(device), contextlib.closing(Trainer(job, DistributedContext(device), read_here, None)) as trainer:
        total = sum(len(alike) * _timed(trainer, int(alike[len(alike) // 2])) for alike in by_selection)
    seconds = total / len(steps) * job.steps
    if device.type == "cuda":
        return Estimate(device.type, torch.cuda.max_memory_reserved(device), seconds / workers)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Estimate(device.type, peak, seconds)  # workers on one machine share its cores


def _on_one_worker(job: Job, workers: int) -> Job:
    """A copy in which each worker's shard is a micro-batch."""
    recipe, data = job.recipe.model_copy(deep=True, update={"profile": False}), {}
    recipe.gpu.compile = False
    for name, spec in recipe.tasks.items():
        if workers > 1:
            spec.micro_batch = spec.batch // micro_batch_count(spec, workers)
        task = copy.copy(job.tasks[name])
        task.input = copy.copy(task.input)
        task.input.spec = spec
        data[name] = dataclasses.replace(job.data[name], task=task)
    return dataclasses.replace(job, recipe=recipe, data=data)


def _activation_bytes(job: Job, model: MultiTaskModel, name: str, tasks: list[str]) -> int:
    """What the backward pass of an input's micro-batch needs, from a forward pass of two samples."""
    saved: dict[int, int] = {}
    weights = {tensor.data_ptr() for tensor in model.state_dict().values()}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    batch = TrainTransform(job, name, model)(blank_batch(job.inputs[name], 2), 0)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), torch.random.fork_rng([]):
        model.train().use_norm_stats(tasks)(batch, tasks)
    spec = job.recipe.tasks[tasks[0]]
    return (
        sum(size for address, size in saved.items() if address not in weights) // 2 * (spec.micro_batch or spec.batch)
    )


def _memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _timed(trainer: Trainer, step: int) -> float:
    device = trainer.dist.device.type
    for _ in range(_RUNS[device]):
        started = time.perf_counter()
        trainer.step(step)
        trainer.step.meters.state_dict()  # waits for the device
        seconds = time.perf_counter() - started
        if device == "cpu" and seconds > _SECONDS_OF_A_LONG_STEP:
            break
    return seconds
