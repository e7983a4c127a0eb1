"""A worker's share of one task's endless stream of samples."""

import numpy as np

from raytrain.data.augment import DRAWS
from raytrain.data.feed import Feed
from raytrain.data.reader import Block, Source
from raytrain.engine.job import TaskData
from raytrain.engine.team import Team
from raytrain.plan.order import described
from raytrain.plan.seeds import Indices, key_of, mix, uniform
from raytrain.plan.sharding import owned

_ENDLESS = 1 << 62


class Stream:
    def __init__(
        self, name: str, data: TaskData, seed: int, team: Team, source: Source, start: int, steps: int
    ) -> None:
        """Starts reading at position `start`. It reads no further ahead than `steps` batches until it must."""
        self.position, self.team = start, team
        self.order = data.task.order(data.train.table, key_of(seed, name, "order"))
        self._augment_key = key_of(seed, name, "augment")
        share = data.task.spec.batch // team.size
        positions = owned(start, _ENDLESS, team.rank, team.size)
        mines = data.task.spec.mining.is_on  # and so takes an unknown number of samples per step
        self.feed = Feed(data.train, source, positions, self._describe, share, steps * share * (8 if mines else 1))

    def take(self, count: int) -> Block:
        """This worker's samples among the next `count` positions."""
        own = owned(self.position, self.position + count, self.team.rank, self.team.size)
        self.position += count
        return self.feed.take(len(own))

    def _describe(self, positions: Indices) -> Block:
        draws = uniform(mix(self._augment_key, positions)[:, None], np.arange(DRAWS)).astype(np.float32)
        return described(self.order, positions) | {"draws": draws}
