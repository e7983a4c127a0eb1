"""The small residual network of DeepSORT's appearance model (Wojke and Bewley, 2018)."""

from collections.abc import Collection

from torch import Tensor, nn
from torch.nn import functional

from raytrain.encoders.base import Encoder, Features
from raytrain.errors import InputError, some
from raytrain.recipe.schema import EncoderSpec

_WIDTHS = (32, 64, 128)
_DROPOUT = 0.4


def _norm_and_elu(channels: int) -> list[nn.Module]:
    norm = nn.BatchNorm2d(channels, eps=1e-3)
    norm.register_parameter("weight", None)  # a shift, but no scale
    return [norm, nn.ELU(inplace=True)]


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, first: bool = False) -> None:
        super().__init__()
        downsamples = inputs != outputs
        self.residual = nn.Sequential(
            *([] if first else _norm_and_elu(inputs)),
            # A strided window is padded at the bottom and right only, as in TensorFlow.
            *([nn.ZeroPad2d((0, 1, 0, 1))] if downsamples else []),
            nn.Conv2d(inputs, outputs, 3, stride=2 if downsamples else 1, padding=0 if downsamples else 1, bias=False),
            *_norm_and_elu(outputs),
            nn.Dropout(_DROPOUT),
            nn.Conv2d(outputs, outputs, 3, padding=1),
        )
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride=2, bias=False) if downsamples else nn.Identity()

    def forward(self, maps: Tensor) -> Tensor:
        return self.residual(maps).add_(self.shortcut(maps))


class DeepSort(nn.Module):
    """Returns the three stages' maps, and the 128 features as a map of one cell."""

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            *(nn.Conv2d(3, 32, 3, padding=1, bias=False), *_norm_and_elu(32)),
            *(nn.Conv2d(32, 32, 3, padding=1, bias=False), *_norm_and_elu(32)),
        )
        self.stages = nn.ModuleList(
            nn.Sequential(Block(inputs, outputs, first=inputs == outputs), Block(outputs, outputs))
            for inputs, outputs in zip((32, *_WIDTHS), _WIDTHS, strict=False)
        )
        self.dense = nn.Sequential(nn.Dropout(_DROPOUT), nn.Linear(size[0] * size[1] * 2, 128, bias=False))
        self.dense_norm = nn.Sequential(*_norm_and_elu(128))
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.trunc_normal_(layer.weight, std=1e-3, a=-2e-3, b=2e-3)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [functional.max_pool2d(self.stem(images), 3, 2, ceil_mode=True)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        features = self.dense(maps[-1].permute(0, 2, 3, 1).flatten(1))
        return [*maps[1:], self.dense_norm(features[:, :, None, None])]


def build_deepsort(spec: EncoderSpec, sizes: Collection[tuple[int, int]], pretrained: bool) -> Encoder:
    size = next(iter(sizes))
    if spec.pretrained or spec.options:
        raise InputError("encoder: deepsort has no pretrained weights and no options")
    if len(set(sizes)) > 1 or size[0] % 8 or size[1] % 8:
        raise InputError(f"encoder: deepsort takes one size, in multiples of 8, but the tasks have {some(list(sizes))}")
    return Encoder(DeepSort(size), Features((*_WIDTHS, 128), (2, 4, 8, max(size))), (0, 0, 0), (1, 1, 1))
