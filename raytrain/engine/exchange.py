"""Adds gradients up over the workers, for the parts that a step used and no others."""

from collections.abc import Sequence

import torch
from torch import Tensor

from raytrain.engine.model import Model
from raytrain.engine.team import Team


class Exchange:
    def __init__(self, model: Model, team: Team) -> None:
        self.team = team
        self.parameters = {part: list(named.values()) for part, named in model.trainable.items()}
        # With several workers a part's gradients lie in one buffer, which travels as one message.
        self.buffers: dict[str, Tensor] = {}
        self.views: dict[Tensor, Tensor] = {}
        for part, parameters in self.parameters.items():
            if team.size > 1 and parameters:
                sizes = [each.numel() for each in parameters]
                self.buffers[part] = torch.zeros(sum(sizes), device=team.device)
                for each, piece in zip(parameters, self.buffers[part].split(sizes), strict=True):
                    self.views[each] = piece.as_strided(each.shape, each.stride())

    def clear(self, parts: Sequence[str]) -> None:
        """Start a step. Parameters outside `parts` are left without a gradient, so the optimiser passes them by."""
        for part, parameters in self.parameters.items():
            if part in parts and part in self.buffers:
                self.buffers[part].zero_()
            for each in parameters:
                each.grad = self.views.get(each) if part in parts else None

    def add_up(self, parts: Sequence[str], figures: Sequence[Tensor]) -> list[Tensor]:
        """Make the gradients of `parts`, and the small tensors `figures`, global. Returns the gradients."""
        if self.team.size > 1:
            joined = torch.cat([each.flatten() for each in figures])
            self.team.add_up([joined, *(self.buffers[part] for part in parts if part in self.buffers)])
            for each, piece in zip(figures, joined.split([each.numel() for each in figures]), strict=True):
                each.copy_(piece.view_as(each))
        gradients = []
        for each in (parameter for part in parts for parameter in self.parameters[part]):
            if each.grad is None:  # as it would be on several workers
                each.grad = torch.zeros_like(each)
            gradients.append(each.grad)
        return gradients
