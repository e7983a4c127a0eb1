import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain.encoders.base import Features, Maps
from raytrain.tasks.layers import trunc_normal_init
from raytrain.tasks.pyramid import Pyramid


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
    """Class scores of the maps down to stride 8, added while they are upsampled to the input's size."""

    def __init__(self, features: Features, classes: int, scale_down: float | None) -> None:
        super().__init__()
        self.levels = features.levels(8)[:3]
        channels = [features.channels[level] for level in self.levels]
        strides = [features.strides[level] for level in self.levels]
        scores = [nn.Conv2d(width, classes, 1) for width in channels]
        # The finer maps start near zero, so that the coarse prediction is learned first.
        stds = [math.sqrt(2 * (scale_down or 1) ** depth / width) for depth, width in enumerate(channels)]
        for score, std in zip(scores, stds if scale_down else (stds[0], 1e-3, 1e-4), strict=False):
            trunc_normal_init(score, std)
        self.scores = nn.ModuleList(scores)
        factors = [coarse // fine for coarse, fine in zip(strides, [*strides[1:], 1], strict=True)]
        self.upsamplings = nn.ModuleList(Upsampling(classes, factor) for factor in factors)

    def forward(self, maps: Maps) -> dict[str, Tensor]:
        coarsest, *finer = (score(maps[level]).float() for score, level in zip(self.scores, self.levels, strict=True))
        with torch.autocast(coarsest.device.type, enabled=False):  # a few channels gain nothing from half precision
            logits = coarsest
            for upsample, skip in zip(self.upsamplings, finer, strict=False):
                logits = upsample(logits, skip.shape) + skip
            return {"logits": self.upsamplings[-1](logits, maps.size)}


class PyramidDecoder(nn.Module):
    def __init__(self, features: Features, classes: int, finest: int, width: int, loss_stride: int) -> None:
        super().__init__()
        self.loss_stride = loss_stride
        self.pyramid = Pyramid(features, finest, width)
        self.score = nn.Conv2d(width, classes, 1)

    def forward(self, maps: Maps) -> dict[str, Tensor]:
        scores = self.score(self.pyramid(maps)[-1]).float().contiguous()
        size = [math.ceil(side / self.loss_stride) for side in maps.size] if self.training else maps.size
        return {"logits": functional.interpolate(scores, size, mode="bilinear")}
