"""What the connected cluster's nodes have, and what they can see."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from raytrain.storage import Place

_UNLIMITED = 10_000
_ANSWER_SECONDS = 60


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: float
    id: str = ""
    address: str = ""

    def places(self, cpus_each: float, gpus_each: int) -> int:
        """How many workers it holds."""
        return int(min(self.cpus // cpus_each, self.gpus if gpus_each else math.inf))


def capacity(nodes: Sequence[Node], cpus_each: float, gpus_each: int) -> int:
    return sum(node.places(cpus_each, gpus_each) for node in nodes)


def draining() -> set[str]:
    from ray._private.state import state

    return set(state.get_draining_nodes())


def live_nodes(free_only: bool = False) -> list[Node]:
    """The nodes that are up and not about to go, with all their resources or those that nothing holds."""
    import ray
    from ray._private.state import available_resources_per_node

    leaving, free = draining(), available_resources_per_node() if free_only else None
    nodes = []
    for node in ray.nodes():
        if node["Alive"] and node["NodeID"] not in leaving:
            has = node["Resources"] if free is None else free.get(node["NodeID"], {})
            nodes.append(Node(has.get("CPU", 0), has.get("GPU", 0), node["NodeID"], node["NodeManagerAddress"]))
    return nodes


def largest_cluster() -> list[Node]:
    """The nodes that there are, or that the autoscaler may add."""
    from ray._private.state import state

    config = state.get_cluster_config()
    possible = [
        Node(group.resources.get("CPU", 0), group.resources.get("GPU", 0))
        for group in (config.node_group_configs if config else ())
        for _ in range(_UNLIMITED if group.max_count < 0 else min(_UNLIMITED, group.max_count))
    ]
    return max(possible, live_nodes(), key=lambda nodes: sum(node.cpus for node in nodes))


def can_autoscale() -> bool:
    return sum(node.cpus for node in largest_cluster()) > sum(node.cpus for node in live_nodes())


def smallest_object_store() -> int:
    import ray

    return int(min(node["Resources"].get("object_store_memory", math.inf) for node in ray.nodes() if node["Alive"]))


def own_node_id() -> str:
    import ray

    return str(ray.get_runtime_context().get_node_id())


def blind_to(files: Sequence[Place]) -> list[list[Node]]:
    """For each file, the other nodes with CPUs at which it is missing or differs from the driver's."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    others = [node for node in live_nodes() if node.cpus and node.id != own_node_id()]
    if not (others and files):
        return [[] for _ in files]
    look = ray.remote(num_cpus=0, max_retries=0)(_beginnings)
    asked = [
        look.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False)).remote(files)
        for node in others
    ]
    answered = set(ray.wait(asked, num_returns=len(asked), timeout=_ANSWER_SECONDS)[0])
    answers = {}
    for node, question in zip(others, asked, strict=True):
        try:
            if question in answered:
                answers[node] = ray.get(question)
        except ray.exceptions.RayError:  # the node has just been lost
            continue
    return [[node for node in answers if answers[node][index] != own] for index, own in enumerate(_beginnings(files))]


def _beginnings(files: Sequence[Place]) -> list[bytes | None]:
    def beginning(file: Place) -> bytes | None:
        try:
            with file.open() as opened:
                return bytes(opened.read(4096))
        except OSError:
            return None

    return [beginning(file) for file in files]
