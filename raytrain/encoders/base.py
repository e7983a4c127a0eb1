"""What the engine and the heads know of a backbone."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class Features:
    """An encoder's feature maps, from the finest to the coarsest."""

    channels: Sequence[int]
    strides: Sequence[int]


@dataclass(frozen=True)
class Encoder:
    network: nn.Module
    features: Features
    mean: Sequence[float]
    std: Sequence[float]
    channels_at_end: bool = False

    def __call__(self, images: Tensor) -> list[Tensor]:
        """N x C x H x W maps of normalised images."""
        maps = self.network(images)
        return [each.permute(0, 3, 1, 2) for each in maps] if self.channels_at_end else list(maps)
