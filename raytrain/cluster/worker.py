"""The loop on one worker: in a TorchTrainer, or in the calling process."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from raytrain.data.feed import read_here
from raytrain.data.reader import Source
from raytrain.engine.job import Job
from raytrain.engine.loop import Trainer
from raytrain.engine.machine import thread_count, tuned
from raytrain.engine.team import Team
from raytrain.errors import InputError
from raytrain.tracking.control import Control
from raytrain.tracking.journal import FolderJournal
from raytrain.tracking.run_folder import RunFolder


@contextlib.contextmanager
def opened_trainer(
    job: Job,
    run: RunFolder,
    turn: str,
    team: Team,
    source: Source,
    threads: int | None,
    is_recalled: Callable[[], bool] = bool,
) -> Iterator[Trainer]:
    journal = FolderJournal(run, turn, job.recipe, is_recalled) if team.is_leader else None
    with (
        tuned(team.device, thread_count(job.recipe, team.device, threads)),
        journal.opened() if journal else contextlib.nullcontext(),
        contextlib.closing(Trainer(job, team, source, journal)) as trainer,
    ):
        yield trainer


def own_device(gpus: float | None) -> torch.device:
    if gpus and not torch.cuda.is_available():
        raise InputError("cluster.gpus_per_worker asks for a GPU, but this machine has none")
    return (
        torch.device("cuda", torch.cuda.current_device())
        if gpus != 0 and torch.cuda.is_available()
        else torch.device("cpu")
    )


def train_here(job: Job, run: RunFolder, control: Control) -> None:
    team = Team(own_device(job.recipe.cluster.gpus_per_worker))
    with opened_trainer(job, run, control.new_turn(), team, read_here, None, control.stopping.is_set) as trainer:
        trainer.run()
