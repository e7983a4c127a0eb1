"""The user's own encoders."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from raytrain import registry
from raytrain.encoders.base import Encoder, Features
from raytrain.encoders.timm_models import IMAGENET_MEAN, IMAGENET_STD
from raytrain.errors import InputError
from raytrain.recipe.schema import EncoderSpec


class Backbone(nn.Module):
    """Name a subclass as `module:Class`. It is given `encoder.options`, and its maps' widths and strides are found."""

    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD

    def forward(self, images: Tensor) -> list[Tensor]:
        """N x C x H x W maps, from the finest to the deepest."""
        raise NotImplementedError

    def no_weight_decay(self) -> Collection[str]:
        """As in timm: the names of parameters to exempt, such as a position embedding. Vectors always are."""
        return ()

    def load_pretrained(self) -> None:
        """Called when a run begins, and not when it resumes or its model is loaded."""


def build_backbone(spec: EncoderSpec, sizes: Collection[tuple[int, int]], pretrained: bool) -> Encoder:
    size = max(sizes)
    try:
        network: Backbone = registry.backbone_class(spec.model)(**spec.options)
        with torch.no_grad():
            maps = network.eval()(torch.zeros(1, 3, *size))
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"encoder.model: {spec.model} fails on an image of {list(size)}: {error}") from error
    if not (isinstance(maps, list | tuple) and maps and all(level.ndim == 4 for level in maps)):
        raise InputError(f"encoder.model: {spec.model} should return a list of N x C x H x W maps")
    if pretrained:
        network.load_pretrained()
    strides = [_stride(max(size), max(level.shape[2:])) for level in maps]
    features = Features([level.shape[1] for level in maps], strides, [str(index) for index in range(len(maps))])
    return Encoder(network.train(), features, network.mean, network.std, no_weight_decay=network.no_weight_decay())


def _stride(side: int, cells: int) -> int:
    """Layers round their sizes, so a power of two wins where one fits."""
    return next((2**power for power in range(12) if abs(side / 2**power - cells) < 1), round(side / cells))
