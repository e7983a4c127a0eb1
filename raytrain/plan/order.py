"""Which sample stands at each position of a task's endless stream."""

from typing import Protocol

import numpy as np

from raytrain.plan.seeds import Indices, mix, permute


class Order(Protocol):
    unit: int
    """How many consecutive positions belong together."""
    kind_count: int
    """How many equally likely things the units are drawn from: samples, or identities."""

    def rows(self, positions: Indices) -> Indices: ...

    def kinds(self, positions: Indices) -> Indices: ...


class Shuffled:
    """Every sample once per pass, in a new order each pass."""

    unit = 1

    def __init__(self, samples: int, key: int) -> None:
        self.kind_count, self.key = samples, key

    def rows(self, positions: Indices) -> Indices:
        passes, index = np.divmod(positions, self.kind_count)
        return permute(index, self.kind_count, mix(self.key, passes))

    kinds = rows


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
        self.kind_count = len(self.counts)
        self.visits_per_round = self.kind_count // identities_per_batch * identities_per_batch

    def kinds(self, positions: Indices) -> Indices:
        rounds, turn = np.divmod(positions // self.unit, self.visits_per_round)
        return permute(turn, self.kind_count, mix(self.key, 2 * rounds))

    def rows(self, positions: Indices) -> Indices:
        visits, image = np.divmod(positions, self.unit)
        identity = self.kinds(positions)
        count = self.counts[identity]
        return self.sorted_rows[self.starts[identity] + permute(image % count, count, mix(self.key, 2 * visits + 1))]
