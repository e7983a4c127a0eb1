"""Runs the training loop once on Ray Train's workers.

Checkpoints and metrics go straight to the run folder and not through `ray.train.report`, which is a barrier that waits
for the controller's next poll, and whose index of checkpoints is not written atomically.
"""

import functools
import traceback
from dataclasses import dataclass

import ray
import ray.train
import ray.train.torch
import torch
from ray.exceptions import RayError, RayTaskError
from torch import distributed

from raytrain.cluster import compat
from raytrain.cluster.backend import Rendezvous
from raytrain.cluster.resources import Request
from raytrain.cluster.scratch import scratch
from raytrain.cluster.worker import opened_trainer
from raytrain.data.ray_source import RaySource
from raytrain.distributed.context import DistributedContext, PeerLost
from raytrain.errors import InputError, TrainingError
from raytrain.folders.run import RunFolder
from raytrain.host import core_count
from raytrain.recipe.loading import extend_import_path


@dataclass(frozen=True)
class Assignment:
    job: ray.ObjectRef
    python_path: list[str]
    run: RunFolder
    attempt_id: str
    request: Request
    source: RaySource
    until: int | None

    def work(self) -> None:
        """Whatever a restart cannot fix is raised as an `InputError` or a `TrainingError`."""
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
        request = self.request
        context = ray.train.get_context()
        host_group = distributed.new_group(backend="gloo") if request.gpus else None
        device = ray.train.torch.get_device()
        if request.gpus:
            torch.cuda.set_device(device)  # which holds per thread
        dist = DistributedContext(device, context.get_world_rank(), context.get_world_size(), None, host_group)
        threads = min(request.threads, max(1, core_count() // context.get_local_world_size()))
        source = self.source.shared_by(context.get_local_world_size())
        is_recalled = functools.partial(compat.is_flag_set, self.attempt_id)
        with opened_trainer(
            ray.get(self.job), self.run, self.attempt_id, dist, source, threads, is_recalled
        ) as trainer:
            trainer.run(self.until)


def fit(assignment: Assignment, workers: int, exact: bool) -> None:
    """Call it off the main thread, where Ray would take over SIGINT and kill the workers without a checkpoint."""
    request = assignment.request
    # In an exact run the workers' threads can outnumber the cores, and must not spin while they wait.
    env_vars = {"OMP_WAIT_POLICY": "PASSIVE"} if exact and workers > 1 else {}
    with scratch() as folder:
        rendezvous_file = str(folder / "rendezvous") if request.private else None
        compat.lean_torch_trainer()(
            assignment.work,
            torch_config=Rendezvous(request.gpus, rendezvous_file),
            scaling_config=ray.train.ScalingConfig(
                num_workers=workers, use_gpu=bool(request.gpus), resources_per_worker=request.worker.bundle
            ),
            run_config=ray.train.RunConfig(
                name=f"raytrain-{assignment.attempt_id[:8]}",
                storage_path=str(folder),
                failure_config=ray.train.FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
                worker_runtime_env={"env_vars": env_vars},
            ),
        ).fit()
