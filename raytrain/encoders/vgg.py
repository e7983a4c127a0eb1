"""VGG16 in two forms. Both pool rounding up, and take their pretrained kernels from timm."""

from collections.abc import Collection

from torch import Tensor, nn
from torch.nn import functional

from raytrain.encoders.base import Encoder, Features
from raytrain.encoders.timm_models import IMAGENET_MEAN, IMAGENET_STD, download_kernels
from raytrain.recipe.fields import Fraction, Section
from raytrain.recipe.loading import validated
from raytrain.recipe.schema import EncoderSpec

GROUPS = ((64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512))
WEIGHTS = "vgg16.tv_in1k"
_FEATURES = Features(
    (128, 256, 512, 512, 512, 4096), (4, 8, 8, 16, 32, 32), ("pool2", "pool3", "conv4_3", "pool4", "pool5", "fc7")
)


class Options(Section):
    fc: bool = False


class DilatedOptions(Section):
    momentum: Fraction = 0.1


class Vgg16(nn.Module):
    """MultiNet's: fc6 and fc7 are convolutions that keep their map's size."""

    def __init__(self, fc: bool) -> None:
        super().__init__()
        self.convs, inputs = nn.ModuleDict(), 3
        for group, widths in enumerate(GROUPS, 1):
            for index, width in enumerate(widths, 1):
                self.convs[f"conv{group}_{index}"] = nn.Conv2d(inputs, width, 3, padding=1)
                inputs = width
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
            maps = {name: output for name, output in maps.items() if name in _FEATURES.names}
        if "fc7" in _FEATURES.names[:count]:
            for layer in self.fc:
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


class DilatedVgg16(nn.Module):
    """SCNN's: with batch norm, and with dilation in place of the last two poolings."""

    def __init__(self, momentum: float) -> None:
        super().__init__()
        self.groups, inputs = nn.ModuleList(), 3
        for group, widths in enumerate(GROUPS):
            layers, dilation = nn.Sequential(), 2 if group == 4 else 1
            for width in widths:
                conv = nn.Conv2d(inputs, width, 3, padding=dilation, dilation=dilation, bias=False)
                inputs = width
                nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
                layers.extend([conv, nn.BatchNorm2d(width, 1e-3, momentum), nn.ReLU(inplace=True)])
            self.groups.append(layers.append(nn.MaxPool2d(2, ceil_mode=True)) if group < 3 else layers)

    def forward(self, values: Tensor) -> list[Tensor]:
        maps = [values := group(values) for group in self.groups]
        return [maps[1], maps[4]]


def build_dilated_vgg16(spec: EncoderSpec, sizes: Collection[tuple[int, int]], pretrained: bool) -> Encoder:
    network = DilatedVgg16(validated(DilatedOptions, spec.options, "encoder.options").momentum)
    convs = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
    for conv, weights in zip(convs, download_kernels(WEIGHTS) if pretrained else (), strict=False):
        conv.load_state_dict({"weight": weights["weight"]})
    return Encoder(network, Features((128, 512), (4, 8), ("pool2", "conv5_3")), IMAGENET_MEAN, IMAGENET_STD)
