"""This rank's place among the workers, and their collectives. With a world size of 1 nothing is sent."""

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
    """A gloo process group, so that agreeing on something never waits for a GPU."""
    launch: Callable[[Collective], None] = operator.call
    """Is handed each collective on the device. Capturing a step keeps them, to launch between its CUDA graphs."""

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over all ranks."""
        if self.world_size > 1 and tensors:
            self.launch(lambda: self.wait(self.all_reduce_async(tensors)))

    @_collective()
    def all_reduce_async(self, tensors: Sequence[Tensor]) -> list[Any]:
        return [distributed.all_reduce(tensor, group=self.device_group, async_op=True) for tensor in tensors]

    @_collective()
    def wait(self, handles: Sequence[Any]) -> None:
        for handle in handles:
            handle.wait()

    def all_gather(self, local: Tensor) -> Tensor:
        """The global batch, from all ranks' equal shards."""
        if self.world_size == 1:
            return local
        shards = [torch.empty_like(local, memory_format=torch.contiguous_format) for _ in range(self.world_size)]
        self.launch(functools.partial(self._all_gather, shards, local.contiguous()))
        return interleaved(shards)

    @_collective()
    def _all_gather(self, shards: list[Tensor], local: Tensor) -> None:
        distributed.all_gather(shards, local, group=self.device_group)

    @_collective()
    def min(self, *values: float) -> list[float]:
        """For each value, the smallest that any rank gave."""
        smallest = torch.tensor(values, dtype=torch.float64)
        if self.world_size > 1:
            distributed.all_reduce(smallest, distributed.ReduceOp.MIN, self.host_group)
        return smallest.tolist()

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank raised it."""
        return [not is_down for is_down in self.min(*(not flag for flag in flags))]

    @_collective()
    def union(self, local_names: Iterable[str]) -> list[str]:
        """The names that any rank has, in one order. While all have the same, only a checksum travels."""
        names = list(local_names)
        checksum = zlib.crc32(repr(names).encode())
        if self.min(checksum, -checksum) == [checksum, -checksum]:
            return names
        by_rank: list[Any] = [None] * self.world_size
        distributed.all_gather_object(by_rank, names, group=self.host_group)
        return list(dict.fromkeys(name for rank_names in by_rank for name in rank_names))

    @_collective()
    def gather_object(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and an empty list elsewhere."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size if self.is_rank_zero else []
        distributed.gather_object(value, values or None, group=self.host_group, group_dst=0)
        return values

    @_collective()
    def broadcast_object(self, value: T) -> T:
        """Rank 0's value."""
        values = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(values, group=self.host_group, group_src=0)
        return values[0]


def interleaved(shards: Sequence[Tensor]) -> Tensor:
    """Undoes taking every n-th row into each of n shards."""
    return torch.stack(list(shards), 1).flatten(0, 1)
