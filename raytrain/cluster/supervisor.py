"""Keeps a run on workers until it ends: waits for room, replaces lost workers, leaves draining nodes, and grows.

Ray Train can restart and resize by itself, but it treats a bug like a lost machine, resizes without a checkpoint, and
knows nothing of the worker counts that can share a batch.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent import futures

import ray
import ray.train
import torch
from ray.autoscaler.sdk import request_resources

from raytrain.cluster import nodes
from raytrain.cluster.reach import within_reach
from raytrain.cluster.resources import Request
from raytrain.cluster.torch_trainer import Assignment, fit
from raytrain.data.feed import WINDOWS_AHEAD
from raytrain.data.ray_source import RaySource
from raytrain.engine.job import Job
from raytrain.engine.machine import is_exact
from raytrain.errors import InputError, TrainingError
from raytrain.tracking.background import in_background
from raytrain.tracking.control import Control
from raytrain.tracking.run_folder import RunFolder

_POLL_SECONDS = 0.5
_SECONDS_BEFORE_WAITING_IS_TOLD = 3
_SECONDS_FOR_A_NODE_TO_RETURN = 20  # where no autoscaler could bring one
_POLLS_BEFORE_GROWING = 10
_STORE_SHARE_FOR_WINDOWS = 0.4


class Supervisor:
    def __init__(
        self, job: Job, run: RunFolder, request: Request, say: Callable[[str], None], until: int | None = None
    ) -> None:
        self.job, self.run, self.request, self.say, self.until = job, run, request, say, until
        self.control = Control(run)
        self._drains_seen: set[str] = set()
        self._is_drained = False
        self._polls_with_room = 0

    def train(self) -> None:
        """Returns when the run is finished, has reached `until`, or was told to stop."""
        with _asking_autoscaler(self.request):
            self._take_turns()

    def _take_turns(self) -> None:
        restarts = 0
        while not self._is_over() and (workers := self._wait_for_room()):
            saved = self.run.checkpoints.steps()
            self.say(f"Workers: {workers}, on {'GPU' if self.request.gpus else 'CPU'}")
            try:
                self._take_turn(workers)
            except (ray.train.TrainingFailedError, ray.exceptions.RayActorError) as error:
                for failure in getattr(error, "worker_failures", {}).values():
                    if isinstance(failure, InputError | TrainingError):
                        raise failure from None
                print(error)  # into Ray's log
                now_saved = self.run.checkpoints.steps()
                restarts = restarts + 1 if now_saved == saved else 1
                if restarts > self.job.recipe.cluster.max_restarts:
                    raise TrainingError(
                        f"workers were lost {restarts} times without progress. The last time: {error}"
                    ) from None
                self.say(f"A worker was lost. Restarting from step {max(now_saved, default=0)}.")

    def _is_over(self) -> bool:
        def has_arrived(verify: bool) -> bool:
            last, job = self.run.checkpoints.latest(verify=verify), self.job
            return bool(
                last and (last.state.is_finished(job.steps, job.recipe.validation) or last.state.step == self.until)
            )

        # Checksums take long, and matter here only if a damaged checkpoint would end the run.
        return self.control.is_stopped() or (has_arrived(verify=False) and has_arrived(verify=True))

    def _take_turn(self, workers: int) -> None:
        request, turn = self.request, self.control.new_turn()
        job = self.job = within_reach(self.job, self.control.turn_file, self.say)
        spare_cpus = sum(node.cpus for node in nodes.live_nodes()) - workers * request.cpus
        # A task has a window in use and some on their way, and as many again while it is validated.
        window = _STORE_SHARE_FOR_WINDOWS * nodes.smallest_object_store() / (2 * (1 + WINDOWS_AHEAD) * len(job.data))
        source = RaySource(cpus_per_task=int(spare_cpus >= 1), window_bytes=int(window))
        assignment = Assignment(ray.put(job), job.recipe.python_path, self.run, turn, request, source, self.until)
        exact = is_exact(job.recipe, torch.device("cuda" if request.gpus else "cpu"))
        training = in_background(lambda: fit(assignment, workers, exact))
        larger = next((count for count in request.counts if count > workers), None)
        while futures.wait([training], _POLL_SECONDS).not_done:
            if self._must_leave() or (larger and self._can_grow(workers, larger)):
                self.control.pause(turn)
                break
        training.result()

    def _can_grow(self, workers: int, larger: int) -> bool:
        """The room must last, since this team's own places also look free until it has taken them."""
        is_room = (
            self._room(nodes.live_nodes()) >= larger
            and self._room(nodes.live_nodes(free_only=True)) >= larger - workers
        )
        self._polls_with_room = self._polls_with_room + 1 if is_room else 0
        if self._polls_with_room < _POLLS_BEFORE_GROWING:
            return False
        self._polls_with_room = 0
        self.say("There is room for more workers. Saving and growing.")
        return True

    def _room(self, among: list[nodes.Node]) -> int:
        return nodes.capacity(among, self.request.cpus, self.request.gpus)

    def _must_leave(self) -> bool:
        drains = nodes.draining() - self._drains_seen
        if not drains:
            return False
        self._drains_seen |= drains
        groups = [group for group in ray.util.placement_group_table().values() if group["state"] == "CREATED"]
        if nodes.own_node_id() in drains:
            self.say("The driver's node is being drained. Saving and stopping.")
            self.control.stop()
        elif any(node in drains for group in groups for node in group["bundles_to_node_id"].values()):
            self.say("A worker's node is being drained. Saving and moving off it.")
            self._is_drained = True
            return True
        return False

    def _wait_for_room(self) -> int:
        """The most workers that there is room for, once there is any; 0 if the run is to stop instead."""
        counts, started, told = self.request.counts, time.monotonic(), False
        while (room := self._room(nodes.live_nodes(free_only=True))) < counts[0]:
            waited, could_come = time.monotonic() - started, self._room(nodes.largest_cluster()) >= counts[0]
            if waited > _SECONDS_BEFORE_WAITING_IS_TOLD and not told:
                told = True
                self.say(f"Waiting for room for {counts[0]} workers; the cluster has it for {room}.")
            is_hopeless = waited > (
                self.job.recipe.cluster.wait_seconds if could_come else _SECONDS_FOR_A_NODE_TO_RETURN
            )
            if self.control.is_stopped() or (is_hopeless and self._is_drained):
                return 0
            if is_hopeless:
                raise TrainingError(
                    f"after {waited:.0f} s the cluster has room for {room} of {counts[0]} workers. "
                    f"Add nodes, or continue with fewer: raytrain resume {self.run} --workers 1:{counts[-1]}"
                )
            time.sleep(_POLL_SECONDS)
        return max(count for count in counts if count <= room)


@contextlib.contextmanager
def _asking_autoscaler(request: Request) -> Iterator[None]:
    """Ask for a cluster that holds the most workers that the run can use."""
    wanted = min(request.most, nodes.capacity(nodes.largest_cluster(), request.cpus, request.gpus))
    if not nodes.can_autoscale():
        yield
        return
    request_resources(bundles=[{"CPU": request.cpus, "GPU": request.gpus}] * wanted)
    try:
        yield
    finally:
        request_resources(bundles=[])
