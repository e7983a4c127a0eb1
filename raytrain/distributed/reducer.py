"""Adds gradients up over forward groups and workers, for the parts that a step used and no others."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from raytrain.distributed.context import DistributedContext
from raytrain.models.multitask import Model

_VALUES_PER_MESSAGE = 2 << 20


@dataclass(frozen=True)
class _Message:
    sums: Tensor
    parameters: set[Tensor]


class GradientReducer:
    """With `exact`, sums are made in float64. That holds a sum of float32 numbers whole, so order no longer matters.

    With `held_apart`, the caller takes each task's gradient out of the encoder's buffer, and has those sent instead.
    """

    def __init__(self, model: Model, dist: DistributedContext, exact: bool, held_apart: bool) -> None:
        self.dist, self.exact = dist, exact
        dtype = torch.float64 if exact else torch.float32
        self.parameters = {part: list(named.values()) for part, named in model.trainable.items()}
        self.buffers: dict[str, Tensor] = {}
        """Each part's sums, in one piece."""
        self.sums: dict[Tensor, Tensor] = {}
        self._messages: dict[str, list[_Message]] = {}
        self._unsent: deque[_Message] = deque()
        self._sending: list[Any] = []
        self._awaited: set[Tensor] | None = None
        for part, parameters in self.parameters.items():
            if held_apart or (parameters and (dist.world_size > 1 or exact)):
                sizes = [each.numel() for each in parameters]
                self.buffers[part] = torch.zeros(sum(sizes), dtype=dtype, device=dist.device)
                for each, piece in zip(parameters, self.buffers[part].split(sizes or [0]), strict=False):
                    self.sums[each] = piece.as_strided(each.shape, each.stride())
                    each.register_post_accumulate_grad_hook(self._arrived)
                if dist.world_size > 1 and not (held_apart and part == "encoder"):
                    self._messages[part] = _cut(self.buffers[part], parameters)

    def clear(self, parts: Sequence[str]) -> None:
        """Start a step. Parameters outside `parts` are left without a gradient, so the optimiser passes them by."""
        for part, parameters in self.parameters.items():
            if part in self.buffers and (part in parts or part == "encoder"):
                self.buffers[part].zero_()
            for each in parameters:
                each.grad = self.sums.get(each) if part in parts and not self.exact else None
        heads_first = sorted(parts, key=lambda part: part == "encoder")
        self._unsent = deque(message for part in heads_first for message in self._messages.get(part, ()))

    def send_as_ready(self, parts: Sequence[str]) -> None:
        """The step's last backward pass, through `parts`, is next. Sums leave while it goes on, in a fixed order."""
        if self._unsent:
            self._awaited = {each for part in parts for each in self.parameters[part]}
            self._send_ready()

    def send_rest(self) -> None:
        """After an overlapped backward pass: workers whose losses reached other parameters are level again."""
        if self._awaited is not None:
            self._awaited = set()
            self._send_ready()

    def all_reduce(self, figures: Sequence[Tensor], for_encoder: Sequence[Tensor]) -> None:
        """Make the step's gradients, the small tensors `figures` and the gradients that are held apart global."""
        if self.dist.world_size > 1:
            joined = torch.cat([each.flatten() for each in figures])
            self.dist.all_reduce([*(message.sums for message in self._unsent), joined, *for_encoder])
            self.dist.finish(self._sending)
            self._awaited, self._sending = None, []
            for each, piece in zip(figures, joined.split([each.numel() for each in figures]), strict=True):
                each.copy_(piece.view_as(each))

    def gradients(self, parts: Sequence[str]) -> list[Tensor]:
        gradients = []
        for each in (parameter for part in parts for parameter in self.parameters[part]):
            if each.grad is None:  # an unused parameter gets zeros, as it would on several workers
                each.grad = self.sums[each].float() if self.exact else torch.zeros_like(each)
            gradients.append(each.grad)
        return gradients

    def _arrived(self, parameter: Tensor) -> None:
        if self.exact:
            self.sums[parameter] += parameter.grad  # type: ignore[arg-type]
            parameter.grad = None
        if self._awaited is not None:
            self._awaited.discard(parameter)
            self._send_ready()

    def _send_ready(self) -> None:
        while self._unsent and self._unsent[0].parameters.isdisjoint(self._awaited or set()):
            self._sending += self.dist.begin_adding([self._unsent.popleft().sums])


def _cut(buffer: Tensor, parameters: Sequence[Tensor]) -> list[_Message]:
    """From the last layer to the first, as the backward pass finishes them."""
    messages, held, start, end = [], set(), len(buffer), len(buffer)
    for parameter in reversed(parameters):
        held.add(parameter)
        start -= parameter.numel()
        if end - start >= _VALUES_PER_MESSAGE or start == 0:
            messages.append(_Message(buffer[start:end], held))
            held, end = set(), start
    return messages
