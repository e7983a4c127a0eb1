"""Runs the loop on Ray Train's workers.

Checkpoints and metrics go straight to the run folder and not through `ray.train.report`, which is a barrier that waits
for the controller's next poll, and whose index of checkpoints is not written atomically.
"""

import tempfile
import traceback
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
import ray.train
import ray.train.torch
import torch
from ray.exceptions import RayError, RayTaskError
from torch import distributed

from raytrain.cluster.resources import Request
from raytrain.cluster.worker import opened_trainer
from raytrain.data.host import core_count
from raytrain.data.ray_source import RaySource
from raytrain.engine.job import Job
from raytrain.engine.machine import is_exact
from raytrain.engine.team import PeerLost, Team
from raytrain.errors import InputError, TrainingError
from raytrain.recipe.loading import extend_import_path
from raytrain.tracking.background import in_background
from raytrain.tracking.run_folder import RunFolder


@dataclass(frozen=True)
class _Assignment:
    job: ray.ObjectRef
    python_path: list[str]
    run: RunFolder
    owner: str
    request: Request
    until: int | None

    def work(self) -> None:
        try:
            self._train()
        except (InputError, TrainingError, PeerLost):
            raise
        except Exception as error:
            if isinstance(error, RayError) and not isinstance(error, RayTaskError):  # the cluster's fault
                raise
            raise TrainingError(f"a worker failed:\n{traceback.format_exc()}") from None

    def _train(self) -> None:
        extend_import_path(self.python_path)  # before the job, which may hold the user's classes
        request, context = self.request, ray.train.get_context()
        host_group = distributed.new_group(backend="gloo") if request.gpus else None
        team = Team(ray.train.torch.get_device(), context.get_world_rank(), context.get_world_size(), None, host_group)
        threads = min(request.threads, max(1, core_count() // context.get_local_world_size()))
        source = RaySource(request.decode_cpus)
        with opened_trainer(ray.get(self.job), self.run, self.owner, team, source, threads) as trainer:
            trainer.run(self.until)


class _Trainer(ray.train.torch.TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        # Each of these starts a process. Workers build their own datasets, and without a dashboard to ask, the
        # cleaner only delays the end by 12 s.
        has_dashboard = ray._private.worker.global_worker.node.webui_url
        unused = {"DatasetsCallback", *([] if has_dashboard else ["PlacementGroupCleanerCallback"])}
        return [each for each in super()._create_default_callbacks() if type(each).__name__ not in unused]


def train_on_ray(
    job: Job, run: RunFolder, owner: str, request: Request, say: Callable[[str], None], until: int | None = None
) -> None:
    """Restarts happen here, because Ray's own would treat a bug like a lost machine."""
    assignment = _Assignment(ray.put(job), job.recipe.python_path, run, owner, request, until)
    restarts, saved = 0, run.checkpoints.steps()
    while True:
        try:
            return _fit(assignment, is_exact(job.recipe, torch.device("cuda" if request.gpus else "cpu")))
        except ray.train.TrainingFailedError as error:
            for failure in getattr(error, "worker_failures", {}).values():
                if isinstance(failure, InputError | TrainingError):
                    raise failure from None
            before, saved = saved, run.checkpoints.steps()
            restarts = restarts + 1 if saved == before else 1
            if restarts > job.recipe.cluster.max_restarts:
                raise TrainingError(
                    f"workers were lost {restarts} times without progress. The last time: {error}"
                ) from None
            say(f"A worker was lost. Restarting from step {max(saved, default=0)}.")


def _fit(assignment: _Assignment, exact: bool) -> None:
    request = assignment.request
    scaling = ray.train.ScalingConfig(
        num_workers=request.workers, use_gpu=bool(request.gpus), resources_per_worker={"CPU": request.cpus}
    )
    # In an exact run the workers' threads can outnumber the cores, and must not spin while they wait.
    variables = {"OMP_WAIT_POLICY": "PASSIVE"} if exact and request.workers > 1 else {}
    with tempfile.TemporaryDirectory(prefix="raytrain-") as unused_storage:
        run_config = ray.train.RunConfig(
            name=f"raytrain-{uuid.uuid4().hex[:8]}",
            storage_path=unused_storage,
            worker_runtime_env={"env_vars": variables},
        )
        trainer = _Trainer(assignment.work, scaling_config=scaling, run_config=run_config)
        # On the main thread `fit` would take over SIGINT, and kill the workers without a checkpoint.
        in_background(trainer.fit).result()
