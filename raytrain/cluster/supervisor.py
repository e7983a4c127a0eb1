"""Keeps a run on workers until it ends: waits for room, replaces lost workers, leaves draining nodes, and grows.

Ray Train can restart and resize by itself, but it treats a bug like a lost machine, resizes without a checkpoint, and
knows nothing of the worker counts that can share a batch.
"""

import contextlib
import time
from collections.abc import Callable, Sequence, Set
from concurrent import futures

import ray
import ray.train
import torch

from raytrain.background import in_background, throttled
from raytrain.cluster import compat, nodes
from raytrain.cluster.reach import within_reach
from raytrain.cluster.resources import Request
from raytrain.cluster.room import SECONDS_FOR_MORE_NODES, Demand, NoRoom, largest_within, steps_between, wait_for_room
from raytrain.cluster.torch_trainer import Assignment, fit
from raytrain.data.prefetcher import WINDOWS_AHEAD
from raytrain.data.ray_source import RaySource
from raytrain.devices import is_exact
from raytrain.engine.job import Job
from raytrain.errors import InputError, TrainingError
from raytrain.folders.control import Control
from raytrain.folders.run import RunFolder

_POLL_SECONDS = 0.25
_SECONDS_FOR_A_NODE_TO_RETURN = 20  # where no autoscaler could bring one
_STORE_FRACTION_FOR_WINDOWS = 0.4


class Supervisor:
    def __init__(
        self,
        job: Job,
        run: RunFolder,
        control: Control,
        request: Request,
        say: Callable[[str], None],
        until: int | None = None,
    ) -> None:
        self.job, self.run, self.control, self.request, self.say, self.until = job, run, control, request, say, until
        self._drains_seen: frozenset[str] = frozenset()
        self._is_drained = False

    def train(self) -> None:
        """Returns when the run is finished, has reached `until`, or was told to stop."""
        restarts = 0
        while not self._is_over() and (workers := self._wait_for_room()):
            saved = self.run.checkpoints.steps()
            self.say(f"Workers: {workers}, on {'GPU' if self.request.gpus else 'CPU'}")
            try:
                self._run_attempt(workers)
            except (ray.train.TrainingFailedError, ray.exceptions.RayActorError) as error:
                worker_failures = getattr(error, "worker_failures", {}).values()
                for failure in (*worker_failures, getattr(error, "controller_failure", None)):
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
        def has_ended(verify: bool) -> bool:
            last = self.run.checkpoints.latest(verify=verify)
            if last is None:
                return False
            return last.state.is_finished(self.job.steps, self.job.recipe.validation) or last.state.step == self.until

        # Checksums take long, and matter here only if a damaged checkpoint would end the run.
        return self.control.is_stopped() or (has_ended(verify=False) and has_ended(verify=True))

    def _run_attempt(self, workers: int) -> None:
        request = self.request
        attempt_id = self.control.new_attempt()
        job = self.job = within_reach(self.job, self.control.attempt_file, self.say)
        spare_cpus = sum(node.cpus for node in nodes.live_nodes()) - workers * request.cpus
        # A task has a window in use and some on their way, and as many again while it is validated.
        window = _STORE_FRACTION_FOR_WINDOWS * nodes.smallest_object_store() / (2 * (1 + WINDOWS_AHEAD) * len(job.data))
        source = RaySource(cpus_per_task=int(spare_cpus >= 1), window_bytes=int(window))
        assignment = Assignment(ray.put(job), job.recipe.python_path, self.run, attempt_id, request, source, self.until)
        exact = is_exact(job.recipe, torch.device("cuda" if request.gpus else "cpu"))
        earlier_groups = nodes.placed_groups().keys()
        training = in_background(lambda: fit(assignment, workers, exact))
        try:
            with contextlib.closing(Demand(request.worker)) as demand:
                growth = _Growth(demand, request.counts, workers, earlier_groups)
                while futures.wait([training], _POLL_SECONDS).not_done:
                    if self.control.stopping.is_set() or self._must_leave() or self._can_grow(growth):
                        compat.set_flag(attempt_id)
                        self.control.pause(attempt_id)
                        break
                training.result()
        finally:
            compat.clear_flag(attempt_id)

    def _can_grow(self, growth: "_Growth") -> bool:
        if can_grow := growth.has_room():
            self.say("There is room for more workers. Saving and growing.")
        return can_grow

    def _must_leave(self) -> bool:
        drains = compat.draining_nodes() - self._drains_seen
        if not drains:
            return False
        self._drains_seen |= drains
        if nodes.current_node_id() in drains:
            self.say("The driver's node is being drained. Saving and stopping.")
            self.control.stop()
        elif any(drains & group_nodes for group_nodes in nodes.placed_groups().values()):
            self.say("A worker's node is being drained. Saving and moving off it.")
            self._is_drained = True
            return True
        return False

    def _wait_for_room(self) -> int:
        """The most workers that there is room for, once there is any; 0 if the run is to stop instead."""
        worker, counts, seconds = self.request.worker, self.request.counts, self.job.recipe.cluster.wait_seconds
        is_stop_file_present = throttled(self.control.is_stopped, self.run.root.poll_seconds(0))

        def is_stopped() -> bool:
            return self.control.stopping.is_set() or is_stop_file_present()

        try:
            return wait_for_room(worker, counts, seconds, self.say, _SECONDS_FOR_A_NODE_TO_RETURN, is_stopped)
        except NoRoom as error:
            if self._is_drained:
                return 0
            raise TrainingError(
                f"after {error.waited:.0f} s the cluster has no room for {worker.times(counts[0])}. "
                f"Add nodes, or continue with fewer: raytrain resume {self.run} --workers 1:{counts[-1]}"
            ) from None


class _Growth:
    """Keeps asking for the larger worker counts while a smaller one trains."""

    def __init__(self, demand: Demand, counts: Sequence[int], workers: int, earlier_groups: Set[str]) -> None:
        self.demand, self.counts, self.workers, self.earlier_groups = demand, counts, workers, earlier_groups
        self._unrequested = steps_between(counts, workers)
        self._best, self._best_since = workers, 0.0

    def has_room(self) -> bool:
        # Before Ray Train has placed these workers, further groups would take their slots.
        if self._unrequested and nodes.placed_groups().keys() - self.earlier_groups:
            self.demand.ask(self._unrequested)
            self._unrequested = []
        best = largest_within(self.counts, self.workers + self.demand.held())
        if best != self._best:
            self._best, self._best_since = best, time.monotonic()
        has_settled = best == self.counts[-1] or time.monotonic() - self._best_since > SECONDS_FOR_MORE_NODES
        return best > self.workers and has_settled
