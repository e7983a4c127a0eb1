"""VGG16 as MultiNet uses it: pooling rounds up, and fc6 and fc7 are convolutions that keep their map's size."""

from collections.abc import Collection

from torch import Tensor, nn
from torch.nn import functional

from raytrain.encoders.base import Encoder, Features
from raytrain.encoders.timm_models import IMAGENET_MEAN, IMAGENET_STD, download_kernels
from raytrain.recipe.fields import Section
from raytrain.recipe.loading import validated
from raytrain.recipe.schema import EncoderSpec

GROUPS = ((64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512))
WEIGHTS = "vgg16.tv_in1k"
_FEATURES = Features(
    (128, 256, 512, 512, 512, 4096), (4, 8, 8, 16, 32, 32), ("pool2", "pool3", "conv4_3", "pool4", "pool5", "fc7")
)


class Options(Section):
    fc: bool = False


class Vgg16(nn.Module):
    def __init__(self, fc: bool) -> None:
        super().__init__()
        self.convs, inputs = nn.ModuleDict(), 3
        for group, widths in enumerate(GROUPS, 1):
            for index, width in enumerate(widths, 1):
                self.convs[f"conv{group}_{index}"], inputs = nn.Conv2d(inputs, width, 3, padding=1), width
        self.fc = nn.ModuleList([nn.Conv2d(512, 4096, 7, padding=3), nn.Conv2d(4096, 4096, 1)] if fc else [])
        for layer in self.layers():
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            nn.init.zeros_(layer.get_parameter("bias"))

    def layers(self) -> list[nn.Conv2d]:
        return [layer for layer in self.modules() if isinstance(layer, nn.Conv2d)]

    def forward(self, values: Tensor, count: int | None = None) -> list[Tensor]:
        maps = {}
        for group, widths in enumerate(GROUPS, 1):
            for name in (f"conv{group}_{index + 1}" for index in range(len(widths))):
                values = maps[name] = self.convs[name](values).relu_()
            values = maps[f"pool{group}"] = functional.max_pool2d(values, 2, ceil_mode=True)
            maps = {name: each for name, each in maps.items() if name in _FEATURES.names}
        for layer in self.fc if "fc7" in _FEATURES.names[:count] else ():
            values = maps["fc7"] = functional.dropout(layer(values).relu_(), 0.5, self.training)
        return list(maps.values())[:count]


def build_vgg16(spec: EncoderSpec, sizes: Collection[tuple[int, int]], pretrained: bool) -> Encoder:
    options = validated(Options, spec.options, "encoder.options")
    network = Vgg16(options.fc)
    if pretrained:
        for layer, weights in zip(network.layers(), download_kernels(WEIGHTS), strict=False):
            layer.load_state_dict(weights)
    features = _FEATURES.until(None if options.fc else "pool5")
    return Encoder(network, features, IMAGENET_MEAN, IMAGENET_STD, stops_early=True)
