"""What the connected cluster's nodes have, and what they can see."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from raytrain.cluster import compat
from raytrain.storage import StoragePath

_PROBE_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class WorkerSize:
    cpus: float
    gpus: float

    @property
    def bundle(self) -> dict[str, float]:
        return {"CPU": self.cpus} | ({"GPU": self.gpus} if self.gpus else {})

    def times(self, count: int) -> str:
        """In words."""
        parts = " and ".join(f"{amount:g} {name}{'s' * (amount > 1)}" for name, amount in self.bundle.items())
        return f"{count} worker{'s' * (count > 1)} with {parts}{' each' * (count > 1)}"


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: float
    id: str = ""
    address: str = ""

    def slots(self, worker: WorkerSize) -> int:
        """How many workers it holds. A worker never spans two GPUs."""
        return int(min(self.cpus // worker.cpus, self.gpus * int(1 / worker.gpus) if worker.gpus else math.inf))


def capacity(nodes: Sequence[Node], worker: WorkerSize) -> int:
    return sum(node.slots(worker) for node in nodes)


def live_nodes() -> list[Node]:
    """The nodes that are up and not being drained."""
    import ray

    draining = compat.draining_nodes()
    return [
        Node(
            info["Resources"].get("CPU", 0), info["Resources"].get("GPU", 0), info["NodeID"], info["NodeManagerAddress"]
        )
        for info in ray.nodes()
        if info["Alive"] and info["NodeID"] not in draining
    ]


def is_in_use(resource: str) -> bool:
    import ray

    return bool(ray.available_resources().get(resource, 0) < ray.cluster_resources().get(resource, 0))


def placed_groups() -> dict[str, set[str]]:
    """The nodes of each of this job's placement groups."""
    import ray

    job_id = ray.get_runtime_context().get_job_id()  # with which its groups' ids end
    return {
        group_id: set(group["bundles_to_node_id"].values())
        for group_id, group in ray.util.placement_group_table().items()
        if group["state"] == "CREATED" and group_id.endswith(job_id)
    }


def smallest_object_store() -> int:
    import ray

    return int(min(node["Resources"].get("object_store_memory", math.inf) for node in ray.nodes() if node["Alive"]))


def current_node_id() -> str:
    import ray

    return str(ray.get_runtime_context().get_node_id())


def unable_to_read(files: Sequence[StoragePath]) -> list[list[Node]]:
    """For each file, the other nodes with CPUs at which it is missing or differs from the driver's."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    others = [node for node in live_nodes() if node.cpus and node.id != current_node_id()]
    if not (others and files):
        return [[] for _ in files]
    probe = ray.remote(num_cpus=0, max_retries=0)(_first_bytes)
    refs = [
        probe.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False)).remote(files)
        for node in others
    ]
    ready = set(ray.wait(refs, num_returns=len(refs), timeout=_PROBE_TIMEOUT_SECONDS)[0])
    results = {}
    for node, ref in zip(others, refs, strict=True):
        try:
            if ref in ready:
                results[node] = ray.get(ref)
        except ray.exceptions.RayError:  # the node has just been lost
            continue
    expected = _first_bytes(files)
    return [[node for node in results if results[node][index] != expected[index]] for index in range(len(files))]


def _first_bytes(files: Sequence[StoragePath]) -> list[bytes | None]:
    def read(file: StoragePath) -> bytes | None:
        try:
            with file.open() as opened:
                return bytes(opened.read(4096))
        except OSError:
            return None

    return [read(file) for file in files]
