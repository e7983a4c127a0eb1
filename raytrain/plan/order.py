"""Which sample stands at each position of a task's endless stream."""

from typing import Protocol

import numpy as np

from raytrain.plan.seeds import Indices, mix, permute


class Order(Protocol):
    unit: int
    """How many consecutive positions belong together."""

    def rows(self, positions: Indices) -> Indices: ...


class Shuffled:
    """Every sample once per pass, in a new order each pass."""

    unit = 1

    def __init__(self, samples: int, key: int) -> None:
        self.samples, self.key = samples, key

    def rows(self, positions: Indices) -> Indices:
        passes, index = np.divmod(positions, self.samples)
        return permute(index, self.samples, mix(self.key, passes))


class ByIdentity:
    """Batches of P distinct identities with K images each. Labels count from 0 without gaps.

    Each round visits the identities in a new order, less those that would not fill a batch.
    An identity with fewer than K images repeats them.
    """

    def __init__(self, labels: Indices, identities_per_batch: int, per_identity: int, key: int) -> None:
        self.unit, self.key = per_identity, key
        self.sorted_rows = np.argsort(labels, kind="stable")
        self.counts = np.bincount(labels)
        self.starts = np.cumsum(self.counts) - self.counts
        self.visits_per_round = len(self.counts) // identities_per_batch * identities_per_batch

    def rows(self, positions: Indices) -> Indices:
        visits, image = np.divmod(positions, self.unit)
        rounds, turn = np.divmod(visits, self.visits_per_round)
        identity = permute(turn, len(self.counts), mix(self.key, 2 * rounds))
        count = self.counts[identity]
        return self.sorted_rows[self.starts[identity] + permute(image % count, count, mix(self.key, 2 * visits + 1))]
