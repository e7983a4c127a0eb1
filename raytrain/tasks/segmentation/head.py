"""FCN-8s: class scores of the three coarsest maps, added while they are upsampled to the input's size."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain.encoders.base import Features


class Upsampling(nn.Module):
    """A trainable transposed convolution that starts as bilinear interpolation of each class by itself."""

    def __init__(self, classes: int, factor: int) -> None:
        super().__init__()
        self.factor = factor
        side = 2 * factor - factor % 2
        taps = 1 - (torch.arange(side) - (side - 1) / 2).abs() / factor
        self.weight = nn.Parameter(torch.eye(classes)[:, :, None, None] * torch.outer(taps, taps))

    def forward(self, scores: Tensor, size: tuple[int, ...]) -> Tensor:
        # Repeating the edge keeps border scores at full strength, and covers encoders that round their sizes down.
        right, bottom = (max(1, math.ceil(size[axis] / self.factor) - scores.shape[axis] + 1) for axis in (-1, -2))
        scores = functional.pad(scores, (1, right, 1, bottom), mode="replicate")
        scores = functional.conv_transpose2d(scores, self.weight, None, self.factor, self.factor + self.factor // 2)
        return scores[..., : size[-2], : size[-1]]


class Fcn8s(nn.Module):
    def __init__(self, features: Features, classes: int, size: tuple[int, int]) -> None:
        super().__init__()
        self.size = size
        channels, strides = features.channels[::-1][:3], features.strides[::-1][:3]
        scores = [nn.Conv2d(each, classes, 1) for each in channels]
        # The finer maps start nearly silent, so that the coarse prediction is learned first.
        for score, std in zip(scores, (math.sqrt(2 / channels[0]), 1e-3, 1e-4), strict=False):
            nn.init.trunc_normal_(score.weight, std=std, a=-2 * std, b=2 * std)
            nn.init.zeros_(score.get_parameter("bias"))
        self.scores = nn.ModuleList(scores)
        factors = [coarse // fine for coarse, fine in zip(strides, [*strides[1:], 1], strict=True)]
        self.upsamplings = nn.ModuleList(Upsampling(classes, factor) for factor in factors)

    def forward(self, maps: list[Tensor]) -> dict[str, Tensor]:
        coarsest, *finer = (score(each).float() for score, each in zip(self.scores, maps[::-1], strict=False))
        with torch.autocast(coarsest.device.type, enabled=False):  # a few channels gain nothing from half precision
            logits = coarsest
            for upsample, skip in zip(self.upsamplings, finer, strict=False):
                logits = upsample(logits, skip.shape) + skip
            return {"logits": self.upsamplings[-1](logits, self.size)}
