"""The workers of a run, as the loop sees them. With one worker nothing is exchanged."""

import contextlib
import functools
import operator
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

T = TypeVar("T")
Collective = Callable[[], None]


class PeerLost(Exception):
    """Another worker died or cannot be reached, which a restart may mend."""


@contextlib.contextmanager
def _collective() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # gloo has no error class of its own
        raise PeerLost(str(error)) from None


@dataclass
class DistributedContext:
    device: torch.device
    rank: int = 0
    world_size: int = 1
    device_group: Any = None
    host_group: Any = None
    """A gloo group, so that agreeing on something never waits for a GPU."""
    issue: Callable[[Collective], None] = operator.call
    """Is handed each collective on the device. The recording of a step keeps them, to issue between its graphs."""

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over all workers."""
        if self.world_size > 1 and tensors:
            self.issue(lambda: self.finish(self.begin_adding(tensors)))

    @_collective()
    def begin_adding(self, tensors: Sequence[Tensor]) -> list[Any]:
        return [distributed.all_reduce(each, group=self.device_group, async_op=True) for each in tensors]

    @_collective()
    def finish(self, begun: Sequence[Any]) -> None:
        for work in begun:
            work.wait()

    def interleave(self, own: Tensor) -> Tensor:
        """All workers' equal shares of a batch, in slot order."""
        if self.world_size == 1:
            return own
        shares = [torch.empty_like(own, memory_format=torch.contiguous_format) for _ in range(self.world_size)]
        self.issue(functools.partial(self._all_gather, shares, own.contiguous()))
        return interleaved(shares)

    @_collective()
    def _all_gather(self, shares: list[Tensor], own: Tensor) -> None:
        distributed.all_gather(shares, own, group=self.device_group)

    @_collective()
    def least(self, *values: float) -> list[float]:
        """For each value, the smallest that any worker gave."""
        given = torch.tensor(values, dtype=torch.float64)
        if self.world_size > 1:
            distributed.all_reduce(given, distributed.ReduceOp.MIN, self.host_group)
        return given.tolist()

    @_collective()
    def united(self, own: Iterable[str]) -> list[str]:
        """The names that any worker has, in one order. While all have the same, only a checksum travels."""
        names = list(own)
        checksum = zlib.crc32(repr(names).encode())
        if self.least(checksum, -checksum) == [checksum, -checksum]:
            return names
        of_workers: list[Any] = [None] * self.world_size
        distributed.all_gather_object(of_workers, names, group=self.host_group)
        return list(dict.fromkeys(name for theirs in of_workers for name in theirs))

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any worker raised it."""
        return [not is_down for is_down in self.least(*(not flag for flag in flags))]

    @_collective()
    def collect(self, value: T) -> list[T]:
        """Every worker's value at the leader, and an empty list elsewhere."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size if self.is_rank_zero else []
        distributed.gather_object(value, values or None, group=self.host_group, group_dst=0)
        return values

    @_collective()
    def broadcast_object(self, value: T) -> T:
        box = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(box, group=self.host_group, group_src=0)
        return box[0]


def interleaved(shares: Sequence[Tensor]) -> Tensor:
    """Undoes taking every n-th row into each of n shares."""
    return torch.stack(list(shares), 1).flatten(0, 1)
