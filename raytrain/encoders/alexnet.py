"""AlexNet as Caffe has it, and LRCN used it: in two groups, with local response normalisation."""

from collections.abc import Collection

from torch import Tensor, nn
from torch.nn import functional

from raytrain.encoders.base import Encoder, Features
from raytrain.errors import InputError, some
from raytrain.recipe.schema import EncoderSpec

_SIZE = (227, 227)
_MEAN = (109.504 / 255, 105.294 / 255, 99.197 / 255)


class AlexNet(nn.Module):
    """Takes RGB, and turns it into the BGR that Caffe's kernels are for."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 96, 11, 4, 4), nn.Conv2d(96, 256, 5, 1, 2, groups=2)
        self.conv3, self.conv4 = nn.Conv2d(256, 384, 3, 1, 1), nn.Conv2d(384, 384, 3, 1, 1, groups=2)
        self.conv5 = nn.Conv2d(384, 256, 3, 1, 1, groups=2)
        self.fc6, self.fc7 = nn.Linear(6 * 6 * 256, 4096), nn.Linear(4096, 4096)

    def forward(self, images: Tensor, count: int | None = None) -> list[Tensor]:
        values, maps = images.flip(1), []
        for conv in (self.conv1, self.conv2):
            values = functional.max_pool2d(_response_norm(conv(values).relu_()), 3, 2)
            maps.append(values)
        for conv in (self.conv3, self.conv4, self.conv5):
            values = conv(values).relu_()
        maps.append(functional.max_pool2d(values, 3, 2))
        for layer in (self.fc6, self.fc7)[: max(0, (count or 5) - 3)]:
            maps.append(layer(maps[-1].permute(0, 2, 3, 1).flatten(1)).relu_()[:, :, None, None])
        return maps[:count]


def _response_norm(values: Tensor) -> Tensor:
    """torch's own pools in 3-D, which a CPU cannot do in half precision."""
    squares = functional.pad(values.square(), (0, 0, 0, 0, 2, 2))
    channels = values.shape[1]
    return values * (1 + 2e-5 * sum(squares[:, start : start + channels] for start in range(5))) ** -0.75


def build_alexnet(spec: EncoderSpec, sizes: Collection[tuple[int, int]], pretrained: bool) -> Encoder:
    if spec.pretrained or spec.options:
        raise InputError("encoder: caffe_alexnet has no options and nothing to download; warm_start takes its weights")
    if set(sizes) != {_SIZE}:
        raise InputError(f"encoder: caffe_alexnet takes a size or crop of {list(_SIZE)}, not {some(list(sizes))}")
    features = Features((96, 256, 256, 4096, 4096), (8, 16, 32, 227, 227), ("pool1", "pool2", "pool5", "fc6", "fc7"))
    return Encoder(AlexNet(), features, _MEAN, (1 / 255,) * 3, stops_early=True)
