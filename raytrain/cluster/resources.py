"""How many workers run, and with what. A request that could never be scheduled is refused: Ray would wait for ever."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from raytrain.cluster import compat
from raytrain.cluster.nodes import Node, WorkerSize, capacity, live_nodes
from raytrain.cluster.room import NoRoom, largest_within, wait_for_room
from raytrain.errors import InputError, TrainingError
from raytrain.host import core_count
from raytrain.plan.sharding import usable_counts
from raytrain.recipe.schema import Cluster, Recipe
from raytrain.recipe.sweep import Sweep

Say = Callable[[str], None]
_LOCAL_WORKERS_PER_CORE = 4
_CPUS_PER_GPU_WORKER = 2
_CPU_FRACTION_FOR_WORKERS = 0.75


@dataclass(frozen=True)
class Request:
    counts: tuple[int, ...]
    """The world sizes that may run, ascending."""
    cpus: int
    """Reserved per worker."""
    gpus: float
    threads: int
    private: bool
    """Whether the cluster is one that this process starts."""

    @property
    def most(self) -> int:
        return self.counts[-1]

    @property
    def worker(self) -> WorkerSize:
        return WorkerSize(self.cpus, self.gpus)

    @property
    def private_cpus(self) -> int:
        """The CPUs to declare to Ray. Decoding shares the workers' cores, so it gets CPUs of its own on paper."""
        return self.most + core_count()


