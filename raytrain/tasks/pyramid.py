"""A feature pyramid (Lin et al., 2017): each map is enriched with the coarser ones, all at one width."""

from torch import Tensor, nn
from torch.nn import functional

from raytrain.encoders.base import Features
from raytrain.tasks.layers import conv_norm_relu


class Pyramid(nn.Module):
    def __init__(self, features: Features, finest: int, width: int) -> None:
        super().__init__()
        self.levels = features.levels(finest)
        self.strides = [features.strides[level] for level in self.levels]
        self.laterals = nn.ModuleList(conv_norm_relu(features.channels[level], width, 1) for level in self.levels)
        self.blends = nn.ModuleList(conv_norm_relu(width, width) for _ in self.levels)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        """From the coarsest to the finest."""
        outputs: list[Tensor] = []
        for level, lateral, blend in zip(self.levels, self.laterals, self.blends, strict=True):
            projected = lateral(maps[level])
            merged = projected + functional.interpolate(outputs[-1], projected.shape[2:]) if outputs else projected
            outputs.append(blend(merged))
        return outputs


class TwoWayPyramid(Pyramid):
    """Then back up, so that the coarser maps learn where the finer ones saw edges (Liu et al., 2018)."""

    def __init__(self, features: Features, finest: int, width: int) -> None:
        super().__init__(features, finest, width)
        self.upward_blends = nn.ModuleList(conv_norm_relu(width, width) for _ in self.levels[1:])

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        *coarser, finest = super().forward(maps)
        outputs = [finest]
        for level, blend in zip(reversed(coarser), self.upward_blends, strict=True):
            finer = functional.interpolate(outputs[0], level.shape[2:], mode="bilinear")
            outputs.insert(0, blend(level + finer))
        return outputs
