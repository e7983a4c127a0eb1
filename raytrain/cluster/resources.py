"""How many workers run, and with what. A request that could never be scheduled is refused: Ray would wait for ever."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from raytrain.data.host import core_count
from raytrain.errors import InputError
from raytrain.recipe.schema import Cluster
from raytrain.recipe.sweep import Sweep

_LOCAL_WORKERS_PER_CORE = 4


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: float


@dataclass(frozen=True)
class Request:
    workers: int
    cpus: float
    """Reserved per worker."""
    gpus: int
    threads: int
    decode_cpus: int
    """Reserved per Ray Data task: 0 when the workers leave no CPU free, so that decoding cannot starve."""
    private: bool
    """Whether the cluster is one that this process starts."""


def private_request(spec: Cluster) -> Request:
    """On this machine. Workers may outnumber the cores, which is how a cluster's run is tried on a laptop."""
    cores, present = core_count(), torch.cuda.device_count()
    gpus = min(1, present) if spec.gpus_per_worker is None else spec.gpus_per_worker
    workers = spec.workers or max(1, gpus * present)
    if workers > (most := present if gpus else _LOCAL_WORKERS_PER_CORE * cores):
        raise _too_many(workers, most, f"this machine, with {cores} cores and {present} GPUs,")
    return Request(workers, 1, gpus, spec.cpus_per_worker or max(1, cores // workers), 1, private=True)


def private_cpus(request: Request) -> int:
    """The CPUs to declare to Ray. Decoding shares the workers' cores, so it gets CPUs of its own on paper."""
    return request.workers + core_count()


def shared_request(spec: Cluster) -> Request:
    """On the cluster that Ray is connected to."""
    nodes = largest_cluster()
    cpus, present = sum(node.cpus for node in nodes), int(sum(node.gpus for node in nodes))
    gpus = min(1, present) if spec.gpus_per_worker is None else spec.gpus_per_worker
    workers = spec.workers or max(1, gpus * int(sum(node.gpus for node in live_nodes())))

    if workers > (most := _capacity(nodes, spec.cpus_per_worker or 1, gpus)):
        raise _too_many(workers, most, f"the cluster, with at most {cpus:g} CPUs and {present} GPUs,")
    # GPU workers need few CPUs. CPU workers take what they can while a quarter stays free for decoding.
    present_cpus = sum(node.cpus for node in live_nodes())
    wanted = 2 if gpus else max(1, int(0.75 * present_cpus / workers))
    each = spec.cpus_per_worker or next(
        count for count in range(wanted, 0, -1) if _capacity(nodes, count, gpus) >= workers
    )
    return Request(workers, each, gpus, each, int(present_cpus - workers * each >= 1), private=False)


@dataclass(frozen=True)
class Trials:
    request: Request
    """Of each trial."""
    concurrency: int

    @property
    def private_cpus(self) -> int:
        decoders = core_count() if self.request.workers > 1 else 0  # a one-worker trial reads its data itself
        return self.concurrency * self.request.workers + decoders


def private_trials(spec: Cluster, sweep: Sweep) -> Trials:
    return _trials(spec, sweep, private_request, [Node(core_count(), torch.cuda.device_count())])


def shared_trials(spec: Cluster, sweep: Sweep) -> Trials:
    return _trials(spec, sweep, shared_request, largest_cluster())


def _trials(spec: Cluster, sweep: Sweep, request_for: Callable[[Cluster], Request], nodes: list[Node]) -> Trials:
    """Tune does not count a trial's workers, so all the trials that run at once are requested as one team."""
    one = request_for(spec.model_copy(update={"workers": sweep.workers}))
    places = _capacity(nodes, spec.cpus_per_worker or 1, one.gpus)
    if sweep.workers > 1 and not (one.private or one.gpus):
        places -= 1  # for Ray Data
    concurrency = max(1, min(places // sweep.workers, sweep.trial_count, sweep.concurrency or places))
    together = request_for(spec.model_copy(update={"workers": concurrency * sweep.workers}))
    return Trials(dataclasses.replace(together, workers=sweep.workers), concurrency)


def _capacity(nodes: list[Node], cpus_each: int, gpus_each: int) -> int:
    return int(sum(min(node.cpus // cpus_each, node.gpus if gpus_each else math.inf) for node in nodes))


def live_nodes() -> list[Node]:
    import ray

    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [Node(each.get("CPU", 0), each.get("GPU", 0)) for each in resources]


def largest_cluster() -> list[Node]:
    """The nodes that there are, or that the autoscaler may add."""
    from ray._private.state import state

    config = state.get_cluster_config()
    groups = config.node_group_configs if config else []
    unlimited = 10_000
    possible = [
        Node(group.resources.get("CPU", 0), group.resources.get("GPU", 0))
        for group in groups
        for _ in range(unlimited if group.max_count < 0 else min(unlimited, group.max_count))
    ]
    return max(possible, live_nodes(), key=lambda nodes: sum(node.cpus for node in nodes))


def _too_many(workers: int, most: int, where: str) -> InputError:
    return InputError(f"{workers} workers can never be scheduled: {where} holds at most {most}. Lower --workers")
