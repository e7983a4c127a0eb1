"""Asks a cluster for room for workers, and waits for it.

Demand is stated as pending placement groups, which last. `request_resources` has one value per cluster, and Ray Data
overwrites it.
"""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from raytrain.cluster import compat, nodes
from raytrain.cluster.nodes import WorkerSize

SECONDS_FOR_MORE_NODES = 5.0
"""Nodes that were launched together arrive within moments of each other, and each resize costs a restart."""
_POLL_SECONDS, _SECONDS_BEFORE_NOTICE = 0.05, 3.0
_AUTOSCALER_POLL_SECONDS = 1.0
_SECONDS_FOR_VERSION_1_TO_ACT = 20.0  # it gives no refusal, and polls every 5 s


class Demand:
    """Groups of workers. An autoscaler adds nodes for a whole group or not at all."""

    def __init__(self, worker: WorkerSize) -> None:
        self.worker = worker
        self._sizes: dict[Any, int] = {}

    def ask(self, sizes: Iterable[int]) -> None:
        import ray

        for size in sizes:
            self._sizes[ray.util.placement_group([self.worker.bundle] * size)] = size

    def held(self) -> int:
        """The workers that there is room for."""
        import ray

        table = ray.util.placement_group_table
        return sum(size for group, size in self._sizes.items() if table(group)["state"] == "CREATED")

    def is_refused_by(self, autoscaler: compat.Autoscaler) -> bool:
        return all(group.id.hex() in autoscaler.refused_groups for group in self._sizes)

    def close(self) -> None:
        import ray

        while self._sizes:
            ray.util.remove_placement_group(self._sizes.popitem()[0])


@dataclass(frozen=True)
class NoRoom(Exception):
    waited: float
    is_hopeless: bool
    """The cluster is too small and cannot grow, as opposed to busy or slow."""


def steps_between(counts: Iterable[int], start: int = 0) -> list[int]:
    """The sizes of the groups that lead from `start` workers through each larger count."""
    return [later - earlier for earlier, later in itertools.pairwise([start, *(n for n in counts if n > start)])]


def largest_within(counts: Sequence[int], room: int) -> int:
    """Or else the smallest."""
    return max((count for count in counts if count <= room), default=counts[0])


def wait_for_room(
    worker: WorkerSize,
    counts: Sequence[int],
    seconds: float,
    say: Callable[[str], None],
    hopeless_seconds: float = 0.0,
    is_stopped: Callable[[], bool] = bool,
) -> int:
    """The largest of `counts` that there is room for, once there is room for any; 0 if stopped before."""
    min_workers, group_sizes = counts[0], steps_between(counts)
    started = time.monotonic()
    outlook, announced = _Outlook(min_workers), False
    with contextlib.closing(Demand(worker)) as demand:
        # A smaller group could take the first one's slots.
        demand.ask(size for size in group_sizes if size >= min_workers)
        while not demand.held():
            time.sleep(_POLL_SECONDS)
            waited = time.monotonic() - started
            if is_stopped():
                return 0
            hopeless_for = outlook.hopeless_for(demand)
            if hopeless_for > hopeless_seconds or waited > seconds:
                raise NoRoom(waited, hopeless_for > 0)
            if waited > _SECONDS_BEFORE_NOTICE and not announced:
                announced = True
                remedy = _remedy(worker, min_workers)
                say(f"Waiting up to {seconds:.0f} s for room for {worker.times(min_workers)}. {remedy}")
        demand.ask(size for size in group_sizes if size < min_workers)
        # More may follow: nodes that are starting, and the slots that earlier workers are just leaving.
        possible = counts[-1] if compat.autoscaler().is_launching else nodes.capacity(nodes.live_nodes(), worker)
        deadline = time.monotonic() + SECONDS_FOR_MORE_NODES
        while (room := demand.held()) < largest_within(counts, possible) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
    return largest_within(counts, room)


def _remedy(worker: WorkerSize, least: int) -> str:
    if nodes.capacity(nodes.live_nodes(), worker) >= least:
        return "Other work holds the cluster's nodes."
    other_way = " If this cluster is to have no GPUs, set cluster.gpus_per_worker=0." if worker.gpus else ""
    return f"Nodes have been asked for; `ray status` shows their progress.{other_way}"


class _Outlook:
    """Whether waiting can help."""

    def __init__(self, least: int) -> None:
        self.least = least
        self._hoped_at = self._launched_at = time.monotonic()
        self._polled_at, self._is_hopeless = 0.0, False

    def hopeless_for(self, demand: Demand) -> float:
        now = time.monotonic()
        if now - self._polled_at > _AUTOSCALER_POLL_SECONDS:
            self._polled_at = now
            self._is_hopeless = self._cannot_come(demand, now)
        if not self._is_hopeless:
            self._hoped_at = now
        return now - self._hoped_at

    def _cannot_come(self, demand: Demand, now: float) -> bool:
        if nodes.capacity(nodes.live_nodes(), demand.worker) >= self.least:
            return False
        autoscaler = compat.autoscaler()
        if autoscaler.is_absent:
            return True
        # An autoscaler also refuses what would fit once other work has ended.
        if autoscaler.is_launching or nodes.is_in_use("GPU" if demand.worker.gpus else "CPU"):
            self._launched_at = now
            return False
        if autoscaler.is_version_1:
            return now - self._launched_at > _SECONDS_FOR_VERSION_1_TO_ACT
        return demand.is_refused_by(autoscaler)
