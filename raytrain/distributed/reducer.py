"""Sums gradients over micro-batches and ranks. Unlike DDP, it touches only the parts of the model that a step used."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from raytrain.distributed.context import DistributedContext
from raytrain.models.multitask import MultiTaskModel

_BUCKET_VALUES = 2 << 20


class GradientReducer(Protocol):
    """All that the step and the balancer know of how gradients become global. A step calls these in order."""

    def zero_grad(self, parts: Sequence[str]) -> None:
        """Parameters outside `parts` are left without a gradient, so the optimiser passes them by."""

    def overlap_with_backward(self, parts: Sequence[str]) -> None:
        """The step's last backward pass, through `parts`, is next. Gradients may be sent while it runs."""

    def end_overlap(self) -> None:
        """Afterwards every rank has launched the same collectives, whichever parameters its losses reached."""

    def all_reduce(self, small_tensors: Sequence[Tensor], task_gradients: Sequence[Tensor]) -> None:
        """Sum the gradients over the ranks, and these tensors with them."""

    def flat_gradient(self, part: str) -> Tensor:
        """A part's gradient as one vector, for a balancer to change in place."""

    def gradients(self, parts: Sequence[str]) -> list[Tensor]:
        """Set every parameter's `grad`, and return those."""


@dataclass(frozen=True)
class Bucket:
    gradients: Tensor
    parameters: set[Tensor]


class BucketedAllReduce:
    """The `GradientReducer` for data parallelism, where every rank holds the whole model.

    With `exact`, sums are made in float64. That holds a sum of float32 numbers whole, so order no longer matters.
    With `by_task`, the balancer takes each task's gradient out of the encoder's, and has those all-reduced instead.
    """

    def __init__(self, model: MultiTaskModel, dist: DistributedContext, exact: bool, by_task: bool) -> None:
        self.dist, self.exact = dist, exact
        self._parameters = {part: list(model.trainable_parameters([part]).values()) for part in model.parts}
        self._flat: dict[str, Tensor] = {}
        self._views: dict[Tensor, Tensor] = {}
        """Each parameter's piece of its part's flat gradient."""
        self._buckets: dict[str, list[Bucket]] = {}
        self._unsent: deque[Bucket] = deque()
        self._handles: list[Any] = []
        self._awaited: set[Tensor] | None = None
        """During an overlapped backward pass: the parameters that it has not reached yet."""
        for part, parameters in self._parameters.items():
            if by_task or (parameters and (dist.world_size > 1 or exact)):
                self._flatten(part, parameters)
                if dist.world_size > 1 and not (by_task and part == "encoder"):
                    self._buckets[part] = _cut_into_buckets(self._flat[part], parameters)

    def _flatten(self, part: str, parameters: Sequence[Tensor]) -> None:
        sizes = [parameter.numel() for parameter in parameters]
        dtype = torch.float64 if self.exact else torch.float32
        self._flat[part] = torch.zeros(sum(sizes), dtype=dtype, device=self.dist.device)
        for parameter, piece in zip(parameters, self._flat[part].split(sizes or [0]), strict=False):
            self._views[parameter] = piece.as_strided(parameter.shape, parameter.stride())
            parameter.register_post_accumulate_grad_hook(self._on_gradient)

    def zero_grad(self, parts: Sequence[str]) -> None:
        for part, parameters in self._parameters.items():
            if part in self._flat and (part in parts or part == "encoder"):
                self._flat[part].zero_()
            for parameter in parameters:
                parameter.grad = self._views.get(parameter) if part in parts and not self.exact else None
        heads_first = sorted(parts, key=lambda part: part == "encoder")
        self._unsent = deque(bucket for part in heads_first for bucket in self._buckets.get(part, ()))

    def overlap_with_backward(self, parts: Sequence[str]) -> None:
        if self._unsent:
            self._awaited = {parameter for part in parts for parameter in self._parameters[part]}
            self._send_ready_buckets()

    def end_overlap(self) -> None:
        if self._awaited is not None:
            self._awaited = set()
            self._send_ready_buckets()

    def all_reduce(self, small_tensors: Sequence[Tensor], task_gradients: Sequence[Tensor]) -> None:
        if self.dist.world_size > 1:
            joined = torch.cat([tensor.flatten() for tensor in small_tensors])
            self.dist.all_reduce([*(bucket.gradients for bucket in self._unsent), joined, *task_gradients])
            self.dist.wait(self._handles)
            self._awaited, self._handles = None, []
            pieces = joined.split([tensor.numel() for tensor in small_tensors])
            for tensor, piece in zip(small_tensors, pieces, strict=True):
                tensor.copy_(piece.view_as(tensor))

    def flat_gradient(self, part: str) -> Tensor:
        return self._flat[part]

    def gradients(self, parts: Sequence[str]) -> list[Tensor]:
        gradients = []
        for parameter in (parameter for part in parts for parameter in self._parameters[part]):
            if parameter.grad is None:  # an unused parameter gets zeros, as it would on several ranks
                parameter.grad = self._views[parameter].float() if self.exact else torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        return gradients

    def _on_gradient(self, parameter: Tensor) -> None:
        if self.exact:
            self._views[parameter] += parameter.grad  # type: ignore[arg-type]
            parameter.grad = None
        if self._awaited is not None:
            self._awaited.discard(parameter)
            self._send_ready_buckets()

    def _send_ready_buckets(self) -> None:
        """In a fixed order, which is the same on every rank."""
        while self._unsent and self._unsent[0].parameters.isdisjoint(self._awaited or set()):
            self._handles += self.dist.all_reduce_async([self._unsent.popleft().gradients])


def _cut_into_buckets(flat_gradient: Tensor, parameters: Sequence[Tensor]) -> list[Bucket]:
    """From the last layer to the first, as the backward pass finishes them."""
    buckets, members = [], set()
    start = end = len(flat_gradient)
    for parameter in reversed(parameters):
        members.add(parameter)
        start -= parameter.numel()
        if end - start >= _BUCKET_VALUES or start == 0:
            buckets.append(Bucket(flat_gradient[start:end], members))
            members, end = set(), start
    return buckets
