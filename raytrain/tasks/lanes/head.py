import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain.encoders.base import Features, Maps
from raytrain.tasks.lanes.messages import MessagePassing
from raytrain.tasks.lanes.spec import LanesSpec
from raytrain.tasks.layers import conv_norm_relu
from raytrain.tasks.pyramid import Pyramid

_UPSCALE = 4


class Dilated(nn.Sequential):
    def __init__(self, features: Features, width: int) -> None:
        super().__init__(conv_norm_relu(features.channels[-1], 1024, dilation=4), conv_norm_relu(1024, width, 1))
        self.strides = features.strides[-1:]

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        return [super().forward(maps[-1])]


class Head(nn.Module):
    """Which lanes exist is read off the map of scores, which ties a model to one input size."""

    def __init__(self, spec: LanesSpec, features: Features, slots: int) -> None:
        super().__init__()
        self.neck = Pyramid(features, 8, spec.width) if spec.neck == "pyramid" else Dilated(features, spec.width)
        self.messages = MessagePassing(spec.width, spec.kernel) if spec.messages else nn.Identity()
        self.upscale = _UPSCALE if spec.upsample == "learned" else 1
        self.dropout = nn.Dropout(spec.dropout)
        self.score = nn.Conv2d(spec.width, (slots + 1) * self.upscale**2, 1)
        self.cells = [max(2, math.ceil(side / self.neck.strides[-1])) for side in spec.size]
        pooled = (slots + 1) * (self.cells[0] // 2) * (self.cells[1] // 2)
        self.existence = nn.Sequential(nn.Linear(pooled, 128), nn.ReLU(), nn.Linear(128, slots))

    def forward(self, maps: Maps) -> dict[str, Tensor]:
        scores = self.score(self.dropout(self.messages(self.neck(maps)[-1]))).float()
        scores = functional.pixel_shuffle(scores, self.upscale).contiguous()
        probabilities = scores.softmax(1)
        size = [self.upscale * side for side in self.cells]
        if list(probabilities.shape[2:]) != size:  # an encoder that rounds down, or a growing resolution
            probabilities = functional.interpolate(probabilities, size, mode="bilinear")
        pooled = functional.avg_pool2d(probabilities, 2 * self.upscale).permute(0, 2, 3, 1).flatten(1)
        with torch.autocast(scores.device.type, enabled=False):
            logits = functional.interpolate(scores, maps.size, mode="bilinear")
            return {"logits": logits, "existence": self.existence(pooled)}
