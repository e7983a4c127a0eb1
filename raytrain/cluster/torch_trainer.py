"""Runs the loop on Ray Train's workers.

Checkpoints and metrics go straight to the run folder and not through `ray.train.report`, which is a barrier that waits
for the controller's next poll, and whose index of checkpoints is not written atomically.
"""

import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray
import ray.train
import ray.train.torch
from torch import distributed

from raytrain.cluster.resources import Request
from raytrain.cluster.worker import opened_trainer
from raytrain.data.ray_source import RaySource
from raytrain.data.split import core_count
from raytrain.engine.job import Job
from raytrain.engine.team import Team
from raytrain.errors import InputError, TrainingError
from raytrain.recipe.loading import extend_import_path
from raytrain.tracking.run_folder import RunFolder


class _Trainer(ray.train.torch.TorchTrainer):
    private = False

    def _create_default_callbacks(self) -> list[Any]:
        # Each of these starts a process. Workers build their own datasets, and a private cluster ends with the run.
        unused = {"DatasetsCallback", *(["PlacementGroupCleanerCallback"] if self.private else [])}
        return [each for each in super()._create_default_callbacks() if type(each).__name__ not in unused]


def train_on_ray(job: Job, run: RunFolder, owner: str, request: Request) -> None:
    config = {
        "job": ray.put(job),
        "python_path": job.recipe.python_path,
        "run": run,
        "owner": owner,
        "request": request,
    }
    scaling = ray.train.ScalingConfig(
        num_workers=request.workers, use_gpu=bool(request.gpus), resources_per_worker={"CPU": request.cpus}
    )
    with tempfile.TemporaryDirectory(prefix="raytrain-") as unused_storage:
        trainer = _Trainer(
            _work,
            train_loop_config=config,
            scaling_config=scaling,
            run_config=ray.train.RunConfig(name=owner, storage_path=unused_storage),
        )
        trainer.private = request.private
        try:
            _off_the_main_thread(trainer.fit)
        except ray.train.WorkerGroupError as error:
            raise _cause(error) from None


def _off_the_main_thread(action: Callable[[], object]) -> None:
    """On the main thread `fit` would take over SIGINT, and kill the workers without a checkpoint."""
    outcome: Future[object] = Future()

    def act() -> None:
        try:
            outcome.set_result(action())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=act, daemon=True).start()
    outcome.result()


def _work(config: dict[str, Any]) -> None:
    extend_import_path(config["python_path"])  # before the job, which may hold the user's classes
    job, request, context = ray.get(config["job"]), config["request"], ray.train.get_context()
    host_group = distributed.new_group(backend="gloo") if request.gpus else None
    team = Team(ray.train.torch.get_device(), context.get_world_rank(), context.get_world_size(), None, host_group)
    threads = min(request.threads, max(1, core_count() // context.get_local_world_size()))
    source = RaySource(request.decode_cpus)
    with opened_trainer(job, config["run"], config["owner"], team, source, threads) as trainer:
        trainer.run()


def _cause(error: ray.train.WorkerGroupError) -> Exception:
    for failure in error.worker_failures.values():
        if isinstance(failure, InputError | TrainingError):
            return failure
    return TrainingError(str(error))
