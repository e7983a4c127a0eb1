"""Adds gradients up over forward groups and workers, for the parts that a step used and no others."""

from collections.abc import Sequence

import torch
from torch import Tensor

from raytrain.engine.model import Model
from raytrain.engine.team import Team


class Exchange:
    """With `exact`, sums are made in float64. That holds a sum of float32 numbers whole, so order no longer matters."""

    def __init__(self, model: Model, team: Team, exact: bool, always_buffered: bool) -> None:
        self.team, self.exact = team, exact
        dtype = torch.float64 if exact else torch.float32
        self.parameters = {part: list(named.values()) for part, named in model.trainable.items()}
        # A part's sums lie in one buffer, which travels as one message.
        self.buffers: dict[str, Tensor] = {}
        self.sums: dict[Tensor, Tensor] = {}
        for part, parameters in self.parameters.items():
            if always_buffered or (parameters and (team.size > 1 or exact)):
                sizes = [each.numel() for each in parameters]
                self.buffers[part] = torch.zeros(sum(sizes), dtype=dtype, device=team.device)
                for each, piece in zip(parameters, self.buffers[part].split(sizes or [0]), strict=False):
                    self.sums[each] = piece.as_strided(each.shape, each.stride())
                    if exact:
                        each.register_post_accumulate_grad_hook(self._move_to_sum)

    def clear(self, parts: Sequence[str]) -> None:
        """Start a step. Parameters outside `parts` are left without a gradient, so the optimiser passes them by."""
        for part, parameters in self.parameters.items():
            if part in self.buffers and (part in parts or part == "encoder"):
                self.buffers[part].zero_()
            for each in parameters:
                each.grad = self.sums.get(each) if part in parts and not self.exact else None

    def add_up(self, parts: Sequence[str], figures: Sequence[Tensor], for_encoder: Sequence[Tensor]) -> None:
        """Make the gradients of `parts`, and the small tensors `figures`, global.

        `for_encoder`, if there are any, are sent in place of the encoder's gradient.
        """
        if self.team.size > 1:
            sent = [part for part in parts if part in self.buffers and not (for_encoder and part == "encoder")]
            joined = torch.cat([each.flatten() for each in figures])
            self.team.add_up([joined, *for_encoder, *(self.buffers[part] for part in sent)])
            for each, piece in zip(figures, joined.split([each.numel() for each in figures]), strict=True):
                each.copy_(piece.view_as(each))

    def gradients(self, parts: Sequence[str]) -> list[Tensor]:
        gradients = []
        for each in (parameter for part in parts for parameter in self.parameters[part]):
            if each.grad is None:  # an unused parameter gets zeros, as it would on several workers
                each.grad = self.sums[each].float() if self.exact else torch.zeros_like(each)
            gradients.append(each.grad)
        return gradients

    def _move_to_sum(self, parameter: Tensor) -> None:
        self.sums[parameter] += parameter.grad  # type: ignore[arg-type]
        parameter.grad = None
