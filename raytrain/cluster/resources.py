"""How many workers run, and with what. A request that could never be scheduled is refused: Ray would wait for ever."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import torch

from raytrain.cluster.nodes import Node, capacity, largest_cluster, live_nodes
from raytrain.data.host import core_count
from raytrain.errors import InputError
from raytrain.plan.sharding import usable_counts
from raytrain.recipe.schema import Recipe
from raytrain.recipe.sweep import Sweep

_LOCAL_WORKERS_PER_CORE = 4
_CPUS_PER_GPU_WORKER = 2
_SHARE_NOT_LEFT_FOR_DECODING = 0.75


@dataclass(frozen=True)
class Request:
    counts: tuple[int, ...]
    """The numbers of workers that may run, rising."""
    cpus: int
    """Reserved per worker."""
    gpus: int
    threads: int
    private: bool
    """Whether the cluster is one that this process starts."""

    @property
    def most(self) -> int:
        return self.counts[-1]

    @property
    def private_cpus(self) -> int:
        """The CPUs to declare to Ray. Decoding shares the workers' cores, so it gets CPUs of its own on paper."""
        return self.most + core_count()


@dataclass(frozen=True)
class Trials:
    request: Request
    """Of each trial."""
    concurrency: int

    @property
    def private_cpus(self) -> int:
        decoders = core_count() if self.request.most > 1 else 0  # a one-worker trial reads its data itself
        return self.concurrency * self.request.most + decoders


def private_request(recipe: Recipe, counts: list[int] | None = None) -> Request:
    """On this machine. Workers may outnumber the cores, which is how a cluster's run is tried on a laptop."""
    spec, cores, present = recipe.cluster, core_count(), torch.cuda.device_count()
    gpus, least, most = _wishes(recipe, counts, present, present)
    limit = present if gpus else _LOCAL_WORKERS_PER_CORE * cores
    _refuse_above(limit, least, f"this machine, with {cores} cores and {present} GPUs,")
    counts = counts or usable_counts(recipe, least, min(most, limit))
    workers = max((count for count in counts if count <= (present if gpus else cores)), default=counts[0])
    return Request((workers,), 1, gpus, spec.cpus_per_worker or max(1, cores // workers), private=True)


def shared_request(recipe: Recipe, counts: list[int] | None = None) -> Request:
    """On the cluster that Ray is connected to."""
    spec, nodes, now = recipe.cluster, largest_cluster(), live_nodes()
    cpus, present = sum(node.cpus for node in nodes), int(sum(node.gpus for node in nodes))
    gpus, least, most = _wishes(recipe, counts, present, int(sum(node.gpus for node in now)))
    limit = capacity(nodes, spec.cpus_per_worker or 1, gpus)
    _refuse_above(limit, least, f"the cluster, with at most {cpus:g} CPUs and {present} GPUs,")
    counts = counts or usable_counts(recipe, least, most)  # nodes may yet be added by hand
    _refuse_above(limit, counts[0], f"the cluster, with at most {cpus:g} CPUs and {present} GPUs,")
    workers = max(count for count in counts if count <= limit)
    wanted = (
        _CPUS_PER_GPU_WORKER
        if gpus
        else int(_SHARE_NOT_LEFT_FOR_DECODING * sum(node.cpus for node in now) / counts[-1])
    )
    fitting = (count for count in range(max(1, wanted), 0, -1) if capacity(nodes, count, gpus) >= workers)
    each = spec.cpus_per_worker or next(fitting)
    return Request(tuple(counts), each, gpus, each, private=False)


def private_trials(recipe: Recipe, sweep: Sweep) -> Trials:
    return _trials(recipe, sweep, private_request, [Node(core_count(), torch.cuda.device_count())])


def shared_trials(recipe: Recipe, sweep: Sweep) -> Trials:
    return _trials(recipe, sweep, shared_request, largest_cluster())


def _trials(
    recipe: Recipe, sweep: Sweep, request_for: Callable[[Recipe, list[int]], Request], nodes: list[Node]
) -> Trials:
    """Tune does not count a trial's workers, so all the trials that run at once are requested as one team."""
    one = request_for(recipe, [sweep.workers])
    places = capacity(nodes, recipe.cluster.cpus_per_worker or 1, one.gpus)
    if sweep.workers > 1 and not (one.private or one.gpus):
        places -= 1  # for Ray Data
    concurrency = max(1, min(places // sweep.workers, sweep.trial_count, sweep.concurrency or places))
    together = request_for(recipe, [concurrency * sweep.workers])
    return Trials(dataclasses.replace(together, counts=one.counts), concurrency)


def _wishes(recipe: Recipe, counts: list[int] | None, possible_gpus: int, live_gpus: int) -> tuple[int, int, int]:
    """GPUs per worker, and the fewest and most workers."""
    spec = recipe.cluster
    gpus = min(1, possible_gpus) if spec.gpus_per_worker is None else spec.gpus_per_worker
    return gpus, *((counts[0], counts[-1]) if counts else spec.worker_range(default=max(1, gpus * live_gpus)))


def _refuse_above(limit: int, workers: int, where: str) -> None:
    if workers > limit:
        raise InputError(f"{workers} workers can never be scheduled: {where} holds at most {limit}. Lower --workers")
