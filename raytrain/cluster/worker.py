"""The loop on one worker: in a TorchTrainer, or in the calling process."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from raytrain.data.prefetcher import read_here
from raytrain.data.reader import Source
from raytrain.devices import CPU, thread_count, tuned
from raytrain.distributed.context import DistributedContext
from raytrain.engine.job import Job
from raytrain.engine.trainer import Trainer
from raytrain.errors import InputError
from raytrain.folders.control import Control
from raytrain.folders.run import RunFolder
from raytrain.folders.run_writer import RunWriter


@contextlib.contextmanager
def opened_trainer(
    job: Job,
    run: RunFolder,
    attempt_id: str,
    dist: DistributedContext,
    source: Source,
    threads: int | None,
    is_recalled: Callable[[], bool] = bool,
) -> Iterator[Trainer]:
    writer = RunWriter(run, attempt_id, job.recipe, is_recalled) if dist.is_rank_zero else None
    with (
        tuned(dist.device, thread_count(job.recipe, dist.device, threads)),
        writer.opened() if writer else contextlib.nullcontext(),
        contextlib.closing(Trainer(job, dist, source, writer)) as trainer,
    ):
        yield trainer


def local_device(gpus: float | None) -> torch.device:
    if gpus and not torch.cuda.is_available():
        raise InputError("cluster.gpus_per_worker asks for a GPU, but this machine has none")
    return torch.device("cuda", torch.cuda.current_device()) if gpus != 0 and torch.cuda.is_available() else CPU


def train_here(job: Job, run: RunFolder, control: Control) -> None:
    dist = DistributedContext(local_device(job.recipe.cluster.gpus_per_worker))
    with opened_trainer(job, run, control.new_attempt(), dist, read_here, None, control.stopping.is_set) as trainer:
        trainer.run()
