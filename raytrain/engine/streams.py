"""This rank's shard of one input's endless stream of samples."""

from collections.abc import Callable

import numpy as np

from raytrain.data.augment import DRAWS
from raytrain.data.prefetcher import Prefetcher
from raytrain.data.reader import Block, Source
from raytrain.distributed.context import DistributedContext
from raytrain.plan.samplers import Sampler, described
from raytrain.plan.seeds import Indices, key_of, mix, uniform
from raytrain.plan.sharding import positions_of_rank
from raytrain.splits.task_data import InputData

_ENDLESS = 1 << 62
_READ_AHEAD_IF_MINING = 8  # it takes an unknown number of samples per step


class SampleStream:
    """Its whole state is `position`, so a resume is a seek."""

    def __init__(
        self, name: str, data: InputData, seed: int, dist: DistributedContext, source: Source, start: int, steps: int
    ) -> None:
        """Starts reading at position `start`. It reads no further ahead than `steps` batches until it must."""
        self.name, self.position, self.dist = name, start, dist
        self.sampler, describe = describer(name, data, seed)
        spec = data.input.spec
        local_batch = spec.batch // dist.world_size
        expected = steps * local_batch * (_READ_AHEAD_IF_MINING if spec.mining.is_on else 1)
        positions = positions_of_rank(start, _ENDLESS, dist.rank, dist.world_size)
        self.prefetcher = Prefetcher(data.train, source, positions, describe, local_batch, expected)

    def take(self, count: int) -> Block:
        """This rank's samples among the next `count` positions."""
        positions = positions_of_rank(self.position, self.position + count, self.dist.rank, self.dist.world_size)
        self.position += count
        return self.prefetcher.take(len(positions))


def describer(name: str, data: InputData, seed: int) -> tuple[Sampler, Callable[[Indices], Block]]:
    """An input's sampler, and the function from positions to their rows and the random draws that augment them."""
    sampler = data.sampler(key_of(seed, name, "order"))
    augment_key = key_of(seed, name, "augment")

    def describe(positions: Indices) -> Block:
        draws = uniform(mix(augment_key, positions)[:, None], np.arange(DRAWS)).astype(np.float32)
        return described(sampler, positions) | {"draws": draws}

    return sampler, describe
