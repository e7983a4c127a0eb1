"""Which sample stands at each position of an input's endless stream."""

from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from raytrain.errors import InputError
from raytrain.plan.seeds import Indices, mix, permute

TABLE_ROWS = "table rows"
"""In a batch: what `Sampler.rows` gave."""


class Sampler(Protocol):
    @property
    def unit(self) -> int:
        """How many consecutive positions belong together."""

    @property
    def item_count(self) -> int:
        """How many equally likely things the units are drawn from: samples, or identities."""

    def rows(self, positions: Indices) -> Indices:
        """A row for each position or, for samples of several rows, positions x rows."""

    def items(self, positions: Indices) -> Indices:
        """Which of those stands at each position."""


def samples_of(rows: Indices) -> dict[str, np.ndarray]:
    """A sample goes by its first row."""
    return {"row": rows if rows.ndim == 1 else rows[:, 0], TABLE_ROWS: rows}


def described(sampler: Sampler, positions: Indices) -> dict[str, np.ndarray]:
    """A sampler may also have `targets`: those that belong to a position and not to a row."""
    targets = sampler.targets(positions) if hasattr(sampler, "targets") else {}
    return targets | samples_of(sampler.rows(positions))


class RandomSampler:
    """Every sample once per epoch, in a new order each epoch."""

    unit = 1

    def __init__(self, samples: int, key: int) -> None:
        self.item_count, self.key = samples, key

    def rows(self, positions: Indices) -> Indices:
        epochs, index = np.divmod(positions, self.item_count)
        return permute(index, self.item_count, mix(self.key, epochs))

    items = rows


class Groups:
    """The rows of each label. Labels count from 0 without gaps."""

    def __init__(self, labels: Indices) -> None:
        self.sorted_rows, self.counts = np.argsort(labels, kind="stable"), np.bincount(labels)
        self.starts = np.cumsum(self.counts) - self.counts

    def rows(self, labels: Indices, places: Indices, keys: ArrayLike) -> Indices:
        """The row at each place of the order that each key gives to that label's rows."""
        return self.sorted_rows[self.starts[labels] + permute(places, self.counts[labels], keys)]


class ClassBalancedSampler:
    """The classes take turns, and each passes over its own samples, so all are seen equally often."""

    unit = 1

    def __init__(self, labels: Indices, key: int) -> None:
        self.groups, self.item_count, self.key = Groups(labels), len(labels), key

    def rows(self, positions: Indices) -> Indices:
        classes = len(self.groups.counts)
        rounds, turn = np.divmod(positions, classes)
        # In a new order each round, or else a rank or micro-batch could be dealt one class only.
        labels = permute(turn, classes, mix(self.key, 2 * rounds))
        epochs, place = np.divmod(rounds, self.groups.counts[labels])
        return self.groups.rows(labels, place, mix(self.key, 2 * (epochs * classes + labels) + 1))

    items = rows


class IdentitySampler:
    """Batches of P distinct identities with up to K distinct images each, and then F false alarms (label -1).

    Each round visits the identities in a new order, less those that would not fill a batch. The places that small
    identities leave go to false alarms, if F is above 0, and then to identities that were not drawn, up to K each.
    """

    def __init__(self, labels: Indices, batch: int, per_identity: int, false_alarms: int, key: int) -> None:
        self.batch, self.unit, self.key = batch, per_identity, key
        self.item_count = int(labels.max(initial=-1)) + 1
        self.groups = Groups(np.where(labels < 0, self.item_count, labels))
        self.alarms = int((labels < 0).sum()) if false_alarms else 0
        self.drawn = (batch - false_alarms) // per_identity
        self.shares = np.minimum(self.groups.counts[: self.item_count], per_identity)
        if self.item_count < max(2, self.drawn) or self.shares.sum() + self.alarms < batch:
            raise InputError(
                f"a batch of {batch} with per_identity {per_identity} needs {max(2, self.drawn)} identities and "
                f"{batch} images, counting at most {per_identity} of each, but the training split has "
                f"{self.item_count} and {self.shares.sum() + self.alarms}. Lower batch or raise per_identity. "
                "An identity is one individual, not a kind of object"
            )

    def items(self, positions: Indices) -> Indices:
        batches, slots = np.divmod(positions, self.batch)
        return self._drawn(batches * self.drawn + slots // self.unit)

    def rows(self, positions: Indices) -> Indices:
        batches, which = np.unique(positions // self.batch, return_inverse=True)
        drawn = self._drawn((batches[:, None] * self.drawn + np.arange(self.drawn)).ravel()).reshape(-1, self.drawn)
        labels, places = np.full((2, len(batches), self.batch), -1)
        taken = self.drawn * self.unit
        places[:, :taken] = np.arange(taken) % self.unit
        labels[:, :taken] = drawn.repeat(self.unit, 1)
        labels[places >= self.shares[labels]] = -1
        self._fill(batches, drawn, labels, places)
        labels, places = labels[which, positions % self.batch], places[which, positions % self.batch]
        return self.groups.rows(labels, places, mix(mix(self.key, 3 * batches[which] + 1), labels))

    def _drawn(self, visits: Indices) -> Indices:
        rounds, turn = np.divmod(visits, self.item_count // self.drawn * self.drawn)
        return permute(turn, self.item_count, mix(self.key, 3 * rounds))

    def _fill(self, batches: Indices, drawn: Indices, labels: Indices, places: Indices) -> None:
        free = (labels < 0).sum(1)
        short = np.flatnonzero(free)
        enough = min(self.item_count, self.drawn + int(free.max()))
        keys = mix(self.key, 3 * batches[short] + 2).repeat(enough)
        queues = permute(np.tile(np.arange(enough), len(short)), self.item_count, keys).reshape(-1, enough)
        for index, queue in zip(short, queues.tolist(), strict=True):
            fillers = [(self.item_count, place) for place in range(min(self.alarms, free[index]))]
            used = set(drawn[index].tolist())
            for identity in queue:
                if identity not in used and len(fillers) < free[index]:
                    fillers += [(identity, place) for place in range(self.shares[identity])]
            slots = labels[index] < 0
            labels[index, slots], places[index, slots] = np.array(fillers[: free[index]]).T
