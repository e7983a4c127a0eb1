"""Adds gradients up over forward groups and workers, for the parts that a step used and no others."""

from collections.abc import Sequence

import torch
from torch import Tensor

from raytrain.engine.model import Model
from raytrain.engine.team import Team


class Exchange:
    """With `exact`, sums are made in float64. That holds a sum of float32 numbers whole, so order no longer matters."""

    def __init__(self, model: Model, team: Team, exact: bool) -> None:
        self.team, self.exact = team, exact
        dtype = torch.float64 if exact else torch.float32
        self.parameters = {part: list(named.values()) for part, named in model.trainable.items()}
        # A part's sums lie in one buffer, which travels as one message.
        self.buffers: dict[str, Tensor] = {}
        self.sums: dict[Tensor, Tensor] = {}
        for part, parameters in self.parameters.items():
            if parameters and (team.size > 1 or exact):
                sizes = [each.numel() for each in parameters]
                self.buffers[part] = torch.zeros(sum(sizes), dtype=dtype, device=team.device)
                for each, piece in zip(parameters, self.buffers[part].split(sizes), strict=True):
                    self.sums[each] = piece.as_strided(each.shape, each.stride())
                    if exact:
                        each.register_post_accumulate_grad_hook(self._move_to_sum)

    def clear(self, parts: Sequence[str]) -> None:
        """Start a step. Parameters outside `parts` are left without a gradient, so the optimiser passes them by."""
        for part, parameters in self.parameters.items():
            if part in parts and part in self.buffers:
                self.buffers[part].zero_()
            for each in parameters:
                each.grad = self.sums.get(each) if part in parts and not self.exact else None

    def add_up(self, parts: Sequence[str], figures: Sequence[Tensor]) -> list[Tensor]:
        """Make the gradients of `parts`, and the small tensors `figures`, global. Returns the gradients."""
        if self.team.size > 1:
            joined = torch.cat([each.flatten() for each in figures])
            self.team.add_up([joined, *(self.buffers[part] for part in parts if part in self.buffers)])
            for each, piece in zip(figures, joined.split([each.numel() for each in figures]), strict=True):
                each.copy_(piece.view_as(each))
        gradients = []
        for each in (parameter for part in parts for parameter in self.parameters[part]):
            if each.grad is None:  # an unused parameter gets zeros, as it would on several workers
                each.grad = self.sums[each].float() if self.exact else torch.zeros_like(each)
            gradients.append(each.grad)
        return gradients

    def _move_to_sum(self, parameter: Tensor) -> None:
        self.sums[parameter] += parameter.grad  # type: ignore[arg-type]
        parameter.grad = None