@dataclass(frozen=True)
class Trials:
    request: Request
    """Of each trial."""
    concurrency: int
    """On a shared cluster the most, of which as many run as its nodes hold."""

    @property
    def private_cpus(self) -> int:
        decoders = core_count() if self.request.most > 1 else 0  # a one-worker trial reads its data itself
        return self.concurrency * self.request.most + decoders

    def held_by(self, nodes: Sequence[Node]) -> int:
        """Tune does not count a trial's workers, so this does."""
        request = self.request
        for_ray_data = request.most > 1 and not (request.private or request.gpus)
        return min(self.concurrency, max(0, capacity(nodes, request.worker) - for_ray_data) // request.most)


def private_request(recipe: Recipe, counts: Sequence[int] = (), defaults: Sequence[int] = (1,)) -> Request:
    """On this machine. Workers may outnumber the cores, which is how a cluster's run is tried on a laptop.

    `counts` take the place of the recipe's. Where neither gives any, GPUs get the most of `defaults` that they hold.
    """
    spec = recipe.cluster
    cores = core_count()
    gpu_count = torch.cuda.device_count()
    gpus = min(1, gpu_count) if spec.gpus_per_worker is None else spec.gpus_per_worker
    limit = gpu_count * int(1 / gpus) if gpus else _LOCAL_WORKERS_PER_CORE * cores
    where = f"this machine, with {cores} cores and {gpu_count} GPUs,"
    _refuse_above(limit, counts[0] if counts else spec.worker_range()[0], where)
    counts = counts or _recipe_worker_counts(recipe) or [largest_within(defaults, limit if gpus else 1)]
    _refuse_above(limit, counts[0], where)
    workers = largest_within(counts, limit if gpus else cores)
    return Request((workers,), 1, gpus, spec.cpus_per_worker or max(1, cores // workers), private=True)


def shared_request(recipe: Recipe, say: Say, counts: Sequence[int] = (), defaults: Sequence[int] = (1,)) -> Request:
    """On the cluster that Ray is connected to. Returns once that has nodes for the fewest workers, since only they
    tell how large a worker can be."""
    spec = recipe.cluster
    counts = counts or _recipe_worker_counts(recipe)
    gpus = _gpus_per_worker(spec, counts, say)
    smallest = WorkerSize(spec.cpus_per_worker or 1, gpus)
    if not _has_nodes_for(smallest, counts or [1], spec, say):
        nodes = live_nodes()
        cpus = sum(node.cpus for node in nodes)
        gpu_count = sum(node.gpus for node in nodes)
        if compat.autoscaler().is_absent:
            where = f"the cluster, with {cpus:g} CPUs and {gpu_count:g} GPUs and no autoscaler,"
            _refuse_above(capacity(nodes, smallest), min(counts or [1]), where)
        raise InputError(
            f"{smallest.times(min(counts or [1]))} can never be scheduled: the cluster's autoscaler has no such nodes, "
            "or too few. Lower --workers or the keys under `cluster`, or raise the autoscaler's max_workers"
        )
    nodes = live_nodes()
    limit = capacity(nodes, smallest)
    counts = counts or [largest_within(defaults, limit if gpus else 1)]
    cpu_budget = _CPU_FRACTION_FOR_WORKERS * sum(node.cpus for node in nodes) / counts[-1]
    sizes = range(max(1, _CPUS_PER_GPU_WORKER if gpus else int(cpu_budget)), 0, -1)
    fitting = (size for size in sizes if capacity(nodes, WorkerSize(size, gpus)) >= min(limit, counts[-1]))
    cpus_per_worker = spec.cpus_per_worker or next(fitting)
    return Request(tuple(counts), cpus_per_worker, gpus, cpus_per_worker, private=False)


def private_trials(recipe: Recipe, sweep: Sweep) -> Trials:
    gpus = private_request(recipe, [sweep.workers]).gpus
    machine = Node(core_count(), torch.cuda.device_count())
    slots = capacity([machine], WorkerSize(recipe.cluster.cpus_per_worker or 1, gpus))
    concurrency = max(1, min(slots // sweep.workers, _max_concurrency(sweep)))
    together = private_request(recipe, [concurrency * sweep.workers])
    return Trials(dataclasses.replace(together, counts=(sweep.workers,)), concurrency)


def shared_trials(recipe: Recipe, sweep: Sweep, say: Say) -> Trials:
    most = _max_concurrency(sweep)
    together = shared_request(recipe, say, [sweep.workers * trials for trials in doublings(most)])
    return Trials(dataclasses.replace(together, counts=(sweep.workers,)), most)


def doublings(most: int) -> list[int]:
    """1, 2, 4... and `most`: few groups, which can still fill a cluster of any size."""
    return sorted({most, *(1 << power for power in range(most.bit_length()))})


def _max_concurrency(sweep: Sweep) -> int:
    return min(sweep.trial_count, sweep.concurrency or sweep.trial_count)


def _recipe_worker_counts(recipe: Recipe) -> list[int]:
    return usable_counts(recipe, *recipe.cluster.worker_range()) if recipe.cluster.workers else []


def _gpus_per_worker(spec: Cluster, counts: Sequence[int], say: Say) -> float:
    """A cluster's GPU nodes may all be off. Only asking for one tells whether it has any."""
    if spec.gpus_per_worker is not None:
        return spec.gpus_per_worker
    if any(node.gpus for node in live_nodes()) or _has_nodes_for(WorkerSize(1, 1), sorted({1, *counts}), spec, say):
        return 1
    if not compat.autoscaler().is_absent:
        say("The cluster has no GPU, and its autoscaler cannot add one, so the workers use CPUs.")
    return 0


def _has_nodes_for(worker: WorkerSize, counts: Sequence[int], spec: Cluster, say: Say) -> bool:
    """Waits for nodes that can still come."""
    if capacity(live_nodes(), worker) >= counts[0]:
        return True
    if compat.autoscaler().is_absent:
        return False
    try:
        return bool(wait_for_room(worker, counts, spec.wait_seconds, say))
    except NoRoom as error:
        if error.is_hopeless:
            return False
        raise TrainingError(
            f"after {error.waited:.0f} s the cluster has no nodes for {worker.times(counts[0])}. "
            "See `ray status`, or raise cluster.wait_seconds"
        ) from None


def _refuse_above(limit: int, workers: int, where: str) -> None:
    if workers > limit:
        raise InputError(f"{workers} workers can never be scheduled: {where} holds at most {limit}. Lower --workers")
