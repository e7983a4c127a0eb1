"""A worker's share of one task's endless stream of samples."""

from collections.abc import Callable

import numpy as np

from raytrain.data.augment import DRAWS
from raytrain.data.prefetcher import Prefetcher
from raytrain.data.reader import Block, Source
from raytrain.distributed.context import DistributedContext
from raytrain.engine.job import TaskData
from raytrain.plan.samplers import Sampler, described
from raytrain.plan.seeds import Indices, key_of, mix, uniform
from raytrain.plan.sharding import owned

_ENDLESS = 1 << 62


class Stream:
    def __init__(
        self, name: str, data: TaskData, seed: int, dist: DistributedContext, source: Source, start: int, steps: int
    ) -> None:
        """Starts reading at position `start`. It reads no further ahead than `steps` batches until it must."""
        self.position, self.dist = start, dist
        self.order, describe = describer(name, data, seed)
        share = data.task.spec.batch // dist.world_size
        positions = owned(start, _ENDLESS, dist.rank, dist.world_size)
        mines = data.task.spec.mining.is_on  # and so takes an unknown number of samples per step
        self.feed = Prefetcher(data.train, source, positions, describe, share, steps * share * (8 if mines else 1))

    def take(self, count: int) -> Block:
        """This worker's samples among the next `count` positions."""
        own = owned(self.position, self.position + count, self.dist.rank, self.dist.world_size)
        self.position += count
        return self.feed.take(len(own))


def describer(name: str, data: TaskData, seed: int) -> tuple[Sampler, Callable[[Indices], Block]]:
    """A task's order, and the function from positions to their rows and the draws that augment them."""
    order, key = data.task.order(data.train.table, key_of(seed, name, "order")), key_of(seed, name, "augment")

    def describe(positions: Indices) -> Block:
        draws = uniform(mix(key, positions)[:, None], np.arange(DRAWS)).astype(np.float32)
        return described(order, positions) | {"draws": draws}

    return order, describe
